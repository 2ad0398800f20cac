"""A plane's matrix instruction, on registers whose layout is known."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.codings import TileScales, scaled
from cubelet.ops.matmul.tiles.planes import PlaneTiling
from cubelet.ops.matmul.tiles.sums import SumRun, TileInRegisters

hw = cl.hardware

Shares = list[list[Any]]  # this unit's, of each instruction's operand


@dataclass(frozen=True)
class InstructionTiling(PlaneTiling):
    instruction: hw.MatrixInstruction = field(hash=False)
    scratch_bytes = 0

    def layout(self, operand: int, is_k_major: bool, target: cl.Target) -> hw.SharedLayout:
        rows, depth, dtype = self.shape[operand], self.shape[2], self.staged(operand)
        return hw.SharedLayout.for_planes(rows, depth, dtype, is_k_major, target)

    def tile(self, scales: TileScales | None = None) -> InstructionTile:
        return InstructionTile(self, scales)


class InstructionTile(TileInRegisters):
    """A stage takes `steps`. A pipeline can `fetch` one while it `accumulate`s the one before."""

    def __init__(self, tiling: InstructionTiling, scales: TileScales | None) -> None:
        (m, n, k), (rows, columns) = tiling.product, tiling.block
        self.tiling, self.scales, self.steps = tiling, scales, tiling.shape[2] // k
        zeros = [tiling.arithmetic.running_type(0)] * len(tiling.instruction.c)
        sums = 1 + max(product[0] for product in self.products())
        # By row of instructions, then sum, then column.
        self.totals = [
            [[list(zeros) for _ in range(columns // n)] for _ in range(sums)]
            for _ in range(rows // m)
        ]

    def products(self) -> list[tuple[int, int, int]]:
        return self.tiling.arithmetic.products

    def shares(self, stage: hw.SharedTile, operand: int, k: int) -> Shares:
        instruction = self.tiling.instruction
        layout = instruction.b.transposed() if operand else instruction.a
        top, rows = self.tiling.corner()[operand], self.tiling.block[operand]
        return stage.shares(layout, top, k, rows, in_words=self.tiling.arithmetic.in_words)

    def pieces(self, share: list[Any], operand: int) -> Any:
        """The shares that `products` name."""
        return list(zip(*[self.tiling.arithmetic.pieces(x, operand) for x in share], strict=True))

    def start(self, a_pieces: Any) -> list[Any] | None:
        """What a step's sums begin with, if they are promoted after it."""
        is_promoted = self.tiling.arithmetic.promotes or self.scales
        return [0] * len(self.tiling.instruction.c) if is_promoted else None

    def mma(self, a: Any, b: Any, sums: list[Any]) -> list[Any]:
        return hw.mma(self.tiling.instruction, a, b, sums)

    def multiply(self, a_stage: hw.SharedTile, b_stage: hw.SharedTile) -> None:
        for step in range(self.steps):
            self.accumulate(*self.fetch(a_stage, b_stage, step))

    def fetch(
        self, a_stage: hw.SharedTile, b_stage: hw.SharedTile, step: int, stage_k: Any = 0
    ) -> tuple[Any, ...]:
        k, scales = step * self.tiling.product[2], []
        if self.scales:
            scales = [
                [[self.scales.get(operand, at, stage_k, k) for at in cells] for cells in lines]
                for operand, lines in enumerate(self._positions())
            ]
        return self.shares(a_stage, 0, k), self.shares(b_stage, 1, k), scales

    def accumulate(self, lefts: Shares, rights: Shares, scales: list[Any]) -> None:
        columns = list(range(len(rights)))
        b_pieces = [self.pieces(right, 1) for right in rights]
        for i, totals in enumerate(self.totals):
            start = self.start(a_pieces := self.pieces(lefts[i], 0))
            sums = [[start] * len(columns) for _ in totals] if start else totals
            for n, a, b in self.products():
                # Back and forth, so that each instruction has an operand in common with the last.
                for j in columns[:: -1 if i % 2 else 1]:
                    sums[n][j] = self.mma(a_pieces[a], b_pieces[j][b], sums[n][j])
            for n, j in itertools.product(range(len(totals) if start else 0), columns):
                terms = zip(
                    sums[n][j], *((scales[0][i], scales[1][j]) if scales else ()), strict=True
                )
                totals[n][j] = [
                    x + scaled(*term) for x, term in zip(totals[n][j], terms, strict=True)
                ]

    def _positions(self) -> tuple[list[Any], list[Any]]:
        """The row of each sum, for each row of instructions; and the same for columns."""
        (m, n, _), (top, left), sums = (
            self.tiling.product,
            self.tiling.corner(),
            self.tiling.instruction.c,
        )
        cells = [sums.coordinates(cl.UNIT_POS_PLANE, number) for number in range(len(sums))]
        return (
            [
                [top + first + row for row, _ in cells]
                for first in range(0, self.tiling.block[0], m)
            ],
            [[left + first + at for _, at in cells] for first in range(0, self.tiling.block[1], n)],
        )

    def runs(self) -> list[SumRun]:
        length, total = self.tiling.instruction.c.columns.neighbours, self.tiling.arithmetic.total
        all_rows, all_columns = self._positions()
        return [
            SumRun(rows[n], columns[n], list(map(total, zip(*sums, strict=True)))[n : n + length])
            for rows, totals in zip(all_rows, self.totals, strict=True)
            for n in range(0, len(rows), length)
            for columns, *sums in zip(all_columns, *totals, strict=True)
        ]
