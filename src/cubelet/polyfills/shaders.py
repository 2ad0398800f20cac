"""What shading languages lack, or let a driver get wrong by assuming that there is no NaN."""

from typing import Any

from cubelet.lang import bits
from cubelet.lang.dtypes import u32, u64
from cubelet.lang.maths import bitcast, isnan, select
from cubelet.polyfills.precision import bits_of


def _size(x: Any) -> Any:
    return bits_of(x) & (1 << x.dtype.bits - 1) - 1


def is_nan(x: Any, same: Any) -> Any:
    return _size(x) > bits_of(x.dtype(float("inf")))


def is_number(x: Any, same: Any) -> Any:
    return ~is_nan(x, same)


def truth(x: Any) -> Any:
    return _size(x) != 0


def copysign(size: Any, sign: Any) -> Any:
    return bitcast(_size(size) | bits_of(sign) & 1 << sign.dtype.bits - 1, size.dtype)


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
