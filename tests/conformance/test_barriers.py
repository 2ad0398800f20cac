"""A barrier needs control flow that is provably the same across the cube."""

import numpy as np

import cubelet as cl

from .support import assert_same, counting, for_each, poisoned, refused

UNITS = 64


@cl.func
def from_next_unit(value):
    staged = cl.shared(cl.CUBE_DIM, cl.i32)
    cl.sync_cube()
    staged[cl.UNIT_POS] = value
    cl.sync_cube()
    return staged[(cl.UNIT_POS + 1) % cl.CUBE_DIM]


def test_arguments_shapes_and_cube_positions_are_uniform():
    @cl.kernel
    def rotate(x: cl.Tensor, skipped):
        if cl.CUBE_POS == skipped:
            return
        value = x[cl.CUBE_POS, cl.UNIT_POS]
        for turn in range(len(x)):
            if turn > cl.CUBE_POS:
                break
            value = from_next_unit(value)
        x[cl.CUBE_POS, cl.UNIT_POS] = value

    x = counting(4, UNITS)
    expected = [np.roll(row, -turns) for row, turns in zip(x, (1, 2, 0, 4))]
    rotate[4, UNITS](x, 2)
    assert_same(x, expected)


def test_units_meet_again_after_diverging():
    @cl.func
    def capped(value):
        if value > 9:
            return 9
        return value

    @cl.kernel
    def rotate(out: cl.Tensor):
        count = 0
        for k in range(cl.UNIT_POS):
            if k == 20:
                break
            count += 1
        out[cl.UNIT_POS] = from_next_unit(capped(count // 2))

    out = poisoned(UNITS)
    rotate[1, UNITS](out)
    assert_same(out, np.roll(np.minimum(np.arange(UNITS) // 2, 9), -1))


def test_uniform_broadcasts_the_first_units_value_and_may_guard_a_barrier():
    @cl.kernel
    def rotate(x: cl.Tensor):
        value = x[cl.CUBE_POS, cl.UNIT_POS]
        for _ in range(cl.uniform(value % 5)):
            value = from_next_unit(value)
        x[cl.CUBE_POS, cl.UNIT_POS] = 1000 * cl.uniform(value) + value

    x = counting(3, UNITS)
    rolled = np.array([np.roll(row, -(row[0] % 5)) for row in x])
    rotate[3, UNITS](x)
    assert_same(x, 1000 * rolled[:, :1] + rolled)


def test_sync_storage_orders_global_memory():
    @cl.kernel
    def mirror(scratch: cl.Tensor, out: cl.Tensor):
        scratch[cl.UNIT_POS] = cl.UNIT_POS
        cl.sync_storage()
        out[cl.UNIT_POS] = scratch[UNITS - 1 - cl.UNIT_POS]

    out = poisoned(UNITS)
    mirror[1, UNITS](poisoned(UNITS), out)
    assert_same(out, np.arange(UNITS)[::-1])


@for_each("source", ["unit", "absolute", "load", "branch", "loop"])
def test_a_barrier_under_a_condition_that_may_differ_is_refused(source):
    @cl.kernel
    def diverge(x: cl.Tensor):
        flag = count = 0
        if cl.UNIT_POS == 0:
            flag = 1
        for _ in range(cl.UNIT_POS):
            count += 1
        values = {"unit": cl.UNIT_POS, "absolute": cl.ABSOLUTE_POS, "load": x[cl.UNIT_POS]}
        values |= {"branch": flag, "loop": count}
        if values[source] > 0:
            cl.sync_cube()  # here

    with refused():
        diverge[1, UNITS](counting(UNITS))


def test_a_barrier_in_a_loop_whose_length_may_differ_is_refused():
    @cl.kernel
    def diverge(x: cl.Tensor):
        for _ in range(cl.UNIT_POS, len(x), cl.CUBE_DIM):
            cl.sync_cube()  # here

    with refused():
        diverge[1, UNITS](counting(UNITS))


def test_a_barrier_after_some_units_returned_is_refused():
    @cl.kernel
    def diverge(x: cl.Tensor):
        if cl.UNIT_POS >= len(x):
            return
        cl.sync_cube()  # here

    with refused():
        diverge[1, UNITS](counting(UNITS))


def test_a_barrier_that_some_units_leave_behind_on_a_later_trip_is_refused():
    @cl.kernel
    def diverge(x: cl.Tensor):
        for k in range(len(x)):
            cl.sync_cube()  # here
            if k == cl.UNIT_POS:
                break

    with refused():
        diverge[1, UNITS](counting(UNITS))


def test_a_barrier_in_a_function_that_some_units_call_is_refused():
    @cl.func
    def wait():
        cl.sync_cube()  # here
        return 1

    @cl.kernel
    def diverge(x: cl.Tensor):
        x[cl.UNIT_POS] = cl.UNIT_POS < 4 and wait()

    with refused():
        diverge[1, UNITS](counting(UNITS))


def test_one_plane_may_pass_more_plane_barriers_than_another():
    @cl.kernel
    def rotate(x: cl.Tensor):
        rows, lane = cl.shared((2, cl.PLANE_DIM), cl.i32), cl.UNIT_POS_PLANE
        rows[cl.PLANE_POS, lane] = lane
        if cl.PLANE_POS == cl.CUBE_POS:
            for _ in range(3):
                cl.sync_plane()
                following = rows[cl.PLANE_POS, (lane + 1) % cl.PLANE_DIM]
                cl.sync_plane()
                rows[cl.PLANE_POS, lane] = following
        cl.sync_cube()
        x[cl.CUBE_POS, cl.PLANE_POS, lane] = rows[1 - cl.PLANE_POS, lane]

    lanes = np.arange(cl.target().plane_dim)
    x, turned = poisoned((2, 2, len(lanes)), np.int32), np.roll(lanes, -3)
    rotate[2, 2 * len(lanes)](x)
    assert_same(x, np.array([[lanes, turned], [turned, lanes]]))
