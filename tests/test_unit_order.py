"""How independent units are dealt out: the lanes' axis, scalar loops, and private sums."""

from contextlib import nullcontext

import numpy as np
import pytest

import cubelet as cl

from .devices import open_or_skip

pytestmark = pytest.mark.cover(at_most=2)
REAL = ["cpu", "cpu:avx2", "cuda", "vulkan", "host:gfx942"]


@cl.kernel
def numbered(out, order: cl.Const):
    position = cl.ABSOLUTE_POS_X, cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_Z
    out[tuple(position[axis] for axis in order)] += cl.ABSOLUTE_POS + 1


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("order", [(1, 0), (0, 1), (2, 1, 0), (0, 1, 2), (2, 0, 1)])
def test_each_unit_runs_once_whichever_axis_is_contiguous(name, order):
    for sizes in (1, 1, 1), (33, 9, 5), (2, 300, 3), (1030, 70, 2), (5, 0, 2):
        sizes = sizes[: len(order)]
        expected = (1 + np.arange(np.prod(sizes))).reshape(sizes[::-1]).T.transpose(order)
        out = np.zeros(expected.shape, np.int32)
        with open_or_skip(name):
            numbered.over(sizes)(out, order)
        np.testing.assert_array_equal(out, expected)


def test_lanes_follow_the_contiguous_axis():
    made = numbered.compile(np.zeros((4, 4), np.int32), (0, 1), over=2, target="cpu:avx512")
    assert "gather" not in made.source and "scatter" not in made.source


@cl.kernel
def asks_for_its_cube(out):
    i, j = cl.ABSOLUTE_POS_X, cl.ABSOLUTE_POS_Y
    out[i, j] = cl.CUBE_POS_X * cl.CUBE_DIM_X + cl.UNIT_POS_X - i + cl.CUBE_POS_Y


@pytest.mark.parametrize("name", REAL)
def test_a_kernel_that_names_its_cube_keeps_it(name):
    out = np.full((40, 20), -1, np.int32)
    with open_or_skip(name):
        asks_for_its_cube.over(out.shape)(out)
    assert (out == np.arange(20) // 8).all()


@pytest.mark.parametrize("name", REAL)
def test_a_fault_in_reordered_units_names_its_index(name):
    with open_or_skip(name), pytest.raises(cl.KernelError, match=r"index \(40, 0\) is out"):
        numbered.over((41, 1))(np.zeros((40, 1), np.int32), (0, 1))


@cl.kernel
def segment_sums(starts, places, x, out):
    row, total = cl.ABSOLUTE_POS, 0
    for n in range(starts[row], starts[row + 1]):
        total += x[places[n]]
    out[row] = total


def test_a_loop_that_would_only_diverge_and_gather_is_scalar():
    starts, places = np.int32([0, 3, 3, 4]), np.int32([2, 0, 2, 1])
    x, out = np.int32([1, 10, 100]), np.zeros(3, np.int32)
    segment_sums.over(3)(starts, places, x, out)
    assert out.tolist() == [201, 0, 10]
    made = segment_sums.compile(starts, places, x, out, over=1, target="cpu:avx512")
    assert "gather" not in made.source
    with pytest.raises(cl.KernelError, match="index 2 is out of bounds for `x`"):
        segment_sums.over(3)(starts, places, x[:2], out)


@cl.kernel
def scatter_add(places, weights, sums):
    cl.atomic_add(sums, places[cl.ABSOLUTE_POS], weights[cl.ABSOLUTE_POS])


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float32, np.float64])
@pytest.mark.parametrize("step", [1, -3])
def test_private_sums_reach_near_and_far_elements(dtype, step):
    random = np.random.default_rng(0)
    for count, bins in (1, 1), (1001, 7), (300_001, 100_000):
        places, weights = random.integers(bins, size=count), random.integers(4, size=count)
        sums = np.ones(3 * bins, dtype)[::step][:bins]
        scatter_add.over(count)(places, weights.astype(dtype), sums)
        np.testing.assert_array_equal(sums, 1 + np.bincount(places, weights, bins))


def test_a_private_sum_leaves_the_sign_of_a_zero():
    sums = np.float32([-0.0, -0.0, -0.0])
    scatter_add.over(200)(np.arange(200) % 2, np.float32([0.0, -0.0] * 100), sums)
    assert np.signbit(sums).tolist() == [False, True, True]


@cl.kernel
def adds_then_reads(sums, alias, out):
    cl.atomic_add(sums, cl.ABSOLUTE_POS % 100_000, 5)
    out[cl.ABSOLUTE_POS] = alias[cl.ABSOLUTE_POS]


def test_a_unit_sees_its_own_sum_through_another_argument():
    sums, out = np.zeros(1000, np.int32), np.zeros(1000, np.int32)
    adds_then_reads.over(1000)(sums, sums, out)
    assert (out == 5).all()


@cl.kernel
def in_turn(turn, out):
    while cl.atomic_load(turn, 0) < cl.CUBE_POS:
        pass
    out[cl.CUBE_POS] = cl.CUBE_POS
    cl.atomic_add(turn, 0, 1)


def test_a_sum_that_another_cube_waits_for_is_not_put_off():
    out = np.zeros(50, np.int32)
    in_turn[50, 1](np.zeros(1, np.int32), out)
    assert out.tolist() == list(range(50))


@cl.kernel
def strided(x, out, start, step: cl.Const, least):
    n = cl.ABSOLUTE_POS
    if least <= n:
        out[n] = x[start + step * n] + 1


@pytest.mark.parametrize("name", ["cpu", "cpu:avx2"])
@pytest.mark.parametrize(("start", "step"), [(0, 1), (700, 1), (2500, -1), (3, 3), (4000, -2)])
def test_a_run_of_gangs_ends_where_any_check_would_fail(name, start, step):
    x = np.arange(3001, dtype=np.int32)
    for units, least in (1000, 0), (2999, 300), (5000, 65):
        n = np.arange(units)
        places = start + step * n
        is_inside = (places >= 0) & (places < len(x))
        out = np.full(units + 300, -1, np.int32)
        faults = not is_inside[least:].all()
        with open_or_skip(name), pytest.raises(cl.KernelError) if faults else nullcontext():
            strided.over(units)(x, out, start, step, least)
        expected = np.where(n < least, -1, np.where(is_inside, places, 0) + 1)
        np.testing.assert_array_equal(out, np.append(expected, [-1] * 300))


def test_a_run_of_gangs_ends_where_its_position_wraps():
    @cl.kernel
    def is_positive(first: cl.i32, out):
        out[cl.ABSOLUTE_POS] = first + cl.i32(cl.ABSOLUTE_POS) > 0

    out = np.full(3000, -1, np.int32)
    with cl.device("cpu"):
        is_positive.over(3000)(2**31 - 1000, out)
    assert out.tolist() == [1] * 1000 + [0] * 2000
