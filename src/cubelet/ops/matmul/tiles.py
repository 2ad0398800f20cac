"""Level 3, the tile: a unit's share of the result, and the arithmetic that adds a stage to it.

That share is a list of (row, column, value), counted from the corner of the cube's tile.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import cubelet as cl

hw = cl.hardware

_LINE = 4


@dataclass(frozen=True)
class RegisterTiling:
    """A cube's tile, shared out among a grid of units."""

    shape: tuple[int, int]
    depth: int
    units: tuple[int, int]
    accumulator: cl.DType
    keeps_order = False

    @property
    def stage_dtype(self) -> cl.DType:
        return self.accumulator

    def cube_dim(self, plane_dim: int) -> int:
        return math.prod(self.units)

    def tile(self) -> RegisterTile:
        return RegisterTile(self)


@dataclass(frozen=True)
class FragmentTiling:
    """A cube's tile, shared out among a grid of planes."""

    shape: tuple[int, int]
    depth: int
    planes: tuple[int, int]
    accumulator: cl.DType
    stage_dtype: cl.DType
    fragment: tuple[int, int, int]
    keeps_order = True

    def cube_dim(self, plane_dim: int) -> int:
        return math.prod(self.planes) * plane_dim

    def tile(self) -> FragmentTile:
        return FragmentTile(self)


Tiling: TypeAlias = RegisterTiling | FragmentTiling


class _Tile(ABC):
    @abstractmethod
    def sums(self) -> list[tuple[Any, Any, Any]]: ...

    @cl.func
    def for_each_sum(self, visit: Callable[[Any, Any, Any], None]) -> None:
        for entry in self.sums():
            visit(*entry)


class RegisterTile(_Tile):
    """Plain multiply-adds. Each unit has 4x4 blocks, spread so that a plane reads whole rows."""

    def __init__(self, tiling: RegisterTiling) -> None:
        starts = divmod(cl.UNIT_POS, tiling.units[1])
        self.row_lines, self.column_lines = (
            [start + line for line in range(0, side // _LINE, units)]
            for start, side, units in zip(starts, tiling.shape, tiling.units, strict=True)
        )
        share = [_LINE * len(lines) for lines in (self.row_lines, self.column_lines)]
        self.totals = cl.local(share, tiling.accumulator, fill=0)

    @cl.func
    def multiply(self, a_stage: cl.Tensor, b_stage: cl.Tensor) -> None:
        steps = range(a_stage.shape[1])
        # A plane that is vector registers has too few of them to gain from a longer body.
        for k in (
            steps if cl.target().vector_bytes or cl.target().is_simulated else cl.unroll(steps)
        ):
            a = [value for line in self.row_lines for value in a_stage.T.lines(_LINE)[k, line]]
            b = cl.line(x for line in self.column_lines for x in b_stage.T.lines(_LINE)[k, line])
            rows = self.totals.lines(len(b))
            for row, value in enumerate(a):
                rows[row, 0] += value * b

    def sums(self) -> list[tuple[Any, Any, Any]]:
        rows, columns = (
            [line * _LINE + lane for line in lines for lane in range(_LINE)]
            for lines in (self.row_lines, self.column_lines)
        )
        return [
            (row, column, self.totals[i, j])
            for i, row in enumerate(rows)
            for j, column in enumerate(columns)
        ]


class FragmentTile:
    """Each plane has a block of fragments, and uses each operand that it loads for a whole row."""

    def __init__(self, tiling: FragmentTiling) -> None:
        self.tiling, places = tiling, divmod(cl.PLANE_POS, tiling.planes[1])
        self.rows, self.columns = (
            [place * (side // planes) + first for first in range(0, side // planes, step)]
            for place, side, planes, step in zip(
                places, tiling.shape, tiling.planes, tiling.fragment, strict=False
            )
        )
        self.totals = [
            [
                cl.Fragment("accumulator", tiling.fragment, tiling.accumulator, fill=0)
                for _ in self.columns
            ]
            for _ in self.rows
        ]

    def multiply(self, a_stage: cl.Tensor, b_stage: cl.Tensor) -> None:
        for k in range(0, a_stage.shape[1], self.tiling.fragment[2]):
            rights = [self._loaded("b", b_stage[column:, k:].T) for column in self.columns]
            for row, totals in zip(self.rows, self.totals, strict=True):
                left = self._loaded("a", a_stage[row:, k:])
                for right, total in zip(rights, totals, strict=True):
                    total.multiply(left, right)

    def _loaded(self, role: Any, matrix: cl.Tensor) -> cl.Fragment:
        fragment = cl.Fragment(role, self.tiling.fragment, matrix.dtype)
        fragment.load(matrix)
        return fragment

    @cl.func
    def for_each_sum(self, visit: Callable[[Any, Any, Any], None]) -> None:
        """In a loop, since drivers are slow to compile a copy of the epilogue for each."""
        (m, n, _), planes = self.tiling.fragment, cl.CUBE_DIM // cl.PLANE_DIM
        matrix = cl.shared((planes, m, n), self.tiling.accumulator)[cl.PLANE_POS]
        for top, totals in zip(self.rows, self.totals, strict=True):
            for left, total in zip(self.columns, totals, strict=True):
                cl.sync_plane()
                total.store(matrix)
                cl.sync_plane()
                for first in range(0, m * n, cl.PLANE_DIM):
                    row, column = divmod(first + cl.UNIT_POS_PLANE, n)
                    visit(top + row, left + column, matrix[row, column])


class PlaneTile(_Tile):
    """Plain multiply-adds, where planes are vector registers. Each unit has a column."""

    STEP, _AHEAD = 4, 16  # along K

    def __init__(self, rows: int, dtype: cl.DType) -> None:
        self.totals = [dtype(0)] * rows

    @cl.func
    def multiply(self, a_panel: cl.Tensor, b_panel: cl.Tensor) -> None:
        for first in range(0, len(a_panel), self.STEP):
            for k in cl.unroll(range(self.STEP)):
                b = b_panel[first + k, cl.UNIT_POS]
                b_panel.prefetch((first + k + self._AHEAD, cl.UNIT_POS))
                for row in cl.unroll(range(len(self.totals))):
                    self.totals[row] += a_panel[first + k, row] * b

    def sums(self) -> list[tuple[Any, Any, Any]]:
        return [(row, cl.UNIT_POS, total) for row, total in enumerate(self.totals)]


class GroupTile(_Tile):
    """Group MMA. Consumer group `group` has 64 rows of the cube's tile."""

    ROWS = 64

    def __init__(self, group: Any, columns: int) -> None:
        self.group = group
        self.accumulator = hw.Accumulator(columns)

    @cl.func
    def multiply(
        self, a: list[hw.MatrixDescriptor], b: list[hw.MatrixDescriptor], is_first: Any
    ) -> None:
        """Starts a batch of MMAs, and leaves it running."""
        hw.mma_fence()
        for step, operands in enumerate(zip(a, b, strict=True)):
            hw.group_mma(self.accumulator, *operands, accumulate=step > 0 or not is_first)
        hw.mma_commit()

    def sums(self, registers: range | None = None) -> list[tuple[Any, Any, Any]]:
        numbers = registers or range(len(self.accumulator))
        places = map(self.accumulator.coordinates, numbers)
        return [
            (self.group * self.ROWS + row, column, self.accumulator[number])
            for number, (row, column) in zip(numbers, places, strict=True)
        ]
