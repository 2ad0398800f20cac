"""The simulator as a checker and a debugger."""

import sys

import numpy as np
import pytest

import cubelet as cl

from .conformance.support import counting, faults, for_each, marked_line, poisoned

hw = cl.hardware


@pytest.fixture(autouse=True, params=["sim", "sim:sm_90a"])
def simulator(request):
    with cl.device(request.param) as opened:
        yield opened


def test_a_missing_barrier_names_both_lines_and_units():
    @cl.kernel
    def reverse(x):
        tile = cl.shared(64, x.dtype)
        tile[cl.UNIT_POS] = x[cl.UNIT_POS]  # first
        x[cl.UNIT_POS] = tile[63 - cl.UNIT_POS]  # here

    with faults(
        "data race", "unit 0 of cube 0", "unit 63", f"line {marked_line('first')[1]}", "`tile`"
    ):
        reverse[1, 64](counting(64))


def test_a_write_after_another_units_read():
    @cl.kernel
    def rotate(out):
        tile = cl.shared(64, cl.i32, fill=0)
        for step in range(2):
            tile[cl.UNIT_POS] = step  # here
            cl.sync_cube()
            out[cl.UNIT_POS] = tile[(cl.UNIT_POS + 1) % 64]

    with faults("data race", "writes", "reads"):
        rotate[1, 64](poisoned(64))


@for_each("cube_count, cube_dim", [(1, 2), (2, 1), (40_000, 1)])
def test_a_counter_without_atomics(cube_count, cube_dim):
    @cl.kernel
    def count(out):
        if cl.ABSOLUTE_POS in (0, cube_count * cube_dim - 1):
            out[0] += 1  # here

    with faults("data race", "global memory `out`"):
        count[cube_count, cube_dim](poisoned(1))


def test_overlapping_arguments_race():
    @cl.kernel
    def copy(x, out):
        out[cl.ABSOLUTE_POS] = x[cl.ABSOLUTE_POS]  # here

    x = counting(9)
    with faults("data race"):
        copy.over(8)(x[1:], x[:-1])


def test_only_sync_storage_orders_global_memory():
    @cl.kernel
    def swap(x, barrier: cl.Const):
        value = x[1 - cl.UNIT_POS]
        barrier()
        x[cl.UNIT_POS] = value  # here

    swap[1, 2](counting(2), cl.sync_storage)
    with faults("cl.sync_storage()"):
        swap[1, 2](counting(2), cl.sync_cube)


def test_sync_plane_orders_one_plane_alone():
    @cl.kernel
    def swap(out, distance):
        tile = cl.shared(64, cl.i32)
        tile[cl.UNIT_POS] = cl.UNIT_POS
        cl.sync_plane()
        out[cl.UNIT_POS] = tile[cl.UNIT_POS ^ distance]  # here

    swap[1, 64](poisoned(64), 1)
    with faults("data race"):
        swap[1, 64](poisoned(64), 32)


def test_equal_writes_do_not_race_but_a_plain_read_of_an_atomic_does():
    @cl.kernel
    def flag(out, reads: cl.Const[bool]):
        out[0] = 1
        cl.atomic_add(out, 1, 1)
        if reads:
            out[2 + cl.UNIT_POS] = out[1]  # here

    flag[1, 4](poisoned(6), False)
    with faults("data race"):
        flag[1, 4](poisoned(6), True)


@for_each("is_reused", [False, True])
def test_unset_shared_memory(is_reused):
    @cl.kernel
    def half_set(out):
        if is_reused:
            cl.shared(8, cl.i32, fill=1)
        tile = cl.shared(8, cl.i32)
        if cl.UNIT_POS < 4:
            tile[cl.UNIT_POS] = 1
        cl.sync_cube()
        out[cl.UNIT_POS] = tile[cl.UNIT_POS]  # here

    with faults("unset", "unit 4 of cube 0"):
        half_set[1, 8](poisoned(8))


def test_index_overflow():
    @cl.kernel
    def scramble(out, kind: cl.Const):
        out.get(cl.UNIT_POS * 2**29)  # only its offset overflows
        out[cl.UNIT_POS] = kind(cl.UNIT_POS) * 1_000_000_000  # here

    with cl.device("sim"):
        scramble[1, 4](poisoned(8)[::2], cl.u32)
        with faults("index overflow", "mul(3, 1000000000)"):
            scramble[1, 4](poisoned(4), cl.index)


def test_a_copy_is_used_before_its_wait():
    @cl.kernel
    def stage(x, pending: cl.Const[int]):
        tile = cl.shared(32, x.dtype)
        hw.copy_async(tile, cl.UNIT_POS, x, cl.UNIT_POS)
        hw.commit_copies()
        hw.wait_copies(pending)
        x[cl.UNIT_POS] = tile[cl.UNIT_POS]  # here

    stage[1, 32](counting(32), 0)
    with faults("before the wait for the asynchronous `copy`"):
        stage[1, 32](counting(32), 1)


def test_a_spin_that_nothing_ends_is_a_deadlock():
    @cl.kernel
    def spin(flag):
        while cl.atomic_load(flag, 0) == 0:
            pass

    with pytest.raises(cl.KernelError, match="deadlock"):
        spin[2, 1](np.zeros(1, np.int32))


def test_breakpoint_shows_the_variables(monkeypatch):
    @cl.kernel
    def inspect(x):
        tile = cl.shared(4, x.dtype, fill=7)
        doubled, pair, label = x[cl.UNIT_POS, 1] * 2, (cl.line(cl.UNIT_POS, 5), 1.5), "text"  # noqa: F841
        if cl.UNIT_POS >= 2:
            breakpoint()  # here
        tile[cl.UNIT_POS] = 0

    frames = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: frames.append(sys._getframe(1)))
    inspect[1, 4](counting(2, 4).T)
    (frame,), names = frames, frames[0].f_locals
    assert (frame.f_code.co_filename, frame.f_lineno) == marked_line()[:2]
    assert (names["doubled"], names["pair"], names["label"]) == (14, ([2, 5], 1.5), "text")
    assert (names["x"] == counting(2, 4).T).all() and (names["tile"] == 7).all()
    assert [unit["UNIT_POS"] for unit in names["others"]] == [2, 3]
    with cl.device("cpu"), pytest.raises(cl.UnsupportedError, match="CUBELET_DEVICE=sim"):
        inspect[1, 4](counting(4, 2))
