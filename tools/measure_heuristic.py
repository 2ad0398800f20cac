"""Prints how much longer matmul's choice takes than the fastest of its likeliest variants.

It uses the current device. `cubelet bench gemm --algorithm variants` times every variant, in full.
"""

import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench.gemm import sizes
from cubelet.cli.bench.sweep.command import variants_in_turn
from cubelet.cli.bench.timing import compare_checked
from cubelet.jit.tuning.benchmark import _Timer

SHAPES, SEED = 40, 1
ALGORITHMS, VARIANTS, SCREENING_CALLS, FINALISTS = 3, 12, 5, 2


def products(size):
    """The default, and then the likeliest variants, from the best algorithms in turn."""
    a, b = (ops.random.normal((rows, size.k), dtype=cl.bf16, seed=rows) for rows in size[:2])
    default = partial(ops.matmul, a, b.T, out=cl.empty(size[:2], cl.bf16))
    offers = ops.matmul_algorithms(a, b.T)[:ALGORITHMS]
    return default, [partial(default, algorithm=x) for x in variants_in_turn(offers)[:VARIANTS]]


def fill_the_disk_cache(size):
    for call in products(size)[1]:
        call()
    cl.synchronize()


def slowdown(size, timer):
    default, calls = products(size)
    for call in calls:
        call()
    calls.sort(key=lambda call: timer.burst(call, SCREENING_CALLS))
    # The least of many short timings is partly luck, so the best few are timed again.
    return max(1, *(compare_checked(call, default).ratio for call in calls[:FINALISTS]))


if __name__ == "__main__":
    drawn = list(itertools.islice(sizes.at_random(SEED, cl.device()), SHAPES))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(fill_the_disk_cache, drawn))
    ratios, timer = [], _Timer(cl.device())
    for size in drawn:
        ratios.append(slowdown(size, timer))
        print(f"{size} {ratios[-1]:.3f}", flush=True)
    print(f"Mean {statistics.mean(ratios):.3f}, worst {max(ratios):.3f}")
