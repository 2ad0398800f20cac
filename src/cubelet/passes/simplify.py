"""Constant folding, value numbering and the removal of needless control flow, in one walk."""

from collections import Counter
from collections.abc import Hashable, Sequence

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.folding import fold

_SPECULATION_LIMIT = 4  # operations that may run needlessly, to turn a branch into a select
_MAY_CHANGE_MEMORY = opcodes.Effect.WRITES | opcodes.Effect.SYNCHRONISES
CHEAP = frozenset(
    {
        *(opcodes.ADD, opcodes.SUB, opcodes.MUL, opcodes.NEG, opcodes.ABS, opcodes.SELECT),
        *(opcodes.AND, opcodes.OR, opcodes.XOR, opcodes.NOT, opcodes.CAST, opcodes.BITCAST),
        *(opcodes.EQ, opcodes.NE, opcodes.LT, opcodes.LE),
    }
)


def simplify(kernel: ir.Kernel) -> None:
    kernel.body = _Simplifier().region(kernel.body)


class _Simplifier:
    def __init__(self) -> None:
        self.replacements: dict[ir.Value, ir.Value] = {}
        self.available: dict[Hashable, ir.Value] = {}  # in order of definition
        self.loads: dict[Hashable, ir.Op] = {}  # of global memory, since it may last have changed
        self.exit_counts: Counter[ir.Op] = Counter()

    def region(self, ops: ir.Region) -> ir.Region:
        output: ir.Region = []
        outer_count = len(self.available)
        self.loads.clear()
        for op in ops:
            if not self.append(op, output):
                break
        self.loads.clear()
        while len(self.available) > outer_count:
            self.available.popitem()
        return output

    def append(self, op: ir.Op, output: ir.Region) -> bool:
        """Appends what is left of `op`, and says whether anything can follow it."""
        op.operands = [self.replacements.get(operand, operand) for operand in op.operands]
        if op.regions:
            return self.construct(op, output)
        if op.opcode is opcodes.ABS and op.result.type.is_float:
            op.operands = [_without_sign(op.operands[0])]
        if op.opcode.is_pure or op.opcode is opcodes.CHECK_BOUNDS:
            known = fold(op.opcode, op.operands, op.result.type) or _masked_load(op)
            known = known or self.available.setdefault(value_key(op, op.operands), op.result)
            if known is not op.result:
                self.replacements[op.result] = known
                return True
        elif op.opcode is opcodes.LOAD and op.buffer.space is ir.Space.GLOBAL:
            key = op.buffer, len(op.results), *op.operands, *op.attributes.items()
            if (earlier := self.loads.setdefault(key, op)) is not op:
                self.replacements.update(zip(op.results, earlier.results, strict=True))
                return True
        elif op.opcode.effects & _MAY_CHANGE_MEMORY:
            self.loads.clear()
        if op.target and op.opcode is opcodes.EXIT:
            self.exit_counts[op.target] += 1
        output.append(op)
        return op.target is None

    def construct(self, op: ir.Op, output: ir.Region) -> bool:
        if op.opcode is opcodes.IF and isinstance(condition := op.operands[0], ir.Constant):
            op.opcode, op.operands, op.regions = (
                opcodes.BLOCK,
                [],
                (op.regions[not condition.number],),
            )
        op.regions = tuple(self.region(region) for region in op.regions)
        ends = [region[-1] for region in op.regions]
        falls_through = all(end.opcode is opcodes.EXIT and end.target is op for end in ends)
        if op.opcode is opcodes.BLOCK and self.exit_counts[op] == falls_through:
            output += op.regions[0][: -1 if falls_through else None]
            if falls_through:
                self.replacements.update(zip(op.results, ends[0].operands, strict=True))
            return falls_through
        if op.opcode is opcodes.IF and falls_through and is_cheap(inner := _bodies(op)):
            output += inner
            for result, *sides in zip(op.results, *(end.operands for end in ends), strict=True):
                result.op = ir.Op(opcodes.SELECT, [op.operands[0], *sides], op.location, [result])
                self.append(result.op, output)
            return True
        output.append(op)
        return self.exit_counts[op] > 0


def _without_sign(value: ir.Value) -> ir.Value:
    """So `sigmoid(x)` and `sigmoid(-x)` share their exponential."""
    return value.op.operands[0] if value.op and value.op.opcode is opcodes.NEG else value


def _masked_load(op: ir.Op) -> ir.Value | None:
    """`select(mask, load, 0)` is the load, which gives 0 where its mask is false."""
    if op.opcode is not opcodes.SELECT:
        return None
    mask, value, other = op.operands
    is_load = value.op and value.op.opcode is opcodes.LOAD and value.op.operands[1] is mask
    return value if is_load and isinstance(other, ir.Constant) and other.bits == 0 else None


def _bodies(branch: ir.Op) -> list[ir.Op]:
    return [op for region in branch.regions for op in region[:-1]]


def is_cheap(ops: list[ir.Op]) -> bool:
    """Whether these are harmless where they are not needed, and cost less than a branch."""
    return len(ops) <= _SPECULATION_LIMIT and all(op.opcode in CHEAP for op in ops)


def value_key(op: ir.Op, operands: Sequence[Hashable]) -> Hashable:
    """Equal for operations that give the same."""
    # A bounds check repeats an earlier one whatever its message: only the first fault is raised.
    attributes = [item for item in op.attributes.items() if item[0] not in ("site", "may_wrap")]
    inputs = frozenset(operands) if op.opcode.commutes else tuple(operands)
    return op.opcode, inputs, op.result.type, op.buffers, *attributes
