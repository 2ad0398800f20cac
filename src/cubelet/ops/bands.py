"""Cuts arrays into tiles, for ops that work along rows.

An array has the axes (batch..., row, position). A *band* is the tiles that cover a few whole rows,
and a *step* is one of those tiles. Where bands are too few to keep a device busy, they are cut into
*parts* of several steps.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.interning import interned
from cubelet.ops.records import record

_TILE_SIZE = 4096
_LEAST_WIDTH, _LINE_WIDTH = 4, 8
_STEPS_IN_A_GROUP = 512
_LEAST_STREAMED_VECTORS = 16
_ROWS_SIDE_BY_SIDE = 64  # if a row's neighbours in memory are the other rows
_LEAST_UNITS, _MOST_UNITS = 64, 512
_CUBES_PER_MULTIPROCESSOR = 4
_CUBES_OF_A_CPU = 64  # not from its threads, whose number must not change a result
_LEAST_PART_OF_A_CPU = 32768  # elements


def as_rows(arrays: Sequence[cl.Array | None], axis: int = -1) -> list[Any]:
    """Views with `axis` last, and as few others as all the strides allow. None stays None."""
    given = [x for x in arrays if x is not None]
    rank = given[0].ndim
    others = axes.in_memory_order(given[0], (n for n in range(rank) if n != axis % rank))
    leading, order = axes.merged_shape(given, others), [*others, axis % rank]
    return [
        None if x is None else axes.rearranged(x, order, [*leading, x.shape[axis]]) for x in arrays
    ]


@record
class Band:
    matrix: tuple[Any, ...]  # its index along the batch's axes
    number: Any  # among that matrix's bands


@record
class Part:
    """Some of a band's steps."""

    number: Any
    first: Any
    end: Any


@dataclass(frozen=True)
class BandTiling:
    rows: int
    width: int
    holds_rows: bool  # a band is one tile
    planes: int | None
    has_whole_lines: bool

    @classmethod
    def of(
        cls,
        x: cl.Array,
        *,
        longest: int = 0,
        size: int = _TILE_SIZE,
        share: int = 16,
        splits: bool = True,
        least_units: int = _LEAST_UNITS,
    ) -> BandTiling:
        """Tiles of about `size` elements, or of one row of up to `longest`. A unit holds `share`.

        If rows lie side by side in memory, a tile takes a piece of many, unless `splits` is false.
        """
        (count, length), strides = x.shape[-2:], x.strides
        width = _width_for(length) if length <= max(longest, size) else size
        if splits and count > 1 and 0 < abs(strides[-2]) < abs(strides[-1]):
            width = min(width, size // axes.next_power_of_two(count, _ROWS_SIDE_BY_SIDE))
        rows = axes.next_power_of_two(count, max(size // axes.next_power_of_two(width), 1))
        return cls.with_shape(x, rows, width, share, least_units)

    @classmethod
    def streaming(
        cls, x: cl.Array, least_steps: int = _LEAST_STREAMED_VECTORS
    ) -> BandTiling | None:
        """For long rows on a CPU: tiles so small that they never leave its vector registers."""
        target = x.device.target
        is_long = x.shape[-1] >= least_steps * target.plane_dim
        if not (target.vector_bytes and is_long and abs(x.strides[-1]) == 1):
            return None
        return cls.with_shape(x, 1, target.plane_dim)

    @classmethod
    def with_shape(
        cls, x: cl.Array, rows: int, width: int, share: int = 16, least_units: int = _LEAST_UNITS
    ) -> BandTiling:
        target, length = x.device.target, x.shape[-1]
        units = axes.next_power_of_two(max(rows * width // share, least_units), _MOST_UNITS)
        planes = None if target.vector_bytes else max(units // target.plane_dim, 1)
        has_whole_lines = bool(planes and length % _LINE_WIDTH == 0)
        return interned(cls(int(rows), int(width), bool(length <= width), planes, has_whole_lines))

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.width

    def promise_lengths(self, *arrays: Any) -> None:
        """At a kernel's start. If no row's end cuts a line, loads need not wait for each other."""
        for x in arrays if self.has_whole_lines else ():
            if x is not None:
                x.lines(_LINE_WIDTH)

    def bands(self, x: Any) -> Any:
        """How many an array has."""
        return math.prod(x.shape[:-2]) * axes.pieces(x.shape[-2], self.rows)

    def steps(self, x: Any) -> Any:
        """How many tiles a band has."""
        return 1 if self.holds_rows else axes.pieces(x.shape[-1], self.width)

    def cut(self, x: cl.Array, least_steps: int = 1, most_steps: int = 2**62) -> tuple[int, int]:
        """The steps in a part, and the parts in a band."""
        device, steps = x.device, self.steps(x)
        cubes = _CUBES_PER_MULTIPROCESSOR * device.multiprocessors
        if device.target.vector_bytes:
            cubes = _CUBES_OF_A_CPU
            least_steps = max(least_steps, _LEAST_PART_OF_A_CPU // (self.rows * self.width))
        part_steps = max(axes.pieces(steps, max(cubes // self.bands(x), 1)), least_steps)
        part_steps = min(part_steps, most_steps)
        return part_steps, axes.pieces(steps, part_steps)

    def band(self, x: cl.Tensor, number: Any) -> Band:
        if x.ndim == 2:
            return Band((), number)
        matrix, number = divmod(number, axes.pieces(x.shape[-2], self.rows))
        return Band(axes.unravelled(matrix, x.shape[:-2]), number)

    def whole(self, x: cl.Tensor) -> Part:
        return Part(0, 0, self.steps(x))

    def place(self, x: cl.Tensor, part_steps: Any) -> tuple[Any, Part]:
        """The number of this cube's band, and its part. With no `part_steps`, that is all of it."""
        if part_steps is None or self.holds_rows:
            return cl.CUBE_POS, self.whole(x)
        steps = self.steps(x)
        number, part = divmod(cl.CUBE_POS, axes.pieces(steps, part_steps))
        return number, Part(part, part * part_steps, cl.minimum((part + 1) * part_steps, steps))

    def rows_of(self, x: cl.Tensor, band: Band) -> cl.Tensor:
        """The matrix that starts at a band's first row."""
        return x[(*band.matrix, slice(band.number * self.rows, None))]  # type: ignore[no-any-return]

    def tiles(self, x: cl.Tensor, band: Band, pad: Any = 0) -> Any:
        """A band's tiles, to load and store by their step."""
        return x[(*band.matrix, ...)].tiles(self.shape, pad)[band.number]

    def columns(self, x: cl.Tensor, band: Band, pad: Any = 0) -> Any:
        """The same, as tiles of one column: for an array with a few numbers for each row."""
        return x[(*band.matrix, ...)].tiles((self.rows, 1), pad)[band.number]

    def repeating_tile(self, x: cl.Tensor, band: Band, step: Any) -> Any:
        """Padded with its first element, so that a user's function meets no stray value."""
        first = x[(*band.matrix, band.number * self.rows, step * self.width)]
        return self.tiles(x, band, pad=first)[step]

    def repeating_column(self, x: cl.Tensor, band: Band, column: Any) -> Any:
        first = x[(*band.matrix, band.number * self.rows, column)]
        return self.columns(x, band, pad=first)[column]

    def across(self, x: cl.Tensor) -> Any:
        """The same, as tiles of one row: for a vector that all rows share."""
        return x[None].tiles((1, self.width))[0]

    def positions(self, step: Any) -> Any:
        """Along the row, of each element of a tile."""
        return step * self.width + cl.indices(self.shape)[1]

    @cl.func
    def fold(self, part: Part, of_step: Any, merge: Any, start: Any) -> Any:
        """Merges `of_step(step)` over a part. Two levels keep a very long row's sum accurate."""
        if self.holds_rows:
            return of_step(0)
        total = start
        for first in range(part.first, part.end, _STEPS_IN_A_GROUP):
            group = start
            for step in range(first, min(first + _STEPS_IN_A_GROUP, part.end)):
                group = merge(group, of_step(step))
            total = merge(total, group)
        return total

    def row_sums(self, part: Part, terms: Any, count: int = 1) -> list[Any]:
        """`terms(step)` gives a tuple of `count` tiles, and this a column for each."""
        totals = self.fold(part, terms, lambda a, b: (*map(operator.add, a, b),), (0,) * count)
        return [total.sum(1, keepdims=True) for total in totals]

    def reader(self, load: Any) -> Any:
        """`load(step)`, for several passes over a band. One that is a single tile is read once."""
        if not self.holds_rows:
            return load
        held = load(0)
        return lambda step: held


def _width_for(length: int) -> int:
    """Few widths keep compilations few. Long rows get four in each octave, to waste less."""
    power = axes.next_power_of_two(max(length, _LEAST_WIDTH))
    return power if power <= 512 else axes.rounded_up(length, power // 8)
