"""A stage of a sparse A has the values that were kept, and the metadata of each 16 rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul.sparse.weights import BLOCK_DEPTH, BLOCK_ROWS, BLOCK_WORDS, FIRST_TWO
from cubelet.ops.records import record

hw = cl.hardware


@record
class SparseStage:
    """One, or an array of them to index."""

    values: hw.SharedTile
    metadata: cl.Tensor

    def __getitem__(self, number: Any) -> SparseStage:
        return SparseStage(self.values[number], self.metadata[number])

    def word(self, top: Any, k: int) -> Any:
        """This lane's, for the 16 rows from `top` and the instruction that starts at `k`."""
        column = k // BLOCK_DEPTH * BLOCK_WORDS + cl.UNIT_POS_PLANE
        return self.metadata[top // BLOCK_ROWS, column] ^ FIRST_TWO


def selector(k: int) -> int:
    return 2 * (k % BLOCK_DEPTH) // BLOCK_DEPTH


class SparseLayout(NamedTuple):
    """What a ring asks of a `hw.SharedLayout`."""

    values: hw.SharedLayout

    @property
    def metadata_shape(self) -> tuple[int, int]:
        return self.values.rows // BLOCK_ROWS, 2 * self.values.depth // BLOCK_DEPTH * BLOCK_WORDS

    @property
    def bytes(self) -> int:
        blocks, words = self.metadata_shape
        return self.values.bytes + blocks * words * cl.u32.itemsize

    def allocate(self, stages: int) -> SparseStage:
        metadata = cl.shared((stages, *self.metadata_shape), cl.u32, align=128)
        return SparseStage(self.values.allocate(stages), metadata)
