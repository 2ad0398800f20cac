"""Normal floats, by the Box-Muller transform: two words give a radius and an angle, so two values.

For f32, the logarithm, sine and cosine are short polynomials. Their arguments are in a known range,
so they need none of the library's special cases. They also need no `fast_math`, which would make a
user's kernel and the op disagree.
"""

import math
from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.random import checks
from cubelet.ops.random.stream import BLOCK, Distribution, Draw, real_for, scalar, word_for

# Chebyshev interpolants, from the constant term up. The errors are 5e-7, 6e-8 and 1.1e-7.
# fmt: off
_LOG = (  # -2 log(1 + f) / f, for 1 + f from √½ to √2
    -1.9999999, 1.0000075, -0.66669214, 0.49937814, -0.39826697, 0.34556413, -0.32252496,
    0.19790702,
)
_SIN = 1.5707964, -0.6459638, 0.07968992, -0.0046741436, 0.0001516717  # sin(t π/2) / t, in t² ≤ 1
_COS = 0.99999994, -1.2336982, 0.25365067, -0.020810515, 0.0008581345  # cos(t π/2), in t² ≤ 1
# fmt: on
_BITS_OF_ROOT_HALF, _EXPONENT_BITS = 0x3F3504F3, -1 << 23


@dataclass(init=False)
class Normal(Distribution):
    """A value past the range of `dtype` becomes its greatest or least."""

    mean: Any
    std: Any
    dtype: cl.DType

    def __init__(self, mean: Any = 0, std: Any = 1, dtype: Any = cl.f32) -> None:
        self.dtype = kind = operands.dtype("dtype", dtype, operands.FLOATS)
        self.mean = scalar(real_for(kind), checks.real("mean", mean, kind.min, kind.max))
        self.std = scalar(real_for(kind), checks.real("std", std, 0, kind.max))

    def _sample(self, draw: Draw) -> Any:
        words, pair = draw(word_for(self.dtype)), _f64_pair if self.dtype is cl.f64 else _f32_pair
        standard = cl.line(*(z for n in range(0, BLOCK, 2) for z in pair(words[n], words[n + 1])))
        scaled = cl.fma(standard, self.std, self.mean)
        return self.dtype(cl.fmin(cl.fmax(scaled, self.dtype.min), self.dtype.max))


def _f32_pair(first: Any, second: Any) -> tuple[Any, Any]:
    # The lowest bit turns the point by half a circle, and the others by up to a quarter either way.
    radius = _root(_radius_squared(cl.fma(cl.f32(first), 2.0**-32, 2.0**-33)))
    radius = cl.bitcast(cl.bitcast(radius, cl.u32) ^ second << 31, cl.f32)
    t = cl.f32(cl.i32(second)) * 2.0**-31
    return radius * _polynomial(t * t, _COS), radius * t * _polynomial(t * t, _SIN)


def _f64_pair(first: Any, second: Any) -> tuple[Any, Any]:
    radius = cl.sqrt(-2 * cl.log(cl.fma(cl.f64(first), 2.0**-64, 2.0**-65)))
    angle = cl.f64(cl.i64(second)) * (math.pi * 2.0**-64)
    radius = cl.select(second & 1, -radius, radius)
    return radius * cl.cos(angle), radius * cl.sin(angle)


def _radius_squared(u: Any) -> Any:
    """-2 log(u), for u in (0, 1]. It is never 0."""
    bits = cl.bitcast(u, cl.i32)
    exponent = bits - _BITS_OF_ROOT_HALF & _EXPONENT_BITS
    f = cl.bitcast(bits - exponent, cl.f32) - 1
    # u = 1 stands for all that rounds to it, which gives 2**-25 on average.
    whole = cl.fma(cl.f32(exponent), -2 * math.log(2) * 2.0**-23, 2.0**-25)
    return cl.fma(f, _polynomial(f, _LOG), whole)


def _root(x: Any) -> Any:
    """On a GPU, an exact square root takes several steps and a branch more than `rsqrt`."""
    has_rsqrt = cl.target().supports(cl.hardware.Feature.MATHS_LIBRARY)
    return x * cl.rsqrt(x) if has_rsqrt else cl.sqrt(x)


def _polynomial(x: Any, coefficients: tuple[float, ...]) -> Any:
    first, *others = coefficients
    return cl.fma(_polynomial(x, tuple(others)), x, first) if others else first
