"""Images as a matrix, with a row for each place of the window: the im2col that is never stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cubelet as cl
from cubelet.ops.conv.windows import Window
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.implicit import Indexed
from cubelet.ops.matmul.loaders.boxes import MOST_AXES, SWIZZLE_BYTES, Boxes, box_side
from cubelet.ops.radix import Divisor, Radix
from cubelet.ops.records import record

hw = cl.hardware

_CACHED_BYTES = 32 << 20


@record
class Patches(Indexed):
    """A row is (image, *places), and a column is (*taps, channel)."""

    windows: tuple[Window, ...]
    surplus: cl.Const[int]  # channels at the end that are not the pixel's own. Only boxes have any.
    are_rows_summed: cl.Const[bool]  # so that those past the last must be zeros

    def index(self, outer: Any, inner: Any) -> tuple[Any, ...]:
        *taps, channel = self.inner.digits(inner)
        image, *places = self.outer.digits(outer)
        positions = map(Window.position, self.windows, places, taps)
        return cl.select(inner < self.inner.count, image, -1), *positions, channel

    def boxes(self, rows: int) -> Boxes | str:
        images, side = self.tensor, box_side(self.dtype)
        if self.inner.last_extent % side:
            return f"a box of {side} does not divide {self.inner.last_extent} channels"
        windows = self.windows
        if self.batch_rank and _lie_side_by_side(images):
            images = images.transpose(*range(1, images.ndim - 1), 0, -1)
            images = images.reshape(*images.shape[:-2], -1)
        elif self.batch_rank and (self.are_rows_summed or images.ndim > MOST_AXES):
            return f"groups must lie side by side, with channels in multiples of {side}"
        elif self.batch_rank:  # the walk takes groups for images, and images for one more axis
            windows = Window.pointwise(images.shape[1]), *windows
        lower = tuple(x.origin + min((x.taps - 1) * x.step, 0) for x in windows)
        # Rounding to whole strides gives images of any size the same walk, and so the same kernel.
        upper = tuple(
            low + (x.places - 1 - (size - 1) // x.stride) * x.stride
            for low, x, size in zip(lower, windows, images.shape[1:], strict=False)
        )
        walk = hw.PixelWalk(lower, upper, tuple(x.stride for x in windows))
        tensor_map = hw.TensorMap(images, (rows, side), SWIZZLE_BYTES, walk)
        if obstacle := tensor_map.obstacle(images):
            return obstacle
        if max((x.taps - 1) * abs(x.step) for x in self.windows) > walk.most_offset:
            return f"the copy engine takes filters that span at most {walk.most_offset + 1}"
        # Of large images, the cache would not keep all channels from one tap to the next.
        is_large = images.size * self.dtype.itemsize > _CACHED_BYTES and not self.are_rows_summed
        taps = Divisor.of(
            self.inner.count // self.inner.last_extent if is_large else 1, self.inner.count
        )
        walked = self.outer, self.inner, windows, taps
        return _PatchBoxes(tensor_map, (), rows, *walked, surplus=self.surplus)


def patches(
    images: cl.Array,
    windows: Sequence[Window],
    channels: int,
    own: int | None = None,
    *,
    are_rows_summed: bool = True,
) -> Any:
    """A plain array, if the strides allow one. Zeros fill each tap from `own` up to `channels`."""
    batch_rank, own = images.ndim - len(windows) - 2, own or images.shape[-1]
    if all(map(_only_picks, windows, images.shape[-len(windows) - 1 :])):
        picks = (slice(x.origin, x.position(x.places, 0), x.stride) for x in windows)
        images = images[(..., *picks, slice(None))]
        matrices = Folded.of(images[..., :own], batch_rank, len(windows) + 1)
        if not isinstance(matrices, Folded):
            return matrices
        windows = [Window.pointwise(x.places) for x in windows]
    outer = Radix.of([images.shape[batch_rank], *(window.places for window in windows)])
    inner = Radix.of([*(window.taps for window in windows), channels])
    return Patches(
        images,
        outer,
        inner,
        tuple(windows),
        images.shape[-1] - own,
        are_rows_summed,
        batch_rank=batch_rank,
    )


def _lie_side_by_side(groups: cl.Array) -> bool:
    """In whole boxes of channels."""
    channels, strides = groups.shape[-1], groups.strides
    return not channels % box_side(groups.dtype) and strides[0] == channels * strides[-1]


def _only_picks(window: Window, size: int) -> bool:
    return window.taps == 1 and window.origin >= 0 and window.position(window.places - 1, 0) < size


@record
class _PatchBoxes(Boxes):
    outer: Radix
    inner: Radix
    windows: tuple[Window, ...]
    taps: Divisor  # that a box of channels meets before the next box does

    def reordered_k(self, k: Any) -> Any:
        box, tap = self.taps.divide(k // self.map.box[-1])
        return tap * self.inner.last_extent + box * self.map.box[-1]

    def load(self, place: cl.Tensor, at: tuple[Any, ...], full: Any, multicast: Any) -> None:
        batch, outer, inner = at
        # Past the last tap, any will do: those columns of a weight's gradient are dropped.
        *taps, channel = self.inner.digits(cl.minimum(inner, self.inner.count - self.map.box[-1]))
        if len(self.windows) > len(taps):
            places = list(self.outer.digits(cl.minimum(outer, self.outer.count - 1)))
            image, taps = batch[0], [0, *taps]
        else:
            image, *places = self.outer.digits(outer)
            channel += sum(batch) * self.inner.last_extent
        walk: Any = self.map.walk
        starts = [low + n * by for low, n, by in zip(walk.lower, places, walk.strides, strict=True)]
        offsets = [
            window.position(0, tap) - low
            for window, tap, low in zip(self.windows, taps, walk.lower, strict=True)
        ]
        self.map.load(place, (image, *starts, channel), full, offsets=offsets, multicast=multicast)
