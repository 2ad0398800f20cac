"""Narrow weights by a few rows, from a ring's stages to a plane's instruction (`mma.sync`).

With so few rows, widening the weights takes longer than loading them. Both operands are in
registers here, so a unit can take neighbours along K of each, which halves that work. Four consumer
groups hide more of its latency than two: the second pair takes the second half of each stage.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.codings import Blocks, scaled
from cubelet.ops.matmul.loaders.boxes import BLOCK_ROWS
from cubelet.ops.matmul.parts import GroupWriting
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.ahead import QUAD, ReadAhead
from cubelet.ops.matmul.weights.groups import GroupWeightTile, WeightPipeline, next_blocks
from cubelet.ops.matmul.weights.widening import BlockTerms, Widening

hw = cl.hardware

_SPAN = 64  # along K, of which each unit of a quad takes a quarter
_BANDS = 2  # of a tile's weights, each with two groups
_VECTORS = 8  # of one instruction
_LINE = 8  # elements of a vector


class PlaneWeightPipeline(WeightPipeline):
    def _tile(self, group: Any, top: Any, rows: int) -> PlaneWeightTile:
        shape = self.a.rows, self.b.rows, self.a.depth // 2
        widening = Widening(self.narrow, self.a.layout.dtype)
        return PlaneWeightTile(group, shape, widening, self.blocks)

    @cl.func
    def _write(self, tile: Any, place: TilePlace, writing: GroupWriting) -> None:
        tile.join_halves()
        if tile.half == 0:
            writing.write(tile, place)


class PlaneWeightTile(GroupWeightTile):
    """Its `depth` is half a stage's. Each block's sum is scaled, and not its weights."""

    leaves_mmas_running = False

    def __init__(
        self, group: Any, shape: tuple[int, ...], widening: Widening, blocks: Blocks
    ) -> None:
        self.half, band = divmod(group, _BANDS)
        super().__init__(band, BLOCK_ROWS, shape, widening, blocks)
        handed = cl.shared((_BANDS, len(self.blocks[0]), hw.GROUP_DIM), cl.f32)
        self.handed = handed[band, :, cl.UNIT_POS % hw.GROUP_DIM]

    def begin(self, place: TilePlace) -> ReadAhead:
        for n in range(len(self.blocks[0])):
            self.blocks[0][n] = 0
        unit = cl.UNIT_POS % hw.GROUP_DIM
        self.coding.prefetch(place, place.column + self.top, BLOCK_ROWS, unit, hw.GROUP_DIM)
        own = place._replace(first_k=place.first_k + self.half * self.depth)
        return ReadAhead(own, 2 * self.depth, partial(self._read, place), self._terms)

    def _terms(self, loads: list[Any]) -> list[Any]:
        return [
            term
            for load in loads
            for term in self.widening.block(load[0], None)._replace(scale=self.coding.scale(load))
        ]

    def multiply(self, a: hw.SharedTile, b: hw.SharedTile, is_first: Any, at: Any = None) -> None:
        blocks, totals, a, b = next_blocks(at[2]), self.blocks[0], self._own(a), self._own(b)
        for number, first in enumerate(range(0, self.depth, self.block_depth)):
            own = blocks[2 * number : 2 * number + 2]
            sums: list[Any] = [[0] * 4 for _ in range(0, self.columns, _VECTORS)]
            for k in range(first, first + self.block_depth, _SPAN):
                upper, lower = (self._weights(b, row, k, block) for row, block in enumerate(own))
                sums = [
                    self._added(earlier, upper, lower, self._vector(a, _VECTORS * n, k))
                    for n, earlier in enumerate(sums)
                ]
            for n, value in enumerate(itertools.chain(*sums)):
                totals[n] += scaled(value, own[n // 2 % 2].scale)
        cl.sync_plane()  # before one of its units releases the stage

    @cl.func
    def join_halves(self) -> None:
        """Afterwards the groups of the first half have the totals."""
        both, sums = hw.NamedBarrier(1 + self.group, 2 * hw.GROUP_DIM), self.blocks[0]
        both.sync()  # the last tile's have been read
        if self.half == 1:
            for n in cl.unroll(range(len(sums))):
                self.handed[n] = sums[n]
        both.sync()
        for n in cl.unroll(range(len(sums))):
            sums[n] += self.handed[n]

    def _own(self, stage: hw.SharedTile) -> hw.SharedTile:
        """The panels of this group's half."""
        layout = stage.layout._replace(depth=stage.layout.depth // 2)
        return hw.SharedTile(stage.storage[self.half * (len(stage.storage) // 2) :], layout)

    def _weights(self, stage: hw.SharedTile, row: int, k: int, block: BlockTerms) -> list[Any]:
        """Pairs, of this unit's quarter of the span at `k`."""
        width = _SPAN // QUAD * self.widening.field_bits // 8
        line = stage.line(width, (self.first + row, cl.UNIT_POS % QUAD), (0, k // _SPAN * QUAD))
        return self.widening.pairs(cl.bitcast(line[()], cl.u32), block._replace(scale=None))

    def _vector(self, stage: hw.SharedTile, top: int, k: int) -> list[Any]:
        """The pairs that meet those, of the row that this unit's quad has."""
        quad, seat = divmod(cl.UNIT_POS_PLANE, QUAD)
        lines = [stage.line(_LINE, (quad, 2 * seat), (top, k // _LINE + n))[()] for n in range(2)]
        return self.widening.paired_alike([x for line in lines for x in cl.bitcast(line, cl.u32)])

    def _added(self, sums: Any, upper: list[Any], lower: list[Any], vector: list[Any]) -> Any:
        wide = self.widening.wide
        instruction: Any = hw.find_instruction(cl.target(), wide, wide, cl.f32, (16, 8, 16))
        for n in range(0, len(vector), 2):
            left = upper[n], lower[n], upper[n + 1], lower[n + 1]
            sums = hw.mma(instruction, left, vector[n : n + 2], sums)
        return sums
