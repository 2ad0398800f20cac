"""`cl.Array`, and PyTorch's tensors."""

import gc

import numpy as np
import pytest
import torch

import cubelet as cl
from cubelet import ops

from .conformance.support import TYPES, assert_same, bfloat16, counting, for_each


@cl.kernel
def add(x: cl.Tensor, amount):
    x.flat[cl.ABSOLUTE_POS] += amount


@cl.kernel
def copy(source: cl.Tensor, destination: cl.Tensor):
    destination[cl.ABSOLUTE_POS] = source[cl.ABSOLUTE_POS]


@for_each("dtype", TYPES)
def test_values_survive_a_round_trip(device, dtype):
    values = counting(3, 4, dtype=dtype).T
    array = cl.asarray(values)
    assert (array.shape, array.dtype, array.device) == ((4, 3), TYPES[dtype], device)
    assert_same(array.numpy(), values)
    assert_same(array.to("sim").numpy(), values)
    assert_same(cl.zeros((2, 3), dtype).numpy(), np.zeros((2, 3), dtype))


@for_each(
    "view",
    [
        lambda x: x[1],
        lambda x: x[::-1, 1::2],
        lambda x: x.T[None],
        lambda x: x.reshape(2, 6)[1, 2, ...],
    ],
)
def test_a_view_shares_memory_and_keeps_it_alive(device, view):
    expected, array = counting(3, 4), cl.asarray(counting(3, 4))
    view(expected)[...] += 100
    part = view(array)
    add.over(part.size)(part, 100)
    assert_same(array.numpy(), expected)
    del array
    gc.collect()
    assert_same(part.numpy(), view(expected))


def test_what_would_need_a_copy_is_refused(device):
    array = cl.zeros((3, 4))
    for attempt in lambda: array[[0, 1]], lambda: array.T.reshape(12), lambda: cl.empty((2, -1)):
        with pytest.raises(cl.ArgumentError):
            attempt()
    with pytest.raises(cl.OutOfMemoryError):
        cl.empty(2**50, cl.u8)


@for_each("dtype", [np.float32, bfloat16, np.bool_, np.int16])
def test_dlpack_shares_memory(device, dtype):
    array = cl.asarray(counting(4, 6, dtype=dtype))
    if device.target.is_shader:
        with pytest.raises(BufferError, match="only kernels"):
            torch.from_dlpack(array)
        return
    tensor = torch.from_dlpack(array[1:, ::2])
    assert tensor.tolist() == counting(4, 6, dtype=dtype)[1:, ::2].tolist()
    tensor.zero_()
    assert not array.numpy()[1:, ::2].any()


def test_arrays_on_different_devices_do_not_mix():
    here, there = cl.zeros(4, device="sim"), cl.zeros(4, device="sim:sm_80")
    with pytest.raises(cl.ArgumentError, match=r"`destination`.*sim:sm_80"):
        copy.over(4)(here, there)
    with pytest.raises(cl.ArgumentError, match=r"`source`.*the host"):
        copy.over(4)(np.ones(4), there)


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    with torch.device(request.param):
        yield request.param


def test_a_tensor_is_written_in_place_and_its_version_grows(place):
    source, destination = (
        torch.arange(4.0, requires_grad=True),
        torch.zeros(8, dtype=torch.bfloat16),
    )
    for _ in range(3):
        versions = source._version, destination._version
        copy.over(4)(source, destination[::2])
        assert source._version == versions[0] and destination._version > versions[1]
    assert destination.tolist() == [0, 0, 1, 0, 2, 0, 3, 0]


def test_tensors_that_are_not_plain_memory_are_refused(place):
    out = torch.zeros(4)
    copy.over(4)(torch.ones(4), out)
    for odd in torch.ones(4).to_sparse(), torch.ones(4)._neg_view(), torch.ones(4, device="meta"):
        with pytest.raises(cl.ArgumentError, match="`source`"):
            copy.over(4)(odd, out)


def test_matmul_gives_a_tensor_and_leaves_autograd_alone(place):
    a = torch.randint(-2, 3, (16, 16)).bfloat16().requires_grad_()
    with torch.no_grad():
        result = ops.matmul(a, a.T)
        assert result.device == a.device and torch.equal(result, a @ a.T)
    with pytest.raises(cl.ArgumentError, match=r"`a` requires grad.*cubelet\.torch"):
        ops.matmul(a, a.T)


def test_a_launch_uses_the_current_stream(cuda):
    x = torch.zeros(8, device="cuda")
    add.over(8)(x, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add.over(8)(x, 1)
    for _ in range(3):
        graph.replay()
    assert x.tolist() == [3] * 8


def test_a_gpu_tensor_does_not_mix_with_a_host_array(cuda):
    with pytest.raises(cl.ArgumentError, match="`destination`"):
        copy.over(4)(torch.ones(4, device="cuda"), np.zeros(4))


def test_a_fault_on_the_gpu_is_raised_by_a_later_call(cuda):
    x = torch.zeros(4, device="cuda")
    with pytest.raises(cl.KernelError, match="index 4"):
        add.over(5)(x, 1)
        cl.synchronize()
    add.over(4)(x, 1)
    assert x.tolist() == [2] * 4
