"""Logarithms, and the powers, roots and inverse hyperbolic functions that are made of them."""

import math
from fractions import Fraction
from typing import Any

from cubelet.lang.maths import bitcast, copysign, isinf, isnan, select, sqrt, trunc
from cubelet.polyfills import coefficients
from cubelet.polyfills.exponentials import exp_of_pair, reach
from cubelet.polyfills.precision import (
    LN2,
    LN10,
    Pair,
    bias,
    bits_of,
    digits,
    exponent_of,
    head,
    pieces,
    polynomial,
)


def _decompose(x: Any) -> tuple[Any, Any]:
    """n and f, for x = 2**n (1 + f), with 1 + f between √½ and √2."""
    dtype, places = x.dtype, digits(x.dtype)
    is_subnormal = x < 2.0 ** (1 - bias(dtype))
    lowest = bits_of(dtype(math.sqrt(0.5)))
    shifted = bits_of(select(is_subnormal, x * 2.0**places, x)) + (bits_of(dtype(1)) - lowest)
    n = exponent_of(bitcast(shifted, dtype)) - select(is_subnormal, places, 0)
    return dtype(n), bitcast(shifted % (1 << places - 1) + lowest, dtype) - 1


def _near_one(f: Any) -> Any:
    """log(1 + f), as 2 atanh(s), arranged so that the rounding of s reaches only a small term."""
    s = f / (2 + f)
    square, half_square = s * s, f * f / 2
    series = square * (2 / 3 + square * polynomial(square, coefficients.LOG))
    return f - (half_square - s * (half_square + series))


def _or_special(x: Any, logarithm: Any) -> Any:
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), logarithm, special)


def log(x: Any) -> Any:
    n, f = _decompose(x)
    high, low = pieces(LN2, digits(x.dtype) - 12, digits(x.dtype))
    return _or_special(x, n * high + (_near_one(f) + n * low))


def log2(x: Any) -> Any:
    n, f = _decompose(x)
    return _or_special(x, n + _near_one(f) * float(1 / LN2))


def log1p(x: Any) -> Any:
    rounded = 1 + x
    lost = select((rounded > 0) & (x < math.inf), (x - (rounded - 1)) / rounded, 0)
    return select(x == 0, x, log(rounded) + lost)


def _log_as_pair(x: Any) -> Pair:
    n, f = _decompose(x)
    divisor, dtype = Pair.of(2, f), x.dtype
    first, upper = head(f / divisor.high), head(divisor.high)
    remainder = f - first * upper - first * (divisor.high - upper + divisor.low)
    s = Pair.of(first, remainder / divisor.high)
    square = s * s
    tail = Pair(square.high * polynomial(square.high, coefficients.LOG))
    series = Pair(dtype(2)) + square * (Pair.constant(Fraction(2, 3), dtype) + tail)
    return Pair.constant(LN2, dtype) * Pair(n) + s * series


def log10(x: Any) -> Any:
    return _or_special(x, (_log_as_pair(x) * Pair.constant(1 / LN10, x.dtype)).high)


def power(x: Any, y: Any) -> Any:
    logarithm = _log_as_pair(abs(x))
    rough, exact = y * _or_special(abs(x), logarithm.high), logarithm * Pair(y)
    size = exp_of_pair(Pair(select(abs(rough) < reach(x.dtype), exact.high, rough), exact.low))
    size = select(abs(rough) < reach(x.dtype), size, select(rough < 0, 0, rough * math.inf))
    is_whole = y == trunc(y)
    signed = select(is_whole & (y / 2 != trunc(y / 2)), copysign(size, x), size)
    signed = select((x < 0) & ~is_whole & ~isinf(x), math.nan, signed)
    is_unit = select(x == -1, is_whole & (y / 2 == trunc(y / 2)), (y == 0) | (x == 1))
    return select(is_unit, 1, select((x == -1) & is_whole, -1, signed))


def cbrt(x: Any) -> Any:
    root = exp_of_pair(_log_as_pair(abs(x)) * Pair.constant(Fraction(1, 3), x.dtype))
    return select((x == 0) | isinf(x) | isnan(x), x, copysign(root, x))


def _is_huge(x: Any) -> Any:
    return x > 2.0 ** digits(x.dtype)


def arcsinh(x: Any) -> Any:
    size = abs(x)
    excess = select(_is_huge(size), size, size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(log1p(excess) + select(_is_huge(size), math.log(2), x.dtype(0)), x)


def arccosh(x: Any) -> Any:
    excess = select(_is_huge(x), x, x - 1 + sqrt((x - 1) * (x + 1)))
    return select(x < 1, math.nan, log1p(excess) + select(_is_huge(x), math.log(2), x.dtype(0)))


def arctanh(x: Any) -> Any:
    size = abs(x)
    return select(size > 1, math.nan, copysign(log1p(2 * size / (1 - size)) / 2, x))
