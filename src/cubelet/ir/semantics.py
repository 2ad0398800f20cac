"""What operations compute, where NumPy's function of the same name is not already the answer.

The constant folder and the simulator both call these, so folding cannot differ from running.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from cubelet.ir.types import BF16, BOOL, F16, F32, F64, UNSIGNED, ScalarType

Array: TypeAlias = npt.NDArray[Any]


def cast(values: Array, to: ScalarType) -> Array:
    source = values.dtype
    if to is BOOL:
        return np.asarray(values != 0)
    if source.kind not in "biuf" or source == F16.numpy:
        values = values.astype(np.float32)
    if to.is_integer and values.dtype.kind == "f":
        return _saturate(values, to)
    if to is BF16 and values.dtype != np.float32:
        values = _round_to_odd_f32(values)
    return values.astype(to.numpy)


def _saturate(values: Array, to: ScalarType) -> Array:
    too_high, too_low = values >= float(to.highest + 1), values <= float(to.lowest)
    result = np.where(too_high | too_low | np.isnan(values), 0, values).astype(to.numpy)
    result[too_high], result[too_low] = to.highest, to.lowest
    return result


def _round_to_odd_f32(values: Array) -> Array:
    """An f32 whose last bit is set if it is inexact, so that rounding it again is right."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        # Fold the bits that f64 cannot hold into one that it can.
        is_huge = np.abs(values.astype(np.float64)) >= 2.0**53
        values = np.where(is_huge & (values & 2047 != 0), values >> 11 << 11 | 2048, values)
    exact = values.astype(np.float64)
    nearest = exact.astype(np.float32)
    bits = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(exact)).astype(np.uint32)
    return np.where(nearest != exact, bits | 1, bits).view(np.float32)


def bitcast(values: Array, to: ScalarType) -> Array:
    return values.view(to.numpy)


def shift_left(values: Array, count: Array) -> Array:
    return np.where(_is_within_width(count), values << count, values.dtype.type(0))


def shift_right(values: Array, count: Array) -> Array:
    sign = values >> 8 * values.itemsize - 1 >> 1
    return np.where(_is_within_width(count), values >> count, sign)


def _is_within_width(count: Array) -> Array:
    return (count >= 0) & (count < 8 * count.itemsize)


def quotient(dividend: Array, divisor: Array) -> Array:
    return np.asarray((dividend - np.fmod(dividend, divisor)) // divisor)


def mul_hi(a: Array, b: Array) -> Array:
    return np.asarray(a.astype(object) * b.astype(object) >> 8 * a.itemsize).astype(a.dtype)


def popcount(values: Array) -> Array:
    unsigned = values.view(UNSIGNED[8 * values.itemsize].numpy)
    return np.asarray(np.bitwise_count(unsigned)).astype(values.dtype)


def rounded_once(function: Callable[..., Any]) -> Callable[..., Array]:
    """Evaluates in f64, so that narrower results do not depend on NumPy's build."""

    def evaluate(*operands: Array) -> Array:
        exact = np.asarray(function(*(cast(operand, F64) for operand in operands)), np.float64)
        if operands[0].itemsize == 2:  # devices compute 16-bit floats in f32
            exact = cast(exact, F32)
        return exact.astype(operands[0].dtype)

    return evaluate


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.itemsize == 8:
        return np.asarray(np.frompyfunc(_exact_fma, 3, 1)(a, b, c), np.float64)
    product, addend = cast(a, F64) * cast(b, F64), cast(c, F64)  # both exact
    total = product + addend
    addend_part = total - product
    error = (product - (total - addend_part)) + (addend - addend_part)
    # Round the sum to odd, or a tie that f64 made would round the wrong way in f32.
    is_nudged = np.isfinite(error) & (error != 0) & (total.view(np.uint64) & 1 == 0)
    total = np.where(is_nudged, np.nextafter(total, np.copysign(np.inf, error)), total)
    return np.asarray(total.astype(np.float32).astype(a.dtype))


def _exact_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    (an, ad), (bn, bd), (cn, cd) = (number.as_integer_ratio() for number in (a, b, c))
    numerator = an * bn * cd + cn * ad * bd
    try:
        return numerator / (ad * bd * cd)
    except OverflowError:
        return math.inf if numerator > 0 else -math.inf


erf = np.frompyfunc(math.erf, 1, 1)
erfc = np.frompyfunc(math.erfc, 1, 1)
