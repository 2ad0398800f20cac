"""A block's scale: how it is chosen, divided by and multiplied by."""

import math
from typing import Any

import cubelet as cl

_FRACTION_BITS, _BIAS, _INFINITY = 23, 127, 0x7F800000
_MXINT8_PLACES = 6  # binary places, after its point


@cl.func
def magnitude(line: Any, sign: int = 0) -> Any:
    """The bits of the largest size in a line. As integers they keep their order, with NaN last.

    With a `sign`, elements of the other sign count as 0.
    """
    if sign:
        line = cl.select(cl.f32(line) * sign < 0, 0, cl.f32(line))
    sizes = abs(cl.f32(line))
    if cl.target().supports(cl.hardware.Feature.NAN_EXTREMES):  # one instruction, `abs` included
        return cl.bitcast(max(sizes), cl.u32)
    return max(cl.bitcast(cl.f32(line), cl.u32) & 0x7FFFFFFF)


@cl.func
def choose(largest: Any, dtype: cl.DType, scale_dtype: cl.DType) -> Any:
    """The scale of a block whose `magnitude` is `largest`. It is never zero or infinite."""
    if scale_dtype is cl.ue8m0:
        top_exponent = math.floor(math.log2(dtype.part.max)) - _places(dtype, scale_dtype)
        exponent = max(cl.i32(largest >> _FRACTION_BITS) - top_exponent, 0)
        return cl.bitcast(cl.u8(cl.select(largest < _INFINITY, exponent, 0xFF)), cl.ue8m0)
    return _rounded_up(cl.bitcast(largest, cl.f32) / dtype.part.max, largest, scale_dtype)


def choose_range(above: Any, below: Any, dtype: cl.DType, scale_dtype: cl.DType) -> tuple[Any, Any]:
    """The scale and the zero point of a block with those `magnitude`s on each side of 0."""
    (high, low), most = (cl.bitcast(x, cl.f32) for x in (above, below)), dtype.part.max
    step = cl.select(high + low < math.inf, (high + low) / most, high / most + low / most)
    scale = _rounded_up(step, cl.maximum(above, below), scale_dtype)
    return scale, cl.u8(cl.minimum(cl.rint(low / cl.f32(scale)), most))


@cl.func
def _rounded_up(step: Any, largest: Any, scale_dtype: cl.DType) -> Any:
    least = max(scale_dtype.smallest_subnormal, cl.f32.smallest_normal)  # shaders flush below it
    wanted = cl.fmax(step, least)
    scale = scale_dtype(wanted)
    if scale_dtype is not cl.f32:  # rounded up, so that no value is clipped
        scale = cl.bitcast(cl.bitcast(scale, cl.u16) + cl.u16(cl.f32(scale) < wanted), scale_dtype)
    return cl.select((largest < _INFINITY) & (wanted <= scale_dtype.max), scale, math.nan)


class ScaleDivisor:
    """Divides by a scale, with the work that does not depend on the dividend done once."""

    def __init__(self, scale: Any, dtype: cl.DType, zero: Any = None) -> None:
        self.is_power_of_two, self.zero = scale.dtype is cl.ue8m0, zero
        if self.is_power_of_two:
            exponent, places = cl.i32(cl.bitcast(scale, cl.u8)), _places(dtype, cl.ue8m0)
            self.is_nan = exponent == 0xFF
            # MXINT8's reciprocal reaches 2**133, so it takes two factors.
            lift = cl.select(exponent < _BIAS, places, 0) if places else 0
            self.lift = _power_of_two(lift)
            self.reciprocal = _power_of_two(_BIAS + places - lift - exponent)
        else:
            self.is_nan = cl.isnan(cl.f32(scale))
            # Tiny numbers are lifted, or their remainders would underflow.
            self.lift = cl.select(cl.f32(scale) < 2.0**-60, cl.f32(2.0**60), cl.f32(1))
            self.scale = cl.f32(scale) * self.lift
            self.reciprocal = 1 / self.scale

    def divide(self, value: Any) -> Any:
        dividend = cl.f32(value) * self.lift
        estimate = dividend * self.reciprocal
        if self.is_power_of_two:
            return estimate
        # One correction gives the bits of a division, for a third of its instructions.
        excess = cl.fma(estimate, self.scale, -dividend)
        quotient = cl.fma(-excess, self.reciprocal, estimate)
        return quotient if self.zero is None else cl.rint(quotient) + cl.f32(self.zero)


def multiply(values: Any, scale: Any, zero: Any, dtype: cl.DType, result_dtype: cl.DType) -> Any:
    if scale is None:
        return values
    wide = cl.f64 if result_dtype is cl.f64 else cl.f32
    if places := _places(dtype, scale.dtype):
        values = values * 2.0**-places
    products = (wide(values) if zero is None else wide(values) - wide(zero)) * wide(scale)
    if wide is cl.f64 or scale.dtype is cl.ue8m0:
        return products
    # A scale that was rounded up must not take the greatest finite input to infinity.
    most = dtype.part.max if zero is None else dtype.part.max / 2
    is_near = abs(wide(scale)) <= result_dtype.max / most * (1 + cl.bf16.eps)
    bound = cl.select(is_near, wide(result_dtype.max), math.inf)
    clamped = cl.maximum(cl.minimum(products, bound), -bound)
    return cl.select(cl.isinf(values), products, clamped) if dtype is cl.e5m2 else clamped


def _places(dtype: cl.DType, scale_dtype: cl.DType) -> int:
    return _MXINT8_PLACES if dtype is cl.i8 and scale_dtype is cl.ue8m0 else 0


def _power_of_two(exponent: Any) -> Any:
    return cl.bitcast(cl.i32(exponent + _BIAS) << _FRACTION_BITS, cl.f32)
