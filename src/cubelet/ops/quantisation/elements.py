"""Conversions between f32 and the bits of a value.

They give what casts give. A cast that the hardware lacks must also allow for NaN and for any size,
and then takes longer than memory does.
"""

import math
from typing import Any

import cubelet as cl
from cubelet.ops.quantisation.scales import ScaleDivisor

_FRACTION_BITS, _BIAS, _EXPONENT_MASK = 23, 127, 0x7F800000
_INTEGERS = (cl.i8, cl.i4, cl.u8, cl.u4)


def encode(line: Any, divisor: ScaleDivisor, dtype: cl.DType) -> Any:
    """The line of `dtype` that is nearest to `line` over a scale; zeros if that is NaN."""
    # Only a power of two is ever less than what the block needs, but a zero point is rounded.
    may_overflow = divisor.is_power_of_two or divisor.zero is not None
    codes = [code(divisor.divide(x), dtype.part, may_overflow) for x in line]
    bits = 8 // dtype.lanes
    word = {8: cl.u8, 16: cl.u16}.get(len(codes) * bits, cl.u32)
    count = word.bits // bits
    words = [
        word(sum(codes[start + n] << n * bits for n in range(count)))
        for start in range(0, len(codes), count)
    ]
    return cl.bitcast(cl.line(*[cl.select(divisor.is_nan, word(0), x) for x in words]), dtype)


@cl.func
def code(value: Any, part: cl.DType, may_overflow: bool) -> Any:
    """The bits of the nearest `part`, ties to even, as a u32."""
    if part in _INTEGERS:
        if may_overflow:
            value = cl.fmax(cl.fmin(value, part.max), -part.max if part.is_signed else 0)
        # Beside this number, an f32 has no places after its point.
        rounded = cl.bitcast(value + 1.5 * 2.0**_FRACTION_BITS, cl.u32)
        return rounded & (1 << part.bits) - 1
    if cl.target().has_native(part):
        return cl.u32(cl.bitcast(part(value), cl.u8))
    size = cl.fmin(abs(value), part.max) if may_overflow else abs(value)
    dropped, sign = _FRACTION_BITS - fraction_bits(part), stored_bits(part) - 1
    binade = max(cl.bitcast(size, cl.u32) & _EXPONENT_MASK, _bits_of(part.smallest_normal))
    # Beside `binade * anchor`, an f32 has just the places that `part` has in that binade. The
    # anchor's last bits cancel the difference between the two types' exponent biases.
    rebias = -(_bits_of(part.smallest_normal) >> dropped) % (1 << sign)
    anchor = 2.0**dropped * (1 + rebias * cl.f32.eps)
    rounded = cl.bitcast(cl.fma(cl.bitcast(binade, cl.f32), anchor, size), cl.u32)
    unsigned = (rounded + (binade >> dropped)) & (1 << sign) - 1
    return unsigned | cl.bitcast(value, cl.u32) >> 31 - sign & 1 << sign


def decode(stored: Any) -> Any:
    """Every lane of a line of values, as f32."""
    dtype = stored.dtype
    if dtype in (cl.e4m3, cl.e5m2, cl.e2m1):
        return cl.f32(stored)
    word = {1: cl.u8, 2: cl.u16}.get(len(stored), cl.u32)
    starts = range(0, word.bits, 8 // dtype.lanes)
    words: Any = cl.u32(cl.bitcast(cl.bitcast(stored, cl.u8), word))
    words = words if isinstance(words, cl.Line) else [words]
    if dtype.part in _INTEGERS:
        return cl.line(*[_integer(x, start, dtype.part) for x in words for start in starts])
    return cl.line(*[_widened(x >> start, dtype.part) for x in words for start in starts])


def _integer(word: Any, start: int, part: cl.DType) -> Any:
    """A field, put in the fraction of an f32, since conversion instructions are slow."""
    if start >= 16:
        word, start = word >> 16, start - 16
    anchor, half = 2.0 ** (_FRACTION_BITS - start), part.is_signed << part.bits - 1
    biased = word & (1 << part.bits) - 1 << start ^ (_bits_of(anchor) | half << start)
    return cl.bitcast(biased, cl.f32) - (anchor + half)


def _widened(bits: Any, part: cl.DType) -> Any:
    """The float in the lowest of `bits`, of a type that has no NaN."""
    # In an f16, the same fields make a number that is smaller by a constant, subnormal or not.
    sign = stored_bits(part) - 1
    fields = (bits & (1 << sign) - 1) << fraction_bits(cl.f16) - fraction_bits(part) | (
        bits >> sign & 1
    ) << 15
    ratio = part.smallest_normal / cl.f16.smallest_normal
    return cl.f32(cl.bitcast(cl.u16(fields), cl.f16)) * ratio


def fraction_bits(dtype: cl.DType) -> int:
    return round(-math.log2(dtype.eps))


def stored_bits(part: cl.DType) -> int:
    return 4 if part is cl.e2m1 else 6 if part in (cl.e2m3, cl.e3m2) else 8


def _bits_of(power_of_two: float) -> int:
    return round(math.log2(power_of_two)) + _BIAS << _FRACTION_BITS
