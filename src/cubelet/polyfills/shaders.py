"""What shading languages lack, or let a driver get wrong by assuming that there is no NaN."""

import math
from typing import Any

from cubelet.lang import bits
from cubelet.lang.dtypes import f32, f64, u32, u64
from cubelet.lang.maths import bitcast, isnan, select
from cubelet.polyfills.narrow_floats import rounded_off
from cubelet.polyfills.precision import bits_of, size_bits

_EXTRA_DIGITS = 29  # that an f64 has beyond an f32's
_EXTRA_BIAS = 1023 - 127 << 52


def is_nan(x: Any, same: Any) -> Any:
    return size_bits(x) > bits_of(x.dtype(math.inf))


def is_number(x: Any, same: Any) -> Any:
    return ~is_nan(x, same)


def truth(x: Any) -> Any:
    return size_bits(x) != 0


def widen_to_f64(x: Any) -> Any:
    """From an f32's bits, since a driver's cast may flush subnormals."""
    size = size_bits(x)
    shifted = u64(size) << _EXTRA_DIGITS
    normal = select(size < bits_of(f32(math.inf)), shifted + _EXTRA_BIAS, shifted | 0x7FF << 52)
    subnormal = bits_of(f64(size) * f32.smallest_subnormal)
    pattern = select(size < bits_of(f32(f32.smallest_normal)), subnormal, normal)
    return bitcast(pattern | u64(bits_of(x) >> 31) << 63, f64)


def round_to_f32(x: Any) -> Any:
    """To nearest even, and also by way of bits."""
    size, overflow = size_bits(x), bits_of(f64(2.0**128))
    normal = rounded_off(select(size < overflow, size, overflow) - _EXTRA_BIAS, _EXTRA_DIGITS)
    # Beside this number, an f64 has just the places that a subnormal f32 has.
    anchor = f64(f32.smallest_subnormal * 2.0**52)
    subnormal = bits_of(bitcast(size, f64) + anchor) - bits_of(anchor)
    pattern = u32(select(size < bits_of(f64(f32.smallest_normal)), subnormal, normal))
    pattern = select(isnan(x), bits_of(f32(math.nan)), pattern)
    return bitcast(pattern | u32(bits_of(x) >> 63) << 31, f32)


def copysign(size: Any, sign: Any) -> Any:
    return bitcast(size_bits(size) | bits_of(sign) & 1 << sign.dtype.bits - 1, size.dtype)


def minimum(a: Any, b: Any) -> Any:
    return select(isnan(b) | ~isnan(a) & (b < a), b, a)


def maximum(a: Any, b: Any) -> Any:
    return select(isnan(b) | ~isnan(a) & (b > a), b, a)


def fmin(a: Any, b: Any) -> Any:
    return select(isnan(a) | ~isnan(b) & (b < a), b, a)


def fmax(a: Any, b: Any) -> Any:
    return select(isnan(a) | ~isnan(b) & (b > a), b, a)


def keeping_nan(*arguments: Any) -> Any:
    """The last argument, called on the others. A driver may make its clamps skip NaN."""
    *operands, function = arguments
    result = function(*operands)
    for operand in operands:
        result = select(isnan(operand), operand, result)
    return result


def _halves(value: Any) -> tuple[Any, Any]:
    return u32(u64(value) >> 32), u32(value)


def popcount(value: Any) -> Any:
    high, low = map(bits.popcount, _halves(value))
    return high + low


def leading_zeros(value: Any) -> Any:
    high, low = map(bits.leading_zeros, _halves(value))
    return select(high == 32, 32 + low, high)


def reverse_bits(value: Any) -> Any:
    high, low = map(bits.reverse_bits, _halves(value))
    return u64(low) << 32 | u64(high)
