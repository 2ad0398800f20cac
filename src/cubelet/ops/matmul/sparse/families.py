"""The algorithms that take a sparse A, under the names of their dense forms."""

from cubelet.ops.matmul.algorithms.family import Family
from cubelet.ops.matmul.sparse.groups import SparseGroupFamily
from cubelet.ops.matmul.sparse.rings import SparseRingFamily

FAMILIES: dict[str, Family] = {
    "group_mma": SparseGroupFamily(takes_turns=False),
    "mma_sync": SparseRingFamily(),
}
