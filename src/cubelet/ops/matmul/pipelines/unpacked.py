"""The CPU's pipelines for a matrix by a few vectors (`gemv`), which read the matrix where it lies.

One plane takes a block of the matrix's rows. Its units lie along the matrix's nearer neighbours.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.loaders.panels import PanelLoader
from cubelet.ops.matmul.loaders.rows import RowLoader, run_along
from cubelet.ops.matmul.parts import Scheduler
from cubelet.ops.matmul.tiles.columns import ColumnTile, sums_by_unit
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.records import record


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
            (pieces(depth, step), step // units, columns, units), self.arithmetic.staged, align=64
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
                for band in range(0, tile.rows, units):
                    for row in range(0, min(tile.rows - band, units), self.rows_at_once):
                        sums = self._dots(matrix, place.row + band + row, stretch, k)
                        for n, column in cl.unroll(product(range(len(sums)), range(columns))):
                            by_unit[column, row + n, cl.UNIT_POS] = sums[n][column]
                    for column in range(tile.columns):
                        rows = [by_unit[column, n, cl.UNIT_POS] for n in range(units)]
                        tile.sums[column, band + cl.UNIT_POS] += sums_by_unit(rows)
            writer.write(tile, place)

    @cl.func
    def _stage(self, stretch: cl.Tensor, vectors: Any, first_column: Any, first_k: Any) -> None:
        """Widens the vectors, in the order in which each unit meets the matrix's values."""
        for column in range(self.shape[1]):
            for step in range(len(stretch)):
                for n, k in cl.unroll(enumerate(self.matrix.places(first_k, step))):
                    value = vectors.get((first_column + column, k))
                    stretch[step, n, column, cl.UNIT_POS] = self.arithmetic.staged(value)

    @cl.func
    def _dots(self, matrix: RowLoader, top: Any, stretch: cl.Tensor, first_k: Any) -> Any:
        """This unit's sums, by row and then by column."""
        count, columns, add = self.rows_at_once, self.shape[1], self.arithmetic.add_product
        sums = [[self.arithmetic.accumulator(0)] * columns for _ in range(count)]
        readers = [matrix.reader(top + row) for row in range(count)]
        ahead = top + count, cl.index(0)
        for step in range(len(stretch)):
            ahead = _prefetch_next(partial(matrix.prefetch, first_k), ahead, count, len(stretch))
            rows = [read(first_k, step) for read in readers]
            for n in cl.unroll(range(stretch.shape[1])):
                values = [self.arithmetic.staged(next(row)) for row in rows]
                for column in cl.unroll(range(columns)):
                    factor = stretch[step, n, column, cl.UNIT_POS]
                    for row in cl.unroll(range(count)):
                        sums[row][column] = add(sums[row][column], values[row], factor)
        return sums


@record
class AxpyPipeline:
    """For a matrix whose nearer neighbours are rows. Each unit has a row, and sums wait in cache.

    A few places along K go at a time, so the matrix is read in that many long runs.
    """

    matrix: Any
    vectors: PanelLoader
    shape: cl.Const[tuple[int, ...]]  # as a `DotPipeline` has it
    runs: cl.Const[int]
    arithmetic: cl.Const[Arithmetic]

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        panel = self.vectors.allocate(depth := self.shape[2], self.arithmetic.staged)
        tile = ColumnTile(self.shape, self.arithmetic.accumulator)
        for number in schedule.numbers():
            place = schedule.place(number)
            matrix, vectors = self.matrix[(*place.batch, ...)], self.vectors.at(place.batch)
            tile.clear(schedule, place, matrix, vectors.operand)
            end_k = min(place.end_k, matrix.shape[1])
            for k in range(place.first_k, end_k, depth):
                used = min(end_k - k, depth)
                cl.sync_plane()
                vectors.pack(panel[:used], place.column, k)
                cl.sync_plane()
                for first in range(0, whole := used - used % self.runs, self.runs):
                    self._add(tile, matrix, panel[first:], (place.row, k + first), self.runs)
                for first in range(whole, used):
                    self._add(tile, matrix, panel[first:], (place.row, k + first), 1)
            writer.write(tile, place)

    @cl.func
    def _add(self, tile: ColumnTile, matrix: Any, panel: cl.Tensor, at: Any, runs: int) -> None:
        (top, k), columns, add = at, range(self.shape[1]), self.arithmetic.add_product
        readers = [run_along(matrix, 0, k + n) for n in range(runs)]

        def prefetch(k: Any, band: Any) -> None:
            matrix.prefetch((top + band * cl.CUBE_DIM + cl.UNIT_POS, k))

        ahead, bands = (k + runs, cl.index(0)), pieces(tile.rows, cl.CUBE_DIM)
        for band in range(bands):
            ahead = _prefetch_next(prefetch, ahead, runs, bands)
            row = band * cl.CUBE_DIM + cl.UNIT_POS
            sums = [tile.sums[column, row] for column in columns]
            for n in cl.unroll(range(runs)):
                value = self.arithmetic.staged(readers[n](top + row))
                sums = [add(sums[column], value, panel[n, column]) for column in columns]
            for column in cl.unroll(columns):
                tile.sums[column, row] = sums[column]


def _prefetch_next(prefetch: Callable[[Any, Any], None], at: Any, count: int, steps: Any) -> Any:
    """Asks for `count` steps from `at`, a run and a step in it, and gives the place after them.

    Arithmetic takes several runs side by side, but memory is twice as fast one run after another.
    """
    run, step = at
    for n in range(count):
        prefetch(run, step + n)
    ends_run = step + count >= steps
    return run + cl.index(ends_run), step + count - cl.select(ends_run, steps, 0)
