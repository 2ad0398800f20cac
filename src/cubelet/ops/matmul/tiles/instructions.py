"""A plane's matrix instruction, on registers whose layout is known."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.codings import TileScales, scaled
from cubelet.ops.matmul.loaders.stages import LINE_BYTES, Stage, StageLayout
from cubelet.ops.matmul.tiles.planes import PlaneTiling
from cubelet.ops.matmul.tiles.sums import Run, TileInRegisters

hw = cl.hardware

Shares = list[list[Any]]  # this unit's, of each instruction's operand


@dataclass(frozen=True)
class InstructionTiling(PlaneTiling):
    instruction: hw.MatrixInstruction = field(hash=False)
    scratch_bytes = 0

    def layout(self, operand: int, is_k_major: bool, target: cl.Target) -> StageLayout:
        """A matrix load takes a line from each of 8 rows. Four plain loads take neighbours."""
        dtype = self.staged(operand)
        lines = 4 if is_k_major and dtype.itemsize == LINE_BYTES else 2
        lines = 1 if _loads_matrices(target, dtype, is_k_major) else lines
        return StageLayout(
            self.shape[operand], self.shape[2], dtype, is_k_major, lines * LINE_BYTES
        )

    def tile(self, scales: TileScales | None = None) -> InstructionTile:
        return InstructionTile(self, scales)


class InstructionTile(TileInRegisters):
    """A stage takes `steps`. A pipeline can `fetch` one while it `accumulate`s the one before."""

    def __init__(self, tiling: InstructionTiling, scales: TileScales | None) -> None:
        (m, n, k), (rows, columns) = tiling.product, tiling.block
        self.tiling, self.scales, self.steps = tiling, scales, tiling.shape[2] // k
        zeros = [tiling.accumulator.part(0)] * len(tiling.instruction.c)
        sums = 1 + max(product[0] for product in self.products())
        # By row of instructions, then sum, then column.
        self.totals = [
            [[list(zeros) for _ in range(columns // n)] for _ in range(sums)]
            for _ in range(rows // m)
        ]

    def products(self) -> list[tuple[int, int, int]]:
        return self.tiling.arithmetic.products

    def shares(self, stage: Stage, operand: int, k: int) -> Shares:
        instruction = self.tiling.instruction
        layout = instruction.b.transposed() if operand else instruction.a
        top, rows = self.tiling.corner()[operand], self.tiling.block[operand]
        return _shares(stage, top, k, rows, layout, self.tiling.arithmetic.in_words)

    def pieces(self, share: list[Any], operand: int) -> Any:
        """The shares that `products` name."""
        return list(zip(*[self.tiling.arithmetic.pieces(x, operand) for x in share], strict=True))

    def start(self, a_pieces: Any) -> list[Any] | None:
        """What a step's sums begin with, if they are promoted after it."""
        is_promoted = self.tiling.arithmetic.promotes or self.scales
        return [0] * len(self.tiling.instruction.c) if is_promoted else None

    def multiply(self, a_stage: Stage, b_stage: Stage) -> None:
        for step in range(self.steps):
            self.accumulate(*self.fetch(a_stage, b_stage, step))

    def fetch(self, a_stage: Stage, b_stage: Stage, step: int, stage_k: Any = 0) -> tuple[Any, ...]:
        k, scales = step * self.tiling.product[2], []
        if self.scales:
            scales = [
                [[self.scales.get(operand, at, stage_k, k) for at in cells] for cells in lines]
                for operand, lines in enumerate(self._positions())
            ]
        return self.shares(a_stage, 0, k), self.shares(b_stage, 1, k), scales

    def accumulate(self, lefts: Shares, rights: Shares, scales: list[Any]) -> None:
        instruction, columns = self.tiling.instruction, list(range(len(rights)))
        b_pieces = [self.pieces(right, 1) for right in rights]
        for i, totals in enumerate(self.totals):
            start = self.start(a_pieces := self.pieces(lefts[i], 0))
            sums = [[start] * len(columns) for _ in totals] if start else totals
            for n, a, b in self.products():
                # Back and forth, so that each instruction has an operand in common with the last.
                for j in columns[:: -1 if i % 2 else 1]:
                    sums[n][j] = hw.mma(instruction, a_pieces[a], b_pieces[j][b], sums[n][j])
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

    def runs(self) -> list[Run]:
        length, total = _neighbours(self.tiling.instruction.c), self.tiling.arithmetic.total
        all_rows, all_columns = self._positions()
        return [
            Run(rows[n], columns[n], list(map(total, zip(*sums, strict=True)))[n : n + length])
            for rows, totals in zip(all_rows, self.totals, strict=True)
            for n in range(0, len(rows), length)
            for columns, *sums in zip(all_columns, *totals, strict=True)
        ]


def _neighbours(layout: Any) -> int:
    """How many of a unit's elements come side by side along a row."""
    return next((n for n, cell in enumerate(layout.cells) if cell != (0, n)), len(layout))


def _shares(stage: Stage, top: Any, k: int, rows: int, layout: Any, in_words: bool) -> Shares:
    firsts, lane = range(0, rows, layout.rows.size), cl.UNIT_POS_PLANE
    packing = layout.per_register if in_words else 1
    if _loads_matrices(cl.target(), stage.layout.dtype, stage.layout.is_k_major):
        registers = layout.cells[:: layout.per_register]
        corners = [(first + row, k + at // packing) for first in firsts for row, at in registers]
        words = load_matrices(stage, top, corners)
        return [words[n : n + len(registers)] for n in range(0, len(words), len(registers))]
    width = _neighbours(layout) if stage.layout.is_k_major and not in_words else 1
    start = top + layout.rows.start(lane), layout.columns.start(lane) // packing

    def read(row: int, depth: int) -> Any:
        if width == 1:
            return [stage.at(start, (row, depth))[()]]
        return stage.line(width, (start[0], start[1] // width), (row, depth // width))[()]

    cells = [(row, depth // packing) for row, depth in layout.cells[:: width * packing]]
    return [[x for row, depth in cells for x in read(first + row, k + depth)] for first in firsts]


def _loads_matrices(target: cl.Target, dtype: cl.DType, is_k_major: bool) -> bool:
    is_fit = dtype.itemsize == 2 or (is_k_major and dtype.itemsize <= 4)
    return is_fit and target.supports(hw.Feature.MATRIX_LOADS)


def load_matrices(stage: Stage, top: Any, corners: list[tuple[int, int]]) -> list[Any]:
    """A word for each 8-row matrix. Each four lie alike, so a lane needs just one address."""
    count, words, is_k_major = min(len(corners), 4), [], stage.layout.is_k_major
    matrix, within = divmod(cl.UNIT_POS_PLANE % (8 * count), 8)
    row, k = (top + within, 0) if is_k_major else (top, within)
    for bit in range(count // 2):
        row += (matrix >> bit & 1) * (corners[1 << bit][0] - corners[0][0])
        k += (matrix >> bit & 1) * (corners[1 << bit][1] - corners[0][1])
    for corner in corners[::count]:
        start = stage.at((row, k), corner)
        words += hw.load_matrices(start, count, transposed=not is_k_major)
    return words
