"""What the maths polyfills share: a float's fields, polynomials, and more than one float's digits.

Nothing here relies on a fused multiply-add, or is harmed by one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from cubelet.lang.dtypes import i32, u32, u64
from cubelet.lang.maths import bitcast
from cubelet.lang.values import DType

LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
LN10 = Fraction("2.302585092994045684017991454684364207601101488628772976033328")
PI = Fraction("3.141592653589793238462643383279502884197169399375105820974945")


def digits(dtype: DType) -> int:
    return dtype.element.precision


def bias(dtype: DType) -> int:
    return (1 << dtype.bits - digits(dtype) - 1) - 1


def word(dtype: DType) -> DType:
    return u32 if dtype.bits == 32 else u64


def bits_of(x: Any) -> Any:
    return bitcast(x, word(x.dtype))


def size_bits(x: Any) -> Any:
    """All but the sign."""
    return bits_of(x) & (1 << x.dtype.bits - 1) - 1


def is_negative(x: Any) -> Any:
    """Also true of -0."""
    return bits_of(x) >> x.dtype.bits - 1 != 0


def power_of_two(exponent: Any, dtype: DType) -> Any:
    """For the exponent of a normal number."""
    return bitcast(word(dtype)(exponent + bias(dtype)) << digits(dtype) - 1, dtype)


def exponent_of(x: Any) -> Any:
    """For a positive, normal number."""
    return i32(bits_of(x) >> digits(x.dtype) - 1) - bias(x.dtype)


def polynomial(x: Any, coefficients: dict[int, Any]) -> Any:
    *lower, total = coefficients[x.dtype.bits]
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def pieces(exact: Fraction, *widths: int) -> list[float]:
    """Floats of so many significant bits each, which add up to nearly `exact`."""
    parts = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(exact)[1] - width)
        parts.append(float(round(exact / unit) * unit))
        exact -= Fraction(parts[-1])
    return parts


def head(x: Any) -> Any:
    """The upper half of the digits. The product of two heads is exact."""
    dropped = (digits(x.dtype) + 1) // 2
    return bitcast(bits_of(x) >> dropped << dropped, x.dtype)


@dataclass(frozen=True)
class Pair:
    """A sum that is left undone, where `low` is within the rounding of `high`."""

    high: Any
    low: Any = 0.0

    @staticmethod
    def constant(exact: Fraction, dtype: DType) -> Pair:
        return Pair(*map(dtype, pieces(exact, digits(dtype), digits(dtype))))

    @staticmethod
    def of(larger: Any, smaller: Any) -> Pair:
        total = larger + smaller
        return Pair(total, smaller - (total - larger))

    def __add__(self, other: Pair) -> Pair:
        total = self.high + other.high
        share = total - self.high
        error = (self.high - (total - share)) + (other.high - share)
        return Pair.of(total, error + (self.low + other.low))

    def __mul__(self, other: Pair) -> Pair:
        """Good to one and a half times a float's digits."""
        a, b = head(self.high), head(other.high)
        a_rest, b_rest = self.high - a + self.low, other.high - b + other.low
        return Pair.of(a * b, a * b_rest + a_rest * other.high)
