"""Casts, extremes and the algebraic functions of floats."""

import math
from collections.abc import Sequence
from typing import Any

from cubelet.lang.functions import func
from cubelet.lang.maths import copysign, exp, fma, fmax, isinf, isnan, select, sqrt
from cubelet.lang.values import DType, line
from cubelet.polyfills import machine
from cubelet.polyfills.precision import bias


def minimum(a: Any, b: Any) -> Any:
    return select(isnan(b), b, select(b < a, b, a))


def maximum(a: Any, b: Any) -> Any:
    return select(isnan(b), b, select(b > a, b, a))


def saturate(value: Any, dtype: DType) -> Any:
    lowest, highest = dtype.element.lowest, dtype.element.highest
    is_low, is_high = value <= float(lowest), value >= float(highest + 1)
    inside = machine.truncate(select(is_low | is_high | isnan(value), 0, value), dtype)
    return select(is_high, highest, select(is_low, lowest, inside))


def sigmoid(x: Any, by_reciprocal: bool) -> Any:
    """With no overflow, and no lost digits at either end.

    An exact division branches on its operands' range, which a divisor from 1 to 2 does not need.
    """
    small = exp(-abs(x))
    dividend, divisor = select(x < 0, small, 1), 1 + small
    return dividend * machine.reciprocal(divisor) if by_reciprocal else dividend / divisor


@func
def quotients(dividends: Sequence[Any], divisor: Any) -> Any:
    """Of f32. One correction of a product with the rounded reciprocal gives the rounded quotient.

    The reciprocal and the quotient must be normal numbers, and the remainder must be exact. Its
    last bit is 2**-47 of the dividend, so that must be over 2**-102. A zero keeps its sign only if
    the divisor is positive. For a divisor that fails, the bounds are NaN, which no number meets.
    """
    reciprocal, numbers = 1 / divisor, line(dividends)
    is_ordinary = (abs(divisor) >= 2.0**-126) & (abs(divisor) <= 2.0**126)
    least = select(is_ordinary, fmax(abs(reciprocal) * 2.0**-100, 2.0**-120), math.nan)
    zero = select(is_ordinary & (divisor > 0), divisor.dtype(0), math.nan)
    estimates = numbers * reciprocal
    results = fma(-fma(estimates, divisor, -numbers), reciprocal, estimates)
    if not all((abs(results) >= least) | (numbers == zero)):
        results = numbers / divisor
    return results


def rsqrt(x: Any) -> Any:
    return 1 / sqrt(x)


def hypot(a: Any, b: Any) -> Any:
    step = a.dtype(2.0 ** (bias(a.dtype) * 3 // 4))
    size, edge = abs(a) + abs(b), 2.0 ** (bias(a.dtype) // 3)
    scale = select(size > edge, 1 / step, select(size < 1 / edge, step, 1))  # keeps squares finite
    x, y = a * scale, b * scale
    return select(isinf(a) | isinf(b), math.inf, sqrt(x * x + y * y) / scale)


@func
def fmod(a: Any, b: Any) -> Any:
    """Long division, in which every step is exact."""
    rest, multiple = abs(a), abs(b)
    if not (rest < math.inf and multiple > 0):
        return math.nan
    while multiple * 2 <= rest:
        multiple *= 2
    while rest >= abs(b):
        if rest >= multiple:
            rest -= multiple
        multiple /= 2
    return copysign(rest, a)
