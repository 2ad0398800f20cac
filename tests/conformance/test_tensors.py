"""Tensors index like NumPy arrays, whatever their strides."""

import numpy as np
import pytest

import cubelet as cl

from .support import (
    INTEGERS,
    POISON,
    TYPES,
    assert_same,
    counting,
    edge_values,
    for_each,
    guarded,
    i32,
    poisoned,
    refused,
    store,
)

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "padded": lambda x: x[1:5, 1:6],
    "strided": lambda x: x[::2, 1::3],
    "one row": lambda x: x[2:3],
    "one column": lambda x: x[:, 3:4],
}


@cl.kernel
def copy_matrix(x: cl.Tensor, out: cl.Tensor):
    out[cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X] = x[cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X]


@cl.kernel
def copy_flat(x: cl.Tensor, out: cl.Tensor):
    for i in range(cl.UNIT_POS, x.size, cl.CUBE_DIM):
        out.flat[i] = x.flat[i]


@for_each("dtype", TYPES)
def test_neighbouring_stores_do_not_disturb_each_other(dtype):
    x = np.resize(edge_values(dtype), (3, 37))
    with guarded(3, 37, dtype=dtype) as out:
        copy_flat[1, 64](x, out)
    assert_same(out, x)


@for_each("layout", LAYOUTS)
def test_loads_follow_strides(layout):
    x = LAYOUTS[layout](counting(6, 8))
    by_index, by_flat = poisoned(x.shape), poisoned(x.size)
    copy_matrix[1, x.shape[::-1]](x, by_index)
    copy_flat[1, 64](x, by_flat)
    assert_same(by_index, x)
    assert_same(by_flat, x.ravel())


@for_each("layout", LAYOUTS)
def test_stores_follow_strides_and_leave_the_gaps_alone(layout):
    whole, expected = poisoned((6, 8)), poisoned((6, 8))
    out = LAYOUTS[layout](whole)
    x = counting(*out.shape)
    copy_flat[1, 64](x, out)
    LAYOUTS[layout](expected)[...] = x
    assert_same(whole, expected)


@for_each("base_shape", [(), (5,), (3, 1), (2, 1, 5)])
def test_broadcast_inputs(base_shape):
    x, out = np.broadcast_to(counting(*base_shape), (2, 3, 5)), poisoned(30)
    copy_flat[1, 64](x, out)
    assert_same(out, x.ravel())


def test_attributes():
    @cl.kernel
    def describe(x: cl.Tensor, out: cl.Tensor):
        assert x.dtype == x[0].dtype == x[0, 0, 0].dtype == cl.i16
        store(out, *x.shape, x.shape[-1], x.ndim, x.size, len(x), x[0].ndim, x[0].size, *x.T.shape)

    out = poisoned(12)
    describe[1, 1](counting(2, 3, 5, dtype=np.int16), out)
    assert out.tolist() == [2, 3, 5, 5, 3, 30, 2, 2, 15, 5, 3, 2]


@pytest.mark.cover("cases")
def test_views_select_what_numpy_selects():
    def views(x, k):
        rows = x[k], x[-1], x[k][1], x[k, -2], x[:, k], x[k, :, 0], x.T, x[k].T[1:]
        slices = x[1:], x[:-1], x[k:99], x[-99:k], x[2:k], x[:, k : k + 2, ::2]
        steps = x[::-1], x[k::-1, ::-2], x[99:0:-1], x[:, 1::2][::-1, :, k:4:3]
        return rows + slices + steps

    @cl.kernel
    def gather(x: cl.Tensor, k, sizes: cl.Tensor, out: cl.Tensor):
        for row, view in enumerate(views(x, k)):
            sizes[row] = view.size
            for i in range(view.size):
                out[row, i] = view.flat[i]

    x = counting(3, 4, 5)
    expected = [view.ravel().tolist() for view in views(x, 1)]
    sizes, out = poisoned(len(expected)), poisoned((len(expected), x.size))
    gather[1, 1](x, 1, sizes, out)
    assert [row[:size].tolist() for row, size in zip(out, sizes)] == expected


@for_each("step", [1, 3, -1, -2])
def test_run_time_slice_bounds_are_clamped(step):
    @cl.kernel
    def measure(x: cl.Tensor, out: cl.Tensor):
        start, stop = cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X
        view, digits = x[start:stop:step], 0
        for value in view:
            digits = 10 * digits + value
        store(out[start, stop], len(view), digits)

    x, out = counting(5), poisoned((8, 8, 2))
    measure.over((8, 8))(x, out)
    for start, stop in np.ndindex(8, 8):
        view = x[start:stop:step]
        assert out[start, stop].tolist() == [len(view), int("0" + "".join(map(str, view)))]


def test_stores_through_views_reach_the_argument():
    def scribble(x):
        x[1][2] = -1
        x.T[3, 0] = -2
        x[::-1, 1::2][0, 1] += 100
        x[:, 0].flat[1] = -3
        x[-1, -4] *= 2

    x, expected = counting(3, 4), counting(3, 4)
    cl.kernel(scribble)[1, 1](x)
    scribble(expected)
    assert_same(x, expected)


def test_any_integer_type_may_index():
    @cl.kernel
    def gather(x: cl.Tensor, positions: cl.Tensor, out: cl.Tensor):
        store(out, *[x[cast(positions[0]), cast(positions[1])] for cast in INTEGERS.values()])

    # The offset, unlike the indices, does not fit in 16 bits.
    x, out = counting(128, 600), poisoned(8)
    gather[1, 1](x, i32(127, 100), out)
    assert out.tolist() == [x[127, 100]] * 8


def test_get_reads_past_the_edge_without_error():
    @cl.kernel
    def pad(x: cl.Tensor, out: cl.Tensor, row_out: cl.Tensor):
        i, j = cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X
        out[i, j] = x.get((i - 1, j - 1), -7)
        row_out[i, j] = x[0].get(j - 1, i)

    x, out, row_out = counting(2, 3), poisoned((4, 5)), poisoned((4, 5))
    pad.over((5, 4))(x, out, row_out)
    assert_same(out, np.pad(x, 1, constant_values=-7))
    assert row_out.tolist() == [[i, 1, 2, 3, i] for i in range(4)]


def test_zero_dimensional_tensors():
    @cl.kernel
    def bump(x: cl.Tensor):
        assert x.ndim == 0 and x.shape == ()
        x[()] = x[()] + x.flat[0] + x.size

    x = np.array(20, np.int32)
    bump[1, 1](x)
    assert x == 41


@for_each("shape", [(0, 3), (3, 0)])
def test_empty_tensors_leave_nothing_to_do(shape):
    whole = poisoned((3, 3))
    copy_flat[1, 64](np.empty(shape, np.int32), whole[: shape[0], : shape[1]])
    assert (whole == POISON).all()


def test_one_array_may_be_both_input_and_output():
    @cl.kernel
    def square(x: cl.Tensor, out: cl.Tensor):
        out[cl.ABSOLUTE_POS] = x[cl.ABSOLUTE_POS] ** 2

    x = counting(50)
    square.over(50)(x, x)
    assert_same(x, counting(50) ** 2)


@for_each(
    "split",
    [
        pytest.param(lambda x: (x[:4], x[4:]), id="apart"),
        pytest.param(lambda x: (x, x), id="same"),
        pytest.param(lambda x: (x[:-1], x[1:]), id="shifted"),
        pytest.param(lambda x: (x, x[::-1]), id="mirrored"),
        pytest.param(lambda x: (x[::2], x[1::2]), id="interleaved"),
        pytest.param(lambda x: (x, x.view(np.uint8)[::4]), id="retyped"),
    ],
)
def test_overlapping_arguments_act_as_one_memory(split):
    def relay(a, b):
        for i in range(len(a)):
            before = a[i]
            b[i] = before + 1
            a[i] += before

    x, expected = counting(8), counting(8)
    cl.kernel(relay)[1, 1](*split(x))
    relay(*split(expected))
    assert_same(x, expected)


def test_a_read_only_array_may_be_read_but_not_written():
    frozen, out = counting(4), poisoned(4)
    frozen.flags.writeable = False
    copy_flat[1, 64](frozen, out)
    with pytest.raises(cl.ArgumentError, match=r"\bout\b"):
        copy_flat[1, 64](poisoned(4), frozen)
    assert out.tolist() == frozen.tolist() == [1, 2, 3, 4]


@pytest.mark.cover(at_most=1)
def test_offsets_past_two_to_the_31():
    @cl.kernel
    def pick(x: cl.Tensor, row, out: cl.Tensor):
        store(out, x[row, 1], x[row][1], x[row:, 1:][0, 0])

    # Pages of zeros that are never written take no memory.
    x, out = np.zeros((320, 7_864_320), np.uint8)[:, :2], poisoned(3)
    x[319, 1] = 42
    most, limit = cl.device().allocation_limit
    if most < x.base.nbytes:
        with pytest.raises(cl.OutOfMemoryError, match=limit):
            pick[1, 1](x, 319, out)
        return
    if cl.target().backend == "webgpu" and cl.device().most_binding_bytes < 319 * x.strides[0]:
        with pytest.raises(cl.UnsupportedError, match="max-storage-buffer-binding-size"):
            pick[1, 1](x, 319, out)
    else:
        pick[1, 1](x, 319, out)
        assert out.tolist() == [42] * 3


@for_each("index", [(0, 0, 0), 0.5, "first"])
def test_a_malformed_index_is_refused(index):
    @cl.kernel
    def load(x: cl.Tensor):
        x[0, 0] = x[index]  # here

    with refused():
        load[1, 1](counting(2, 2))
