"""The logarithm of the gamma function."""

import math
from typing import Any

from cubelet.lang.maths import isinf, isnan, log, log1p, rint, select, sin
from cubelet.polyfills import coefficients
from cubelet.polyfills.precision import polynomial

_STIRLING_FROM = 8


def _of_small(x: Any) -> Any:
    """Steps from the nearest integer to 2, where a polynomial keeps the zeros at 1 and 2 exact."""
    n = rint(x)
    t = x - n
    product = x.dtype(1)
    for k in range(2, _STIRLING_FROM):
        product *= select(n > k, k + t, 1)
    steps = log(select(n == 0, x, product))
    steps = select(n == 0, -steps, steps) - log1p(select(n < 2, t, 0))
    return t * polynomial(t, coefficients.LGAMMA) + steps


def _of_large(x: Any) -> Any:
    series = polynomial(1 / x / x, coefficients.STIRLING) / x
    return (x - 0.5) * (log(x) - 1) + (series + (math.log(2 * math.pi) - 1) / 2)


def lgamma(x: Any) -> Any:
    size = abs(x)
    of_size = select(size < _STIRLING_FROM, _of_small(size), _of_large(size))
    gap = abs(size - rint(size))
    reflected = -log(size * sin(math.pi * gap) / math.pi) - of_size
    is_tiny = size < x.dtype.eps**2  # where the two sides agree, and that product could underflow
    result = select((x > 0) | is_tiny, of_size, reflected)
    return select(isnan(x), x, select(isinf(x) | (x <= 0) & (gap == 0), math.inf, result))
