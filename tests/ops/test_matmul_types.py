"""Every type of product, against NumPy: exactly on small integers, else against float64."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import bfloat16, for_each
from ..devices import open_or_skip
from .support import product, small

pytestmark = pytest.mark.cover("cases")

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


@pytest.fixture(params=["sim:sm_90a", "cuda"])
def gpu(request):
    with open_or_skip(request.param) as opened:
        yield opened


@pytest.fixture(params=["cpu", "webgpu"])
def portable(request):
    with open_or_skip(request.param) as opened:
        yield opened


@pytest.fixture(params=["cpu", "webgpu", "sim:sm_90a", "cuda"])
def anywhere(request):
    with open_or_skip(request.param) as opened:
        yield opened


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def complexes(*shape, dtype=np.complex64):
    return (small(*shape) + 1j * small(*shape, low=-1)).astype(dtype)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.cover(at_most=2)
@for_each("algorithm", ["group_mma tile=64x64x32", "mma_sync tile=32x32x32 planes=2x2"])
@for_each("precision, least, most", [("tf32", 1e-4, 4e-4), ("tf32x3", 0, 1e-6)])
def test_tf32(gpu, algorithm, precision, least, most):
    a, b = normal(70, 136), normal(136, 41)
    result = ops.matmul(a, b, precision=precision, algorithm=algorithm)
    assert least < error(result, product(a, b)) < most


def test_f64_and_f16_sums(anywhere):
    a, b = small(40, 70), small(70, 24)
    halves = ops.matmul(a.astype("e"), b.astype("e"), acc_dtype=cl.f16, alpha=0.5)
    assert (halves == product(a, b) / 2).all()
    a, b = normal(40, 70, dtype="d"), normal(70, 24, dtype="d")
    assert error(ops.matmul(a, b), a @ b) < 1e-15


@for_each("dtype", [np.complex64, np.complex128])
def test_complex_gemm(quick_device, dtype):
    sizes = list(itertools.product([16, 264], [16, 248], [8, 96]))
    for m, n, k in sizes[:1] if quick_device.target.is_simulated else sizes:
        a, b, c = (complexes(*shape, dtype=dtype) for shape in [(2, k, m), (n, k), (2, m, n)])
        expected = (1.25 - 0.5j) * a.mT.conj() @ b.T + (-2.25 + 1.5j) * c
        ops.gemm(a, b, c, alpha=1.25 - 0.5j, beta=-2.25 + 1.5j, trans_a="c", trans_b="t")
        assert (c == expected).all()


@pytest.mark.cover(at_most=2)
@for_each(
    "dtype, options",
    [
        (np.complex128, {"conjugate": (False, True)}),
        (np.complex128, {"complex_form": "3m", "conjugate": (True, False)}),
        (np.complex64, {"precision": "tf32", "split_k": 2}),
        (np.complex64, {"precision": "tf32x3", "complex_form": "3m"}),
    ],
)
def test_complex_on_matrix_units(gpu, dtype, options):
    a, b = complexes(37, 43, dtype=dtype), complexes(43, 21, dtype=dtype)
    flags = options.get("conjugate", (False, False))
    expected = np.matmul(*[x.conj() if flag else x for x, flag in zip((a, b), flags, strict=True)])
    assert (ops.matmul(a, b, algorithm="mma_sync", **options) == expected).all()


def check_planar(dtype):
    a, b, c = complexes(2, 21, 37), complexes(37, 19), complexes(21, 19)
    planar = [ops.Planar(x.real.astype(dtype), x.imag.astype(dtype)) for x in (a, b, c)]
    result = ops.matmul(*planar[:2], c=planar[2], beta=1j, conjugate=(False, True))
    assert result.real.dtype == dtype
    assert (result.real + 1j * result.imag == a @ b.conj() + 1j * c).all()


@for_each("dtype", [np.float16, np.float32])
def test_planar(anywhere, dtype):
    check_planar(dtype)


@for_each("target", ["sm_70", "sm_75"])
def test_planar_halves_on_older_matrix_units(target):
    with cl.device(f"sim:{target}"):
        large = ops.Planar(*np.zeros((2, 64, 64), np.float16))
        assert ops.matmul_algorithms(large, large)[0].name == "mma_sync_two_stage"
        check_planar(np.float16)


def test_a_lazy_conjugate_is_taken():
    torch = pytest.importorskip("torch")
    a = torch.from_numpy(complexes(9, 7))
    assert torch.equal(ops.matmul(a.mH, a), a.mH @ a)


def extremes(dtype, *shape):
    return np.random.default_rng(shape).integers(dtype.min, dtype.max + 1, shape)


@for_each("algorithm", ["group_mma", "mma_sync", "register_tiles"])
def test_bytes_are_exact_and_requantise(gpu, algorithm):
    a, b, scales = extremes(cl.i8, 40, 150), extremes(cl.u8, 150, 48), np.float32([2**-9] * 48)
    options = {"epilogue": lambda x, s: (x, x * s), "epilogue_args": (scales,)}
    sums, narrow = ops.matmul(
        a.astype("i1"), b.astype("u1"), out_dtype=(cl.i32, cl.i8), algorithm=algorithm, **options
    )
    assert (sums == a @ b).all() and (narrow == np.clip(np.rint(a @ b * scales), -128, 127)).all()


def packed(values, dtype, is_b):
    return cl.pack(values.T, dtype).T if is_b else cl.pack(values, dtype)


def test_nibbles(anywhere):
    a, b = extremes(cl.i4, 21, 150), extremes(cl.u4, 150, 19)
    result = ops.matmul(packed(a, cl.i4x2, False), packed(b, cl.u4x2, True))
    assert (result.numpy() == a @ b).all()
    a, b = a[:, 1:].astype(ml_dtypes.int4), b[1:].astype(ml_dtypes.uint4)
    assert (ops.matmul(a, b) == product(a, b)).all()


@for_each("combine", ["and", "xor"])
def test_bits(anywhere, combine):
    a, b = extremes(cl.b1, 21, 1064), extremes(cl.b1, 1064, 19)
    result = ops.matmul(packed(a, cl.b1x8, False), packed(b, cl.b1x8, True), combine=combine)
    assert (result.numpy() == (a @ b if combine == "and" else a @ (1 - b) + (1 - a) @ b)).all()


def test_interleaved(portable):
    a, b, bias = extremes(cl.i8, 21, 96), extremes(cl.i8, 96, 64), np.arange(64, dtype="i4")

    def interleaved(rows):
        return np.ascontiguousarray(rows.reshape(len(rows), -1, 32).swapaxes(0, 1))

    operands = (interleaved(x).astype("i1") for x in (a, b.T))
    result = ops.matmul(*operands, bias=bias, layout="interleaved")
    assert isinstance(result, np.ndarray) and (result == interleaved(a @ b + bias)).all()


def test_narrow_floats(portable):
    a, b = small(21, 38), small(38, 19)
    for left, right in (E4M3, E5M2), (ml_dtypes.float4_e2m1fn,) * 2:
        assert (ops.matmul(a.astype(left), b.astype(right)) == a @ b).all()


def check_quantised(a, b, most, **options):
    def plain(x):
        if isinstance(x, np.ndarray):
            return x
        return ops.dequantise(x) if isinstance(x, ops.Quantised) else ops.dequantise(x.T).T

    result = ops.matmul(a, b, out_dtype=cl.f32, **options)
    assert error(result, product(plain(a), plain(b))) < most


def quantised(shape, dtype, block, **options):
    rows = 2.0 ** (np.arange(shape[0]) % 3)[:, None] * 2.0 ** (np.arange(shape[1]) // 32 % 4)
    with cl.device("cpu"):
        return ops.quantise(np.float32(normal(*shape) * rows), dtype, block=block, **options)


@pytest.mark.cover(at_most=2)
@for_each(
    "algorithm, dtype, blocks, precision",
    [
        ("group_mma tile=64x32x128", cl.e4m3, ("tensor", "row"), "fast"),
        ("group_mma tile=128x32x128", cl.e4m3, (128, (16, 128)), "exact"),
        ("group_mma tile=64x32x128", cl.i8, (32, "row"), "exact"),
        ("mma_sync tile=32x32x64 planes=2x2", cl.e5m2, (32, (32, 64)), "exact"),
    ],
)
def test_scaled_products_on_matrix_units(gpu, algorithm, dtype, blocks, precision):
    a, b = quantised((70, 300), dtype, blocks[0]), quantised((41, 300), dtype, blocks[1])
    check_quantised(a, b.T, 1e-3, algorithm=algorithm, precision=precision)


def test_scaled_products(portable):
    a = quantised((21, 70), cl.i8, 32, scale_dtype=cl.ue8m0)
    check_quantised(a, quantised((70, 19), cl.e2m1, (3, 5)), 1e-6)


@pytest.mark.cover(at_most=2)
@for_each(
    "activations, weights, block",
    [
        (bfloat16, cl.i4, 128),
        (np.float16, cl.i4, "row"),
        (np.float16, cl.e2m1, 32),
        (bfloat16, cl.e3m2, "row"),
        (np.float16, cl.e4m3, (16, 16)),
    ],
)
def test_weights_are_unpacked_in_the_ring(gpu, activations, weights, block):
    x, w = normal(13, 301, dtype=activations), quantised((70, 301), weights, block)
    check_quantised(x, w.T, 1e-5, algorithm="mma_sync tile=16x32x64 planes=1x2")
    check_quantised(w, x.T, 1e-5, algorithm="mma_sync tile=16x32x64 planes=1x2")


def test_weights_of_any_layout(product_device):
    x = normal(13, 75, dtype=np.float16)
    check_quantised(x, quantised((75, 41), cl.i4, 8), 1e-3)


@for_each(
    "named, a, b, options",
    [
        ("b", "e", E4M3, {}),
        ("precision", "e", "e", {"precision": "tf32"}),
        ("precision", "f", "f", {"precision": "tf32", "acc_dtype": cl.f64}),
        ("acc_dtype", bfloat16, bfloat16, {"acc_dtype": cl.f16}),
        ("combine", "i1", "i1", {"combine": "xor"}),
        ("complex_form", "f", "f", {"complex_form": "3m"}),
        ("conjugate", "F", "F", {"conjugate": True}),
        ("alpha", "f", "f", {"alpha": 1j}),
        ("bias", "f", "f", {"bias": np.ones(4, "F")}),
        ("out_dtype", "F", "F", {"out_dtype": cl.f32}),
        ("out_dtype", "i1", "i1", {"out_dtype": cl.i4x2}),
        ("b", "i1", "i1", {"layout": "interleaved"}),
    ],
)
def test_a_bad_mix_is_named(named, a, b, options):
    with pytest.raises(cl.ArgumentError, match=f"argument `{named}`"):
        ops.matmul(np.ones((4, 4), a), np.ones((4, 4), b), **options)


def test_a_meaningless_mix_lists_the_others():
    with pytest.raises(cl.ArgumentError, match=r"e4m3 or e5m2.*i8 or u8.*Quantised with f16"):
        ops.matmul(np.ones((4, 4), "e"), np.ones((4, 4), "i1"))


@for_each("dtype", [np.float32, np.complex64])
def test_only_a_fast_matrix_unit_for_f64_takes_exact_f32(gpu, dtype):
    a = np.zeros((512, 512), dtype)
    able = {offer.name for offer in ops.matmul_algorithms(a, a) if offer.variants}
    widening = {"mma_sync", "mma_sync_two_stage"} if "sm_90" in gpu.target.name else set()
    assert able == {"register_tiles", "register_tiles_single"} | widening


def test_turing_has_smaller_instructions_and_no_and_of_bits():
    with cl.device("sim:sm_75"):
        test_bits(None, "and")
        test_nibbles(None)


def test_scaled_sums_keep_the_range_of_f32():
    q = quantised((8, 64), cl.i8, "row")
    result = ops.matmul(q, q.T, beta=3, c=np.full((8, 8), 2**30, "i4"))
    assert np.allclose(result, 3 * 2.0**30)
    tiny = ops.quantise(np.full((8, 64), 1e-19, "f"), cl.e5m2, block="row")
    assert np.allclose(ops.matmul(tiny, tiny.T), 64e-38, atol=0)
    bytes_ = np.full((8, 64), 100, "i1")
    assert (ops.matmul(bytes_, bytes_.T, alpha=30000.0, out_dtype=cl.i8) == 127).all()


def test_quantised_weights_with_no_k():
    weights = ops.quantise(np.zeros((5, 0), "f"), cl.i4, block=32)
    assert (ops.matmul(np.zeros((3, 0), "e"), weights.T, bias=np.ones(5, "e")) == 1).all()
