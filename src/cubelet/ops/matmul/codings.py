"""Quantised operands: their scales, and their values as a loader reads them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul.implicit import Implicit
from cubelet.ops.operands import Broadcast
from cubelet.ops.records import record

_SECTOR = 8  # scales that memory brings together
_PREFETCHED_SECTORS = 4  # of a row. Later ones are read far enough ahead.


class Coding(NamedTuple):
    """What a quantised operand has besides its values, by (..., row, K)."""

    scales: cl.Array
    block: tuple[int, int]
    sizes: tuple[int, int]  # counting lanes
    packs_k: bool  # else lanes are rows
    unit: float  # that a value counts
    zeros: cl.Array | None = None  # with the shape of `scales`

    def changed(self, change: Callable[[cl.Array], cl.Array]) -> Coding:
        """With each array changed."""
        zeros = None if self.zeros is None else change(self.zeros)
        return self._replace(scales=change(self.scales), zeros=zeros)

    @property
    def varies_along_k(self) -> bool:
        """If not, the epilogue applies the scales."""
        return self.scales.shape[-1] > 1


@record
class Scales:
    grid: Broadcast
    block: cl.Const[tuple[int, int]]
    unit: cl.Const[float]

    @classmethod
    def of(cls, coding: Coding | None, in_loop: bool) -> Scales | None:
        """None unless they are applied there: in the loop over K, or else in the epilogue."""
        if coding is None or coding.varies_along_k != in_loop:
            return None
        return cls._over(coding.scales, coding, coding.unit)

    @classmethod
    def zeros_of(cls, coding: Coding | None) -> Scales | None:
        """The zero points, which are always taken off in the loop."""
        return coding and (None if coding.zeros is None else cls._over(coding.zeros, coding, 1))

    @classmethod
    def _over(cls, grid: cl.Array, coding: Coding, unit: float) -> Scales:
        # A block that spans an axis is a size, on which no kernel is specialised.
        rows, depth = (
            n if count > 1 else 1 for n, count in zip(coding.block, grid.shape[-2:], strict=True)
        )
        return cls(Broadcast.of(grid), (rows, depth), unit)

    def get(self, batch: tuple[Any, ...], row: Any, k: Any) -> Any:
        return self.value(self.grid.get((*batch, row // self.block[0], k // self.block[1])))

    def stored(self, batch: tuple[Any, ...], row: Any, k: Any) -> Any:
        """Not yet converted, so that nothing waits for the load. Past an edge, it is the last."""
        row, k = (cl.maximum(x, 0) // n for x, n in zip((row, k), self.block, strict=True))
        return self.grid.nearest((*batch, row, k))

    def value(self, stored: Any) -> Any:
        return cl.f32(stored) if self.unit == 1 else cl.f32(stored) * self.unit


@record
class Blocks:
    """The zero points and the scales that the loop over K applies to weights."""

    zeros: Scales | None
    scales: Scales | None

    @classmethod
    def of(cls, coding: Coding | None) -> Blocks:
        return cls(Scales.zeros_of(coding), Scales.of(coding, in_loop=True))

    @property
    def depth(self) -> int:
        """Of a block, or 0 if one spans K."""
        return self.scales.block[1] if self.scales else 0

    def depth_within(self, stage_depth: int) -> int:
        return math.gcd(self.depth, stage_depth)

    def read(self, batch: tuple[Any, ...], row: Any, k: Any) -> tuple[Any, Any]:
        zero, scale = (x and x.stored(batch, row, k) for x in (self.zeros, self.scales))
        return zero, scale

    def scale(self, read: tuple[Any, Any]) -> Any:
        return self.scales and self.scales.value(read[1])

    @cl.func
    def prefetch(self, place: Any, top: Any, rows: int, unit: Any, units: int) -> None:
        """So many `units` ask for those of the `rows` from `top`, from the place's first K on."""
        if self.scales is None:
            return
        across = max(units // rows, 1)
        row = (top + unit % rows) // self.scales.block[0]
        start = cl.maximum(place.first_k, 0) // self.depth + unit // rows * _SECTOR
        for n in cl.unroll(range(0, _PREFETCHED_SECTORS, across)):
            for grid in self.zeros, self.scales:
                if grid is not None:
                    grid.grid.prefetch((*place.batch, row, start + n * _SECTOR))


@record
class TileScales:
    """The scales in the loop for one tile, whose shape is that of a stage."""

    scales: tuple[Scales | None, ...]  # of A and B, and then perhaps B's zero points
    place: Any
    shape: cl.Const[tuple[int, ...]]

    @cl.func
    def prefetch(self) -> None:
        """The loop reads a scale only a step before it needs it."""
        batch, first_k, end_k = self.place.batch, self.place.first_k, self.place.end_k
        for scales, top, rows in zip(self.scales, self.place[1:3], self.shape, strict=False):
            if scales is not None and rows > cl.UNIT_POS:
                row = (top + cl.UNIT_POS) // scales.block[0]
                for block in range(first_k // scales.block[1], end_k // scales.block[1], _SECTOR):
                    scales.grid.prefetch((*batch, row, block))

    def get(self, operand: int, row: Any, stage_k: Any, k: int) -> Any:
        """For a row of A (0) or B (1), and a place in a stage. It is None if there is no scale."""
        if (scales := self.scales[operand]) is None:
            return None
        return scales.value(self._stored(scales, operand, row, stage_k, k))

    def zero(self, row: Any, stage_k: Any, k: int) -> Any:
        """B's zero point there, as it is stored; or None."""
        return self.scales[2] and self._stored(self.scales[2], 1, row, stage_k, k)

    def _stored(self, scales: Scales, operand: int, row: Any, stage_k: Any, k: int) -> Any:
        first_row = (self.place.row, self.place.column)[operand]
        row = block_of(first_row, self.shape[operand], row, scales.block[0])
        block = block_of(stage_k, self.shape[2], k, scales.block[1])
        return scales.grid.nearest((*self.place.batch, row, block))


def block_of(first: Any, side: int, offset: Any, block: int) -> Any:
    """`(first + offset) // block`, in a form that lets equal loads be seen to be equal."""
    if block % side == 0:
        return first // block
    return first // block + offset // block if side % block == 0 else (first + offset) // block


def scaled(value: Any, *scales: Any) -> Any:
    """Times those scales that are not None. They are multiplied first, since sums share them."""
    present = [scale for scale in scales if scale is not None]
    if not present:
        return value
    return cl.f32(value) * (present[0] if len(present) == 1 else present[0] * present[1])


@record
class Decoded(Implicit):
    """The values, scaled if that is for the loop."""

    tensor: Any
    scales: Scales | None
    zeros: Scales | None
    sizes: tuple[int, int]
    packs_k: cl.Const[bool]
    batch: tuple[Any, ...] = ()
    width: cl.Const[int] = 0

    @classmethod
    def of(cls, values: Any, coding: Coding | None) -> Any:
        """Or the values themselves, if a cast decodes them."""
        scales, zeros = Scales.of(coding, in_loop=True), Scales.zeros_of(coding)
        if coding is None or (values.dtype.lanes == 1 and not scales and not zeros):
            return values
        return cls(values, scales, zeros, coding.sizes, coding.packs_k)

    @property
    def dtype(self) -> cl.DType:
        return cl.f32

    @property
    def shape(self) -> tuple[int, int]:
        return self.sizes

    @property
    def is_k_major(self) -> bool:
        return True

    def line_width(self, most: int) -> int:
        return most

    def __getitem__(self, key: tuple[Any, ...]) -> Decoded:
        return replace(self, batch=key[:-1])

    def lines(self, width: int) -> Decoded:
        return replace(self, width=width)

    def get(self, coordinates: tuple[Any, ...]) -> Any:
        row, k = coordinates
        if self.width:
            return cl.line(self._element(row, k * self.width + n) for n in range(self.width))
        return self._element(row, k)

    def _element(self, row: Any, k: Any) -> Any:
        if self.tensor.dtype.lanes == 1:
            value = cl.f32(self.tensor.get((*self.batch, row, k)))
        else:
            pair, lane = ((row, k // 2), k % 2) if self.packs_k else ((row // 2, k), row % 2)
            low, high = cl.f32(self.tensor.get((*self.batch, *pair)))
            value = cl.select(lane == 0, low, high)
        if self.zeros is not None:
            value -= self.zeros.get(self.batch, row, k)
        if self.scales is not None:
            value *= self.scales.get(self.batch, row, k)
        return cl.select(k < self.sizes[1], value, 0)
