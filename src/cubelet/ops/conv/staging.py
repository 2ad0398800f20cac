"""Copies an operand, once, if loaders could not read it in wide lines along its channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import next_power_of_two, rounded_up
from cubelet.ops.conv.windows import Window
from cubelet.ops.matmul.loaders.boxes import box_side
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.pitches import good_pitch
from cubelet.ops.matmul.repacking import copied, copy_padded
from cubelet.ops.matmul.task import Task

_FEW_CHANNEL_BYTES, _HALF_BOX_BYTES = 32, 64
_LEAST_COPIED_BYTES = 2**21  # with less, the launches of two copies cost more than runs save


class TapsAsChannels(NamedTuple):
    """Restates the last spatial axis as places, whose channels are those of all the taps.

    Runs overlap in memory, so that only padding makes the copy larger.
    """

    channels: int  # of a pixel
    length: int
    reach: int  # how far a run may be read, into the pixels that follow it
    line_width: int

    def row_length(self, window: Window) -> int:
        covered = (window.places - 1) * window.stride * self.channels + self.reach
        return rounded_up(covered, self.line_width)

    def of(self, array: cl.Array, window: Window) -> cl.Array:
        rows = cl.empty((*array.shape[:-2], self.row_length(window)), array.dtype, like=array)
        origin = *[0] * (array.ndim - 2), window.origin
        copy_padded(array, rows.reshape(*rows.shape[:-1], -1, self.channels), origin)
        runs: cl.Array = rows.windows(self.reach)
        return runs[..., :: window.stride * self.channels, :][..., : window.places, :]


class OperandCopies:
    """Scratch may be as large as the operands and the result, which limits padding.

    `room` is the bytes that are left if both operands are copied, and `spare_bytes` those that
    no copy has yet taken.
    """

    def __init__(self, task: Task, room: int) -> None:
        self.spare_bytes = room + sum(x.size * x.dtype.itemsize for x in (task.a, task.b))
        self._overwrites, self._room, self._target = task.overwrites, room, task.target
        size: int = max(x.dtype.itemsize for x in (task.a, task.b))
        self._size, self._width = size, 1 if self._target.vector_bytes else LINE_BYTES // size
        self._has_maps = self._target.supports(cl.hardware.Feature.TENSOR_MAPS)
        self._takes_boxes = size == 2 and self._has_maps

    def padded_channels(self, *arrays: cl.Array) -> int:
        """Reserves room for arrays with the same channels, and says how many to give them."""
        channels = arrays[0].shape[-1]
        padded = rounded_up(channels, self._width)
        added = sum(x.size for x in arrays) // channels * (padded - channels)
        return padded if self.reserve(added) else channels

    def images(self, images: cl.Array, channels: int) -> cl.Array:
        """Or depthwise filters. What needs no copy leaves room for later padding."""
        if self._is_fit(images, channels):
            self._room += images.size * self._size
            return images
        side_by_side = *range(1, images.ndim - 1), 0, images.ndim - 1
        fills_boxes = len(images) > 1 and not channels % box_side(images.dtype)
        return self._copy(
            images, (*images.shape[:-1], channels), side_by_side if fills_boxes else None
        )

    def filters(self, filters: cl.Array, channels: int) -> cl.Array:
        """Neighbouring filters serve too, unless a matrix unit needs this type along K."""
        may_transpose = self._size == 2 or not self._target.matrix_instructions
        filters_last = filters.transpose(0, *range(2, filters.ndim), 1)
        count = filters_last.shape[-1]
        is_whole = count > 1 and count % self._width == 0 and filters.shape[-1] == channels
        if self._is_fit(filters, channels) or (
            may_transpose and is_whole and self._is_fit(filters_last, count)
        ):
            return filters
        return self._copy(filters, (*filters.shape[:-1], channels))

    def runs(
        self, images: cl.Array, window: Window, filters: cl.Array | None
    ) -> TapsAsChannels | None:
        """If there are so few channels that those pay, and there is room for them."""
        channels = images.shape[-1]
        if window.taps == 1 or window.step != 1 or not self._has_few_channels(images):
            return None
        if self._width > 1:  # every run has to start on a line
            channels = max(
                next_power_of_two(channels), self._width // math.gcd(self._width, window.stride)
            )
        arrays = [(images, window), *([] if filters is None else [(filters, window.of_filter)])]
        length = window.taps * channels
        # The copy engine takes twice as long over a row that it has to fill up with zeros.
        for reach in max(length, box_side(images.dtype) * self._takes_boxes), length:
            runs = TapsAsChannels(channels, length, reach, self._width)
            added = (math.prod(x.shape[:-2]) * runs.row_length(at) - x.size for x, at in arrays)
            if self.reserve(sum(added)):
                self.spare_bytes = 0
                return runs
        return None

    def room_for_images(self, task: Task) -> int:
        """In bytes, beside filters that are copied only if the result overlaps them."""
        filter_bytes = task.b.size * task.b.dtype.itemsize * task.overwrites(task.b)
        return int(self.spare_bytes - filter_bytes)

    def disjoint(self, array: cl.Array) -> cl.Array:
        return copied(array) if self._overwrites(array) else array

    def _has_few_channels(self, images: cl.Array) -> bool:
        pixel_bytes = images.shape[-1] * self._size
        if pixel_bytes <= _FEW_CHANNEL_BYTES:
            return True
        is_large = len(images) == 1 and images.size * self._size >= _LEAST_COPIED_BYTES
        is_worth_a_copy = is_large or not self._is_fit(images, images.shape[-1])
        return self._takes_boxes and pixel_bytes <= _HALF_BOX_BYTES and is_worth_a_copy

    def reserve(self, count: int) -> bool:
        """Room for so many elements, if there is that."""
        if fits := count * self._size <= self._room:
            self._room -= count * self._size
        return fits

    def _is_fit(self, array: cl.Array, channels: int) -> bool:
        """Whether a copy would be no better."""
        axes = [(n, stride) for n, stride in zip(array.shape, array.strides, strict=True) if n > 1]
        is_wide = operands.line_width(array, self._width) == math.gcd(channels, self._width)
        is_nearest = channels == 1 or array.strides[-1] == 1
        is_forwards = self._width == 1 or all(stride >= 0 for _, stride in axes)
        is_same = array.shape[-1] == channels and not self._overwrites(array)
        return is_same and is_nearest and is_wide and is_forwards

    def _copy(
        self, source: cl.Array, shape: tuple[int, ...], order: Sequence[int] | None = None
    ) -> cl.Array:
        *rows, channels = shape
        best = good_pitch(channels, source.dtype) if self._has_maps and not order else channels
        pitches = best, min(best, rounded_up(channels, 2 * self._width))  # the second, on sectors
        pitch = next(
            (x for x in pitches if self.reserve(math.prod(rows) * (x - channels))), channels
        )
        self.spare_bytes -= math.prod(rows) * pitch * source.dtype.itemsize
        staged: cl.Array = cl.empty((*rows, pitch), source.dtype, like=source, order=order)
        staged = staged[..., :channels]
        order = order or range(source.ndim)
        copy_padded(source.transpose(*order), staged.transpose(*order))
        return staged
