"""Casts, extremes and the algebraic functions of floats."""

import math
from typing import Any

from cubelet.lang.functions import func
from cubelet.lang.maths import copysign, exp, isinf, isnan, select, sqrt
from cubelet.lang.values import DType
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


def sigmoid(x: Any) -> Any:
    """With no overflow, and no lost digits at either end."""
    small = exp(-abs(x))
    return select(x < 0, small, 1) / (1 + small)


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
