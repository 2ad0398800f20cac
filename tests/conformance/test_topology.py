"""Every unit runs once and knows where it is; linear positions count x fastest."""

import math

import numpy as np
import pytest

import cubelet as cl

from .support import POISON, assert_same, counting, for_each, poisoned, store


def as_xyz(size):
    return (*np.atleast_1d(size).tolist(), 1, 1)[:3]


def linear(position, extent):
    return position[0] + extent[0] * (position[1] + extent[1] * position[2])


@for_each("count, dim", [(1, 1), (3, 5), (2, 1024), ((2, 3), (4, 5)), ((2, 3, 4), (5, 3, 2))])
def test_positions_and_extents(count, dim):
    @cl.kernel
    def locate(out: cl.Tensor):
        cell = out[cl.ABSOLUTE_POS_X, cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_Z]
        store(cell[0], cl.UNIT_POS_X, cl.UNIT_POS_Y, cl.UNIT_POS_Z, cl.UNIT_POS)
        store(cell[1], cl.CUBE_POS_X, cl.CUBE_POS_Y, cl.CUBE_POS_Z, cl.CUBE_POS)
        store(cell[2], cl.CUBE_DIM_X, cl.CUBE_DIM_Y, cl.CUBE_DIM_Z, cl.CUBE_DIM)
        store(cell[3], cl.CUBE_COUNT_X, cl.CUBE_COUNT_Y, cl.CUBE_COUNT_Z, cl.CUBE_COUNT)
        store(cell[4], cl.ABSOLUTE_POS_X, cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_Z, cl.ABSOLUTE_POS)

    counts, dims = as_xyz(count), as_xyz(dim)
    grid = np.multiply(counts, dims)
    out, expected = poisoned((*grid, 5, 4)), poisoned((*grid, 5, 4))
    locate[count, dim](out)
    for position in np.ndindex(*grid):
        cube, unit = np.divmod(position, dims)
        expected[position] = [
            (*unit, linear(unit, dims)),
            (*cube, linear(cube, counts)),
            (*dims, math.prod(dims)),
            (*counts, math.prod(counts)),
            (*position, linear(position, grid)),
        ]
    assert_same(out, expected)


@for_each("size", [1, 31, 1000, 1025, (7, 3), (1, 300), (33, 5, 3), (1, 1, 70)])
def test_over_runs_exactly_the_units_asked_for(size):
    @cl.kernel
    def visit(out: cl.Tensor):
        out[cl.ABSOLUTE_POS_Z, cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X] += cl.ABSOLUTE_POS + 1

    # A unit too many would store out of bounds, which is an error.
    out = np.zeros(as_xyz(size)[::-1], np.int32)
    visit.over(size)(out)
    assert_same(out, counting(*out.shape))


@for_each("count", [70_000, (1, 70_000), (1, 1, 70_000)])
def test_70_000_cubes_each_run_once(count):
    @cl.kernel
    def visit(out: cl.Tensor):
        out[cl.CUBE_POS] += cl.CUBE_POS_X + cl.CUBE_POS_Y + cl.CUBE_POS_Z + cl.CUBE_COUNT

    out = np.zeros(70_000, np.int32)
    visit[count, 1](out)
    assert_same(out, np.arange(70_000) + 70_000)


def test_an_empty_launch_does_nothing():
    @cl.kernel
    def clear(out: cl.Tensor):
        out[0] = 0

    out = poisoned(1)
    for launch in clear[0, 32], clear[(3, 0), 32], clear.over(0), clear.over((4, 0, 2)):
        launch(out)
    assert out[0] == POISON


@for_each("feature", ["shared", "barrier", "plane"])
def test_over_refuses_units_that_cooperate(feature):
    @cl.kernel
    def cooperate(x: cl.Tensor):
        if feature == "shared":
            x[0] = cl.shared(1, cl.i32, fill=0)[0]
        elif feature == "barrier":
            cl.sync_cube()
        else:
            x[0] = cl.plane_broadcast(x[0], 0)

    with pytest.raises(cl.CompileError, match="over"):
        cooperate.over(1)(counting(1))


def test_planes_are_runs_of_consecutive_units():
    @cl.kernel
    def locate(out: cl.Tensor):
        store(out[cl.CUBE_POS, cl.UNIT_POS], cl.PLANE_POS, cl.UNIT_POS_PLANE, cl.PLANE_DIM)

    plane_dim = cl.target().plane_dim
    out = poisoned((2, 3 * plane_dim, 3))
    locate[2, (3, plane_dim)](out)
    assert_same(out, [[(*divmod(unit, plane_dim), plane_dim) for unit in range(3 * plane_dim)]] * 2)


@for_each("dtype", [np.int8, np.int32, np.int64, np.float16, np.float64])
def test_plane_broadcast_gives_every_lane_one_lanes_value(dtype):
    @cl.kernel
    def broadcast(x: cl.Tensor, lane, out: cl.Tensor):
        i, j = cl.PLANE_POS, cl.UNIT_POS_PLANE
        store(out[:, i, j], cl.plane_broadcast(x[i, j], 0), cl.plane_broadcast(x[i, j], lane))

    plane_dim = cl.target().plane_dim
    x = (-counting(2, plane_dim)).astype(dtype)
    out = poisoned((2, *x.shape), dtype)
    broadcast[1, x.size](x, plane_dim - 1, out)
    assert_same(out, [np.broadcast_to(x[:, [lane]], x.shape) for lane in (0, -1)])


@for_each("count", [1, 255, 1024, 1025, 1800, 4096])
def test_independent_units_each_run_once_however_they_are_grouped(count):
    @cl.kernel
    def accumulate(x, out):
        out[cl.ABSOLUTE_POS] += x[cl.ABSOLUTE_POS] + cl.CUBE_POS * cl.CUBE_DIM + cl.UNIT_POS

    out = np.zeros(5000, np.int32)
    accumulate.over(count)(np.ones(count, np.int32), out)
    assert_same(out, np.where(np.arange(5000) < count, np.arange(5000) + 1, 0))


def test_more_cubes_along_x_than_one_dispatch_takes():
    @cl.kernel
    def number(out):
        out[cl.CUBE_POS_Y, cl.CUBE_POS_X] = cl.CUBE_POS + cl.CUBE_COUNT_X

    out = poisoned((2, 140_000))
    number[(140_000, 2), 1](out)
    assert (out.ravel() == np.arange(280_000) + 140_000).all()


@cl.kernel
def number_indices(out: cl.Tensor, weights: cl.Const):
    cl.atomic_add(out, cl.INDEX, sum((i * weight for i, weight in zip(cl.INDEX, weights)), 1))


@pytest.mark.cover("cases")
@for_each("shape", [(), (5,), (7, 3), (3, 33), (2, 5, 17), (4, 3, 2), (2, 3, 2, 2, 16), (3, 0, 20)])
def test_over_indices_runs_each_index_once(shape):
    weights = tuple(100**axis for axis in range(len(shape)))
    for extra in 0, 1:  # the second launch is a warm one
        grown = tuple(extent + extra for extent in shape)
        number_indices.over_indices(grown)(out := np.zeros(grown, np.int32), weights)
        assert (out == 1 + sum(map(np.multiply, np.indices(grown), weights))).all()


def test_the_last_index_is_the_fastest():
    @cl.kernel
    def number(out: cl.Tensor):
        out[cl.INDEX] = cl.ABSOLUTE_POS

    for shape in (3, 2), (2, 2, 3, 20):
        number.over_indices(shape)(out := poisoned(shape))
        assert out.ravel().tolist() == [*range(out.size)]
    with pytest.raises(cl.CompileError, match="over_indices"):
        number[1, 1](out)
    with pytest.raises(cl.ArgumentError, match="at least 0"):
        number.over_indices((2, -1))
