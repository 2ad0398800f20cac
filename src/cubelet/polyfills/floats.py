"""Casts, extremes and the algebraic functions of floats."""

import math
from typing import Any

from cubelet.lang.dtypes import bf16, f32, u16, u32
from cubelet.lang.functions import func
from cubelet.lang.maths import bitcast, copysign, isinf, isnan, select, sqrt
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


def round_by_way_of_f32(value: Any, dtype: DType) -> Any:
    """Sets the f32's last bit if it is inexact, so that the second rounding sees no false tie."""
    nearest = f32(value)
    has_grown = select(value < 0, nearest < value, nearest > value)
    odd = bitcast(bitcast(nearest, u32) - has_grown | 1, f32)
    return dtype(select(nearest == value, nearest, odd))


def bf16_to_f32(value: Any) -> Any:
    return bitcast(u32(bitcast(value, u16)) << 16, f32)


def f32_to_bf16(value: Any) -> Any:
    bits = bitcast(value, u32)
    nearest_even = bits + 0x7FFF + (bits >> 16 & 1) >> 16
    return bitcast(u16(select(isnan(value), 0x7FC0, nearest_even)), bf16)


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
