"""`cubelet bench kernels`: kernels as a user would write them, with bounds checks on."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cubelet as cl
from cubelet.cli.bench import timing
from cubelet.cli.demo import apply_gelu, gelu
from cubelet.cli.options import DeviceOption, ThreadsOption, chosen_device, console, limited_threads

_MOST_ITERATIONS = 256


class _Case(NamedTuple):
    work: str
    peer_name: str
    peer: Callable[[], Any]
    ours: Callable[[], Any]


@cl.kernel
def softmax_by_planes(x: cl.Tensor, out: cl.Tensor) -> None:
    row, columns = cl.CUBE_POS, range(cl.UNIT_POS, x.shape[1], cl.CUBE_DIM)
    largest = -math.inf
    for j in columns:
        largest = max(largest, x[row, j])
    largest = cl.plane_max(largest)
    total = 0.0
    for j in columns:
        out[row, j] = weight = cl.exp(x[row, j] - largest)
        total += weight
    total = cl.plane_sum(total)
    for j in columns:
        out[row, j] /= total


@cl.kernel
def softmax_by_units(x: cl.Tensor, out: cl.Tensor) -> None:
    row = cl.ABSOLUTE_POS
    largest, total = max(x[row]), 0.0
    for j in range(x.shape[1]):
        out[row, j] = weight = cl.exp(x[row, j] - largest)
        total += weight
    for j in range(x.shape[1]):
        out[row, j] /= total


def escape_time(real: Any, imaginary: Any) -> Any:
    x = y = real - real
    count = 0
    while count < _MOST_ITERATIONS and x * x + y * y <= 4:
        x, y = x * x - y * y + real, (x + x) * y + imaginary
        count += 1
    return count


_escape_time = cl.func(escape_time)


@cl.kernel
def mandelbrot(reals: cl.Tensor, imaginaries: cl.Tensor, out: cl.Tensor) -> None:
    i, j = cl.ABSOLUTE_POS_Y, cl.ABSOLUTE_POS_X
    out[i, j] = _escape_time(reals[j], imaginaries[i])


def kernels(device: DeviceOption = None, threads: ThreadsOption = 1) -> None:
    """Time small user-style kernels beside NumPy, and beside Numba if it is installed."""
    with chosen_device(device) as chosen, limited_threads(threads):
        table = timing.table(f"kernels on {chosen.description}", "Work", "Peer")
        for case in (*_gelu(), *_softmax(), *_mandelbrot()):
            result = timing.compare(chosen, case.peer, case.ours)
            table.add_row(case.work, case.peer_name, *result.cells())
    console.print(table)


def _gelu() -> Iterator[_Case]:
    values = np.random.default_rng().standard_normal(1 << 20, np.float32)
    x, out = cl.asarray(values), cl.empty(values.shape)
    run = apply_gelu.over(len(values))
    run(x, out)
    timing.require_close("GELU", out.numpy(), gelu(values.astype(np.float64), np.tanh), 1e-5)
    yield _Case("GELU, 1M f32", "NumPy", lambda: gelu(values, np.tanh), lambda: run(x, out))


def _softmax() -> Iterator[_Case]:
    def in_numpy(x: Any) -> Any:
        weights = np.exp(x - x.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    values = np.random.default_rng().standard_normal((1024, 1000), np.float32)
    x, rows = cl.asarray(values), len(values)
    for who, launch in (
        ("plane", softmax_by_planes[rows, cl.target().plane_dim]),
        ("unit", softmax_by_units.over(rows)),
    ):
        out = cl.zeros(values.shape)
        launch(x, out)
        timing.require_close("softmax", out.numpy(), in_numpy(values.astype(np.float64)), 1e-5)
        work = f"softmax 1024x1000, a {who} for each row"
        yield _Case(work, "NumPy", partial(in_numpy, values), partial(launch, x, out))


def _mandelbrot() -> Iterator[_Case]:
    try:
        import numba
    except ImportError:
        console.print("Mandelbrot is left out: its peer is Numba, which is not installed")
        return
    compiled = numba.njit(escape_time)

    def in_numba(reals: Any, imaginaries: Any, out: Any) -> None:
        for i in range(out.shape[0]):
            for j in range(out.shape[1]):
                out[i, j] = compiled(reals[j], imaginaries[i])

    axes = np.linspace(-2, 1, 512, dtype=np.float32), np.linspace(-1.5, 1.5, 512, dtype=np.float32)
    expected, out = np.empty((512, 512), np.int32), cl.empty((512, 512), cl.i32)
    peer = partial(numba.njit(in_numba), *axes, expected)
    ours = partial(mandelbrot.over((512, 512)), *map(cl.asarray, axes), out)
    peer(), ours()
    # A fused multiply-add moves points on the set's edge, which is chaotic.
    if (share := np.mean(out.numpy() != expected)) > 0.01:
        raise cl.Error(f"Mandelbrot: {share:.1%} of the points are wrong")
    yield _Case("Mandelbrot 512²", "Numba", peer, ours)
