"""Pools, streams, copies and graphs."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest
import torch

import cubelet as cl
from cubelet import ops
from cubelet.backends.sim.device import Simulator
from cubelet.runtime.pools import LARGEST_SLICE_BYTES, SLICED_PAGE_BYTES

from .conformance.support import counting, for_each
from .devices import not_simulated


class Driver(Simulator):
    """Addresses with nothing behind them, and a note of each wait between streams."""

    def __init__(self, capacity=2**40):
        super().__init__(cl.device("sim").target)
        self.capacity, self.pages, self.waits = capacity, {}, []
        self.addresses = itertools.count(2**40, 2**40)

    def allocate(self, byte_count):
        if sum(self.pages.values()) + byte_count > self.capacity:
            return None
        self.pages[address := next(self.addresses)] = byte_count
        return address

    def free(self, address):
        del self.pages[address]

    def order(self, earlier, later):
        self.waits.append((earlier, later))


@for_each("seed", range(4))
def test_allocations_never_overlap_and_nothing_leaks(seed):
    driver, rng, live = Driver(), random.Random(seed), []
    for step in range(3000):
        if live and rng.random() < 0.47:
            live.pop(rng.randrange(len(live)))
        else:
            size = int(2 ** rng.uniform(-1, 24))
            live.append((driver.pool.allocate(size), size))
        if step % 100 == 0:
            driver.release_memory()
            spans = sorted((allocation.address, allocation.address + n) for allocation, n in live)
            assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
            for start, end in spans:
                page = start - start % 2**40
                assert start % 256 == 0 and end <= page + driver.pages[page]
            usage = driver.memory_usage()
            assert usage.allocations == len(live) and usage.reserved == sum(driver.pages.values())
    live.clear()
    driver.release_memory()
    assert not driver.pages and driver.memory_usage().in_use == 0


def test_small_allocations_share_a_page_and_large_ones_are_reused():
    driver = Driver()
    small = [driver.pool.allocate(1000) for _ in range(100)]
    assert list(driver.pages.values()) == [SLICED_PAGE_BYTES] and len(small) == 100
    assert len({driver.pool.allocate(9 * LARGEST_SLICE_BYTES - n).address for n in range(9)}) == 1


@for_each("size", [100, 10**7])
def test_reused_memory_waits_for_the_stream_that_had_it(size):
    driver = Driver()
    driver.pool.allocate(size).before_use(5)
    again = driver.pool.allocate(size)
    again.before_use(7)
    again.before_use(7)
    assert driver.waits == [(5, 7)]


def test_idle_pages_are_released():
    driver = Driver()
    driver.pool.allocate(10**7)
    assert driver.memory_usage().pages == 1
    with cl.configure(memory_idle_seconds=0):
        assert driver.memory_usage().pages == 0


def test_running_out_releases_the_pool_then_names_the_sizes():
    driver = Driver(capacity=100 << 20)
    driver.pool.allocate(60 << 20)
    kept = driver.pool.allocate(99 << 20)
    with pytest.raises(cl.OutOfMemoryError, match=r"2,097,152 bytes.*103,809,024"):
        driver.pool.allocate(2 << 20)
    del kept
    assert driver.pool.allocate(2 << 20)


def test_exclusive_pages_are_exact_and_never_reused():
    driver, sizes = Driver(), [1, 1000, 1000, 10**7 + 1]
    driver.pool.allocate(1000)  # which leaves a page that has room
    with cl.configure(exclusive_pages=True):
        live = [driver.pool.allocate(size) for size in sizes]
        assert [driver.pages[allocation.address] for allocation in live] == sizes
        dead = live.pop().address
        live.append(driver.pool.allocate(sizes[-1]))
        assert dead not in driver.pages and driver.memory_usage().in_use == sum(sizes)
    dead = live.pop().address
    assert driver.pool.allocate(sizes[-1] - 1000).address != dead and dead not in driver.pages


def test_exclusive_pages_run_out_as_others_do():
    driver = Driver(capacity=100 << 20)
    driver.pool.allocate(60 << 20)
    with cl.configure(exclusive_pages=True):
        kept = driver.pool.allocate(99 << 20)
        with pytest.raises(cl.OutOfMemoryError, match=r"2,097,152 bytes.*103,809,024"):
            driver.pool.allocate(2 << 20)
    assert list(driver.pages) == [kept.address]


def test_the_cap_and_the_devices_own_end(device):
    device.release_memory()
    with cl.configure(memory_limit=device.memory_usage().reserved + (8 << 20)):
        cl.empty(6 << 20, cl.u8)
        with pytest.raises(cl.OutOfMemoryError, match="memory_limit"):
            cl.empty(9 << 20, cl.u8)
    with pytest.raises(cl.OutOfMemoryError, match="1,125,899,906,842,624"):
        cl.empty(2**50, cl.u8)
    assert cl.zeros(3).numpy().tolist() == [0, 0, 0]


@cl.kernel
def add_one(x):
    x.flat[cl.ABSOLUTE_POS] += 1


def test_exclusive_pages_on_a_device(device):
    """Sizes of a few bytes are the hard ones, since shaders reach memory by whole words."""
    device.release_memory()
    before, sizes = device.memory_usage().pages, [0, 3, 5, 1001]
    with cl.configure(exclusive_pages=True):
        arrays = [cl.asarray(np.full(size, 7, np.uint8)) for size in sizes]
        assert device.memory_usage().pages == before + len(sizes)
        on_host = np.full(1002, 7, np.uint8)[1:]
        for array in *arrays[1:], on_host:
            add_one.over(len(array))(array)
        assert (on_host == 8).all() and all((x.numpy() == 8).all() for x in arrays)
        del arrays
        assert device.memory_usage().pages == before


def test_several_tensors_share_one_allocation(device):
    before = device.memory_usage().allocations
    values, scales = cl.empty_together(((3, 5), cl.i8), (3, cl.f32))
    assert device.memory_usage().allocations == before + 1 and not values.overlaps(scales)
    values.copy_from(counting(3, 5, dtype=np.int8))
    scales.copy_from(np.ones(3, np.float32))
    assert (values.numpy() == counting(3, 5)).all() and (scales.numpy() == 1).all()


def test_copies_and_kernels_are_ordered_across_streams(device):
    count = 1 << (8 if device.target.is_simulated else 24)
    host, x, streams = cl.pinned(count, cl.i32), cl.empty(count, cl.i32), [cl.Stream(), cl.Stream()]
    host[:] = 5
    with streams[0]:
        start = x.copy_from(host)
    for step in range(6):
        with streams[step % 2]:
            add_one.over(count)(x)
    streams[0].wait(streams[1].record())
    with streams[0]:
        done = x.copy_to(host)
    done.synchronize()
    assert done.is_done() and done.seconds_since(start) > 0 and (host == 11).all()


def test_a_copy_that_is_not_one_block_is_refused(device):
    for source in np.ones(3, np.float32), np.ones(8, np.float32)[::2]:
        with pytest.raises(cl.ArgumentError):
            cl.empty(4).copy_from(source)


def test_a_captured_launch_is_replayed(cuda):
    x, graph = torch.zeros(8, 8, device="cuda"), torch.cuda.CUDAGraph()
    tuned = cl.autotune([lambda x: add_one.over(64)(x), lambda x: add_one[2, 32](x)])
    before = cuda.memory_usage().allocations
    with torch.cuda.graph(graph):
        tuned(x)
        product = ops.matmul(x, x)
    for _ in range(3):
        graph.replay()
    assert (x == 3).all() and (product == 72).all() and not tuned.outcomes
    assert cuda.memory_usage().allocations == before


def test_a_tensor_runs_on_its_own_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    x = torch.zeros(4, device="cuda:1")
    add_one.over(4)(x)
    assert (x == 1).all() and torch.cuda.current_device() == 0


@pytest.mark.cover(at_most=1)
@not_simulated
def test_memory_stays_flat_as_sizes_change(device):
    def launches(sizes):
        for size in sizes:
            add_one.over(size)(cl.empty(size))
        return tracemalloc.get_traced_memory()[0], device.memory_usage().reserved

    tracemalloc.start()
    try:
        (host, pool), (later_host, later_pool) = (
            launches(range(2, 3000)),
            launches(range(3000, 9000)),
        )
    finally:
        tracemalloc.stop()
    assert later_host - host < 100_000 and later_pool <= pool
