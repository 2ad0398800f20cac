"""Which of Philox's words belong to which element."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import cubelet as cl
from cubelet.ops.random import checks

BLOCK = 4  # the elements that one call of Philox serves

# Gives a line of new random words, of u32 or u64, with one lane for each element of a block.
Draw = Callable[[cl.DType], Any]


def scalar(dtype: cl.DType, number: Any) -> Any:
    """A parameter. One that is known is kept as NumPy's, which a warm launch reads quickest."""
    return dtype(number) if checks.is_run_time(number) else dtype.numpy.type(number)


def halves(number: Any) -> tuple[Any, Any]:
    """The lower and upper words of an integer, so that a kernel needs no 64-bit type."""
    if isinstance(number, tuple):
        return number
    if isinstance(number, int):
        return scalar(cl.u32, number % 2**32), scalar(cl.u32, number >> 32)
    return cl.u32(number), cl.u32(number >> 32)


def real_for(dtype: cl.DType) -> cl.DType:
    return cl.f64 if dtype.bits > 32 else cl.f32


def word_for(dtype: cl.DType) -> cl.DType:
    return cl.u64 if dtype.bits > 32 else cl.u32


class Distribution(ABC):
    """Subclasses are dataclasses, so that one may be a kernel's argument."""

    dtype: cl.DType

    def at(self, seed: Any, position: Any) -> Any:
        """In a kernel: the element at `position` in the stream of `seed`."""
        position = checks.unsigned("position", position)
        return self.line_at(seed, position // BLOCK)[position % BLOCK]

    def line_at(self, seed: Any, block: Any) -> Any:
        """In a kernel: the four elements from position `4 * block` on, for the price of one."""
        key, counter = (
            halves(x if isinstance(x, tuple) else checks.unsigned(name, x))
            for name, x in (("seed", seed), ("block", block))
        )
        # Further words come from the counter's third word, so that blocks never change their size.
        lines = (cl.philox(key, (*counter, number)) for number in range(4))

        def draw(word: cl.DType) -> Any:
            first = next(lines)
            return first if word is cl.u32 else word(first) << 32 | word(next(lines))

        return self._sample(draw)

    @abstractmethod
    def _sample(self, draw: Draw) -> Any:
        """The line of a block's elements."""
