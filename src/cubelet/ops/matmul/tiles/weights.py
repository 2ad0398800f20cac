"""16-bit activations by narrow weights, which are unpacked in registers, just before their MMA.

A unit gets a word of neighbouring weights along K. An instruction would give it other places in K,
but a sum does not mind their order, so the unit reads the same neighbours of A.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.codings import TileScales
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.tiles.instructions import InstructionTile, InstructionTiling, Shares
from cubelet.ops.matmul.weights.widening import Widening

hw = cl.hardware

_QUAD = 4  # units that share a row
_BLOCK_ROWS = 8


@dataclass(frozen=True)
class WeightTiling(InstructionTiling):
    """A step takes a line of each row of B, whose stages hold bytes."""

    weights: cl.DType

    def layout(self, operand: int, is_k_major: bool, target: cl.Target) -> hw.SharedLayout:
        rows, depth, lanes = self.shape[operand], self.shape[2], self.weights.lanes
        if operand:
            return hw.SharedLayout(rows, depth // lanes, cl.u8, piece_bytes=LINE_BYTES)
        return hw.SharedLayout(rows, depth, self.staged(0), piece_bytes=2 * LINE_BYTES * lanes)

    def tile(self, scales: TileScales | None = None) -> WeightTile:
        return WeightTile(self, scales)


class WeightTile(InstructionTile):
    tiling: WeightTiling

    def __init__(self, tiling: WeightTiling, scales: TileScales | None) -> None:
        super().__init__(tiling, scales)
        self.widening = Widening(tiling.weights, tiling.staged(0))

    def products(self) -> list[tuple[int, int, int]]:
        return [(0, n, n) for n in range(self.tiling.weights.lanes)]

    def shares(self, stage: hw.SharedTile, operand: int, k: int) -> Shares:
        top, lanes = self.tiling.corner()[operand], self.tiling.weights.lanes
        firsts = range(0, self.tiling.block[operand], _BLOCK_ROWS)
        if operand:
            return [[x] for x in stage.load_matrices(top, [(row, k // lanes) for row in firsts])]
        (row, along), width = divmod(cl.UNIT_POS_PLANE, _QUAD), 4 * lanes
        lines = [stage.line(width, (top + row, along), (first, k // width))[()] for first in firsts]
        words = [cl.bitcast(line, cl.u32) for line in lines]
        return [
            [word for pair in zip(upper, lower, strict=True) for word in pair]
            for upper, lower in zip(words[::2], words[1::2], strict=True)
        ]

    def fetch(
        self, a_stage: hw.SharedTile, b_stage: hw.SharedTile, step: int, stage_k: Any = 0
    ) -> tuple[Any, ...]:
        """Each word of weights comes with its zero point, if there is one."""
        lefts, rights, scales = super().fetch(a_stage, b_stage, step, stage_k)
        row, k = self.tiling.corner()[1] + cl.UNIT_POS_PLANE // _QUAD, step * self.tiling.product[2]
        for n, share in enumerate(rights):
            share.append(self.scales and self.scales.zero(row + n * _BLOCK_ROWS, stage_k, k))
        return lefts, rights, scales

    def pieces(self, share: list[Any], operand: int) -> Any:
        if operand:
            pairs = self.widening.pairs(share[:1], self.widening.block(share[1], None))
            return [pairs[first : first + 2] for first in range(0, len(pairs), 2)]
        upper, lower = (self.widening.paired_alike(share[row::2]) for row in range(2))
        return [[upper[n], lower[n], upper[n + 1], lower[n + 1]] for n in range(0, len(upper), 2)]
