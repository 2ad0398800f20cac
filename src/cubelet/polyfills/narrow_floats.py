"""Casts between f32 and the floats that are narrower, for targets with no instruction for them."""

from typing import Any

from cubelet.ir.types import Specials
from cubelet.lang.dtypes import bf16, f16, f32, tf32, u8, u16, u32, ue8m0
from cubelet.lang.maths import bitcast, isnan, maximum, minimum, select
from cubelet.lang.values import DType

_FRACTION_BITS, _BIAS = 23, 127
_INFINITY, _NAN = 0x7F800000, 0x7FC00000


def round_by_way_of_f32(value: Any, dtype: DType) -> Any:
    """Sets the f32's last bit if it is inexact, so that the second rounding sees no false tie."""
    nearest = f32(value)
    has_grown = select(value < 0, nearest < value, nearest > value)
    odd = bitcast(bitcast(nearest, u32) - has_grown | 1, f32)
    return dtype(select(nearest == value, nearest, odd))


def rounded_off(bits: Any, count: int) -> Any:
    """To nearest even."""
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1) >> count


def _bits_of(number: float) -> Any:
    return bitcast(f32(number), u32)


def narrow(value: Any, dtype: DType) -> Any:
    bits = bitcast(value, u32)
    if dtype is bf16:
        return bitcast(u16(select(isnan(value), _NAN >> 16, rounded_off(bits, 16))), bf16)
    if dtype is tf32:
        return bitcast(select(isnan(value), 0x7FFFE000, rounded_off(bits, 13) << 13), tf32)
    size = bits & 0x7FFFFFFF
    if dtype is ue8m0:  # ties go up, and below 2**-126 an f32 has no hidden bit
        exponent = select(size < 0x600000, 0, minimum(size + 0x400000 >> _FRACTION_BITS, 254))
        return bitcast(u8(select(isnan(value), 0xFF, select(bits == size, exponent, 0))), ue8m0)
    format, dropped = dtype.element, 24 - dtype.element.precision
    size = minimum(size, _bits_of(2.0**16 if dtype is f16 else dtype.max))  # only f16 overflows
    normal = rounded_off(size - (_BIAS - format.bias << _FRACTION_BITS), dropped)
    # Beside this number, an f32 has just the places that a subnormal one has.
    anchor = dtype.smallest_subnormal * 2.0**_FRACTION_BITS
    subnormal = bitcast(bitcast(size, f32) + anchor, u32) - _bits_of(anchor)
    pattern = select(size < _bits_of(dtype.smallest_normal), subnormal, normal)
    for_nan = 0 if format.specials is Specials.NONE else (1 << dtype.bits - 1) - 1
    pattern = select(isnan(value), for_nan, pattern | bits >> 31 << dtype.bits - 1)
    return bitcast((u16 if dtype is f16 else u8)(pattern), dtype)


def widen(value: Any) -> Any:
    dtype, format = value.dtype, value.dtype.element
    if dtype is tf32:
        return bitcast(value, f32)
    pattern = u32(bitcast(value, u16 if dtype.itemsize == 2 else u8))
    if dtype is bf16:
        return bitcast(pattern << 16, f32)
    if dtype is ue8m0:
        return bitcast(select(pattern == 0xFF, _NAN, maximum(pattern << 23, 0x400000)), f32)
    places, sign_bit = format.precision - 1, dtype.bits - 1
    size, greatest = pattern % (1 << sign_bit), (1 << sign_bit) - 1
    normal = (size << _FRACTION_BITS - places) + (_BIAS - format.bias << _FRACTION_BITS)
    subnormal = bitcast(f32(size) * dtype.smallest_subnormal, u32)
    bits = select(size < 1 << places, subnormal, normal)
    if format.specials is Specials.IEEE:
        infinity = greatest >> places << places
        bits = select(size < infinity, bits, select(size == infinity, u32(_INFINITY), _NAN))
    elif format.specials is Specials.NAN:
        bits = select(size == greatest, _NAN, bits)
    return bitcast(bits | pattern >> sign_bit << 31, f32)
