"""Hopper's slices of K in a cluster, its results that wait in registers, and its long stages."""

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import for_each, guarded
from .support import product, small
from .test_weights import weights

pytestmark = pytest.mark.cover(at_most=0)


@pytest.mark.cover(at_most=1)
@for_each(
    "settings, shape, dtype",
    [
        ("tile=64x32x64 cluster_k=4", (70, 24, 328), np.float16),
        ("tile=64x16x64 cluster_k=8", (9, 13, 520), np.float16),
        ("tile=128x96x64 cluster_k=2", (2, 130, 100, 136), np.float16),
        ("tile=256x32x64 cluster_k=4", (250, 32, 136), np.float16),  # too short for four slices
        ("tile=64x64x64 cluster_k=2", (64, 64, 8), np.float16),
        ("tile=64x32x128 cluster_k=2", (40, 40, 272), np.int8),
    ],
)
def test_a_cluster_joins_its_slices_in_one_launch(hopper, settings, shape, dtype):
    *batch, m, n, k = shape
    a, b = small(*batch, m, k, dtype=dtype), small(k, n, dtype=dtype, order="F")
    sums = np.int32 if dtype is np.int8 else np.float32
    bias = small(n, dtype=sums)
    with guarded(*batch, m, n, dtype=sums) as out, cl.profile() as span:
        ops.matmul(a, b, out=out, bias=bias, algorithm=f"group_mma cluster=1 {settings}")
        assert (out == product(a, b) + bias).all()
    assert [kernel.name for kernel in span.kernels] == ["matmul"]


def test_a_cluster_gives_the_same_bits_each_time(hopper):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((64, 1024)).astype(np.float16) for _ in range(2))
    options = {"out_dtype": cl.f32, "algorithm": "group_mma tile=64x64x64 cluster=1 cluster_k=8"}
    first, *others = (ops.matmul(a, b.T, **options) for _ in range(3))
    assert np.allclose(first, product(a, b.T), atol=1e-3)
    assert all(np.array_equal(first, other) for other in others)


@for_each(
    "algorithm, refusal",
    [
        ("group_mma cluster_k=3", "1, 2, 4 or 8"),
        ("group_mma cluster_k=2 cluster=2", "no other cluster"),
        ("group_mma cluster_k=2 split_k=2", "only one of"),
        ("group_mma_ping_pong cluster_k=2", "cluster_k"),
        ("mma_sync cluster_k=2", "no setting `cluster_k`"),
    ],
)
def test_a_split_that_cannot_be_is_refused(hopper, algorithm, refusal):
    a = small(256, 256, dtype=np.float16)
    with pytest.raises(cl.ArgumentError, match=refusal):
        ops.matmul(a, a, algorithm=algorithm)


@for_each("split", ["split_k=2", "stream_k=2", "cluster=1 cluster_k=2"])
@for_each("b_shape", [(256, 16), (2, 256, 16)])
def test_groups_refuse_every_kind_of_split(hopper, b_shape, split):
    a, b = small(256, 256, dtype=np.float16), small(*b_shape, dtype=np.float16)
    with pytest.raises(cl.ArgumentError, match="K is not split"):
        ops.grouped_matmul(a, b, offsets=np.int32([100, 256]), algorithm=f"group_mma {split}")


@for_each("k", [8, 136, 328])  # with fewer steps than a tile has boxes, and with more
@for_each(
    "tile, dtype",
    [
        ((128, 256), np.float16),
        ((256, 64), np.float32),
        ((64, 160), np.float16),
        ((128, 112), np.float16),
    ],
)
def test_held_results_reach_their_own_tile(hopper, tile, dtype, k):
    m, n = (hopper.multiprocessors + 1) * tile[0] // 2 - 3, tile[1] - 8
    a, b = small(2, m, k, dtype=np.float16), small(2, k, n, dtype=np.float16)
    algorithm = ops.Algorithm("group_mma", tile=(*tile, 64), cluster=1, split_k=1)
    with guarded(2, m, n, dtype=dtype) as out:
        ops.matmul(a, b, out=out, algorithm=algorithm)
        assert (out == product(a, b)).all()


def test_a_box_that_overlaps_the_last_reads_no_result_as_a_term(hopper):
    a, b, c = (small(*shape, dtype=np.float16) for shape in [(70, 72), (72, 200), (70, 200)])
    expected = product(a, b) + c
    ops.matmul(a, b, c=c, beta=1, out=c, algorithm="group_mma tile=64x80x64 cluster=1 split_k=1")
    assert (c == expected).all()


@for_each(
    "settings",
    [
        "tile=16x128x512 split_k=1",
        "tile=8x128x512 split_k=2",
        "tile=32x128x512",
        "tile=16x128x512 stream_k=2",
    ],
)
@for_each(
    "dtype, block, zeros", [(cl.i4x2, 128, None), (cl.u4x2, 256, "u1"), (cl.e2m1x2, 128, None)]
)
def test_a_few_rows_meet_long_stages_of_weights(hopper, settings, dtype, block, zeros):
    x, (q, w) = small(13, 4352, dtype=np.float16), weights((136, 4352), dtype, block, zeros)
    result = ops.matmul(x, q.T, out_dtype=cl.f32, algorithm=f"group_mma {settings}")
    assert np.array_equal(result, product(x, w.T))
