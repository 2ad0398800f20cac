"""Joins the slices of a split K. Both ways add them in order, so they give the same bits."""

from __future__ import annotations

from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.axes import unravelled
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.sums import SumRun, Tile
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.matmul.writers.lines import LineWriter, store_runs
from cubelet.ops.records import record

_SLICES_AT_ONCE = 16


@record
class ParallelWriter(Writer):
    """Each slice stores its sums, for `join_slices` to add."""

    partial: Any  # (slice, ..., M, N)
    width: cl.Const[int]

    @cl.func
    def write(self, tile: Tile, place: TilePlace) -> None:
        matrix = self.partial[(place.slice, *place.batch, ...)]
        tile.visit(partial(store_runs, matrix, place), self.width)


@cl.kernel(checked=False, dependent_launch=True)
def join_slices(
    partial: cl.Tensor, width: cl.Const[int], runs_down: cl.Const[bool], writer: LineWriter
) -> None:
    """A unit takes a line. If it `runs_down`, neighbouring units take neighbouring rows."""
    *batches, rows, columns = partial.lines(width).shape[1:]
    step = -1 if runs_down else 1
    *batch, slow, fast = unravelled(cl.ABSOLUTE_POS, (*batches, *(rows, columns)[::step]))
    row, column = (slow, fast)[::step]
    terms = partial.lines(width)[(slice(None), *batch, row, column)]
    total = terms[0]
    for first in range(1, len(terms), _SLICES_AT_ONCE):
        for n, term in enumerate([terms.get(first + n) for n in range(_SLICES_AT_ONCE)]):
            total = cl.select(first + n < len(terms), total + term, total)
    runs = [SumRun(0, n, list(total)[n : n + writer.width]) for n in range(0, width, writer.width)]
    writer.write_runs(TilePlace(tuple(batch), row, column * width), runs)


@record
class SerialWriter(Writer):
    """Each slice adds its sums to those before it, and the last one writes the result.

    A plane has the same elements in every slice, so it waits only for its own forerunner. Without
    `turns`, each slice is a launch of its own.
    """

    running: Any
    turns: Any  # for each tile and plane, how many slices are done
    slices: int
    writer: LineWriter

    @cl.func
    def write(self, tile: Tile, place: TilePlace) -> None:
        if self.turns is not None:
            turn = place.tile, cl.PLANE_POS
            while cl.atomic_load(self.turns, turn, order="acquire") < place.slice:
                pass
        tile.visit(partial(self._add, place), self.writer.width)
        if self.turns is not None:
            cl.sync_plane()
            if cl.UNIT_POS_PLANE == 0:
                cl.atomic_store(self.turns, turn, place.slice + 1, order="release")

    @cl.func
    def _add(self, place: TilePlace, runs: list[SumRun]) -> None:
        matrix, width = self.running[(*place.batch, ...)], len(runs[0].values)
        totals = [cl.line(run.values) for run in runs]
        if place.slice > 0:
            corner = matrix.lines(width)[place.row :, place.column // width :]
            earlier = [corner.get((row, column // width)) for row, column, _ in runs]
            totals = [a + b for a, b in zip(earlier, totals, strict=True)]
        runs = [SumRun(run.row, run.column, list(x)) for run, x in zip(runs, totals, strict=True)]
        if place.slice < self.slices - 1:
            store_runs(matrix, place, runs)
        else:
            self.writer.write_runs(place, runs)
