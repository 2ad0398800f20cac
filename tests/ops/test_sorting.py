"""Sorts and `topk`, against NumPy's stable sort."""

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import assert_same, bfloat16, edge_values, for_each, guarded
from ..devices import needs_f64
from .support import random_shape, scattered, small

pytestmark = [pytest.mark.cover("cases", at_most=1), needs_f64]  # positions have 64 bits


def mixed(shape, dtype):
    """Random bits, with many ties among the values that implementations get wrong."""
    rng = np.random.default_rng(shape)
    bits = rng.integers(
        256 if dtype is not np.bool_ else 2, size=(*shape, np.dtype(dtype).itemsize)
    )
    noise = bits.astype(np.uint8).view(dtype)[..., 0]
    return np.where(rng.random(shape) < 0.5, noise, rng.choice(edge_values(dtype), shape))


def order(x, axis, descending):
    with np.errstate(invalid="ignore"):
        keys = x if x.dtype.kind in "biu" else x.astype(np.float64)
    if descending:
        keys = ~keys if x.dtype.kind in "biu" else -keys
    return np.argsort(keys, axis, kind="stable")


def check(x, axis, descending):
    expected = order(x, axis, descending)
    assert_same(ops.argsort(x, axis, descending), expected)
    found = ops.sort(x, axis, descending)
    assert found.tobytes() == np.take_along_axis(x, expected, axis).tobytes()


@pytest.mark.cover(at_most=0)
@for_each("shape, descending", [((70, 5), True), ((2, 100), False), ((2, 9001), True)])
def test_floats_keep_their_order_and_their_bits(device, shape, descending):
    check(mixed(shape, np.float32), 1, descending)


@pytest.mark.cover(at_most=0)
@for_each("length", [20, 2100])
@for_each("dtype", [np.bool_, np.int8, np.uint16, np.int64, bfloat16, np.float16, np.float64])
def test_each_type(quick_device, dtype, length):
    check(mixed((length,), dtype), 0, np.dtype(dtype).itemsize == 2)


@pytest.mark.cover(at_most=0)
def test_a_row_of_several_parts(quick_device):
    check(mixed((300_000,), np.int16), 0, False)


@pytest.mark.cover(at_most=0)
@for_each("seed", range(3))
def test_any_axis_and_strides(quick_device, seed):
    rng = np.random.default_rng(seed)
    for shape in (*random_shape(rng, 1000), 3), (2, 2200, 2):
        x, axis = scattered(rng, small(*shape)), np.argmax(shape)
        with guarded(*shape, dtype=np.int64) as out:
            assert_same(ops.argsort(x, axis, out=out), order(x, axis, False))
        flat, expected = np.sort(x, None), np.sort(x, axis)
        assert_same(ops.sort(x, None), flat)
        assert_same(ops.sort(x, axis, out=x), expected)


@pytest.mark.cover(at_most=0)
@for_each(
    "shape, axis, k",
    [((3, 30), 1, 30), ((2, 9001), 1, 7), ((2500, 2), 0, 400), ((40_001,), 0, 150)],
)
def test_topk(device, shape, axis, k):
    x = np.random.default_rng(k).integers(-300, 300, shape).astype(np.float32)
    x.flat[[5, -1]], x.flat[9] = np.nan, np.inf
    expected = np.argsort(np.nan_to_num(-x, nan=-np.inf), axis, kind="stable").take(range(k), axis)
    values, positions = ops.topk(x, k, axis)
    assert_same(positions, expected)
    assert_same(values, np.take_along_axis(x, expected, axis))


@pytest.mark.cover(at_most=0)
@for_each("dtype", [np.bool_, np.int8, np.int64, bfloat16])
def test_topk_among_ties(quick_device, dtype):
    for length in 100, 8192, 20_001:
        x = small(2, length).astype(dtype)
        x[1] = np.iinfo(dtype).min if x.dtype.kind == "i" else 0  # which has the padding's key
        assert_same(ops.topk(x, 9)[1], order(x, 1, True)[:, :9])


def test_a_quick_case_of_each_kernel():
    with cl.device("sim"):
        x = mixed((4200,), np.int8)
        assert_same(ops.argsort(x), order(x, 0, False))
    with cl.device("cpu"):
        x = mixed((1500,), np.float16)
        x[np.isnan(x)] = -0.0
        assert_same(ops.topk(x, 20)[1], order(x, 0, True)[:20])


def test_empty_arrays_and_bad_calls(quick_device):
    x = small(0, 3)
    assert ops.sort(x).shape == ops.argsort(x, 0).shape == (0, 3)
    assert ops.topk(small(2, 3), 0)[1].shape == (2, 0)
    for words, call in [
        ("`k` is 4", lambda: ops.topk(x, 4)),
        ("`x` is c64", lambda: ops.sort(x * 1j)),
        ("`descending`", lambda: ops.sort(x, 0, "up")),
        ("a pair", lambda: ops.topk(x, 1, out=x)),
    ]:
        with pytest.raises(cl.ArgumentError, match=words):
            call()
