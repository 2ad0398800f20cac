"""Finds how aligned each access of several elements is, so that back ends can make it wide."""

import math

from cubelet import ir
from cubelet.ir import opcodes

_MOST = 1 << 12
_GCD_OF_OPERANDS = frozenset(
    {opcodes.ADD, opcodes.SUB, opcodes.NEG, opcodes.OR, opcodes.XOR, opcodes.MIN, opcodes.MAX}
)


def annotate_alignment(kernel: ir.Kernel) -> None:
    wide = [op for op in ir.walk(kernel.body) if is_wide_access(op)]
    factors = Factors(kernel) if wide else None
    for op in wide:
        assert factors is not None
        places = zip(op.buffers, op.operands[::2], strict=False)
        op.attributes["alignment"] = min(
            math.gcd(factors.of(offset) * buffer.element.bytes, buffer.alignment)
            for buffer, offset in places
        )


def is_wide_access(op: ir.Op) -> bool:
    if op.opcode not in (opcodes.LOAD, opcodes.STORE):
        return op.opcode is opcodes.COPY
    return len(op.operands) + len(op.results) > 3 or op.buffer.element.is_complex


class Factors:
    """A power of two that divides each integer. Wrapping keeps such factors."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self._factors: dict[ir.Value, int] = {}
        before = None
        while before != self._factors:  # factors only shrink, from an optimistic start
            before = dict(self._factors)
            for op in ir.walk(kernel.body):
                self._visit(op)

    def of(self, value: ir.Value) -> int:
        if isinstance(value, ir.Constant):
            return math.gcd(value.bits, _MOST)
        if isinstance(value, ir.Param):
            return value.multiple_of
        return self._factors.get(value, _MOST)

    def _visit(self, op: ir.Op) -> None:
        if op.target or op.opcode is opcodes.LOOP:
            for receiver, operand in zip(op.receivers, op.operands, strict=True):
                self._factors[receiver] = min(self.of(receiver), self.of(operand))
        elif not op.regions:
            self._factors.update(dict.fromkeys(op.results, min(self._transfer(op), _MOST)))

    def _transfer(self, op: ir.Op) -> int:
        if not op.opcode.is_pure or not op.result.type.is_integer:
            return 1
        factors = [self.of(operand) for operand in op.operands]
        if op.opcode is opcodes.SELECT:
            return min(factors[1:])
        if op.opcode in _GCD_OF_OPERANDS or (
            op.opcode is opcodes.CAST and op.operands[0].type.is_integer
        ):
            return min(factors)
        if op.opcode is opcodes.MUL:
            return math.prod(factors)
        if op.opcode is opcodes.AND:
            return max(factors)
        if op.opcode is opcodes.MACHINE_SHL and isinstance(op.operands[1], ir.Constant):
            return factors[0] << int(op.operands[1].bits) % 64
        return 1
