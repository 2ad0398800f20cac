"""How cubes cover an array whose axes are (outer..., column, reduced...).

Neighbours in memory lie along the last reduced axis, or else along the columns. A *team* of units
shares each result, and reads its terms a *chunk* at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.axes import pieces, unravelled

State = tuple[Any, ...]


class UnitWork(NamedTuple):
    """A unit's work."""

    part: Any  # of the reduced axes, where several cubes share them
    outer: tuple[Any, ...]
    columns: list[Any]  # in lines
    member: Any  # of its team


@dataclass(frozen=True)
class Sweep:
    """Units are numbered along the columns, then through a team, then along the outer axes."""

    outer_rank: int
    cube_dim: int
    across: int  # units along the columns
    team: int
    steps: int  # a unit's loads along the reduced axis, in a chunk
    spread: int  # and its loads along the columns
    width: int  # of a line
    lines_are_columns: bool
    is_ordered: bool = False  # a unit's steps are neighbours, and come before the next member's

    @property
    def results(self) -> int:
        """Of one unit."""
        return self.spread * self.width if self.lines_are_columns else 1

    @property
    def chunk_length(self) -> int:
        return self.team * self.steps * (1 if self.lines_are_columns else self.width)

    def grid(self, shape: Sequence[Any]) -> tuple[Any, Any]:
        """The cubes that one part takes, along the outer axes and along the columns."""
        down = self.cube_dim // (self.across * self.team)
        outer, columns = math.prod(shape[: self.outer_rank]), shape[self.outer_rank]
        return pieces(outer, down), pieces(columns, self.across * self.results)

    def chunks(self, shape: Sequence[Any]) -> Any:
        return math.prod(shape[self.outer_rank + 1 : -1]) * pieces(shape[-1], self.chunk_length)

    def seat(self, shape: Sequence[Any]) -> UnitWork:
        (rows, columns), outer_shape = self.grid(shape), shape[: self.outer_rank]
        rest, left = divmod(cl.CUBE_POS, columns if self.lines_are_columns else 1)
        part, top = divmod(rest, rows)
        units, count = self.across * self.team, math.prod(outer_shape)
        outer = top * (self.cube_dim // units) + cl.UNIT_POS // units
        first = left * self.spread * self.across + cl.UNIT_POS % self.across
        if units < self.cube_dim:  # a team past the last result moves past the last column
            first += cl.select(outer < count, 0, shape[self.outer_rank])
        return UnitWork(
            part,
            unravelled(cl.minimum(outer, count - 1), outer_shape),
            [first + n * self.across for n in range(self.spread)],
            cl.UNIT_POS // self.across % self.team,
        )

    def columns(self, seat: UnitWork) -> list[Any]:
        """That of each of this unit's results."""
        lanes = self.results // self.spread
        return [line * lanes + lane for line in seat.columns for lane in range(lanes)]

    def read(
        self, x: cl.Tensor, seat: UnitWork, chunk: Any, padding: Any
    ) -> tuple[list[list[Any]], list[Any]]:
        """The terms of each of this unit's results, in `padding`'s type, and their positions."""
        lines, first, row_start = self._lines(x, seat, chunk)
        steps = self._steps(first)
        loaded = [
            [
                cl.select(step < lines.shape[0], padding.dtype(lines.get((step, column))), padding)
                for column in seat.columns
            ]
            for step in steps
        ]
        positions = [row_start + step for step in steps]
        if not self.lines_are_columns:
            positions = [row_start + x * self.width + n for x in steps for n in range(self.width)]
        return self._by_result(loaded), positions

    def presence(self, x: cl.Tensor, seat: UnitWork, chunk: Any) -> list[list[Any]]:
        """For each term that `read` gives, whether it is more than padding."""
        lines, first, _ = self._lines(x, seat, chunk)
        steps, columns = lines.shape
        return self._by_result(
            [
                [[(step < steps) & (column < columns)] * self.width for column in seat.columns]
                for step in self._steps(first)
            ]
        )

    @cl.func
    def write(self, out: cl.Tensor, seat: UnitWork, chunk: Any, terms: list[list[Any]]) -> None:
        """Stores what `read` would give."""
        lines, first, _ = self._lines(out, seat, chunk)
        if self.lines_are_columns:
            terms = list(map(list, zip(*terms, strict=True)))
        lanes = [lane for group in terms for lane in group]
        for step, row in enumerate(self._steps(first)):
            for number, column in enumerate(seat.columns):
                start = (step * self.spread + number) * self.width
                if (row < len(lines)) & (column < lines.shape[1]):
                    lines[row, column] = cl.line(lanes[start : start + self.width])

    def keep_pace(self) -> None:
        """A CPU would take each plane down its own columns in turn, and not stream whole rows."""
        if cl.target().vector_bytes and self.across > cl.PLANE_DIM:
            cl.sync_cube()

    def _steps(self, first: Any) -> list[Any]:
        return [first + n * (1 if self.is_ordered else self.team) for n in range(self.steps)]

    def _by_result(self, lines: list[list[Any]]) -> list[list[Any]]:
        """From a line for each step and column."""
        terms = [[lane for line in row for lane in line] for row in lines]
        if self.lines_are_columns:
            return list(map(list, zip(*terms, strict=True)))
        return [[term for lanes in terms for term in lanes]]

    def _lines(self, x: cl.Tensor, seat: UnitWork, chunk: Any) -> tuple[cl.Tensor, Any, Any]:
        """A chunk's matrix of (step, column), this unit's first step, and the terms before it."""
        leading, row = x.shape[self.outer_rank + 1 : -1], 0
        if leading:
            row, chunk = divmod(chunk, pieces(x.shape[-1], self.chunk_length))
        matrix = x[(*seat.outer, slice(None), *unravelled(row, leading))]
        lines = (
            matrix.T.lines(self.width)
            if self.lines_are_columns
            else matrix[0].lines(self.width)[:, None]
        )
        own = seat.member * (self.steps if self.is_ordered else 1)
        return lines, chunk * (self.team * self.steps) + own, row * x.shape[-1]

    @cl.func
    def combine(self, states: list[State], merge: Callable[[State, State], State]) -> list[State]:
        """Gives every member of a team the merger of all their states. The first's is in order."""
        units = self.across * self.team
        stride = max(self.across, min(units, int(cl.PLANE_DIM)))
        for bit in cl.unroll(range(self.across.bit_length() - 1, stride.bit_length() - 1)):
            states = [
                merge(state, tuple(cl.plane_shuffle_xor(x, 1 << bit) for x in state))
                for state in states
            ]
        if stride == units:
            return states
        posted = [cl.shared((len(states), self.cube_dim), x.dtype) for x in states[0]]
        for number, state in enumerate(states):
            for board, value in zip(posted, state, strict=True):
                board[number, cl.UNIT_POS] = value
        cl.sync_cube()

        def states_of(unit: Any) -> list[State]:
            return [tuple(board[n, unit] for board in posted) for n in range(len(states))]

        first = cl.UNIT_POS // units * units + cl.UNIT_POS % stride
        merged = states_of(first)
        for distance in range(stride, units, stride):
            merged = list(map(merge, merged, states_of(first + distance)))
        return merged
