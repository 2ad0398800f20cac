"""The CPU's pipelines for a matrix by a few vectors (`gemv`), which read the matrix where it lies.

One plane takes a block of the matrix's rows. Its units lie along the matrix's nearer neighbours.
"""

from __future__ import annotations

from itertools import product
from typing import Any

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.codings import scaled
from cubelet.ops.matmul.loaders.panels import PanelLoader
from cubelet.ops.matmul.loaders.rows import RowLoader, RowReader, run_along
from cubelet.ops.matmul.parts import Scheduler
from cubelet.ops.matmul.tiles.columns import ColumnTile, sums_by_unit
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.records import record

_TINY, _BOOST = 2.0**-60, 2.0**28


@record
class DotPipeline:
    """For a K-major matrix. Units share out K, and add up their sums after each stretch of it."""

    matrix: RowLoader
    vectors: Any
    shape: cl.Const[tuple[int, ...]]  # the most rows of a block, its columns, and a stretch of K
    rows_at_once: cl.Const[int]
    arithmetic: cl.Const[Arithmetic]

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        (_, columns, depth), units, step = self.shape, int(cl.CUBE_DIM), self.matrix.step
        staged = cl.shared(
            (pieces(depth, step), self.matrix.count, columns, units),
            self.arithmetic.staged,
            align=64,
        )
        by_unit = cl.shared((columns, units, units), self.arithmetic.accumulator, align=64)
        tile = ColumnTile(self.shape, self.arithmetic.accumulator)
        for number in schedule.numbers():
            place = schedule.place(number)
            matrix, vectors = self.matrix.at(place.batch), self.vectors[(*place.batch, ...)]
            tile.clear(schedule, place, matrix.operand, vectors)
            for k in range(place.first_k, place.end_k, depth):
                stretch = staged[: (min(place.end_k - k, depth) + step - 1) // step, ...]
                self._stage(stretch, vectors, place.column, k)
                unit = self._lower(stretch) if self.matrix.is_raised else None
                for band in range(0, tile.rows, units):
                    for row in range(0, min(tile.rows - band, units), self.rows_at_once):
                        sums = self._dots(matrix, place.row + band + row, stretch, k)
                        for n, column in cl.unroll(product(range(len(sums)), range(columns))):
                            by_unit[column, row + n, cl.UNIT_POS] = sums[n][column]
                    for column in range(tile.columns):
                        rows = [by_unit[column, n, cl.UNIT_POS] for n in range(units)]
                        tile.sums[column, band + cl.UNIT_POS] += scaled(sums_by_unit(rows), unit)
            writer.write(tile, place)

    @cl.func
    def _stage(self, stretch: cl.Tensor, vectors: Any, first_column: Any, first_k: Any) -> None:
        """Widens the vectors, in the order in which each unit meets the matrix's values."""
        for column in range(self.shape[1]):
            for step in range(len(stretch)):
                for n in cl.unroll(range(self.matrix.count)):
                    value = vectors.get((first_column + column, self.matrix.k(first_k, step, n)))
                    stretch[step, n, column, cl.UNIT_POS] = self.arithmetic.staged(value)

    @cl.func
    def _lower(self, stretch: cl.Tensor) -> Any:
        """Divides the vector by the matrix's gains, and gives what the sums are then counted in.

        A vector so small that this would cost it digits is made larger first.
        """
        own, largest = stretch[:, :, 0, cl.UNIT_POS], cl.f32(0)
        for values in own:
            for n in cl.unroll(range(self.matrix.count)):
                largest = cl.maximum(largest, abs(values[n]))
        boost = cl.f32(_BOOST if cl.plane_max(largest) < _TINY else 1)
        for values in own:
            for n in cl.unroll(range(self.matrix.count)):
                values[n] *= boost / self.matrix.gain(n)
        return 1 / boost

    @cl.func
    def _dots(self, matrix: RowLoader, top: Any, stretch: cl.Tensor, first_k: Any) -> Any:
        """This unit's sums, by row and then by column."""
        count, columns, zero = self.rows_at_once, self.shape[1], self.arithmetic.accumulator(0)
        readers = [RowReader(matrix, top + row, first_k) for row in range(count)]
        sums, ahead = [[zero] * columns for _ in readers], (top + count, cl.index(0))
        rest = max(matrix.operand.shape[1] * matrix.lanes - first_k, 0)
        whole = min(rest // matrix.step, len(stretch))
        for step in range(whole):
            matrix.prefetch(first_k, *ahead, count)
            ahead = _advanced(*ahead, count, len(stretch))
            sums = self._step(sums, readers, stretch, step, is_whole=True)
        if whole < len(stretch):
            matrix.prefetch(first_k, *ahead, count)
            sums = self._step(sums, readers, stretch, whole, is_whole=False)
        return sums

    def _step(self, sums: Any, readers: Any, stretch: cl.Tensor, step: Any, is_whole: bool) -> Any:
        rows, sharers = [x.values(step, is_whole) for x in readers], self.matrix.sharers
        for first in range(0, self.matrix.count, sharers):
            factors = stretch[step, first : first + sharers, :, cl.UNIT_POS]
            sums = self._added(sums, rows, [x.scale(step, first) for x in readers], factors)
        return sums

    def _added(self, sums: Any, rows: list[Any], scales: list[Any], factors: cl.Tensor) -> Any:
        """With each row's next values. Their scale goes to them or to their sums, the fewer."""
        (count, columns), arithmetic = factors.shape, self.arithmetic
        scales_sums = scales[0] is not None and 2 * columns <= count
        parts = [[arithmetic.accumulator(0)] * columns for _ in rows] if scales_sums else sums
        for n in range(count):
            for part, row, scale in zip(parts, rows, scales, strict=True):
                value = arithmetic.staged(next(row) if scales_sums else scaled(next(row), scale))
                for column in range(columns):
                    part[column] = arithmetic.add_product(part[column], value, factors[n, column])
        if not scales_sums:
            return parts
        return [
            [total + x * scale for total, x in zip(totals, part, strict=True)]
            for totals, part, scale in zip(sums, parts, scales, strict=True)
        ]


@record
class AxpyPipeline:
    """For a matrix whose nearer neighbours are rows. Each unit has a row, and sums wait in cache.

    A few places along K go at a time, so the matrix is read in that many long runs. Each stretch
    of K is summed from zero, since one long chain of additions would lose digits.
    """

    matrix: Any
    vectors: PanelLoader
    shape: cl.Const[tuple[int, ...]]  # as a `DotPipeline` has it
    runs: cl.Const[int]
    arithmetic: cl.Const[Arithmetic]

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        panel = self.vectors.allocate(depth := self.shape[2], self.arithmetic.staged)
        tile, earlier = (ColumnTile(self.shape, self.arithmetic.accumulator) for _ in range(2))
        for number in schedule.numbers():
            place = schedule.place(number)
            matrix, vectors = self.matrix[(*place.batch, ...)], self.vectors.at(place.batch)
            tile.clear(schedule, place, matrix, vectors.operand)
            end_k = min(place.end_k, matrix.shape[1])
            if is_long := end_k - place.first_k > depth:
                earlier.clear(schedule, place, matrix, vectors.operand)
            for k in range(place.first_k, end_k, depth):
                if k > place.first_k:
                    earlier.take(tile)
                used = min(end_k - k, depth)
                cl.sync_plane()
                vectors.pack(panel[:used], place.column, k)
                cl.sync_plane()
                for first in range(0, whole := used - used % self.runs, self.runs):
                    self._add(tile, matrix, panel[first:], (place.row, k + first), self.runs)
                for first in range(whole, used):
                    self._add(tile, matrix, panel[first:], (place.row, k + first), 1)
            if is_long:
                tile.take(earlier)
            writer.write(tile, place)

    @cl.func
    def _add(self, tile: ColumnTile, matrix: Any, panel: cl.Tensor, at: Any, runs: int) -> None:
        (top, k), columns, add = at, range(self.shape[1]), self.arithmetic.add_product
        readers = [run_along(matrix, 0, k + n) for n in range(runs)]
        ahead, bands = (k + runs, cl.index(0)), pieces(tile.rows, cl.CUBE_DIM)
        for band in range(bands):
            matrix.prefetch((top + ahead[1] * cl.CUBE_DIM + cl.UNIT_POS * runs, ahead[0]))
            ahead = _advanced(*ahead, runs, bands)
            row = band * cl.CUBE_DIM + cl.UNIT_POS
            sums = [tile.sums[column, row] for column in columns]
            for n in cl.unroll(range(runs)):
                value = self.arithmetic.staged(readers[n](top + row))
                sums = [add(sums[column], value, panel[n, column]) for column in columns]
            for column in cl.unroll(columns):
                tile.sums[column, row] = sums[column]


def _advanced(run: Any, step: Any, count: int, steps: Any) -> tuple[Any, Any]:
    """The next place to prefetch, `count` further on, where a run has so many `steps`.

    Arithmetic takes several runs side by side, but memory is faster for one after another.
    """
    ends_run = step + count >= steps
    return run + cl.index(ends_run), step + count - cl.select(ends_run, steps, 0)
