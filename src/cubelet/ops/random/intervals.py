"""Uniform floats, with the same bits on every device.

`low + u * (high - low)` can round up to `high`, can overflow, and depends on whether the device
fuses it. So an integer is drawn instead, and scaled by a power of two, which rounds nothing.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.random import checks
from cubelet.ops.random.stream import Distribution, Draw, real_for, scalar, word_for


@dataclass(init=False)
class Uniform(Distribution):
    """Floats from `low` up to, but not including, `high`."""

    # The grid: `count` multiples of `step`, which is 2**exponent, from `first * step` on.
    first: Any
    count: Any
    step: Any
    exponent: Any
    dtype: cl.DType

    def __init__(self, low: Any = 0, high: Any = 1, dtype: Any = cl.f32) -> None:
        self.dtype = operands.dtype("dtype", dtype, operands.FLOATS)
        bounds = _bound("low", low, self.dtype), _bound("high", high, self.dtype)
        self.first, self.count, self.step, self.exponent = _grid(*bounds, self.dtype)

    def _sample(self, draw: Draw) -> Any:
        real, word, whole = real_for(self.dtype), word_for(self.dtype), _whole_for(self.dtype)
        multiple = whole(self.first) + whole(cl.mul_hi(draw(word), self.count))
        if self.dtype is not real:
            multiple = _rounded_down(multiple, whole(self.exponent), self.dtype)
        if cl.target().supports(cl.hardware.Feature.IEEE_FLOATS):
            return self.dtype(real(multiple) * self.step)
        return self.dtype(_scaled_by_bits(multiple, whole(self.exponent), real))


def _rounded_down(multiple: Any, exponent: Any, dtype: cl.DType) -> Any:
    """Clears the bits that a narrow type lacks, so that each value is as likely as its gap is wide.

    Rounding to nearest would reach `high`.
    """
    length = 32 - cl.leading_zeros(multiple ^ multiple >> 31)
    digits = 1 - _exponent(dtype.eps)
    below_subnormals = cl.maximum(_exponent(dtype.smallest_subnormal) - exponent, 0)
    dropped = cl.maximum(length - digits, below_subnormals)
    return multiple & cl.i32(-1) << (dropped & 31)  # the mask spares a test of the shift's size


def _scaled_by_bits(multiple: Any, exponent: Any, real: cl.DType) -> Any:
    """`multiple * 2**exponent`, for devices that may flush a subnormal step or product."""
    whole, places, size = multiple.dtype, -_exponent(real.eps), abs(multiple)
    normal = cl.bitcast(real(size), whole) + (exponent << places)
    subnormal = size << exponent - _exponent(real.smallest_subnormal)
    bits = cl.select((size == 0) | (normal < 1 << places), subnormal, normal)
    return cl.bitcast(bits | multiple & whole.min, real)


def _whole_for(dtype: cl.DType) -> cl.DType:
    return cl.i64 if dtype.bits > 32 else cl.i32


@functools.lru_cache
def _grid(low: float, high: float, dtype: cl.DType) -> tuple[Any, Any, Any, Any]:
    start, stop = _interval(low, high, dtype)
    # The finest step whose multiples are all floats, out to the farther bound.
    step = _spacing(math.nextafter(max(abs(start), abs(stop)), 0), real_for(dtype))
    first, end = (math.ceil(bound / step) for bound in (start, stop))
    return (
        scalar(_whole_for(dtype), first),
        scalar(word_for(dtype), end - first),
        scalar(real_for(dtype), float(step)),
        scalar(cl.i32, _exponent(step)),
    )


def _interval(low: float, high: float, dtype: cl.DType) -> tuple[Fraction, Fraction]:
    """The least value to give, and the first one that is too great."""
    if high <= low:
        raise checks.refusal("high", high, f"more than `low`, which is {low}")
    # To nearest, so that `x < high` also holds where the comparison first rounds `high`.
    start, stop = _rounded(low, dtype, math.ceil), _rounded(high, dtype, round)
    if start >= high:
        raise cl.ArgumentError(f"no {dtype.name} lies from `low`, {low}, up to `high`, {high}")
    return start, stop if stop > start else _rounded(high, dtype, math.ceil)


def _bound(name: str, value: Any, dtype: cl.DType) -> Any:
    bound = checks.real(name, value, dtype.min, dtype.max)
    if checks.is_run_time(bound):
        advice = "a compile-time number; or make the Uniform on the host, and pass it to the kernel"
        raise checks.refusal(name, value, advice)
    return bound


def _rounded(number: float, dtype: cl.DType, rounding: Callable[[Fraction], int]) -> Fraction:
    spacing = _spacing(number, dtype)
    return rounding(Fraction(number) / spacing) * spacing


def _spacing(number: float, dtype: cl.DType) -> Fraction:
    """The gap between the values of `dtype` around a number."""
    return Fraction(math.ldexp(dtype.eps, _exponent(max(abs(number), dtype.smallest_normal))))


def _exponent(size: float | Fraction) -> int:
    """log2, rounded down."""
    return math.frexp(size)[1] - 1
