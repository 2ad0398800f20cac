"""`ops.grouped_matmul` on lists whose products differ only in their rows."""

import logging

import numpy as np
import pytest

import cubelet as cl
from cubelet import ops

from ..conformance.support import for_each
from ..devices import not_simulated
from .support import product, small

pytestmark = pytest.mark.cover("cases")

CONSECUTIVE = slice(0, 130), slice(130, 130), slice(130, 135), slice(135, 136)
SCATTERED = slice(200, 330), slice(0, 0), slice(20, 10, -2), slice(9, 10)


def check(rows, chosen, dtype, order, columns=slice(None), n=72, k=80):
    """Members are views of one allocation, so any device spans them. Gives the kernels' names."""
    x, bias = small(400, k * (columns.step or 1), dtype=dtype), small(7, n, dtype=dtype)
    w = small(7, k, n, dtype=dtype).transpose(order).copy()
    lefts, rights, biases = cl.asarray(x), cl.asarray(w).transpose(order), cl.asarray(bias)
    with cl.profile() as span:
        results = ops.grouped_matmul(
            [lefts[own, columns] for own in rows],
            [rights[index] for index in chosen],
            bias=[biases[index] for index in chosen],
            alpha=2,
        )
    for result, own, index in zip(results, rows, chosen, strict=True):
        expected = 2 * product(x[own, columns], w.transpose(order)[index]) + bias[index]
        assert np.array_equal(result.numpy(), expected)
    return {kernel.name for kernel in span.kernels}


def test_consecutive_members_are_used_where_they_lie(quick_device):
    kernels = check(CONSECUTIVE, range(4), np.float32, (0, 1, 2))
    assert kernels == {"_store_numbers", "prepare_groups", "matmul"}


@pytest.mark.cover(at_most=0)
@not_simulated  # the simulator keeps allocations apart
def test_many_members_lie_far_apart(quick_device):
    far = np.zeros((2**18, 8), np.float32)[:3]  # so large that the system maps it elsewhere
    a, b = [far, *(small(n % 5, 8) for n in range(69))], small(70, 8, 4)
    results = ops.grouped_matmul(
        [*map(cl.view if quick_device.uses_host_memory else cl.asarray, a)], [*cl.asarray(b)]
    )
    assert all(np.array_equal(y.numpy(), x @ w) for y, x, w in zip(results, a, b, strict=True))


@pytest.mark.cover(at_most=1)
@for_each("columns", [slice(None), slice(1, None, 2)])
def test_scattered_rows_are_joined(quick_device, columns):
    assert "_join_rows" in check(SCATTERED, range(4), np.float32, (0, 2, 1), columns, k=24)


@pytest.mark.cover(at_most=0)
@for_each(
    "dtype, n, k",
    [(np.float16, 72, 80), (np.float16, 9, 7), (np.float32, 1, 33), (np.int8, 32, 48)],
)
@for_each("order", [(0, 1, 2), (0, 2, 1)])
def test_experts_lie_anywhere(product_device, dtype, n, k, order):
    assert "matmul" in check(SCATTERED, [5, 0, 0, 3], dtype, order, n=n, k=k)


@pytest.mark.cover(at_most=0)
@for_each("order", [(0, 1, 2), (0, 2, 1)])
def test_the_copy_engine_picks_experts(hopper, order, caplog):
    with caplog.at_level(logging.INFO, "cubelet.plan"):
        assert "prepare_groups" in check(
            CONSECUTIVE, [5, 0, 1, 3], np.float16, order, n=256, k=1024
        )
    assert "group_mma" in caplog.text


@pytest.mark.cover(at_most=1)
def test_one_column_sums_all_of_an_odd_k_whatever_scratch_memory_held(product_device):
    x, w, bias = small(136, 33), small(4, 33, 1), small(4, 1)
    stale = [cl.asarray(np.full(40, 0x3C00BC00, np.int32)) for _ in range(16)]
    stale.clear()
    ends = np.array([130, 130, 135, 136])
    result = ops.grouped_matmul(x, w, offsets=ends, bias=bias, algorithm="matvec")
    assert np.array_equal(result[130:135], product(x[130:135], w[2]) + bias[2])


@not_simulated  # the simulator keeps allocations apart
def test_tensors_give_tensors_and_are_read_anew_each_time(quick_device):
    torch = pytest.importorskip("torch")
    place = "cpu" if quick_device.uses_host_memory else "cuda"
    w = torch.from_numpy(small(3, 8, 16)).to(place)
    for counts in [2, 0, 5], [1, 6, 0], [1, 6, 0]:
        a = [torch.from_numpy(small(count, 8)).to(place) for count in counts]
        for result, x, y in zip(ops.grouped_matmul(a, [*w]), a, w, strict=True):
            assert torch.equal(result, x @ y)
    negated = torch.ones(6, 8, dtype=torch.complex64, device=place).conj().imag
    for member in a[1].clone().requires_grad_(), a[1].double(), negated:
        with pytest.raises(cl.ArgumentError, match=r"argument `a\[1\]`"):
            ops.grouped_matmul([a[0], member, a[2]], [*w])


@for_each("options", [{"epilogue": lambda x: (x, 2 * x)}, {"out_dtype": (cl.f32,)}])
def test_lists_refuse_several_outputs(options):
    a, b = small(9, 8), small(2, 8, 4)
    with cl.device("cpu"), pytest.raises(cl.ArgumentError, match="`out"):
        ops.grouped_matmul([a[:4], a[4:]], [*b], **options)


def test_layouts_place_each_array_in_the_span():
    whole = np.zeros((6, 10), np.float32)
    with cl.device("cpu"):
        memory, *tables = cl.span_layouts([whole[4:, 1:4], whole[:0], whole[2:0:-1, ::2]])
        assert (memory.address, memory.shape) == (whole[1].ctypes.data, (44,))
        assert tables[:2] == [(31, 0, 10), ((2, 3), (0, 10), (2, 5))] and tables[2][2] == (-10, 2)
        for unlike in whole[0], whole.view(np.int32), cl.view(whole), 3:
            assert cl.span_layouts([whole, unlike]) is None
