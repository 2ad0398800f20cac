"""A plane's matrix instruction, on registers whose layout is known."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.loaders.stages import LINE_BYTES, Stage, StageLayout
from cubelet.ops.matmul.tiles.planes import PlaneTiling
from cubelet.ops.matmul.tiles.sums import Run, TileInRegisters

hw = cl.hardware

_Shares = list[list[Any]]  # this unit's, of each instruction's operand


@dataclass(frozen=True)
class InstructionTiling(PlaneTiling):
    instruction: hw.MatrixInstruction = field(hash=False)
    scratch_bytes = 0

    def layout(
        self, rows: int, dtype: cl.DType, is_k_major: bool, target: cl.Target
    ) -> StageLayout:
        """A matrix load takes a line from each of 8 rows, and a plain one two from each of 4."""
        lines = 1 if _loads_matrices(target, dtype, is_k_major) else 2
        return StageLayout(rows, self.shape[2], dtype, is_k_major, lines * LINE_BYTES)

    def tile(self) -> InstructionTile:
        return InstructionTile(self)


class InstructionTile(TileInRegisters):
    """A stage takes `steps`. A pipeline can `fetch` one while it `accumulate`s the one before."""

    def __init__(self, tiling: InstructionTiling) -> None:
        (m, n, k), (rows, columns) = tiling.product, tiling.block
        self.tiling, self.steps = tiling, tiling.shape[2] // k
        zeros = [tiling.accumulator(0)] * len(tiling.instruction.c)
        self.totals = [[list(zeros) for _ in range(columns // n)] for _ in range(rows // m)]

    def multiply(self, a_stage: Stage, b_stage: Stage) -> None:
        for step in range(self.steps):
            self.accumulate(*self.fetch(a_stage, b_stage, step))

    def fetch(self, a_stage: Stage, b_stage: Stage, step: int) -> tuple[_Shares, _Shares]:
        (top, left), (rows, columns) = self.tiling.corner(), self.tiling.block
        instruction, k = self.tiling.instruction, step * self.tiling.product[2]
        return (
            _shares(a_stage, top, k, rows, instruction.a),
            _shares(b_stage, left, k, columns, instruction.b.transposed()),
        )

    def accumulate(self, lefts: _Shares, rights: _Shares) -> None:
        for i, left in enumerate(lefts):
            # Back and forth, so that each instruction has an operand in common with the last.
            for j, right in list(enumerate(rights))[:: -1 if i % 2 else 1]:
                self.totals[i][j] = hw.mma(self.tiling.instruction, left, right, self.totals[i][j])

    def runs(self) -> list[Run]:
        (m, n, _), (top, left), sums = (
            self.tiling.product,
            self.tiling.corner(),
            self.tiling.instruction.c,
        )
        length = _neighbours(sums)
        places = [sums.coordinates(cl.UNIT_POS_PLANE, n) for n in range(0, len(sums), length)]
        return [
            Run(top + i * m + row, left + j * n + column, totals[p * length : (p + 1) * length])
            for i, band in enumerate(self.totals)
            for p, (row, column) in enumerate(places)
            for j, totals in enumerate(band)
        ]


def _neighbours(layout: Any) -> int:
    """How many of a unit's elements come side by side along a row."""
    return next((n for n, cell in enumerate(layout.cells) if cell != (0, n)), len(layout))


def _shares(stage: Stage, top: Any, k: int, rows: int, layout: Any) -> _Shares:
    firsts, lane = range(0, rows, layout.rows.size), cl.UNIT_POS_PLANE
    if _loads_matrices(cl.target(), stage.layout.dtype, stage.layout.is_k_major):
        registers = layout.cells[:: layout.per_register]
        corners = [(first + row, k + depth) for first in firsts for row, depth in registers]
        words = _load_matrices(stage, top, corners)
        return [words[n : n + len(registers)] for n in range(0, len(words), len(registers))]
    width = _neighbours(layout) if stage.layout.is_k_major else 1

    start = top + layout.rows.start(lane), layout.columns.start(lane)

    def read(row: int, depth: int) -> Any:
        if width == 1:
            return [stage.at(start, (row, depth))[()]]
        return stage.line(width, (start[0], start[1] // width), (row, depth // width))[()]

    cells = layout.cells[::width]
    return [[x for row, depth in cells for x in read(first + row, k + depth)] for first in firsts]


def _loads_matrices(target: cl.Target, dtype: cl.DType, is_k_major: bool) -> bool:
    is_fit = dtype.itemsize == 2 or (is_k_major and dtype.itemsize <= 4)
    return is_fit and target.supports(hw.Feature.MATRIX_LOADS)


def _load_matrices(stage: Stage, top: Any, corners: list[tuple[int, int]]) -> list[Any]:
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
