"""Level 3, the tile: a unit's share of the result, and the arithmetic that adds a stage to it.

`sums()` lists that share as (row, column, value), counted from the corner of the cube's tile.
"""

from __future__ import annotations

from typing import Any

import cubelet as cl

hw = cl.hardware

_LINE = 4
_UNITS_PER_SIDE = 16
REGISTER_TILE_UNITS = _UNITS_PER_SIDE**2


class RegisterTile:
    """Plain multiply-adds. Each unit has 4x4 blocks, spread so that a plane reads whole rows."""

    def __init__(self, shape: tuple[int, int], dtype: cl.DType) -> None:
        starts = divmod(cl.UNIT_POS, _UNITS_PER_SIDE)
        self.row_lines, self.column_lines = (
            [start + line for line in range(0, side // _LINE, _UNITS_PER_SIDE)]
            for start, side in zip(starts, shape, strict=True)
        )
        share = [side // _UNITS_PER_SIDE for side in shape]
        self.totals = cl.local(share, dtype, fill=0)

    @cl.func
    def multiply(self, a_stage: cl.Tensor, b_stage: cl.Tensor) -> None:
        for a_row, b_row in zip(a_stage.lines(_LINE), b_stage.lines(_LINE), strict=True):
            a = [value for line in self.row_lines for value in a_row[line]]
            b = cl.line(value for line in self.column_lines for value in b_row[line])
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


class PlaneTile:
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


class GroupTile:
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
