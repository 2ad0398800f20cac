"""Kernels with no tiles: for depthwise filters, and for pixels that no tap reaches.

Their matrices are the last spatial axis by the groups, which have too few channels for a line.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import pieces
from cubelet.ops.conv.windows import Window
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.lists import is_k_major
from cubelet.ops.matmul.running import join, plan_log
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.sums import SumRun
from cubelet.ops.matmul.writers.lines import LineWriter, store_runs
from cubelet.ops.radix import Divisor, Radix
from cubelet.ops.records import record

_MOST_PAIRS = 8  # of an input and an output channel, in a depthwise group
_CUBE_DIM = 128
_PLACES, _MOST_STRIP_TAPS = 4, 7  # that a unit takes together
_WIDEST_LINE = 8
_UNITS_OF_A_MULTIPROCESSOR, _TEAMS_OF_A_CORE = 2048, 8
_LEAST_SLICE_BLOCKS, _MOST_SLICES = 8, 1024


def is_depthwise(filters: cl.Array) -> bool:
    groups, count, *_, channels = filters.shape
    return groups > 1 and 1 in (count, channels) and count * channels <= _MOST_PAIRS


def swap_groups_and_channels(array: cl.Array) -> cl.Array:
    """Groups and channels change places."""
    return array.transpose(-1, *range(1, array.ndim - 1), 0)


@record
class _UnitLines:
    """Gives each unit one line, in each of a few neighbouring rows of a matrix."""

    teams: Radix  # where planes are vector registers a team is one, and elsewhere it is a unit
    rows: cl.Const[int]
    width: cl.Const[int]
    runs_down: cl.Const[bool]  # neighbouring units have the same columns
    outer_axes: cl.Const[int]  # of the batch, that are further apart in memory than the slow axis

    @classmethod
    def of(cls, matrices: cl.Array, rows: int, width: int) -> _UnitLines:
        *batch, m, n = matrices.shape
        runs_down, blocks, lines = not is_k_major(matrices), pieces(m, rows), n // width
        slow, fast = (lines, blocks) if runs_down else (blocks, lines)
        outer = len(batch)
        while runs_down and outer and abs(matrices.strides[outer - 1]) < abs(matrices.strides[-1]):
            outer -= 1
        fast = pieces(fast, _team_dim(matrices.device.target))
        teams = Radix.of([*batch[:outer], slow, *batch[outer:], fast])
        return cls(teams, rows, width, runs_down, outer)

    def launch(self, kernel: Any, target: cl.Target, *arguments: Any) -> None:
        cube_dim = target.plane_dim if target.vector_bytes else _CUBE_DIM
        kernel[pieces(self.teams.count * _team_dim(target), cube_dim), cube_dim](self, *arguments)

    def place(self) -> tuple[Any, TilePlace]:
        """Whether this unit's team has any work, and where it starts."""
        team_dim = _team_dim(cl.target())
        team, lane = (cl.CUBE_POS, cl.UNIT_POS) if team_dim > 1 else (cl.ABSOLUTE_POS, 0)
        *batch, fast = self.teams.digits(team)
        slow, fast = batch.pop(self.outer_axes), fast * team_dim + lane
        block, line = (fast, slow) if self.runs_down else (slow, fast)
        return team < self.teams.count, TilePlace(
            tuple(batch), block * self.rows, line * self.width
        )


def _team_dim(target: cl.Target) -> int:
    return target.plane_dim if target.vector_bytes else 1


def _line_width(*arrays: cl.Array) -> int:
    most = 1 if arrays[0].device.target.vector_bytes else _WIDEST_LINE
    return min(operands.line_width(array, most) for array in arrays)


@record
class _Strips:
    """Reads what a few neighbouring places and taps meet along the last axis, each pixel once."""

    images: Any
    windows: tuple[Window, ...]
    steps: cl.Const[tuple[int, int]]  # from place to place, and from tap to tap
    taps: cl.Const[int]

    @classmethod
    def of(cls, images: cl.Array, windows: Sequence[Window]) -> _Strips:
        last = windows[-1]
        taps = max(n for n in range(1, _MOST_STRIP_TAPS + 1) if last.taps % n == 0)
        return cls(images, tuple(windows), (last.stride, last.step), taps)

    def read(self, image: Sequence[Any], places: Any, taps: Any, line: Any, width: int) -> Any:
        """Lines by place and then by tap, from these first ones on."""
        *others, first = map(Window.position, self.windows, places, taps)
        pixels = self.images.lines(width)[(*image, ...)]
        offsets = [
            [n * self.steps[0] + tap * self.steps[1] for tap in range(self.taps)]
            for n in range(_PLACES)
        ]
        lines = {
            offset: pixels.get((*others, first + offset, line))
            for offset in sorted(set().union(*offsets))
        }
        return [[lines[offset] for offset in by_tap] for by_tap in offsets]


def _added(arithmetic: Arithmetic, totals: list[Any], a: Any, b: Any) -> list[Any]:
    return list(map(arithmetic.add_product, totals, arithmetic.staged(a), arithmetic.staged(b)))


def correlate(task: Task, windows: Sequence[Window]) -> None:
    plan_log.info("direct")
    images = swap_groups_and_channels(task.a)
    filters = swap_groups_and_channels(task.b)
    task = task.with_results(swap_groups_and_channels)
    writer = LineWriter.of(task, _line_width(images, filters))
    strips = _Strips.of(images, windows)
    extents = len(images), *filters.shape[2:-2], filters.shape[-2] // strips.taps
    # With no lines, only the loads of all strips together keep a unit busy.
    is_unrolled = writer.width == 1 and math.prod(extents) <= _MOST_STRIP_TAPS
    known = extents if is_unrolled and not task.target.vector_bytes else None
    sweep = _UnitLines.of(task.outs[0], _PLACES, writer.width)
    arguments = (Radix.of(extents), known)
    sweep.launch(_correlate, task.target, strips, filters, *arguments, task.arithmetic, writer)


@cl.kernel(checked=False, dependent_launch=True)
def _correlate(
    sweep: _UnitLines,
    strips: _Strips,
    filters: cl.Tensor,
    terms: Radix,
    extents: cl.Const[tuple[int, ...] | None],  # of the terms, if their loop is unrolled
    arithmetic: cl.Const[Arithmetic],
    writer: LineWriter,
) -> None:
    (has_work, place), width = sweep.place(), sweep.width
    (number, image, *places), line = place.batch, place.column // width
    if has_work:
        totals = [[arithmetic.accumulator(0)] * width for _ in range(_PLACES)]
        every: Any = list(np.ndindex(extents)) if extents else range(terms.count)
        for term in every:
            channel, *taps, strip = term if extents else terms.digits(term)
            first = strip * strips.taps
            pixels = strips.read(
                (channel, image), [*places, place.row], [*taps, first], line, width
            )
            for tap in cl.unroll(range(strips.taps)):
                weights = filters.lines(width)[(channel, number, *taps, first + tap, ...)].get(line)
                for n, by_tap in enumerate(pixels):
                    totals[n] = _added(arithmetic, totals[n], by_tap[tap], weights)
        writer.write_runs(place, [SumRun(row, 0, sums) for row, sums in enumerate(totals)])


def weight_gradient(task: Task, windows: Sequence[Window]) -> None:
    """Each unit sums a strip's taps over a slice of the pixels, and then the slices are joined."""
    plan_log.info("direct")
    gradients = swap_groups_and_channels(task.a)
    images = swap_groups_and_channels(task.b)
    task = task.with_results(swap_groups_and_channels)
    target, out, strips = task.target, task.outs[0], _Strips.of(images, windows)
    blocks = Radix.of([*gradients.shape[1:-2], pieces(gradients.shape[-2], _PLACES)])
    width = _line_width(gradients, images)
    units = (
        _team_dim(target) * _TEAMS_OF_A_CORE if target.vector_bytes else _UNITS_OF_A_MULTIPROCESSOR
    )
    filling = pieces(task.device.multiprocessors * units * width * strips.taps, out.size)
    depth = max(pieces(blocks.count, min(filling, _MOST_SLICES)), _LEAST_SLICE_BLOCKS)
    sums = cl.empty((pieces(blocks.count, depth), *out.shape), task.accumulator, like=images)
    arguments = gradients, strips, blocks, depth, task.arithmetic, sums
    _UnitLines.of(sums, strips.taps, width).launch(_sum_slices, target, *arguments)
    join(sums, LineWriter.of(task))


@cl.kernel(checked=False, dependent_launch=True)
def _sum_slices(
    sweep: _UnitLines,
    gradients: cl.Tensor,
    strips: _Strips,
    blocks: Radix,
    depth: int,
    arithmetic: cl.Const[Arithmetic],
    sums: cl.Tensor,
) -> None:
    (has_work, place), width = sweep.place(), sweep.width
    (slice_, channel, number, *taps), line = place.batch, place.column // width
    if has_work:
        totals = [[arithmetic.accumulator(0)] * width for _ in range(strips.taps)]
        for block in range(slice_ * depth, min((slice_ + 1) * depth, blocks.count)):
            image, *places, strip = blocks.digits(block)
            first = strip * _PLACES
            pixels = strips.read(
                (channel, image), [*places, first], [*taps, place.row], line, width
            )
            lines = [
                gradients.lines(width).get((number, image, *places, first + n, line))
                for n in range(_PLACES)
            ]
            for n, by_tap in enumerate(pixels):
                if first + n < gradients.shape[-2]:  # or an infinite pixel would meet a zero
                    for tap, pixel in enumerate(by_tap):
                        totals[tap] = _added(arithmetic, totals[tap], lines[n], pixel)
        store_runs(
            sums[(*place.batch, ...)], place, [SumRun(n, 0, x) for n, x in enumerate(totals)]
        )


@record
class _Reach:
    """The residues that the taps of a window reach: `count` of them, `step` apart."""

    stride: Divisor
    first: int
    step: int
    count: int

    @classmethod
    def of(cls, window: Window, size: int) -> _Reach:
        first, step = (n % window.stride for n in (window.origin, window.step))
        return cls(Divisor.of(window.stride, size), first, step, min(window.period, window.taps))

    @cl.func
    def holds(self, position: Any) -> Any:
        residue, reached, is_reached = self.stride.divide(position)[1], self.first, False
        for _ in range(self.count):
            is_reached |= residue == reached
            reached += self.step
            reached -= cl.select(reached < self.stride.value, 0, self.stride.value)
        return is_reached


def finish_unreached(task: Task, gaps: Sequence[Window | None] = ()) -> None:
    """Writes the epilogue of zero: to all pixels, or to those that the windows in `gaps` miss."""
    groups, _, *sizes, channels = task.outs[0].shape
    if channels < min(groups, _WIDEST_LINE):
        task = task.with_results(swap_groups_and_channels)
    writer, zero = LineWriter.of(task, _WIDEST_LINE), task.accumulator(0)
    reaches = [gap and _Reach.of(gap, size) for gap, size in zip(gaps, sizes, strict=False)]
    sweep = _UnitLines.of(task.outs[0], _PLACES, writer.width)
    sweep.launch(_finish_unreached, task.target, reaches, zero, writer)


@cl.kernel(checked=False, dependent_launch=True)
def _finish_unreached(sweep: _UnitLines, reaches: Any, zero: Any, writer: LineWriter) -> None:
    has_work, place = sweep.place()
    for row in cl.unroll(range(sweep.rows)):
        is_reached = bool(reaches)
        for reach, position in zip(reaches, [*place.batch[2:], place.row + row], strict=False):
            if reach is not None:
                is_reached &= reach.holds(position)
        if has_work and not is_reached:
            writer.write_runs(place, [SumRun(row, 0, [zero] * sweep.width)])
