"""Casts and extremes of floats."""

from typing import Any

from cubelet.lang.dtypes import bf16, f32, u16, u32
from cubelet.lang.functions import func
from cubelet.lang.maths import bitcast, isnan, select
from cubelet.lang.values import DType
from cubelet.polyfills import machine


@func
def minimum(a: Any, b: Any) -> Any:
    return select((a < b) | isnan(a), a, b)


@func
def maximum(a: Any, b: Any) -> Any:
    return select((a > b) | isnan(a), a, b)


@func
def saturate(value: Any, dtype: DType) -> Any:
    lowest, highest = dtype.element.lowest, dtype.element.highest
    is_low, is_high = value <= float(lowest), value >= float(highest + 1)
    inside = machine.truncate(select(is_low | is_high | isnan(value), 0, value), dtype)
    return select(is_high, highest, select(is_low, lowest, inside))


@func
def round_by_way_of_f32(value: Any, dtype: DType) -> Any:
    """Sets the f32's last bit if it is inexact, so that the second rounding sees no false tie."""
    nearest = f32(value)
    has_grown = select(value < 0, nearest < value, nearest > value)
    odd = bitcast(bitcast(nearest, u32) - has_grown | 1, f32)
    return dtype(select(nearest == value, nearest, odd))


@func
def bf16_to_f32(value: Any) -> Any:
    return bitcast(u32(bitcast(value, u16)) << 16, f32)


@func
def f32_to_bf16(value: Any) -> Any:
    bits = bitcast(value, u32)
    nearest_even = bits + 0x7FFF + (bits >> 16 & 1) >> 16
    return bitcast(u16(select(isnan(value), 0x7FC0, nearest_even)), bf16)
