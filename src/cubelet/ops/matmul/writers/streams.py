"""Joins the slices of stream-K within the kernel. The last adds the others to its own, in order."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.algorithms.plan import Plan
from cubelet.ops.matmul.parts import GroupWriter, GroupWriting, Parts
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.streaming import LastWaveCut
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.sums import SumRun, Tile
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.matmul.writers.lines import LineWriter
from cubelet.ops.records import record

if TYPE_CHECKING:
    from cubelet.ops.matmul.tiles.groups import GroupTile

_LINE = 4
_LINES_AT_ONCE = 8  # whose loads are in flight together
_PLANE_ROWS = 16  # of a group MMA's sums


@record
class SliceFlags:
    """A plane has the same elements in every slice, so it waits only for its own forerunners."""

    sums: Any  # (slice, tile, row, column). Groups take a tile as one row.
    are_stored: Any  # (slice, tile, plane)
    k: int

    def is_due(self, place: TilePlace) -> Any:
        return place.end_k < self.k

    @cl.func
    def announce(self, place: TilePlace, plane: Any) -> None:
        cl.sync_plane()
        if cl.UNIT_POS_PLANE == 0:
            cl.atomic_store(self.are_stored, (place.slice, place.tile, plane), 1, order="release")

    @cl.func
    def wait(self, earlier: Any, place: TilePlace, plane: Any) -> None:
        while cl.atomic_load(self.are_stored, (earlier, place.tile, plane), order="acquire") == 0:
            pass


@record
class StreamWriter(Writer):
    """For any tile."""

    handover: SliceFlags
    writer: LineWriter

    @cl.func
    def write(self, tile: Tile, place: TilePlace) -> None:
        if self.handover.is_due(place):
            tile.visit(partial(self._store, place), self.writer.width)
            self.handover.announce(place, cl.PLANE_POS)
        else:
            for earlier in range(place.slice):
                self.handover.wait(earlier, place, cl.PLANE_POS)
            tile.visit(partial(self._finish, place), self.writer.width)

    def _store(self, place: TilePlace, runs: list[SumRun]) -> None:
        width = len(runs[0].values)
        lines = self.handover.sums.lines(width)[place.slice, place.tile]
        for row, column, values in runs:
            lines[row, column // width] = cl.line(values)

    @cl.func
    def _finish(self, place: TilePlace, runs: list[SumRun]) -> None:
        totals, width = [cl.line(run.values) for run in runs], len(runs[0].values)
        for earlier in range(place.slice):
            lines = self.handover.sums.lines(width)[earlier, place.tile]
            totals = [
                total + lines[row, column // width]
                for total, (row, column, _) in zip(totals, runs, strict=True)
            ]
        runs = [SumRun(run.row, run.column, list(x)) for run, x in zip(runs, totals, strict=True)]
        self.writer.write_runs(place, runs)


@record
class GroupStreamWriter:
    """Sums are handed over in the order of their registers, and added to those in place."""

    handover: SliceFlags
    writer: Any  # a `GroupWriter`, and once it has started a `GroupWriting`

    def start(self, groups: int) -> GroupWriting:
        return replace(self, writer=self.writer.start(groups))

    def with_first_terms(self, tile: GroupTile, place: TilePlace) -> GroupWriting:
        return self  # terms that were read early would crowd out the sums that come in

    @cl.func
    def write(self, tile: GroupTile, place: TilePlace) -> None:
        unit = cl.UNIT_POS % cl.hardware.GROUP_DIM
        plane = tile.top // _PLANE_ROWS + unit // cl.PLANE_DIM
        registers = [(block, n) for block in tile.blocks for n in range(0, len(block), _LINE)]
        first = tile.top * tile.columns // _LINE + unit
        positions = [first + n * cl.hardware.GROUP_DIM for n in range(len(registers))]
        if self.handover.is_due(place):
            lines = self._lines(place.slice, place)
            for (block, n), position in zip(registers, positions, strict=True):
                lines[position] = cl.line([block[n + lane] for lane in range(_LINE)])
            self.handover.announce(place, plane)
        else:
            for earlier in range(place.slice):
                self.handover.wait(earlier, place, plane)
                _add(self._lines(earlier, place), registers, positions)
            self.writer.with_first_terms(tile, place).write(tile, place)

    def _lines(self, slice_: Any, place: TilePlace) -> Any:
        return self.handover.sums.lines(_LINE)[slice_, place.tile, 0]

    @cl.func
    def resume(self) -> None:
        self.writer.resume()

    @cl.func
    def finish(self) -> None:
        self.writer.finish()


def _add(lines: Any, registers: list[Any], positions: list[Any]) -> None:
    for first in range(0, len(registers), _LINES_AT_ONCE):
        terms = [lines[position] for position in positions[first : first + _LINES_AT_ONCE]]
        for (block, n), term in zip(registers[first:], terms, strict=False):
            for lane in range(_LINE):
                block[n + lane] += term[lane]


def streaming(parts: Parts, plan: Plan, task: Task, cut: LastWaveCut) -> GroupWriter:
    """The writer of those parts, for a last wave that is cut so."""
    (rows, columns, _), out = plan.variant.tile, lists.members(task.outs[0])[0]
    slots = cut.slices - 1, cut.tiles * plan.variant.cluster
    if plan.takes_boxes:
        shape, planes = (1, rows * columns), max(rows, columns) // _PLANE_ROWS
    else:
        shape, planes = (rows, columns), pieces(plan.design.cube_dim, task.target.plane_dim)
    sums = cl.empty((*slots, *shape), task.accumulator, like=out)
    handover = SliceFlags(sums, cl.zeros((*slots, planes), cl.i32, like=out), task.sizes[2])
    if plan.takes_boxes:
        return GroupStreamWriter(handover, parts.writer)
    return StreamWriter(handover, cast(LineWriter, parts.writer))
