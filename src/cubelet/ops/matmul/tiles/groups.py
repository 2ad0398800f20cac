"""Group MMA, which four planes start together on operands in shared memory."""

from __future__ import annotations

from typing import Any

import cubelet as cl
from cubelet.ops.matmul.loaders.boxes import descriptors
from cubelet.ops.matmul.tiles.sums import Run, TileInRegisters

hw = cl.hardware

BLOCK_ROWS = 64


class GroupTile(TileInRegisters):
    """Consumer group `group` has the `rows` from `top` of the cube's tile, in blocks of 64."""

    def __init__(self, group: Any, top: Any, rows: int, columns: int, dtype: cl.DType) -> None:
        self.group, self.top, self.columns = group, top, columns
        self.blocks = [hw.Accumulator(columns, dtype) for _ in range(rows // BLOCK_ROWS)]

    def multiply(
        self, a: cl.Tensor, b: cl.Tensor, are_k_major: tuple[bool, bool], is_first: Any
    ) -> None:
        """Starts a batch of MMAs on a stage of each operand, and leaves it running."""
        tops = [self.top + n * BLOCK_ROWS for n in range(len(self.blocks))]
        lefts = [descriptors(a, are_k_major[0], top) for top in tops]
        hw.mma_fence()
        for step, right in enumerate(descriptors(b, are_k_major[1])):
            for block, left in zip(self.blocks, lefts, strict=True):
                hw.group_mma(block, left[step], right, accumulate=step > 0 or is_first == 0)
        hw.mma_commit()

    def runs(self) -> list[Run]:
        return [x for n in range(len(self.blocks)) for x in self.runs_of(n, range(self.columns))]

    def places_of(self, block: int, columns: range) -> list[Run]:
        """Runs whose values are registers' numbers, in the order that `store_matrices` takes."""
        top, numbers = (
            self.top + block * BLOCK_ROWS,
            range(columns.start // 2, columns.stop // 2, 2),
        )
        places = zip(numbers, map(self.blocks[block].coordinates, numbers), strict=True)
        return [Run(top + row, column, [n, n + 1]) for n, (row, column) in places]

    def runs_of(self, block: int, columns: range) -> list[Run]:
        sums, places = self.blocks[block], self.places_of(block, columns)
        return [Run(row, column, [sums[n] for n in numbers]) for row, column, numbers in places]
