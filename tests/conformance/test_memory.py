"""Shared memory belongs to a cube, and local memory to a unit."""

import numpy as np
import pytest

import cubelet as cl

from .support import (
    TYPES,
    assert_same,
    counting,
    edge_values,
    faults,
    for_each,
    i32,
    poisoned,
    refused,
    store,
)


@for_each("dtype", TYPES)
def test_units_exchange_values_through_shared_memory(dtype):
    @cl.kernel
    def mirror(x: cl.Tensor, out: cl.Tensor):
        staged = cl.shared(cl.CUBE_DIM, x.dtype)
        staged[cl.UNIT_POS] = x[cl.CUBE_POS, cl.UNIT_POS]
        cl.sync_cube()
        out[cl.CUBE_POS, cl.UNIT_POS] = staged[::-1][cl.UNIT_POS]

    x, out = np.resize(edge_values(dtype), (3, 70)), poisoned((3, 70), dtype)
    mirror[3, 70](x, out)
    assert_same(out, x[:, ::-1])


def test_shared_memory_is_a_tensor():
    @cl.kernel
    def transpose(x: cl.Tensor, out: cl.Tensor, sums: cl.Tensor):
        tile = cl.shared((4, 8), cl.i32)
        assert (tile.shape, tile.ndim, tile.size, len(tile)) == ((4, 8), 2, 32, 4)
        i, j = cl.UNIT_POS_Y, cl.UNIT_POS_X
        tile[i][j] = x[i, j]
        cl.sync_cube()
        out.flat[cl.UNIT_POS] = tile.T.flat[cl.UNIT_POS]
        if j < 2:
            sums[i, j] = tile.lines(4)[i, j].sum()

    x, out, sums = counting(4, 8), poisoned((8, 4)), poisoned((4, 2))
    transpose[1, (8, 4)](x, out, sums)
    assert_same(out, x.T)
    assert_same(sums, x.reshape(4, 2, 4).sum(axis=2))


def test_allocations_are_filled_and_do_not_overlap():
    @cl.func
    def allocate(dtype, value):
        return cl.shared(7, dtype, fill=value)

    @cl.kernel
    def filled(out: cl.Tensor):
        cube = cl.CUBE_POS
        buffers = allocate(cl.i8, -7), allocate(cl.i64, 2**40), allocate(cl.i8, cube)
        cl.sync_cube()
        for k in range(cl.UNIT_POS, 7, cl.CUBE_DIM):
            store(out[cube, k], *[buffer[k] for buffer in buffers])

    out = poisoned((2, 7, 3), np.int64)
    filled[2, 3](out)
    assert out.tolist() == [[[-7, 2**40, cube]] * 7 for cube in range(2)]


def test_a_barrier_reduction_over_thousands_of_cubes_is_exact():
    @cl.kernel
    def row_sums(x: cl.Tensor, out: cl.Tensor):
        unit, partial = cl.UNIT_POS, cl.shared(cl.CUBE_DIM, cl.i32)
        partial[unit] = x[cl.CUBE_POS, unit]
        stride = cl.CUBE_DIM // 2
        while stride > 0:
            cl.sync_cube()
            if unit < stride:
                partial[unit] += partial[unit + stride]
            stride //= 2
        if unit == 0:
            out[cl.CUBE_POS] = partial[0]

    x, out = np.random.default_rng(0).integers(-999, 999, (2000, 64), np.int32), poisoned(2000)
    row_sums[2000, 64](x, out)
    assert_same(out, x.sum(axis=1))


@cl.kernel
def checksum(out: cl.Tensor, words: cl.Const[int]):
    staged = cl.shared(words, cl.i32)
    for k in range(cl.UNIT_POS, words, cl.CUBE_DIM):
        staged[k] = k
    cl.sync_cube()
    total = 0
    for value in staged[::-1][cl.UNIT_POS :: cl.CUBE_DIM]:
        total += value
    out[cl.UNIT_POS] = total


def test_shared_memory_past_48_kilobytes_needs_no_opt_in():
    words, out = 64 * 1024 // 4, poisoned(256)
    if 4 * words <= cl.target().max_shared_bytes:
        checksum[1, 256](out, words)
        assert_same(out, np.arange(words)[::-1].reshape(-1, 256).sum(axis=0))
    else:
        with pytest.raises(cl.UnsupportedError, match="shared"):
            checksum[1, 256](out, words)


def test_more_shared_memory_than_the_target_has_is_unsupported():
    with pytest.raises(cl.UnsupportedError, match="shared"):
        checksum[1, 256](poisoned(256), cl.target().max_shared_bytes // 4 + 1)


def test_local_memory_is_private_and_takes_run_time_indices():
    @cl.kernel
    def histograms(x: cl.Tensor, out: cl.Tensor):
        counts = cl.local((2, 3), cl.i32, fill=0)
        for value in x[cl.ABSOLUTE_POS]:
            counts[value // 3, value % 3] += 1
        for k in range(counts.size):
            out[cl.ABSOLUTE_POS, k] = counts.flat[k]

    x, out = np.random.default_rng(0).integers(0, 6, (70, 20), np.int32), poisoned((70, 6))
    histograms.over(70)(x, out)
    assert_same(out, [np.bincount(row, minlength=6) for row in x])


def test_local_memory_is_filled_each_time_it_is_allocated():
    @cl.kernel
    def refill(out: cl.Tensor):
        for k in range(len(out)):
            scratch = cl.local(2, cl.u8, fill=250 + k)
            scratch[k % 2] += 4
            store(out[k], scratch[0], scratch[1])

    out = poisoned((3, 2))
    refill[1, 1](out)
    assert out.tolist() == [[254, 250], [251, 255], [0, 252]]


@for_each("allocate", [cl.shared, cl.local])
def test_allocations_are_bounds_checked(allocate):
    @cl.kernel
    def overrun(out: cl.Tensor, i):
        first, second = allocate(4, cl.i32, fill=1), allocate(4, cl.i32, fill=2)
        first[i] = 9  # here
        store(out, first[3], second[0])

    out = poisoned(2)
    with faults("index 4", "shape (4,)"):
        overrun[1, 1](out, 4)
    assert out.tolist() == [1, 2]


@for_each("allocate", [cl.shared, cl.local])
def test_a_run_time_shape_is_refused(allocate):
    @cl.kernel
    def stage(x: cl.Tensor):
        staged = allocate(len(x), cl.i32, fill=0)  # here
        x[0] = staged[0]

    with refused("compile.time"):
        stage[1, 1](i32(1))
