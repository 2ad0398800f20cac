"""A stray load gives 0, a stray store is dropped, the unit goes on, and the launch raises."""

import numpy as np
import pytest

import cubelet as cl

from .support import POISON, counting, faults, for_each, guarded, i32, poisoned


@for_each("i", [4, 5, -1, 10**6])
def test_a_stray_load_gives_zero(i):
    @cl.kernel
    def peek(x: cl.Tensor, i, out: cl.Tensor):
        out[0] = x[i] + 7  # here
        out[1] = x[0]

    out = poisoned(2)
    with faults("peek", f"index {i}", "shape (4,)"):
        peek[1, 1](counting(12)[4:8], i, out)
    assert out.tolist() == [7, 5]


@for_each("i, j", [(5, 7), (4, 0), (0, 7), (1, -1), (-1, 0)])
def test_a_stray_store_is_dropped_even_if_its_offset_is_inside_the_tensor(i, j):
    @cl.kernel
    def poke(out: cl.Tensor, i, j):
        out[i, j] = 1  # here
        out[3, 6] = 2

    out = poisoned((4, 7))
    with faults("poke", f"index ({i}, {j})", "shape (4, 7)"):
        poke[1, 1](out, i, j)
    assert out.ravel().tolist() == [POISON] * 27 + [2]


def test_the_units_that_stay_in_bounds_finish_their_work():
    @cl.kernel
    def number(out: cl.Tensor):
        out[cl.ABSOLUTE_POS] = cl.ABSOLUTE_POS  # here

    # Far more faults than any buffer of records would hold.
    with guarded(100) as out, faults("shape (100,)"):
        number[100, 256](out)
    assert out.tolist() == list(range(100))


@for_each("index", [np.int64(2**32 + 1), np.uint32(2**32 - 1), np.uint64(2**64 - 1), np.int8(-1)])
def test_an_index_is_not_wrapped_into_range(index):
    @cl.kernel
    def peek(x: cl.Tensor, i, out: cl.Tensor):
        out[0] = x[i]  # here

    out = poisoned(1)
    with faults():
        peek[1, 1](counting(300), index, out)
    assert out[0] == 0


@for_each(
    "load",
    [
        pytest.param(lambda x, n: x[0][n], id="row"),
        pytest.param(lambda x, n: x[0, 1:3][n - 2], id="slice"),
        pytest.param(lambda x, n: x[n:][0, 0], id="empty slice"),
        pytest.param(lambda x, n: x[n][0], id="missing row"),
        pytest.param(lambda x, n: x.T[0, n - 1], id="transpose"),
        pytest.param(lambda x, n: x.flat[3 * n], id="flat"),
        pytest.param(lambda x, n: x[0, -5], id="negative literal"),
    ],
)
def test_a_view_has_bounds_of_its_own(load):
    @cl.kernel
    def peek(x: cl.Tensor, n, out: cl.Tensor):
        out[0] = load(x, n)

    out = poisoned(1)
    with pytest.raises(cl.KernelError, match="peek"):
        peek[1, 1](counting(8, 4)[1:4], 4, out)
    assert out[0] == 0


def test_an_empty_tensor_has_no_element_to_load():
    @cl.kernel
    def peek(x: cl.Tensor, out: cl.Tensor):
        out[0] = x[0]  # here

    out = poisoned(1)
    with faults("index 0", "shape (0,)"):
        peek[1, 1](i32(), out)
    assert out[0] == 0


def test_select_evaluates_the_side_it_does_not_choose():
    @cl.kernel
    def peek(x: cl.Tensor, i):
        x[0] = cl.select(i < len(x), x[i], -1)  # here

    x = i32(1, 2)
    with faults("index 2"):
        peek[1, 1](x, 2)
    assert x.tolist() == [-1, 2]


def test_a_fault_names_the_line_inside_a_function_and_does_not_linger():
    @cl.func
    def fetch(x, i):
        return x[i]  # here

    @cl.kernel
    def peek(x: cl.Tensor, i):
        x[0] = fetch(x, i)

    x = i32(1, 2)
    with faults("peek"):
        peek[1, 1](x, 2)
    peek[1, 1](x, 1)
    assert x.tolist() == [2, 2]


@cl.kernel(checked=False)
def unchecked_shift(x: cl.Tensor, out: cl.Tensor):
    i = cl.ABSOLUTE_POS
    out[i] = x.get(i - 1, 0) + x[-1] + len(x[i:99])


def test_unchecked_kernels_keep_get_clamping_and_negative_literals():
    with guarded(3) as out:
        unchecked_shift.over(3)(i32(10, 20, 300), out)
    assert out.tolist() == [303, 312, 321]


def test_the_simulator_checks_unchecked_kernels_too():
    with cl.device("sim"), pytest.raises(cl.KernelError, match="unchecked_shift"):
        unchecked_shift.over(4)(i32(10, 20, 300), poisoned(3))


def test_a_long_run_of_checks_still_names_its_first_fault():
    @cl.kernel
    def many(x, y):
        for n in cl.unroll(range(80)):
            x[n] = 1
            y[2 * n] = 1  # here

    with faults("index 140", "`y`"):
        many[1, 1](poisoned(80), poisoned(139))
