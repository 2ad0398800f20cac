"""2:4 sparsity: `ops.sparsify`, and products on the sparse instructions or without them."""

import logging

import ml_dtypes
import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import bfloat16, for_each, guarded
from ..devices import open_or_skip
from .support import product, scattered, small

pytestmark = pytest.mark.cover("cases")

hw = cl.hardware
e4m3 = ml_dtypes.float8_e4m3fn


def pruned(w):
    padding = [(0, 0)] * (w.ndim - 1) + [(0, -w.shape[-1] % 4)]
    sizes = np.nan_to_num(abs(np.pad(w.astype(np.float64), padding)), nan=np.inf, posinf=np.inf)
    order = np.argsort(-sizes.reshape(*w.shape[:-1], -1, 4), axis=-1, kind="stable")
    is_kept = (np.argsort(order, axis=-1) < 2).reshape(sizes.shape)[..., : w.shape[-1]]
    return np.where(is_kept, w, np.zeros_like(w))


def weights(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def test_the_metadata_is_laid_out_as_the_ptx_isa_has_it():
    halves, bytes_ = (hw.sparse_metadata_layout(dtype) for dtype in (cl.f16, cl.i8))
    for lane, n in np.ndindex(32, 8):
        group, member = divmod(lane, 4)
        assert halves.coordinates(lane, n) == (group + n // 4 * 8, member * 4 + n % 4)
        assert bytes_.coordinates(lane, n) == (group + member % 2 * 8, member // 2 * 8 + n)


@pytest.mark.cover(at_most=2)
@for_each("dtype", [np.float16, bfloat16, np.float32, np.int8, np.uint8, e4m3])
def test_the_two_largest_of_each_four_are_kept(product_device, dtype):
    w = weights(2, 19, 70, dtype=dtype)
    w[0, 0, :4] = (-128, 127, 127, 5) if dtype is np.int8 else (1, 2, 2, 2)
    if np.dtype(dtype).kind not in "iu":
        w[0, 1, :4] = 3, 3, 3, np.nan
    sparse = ops.sparsify(scattered(np.random.default_rng(0), w))
    assert (sparse.shape, sparse.dtype) == (w.shape, cl.dtype(dtype))
    assert sparse.dense().tobytes() == pruned(w).tobytes()


def check(algorithm, m, n, k, dtype, order="F", is_b=False, **options):
    w, x = weights(m, k, dtype=dtype), small(k, n, dtype=dtype, order=order)
    sums, sparse = np.int32 if dtype is np.int8 else np.float32, ops.sparsify(w)
    operands, expected = (sparse, x), product(pruned(w), x)
    if is_b:
        operands, expected = (x.T, sparse.T), expected.T
    with guarded(*expected.shape, dtype=sums) as out, cl.profile() as span:
        ops.matmul(*operands, out=out, algorithm=algorithm, **options)
        assert (out == expected).all()
    assert "_expand" not in [kernel.name for kernel in span.kernels]


@pytest.mark.cover(at_most=1)
@for_each(
    "algorithm, dtype, options",
    [
        ("group_mma tile=128x32x64", np.float16, {}),
        ("group_mma tile=256x128x64 cluster=2", bfloat16, {"order": "C"}),
        ("group_mma tile=64x64x64", bfloat16, {"is_b": True}),
        ("group_mma tile=64x32x128", np.int8, {"order": "C"}),
        ("group_mma tile=256x32x128", e4m3, {}),
        ("group_mma tile=128x32x128", e4m3, {"precision": "fast", "is_b": True}),
        ("group_mma tile=64x8x64 split_k=2", np.float16, {}),
        ("mma_sync tile=64x64x64 planes=2x2", np.float16, {"order": "C"}),
        ("mma_sync tile=64x16x128 planes=4x1", np.int8, {"is_b": True}),
    ],
)
def test_hopper(hopper, algorithm, dtype, options):
    check(algorithm, 139, 24, 270, dtype, **options)


@pytest.mark.cover(at_most=1)
@for_each(
    "target, dtype, is_b",
    [
        ("sm_80", bfloat16, False),
        ("sm_86", np.int8, True),
        ("sm_89", e4m3, False),
        ("sm_120a", np.float16, True),
    ],
)
def test_other_gpus(target, dtype, is_b):
    with open_or_skip(f"sim:{target}"):
        check(None, 70, 13, 200, dtype, is_b=is_b)


@pytest.mark.cover(at_most=1)
def test_a_layer_with_batches_and_an_epilogue(product_device):
    w, x, bias = weights(2, 1, 24, 72), small(3, 5, 72, dtype=np.float16), small(24)
    actual = ops.matmul(x, ops.sparsify(w).T, bias=bias, epilogue=lambda y: cl.maximum(y, 0))
    assert actual.dtype == np.float16
    assert (actual == np.maximum(product(x, pruned(w).mT) + bias, 0)).all()


@pytest.mark.cover(at_most=0)
def test_what_no_instruction_takes_is_multiplied_dense(hopper, caplog):
    w, x = weights(16, 32), small(32, 16, dtype=np.float16)
    sparse, dense = ops.sparsify(w), pruned(w)
    assert (ops.matmul(x, sparse) == product(x, dense)).all()
    assert (ops.matmul(sparse.T, x.T) == product(dense.T, x.T)).all()
    assert (ops.gemm(sparse, sparse, trans_b=True) == product(dense, dense.T)).all()
    assert (ops.matmul(sparse, x[:, 0], acc_dtype=cl.f64) == product(dense, x[:, 0])).all()
    with caplog.at_level(logging.INFO, "cubelet.plan"):
        assert (ops.matmul(sparse, x, algorithm="register_tiles") == product(dense, x)).all()
    assert caplog.messages[0].startswith("register_tiles")
    names = {offer.name for offer in ops.matmul_algorithms(sparse, x)}
    assert names == {"group_mma", "mma_sync"}


@pytest.mark.cover(at_most=0)
def test_a_call_that_comes_again_takes_other_weights_and_lengths(hopper):
    for rows in 8, 8, 8, 9, 10, 11:
        w, x = np.roll(weights(64, 64), rows), small(rows, 64, dtype=np.float16)
        assert (ops.matmul(x, ops.sparsify(w).T) == product(x, pruned(w).T)).all()


def test_nothing_to_keep():
    with cl.device("sim:sm_80"):
        assert ops.sparsify(np.ones((0, 8), np.float16)).dense().shape == (0, 8)
        assert ops.sparsify(np.ones((3, 0), np.float16)).dense().shape == (3, 0)


def test_refusals():
    with pytest.raises(cl.ArgumentError, match="`w` has shape"):
        ops.sparsify(np.ones(8, np.float16))
    with pytest.raises(cl.ArgumentError, match="argument `w`"):
        ops.sparsify(np.ones((2, 8), np.complex64))
    with cl.device("sim:sm_80"):
        sparse = ops.sparsify(np.ones((2, 8), np.float16))
        with pytest.raises(cl.ArgumentError, match="expected `b` to have 8 rows"):
            ops.matmul(sparse, np.ones((4, 2), np.float16))
        with pytest.raises(cl.ArgumentError, match="have no product"):
            ops.matmul(sparse, np.ones((8, 2), np.float32))


@cl.kernel
def _sparse_step(word, out, selector: cl.Const[int]):
    instruction = hw.find_instruction(cl.target(), cl.f16, cl.f16, cl.f32, sparse=True)
    ks = [cl.f16(instruction.b.coordinates(cl.UNIT_POS, n)[0]) for n in range(8)]
    sums = hw.mma(instruction, [1] * 8, ks, [0] * 4, metadata=word, selector=selector)
    out[cl.UNIT_POS] = sums[0]


def test_the_instruction_in_a_users_kernel():
    out = np.zeros(32, np.float32)
    with cl.device("sim:sm_80"):
        _sparse_step[1, 32](np.uint32(0xEEEEEEEE), out, 1)
        assert (out == sum(k for k in range(32) if k % 4 >= 2)).all()
        with pytest.raises(cl.KernelError, match="places do not rise"):
            _sparse_step[1, 32](np.uint32(0), out, 0)
        with pytest.raises(cl.CompileError, match="selector"):
            _sparse_step[1, 32](np.uint32(0), out, 2)
    assert (
        hw.find_instruction(cl.device("sim:sm_75").target, cl.f16, cl.f16, cl.f32, sparse=True)
        is None
    )
