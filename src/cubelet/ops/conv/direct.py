"""Kernels with no tiles: for depthwise filters, and for pixels that no tap reaches.

Their matrices have groups for columns, since a depthwise group has too few channels for a line.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import pieces
from cubelet.ops.conv.patches import Patches
from cubelet.ops.conv.windows import Window
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.algorithms.launching import join
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.schedule import Place
from cubelet.ops.matmul.tiles.sums import Run
from cubelet.ops.matmul.writers.lines import LineWriter
from cubelet.ops.radix import Divisor, Radix

_MOST_PAIRS = 8  # of an input and an output channel, in a depthwise group
_CUBE_DIM = 128
_ROWS = 4  # of a unit, which share what it reads of a filter
_WIDEST_LINE = 8
_UNITS_OF_A_MULTIPROCESSOR = 2048
_LEAST_SLICE, _MOST_SLICES = 32, 1024


def is_depthwise(filters: cl.Array) -> bool:
    groups, count, *_, channels = filters.shape
    return groups > 1 and 1 in (count, channels) and count * channels <= _MOST_PAIRS


def across(array: cl.Array) -> cl.Array:
    """Groups and channels change places."""
    return array.transpose(-1, *range(1, array.ndim - 1), 0)


@dataclass(frozen=True)
class _Sweep:
    """Gives each unit one line, in each of a few neighbouring rows of a matrix."""

    teams: Radix  # where planes are vector registers a team is one, and elsewhere it is a unit
    rows: cl.Const[int]
    width: cl.Const[int]
    runs_down: cl.Const[bool]  # neighbouring units have the same columns

    @classmethod
    def of(cls, matrices: Any, rows: int, width: int, runs_down: bool = False) -> _Sweep:
        *batch, m, n = matrices.shape
        team_dim = _team_dim(lists.members(matrices)[0].device.target)
        blocks, lines = pieces(m, rows), n // width
        slow, fast = (lines, blocks) if runs_down else (blocks, lines)
        return cls(Radix.of([*batch, slow, pieces(fast, team_dim)]), rows, width, runs_down)

    def launch(self, kernel: Any, target: cl.Target, *arguments: Any) -> None:
        cube_dim = target.plane_dim if target.vector_bytes else _CUBE_DIM
        kernel[pieces(self.teams.count * _team_dim(target), cube_dim), cube_dim](self, *arguments)

    def place(self) -> tuple[Any, Place]:
        """Whether this unit's team has any work, and where it starts."""
        team_dim = _team_dim(cl.target())
        team, lane = (cl.CUBE_POS, cl.UNIT_POS) if team_dim > 1 else (cl.ABSOLUTE_POS, 0)
        *batch, slow, fast = self.teams.digits(team)
        block, line = (slow, fast * team_dim + lane)[:: -1 if self.runs_down else 1]
        return team < self.teams.count, Place(tuple(batch), block * self.rows, line * self.width)


def _team_dim(target: cl.Target) -> int:
    return target.plane_dim if target.vector_bytes else 1


def _writing(problem: Problem, *read: cl.Array) -> tuple[_Sweep, LineWriter]:
    """For results that are images, and operands that are read in the same lines."""
    first, rank = problem.outs[0], problem.outs[0].ndim - 2
    problem = problem.with_results(lambda x: Folded.of(x, 1, rank))
    writer = LineWriter.of(problem, min([_WIDEST_LINE, *map(operands.line_width, read)]))
    runs_down = first.shape[-2] > 1 and abs(first.strides[-2]) < abs(first.strides[-1])
    return _Sweep.of(problem.outs[0], _ROWS, writer.width, runs_down), writer


def _added(arithmetic: Arithmetic, totals: list[Any], a: Any, b: Any) -> list[Any]:
    return list(map(arithmetic.add_product, totals, arithmetic.staged(a), arithmetic.staged(b)))


def correlate(problem: Problem, windows: Sequence[Window]) -> None:
    images, filters = across(problem.a), across(problem.b)
    sweep, writer = _writing(problem.with_results(across), images, filters)
    terms = Radix.of([len(images), *(window.taps for window in windows)])
    patches = Patches.of(images, windows, images.shape[-1])
    sweep.launch(_correlate, problem.target, patches, filters, terms, problem.arithmetic, writer)


@cl.kernel(checked=False)
def _correlate(
    sweep: _Sweep,
    patches: Patches,
    filters: cl.Tensor,
    terms: Radix,
    arithmetic: cl.Const[Arithmetic],
    writer: LineWriter,
) -> None:
    has_work, place = sweep.place()
    if has_work:
        images, line = patches.tensor.lines(sweep.width), place.column // sweep.width
        totals = [[arithmetic.accumulator(0)] * sweep.width for _ in range(sweep.rows)]
        for term in range(terms.count):
            channel, *taps = terms.digits(term)
            weights = filters.lines(sweep.width).get((channel, *place.batch, *taps, line))
            pixels = [patches.pixel(place.row + row, taps) for row in range(sweep.rows)]
            totals = [
                _added(arithmetic, sums, images.get((channel, *pixel, line)), weights)
                for sums, pixel in zip(totals, pixels, strict=True)
            ]
        writer.write_runs(place, [Run(row, 0, sums) for row, sums in enumerate(totals)])


def weight_gradient(problem: Problem, windows: Sequence[Window]) -> None:
    """Each unit sums one tap over a slice of the pixels, and then the slices are joined."""
    gradients, images, rank = across(problem.a), across(problem.b), len(windows)
    problem = problem.with_results(lambda x: Folded.of(across(x), 2, rank))
    target, shape = problem.target, problem.outs[0].shape
    width = min(operands.line_width(x, _WIDEST_LINE) for x in (gradients, images))
    width = 1 if target.vector_bytes else width
    patches = Patches.of(images, windows, images.shape[-1])
    units = _team_dim(target) * 8 if target.vector_bytes else _UNITS_OF_A_MULTIPROCESSOR
    filling = pieces(problem.device.multiprocessors * units * width, math.prod(shape))
    depth = max(pieces(patches.outer.count, min(filling, _MOST_SLICES)), _LEAST_SLICE)
    sums = cl.empty((pieces(patches.outer.count, depth), *shape), problem.accumulator, like=images)
    taps = Radix.of([window.taps for window in windows])
    arguments = gradients, patches, taps, depth, problem.arithmetic, sums
    _Sweep.of(sums, 1, width).launch(_sum_slices, target, *arguments)
    join(sums, LineWriter.of(problem))


@cl.kernel(checked=False)
def _sum_slices(
    sweep: _Sweep,
    gradients: cl.Tensor,
    patches: Patches,
    taps: Radix,
    depth: int,
    arithmetic: cl.Const[Arithmetic],
    sums: cl.Tensor,
) -> None:
    has_work, place = sweep.place()
    (slice_, channel, number), line = place.batch, place.column // sweep.width
    if has_work and place.column < sums.shape[-1]:
        totals, tap = [arithmetic.accumulator(0)] * sweep.width, taps.digits(place.row)
        for row in range(slice_ * depth, min((slice_ + 1) * depth, patches.outer.count)):
            gradient = gradients.lines(sweep.width)[(number, *patches.outer.digits(row), line)]
            pixel = patches.tensor.lines(sweep.width).get((channel, *patches.pixel(row, tap), line))
            totals = _added(arithmetic, totals, gradient, pixel)
        sums.lines(sweep.width)[(*place.batch, place.row, line)] = cl.line(totals)


@dataclass(frozen=True)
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


def finish_unreached(problem: Problem, gaps: Sequence[Window | None] = ()) -> None:
    """Writes the epilogue of zero: to all pixels, or to those that the windows in `gaps` miss."""
    groups, *extents, channels = problem.outs[0].shape
    sweep, writer = _writing(
        problem.with_results(across) if channels < min(groups, _WIDEST_LINE) else problem
    )
    reaches = [x and _Reach.of(x, n) for x, n in zip(gaps, extents[1:], strict=False)]
    zero = problem.accumulator(0)
    sweep.launch(_finish_unreached, problem.target, Radix.of(extents), reaches, zero, writer)


@cl.kernel(checked=False)
def _finish_unreached(
    sweep: _Sweep, pixels: Radix, reaches: Any, zero: Any, writer: LineWriter
) -> None:
    has_work, place = sweep.place()
    for row in cl.unroll(range(sweep.rows)):
        is_reached = bool(reaches)
        for reach, position in zip(reaches, pixels.digits(place.row + row)[1:], strict=False):
            if reach is not None:
                is_reached &= reach.holds(position)
        if has_work and not is_reached:
            writer.write_runs(place, [Run(row, 0, [zero] * sweep.width)])
