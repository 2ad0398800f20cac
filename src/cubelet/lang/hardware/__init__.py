"""Features of particular hardware, as typed parts of the language. The simulator runs them all.

Ask `cl.target().supports(...)` before use: a target without one raises `UnsupportedError`.
"""

from cubelet.ir import Feature, PixelWalk
from cubelet.ir.layouts import Axis, Digit
from cubelet.ir.matrix_units import MatrixInstruction
from cubelet.lang.hardware.barriers import (
    NamedBarrier,
    TransactionBarrier,
    fence_barrier_init,
    sync_cluster,
    transaction_barriers,
)
from cubelet.lang.hardware.copies import (
    TensorMap,
    commit_copies,
    commit_stores,
    copy_async,
    fence_async,
    store_matrices,
    swizzle,
    wait_copies,
    wait_stores,
)
from cubelet.lang.hardware.group_mma import (
    GROUP_DIM,
    Accumulator,
    MatrixDescriptor,
    group_a_layout,
    group_mma,
    has_group_mma,
    mma_commit,
    mma_fence,
    mma_wait,
    set_registers,
)
from cubelet.lang.hardware.mma import (
    dot_bytes,
    find_instruction,
    load_matrices,
    mma,
    sparse_metadata_layout,
)
from cubelet.lang.hardware.pairs import fma_pairs, permute_bytes
from cubelet.lang.hardware.rings import Ring
from cubelet.lang.hardware.shared_tiles import SharedLayout, SharedTile
from cubelet.lang.hardware.writers import BoxWriter

__all__ = [
    "GROUP_DIM",
    "Accumulator",
    "Axis",
    "BoxWriter",
    "Digit",
    "Feature",
    "MatrixDescriptor",
    "MatrixInstruction",
    "NamedBarrier",
    "PixelWalk",
    "Ring",
    "SharedLayout",
    "SharedTile",
    "TensorMap",
    "TransactionBarrier",
    "commit_copies",
    "commit_stores",
    "copy_async",
    "dot_bytes",
    "fence_async",
    "fence_barrier_init",
    "find_instruction",
    "fma_pairs",
    "group_a_layout",
    "group_mma",
    "has_group_mma",
    "load_matrices",
    "mma",
    "mma_commit",
    "mma_fence",
    "mma_wait",
    "permute_bytes",
    "set_registers",
    "sparse_metadata_layout",
    "store_matrices",
    "swizzle",
    "sync_cluster",
    "transaction_barriers",
    "wait_copies",
    "wait_stores",
]
