"""`cumsum`, `scan` and `reduce` against NumPy and CPython."""

import functools
import itertools

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops
from cubelet.ops.bands import BandTiling
from cubelet.ops.reductions.rules import Ordered
from cubelet.ops.scans import lookback

from ..conformance.support import assert_same, bfloat16, for_each, guarded
from ..devices import needs_f64, not_simulated
from .support import random_shape, scattered, small

pytestmark = pytest.mark.cover("cases", at_most=1)


def composed(f, g):
    """Of maps `x -> a * x + b` on 16 bits, each packed in a word. It does not commute."""
    return ((f >> 16) * (g >> 16) & 0xFFFF) << 16 | (f & 0xFFFF) * (g >> 16) + g & 0xFFFF


def maps(*shape):
    return np.random.default_rng(shape).integers(2**32, size=shape, dtype=np.uint32) | 1 << 16


def accumulated(x, axis):
    def along(row):
        return np.uint32([*itertools.accumulate(row.tolist(), composed)])

    return np.apply_along_axis(along, axis, x)


@pytest.mark.cover(at_most=0)
@for_each("shape, axis", [((50, 33), 1), ((700, 70), 0), ((2, 41000), 1), ((300_000,), 0)])
def test_a_function_that_does_not_commute(device, shape, axis):
    x = maps(*shape)
    expected = accumulated(x, axis)
    assert_same(ops.scan(composed, x, axis), expected)
    assert_same(ops.reduce(composed, x, axis), expected.take(-1, axis))


@pytest.mark.cover(at_most=0)
@for_each("seed", range(4))
def test_any_axis_and_strides(quick_device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(3):
        x = scattered(rng, small(*random_shape(rng)))
        axis = rng.choice([None, *range(x.ndim)])
        expected = np.cumsum(x, axis)
        with guarded(*expected.shape, dtype=np.float32) as out:
            assert_same(ops.cumsum(x, axis, out=out) + 0, expected + 0)


@pytest.mark.cover(at_most=0)
@needs_f64
@for_each("dtype", [np.bool_, np.uint8, bfloat16, np.float64, np.complex64])
def test_the_types_of_sums(device, dtype):
    x = small(40_000, low=0).astype(dtype)
    expected = np.cumsum(x, dtype=np.float32).astype(dtype) if dtype is bfloat16 else np.cumsum(x)
    found = ops.cumsum(x)
    assert found.dtype == expected.dtype
    assert_same(found, expected)


def test_cubes_look_back_in_order():
    x = maps(33_000)
    with cl.device("sim"):
        assert_same(ops.scan(composed, x), accumulated(x, 0))


@pytest.mark.cover(at_most=0)
def test_a_tree_of_three_levels():
    """Tiny tiles stand for a row of millions."""
    x = maps(1, 8 * 1060)
    with cl.device("sim"):
        source, out = cl.view(x), cl.view(np.empty_like(x))
        lookback.scan(source, out, Ordered(composed, cl.u32), BandTiling.with_shape(source, 1, 8))
        assert_same(out.numpy(), accumulated(x, 1))


def test_in_place_and_overlapping(quick_device):
    x = small(40_000)
    expected = np.cumsum(np.cumsum(np.float64(x))[::-1] > 0)
    ops.cumsum(x, out=x)
    x[:] = x > 0
    assert_same(ops.cumsum(x[::-1], out=x), expected)


@pytest.mark.cover(at_most=0)
@not_simulated
def test_long_sums_are_accurate_and_repeat(quick_device):
    x = np.random.default_rng(0).random(9_000_000, np.float32)
    found = ops.cumsum(x)
    np.testing.assert_allclose(found[::101], np.cumsum(x, dtype=np.float64)[::101], 3e-6)
    assert (ops.cumsum(x) == found).all()


def test_an_initial_value_and_several_axes(quick_device):
    x = maps(3, 4, 5)
    expected = [functools.reduce(composed, x[:, n].ravel().tolist(), 0x30007) for n in range(4)]
    found = ops.reduce(composed, x, (2, 0), keepdims=True, initial=0x30007)
    assert_same(found, np.uint32(expected).reshape(1, 4, 1))
    assert ops.reduce(composed, x[:0, 0], 0, initial=7).tolist() == [7] * 5


@pytest.mark.cover(at_most=0)
@for_each("seed", range(4))
def test_reducing_any_axes_and_strides_in_order(quick_device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(3):
        x = scattered(rng, maps(*random_shape(rng, 20_000)))
        axes = [n for n in range(x.ndim) if rng.random() < 0.6]
        rows = np.moveaxis(x, axes, range(-len(axes), 0))
        rows = rows.reshape(*rows.shape[: x.ndim - len(axes)], -1)
        assert_same(ops.reduce(composed, x, axes), accumulated(rows, -1)[..., -1])


@pytest.mark.cover(at_most=0)
@for_each("dtype", [np.bool_, np.uint8, bfloat16, np.float32])
def test_a_function_never_meets_padding(device, dtype):
    @cl.func
    def later(a, b):
        assert a != 0 and b != 0
        return b

    x = (small(3, 1100, low=0) + 1).astype(dtype)
    for axis in 0, 1:
        assert_same(ops.reduce(later, x, axis), x.take(-1, axis))


def test_empty_arrays_and_bad_calls():
    x = small(0, 3)
    assert ops.cumsum(x, 1).shape == (0, 3) and ops.scan(max, x).shape == (0,)
    for words, call in [
        ("needs `initial`", lambda: ops.reduce(max, x, 0)),
        ("`initial` is 'a'", lambda: ops.reduce(max, x, 0, initial="a")),
        ("`f` is an array", lambda: ops.scan(x, x)),
        ("`axis` is 2", lambda: ops.cumsum(x, 2)),
        ("cannot hold c64", lambda: ops.scan(max, x * 1j, dtype=cl.f32)),
    ]:
        with pytest.raises(cl.ArgumentError, match=words):
            call()
