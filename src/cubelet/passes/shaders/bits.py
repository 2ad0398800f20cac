"""Builds the integer arithmetic that moves values into and out of 32-bit words."""

from collections.abc import Sequence

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL, U8, U32, U64, UNSIGNED


def apply(
    builder: ir.Builder, opcode: ir.Opcode, value: ir.Value, other: ir.Value | int
) -> ir.Value:
    """A Python integer takes the value's type, and wraps."""
    if isinstance(other, int):
        low, count = value.type.lowest, 1 << value.type.bits
        other = ir.Constant(value.type, (other - low) % count + low)
    return builder.compute(opcode, value, other)


def bitcast(builder: ir.Builder, value: ir.Value, type: ir.ScalarType) -> ir.Value:
    return builder.compute(opcodes.BITCAST, value, type=type)


def zero(type: ir.ScalarType) -> ir.Constant:
    """With no bit set, which some types cannot spell as a number."""
    return ir.Constant(type, ir.Constant(UNSIGNED[type.bits], 0).array.view(type.numpy))


def to_words(builder: ir.Builder, value: ir.Value) -> list[ir.Value]:
    """The lowest first. A narrow value has zeros above it."""
    if value.type is BOOL:
        return [builder.cast(value, U32)]
    bits = bitcast(builder, value, UNSIGNED[value.type.bits])
    shifts = range(0, value.type.bits, 32)
    return [builder.cast(apply(builder, opcodes.MACHINE_SHR, bits, n), U32) for n in shifts]


def from_words(builder: ir.Builder, words: Sequence[ir.Value], type: ir.ScalarType) -> ir.Value:
    """The bits above a narrow value are ignored."""
    if type is BOOL:
        return builder.cast(builder.cast(words[0], U8), BOOL)
    bits = builder.cast(words[0], UNSIGNED[type.bits])
    if type.bits == 64:
        high = apply(builder, opcodes.MACHINE_SHL, builder.cast(words[1], U64), 32)
        bits = apply(builder, opcodes.OR, bits, high)
    return bitcast(builder, bits, type)
