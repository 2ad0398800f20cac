"""Plane operations, against NumPy on each plane's slice. A cube's last plane may be short."""

import numpy as np
import pytest

import cubelet as cl

from ..devices import simulated_only
from .support import assert_same, bfloat16, for_each, poisoned, refused, store

pytestmark = pytest.mark.cover("values")  # what a cube size reaches depends on the plane's


@cl.kernel
def on_each_unit(function: cl.Const, x: cl.Tensor, out: cl.Tensor):
    store(out[:, cl.ABSOLUTE_POS], *function(x[cl.ABSOLUTE_POS]))


def assert_planes(function, oracle, cube_dim, dtype=np.int32, out_dtype=None):
    x = np.random.default_rng(cube_dim).choice([-2, -1, 1, 1, 1, 2], (3, cube_dim)).astype(dtype)
    width = cl.target().plane_dim
    planes = [cube[first : first + width] for cube in x for first in range(0, cube_dim, width)]
    rows = [np.broadcast_arrays(plane, *oracle(plane))[1:] for plane in planes]
    expected = np.hstack([[x.astype(out_dtype or dtype) for x in row] for row in rows])
    out = poisoned(expected.shape, expected.dtype)
    on_each_unit[3, cube_dim](function, x.ravel(), out)
    assert_same(out + 0, expected + 0)


CUBE_DIMS = [1, 5, 64, 75]


@pytest.mark.cover(at_most=4)
@for_each("cube_dim", CUBE_DIMS)
@for_each("dtype", [np.int64, np.float32, bfloat16])
def test_reductions_reach_every_lane(cube_dim, dtype):
    assert_planes(
        lambda v: (cl.plane_sum(v), cl.plane_prod(v), cl.plane_min(v), cl.plane_max(v)),
        lambda p: (p.sum(), p.prod(), p.min(), p.max()),
        cube_dim,
        dtype,
    )


@for_each("cube_dim", CUBE_DIMS)
@for_each("dtype", [np.int8, np.float64])
def test_scans(cube_dim, dtype):
    assert_planes(
        lambda v: (cl.plane_inclusive_sum(v), cl.plane_exclusive_sum(v)),
        lambda p: (p.cumsum(), p.cumsum() - p),
        cube_dim,
        dtype,
    )


def test_product_scans():
    assert_planes(
        lambda v: (cl.plane_inclusive_prod(v), cl.plane_exclusive_prod(v)),
        lambda p: (p.cumprod(), p.cumprod() // p),
        40,
        np.int64,
    )


@for_each("cube_dim", CUBE_DIMS)
def test_votes(cube_dim):
    assert_planes(
        lambda v: (
            cl.plane_all(v > -2),
            cl.plane_any(v > 1),
            cl.plane_ballot(v > 0),
            cl.plane_elect(),
        ),
        lambda p: (
            (p > -2).all(),
            (p > 1).any(),
            sum(1 << lane for lane in np.flatnonzero(p > 0).tolist()),
            np.arange(len(p)) == 0,
        ),
        cube_dim,
        out_dtype=np.uint64,
    )


@for_each("cube_dim", CUBE_DIMS)
@for_each("dtype", [np.uint8, np.float16, np.float64])
def test_shuffles_give_ones_own_value_where_there_is_no_such_lane(cube_dim, dtype):
    def oracle(plane):
        lanes = np.arange(len(plane))
        sources = lanes * 0, lanes * 3 % cl.target().plane_dim, lanes ^ 5, lanes - 2, lanes + 3
        return [plane[np.where((s >= 0) & (s < len(plane)), s, lanes)] for s in sources]

    def shuffles(v):
        moved = cl.plane_shuffle_xor(v, 5), cl.plane_shuffle_up(v, 2), cl.plane_shuffle_down(v, 3)
        return cl.plane_broadcast(v), cl.plane_shuffle(v, cl.UNIT_POS_PLANE * 3), *moved

    assert_planes(shuffles, oracle, cube_dim, dtype)


def test_lines_reduce_lane_by_lane():
    assert_planes(lambda v: cl.plane_sum(cl.line(v, v * v)), lambda p: (p.sum(), (p * p).sum()), 64)


def test_nan_wins_a_reduction():
    x, out = np.ones(cl.target().plane_dim, np.float32), poisoned((2, 64), np.float32)
    x[-1] = np.nan
    on_each_unit[1, len(x)](lambda v: (cl.plane_min(v), cl.plane_max(v)), x, out)
    assert np.isnan(out[:, : len(x)]).all()


def test_planes_may_take_different_branches():
    @cl.func
    def by_parity(v):
        return [cl.plane_sum(v * 0 + 1) if cl.PLANE_POS % 2 else cl.plane_max(cl.UNIT_POS_PLANE)]

    width = cl.target().plane_dim
    out = poisoned((1, 4 * width))
    on_each_unit[1, 4 * width](by_parity, out[0].copy(), out)
    assert_same(out[0], np.repeat([width - 1, width] * 2, width))


def test_sync_plane_publishes_shared_memory():
    @cl.func
    def rotated(v):
        slots = cl.shared(cl.CUBE_DIM, v.dtype)
        slots[cl.UNIT_POS] = v
        cl.sync_plane()
        return [slots[cl.PLANE_POS * cl.PLANE_DIM + (cl.UNIT_POS + 1) % cl.PLANE_DIM]]

    assert_planes(rotated, lambda p: [np.roll(p, -1)], 64)


def test_independent_units_have_no_plane():
    @cl.kernel
    def total(out):
        out[0] = cl.plane_sum(out[0])  # here

    with refused("over"):
        total.over(4)(poisoned(1))


@simulated_only
def test_the_simulator_refuses_part_of_a_plane():
    @cl.kernel
    def torn(out):
        if cl.UNIT_POS > 0:
            out[0] = cl.plane_sum(1)

    with pytest.raises(cl.KernelError, match="whole plane"):
        torn[1, 32](poisoned(1))
