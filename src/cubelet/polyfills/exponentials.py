"""Exponentials, and the hyperbolic and error functions that are made of them."""

import math
from typing import Any

from cubelet.lang.dtypes import i32
from cubelet.lang.maths import copysign, rint, select
from cubelet.lang.values import DType
from cubelet.polyfills import coefficients, machine
from cubelet.polyfills.precision import (
    LN2,
    Pair,
    bias,
    digits,
    head,
    pieces,
    polynomial,
    power_of_two,
)


def reach(dtype: DType) -> int:
    """Two to this power overflows, even when halved, and its reciprocal rounds to 0."""
    return bias(dtype) + digits(dtype) + 2


def _at_most(x: Any, limit: float) -> Any:
    return select(x > limit, limit, x)  # NaN passes


def _within(x: Any, limit: float) -> Any:
    return _at_most(select(x < -limit, -limit, x), limit)


def _reduce(x: Any) -> tuple[Any, Any, Any]:
    """n, r and a small correction to r, for x = n ln 2 + r."""
    high, low = pieces(LN2, digits(x.dtype) - 12, digits(x.dtype))  # so that n * high is exact
    n = rint(x * float(1 / LN2))
    return machine.truncate(n, i32), x - n * high, n * -low


def _near_zero(r: Any) -> Any:
    """exp(r) - 1, for r up to ln 2 / 2."""
    return r + r * r * polynomial(r, coefficients.EXP)


def _scaled(x: Any, exponent: Any) -> Any:
    """In two steps, so that it can overflow, or end among the subnormal numbers."""
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def exp(x: Any, doublings: int = 0) -> Any:
    n, r, correction = _reduce(_within(x, reach(x.dtype) * math.log(2)))
    return _scaled(1 + _near_zero(r + correction), n + doublings)


def exp_of_pair(x: Pair) -> Any:
    """Close enough that a result that is exact comes out exact."""
    limit = reach(x.high.dtype) * math.log(2)
    n, r, correction = _reduce(_within(x.high, limit))
    rest = Pair(r) + Pair(correction + select(abs(x.high) < limit, x.low, 0))
    r, linear = rest.high, Pair.of(1, rest.high)
    small = linear.low + rest.low * linear.high + r * r * polynomial(r, coefficients.EXP)
    return _scaled(linear.high + small, n)


def exp2(x: Any) -> Any:
    x = _within(x, reach(x.dtype))
    n = rint(x)
    return _scaled(1 + _near_zero((x - n) * math.log(2)), machine.truncate(n, i32))


def _saturation(dtype: DType) -> float:
    """Past this, exp(-x) is lost beside 1."""
    return (digits(dtype) + 3) * math.log(2)


def _expm1_of_parts(n: Any, r: Any) -> Any:
    scale = power_of_two(n, r.dtype)
    return scale * _near_zero(r) + (scale - 1)


def _moderate_expm1(x: Any) -> Any:
    n, r, correction = _reduce(x)
    return _expm1_of_parts(n, r + correction)


def expm1(x: Any) -> Any:
    limit = _saturation(x.dtype)
    return select(x > limit, exp(x), copysign(_moderate_expm1(_within(x, limit)), x))


def tanh(x: Any) -> Any:
    doubled = _at_most(2 * abs(x), _saturation(x.dtype))
    n = rint(doubled * float(1 / LN2))  # the error of n ln 2 shrinks with the slope of tanh
    grown = _expm1_of_parts(machine.truncate(n, i32), doubled - n * float(LN2))
    return copysign(grown / (grown + 2), x)


def sinh(x: Any) -> Any:
    limit = _saturation(x.dtype)
    grown = _moderate_expm1(_at_most(abs(x), limit))
    return copysign(select(abs(x) > limit, exp(abs(x), -1), (grown + grown / (grown + 1)) / 2), x)


def cosh(x: Any) -> Any:
    half = exp(abs(x), -1)
    return half + 0.25 / half


def erf(x: Any) -> Any:
    size = _at_most(abs(x), 6)
    slope = polynomial(size * size, coefficients.ERF)
    is_tiny = size < 16 * x.dtype.smallest_normal  # a shader would flush the product
    near = select(is_tiny, size * (1 + slope), size + size * slope)
    exponent = polynomial((size - 2) / (size + 2), coefficients.ERF_TAIL) - size * size
    return copysign(select(size < 1, near, -_moderate_expm1(exponent)), x)


def erf_by_exp2(x: Any) -> Any:
    """For f32. Computing both ranges takes fewer instructions than choosing coefficients does."""
    near = x + x * polynomial(x * x, coefficients.ERF)
    far = 1 - machine.exp2(polynomial(abs(x), coefficients.ERF_EXPONENT))
    return select(abs(x) >= 1, copysign(far, x), near)


def erfc(x: Any) -> Any:
    size = _at_most(abs(x), 28)
    scaled = (1 + polynomial((size - 4) / (size + 4), coefficients.ERFC)) / (1 + 2 * size)
    upper = head(size)
    tail = scaled * exp_of_pair(Pair.of(-upper * upper, (upper - size) * (upper + size)))
    return select(x < 0, 2 - tail, tail)
