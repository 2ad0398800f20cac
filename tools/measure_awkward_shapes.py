"""Times memory-bound work at shapes that the benchmarks leave out, on the current device.

python tools/measure_awkward_shapes.py [SHRINK]
"""

import sys
from functools import partial

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.bench.pairs import time_pairs
from cubelet.cli.bench.rows import _Bench, _norms
from cubelet.cli.bench.science import stencil

WIDTHS = 128, 768, 4096, 4099, 5120, 8192, 16384


def norms(bench):
    for shape in [*((2**27 // width, width) for width in WIDTHS), (4, bench.shrunk(2**24))]:
        yield from (pair for pair in _norms(bench, *shape) if pair[1] == "a copy")


def sums_down_columns(bench):
    x = bench.random(4096, bench.shrunk(32768), dtype=bench.torch.float32)
    work, ours = "cumsum down the columns", partial(ops.cumsum, x, axis=0)
    timing.require_near(work, ours(), x.double().cumsum(0), 1e-3)
    yield bench.beside_copy(work, ours, 2 * x.nbytes)


def stencils(bench):
    side = bench.shrunk(4096)
    for dtype in bench.torch.float32, bench.torch.float64:
        u, launch = bench.random(side, side, dtype=dtype), stencil.over((side - 2, side - 2))
        work, out = f"stencil, {dtype}, X as the first index", bench.torch.zeros_like(u)
        launch(u, out, True)
        expected = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
        timing.require_near(work, out[1:-1, 1:-1], expected, 1e-6)
        yield work, "X as the last", partial(launch, u, out, True), partial(launch, u, out, False)


if __name__ == "__main__":
    bench = _Bench(cl.device(), int(sys.argv[1]) if sys.argv[1:] else 1, compiles=False)
    with bench.torch.autograd.set_multithreading_enabled(False):
        for part in norms, sums_down_columns, stencils:
            time_pairs(bench, part.__name__, part(bench))
