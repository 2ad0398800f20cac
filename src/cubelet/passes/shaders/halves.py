"""Computes in f16 itself, where that gives the bits that computing in f32 and rounding would."""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import F16, U32
from cubelet.passes.rewriting import rewrite

_CORRECTLY_ROUNDED = opcodes.ADD, opcodes.SUB, opcodes.MUL  # a shader's division is not


def compute_in_halves(kernel: ir.Kernel) -> None:
    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        wide = op.operands[0].op if op.opcode is opcodes.HALF_BITS else None
        if not (wide and wide.opcode in _CORRECTLY_ROUNDED and all(map(_is_half, wide.operands))):
            return None
        halves = [_as_half(builder, operand) for operand in wide.operands]
        return [builder.compute(opcodes.HALF_BITS, builder.compute(wide.opcode, *halves), type=U32)]

    rewrite(kernel, rule)


def _as_half(builder: ir.Builder, value: ir.Value) -> ir.Value:
    if isinstance(value, ir.Constant):
        return ir.Constant(F16, value.number)
    assert value.op is not None
    return builder.compute(opcodes.HALF_VALUE, *value.op.operands, type=F16)


def _is_half(value: ir.Value) -> bool:
    """Whether it is an f32 that an f16 can stand for."""
    if value.type is F16:
        return False
    if isinstance(value, ir.Constant):
        is_normal = 2.0 ** (1 - F16.bias) <= abs(value.number) <= F16.largest
        return bool(is_normal and ir.Constant(F16, value.number).number == value.number)
    return value.op is not None and value.op.opcode is opcodes.HALF_VALUE
