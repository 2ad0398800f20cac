"""What operations compute, where NumPy's function of the same name is not already the answer.

The constant folder and the simulator both call these, so folding cannot differ from running.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from cubelet.ir.types import (
    BOOL,
    BY_NUMPY_NAME,
    C128,
    F16,
    F32,
    F64,
    I8,
    TF32,
    UNSIGNED,
    ScalarType,
    Specials,
)

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def cast(values: Array, to: ScalarType) -> Array:
    if values.dtype.type.__module__ != "numpy" or values.dtype == F16.numpy:
        values = _widened(values)
    if to is BOOL:
        return np.asarray(values != 0)
    if to.is_integer and values.dtype.kind == "f":
        values = _saturate(values, I8 if to.is_storage else to)
        values = values.clip(to.lowest, to.highest)
    if to.is_integer and to.is_storage:
        return (values.astype(np.uint8) % (1 << to.width)).view(to.numpy)
    if to.is_float and to.precision < F32.precision and to is not F16:
        values = values if values.dtype == np.float32 else _round_to_odd_f32(values)
        if to.is_storage:
            return _to_tf32(values) if to is TF32 else _to_minifloat(values, to)
    return values.astype(to.numpy)


def _widened(values: Array) -> Array:
    """The bits that a narrow type does not use are ignored."""
    source = BY_NUMPY_NAME[values.dtype.name]
    if source.width < 8:
        values = (values.view(np.uint8) % (1 << source.width)).view(values.dtype)
    return values.astype(np.float32 if source.is_float else np.int8)


def _to_tf32(values: Array) -> Array:
    bits = values.view(np.uint32)
    nearest_even = bits + 0xFFF + (bits >> 13 & 1) >> 13 << 13
    return np.where(np.isnan(values), np.uint32(0x7FFFE000), nearest_even).view(np.float32)


def _to_minifloat(values: Array, to: ScalarType) -> Array:
    """It saturates. NaN becomes the greatest positive pattern, or 0 where there is no NaN."""
    values = values.clip(to.least, to.largest)
    if to.precision == 1:  # versions of ml_dtypes differ here. Ties go up.
        fraction, exponent = np.frexp(values)
        values = np.ldexp(np.where(fraction < 0.75, 0.5, 1), exponent) + 0 * values
    bits = values.astype(to.numpy).view(np.uint8)
    for_nan = 0 if to.specials is Specials.NONE else 0xFF if to.least > 0 else 0x7F
    return np.where(np.isnan(values), np.uint8(for_nan), bits).view(to.numpy)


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


def leading_zeros(values: Array) -> Array:
    smeared = values.view(UNSIGNED[8 * values.itemsize].numpy)
    for shift in 1, 2, 4, 8, 16, 32:
        smeared = smeared | smeared >> shift
    return popcount(~smeared).view(values.dtype)


def reverse_bits(values: Array) -> Array:
    bits = np.unpackbits(np.ascontiguousarray(values.byteswap()).view(np.uint8))
    return np.packbits(bits, bitorder="little").view(values.dtype)


def make_complex(real: Array, imaginary: Array) -> Array:
    parts = np.stack(np.broadcast_arrays(real, imaginary), axis=-1)
    return parts.view(f"c{2 * real.itemsize}")[..., 0]


def rounded_once(function: Callable[..., Any]) -> Callable[..., Array]:
    """Evaluates in f64, so that narrower results do not depend on NumPy's build."""

    def evaluate(*operands: Array) -> Array:
        wide = C128 if operands[0].dtype.kind == "c" else F64
        exact = np.asarray(function(*(cast(operand, wide) for operand in operands)), wide.numpy)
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


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, or past the greatest float
        return math.inf


lgamma = np.frompyfunc(_lgamma, 1, 1)


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def cbrt(x: Array) -> Array:
    """Adds a Newton step, since without AVX-512 NumPy's is glibc's, which errs by over 3 ULP."""
    root = np.cbrt(x)
    with np.errstate(invalid="ignore"):
        step = (root - x / (root * root)) / 3
    return np.where(np.isfinite(step), root - step, root)


def permute_bytes(low: Array, high: Array, selector: Array) -> Array:
    both = high.astype(np.uint64) << np.uint64(32) | low
    chosen = [both >> (selector >> 4 * n & 7) * 8 & np.uint64(0xFF) for n in range(4)]
    return np.asarray(sum(x.astype(np.uint32) << 8 * n for n, x in enumerate(chosen)), np.uint32)


def fma_pairs(element: ScalarType, *words: Array) -> Array:
    a, b, c = (
        np.array(x, np.uint32)[..., None].view(element.numpy) for x in np.broadcast_arrays(*words)
    )
    exact = cast(a, F64) * cast(b, F64) + cast(c, F64)
    return np.ascontiguousarray(cast(exact, element)).view(np.uint32)[..., 0]


def dot_bytes(is_a_signed: bool, is_b_signed: bool, a: Array, b: Array, total: Array) -> Array:
    left, right = (
        np.ascontiguousarray(words)[..., None].view(np.int8 if is_signed else np.uint8)
        for words, is_signed in ((a, is_a_signed), (b, is_b_signed))
    )
    return np.asarray(total + (left.astype(np.int32) * right).sum(axis=-1, dtype=np.int32))
