"""The geometry of a convolution, one spatial axis at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import pieces

_MOST_REACH = 2**40


class Window(NamedTuple):
    """At the place `p` of the output, tap `r` reads the input at `origin + p stride + r step`."""

    places: int
    stride: int
    origin: int
    step: int
    taps: int

    @classmethod
    def pointwise(cls, places: int) -> Window:
        return cls(places, 1, 0, 1, 1)

    def position(self, place: Any, tap: Any) -> Any:
        return self.origin + place * self.stride + tap * self.step

    @property
    def reach(self) -> tuple[int, int]:
        """The least and the greatest position."""
        span = (self.taps - 1) * self.step
        return self.origin + min(span, 0), self.position(self.places - 1, 0) + max(span, 0)

    @property
    def of_filter(self) -> Window:
        """The one that covers the filter itself, once."""
        return Window(1, 1, 0, 1, self.taps)

    @property
    def period(self) -> int:
        """Taps this far apart read the same residue modulo the stride."""
        return self.stride // math.gcd(self.stride, self.step)

    def residues(self, size: int) -> Iterator[Residue]:
        """Those positions of an input of that size which a tap can reach, and how it does."""
        for first in range(min(self.period, self.taps)):
            back, start = divmod(self.position(0, first), self.stride)
            if start < size:
                places, step = pieces(size - start, self.stride), self.step * self.period
                taps = pieces(self.taps - first, self.period)
                window = Window(places, 1, -back, -step // self.stride, taps)
                yield Residue(
                    slice(start, None, self.stride), slice(first, None, self.period), window
                )


class Residue(NamedTuple):
    """The gradient at these positions of the input sums those taps over a window of the output."""

    positions: slice
    taps: slice
    window: Window


def windows_of(
    sizes: Sequence[int], taps: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> tuple[Window, ...]:
    strides = _counts("stride", stride, len(sizes))
    steps = _counts("dilation", dilation, len(sizes))
    if 0 in taps:
        raise cl.ArgumentError(f"a filter of size {tuple(taps)} has no taps")
    spans = [(n - 1) * step + 1 for n, step in zip(taps, steps, strict=True)]
    pads = _pads(padding, sizes, spans, strides)
    padded = [size + sum(pair) for size, pair in zip(sizes, pads, strict=True)]
    if max(*padded, *strides, *steps) >= _MOST_REACH:
        raise cl.ArgumentError("a stride, a dilation and a padded size must be below 2**40")
    counts = [
        (size - span) // by + 1 for size, span, by in zip(padded, spans, strides, strict=True)
    ]
    if min(counts) < 1:
        raise cl.ArgumentError(
            f"there is no output: the input of size {tuple(sizes)} is {tuple(padded)} with its "
            f"padding, and the filter of size {tuple(taps)} spans {tuple(spans)} with its dilation"
        )
    return tuple(map(Window, counts, strides, (-before for before, _ in pads), steps, taps))


def _for_each_axis(name: str, value: Any, rank: int, advice: str = "") -> Sequence[Any]:
    entries = value if isinstance(value, (tuple, list, range)) else [value]
    if len(entries) not in (1, rank):
        expected = f"one entry, or one for each of {rank} spatial axes{advice}"
        raise cl.ArgumentError(f"argument `{name}` is {value!r}; expected {expected}")
    return [*entries] * (rank // len(entries))


def _counts(name: str, value: Any, rank: int) -> list[int]:
    entries = _for_each_axis(name, value, rank)
    if not all(operands.is_integer(entry, 1) for entry in entries):
        raise cl.ArgumentError(f"argument `{name}` is {value!r}; expected integers of at least 1")
    return list(map(int, entries))


def _pads(
    padding: Any, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]]:
    """Before and after, for each axis."""
    if isinstance(padding, str):
        operands.require_choice("padding", padding, ["same", "valid"])
        totals = [
            max((pieces(size, stride) - 1) * stride + span - size, 0) * (padding == "same")
            for size, span, stride in zip(sizes, spans, strides, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    entries = _for_each_axis("padding", padding, len(sizes), ", such as [(before, after)]")
    pairs: list[Any] = [(x, x) if isinstance(x, Integral) else x for x in entries]
    for pair in pairs:
        is_pair = isinstance(pair, (tuple, list)) and len(pair) == 2
        if not is_pair or not all(operands.is_integer(side, 0) for side in pair):
            expected = (
                '"same", "valid", or integers of at least 0, alone or in (before, after) pairs'
            )
            raise cl.ArgumentError(f"argument `padding` is {padding!r}; expected {expected}")
    return [(int(before), int(after)) for before, after in pairs]
