"""Coin flips and whole numbers."""

from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.random import checks
from cubelet.ops.random.stream import Distribution, Draw, scalar, word_for


@dataclass(init=False)
class Bernoulli(Distribution):
    """1 with probability `p`, and else 0."""

    p: Any
    dtype: cl.DType

    def __init__(self, p: Any = 0.5, dtype: Any = cl.bool_) -> None:
        self.dtype = operands.dtype("dtype", dtype, checks.REALS)
        self.p = scalar(cl.f32, checks.real("p", p, 0, 1))

    def _sample(self, draw: Draw) -> Any:
        threshold = cl.u32(cl.f32(self.p) * 2.0**32)  # which saturates, one short of certainty
        return self.dtype((draw(cl.u32) < threshold) | (cl.f32(self.p) >= 1))


@dataclass(init=False)
class Integers(Distribution):
    """Those from `low` up to, but not including, `high`."""

    low: Any
    high: Any  # which may have wrapped, as `low` may
    dtype: cl.DType

    def __init__(self, low: Any, high: Any, dtype: Any = cl.i32) -> None:
        self.dtype = kind = operands.dtype("dtype", dtype, checks.INTEGERS)
        low = checks.integer("low", low, kind.min, kind.max)
        high = checks.integer("high", high, kind.min + 1, kind.max + 1)
        if isinstance(low, int) and isinstance(high, int) and high <= low:
            raise checks.refusal("high", high, f"more than `low`, which is {low}")
        word = word_for(kind)
        self.low, self.high = (
            scalar(word, x % 2**word.bits if isinstance(x, int) else x) for x in (low, high)
        )

    def _sample(self, draw: Draw) -> Any:
        # The whole part of count times a fraction of two words. With one word, some values of a
        # wide range would be twice as likely as others; rejection would make units diverge.
        word = word_for(self.dtype)
        count = word(self.high) - word(self.low)  # 0 for all the values of a word
        upper, lower = draw(word), draw(word)
        middle = upper * count
        carry = middle + cl.mul_hi(lower, count) < middle
        scaled = cl.mul_hi(upper, count) + word(carry)
        return self.dtype(word(self.low) + cl.select(count == 0, upper, scaled))
