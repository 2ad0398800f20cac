"""Finds the integers that grow by a constant from each lane of a plane to the next.

A stride of 0 is a uniform value, of any type, and None one that varies freely. Strides wrap as
their integers do.
"""

from collections.abc import Iterable

from cubelet import ir
from cubelet.ir import Scope, opcodes
from cubelet.passes.uniformity import Uniformity, unit_division

_POSITIONS = opcodes.UNIT_POS, opcodes.CUBE_POS, opcodes.CUBE_COUNT


class LaneStrides:
    def __init__(self, kernel: ir.Kernel, lockstep_dim: int) -> None:
        self._width = lockstep_dim
        self._uniformity = Uniformity(kernel, lockstep_dim)
        self._strides: dict[ir.Value, int | None] = {}
        self.divergent = self._find_divergent(kernel)
        before = None
        while before != self._strides:  # a stride that is contradicted stays None
            before = dict(self._strides)
            for op in ir.walk(kernel.body):
                self._visit(op)

    def of(self, value: ir.Value) -> int | None:
        is_uniform = self._width == 1 or self._uniformity.of(value) >= Scope.PLANE
        return 0 if is_uniform else self._strides.get(value)

    def _find_divergent(self, kernel: ir.Kernel) -> set[ir.Op]:
        """The constructs that a plane's lanes may leave at different times or by different ways."""
        divergent: set[ir.Op] = set()

        def visit(region: ir.Region, enclosing: list[ir.Op]) -> None:
            for op in region:
                if op.opcode is opcodes.IF and self.of(op.operands[0]) != 0:
                    divergent.add(op)
                for inner in op.regions:
                    visit(inner, [*enclosing, op])
                crossed = enclosing[enclosing.index(op.target) :] if op.target else []
                while crossed and crossed[-1] not in divergent:
                    crossed.pop()
                divergent.update(crossed)

        visit(kernel.body, [])
        return divergent

    def _meet(self, value: ir.Value, stride: int | None) -> None:
        if self._strides.setdefault(value, stride) != stride:
            self._strides[value] = None

    def _visit(self, op: ir.Op) -> None:
        if op.target or op.opcode is opcodes.LOOP:
            holder, is_exit = op.target or op, op.opcode is opcodes.EXIT
            is_blended = is_exit and holder in self.divergent
            for receiver, operand in zip(op.receivers, op.operands, strict=True):
                self._meet(receiver, None if is_blended else self.of(operand) or None)
        elif op.opcode.is_pure and op.result.type.is_integer:
            stride = self._transfer(op)
            self._meet(op.result, stride if stride and abs(stride) < 1 << 20 else None)

    def _transfer(self, op: ir.Op) -> int | None:
        divisor, is_remainder = unit_division(op)
        if op.opcode is opcodes.UNIT_POS or (is_remainder and divisor % self._width == 0):
            return 1
        return _stride_of_result(op, map(self.of, op.operands))


def strides_along(position: ir.Opcode, ops: ir.Region) -> dict[ir.Value, int | None]:
    """How much the results of straight-line code grow when that position grows by 1 along x."""
    strides: dict[ir.Value, int | None] = {}
    for op in ops:
        of_operands = [strides.get(operand, 0) for operand in op.operands]
        stride: int | None = None
        if op.opcode in _POSITIONS:
            stride = int(op.opcode is position and not op.attributes.get("axis"))
        elif set(of_operands) == {0}:
            stride = 0
        elif op.operands and op.result.type.is_integer:
            stride = _stride_of_result(op, of_operands)
        strides[op.result] = stride
    return strides


def _stride_of_result(op: ir.Op, of_operands: Iterable[int | None]) -> int | None:
    strides = [stride for stride in of_operands if stride is not None]
    if len(strides) < len(op.operands):
        return None
    factors = [
        int(x.number) for x in op.operands if isinstance(x, ir.Constant) and x.type.is_integer
    ]
    match op.opcode:
        case opcodes.ADD:
            return sum(strides)
        case opcodes.SUB:
            return strides[0] - strides[1]
        case opcodes.NEG:
            return -strides[0]
        case opcodes.MUL if factors:
            return sum(strides) * factors[0]
        case opcodes.MACHINE_SHL if factors:
            return None if strides[1] else strides[0] << factors[0] % 64
        case opcodes.SELECT if strides[1] == strides[2]:
            return strides[1]
        case opcodes.CAST if op.result.type.bits <= op.operands[0].type.bits:
            return strides[0]  # a wider type would not wrap where this one does
    return None
