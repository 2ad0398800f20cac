"""Plain multiply-adds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.tiles.sums import SplitKTile, SumRun, TileInRegisters, Visitor

hw = cl.hardware

BLOCK_SIDE = 4


@dataclass(frozen=True)
class RegisterTiling:
    """A cube's tile, shared out among a grid of units along M, N and K."""

    shape: tuple[int, ...]
    units: tuple[int, ...]
    arithmetic: Arithmetic
    in_pairs: bool = False  # two f16 sums share a register, and one instruction adds to both

    @property
    def widest_line(self) -> int:
        return 2 * BLOCK_SIDE if self.in_pairs else BLOCK_SIDE

    @property
    def accumulator(self) -> cl.DType:
        return self.arithmetic.accumulator

    @property
    def side(self) -> int:
        """Of a unit's blocks: no more than one access reads."""
        return min(self.widest_line, LINE_BYTES // self.arithmetic.staged.itemsize)

    def layout(self, operand: int, is_k_major: bool, target: cl.Target) -> hw.SharedLayout:
        """A stage has neighbouring rows side by side, whatever the operand has."""
        return hw.SharedLayout(
            self.shape[operand], self.shape[2], self.arithmetic.staged, is_k_major=False
        )

    def unrolls(self, target: cl.Target) -> bool:
        """Not on vector registers, which are too few, nor where a word takes many products."""
        is_long = self.arithmetic.in_words and not target.supports(hw.Feature.BYTE_DOTS)
        return not (target.vector_bytes or target.is_simulated or is_long)

    def cube_dim(self, plane_dim: int) -> int:
        return math.prod(self.units)

    @property
    def scratch_bytes(self) -> int:
        (rows, columns, _), parts = self.shape, self.units[2]
        return SplitKTile.shared_bytes(parts, (rows, columns), self.accumulator) * (parts > 1)

    def tile(self) -> RegisterTile:
        return (PairedTile if self.in_pairs else RegisterTile)(self)


class RegisterTile(TileInRegisters):
    """Each unit has square blocks, spread so that a plane reads whole rows of a stage."""

    def __init__(self, tiling: RegisterTiling) -> None:
        down, across, parts = tiling.units
        self.tiling = tiling
        self.part: Any
        self.part, unit = divmod(cl.UNIT_POS, down * across) if parts > 1 else (0, cl.UNIT_POS)
        # Shared memory serves a wide load fastest if each square of units reads two lines.
        pairs = min(down, 2)
        band, column = divmod(unit // pairs, across)
        self.row_lines, self.column_lines = (
            [start + line for line in range(0, side // self.tiling.side, units)]
            for start, side, units in zip(
                (band * pairs + unit % pairs, column), tiling.shape, tiling.units, strict=False
            )
        )
        rows, columns = (tiling.side * len(lines) for lines in (self.row_lines, self.column_lines))
        self.totals = self._zeros(rows, columns)

    def _zeros(self, rows: int, columns: int) -> cl.Tensor:
        return cl.local((rows, columns), self.tiling.accumulator, fill=0)

    def _add_to_row(self, totals: Any, a: Any, b: Any) -> Any:
        add = partial(self.tiling.arithmetic.add_product, a=a)
        return cl.line(add(total, b=x) for total, x in zip(totals, b, strict=True))

    def _line_of_sums(self, row: int, number: int) -> Any:
        return self.totals.lines(self.tiling.side)[row, number]

    @cl.func
    def multiply(self, a_stage: hw.SharedTile, b_stage: hw.SharedTile) -> None:
        steps = range(0, a_stage.layout.depth, self.tiling.units[2])
        a_lines, b_lines = (
            a_stage.storage.lines(self.tiling.side),
            b_stage.storage.lines(self.tiling.side),
        )
        for k in cl.unroll(steps) if self.tiling.unrolls(cl.target()) else steps:
            a = [value for line in self.row_lines for value in a_lines[k + self.part, line]]
            b = cl.line(x for line in self.column_lines for x in b_lines[k + self.part, line])
            rows = self.totals.lines(self.totals.shape[1])
            for row, value in enumerate(a):
                rows[row, 0] = self._add_to_row(rows[row, 0], value, b)

    def runs(self) -> list[SumRun]:
        rows = [
            line * self.tiling.side + lane
            for line in self.row_lines
            for lane in range(self.tiling.side)
        ]
        return [
            SumRun(row, line * self.tiling.side, list(self._line_of_sums(i, j)))
            for i, row in enumerate(rows)
            for j, line in enumerate(self.column_lines)
        ]

    @cl.func
    def visit(self, visitor: Visitor, width: int) -> None:
        (rows, columns, _), parts = self.tiling.shape, self.tiling.units[2]
        if parts == 1:
            TileInRegisters.visit(self, visitor, width)
            return
        folded = SplitKTile(parts, (rows, columns), self.tiling.accumulator)
        for row, column, values in self.runs():
            for lane, value in enumerate(values):
                folded.partial[row, column + lane, self.part] = value
        folded.visit(visitor, width)


class PairedTile(RegisterTile):
    """Its registers are words of two f16 sums."""

    def _zeros(self, rows: int, columns: int) -> cl.Tensor:
        return cl.local((rows, columns // 2), cl.u32, fill=0)

    def _add_to_row(self, totals: Any, a: Any, b: Any) -> Any:
        twice, pairs = cl.bitcast(cl.line(a, a), cl.u32), cl.bitcast(b, cl.u32)
        return cl.line(hw.fma_pairs(twice, *x, cl.f16) for x in zip(pairs, totals, strict=True))

    def _line_of_sums(self, row: int, number: int) -> Any:
        return cl.bitcast(self.totals.lines(self.tiling.side // 2)[row, number], cl.f16)
