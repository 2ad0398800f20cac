"""Where each layout keeps the axes of images and filters."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.copies.plans import copy

NAMES = "channels_first", "channels_last", "interleaved"
_WIDENED: dict[cl.DType, cl.DType] = {cl.i4: cl.i8, cl.i4x2: cl.i8, cl.u4: cl.u8, cl.u4x2: cl.u8}


class Extents(NamedTuple):
    """Of images or filters, in any layout. Channels count the lanes of a packed type."""

    number: int
    sizes: tuple[int, ...]
    channels: int


@dataclass(frozen=True)
class Layout:
    name: str
    rank: int
    is_filter: bool
    grain: int = 0  # the x of NCxHWx

    @property
    def axes(self) -> tuple[int, ...]:
        """In the order of `Extents`. Interleaved channels have two."""
        spatial = range(2, 2 + self.rank)
        if self.name == "channels_first":
            return 0, *spatial, 1
        if self.name == "channels_last":
            return tuple(range(2 + self.rank))
        if self.is_filter:
            return 1 + self.rank, *range(1, 1 + self.rank), 0, 2 + self.rank
        return 0, *spatial, 1, 2 + self.rank

    def extents(self, name: str, shape: tuple[int, ...], lanes: int = 1) -> Extents:
        if len(shape) != len(self.axes):
            expected = (
                f"{len(self.axes)} axes in the layout {self.name}, {self.rank} of them spatial"
            )
            raise cl.ArgumentError(f"argument `{name}` has shape {shape}; expected {expected}")
        if self.grain and shape[-1] * lanes != self.grain:
            expected = f"a last axis of {self.grain} channels, as in the first argument"
            raise cl.ArgumentError(f"argument `{name}` has shape {shape}; expected {expected}")
        number, *rest = (shape[axis] for axis in self.axes)
        return Extents(number, tuple(rest[: self.rank]), math.prod(rest[self.rank :]) * lanes)

    def shape(self, extents: Extents) -> tuple[int, ...]:
        number, sizes, count = extents
        if self.grain and count % self.grain:
            grain = f"the first argument's last axis of {self.grain}"
            raise cl.ArgumentError(f"the result has {count} channels, no multiple of {grain}")
        ordered = number, *sizes, *((count // self.grain, self.grain) if self.grain else [count])
        return tuple(ordered[self.axes.index(axis)] for axis in range(len(ordered)))

    def along_channels(self, term: Any, count: int) -> Any:
        """A vector with an entry for each channel, shaped to broadcast. Anything else stays."""
        if tuple(getattr(term, "shape", ())) != (count,):
            return term
        return cl.view(term).reshape(self.shape(Extents(1, (1,) * self.rank, count)))

    def has_near_channels(self, array: cl.Array) -> bool:
        """Whether it is channels-last in memory, and could not as well be channels-first."""
        viewed = array.transpose(self.axes)
        *spatial, channels = list(zip(viewed.shape, map(abs, viewed.strides), strict=True))[1:]
        steps = [stride for extent, stride in spatial if extent > 1]
        return channels[0] > 1 and bool(steps) and 0 < channels[1] < min(steps)

    def channels_last(
        self,
        array: cl.Array,
        *,
        is_read: bool = True,
        is_transposed: bool = False,
        is_flipped: bool = False,
        widens: bool = True,
    ) -> cl.Array:
        """With one axis of channels: a view, or else new memory.

        That has neighbouring filters if `is_transposed`, and its taps backwards if `is_flipped`.
        """
        viewed, dtype = (
            array.transpose(self.axes),
            widened(array.dtype) if is_read and widens else array.dtype,
        )
        if not self.grain and dtype is array.dtype:
            return viewed
        source, leading = operands.distinct(viewed, 1 + self.rank), viewed.shape[: 1 + self.rank]
        shape = *source.shape[:-1], source.shape[-1] * array.dtype.lanes // dtype.lanes
        order = *range(1 + self.rank, len(shape)), *range(1, 1 + self.rank), 0
        fresh: cl.Array = cl.empty(shape, dtype, like=array, order=order if is_transposed else None)
        fresh = fresh[:, *[slice(None, None, -1 if is_flipped else 1)] * self.rank]
        if is_read:
            copy(source, fresh)
        channels = math.prod(shape[1 + self.rank :])
        return fresh.reshape(*shape[: 1 + self.rank], channels).broadcast_to((*leading, channels))

    def restore(self, result: cl.Array, out: cl.Array) -> None:
        """From the array that `channels_last` gave for an output."""
        if self.grain:
            viewed = out.transpose(self.axes)
            copy(result.reshape(viewed.shape), viewed)


def widened(dtype: cl.DType) -> cl.DType:
    """Unless they go in words, nibbles are multiplied as bytes, which a tap can address."""
    return _WIDENED.get(dtype, dtype)
