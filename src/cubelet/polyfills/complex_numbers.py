"""Arithmetic on complex numbers, from that on their parts."""

import math
from typing import Any

from cubelet.lang import maths
from cubelet.lang.maths import copysign, select


def add(a: Any, b: Any) -> Any:
    return a.dtype(a.real + b.real, a.imag + b.imag)


def sub(a: Any, b: Any) -> Any:
    return a.dtype(a.real - b.real, a.imag - b.imag)


def neg(z: Any) -> Any:
    return z.dtype(-z.real, -z.imag)


def mul(a: Any, b: Any) -> Any:
    return a.dtype(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def div(a: Any, b: Any) -> Any:
    """Smith's method, which squares nothing, and so overflows only where the result does."""
    is_wide = abs(b.real) >= abs(b.imag)
    large, small = select(is_wide, b.real, b.imag), select(is_wide, b.imag, b.real)
    x, y = select(is_wide, a.real, a.imag), select(is_wide, a.imag, a.real)
    ratio = small / large
    scale = large + small * ratio
    turned = (y - x * ratio) / scale
    quotient = a.dtype((x + y * ratio) / scale, select(is_wide, turned, -turned))
    return select(b == 0, a.dtype(a.real / abs(large), a.imag / abs(large)), quotient)


def eq(a: Any, b: Any) -> Any:
    return (a.real == b.real) & (a.imag == b.imag)


def ne(a: Any, b: Any) -> Any:
    return ~eq(a, b)


def _times(size: Any, factor: Any) -> Any:
    """A factor of 0 wins over an infinite size."""
    return select(factor == 0, factor * copysign(1.0, size), size * factor)


def exp(z: Any) -> Any:
    size = maths.exp(z.real)
    return z.dtype(size * maths.cos(z.imag), _times(size, maths.sin(z.imag)))


def log(z: Any) -> Any:
    size = abs(z)
    large, small = maths.maximum(abs(z.real), abs(z.imag)), maths.minimum(abs(z.real), abs(z.imag))
    near_one = maths.log1p((large - 1) * (large + 1) + small * small) / 2
    return z.dtype(select(abs(size - 1) < 0.5, near_one, maths.log(size)), maths.angle(z))


def sqrt(z: Any) -> Any:
    large = maths.sqrt(abs(z.real) / 2 + abs(z) / 2)
    small = select(maths.isinf(z.imag), math.inf, select(large == 0, 0, abs(z.imag) / (2 * large)))
    is_left = z.real < 0
    return z.dtype(select(is_left, small, large), copysign(select(is_left, large, small), z.imag))


def power(a: Any, b: Any) -> Any:
    at_zero = select(b.real > 0, a.dtype(0), a.dtype(math.nan, math.nan))
    return select(b == 0, 1, select(a == 0, at_zero, exp(mul(b, log(a)))))


def sinh(z: Any) -> Any:
    x, y = z.real, z.imag
    return z.dtype(maths.sinh(x) * maths.cos(y), _times(maths.cosh(x), maths.sin(y)))


def cosh(z: Any) -> Any:
    x, y = z.real, z.imag
    return z.dtype(maths.cosh(x) * maths.cos(y), _times(maths.sinh(x), maths.sin(y)))


def tanh(z: Any) -> Any:
    along, across = maths.tanh(z.real), maths.tan(z.imag)
    scale = 1 + maths.square(along * across)
    shrunk = across / maths.cosh(z.real) / maths.cosh(z.real)
    return z.dtype(along * (1 + across * across) / scale, shrunk / scale)


def _turned(function: Any, z: Any) -> Any:
    """-i function(i z)"""
    turned = function(z.dtype(-z.imag, z.real))
    return z.dtype(turned.imag, -turned.real)


def sin(z: Any) -> Any:
    return _turned(sinh, z)


def cos(z: Any) -> Any:
    return cosh(z.dtype(-z.imag, z.real))


def tan(z: Any) -> Any:
    return _turned(tanh, z)


def log10(z: Any) -> Any:
    natural = log(z)
    return z.dtype(natural.real / math.log(10), natural.imag / math.log(10))


# The inverses are Kahan's, in which the sign of a zero chooses the side of a branch cut.


def _roots(z: Any) -> tuple[Any, Any]:
    """Of 1 - z and 1 + z."""
    return sqrt(z.dtype(1 - z.real, -z.imag)), sqrt(z.dtype(1 + z.real, z.imag))


def arcsin(z: Any) -> Any:
    a, b = _roots(z)
    across = maths.arcsinh(a.real * b.imag - a.imag * b.real)
    return z.dtype(maths.arctan2(z.real, a.real * b.real - a.imag * b.imag), across)


def arccos(z: Any) -> Any:
    a, b = _roots(z)
    across = maths.arcsinh(b.real * a.imag - b.imag * a.real)
    return z.dtype(2 * maths.arctan2(a.real, b.real), across)


def arccosh(z: Any) -> Any:
    angle = arccos(z)
    return z.dtype(abs(angle.imag), copysign(angle.real, z.imag))


def arctanh(z: Any) -> Any:
    x, y = abs(z.real), z.imag
    near, far = maths.hypot(1 - x, y), maths.hypot(1 + x, y)
    along = select(
        near < 0.5, (maths.log(far) - maths.log(near)) / 2, maths.log1p(x / near / near * 4) / 4
    )
    return z.dtype(copysign(along, z.real), maths.arctan2(y, ((1 - x) * (1 + x) - y * y) / 2) / 2)


def arcsinh(z: Any) -> Any:
    return _turned(arcsin, z)


def arctan(z: Any) -> Any:
    return _turned(arctanh, z)
