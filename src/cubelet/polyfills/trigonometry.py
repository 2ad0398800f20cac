"""Circular functions and their inverses."""

import math
from typing import Any

import numpy as np

from cubelet.lang.bits import mul_hi
from cubelet.lang.dtypes import i32, u32
from cubelet.lang.functions import func
from cubelet.lang.maths import copysign, rint, select, sqrt
from cubelet.lang.memory import table
from cubelet.polyfills import coefficients, machine
from cubelet.polyfills.precision import (
    PI,
    bits_of,
    digits,
    exponent_of,
    is_negative,
    pieces,
    polynomial,
)

_TABLE_PADDING_BITS = 64


@func
def _reduce(size: Any) -> tuple[Any, Any]:
    """n and r, for size = n π/2 + r. Only the lowest two bits of n are right."""
    places = digits(size.dtype)
    turn_bits = 12 if places < 32 else 20
    turns = rint(size * float(2 / PI))
    n, r = machine.truncate(turns, i32), size
    for piece in pieces(PI / 2, *[places - turn_bits] * 3, places):  # products that are exact
        r -= turns * piece
    if (turns >= 1 << turn_bits) & (size < math.inf):
        n, r = _reduce_large(size)
    return n, r


def _reduce_large(size: Any) -> tuple[Any, Any]:
    """Multiplies the digits by just those bits of 2/π that matter modulo 4, in whole numbers."""
    dtype, places = size.dtype, digits(size.dtype)
    whole = bits_of(size) % (1 << places - 1) | 1 << places - 1
    factors = [u32(whole >> shift) for shift in range(0, dtype.bits, 32)]
    start, shift = divmod(exponent_of(size) - places - 1 + _TABLE_PADDING_BITS, 32)
    count, bits = 3 * len(factors), table(np.array(coefficients.TWO_OVER_PI, np.uint32))
    words = [bits.get(start + n) for n in range(count + 1)]
    window = [words[n] << u32(shift) | words[n + 1] >> u32(32 - shift) for n in range(count)][::-1]

    product: list[Any] = [u32(0)] * count  # the lowest word first
    for first, factor in enumerate(factors):
        carry: Any = u32(0)
        for position, word in enumerate(window[: count - first], first):
            partial = product[position] + factor * word
            overflows = u32(partial < product[position]) + u32(partial + carry < carry)
            product[position], carry = partial + carry, mul_hi(factor, word) + overflows

    n, is_past_half = i32(product[-1] + (1 << 29) >> 30), product[-1] >> 29 & 1 != 0
    product = [select(is_past_half, ~word, word) for word in product]
    product[-1] %= 1 << 29
    fraction = dtype(0)
    for word in product:
        fraction = fraction * 2.0**-32 + dtype(word)
    return n, select(is_past_half, -fraction, fraction) * float(PI / 2**31)


def _sine_and_cosine(r: Any) -> tuple[Any, Any]:
    square = r * r
    sine = r + r * square * polynomial(square, coefficients.SIN)
    return sine, 1 + square * (square * polynomial(square, coefficients.COS) - 0.5)


def _turned(n: Any, r: Any) -> Any:
    sine, cosine = _sine_and_cosine(r)
    value = select(n & 1, cosine, sine)
    return select(n & 2, -value, value)


def sin(x: Any) -> Any:
    value = _turned(*_reduce(abs(x)))
    return select(is_negative(x), -value, value)


def cos(x: Any) -> Any:
    n, r = _reduce(abs(x))
    return _turned(n + 1, r)


def tan(x: Any) -> Any:
    n, r = _reduce(abs(x))
    sine, cosine = _sine_and_cosine(r)
    value = select(n & 1, -cosine, sine) / select(n & 1, sine, cosine)
    return select(is_negative(x), -value, value)


def _from(turns: int, angle: Any) -> Any:
    """turns π/2 - angle"""
    high, low = pieces(turns * PI / 2, *[digits(angle.dtype)] * 2)
    return high - (angle - low)


def arctan2(y: Any, x: Any) -> Any:
    rise, run = abs(y), abs(x)
    is_steep = rise > run
    less, more = select(is_steep, run, rise), select(is_steep, rise, run)
    scale = x.dtype(select(more > x.dtype.max / 8, 0.125, 1))  # or a shader's 1 / more flushes
    ratio = less * scale / (more * scale)
    ratio = select(rise == run, x.dtype(rise != 0), ratio)  # where both are 0, or infinite
    angle = ratio + ratio * (ratio * ratio) * polynomial(ratio * ratio, coefficients.ARCTAN)
    angle = select(is_steep, _from(1, angle), angle)
    return copysign(select(is_negative(x), _from(2, angle), angle), y)


def arctan(x: Any) -> Any:
    return arctan2(x, x.dtype(1))


def _half_angle(size: Any) -> Any:
    """arcsin(size) up to ½, and past that half of arccos(size)."""
    square = select(size > 0.5, (1 - size) / 2, size * size)
    sine = select(size > 0.5, sqrt(square), size)
    return sine + sine * square * polynomial(square, coefficients.ARCSIN)


def arcsin(x: Any) -> Any:
    angle = _half_angle(abs(x))
    return copysign(select(abs(x) > 0.5, _from(1, 2 * angle), angle), x)


def arccos(x: Any) -> Any:
    angle = _half_angle(abs(x))
    far = select(x < 0, _from(2, 2 * angle), 2 * angle)
    return select(abs(x) > 0.5, far, _from(1, copysign(angle, x)))
