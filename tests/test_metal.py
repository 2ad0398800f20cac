"""Metal: its source and its driver, on a stand-in for Apple's framework."""

import os
import sys

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops
from cubelet.backends import metal as backend
from cubelet.jit import devices

from .conformance.support import bfloat16, counting, for_each
from .devices import open_or_skip
from .ops.convolutions import Case
from .ops.sampler import check_the_rest_of_the_library
from .ops.support import product, small
from .standins import metal
from .test_hip import step
from .test_selftest import assert_passes

READ, WRITE = 1, 2


@pytest.fixture
def gpu(monkeypatch):
    open_or_skip("host:metal")
    with metal.stand_in_device() as device:
        monkeypatch.setitem(devices._opened, "metal:0", device)
        yield device.gpu


@pytest.mark.cover(at_most=0)
def test_selftest(gpu):
    assert "f64" not in assert_passes("--device", "metal:0")


def test_the_rest_of_the_library(gpu):
    check_the_rest_of_the_library()


@for_each("dtype", [np.float16, bfloat16, np.float32])
def test_products_take_simdgroup_matrices(gpu, dtype):
    a = small(72, 80, dtype=dtype)
    assert (ops.matmul(a, a.T) == product(a, a.T)).all()
    assert "simdgroup_multiply_accumulate" in gpu.sources[-1]
    Case((2, 16, 12, 12), (48, 16, 3, 3)).check(dtype, ["fprop"], np.float32, split_k=1)
    assert "simdgroup_multiply_accumulate" in gpu.sources[-1] != gpu.sources[0]


@for_each("code", ["double x;", "long long x;", "float x = 1.5;", "float x = 1e3;", "new int;"])
def test_the_stand_in_refuses_what_metal_lacks(gpu, code):
    source = step.compile(counting(4), 1, target="metal", over=1).source
    options = metal.Options()
    options.is_fast, options.version = False, 1

    def refusal(text):
        try:
            return gpu.newLibraryWithSource_options_error_(text, options, None)[1]
        except AssertionError as error:
            return error

    assert not refusal(source) and refusal(f"{source}void f() {{ {code} }}")


def test_it_is_opened_only_by_name(monkeypatch):
    assert backend.device_names() == []
    monkeypatch.setitem(sys.modules, "Metal", None)
    with pytest.raises(cl.UnsupportedError, match=r"macOS and the extra `cubelet\[metal\]`"):
        backend.device.MetalDevice()
    with pytest.raises(cl.ArgumentError, match="no device 'metal:1'"):
        cl.device("metal:1")


def test_an_older_gpu_is_refused(gpu):
    gpu.family = 1006
    with pytest.raises(cl.UnsupportedError, match=r"M1 or later.*webgpu"):
        metal.stand_in_device(gpu)


def test_launches_are_batched_and_stay_in_order(gpu):
    x, expected, most_waiting = cl.asarray(counting(8)), counting(8), 0
    for k in range(64 * 20):
        step.over(8)(x, k)
        assert gpu.committed, "the GPU is left idle"
        expected, most_waiting = expected * 3 + k, max(most_waiting, len(gpu.committed))
    assert most_waiting == 16
    assert (x.numpy() == expected).all() and not gpu.committed


def test_each_buffer_is_declared_with_its_use(gpu):
    @cl.kernel
    def copy(x, out):
        out[cl.ABSOLUTE_POS] = x[cl.ABSOLUTE_POS]

    x, out = cl.zeros(1 << 24, cl.i32), cl.zeros(1 << 24, cl.i32)
    cl.device().synchronize()
    copy.over(8)(x, out)
    used = {buffer.gpuAddress(): usage for buffer, usage in cl.device()._batches[-1].used}
    places = (cl.device().find(array.address).buffer.gpu_address for array in (x, out))
    assert [used[address] for address in places] == [READ, READ | WRITE]


def test_failures_become_errors(gpu):
    x = cl.asarray(counting(8))
    with pytest.raises(cl.OutOfMemoryError, match="maxBufferLength"):
        cl.empty(metal.MOST_BYTES + 1, cl.u8)
    step.over(8)(x, 0)
    gpu.failure = "it was reset"
    with pytest.raises(cl.Error, match="Metal failed: it was reset"):
        x.numpy()
    gpu.failure, gpu.most_units = None, 512
    with pytest.raises(cl.UnsupportedError, match=r"cubes of 1024 units.*at most 512"):
        step[1, 1024](x, 0)


def test_a_forked_child_is_refused(gpu, monkeypatch):
    x = cl.asarray(counting(8))
    monkeypatch.setattr(os, "getpid", lambda: -1)
    for use in x.numpy, lambda: step.over(8)(x, 0):
        with pytest.raises(cl.UnsupportedError, match="after fork"):
            use()


def test_an_exported_kernel_runs_from_its_source(gpu, tmp_path):
    step.compile(counting(8), 1, target="metal", over=1).save(tmp_path / "step.json")
    assert {path.suffix for path in tmp_path.iterdir()} == {".json", ".metal"}
    cl.load(tmp_path / "step.json").over(8)(x := counting(8), 1)
    assert (x == 3 * counting(8) + 1).all()
