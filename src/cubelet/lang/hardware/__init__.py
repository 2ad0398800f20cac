"""Features of particular hardware, as typed parts of the language. The simulator runs them all.

Ask `cl.target().supports(...)` before use: a target without one raises `UnsupportedError`.
"""

from cubelet.ir import Feature
from cubelet.lang.hardware.barriers import (
    NamedBarrier,
    TransactionBarrier,
    fence_barrier_init,
    sync_cluster,
    transaction_barriers,
)
from cubelet.lang.hardware.copies import (
    TensorMap,
    commit_stores,
    fence_async,
    store_matrices,
    swizzle,
    wait_stores,
)
from cubelet.lang.hardware.group_mma import (
    GROUP_DIM,
    Accumulator,
    MatrixDescriptor,
    group_mma,
    mma_commit,
    mma_fence,
    mma_wait,
    set_registers,
)

__all__ = [
    "GROUP_DIM",
    "Accumulator",
    "Feature",
    "MatrixDescriptor",
    "NamedBarrier",
    "TensorMap",
    "TransactionBarrier",
    "commit_stores",
    "fence_async",
    "fence_barrier_init",
    "group_mma",
    "mma_commit",
    "mma_fence",
    "mma_wait",
    "set_registers",
    "store_matrices",
    "swizzle",
    "sync_cluster",
    "transaction_barriers",
    "wait_stores",
]
