"""Products with quantised weights: zero points, other projects' formats, and each way to widen."""

import ml_dtypes
import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import bfloat16, for_each, guarded
from ..devices import open_or_skip
from .support import product, scattered, small

pytestmark = pytest.mark.cover(at_most=0)

FLOATS = {
    cl.e2m1x2: ml_dtypes.float4_e2m1fn,
    cl.e2m3: ml_dtypes.float6_e2m3fn,
    cl.e3m2: ml_dtypes.float6_e3m2fn,
    cl.e4m3: ml_dtypes.float8_e4m3fn,
    cl.e5m2: ml_dtypes.float8_e5m2,
}
NARROW = [cl.i4x2, cl.u4x2, cl.i8, cl.u8, *FLOATS]


def expanded(grid, block, shape):
    blocks = grid.repeat(block[0], -2).repeat(block[1], -1)
    return blocks[..., : shape[-2], : shape[-1]].astype(np.float64)


def weights(shape, dtype, block, zeros=None, scale_dtype=np.float32):
    """A `Quantised` of few digits, so that every algorithm is exact; and its elements."""
    rng, block = np.random.default_rng(shape), (1, block) if isinstance(block, int) else block
    grid = *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])
    scales = (2.0 ** rng.integers(-1, 2, grid)).astype(scale_dtype)
    values = rng.integers(0, 5, shape) - 2 * (dtype not in (cl.u4x2, cl.u8))
    points = zeros and rng.integers(0, 5, grid).astype(zeros)
    padded = np.pad(values, [(0, 0)] * (len(shape) - 1) + [(0, -shape[-1] % dtype.lanes)])
    q = ops.Quantised(cl.pack(padded, dtype), cl.asarray(scales), block, shape, zeros=points)
    shifted = values - (expanded(points, block, shape) if zeros else 0)
    return q, shifted * expanded(scales, block, shape)


def check(m, n, k, dtype, block, zeros=None, wide=bfloat16, batch=(), **options):
    x, (q, w) = small(m, k, dtype=wide), weights((*batch, n, k), dtype, block, zeros)
    bias, c = small(n), small(m, n, low=0)
    with guarded(*batch, m, n, dtype=np.float32) as out:
        ops.matmul(x, q.T, bias=bias, c=c, beta=2, out=out, **options)
        assert (out == product(x, w.mT) + bias + 2 * c).all()


@pytest.mark.cover(at_most=1)
@for_each("zeros", [np.uint8, np.float32])
def test_zero_points(product_device, zeros):
    check(5, 24, 77, cl.u4x2, 32, zeros, np.float16)


@pytest.mark.cover(at_most=1)
@for_each(
    "m, n, k, dtype, block, zeros, options",
    [
        (3, 40, 608, cl.u4x2, 128, np.uint8, {}),
        (1, 37, 2400, cl.i4x2, 128, None, {}),
        (2, 70, 1056, cl.e2m1x2, 32, None, {"algorithm": "matvec tile=64x2x512"}),
        (11, 70, 301, cl.i4x2, 32, None, {"algorithm": "matvec tile=64x16x256"}),
        (1, 17, 200, cl.u8, 200, np.float16, {"batch": (2,)}),
        (8, 33, 1104, cl.e4m3, (16, 64), None, {"algorithm": "matvec tile=32x8x256 split_k=2"}),
    ],
)
def test_a_few_vectors(hopper, m, n, k, dtype, block, zeros, options):
    check(m, n, k, dtype, block, zeros, **{"algorithm": "matvec"} | options)


@pytest.mark.cover(at_most=1)
@for_each(
    "m, n, k, dtype, block, zeros, settings",
    [
        (13, 72, 301, cl.u4x2, 128, np.uint8, "tile=16x128x128"),
        (50, 300, 200, cl.i4x2, 16, None, "tile=24x256x64 stages=2"),
        (9, 70, 600, cl.e2m1x2, 96, None, "tile=8x64x256 split_k=2"),
        (20, 130, 520, cl.u8, 520, np.int32, "tile=32x128x64 stream_k=2"),
        (300, 136, 136, cl.e5m2, (128, 128), None, "tile=256x128x64"),
    ],
)
def test_group_mma(hopper, m, n, k, dtype, block, zeros, settings):
    check(m, n, k, dtype, block, zeros, algorithm=f"group_mma {settings}")


@pytest.mark.cover(at_most=1)
@for_each("dtype, block, zeros", [(cl.u4x2, 32, np.uint8), (cl.u8, 301, np.float32)])
def test_zero_points_in_the_ring(hopper, dtype, block, zeros):
    check(21, 70, 301, dtype, block, zeros, algorithm="mma_sync tile=16x32x64 planes=1x2")


def test_weights_with_no_k(hopper):
    check(3, 8, 0, cl.i4x2, 32)


def test_scales_may_differ_where_values_repeat(hopper):
    values, scales = cl.pack(small(8, 64), cl.e2m1x2), 2.0 ** small(2, 8, 2)
    stored = cl.asarray(scales.astype(ml_dtypes.float8_e8m0fnu))
    q, w = (
        ops.Quantised(values.broadcast_to((2, 8, 32)), stored, 32),
        small(8, 64) * scales.repeat(32, 2),
    )
    assert (ops.matmul(q, q.T).numpy() == product(w, w.mT)).all()


@for_each("wide", [np.float16, bfloat16])
@for_each("dtype", NARROW)
def test_every_code_is_widened_exactly(hopper, dtype, wide):
    """Row `i` has only code `i`, so that an infinity meets no zero."""
    bits = 4 if dtype.lanes > 1 else 6 if dtype in (cl.e2m3, cl.e3m2) else 8
    codes = np.arange(2**bits, dtype=np.uint8)
    if dtype in FLOATS:
        values = codes.view(FLOATS[dtype]).astype(np.float64)
    else:
        values = codes - 2.0**bits * (codes > dtype.part.max)
    stored = np.repeat((codes * (17 if bits == 4 else 1))[:, None], 64 // dtype.lanes, 1)
    x = np.ones((1, 64), wide)
    for algorithm, block in ("matvec", 64), ("group_mma tile=8x64x64", 32):
        scales = np.full((len(codes), 64 // block), 0.5, np.float32)
        q = ops.Quantised(cl.asarray(stored).view(dtype), scales, block)
        result = ops.matmul(x, q.T, out_dtype=cl.f32, algorithm=algorithm)
        np.testing.assert_array_equal(result[0], 32 * values)


@for_each("wide", [np.float16, bfloat16])
@for_each("dtype", [cl.u4x2, cl.u8])
def test_every_zero_point_of_a_byte_is_exact(hopper, dtype, wide):
    x, values = np.ones((1, 128), wide), cl.pack(np.ones((256, 128), int), dtype)
    for algorithm, block in ("matvec", 128), ("group_mma tile=8x64x64", 32):
        zeros = np.arange(256, dtype=np.uint8)[:, None].repeat(128 // block, 1)
        q = ops.Quantised(values, np.ones(zeros.shape, np.float32), block, zeros=zeros)
        result = ops.matmul(x, q.T, out_dtype=cl.f32, algorithm=algorithm)
        np.testing.assert_array_equal(result[0], 128 * (1 - np.arange(256)))


def test_small_weights_keep_their_digits_under_f16(hopper):
    """Their scales lie below f16's range."""
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((8, 128)).astype("e"), rng.standard_normal((64, 128), "f") / 100
    with cl.device("cpu"):
        expected = product(x, ops.dequantise(q := ops.quantise(w, cl.e5m2, block=64)).T)
    result = ops.matmul(x, q.T, out_dtype=cl.f32, algorithm="group_mma tile=8x64x64")
    assert np.linalg.norm(result - expected) < 1e-3 * np.linalg.norm(expected)


def test_weights_may_come_first(hopper):
    x, (q, w) = small(96, 7, dtype=bfloat16), weights((40, 96), cl.i4x2, 32)
    for algorithm in "matvec", "group_mma tile=8x64x64":
        result = ops.matmul(q, x, out_dtype=cl.f32, algorithm=algorithm)
        assert (result.numpy() == product(w, x)).all()


@for_each("seed", range(24))
def test_random_products_on_a_gpu(cuda, seed):
    rng = np.random.default_rng(seed)
    m, n, k = (int(2 ** rng.uniform(low, high)) for low, high in [(0, 10), (3, 13), (5, 12)])
    dtype, block = NARROW[seed % 5], int(rng.choice([32, 64, 128, k]))
    zeros = np.uint8 if dtype in (cl.u4x2, cl.u8) else None
    check(m, n, k, dtype, block, zeros, [np.float16, bfloat16][seed % 2])


@pytest.mark.cover(at_most=1)
def test_prepacked_weights_are_the_same_weights(product_device):
    x, (q, w) = small(3, 77, dtype=np.float16), weights((24, 77), cl.u4x2, 32, np.uint8)
    packed = ops.prepack(q)
    assert packed.shape == q.shape and (ops.dequantise(packed).numpy() == w).all()
    assert (ops.matmul(x, packed.T) == product(x, w.T)).all()
    plain = ops.prepack(scattered(np.random.default_rng(1), w.astype(np.float16)))
    assert isinstance(plain, np.ndarray) and (plain == w).all() and plain.strides == (160, 2)
    with pytest.raises(cl.ArgumentError, match="argument `weights`"):
        ops.prepack(x[0])


def words(fields, axis, bits=4, order=None):
    count, moved = 32 // bits, np.moveaxis(fields.astype(np.uint32), axis, -1)
    groups = moved.reshape(*moved.shape[:-1], -1, count)[..., order or slice(None)]
    packed = np.bitwise_or.reduce(groups << np.arange(0, 32, bits, dtype=np.uint32), -1)
    return np.ascontiguousarray(np.moveaxis(packed, -1, axis)).view(np.int32)


def checkpoint(bits, k=96, n=16, group=32):
    rng, groups = np.random.default_rng(bits), (-(-k // group), n)
    scales = (2.0 ** rng.integers(-3, 1, groups)).astype(np.float16)
    return rng.integers(0, 2**bits, (k, n)), rng.integers(0, 2**bits, groups), scales


def check_checkpoint(q, values, zeros, scales, of_row):
    w, x = (values - zeros[of_row]) * np.float64(scales[of_row]), small(5, len(values), dtype="e")
    assert q.shape == w.T.shape and (ops.dequantise(q) == w.T).all()
    for given in q, ops.prepack(q):
        assert (ops.matmul(x, given.T, out_dtype=cl.f32) == product(x, w)).all()


@pytest.mark.cover(at_most=1)
@for_each("bits, k, version, is_shuffled", [(4, 96, 1, True), (4, 80, 2, False), (8, 96, 1, False)])
def test_gptq(quick_device, bits, k, version, is_shuffled):
    (values, zeros, scales), of_row = checkpoint(bits, k), np.arange(k, dtype=np.int32) // 32
    of_row = np.random.default_rng(0).permutation(of_row) if is_shuffled else of_row
    stored = words(values, 0, bits), words((zeros - 2 + version) % 2**bits, 1, bits), scales
    q = ops.Quantised.from_gptq(*stored, of_row if bits == 4 else None, version=version)
    check_checkpoint(q, values, zeros, scales, of_row)


def test_awq(quick_device):
    values, zeros, scales = checkpoint(4)
    stored = (words(x, 1, order=[0, 2, 4, 6, 1, 3, 5, 7]) for x in (values, zeros))
    q = ops.Quantised.from_awq(*stored, scales)
    check_checkpoint(q, values, zeros, scales, np.arange(96) // 32)


@pytest.mark.cover(at_most=1)
@for_each("group", [32, 24])
def test_a_group_size_is_not_guessed_where_two_would_fit(quick_device, group):
    values, zeros, scales = checkpoint(4, 72, group=group)
    of_row, order = np.arange(72) // group, [0, 2, 4, 6, 1, 3, 5, 7]
    for read, stored in (
        (ops.Quantised.from_gptq, [words(values, 0), words((zeros - 1) % 16, 1)]),
        (ops.Quantised.from_awq, [words(x, 1, order=order) for x in (values, zeros)]),
    ):
        with pytest.raises(cl.ArgumentError, match="may be 24 or 32 long"):
            read(*stored, scales)
        found = ops.dequantise(read(*stored, scales, group_size=group))
        assert ((values - zeros[of_row]) * scales[of_row] == found.T).all()


@pytest.mark.cover("cases")
@for_each(
    "named, changes",
    [
        ("qweight", {"qweight": np.zeros((12, 16), np.float32)}),
        ("qweight", {"qweight": np.zeros((12, 8), np.int32)}),
        ("qzeros", {"qzeros": np.zeros((2, 2), np.int32)}),
        ("g_idx", {"g_idx": np.arange(96)}),
        ("g_idx", {"g_idx": np.zeros(95, np.int32)}),
        ("version", {"version": 3}),
        ("group_size", {"group_size": 64}),
        ("group_size", {"group_size": -1}),
    ],
)
def test_a_bad_checkpoint_is_named(named, changes):
    values, zeros, scales = checkpoint(4)
    arguments = {"qweight": words(values, 0), "qzeros": words(zeros, 1), "scales": scales}
    with pytest.raises(cl.ArgumentError, match=f"argument `{named}`"):
        ops.Quantised.from_gptq(**arguments | changes)


@pytest.mark.cover(at_most=1)
@for_each("dtype, block", [(cl.u4, 32), (cl.u8, "row"), (cl.u4, 7), (cl.u8, "tensor")])
def test_asymmetric_quantisation_spans_each_block(product_device, dtype, block):
    w = (
        np.random.default_rng(0).standard_normal((6, 96), "f")
        + np.arange(-3, 3, dtype="f")[:, None]
    )
    w[0, :32] = 0
    q = ops.quantise(w, dtype, block=block, symmetric=False)
    steps, zeros = (expanded(x.numpy(), q.block, w.shape) for x in (q.scales, q.zeros))
    assert (abs((restored := ops.dequantise(q)) - w) <= 0.501 * steps).all()
    assert not restored[0, :32].any() and zeros.max() <= dtype.max
    last = w[-q.block[0] :, : q.block[1]]
    assert np.isclose(steps[-1, 0], (max(last.max(), 0) - min(last.min(), 0)) / dtype.max)


@pytest.fixture(params=["sim:sm_90a", "sim:gfx942", "cuda"])
def matrix_unit(request):
    with open_or_skip(request.param) as opened:
        yield opened


@pytest.mark.cover(at_most=1)
@for_each("left, right", [(cl.e2m1x2,) * 2, (cl.e2m3, cl.e3m2), (cl.e2m1,) * 2])
def test_narrow_floats_reach_the_matrix_unit(matrix_unit, left, right):
    a, b = small(2, 21, 70), small(19, 70)
    operands = cl.pack(a, left), cl.pack(b, right).T
    assert "register" not in ops.matmul_algorithms(*operands)[0].name
    assert (ops.matmul(*operands).numpy() == product(a, b.T)).all()


@for_each(
    "left, right, scale_dtype",
    [
        ((cl.e2m1x2, 32), (cl.e2m1x2, 32), ml_dtypes.float8_e8m0fnu),
        ((cl.e4m3, 96), (cl.e3m2, 32), ml_dtypes.float8_e8m0fnu),
        ((cl.e4m3, 96), (cl.i4x2, 32), np.float32),
    ],
)
def test_two_quantised_operands(matrix_unit, left, right, scale_dtype):
    a, x = weights((21, 96), *left, scale_dtype=scale_dtype)
    b, w = weights((40, 96), *right, scale_dtype=scale_dtype)
    assert (ops.matmul(a, b.T).numpy() == product(x, w.T)).all()
    assert (ops.matmul(b.T, b).numpy() == product(w.T, w)).all()
