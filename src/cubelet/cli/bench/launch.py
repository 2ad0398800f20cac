"""`cubelet bench launch`: the host's time for one warm call."""

import numpy as np

import cubelet as cl
from cubelet.cli.bench import timing
from cubelet.cli.options import console


@cl.kernel
def add(a: cl.Tensor, b: cl.Tensor, out: cl.Tensor) -> None:
    i = cl.ABSOLUTE_POS
    out[i] = a[i] + b[i]


def launch() -> None:
    """Time a warm launch on three arrays of 100 elements."""
    a, b, out = (np.random.default_rng().random(100, np.float32) for _ in range(3))
    with cl.device("cpu"):
        add.over(100)(a, b, out)
        timing.require_close("add", out, a + b, 0)
        result = timing.compare_on_host(
            lambda: np.add(a, b, out=out), lambda: add.over(100)(a, b, out)
        )
    table = timing.table("host time of a call", "Work", "Peer")
    table.add_row("launch on cpu", "np.add", *result.cells())
    console.print(table)
