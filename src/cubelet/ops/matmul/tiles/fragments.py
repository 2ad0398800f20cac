"""Portable fragments, whose layout need not be known."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.tiles.planes import PlaneTiling
from cubelet.ops.matmul.tiles.sums import SumRun, Visitor

hw = cl.hardware


@dataclass(frozen=True)
class FragmentTiling(PlaneTiling):
    reuse: str  # the operand whose fragments stay in registers while the other's pass by

    @property
    def scratch_bytes(self) -> int:
        return math.prod((*self.planes, *self.product[:2], self.accumulator.itemsize))

    def tile(self) -> FragmentTile:
        return FragmentTile(self)


class Operands:
    """A plane's fragments of A and B for one product along K, which it can load early."""

    def __init__(self, tile: FragmentTile) -> None:
        self._tile, tiling = tile, tile.tiling
        self._lefts = [cl.Fragment("a", tiling.product, tiling.staged(0)) for _ in tile.rows]
        self._rights = [cl.Fragment("b", tiling.product, tiling.staged(1)) for _ in tile.columns]

    def load(self, a_stage: hw.SharedTile, b_stage: hw.SharedTile, k: int) -> None:
        for a, row in zip(self._lefts, self._tile.rows, strict=True):
            a.load(a_stage.matrix[row:, k:])
        for b, column in zip(self._rights, self._tile.columns, strict=True):
            b.load(b_stage.matrix[column:, k:].T)

    def multiply(self, rows: slice = slice(None)) -> None:
        for totals, a in zip(self._tile.totals[rows], self._lefts[rows], strict=True):
            for total, b in zip(totals, self._rights, strict=True):
                total.multiply(a, b)


class FragmentTile:
    def __init__(self, tiling: FragmentTiling) -> None:
        self.tiling = tiling
        self.rows, self.columns = (
            [start + first for first in range(0, side, step)]
            for start, side, step in zip(
                tiling.corner(), tiling.block, tiling.product, strict=False
            )
        )
        self.totals = [
            [
                cl.Fragment("accumulator", tiling.product, tiling.accumulator, fill=0)
                for _ in self.columns
            ]
            for _ in self.rows
        ]

    def multiply(self, a_stage: hw.SharedTile, b_stage: hw.SharedTile) -> None:
        for k in range(0, a_stage.layout.depth, self.tiling.product[2]):
            lefts = (self._loaded("a", a_stage.matrix[row:, k:]) for row in self.rows)
            rights = (self._loaded("b", b_stage.matrix[column:, k:].T) for column in self.columns)
            if self.tiling.reuse == "b":
                kept = list(enumerate(rights))
                pairs = ((left, right) for left in enumerate(lefts) for right in kept)
            else:
                kept = list(enumerate(lefts))
                pairs = ((left, right) for right in enumerate(rights) for left in kept)
            for (i, a), (j, b) in pairs:
                self.totals[i][j].multiply(a, b)

    def _loaded(self, role: Any, matrix: cl.Tensor) -> cl.Fragment:
        fragment = cl.Fragment(role, self.tiling.product, matrix.dtype)
        fragment.load(matrix)
        return fragment

    @cl.func
    def visit(self, visitor: Visitor, width: int) -> None:
        """In a loop, since drivers are slow to compile a copy of the epilogue for each sum."""
        (m, n, _), planes = self.tiling.product, math.prod(self.tiling.planes)
        matrix = cl.shared((planes, m, n), self.tiling.accumulator)[cl.PLANE_POS]
        width = min(width, 4, m * n // int(cl.PLANE_DIM))
        for top, totals in zip(self.rows, self.totals, strict=True):
            for left, total in zip(self.columns, totals, strict=True):
                cl.sync_plane()
                total.store(matrix)
                cl.sync_plane()
                for first in range(0, m * n // width, cl.PLANE_DIM):
                    row, line = divmod(first + cl.UNIT_POS_PLANE, n // width)
                    values = list(matrix.lines(width)[row, line])
                    visitor([SumRun(top + row, left + line * width, values)])
