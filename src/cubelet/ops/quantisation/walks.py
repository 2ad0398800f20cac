"""Which unit takes which elements.

A block is seen as rows of lines. A *team* of neighbouring units takes a *piece*: a whole block, or
a rectangle of one that is too large.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops.axes import pieces, unravelled


@dataclass(frozen=True)
class Team:
    down: int  # units, over rows
    across: int  # units, along a row
    width: int  # of a line
    steps: tuple[int, int] | None  # lines that a unit holds, down and across; None if it loops
    cube_dim: int

    @property
    def size(self) -> int:
        return self.down * self.across


@dataclass(frozen=True)
class BlockWalk:
    """The last axis is counted in lines."""

    shape: tuple[int, ...]
    block: tuple[int, ...]
    grid: tuple[int, ...]  # of blocks
    cut: BlockCut | None
    count: int  # of pieces
    team: cl.Const[Team]
    order: cl.Const[tuple[int, ...]]  # the axes, as blocks follow each other: the fastest last
    row_axes: cl.Const[tuple[int, ...]]  # those before the last on which a block extends

    @property
    def geometry(self) -> tuple[int, int]:
        return pieces(self.count * self.team.size, self.team.cube_dim), self.team.cube_dim


@dataclass(frozen=True)
class BlockCut:
    """A block's pieces."""

    rows: int
    lines: int
    in_a_row: int


class Piece:
    """The share of the unit that makes it."""

    @cl.func
    def __init__(self, walk: BlockWalk) -> None:
        self.walk, team = walk, walk.team
        self.number, member = cl.CUBE_POS, cl.UNIT_POS
        self.is_wanted: Any = True
        if team.size < team.cube_dim:
            # Spare teams repeat the last piece, since shuffles need every unit.
            number = cl.CUBE_POS * (team.cube_dim // team.size) + cl.UNIT_POS // team.size
            self.number, member = min(number, walk.count - 1), cl.UNIT_POS % team.size
            self.is_wanted = number < walk.count
        self.leads = self.is_wanted & (member == 0)
        self.row: Any = member // team.across if team.down > 1 else 0
        self.line: Any = member % team.across

        part, block = divmod(self.number, math.prod(walk.grid)) if walk.cut else (0, self.number)
        position = unravelled(block, [walk.grid[axis] for axis in walk.order])
        self.block = tuple(position[walk.order.index(axis)] for axis in range(len(walk.grid)))
        self.origin = [n * extent for n, extent in zip(self.block, walk.block, strict=True)]
        self.extents = [
            min(extent, whole - start)
            for extent, whole, start in zip(walk.block, walk.shape, self.origin, strict=True)
        ]
        self.rows = math.prod(self.extents[axis] for axis in walk.row_axes)
        self.lines = self.extents[-1]
        if cut := walk.cut:
            down, across = divmod(part, cut.in_a_row)
            self.row, self.line = self.row + down * cut.rows, self.line + across * cut.lines
            self.rows = min(self.rows, (down + 1) * cut.rows)
            self.lines = min(self.lines, (across + 1) * cut.lines)

    @cl.func
    def hold(self, source: Any) -> list[Any]:
        """Loads all of this unit's lines. Past the edge it repeats one, which needs no mask."""
        return [
            source[self._place(min(row, self.rows - 1), min(line, self.lines - 1))]
            for row, line in self._held()
        ]

    @cl.func
    def store(self, destination: Any, function: Callable[[Any], Any], held: list[Any]) -> None:
        for n, (row, line) in list(enumerate(self._held())):
            if self.is_wanted & (row < self.rows) & (line < self.lines):
                destination[self._place(row, line)] = function(held[n])

    @cl.func
    def convert(self, destination: Any, function: Callable[[Any], Any], source: Any) -> None:
        team = self.walk.team
        if team.steps:
            self.store(destination, function, self.hold(source))
        elif self.is_wanted:
            for row in range(self.row, self.rows, team.down):
                for line in range(self.line, self.lines, team.across):
                    place = self._place(row, line)
                    destination[place] = function(source[place])

    @cl.func
    def largest(self, function: Callable[[Any], Any], source: Any) -> Any:
        """Of the u32 that `function` makes of each line, over the whole team."""
        team = self.walk.team
        if team.steps:
            return self.team_max(max([function(line) for line in self.hold(source)]))
        largest = cl.u32(0)
        for row in range(self.row, self.rows, team.down):
            for line in range(self.line, self.lines, team.across):
                largest = max(largest, function(source[self._place(row, line)]))
        return self.team_max(largest)

    @cl.func
    def team_max(self, value: Any) -> Any:
        team = self.walk.team
        if team.size < min(cl.PLANE_DIM, team.cube_dim):
            for level in cl.unroll(range(team.size.bit_length() - 1)):
                value = max(value, cl.plane_shuffle_xor(value, 1 << level))
        elif team.size > 1:
            value = cl.plane_max(value)
        planes = team.size // cl.PLANE_DIM
        if planes > 1:
            of_planes = cl.shared(team.cube_dim // cl.PLANE_DIM, value.dtype)
            if cl.UNIT_POS_PLANE == 0:
                of_planes[cl.PLANE_POS] = value
            cl.sync_cube()
            first = cl.PLANE_POS // planes * planes
            value = max([of_planes[first + n] for n in range(planes)])
        return value

    def _held(self) -> list[tuple[Any, Any]]:
        team = self.walk.team
        assert team.steps
        return [
            (self.row + i * team.down, self.line + j * team.across)
            for i in range(team.steps[0])
            for j in range(team.steps[1])
        ]

    def _place(self, row: Any, line: Any) -> tuple[Any, ...]:
        axes = self.walk.row_axes
        offsets = dict(zip(axes, unravelled(row, [self.extents[n] for n in axes]), strict=False))
        offsets[len(self.origin) - 1] = line
        return tuple(start + offsets.get(axis, 0) for axis, start in enumerate(self.origin))
