"""Reductions and softmax against NumPy: exactly on small integers, and against float64."""

import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import assert_same, bfloat16, for_each, guarded
from ..devices import not_simulated
from .support import random_shape, scattered

pytestmark = pytest.mark.cover("cases")

NAMES = ["sum", "prod", "mean", "min", "max", "argmin", "argmax"]
nan, inf = np.nan, np.inf


def small(*shape, dtype=np.float32, low=-9):
    return np.random.default_rng(shape).integers(low, 10, shape).astype(dtype)


def in_numpy(name, x, axis=None, keepdims=False):
    if not name.startswith("arg") or not isinstance(axis, tuple):
        with warnings.catch_warnings(action="ignore"):
            return getattr(np, name)(x, axis, keepdims=keepdims)
    ends = np.moveaxis(x, sorted(axis), range(x.ndim - len(axis), x.ndim))
    found = getattr(np, name)(ends.reshape(*ends.shape[: x.ndim - len(axis)], -1), -1)
    return np.expand_dims(found, axis) if keepdims else found


def softmax(x, axis):
    with np.errstate(all="ignore"):
        weights = np.exp(x.astype(np.float64) - x.astype(np.float64).max(axis, keepdims=True))
        return weights / weights.sum(axis, keepdims=True)


@for_each("axis", [0, 1, None])
@for_each("name", ["sum", "argmax"])
def test_each_axis_of_a_matrix(device, name, axis):
    x = small(1500, 136)
    assert_same(getattr(ops, name)(x, axis), in_numpy(name, x, axis))


@for_each("name", NAMES)
def test_any_axes_and_strides(quick_device, name):
    rng = np.random.default_rng(NAMES.index(name))
    for _ in range(10):
        values = small(*random_shape(rng))
        x = scattered(rng, np.sign(values + 0.5) if name == "prod" else values)
        axis = tuple(rng.permutation(x.ndim)[: rng.integers(x.ndim + 1)].tolist())
        expected = in_numpy(name, x, axis, keepdims := bool(rng.integers(2)))
        with guarded(*expected.shape, 1, dtype=expected.dtype) as out:
            getattr(ops, name)(x, axis, keepdims, out=out[..., 0])
            assert_same(out[..., 0] + 0, expected + 0, ulps=int(name == "mean"))


@pytest.mark.cover(at_most=2)
@for_each("target", ["cpu", "sim:neon"])
@for_each("shape", [(37, 4), (3, 19, 13), (21, 83), (3, 150), (2, 70, 3), (9, 4200)])
def test_axes_that_are_no_whole_number_of_vectors(target, shape):
    x = small(*shape)
    with cl.device(target):
        for axis in -2, -1:
            for name in "sum", "argmax":
                assert_same(getattr(ops, name)(x, axis), in_numpy(name, x, axis))
            with guarded(*shape, dtype=x.dtype) as out:
                out[...] = x
                ops.softmax(out, axis, out=out)
                np.testing.assert_allclose(out, softmax(x, axis), 1e-5)


@pytest.mark.cover(at_most=1)
@for_each("shape", [(2, 20_001, 3), (16_384, 7), (20_000, 21)])
def test_long_and_narrow_columns_on_a_cpu(shape):
    x = small(*shape)
    with cl.device("cpu"):
        for name in "mean", "min":
            assert_same(getattr(ops, name)(x, -2), in_numpy(name, x, -2), ulps=1)
        expected = softmax(x, -2)
        np.testing.assert_allclose(ops.log_softmax(x, -2), np.log(expected), 1e-5)
        np.testing.assert_allclose(ops.softmax(x, -2), expected, 1e-5)
        np.testing.assert_allclose(ops.softmax(x, -2, out=x), expected, 1e-5)


@for_each("shape, axis", [((3, 70_000), 1), ((70_000, 3), 0), ((40, 2, 2000), (0, 2))])
def test_nan_and_ties_across_parts(quick_device, shape, axis):
    x = small(*shape)
    for name in "argmin", "argmax", "max":
        assert_same(getattr(ops, name)(x, axis), in_numpy(name, x, axis))
    x.flat[[x.size // 2, x.size // 2 + 6, x.size - 1]], x.flat[7] = nan, inf
    for name in "argmin", "argmax", "max":
        assert_same(getattr(ops, name)(x, axis), in_numpy(name, x, axis))


def test_extremes_of_special_values(device):
    x = np.float32([[nan, inf, 0], [inf, nan, nan], [-inf] * 3, [inf] * 3, [-0.0, 0, -1]])
    for name in "min", "max", "argmin", "argmax":
        assert_same(getattr(ops, name)(x, 1) + 0, in_numpy(name, x, 1) + 0)
    assert ops.max(np.array([1, inf], ml_dtypes.float8_e5m2)) == inf


@for_each("dtype", [np.bool_, np.int8, np.uint8, np.int32, np.uint64, np.float16, np.float64])
def test_types_follow_numpy(quick_device, dtype):
    x = small(5, 40, low=0).astype(dtype)
    for name in "sum", "mean", "min", "argmax":
        result, expected = getattr(ops, name)(x, 1), in_numpy(name, x, 1)
        assert result.dtype == expected.dtype
        assert_same(result, expected, ulps=int(name == "mean"))


def test_complex_and_storage_types(quick_device):
    z = small(300, 6) + 1j * small(300, 6, low=0)
    assert (ops.sum(z, 0) == z.sum(0)).all() and np.isclose(ops.mean(z), z.mean())
    assert ops.prod(z[:3, 0]) == z[:3, 0].prod()
    assert ops.sum(np.full(100, 448, ml_dtypes.float8_e4m3fn)) == 44800
    assert ops.sum(np.full(3, 4, ml_dtypes.float8_e8m0fnu)) == 12


def test_narrow_floats_accumulate_in_f32(device):
    assert ops.sum(np.ones(5000, np.float16)) == 5000
    assert ops.sum(np.ones(5001, bfloat16), out=np.empty((), np.float32)) == 5001
    assert ops.mean(np.full(300, 60000, np.float16)) == 60000


def test_empty_input(quick_device):
    x = np.empty((0, 3), np.float32)
    for name in "sum", "prod", "mean":
        assert_same(getattr(ops, name)(x, 0), in_numpy(name, x, 0))
        assert_same(getattr(ops, name)(x), in_numpy(name, x))
    assert ops.max(x, 1).shape == (0,) and ops.softmax(x).shape == (0, 3)
    for name in NAMES[3:]:
        with pytest.raises(cl.ArgumentError, match=f"no {name} along `axis` 0"):
            getattr(ops, name)(x, 0)


@not_simulated
def test_long_sums_are_accurate_and_repeat(quick_device):
    x = np.random.default_rng(0).random((1 << 22, 8), np.float32)
    for axis in None, 0:
        first = ops.sum(x, axis)
        assert np.allclose(first, x.sum(axis, np.float64), rtol=1e-6, atol=0)
        with cl.configure(cpu_threads=3):
            assert (ops.sum(x, axis) == first).all()


@for_each("shape", [(20_000, 300), (3000, 2000), (300, 20_000), (6_000_000,), (2_000_000, 3)])
def test_scratch_memory_is_under_a_hundredth(shape):
    x = small(*shape, dtype=np.int8)
    with cl.configure(cpu_threads=1):  # each thread has a cube's registers in memory
        out = ops.argmax(x, 0)
        tracemalloc.start()
        ops.argmax(x, 0, out=out), ops.argmax(x, 0, out=out)
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        ops.argmax(x, 0, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak - before < x.nbytes / 100


def test_out_may_overlap(quick_device):
    x = small(600, 600)
    expected = x.sum(1)
    assert (ops.sum(x, 1, out=x[-1]) == expected).all()
    for out_of in (lambda x: x), (lambda x: x.T):
        x = small(40, 40)
        assert np.allclose(ops.softmax(x, out=out_of(x)), softmax(small(40, 40), 1), atol=0)


@for_each("shape, axis", [((5, 1000), 1), ((2, 17_001), -1), ((3, 700, 12), 1)])
def test_softmax(device, shape, axis):
    x = np.random.default_rng(0).normal(1000, 5, shape).astype(np.float32)
    np.moveaxis(x, axis, 0)[:600] = -inf
    assert np.allclose(ops.softmax(x, axis), softmax(x, axis), rtol=1e-5, atol=0)


@for_each("dtype, tolerance", [(np.float16, 2**-10), (bfloat16, 2**-7), (np.float64, 1e-13)])
def test_softmax_of_any_strides(quick_device, dtype, tolerance):
    rng = np.random.default_rng(1)
    for _ in range(5):
        x = scattered(rng, (small(*random_shape(rng, 10_000), 4) / 8).astype(dtype))
        result = ops.softmax(x, axis := int(rng.integers(x.ndim)))
        assert result.dtype == dtype
        assert np.allclose(result.astype(np.float64), softmax(x, axis), rtol=tolerance, atol=0)


@for_each("length", [3, 17_001])
def test_softmax_of_nan_and_infinity(quick_device, length):
    x = np.zeros((4, length), np.float32)
    x[0], x[1, 1], x[2, 2] = -inf, nan, inf
    assert_same(ops.softmax(x), softmax(x, 1), ulps=2)


X = small(2, 3)


@for_each(
    "named, call",
    [
        ("axis", lambda: ops.sum(X, 2)),
        ("axis", lambda: ops.sum(X, (0, -2))),
        ("axis", lambda: ops.max(X, 1.0)),
        ("axis", lambda: ops.softmax(X, None)),
        ("keepdims", lambda: ops.sum(X, 0, "yes")),
        ("keepdims", lambda: ops.sum(X, 0, cl.zeros(2))),
        ("x", lambda: ops.max(X * 1j)),
        ("x", lambda: ops.softmax(X.astype(int))),
        ("x", lambda: ops.sum(cl.zeros(4, cl.i4x2))),
        ("out", lambda: ops.sum(X, 0, out=small(2))),
        ("out", lambda: ops.argmax(X, 1, out=small(2))),
    ],
)
def test_a_bad_argument_is_named(named, call):
    with pytest.raises(cl.ArgumentError, match=f"argument `{named}`"):
        call()


@pytest.mark.cover(at_most=0)
@for_each("shape, axis", [((9, 40), 1), ((2, 70_000), 1), ((9000, 12), 0), ((5, 3000, 8), 1)])
def test_logarithms_of_sums_of_exponentials(device, shape, axis):
    x = small(*shape) * 30 + 1000
    x.flat[::7] = -inf
    total = np.logaddexp.reduce(x.astype(np.float64), axis, keepdims=True)
    np.testing.assert_allclose(ops.logsumexp(x, axis, True), total, 1e-6)
    np.testing.assert_allclose(ops.log_softmax(x, axis), x - total, 1e-6, 1e-6)
    np.testing.assert_allclose(ops.softmax(x, axis), np.exp(x - total), 1e-5, 1e-30)


def test_cubes_share_a_long_row_of_a_softmax():
    x = small(20_000, dtype=np.float64)
    with cl.device("cpu"):
        np.testing.assert_allclose(ops.log_softmax(x), x - np.logaddexp.reduce(x))


@pytest.mark.cover(at_most=1)
def test_logsumexp_of_infinities_and_of_nothing(quick_device):
    x = np.float32([[inf, 1], [-inf, -inf], [nan, inf], [inf, inf], [-inf, 2]])
    assert_same(ops.logsumexp(x, 1), [inf, -inf, nan, inf, 2])
    assert_same(ops.logsumexp(x[:0], 0), [-inf, -inf])


@pytest.mark.cover(at_most=1)
def test_the_type_that_is_asked_for(quick_device):
    x = small(3, 700, dtype=np.int8, low=0)
    for name, given, dtype in [
        ("sum", x, np.int8),
        ("sum", x.astype(np.float16), np.float64),
        ("prod", x[:, :4], np.float32),
        ("mean", x, np.float32),
    ]:
        found = getattr(ops, name)(given, 1, dtype=dtype)
        assert found.dtype == dtype
        assert_same(found, getattr(np, name)(given, 1, dtype=dtype), ulps=int(name == "mean"))
    assert ops.log_softmax(x.astype(bfloat16), dtype=cl.f32).dtype == np.float32
    for call, given in (ops.mean, x), (ops.sum, x * 1j), (ops.logsumexp, x * 1.0):
        with pytest.raises(cl.ArgumentError, match="argument `dtype` is i32"):
            call(given, dtype=cl.i32)


def test_a_mean_of_integers_names_the_way_round_a_missing_f64():
    with cl.device("sim:metal"):
        x = cl.asarray(np.int32([1, 2]))
        with pytest.raises(cl.UnsupportedError, match=r"dtype=cl\.f32"):
            ops.mean(x)
        assert ops.mean(x, dtype=cl.f32).numpy() == 1.5
