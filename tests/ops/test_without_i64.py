"""Positions and counts on a device with no 64-bit types, as a browser's is."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubelet as cl
from cubelet import ops
from cubelet.backends.webgpu.device import WebGpuDevice
from tests.devices import open_or_skip

pytestmark = pytest.mark.cover(at_most=0)


@pytest.fixture(scope="module", autouse=True)
def narrow_device():
    open_or_skip("webgpu")
    device = WebGpuDevice(0)
    types = frozenset(type for type in device.target.native_types if type.bits < 64)
    device.target = dataclasses.replace(device.target, native_types=types, plane_dim=1)
    with device:
        yield
        device.synchronize()


def numbers(length):
    return np.random.default_rng(length).integers(0, 5000, length).astype(np.float32)


def assert_positions(found, expected):
    assert found.dtype == np.int32
    assert_array_equal(found, expected)


@pytest.mark.parametrize("length", [20, 300_000])
def test_searches_and_sorts(length):
    x = numbers(length)
    assert_positions(ops.argmax(x), x.argmax())
    assert_positions(ops.argsort(x), x.argsort(stable=True))


@pytest.mark.parametrize(("length", "k"), [(20, 3), (20_000, 5), (20_000, 2000), (9000, 4400)])
def test_topk(length, k):
    x = numbers(length)
    assert_positions(ops.topk(x, k)[1], (-x).argsort(stable=True)[:k])


def test_counts():
    x = numbers(5000)
    bins = x.astype(np.int32) % 7
    assert_positions(ops.bincount(bins, length=7), np.bincount(bins))
    assert_array_equal(ops.bincount(bins, x, length=7), np.bincount(bins, x))
    assert_array_equal(ops.compress(bins == 3, x), x[bins == 3])


def test_a_sum_of_integers_is_not_narrowed_unasked():
    x = np.int32([2**31 - 1, 2])
    with pytest.raises(cl.UnsupportedError, match="has no i64"):
        ops.sum(x)
    assert ops.sum(x, dtype=cl.i32) == 1 - 2**31
