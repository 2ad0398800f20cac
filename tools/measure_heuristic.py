"""Prints how much longer matmul's choice takes than its fastest variant, on the current device.

`cubelet bench gemm --algorithm variants` answers the same, but times every variant in full.
"""

import itertools
import statistics
from functools import partial

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench.gemm import sizes
from cubelet.cli.bench.timing import compare_checked
from cubelet.jit.tuning.benchmark import _Timer

SHAPES = {cl.bf16: 80, cl.f32: 20}
SEED, SCREENING_CALLS, FINALISTS = 1, 5, 3


def slowdown(size, dtype, timer):
    a, b = (ops.random.normal((rows, size.k), dtype=dtype, seed=rows) for rows in size[:2])
    default = partial(ops.matmul, a, b.T, out=cl.empty(size[:2], dtype))
    offers = [offer for offer in ops.matmul_algorithms(a, b.T) if not offer.obstacle]
    calls = [partial(default, algorithm=x) for offer in offers for x in offer.variants]
    for call in calls:
        call()
    calls.sort(key=lambda call: timer.burst(call, SCREENING_CALLS))
    # The least of many short timings is partly luck, so the best few are timed again.
    return max(1, *(compare_checked(call, default).ratio for call in calls[:FINALISTS]))


if __name__ == "__main__":
    device = cl.device()
    for dtype, count in SHAPES.items():
        ratios, timer = [], _Timer(device)
        for size in itertools.islice(sizes.at_random(SEED, device), count):
            ratios.append(slowdown(size, dtype, timer))
            print(f"{dtype.name} {size} {ratios[-1]:.3f}", flush=True)
        print(f"{dtype.name}: mean {statistics.mean(ratios):.3f}, worst {max(ratios):.3f}")
