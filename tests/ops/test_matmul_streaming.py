"""Stream-K: the last wave's tiles share their K among all cubes."""

import itertools

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops
from cubelet.ops.matmul.streaming import Streaming

from ..conformance.support import for_each, guarded
from ..devices import open_or_skip
from .support import product, small

pytestmark = pytest.mark.cover("cases")


def test_every_cut_is_whole_and_level():
    for workers, tiles, steps, most, handing in itertools.product(
        [2, 66, 132], range(1, 270, 7), [1, 2, 9, 140], [2, 3, 6], [0, 4]
    ):
        if cut := Streaming(most, workers, handing).cut(tiles, steps):
            last, turns = cut.last_steps(steps), -(-cut.tiles // cut.helpers)
            assert cut.tiles == tiles % workers and 2 <= cut.slices <= most
            assert min(cut.first_steps, cut.middle_steps, last) > 0 and cut.busy_workers <= workers
            assert max(turns * (cut.first_steps + handing), cut.middle_steps + handing) <= last
    assert Streaming(2, 132, 0).cut(99, 400) == (132, 99, 2, 33, 100, 300)
    assert Streaming(6, 132, 0).cut(264, 400) is None


def rows_for(device, algorithm, waves):
    """Of one column of tiles, which fill so many waves; the last tile is partial."""
    wanted = ops.Algorithm.parse(algorithm)
    workers = device.multiprocessors // (cluster := wanted.cluster or 1)
    return int(workers * waves) * cluster * wanted.tile[0] - 3


@pytest.mark.cover(at_most=1)
@for_each(
    "algorithm, waves, dtype",
    [
        ("group_mma tile=64x16x64 cluster=1 stream_k=2", 0.75, np.float16),
        ("register_tiles tile=16x16x16 units=4x4x4 stream_k=4", 1.25, np.float32),
        ("group_mma tile=128x128x64 cluster=2 stream_k=2", 1.5, np.float16),
        ("group_mma tile=256x32x64 cluster=1 stream_k=3", 0.25, np.float16),
        ("group_mma_ping_pong tile=128x16x64 cluster=1 stream_k=2", 1.75, np.float16),
        ("group_mma tile=64x32x128 cluster=1 stream_k=2", 0.5, np.int8),
        ("mma_sync tile=32x32x64 planes=2x2 stream_k=2", 1.5, np.float16),
        ("fragments_specialised tile=32x32x32 stream_k=2", 0.5, np.float16),
        ("register_tiles tile=32x32x16 units=8x8x1 stream_k=2", 0.5, np.complex64),
    ],
)
def test_a_last_wave_is_shared(hopper, algorithm, waves, dtype):
    m, n = rows_for(hopper, algorithm, waves), 14
    k = (32 if waves % 1 == 0.75 else 24) * ops.Algorithm.parse(algorithm).tile[2] - 16
    a, b = small(m, k, dtype=dtype), small(k, n, dtype=dtype, order="F")
    sums = {np.int8: np.int32, np.float16: np.float32}.get(dtype, dtype)
    bias = small(n, dtype=sums)
    with guarded(m, n, dtype=sums) as out, cl.profile() as span:
        ops.matmul(a, b, out=out, bias=bias, algorithm=algorithm)
        assert (out == product(a.real, b.real) + bias).all()
    assert sorted(kernel.name for kernel in span.kernels) == ["_fill", "matmul"]


@pytest.mark.cover(at_most=0)
def test_batches_in_place_and_the_same_bits_each_time(hopper):
    rng, count = np.random.default_rng(0), hopper.multiprocessors * 5 // 4
    a, b = (rng.standard_normal((count, 64, 1024)).astype(np.float16) for _ in range(2))
    c = rng.standard_normal((count, 64, 64)).astype(np.float32)
    first, again = (
        ops.gemm(
            a, b.mT, c.copy(), beta=2, algorithm="group_mma tile=64x64x64 cluster=1 stream_k=4"
        )
        for _ in range(2)
    )
    assert (first == again).all()
    assert np.allclose(first, product(a, b.mT) + 2 * c, atol=1e-3)


@pytest.mark.cover(at_most=0)
def test_one_plan_serves_other_depths_and_too_short_a_one(hopper):
    algorithm = "register_tiles tile=16x16x16 units=4x4x4 stream_k=3"
    for k in 0, 16, *range(513, 576, 20):
        a, b = small(13, k), small(k, 9)
        assert (ops.matmul(a, b, algorithm=algorithm) == product(a, b)).all()


def test_the_heuristic_streams_where_a_wave_is_mostly_idle(monkeypatch):
    with cl.device("sim:sm_90a") as device:
        monkeypatch.setattr(device, "multiprocessors", 132)
        a = np.empty((4096, 32768), np.float16)

        def choice(m, n, **options):
            return ops.matmul_algorithms(a[:m], a[:n].T, **options)[0].variants[0]

        assert choice(2176, 2304).stream_k > 1
        assert choice(2176, 2304, split_k=1).stream_k is None
        assert choice(4096, 4096).stream_k is None


@for_each(
    "device, options, reason",
    [
        ("sim:sm_90a", {"algorithm": "matvec stream_k=2"}, "it has no stream-K"),
        ("sim:sm_90a", {"algorithm": "register_tiles stream_k=2", "split_k": 2}, "either"),
        ("sim:metal", {"algorithm": "register_tiles stream_k=2"}, "wait for each other"),
    ],
)
def test_refusals(device, options, reason):
    with open_or_skip(device), pytest.raises(cl.ArgumentError, match=reason):
        ops.matmul(small(4, 64), small(64, 4), **options)
