"""Scientists' everyday loops as plain kernels with bounds checks on, beside Numba's on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cubelet as cl
from cubelet.cli.bench import timing

_SIDE, _ENTRIES, _VALUES, _BINS = 1024, 5_000_000, 10**7, 256


class Loop(NamedTuple):
    work: str
    peer: Callable[[], Any]
    ours: Callable[[], Any]


@cl.kernel
def stencil(u: cl.Tensor, out: cl.Tensor, x_is_the_row: cl.Const[bool]) -> None:
    i, j = cl.ABSOLUTE_POS_Y + 1, cl.ABSOLUTE_POS_X + 1
    if x_is_the_row:
        i, j = j, i
    out[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@cl.kernel
def csr_times_vector(
    starts: cl.Tensor, columns: cl.Tensor, values: cl.Tensor, x: cl.Tensor, out: cl.Tensor
) -> None:
    row, total = cl.ABSOLUTE_POS, out.dtype(0)
    for n in range(starts[row], starts[row + 1]):
        total += values[n] * x[columns[n]]
    out[row] = total


@cl.kernel
def histogram(values: cl.Tensor, counts: cl.Tensor) -> None:
    cl.atomic_add(counts, values[cl.ABSOLUTE_POS], 1)


def loops(numba: Any) -> Iterator[Loop]:
    """With several threads, Numba's loops are `prange`s, and its histogram has a row for each."""
    threads = min(cl.device().multiprocessors, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    compiled, random = numba.njit(parallel=threads > 1), np.random.default_rng(0)
    for suite in _stencils, _sparse_products, _histogram:
        yield from suite(compiled, numba.prange, random)


def _stencils(compiled: Any, prange: Any, random: Any) -> Iterator[Loop]:
    def peer(u: Any, out: Any) -> None:
        for i in prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                out[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])

    u = random.standard_normal((_SIDE, _SIDE))
    for x_is_the_row in False, True:
        work = f"5-point f64 stencil on {_SIDE}²{', with X as the row' * x_is_the_row}"
        ours = partial(stencil.over((_SIDE - 2, _SIDE - 2)), x_is_the_row=x_is_the_row)
        yield _checked(work, compiled(peer), ours, [u], np.zeros_like(u))


def _sparse_products(compiled: Any, prange: Any, random: Any) -> Iterator[Loop]:
    def peer(starts: Any, columns: Any, values: Any, x: Any, out: Any) -> None:
        for row in prange(len(out)):
            total = 0.0
            for n in range(starts[row], starts[row + 1]):
                total += values[n] * x[columns[n]]
            out[row] = total

    for usual in 5, 50:
        rows = _ENTRIES // usual
        starts = np.append(0, random.poisson(usual, rows).cumsum()).astype(np.int32)
        columns = random.integers(rows, size=starts[-1], dtype=np.int32)
        inputs = [starts, columns, random.standard_normal(starts[-1]), random.standard_normal(rows)]
        work = f"CSR times a vector, f64, {usual} entries a row"
        yield _checked(work, compiled(peer), csr_times_vector.over(rows), inputs, np.zeros(rows))


def _histogram(compiled: Any, prange: Any, random: Any) -> Iterator[Loop]:
    parts = cl.device().multiprocessors

    def peer(values: Any, counts: Any) -> None:
        own = np.zeros((parts, len(counts)), counts.dtype)
        for part in prange(parts):
            row = own[part]
            for value in values[part * len(values) // parts : (part + 1) * len(values) // parts]:
                row[value] += 1
        for part in range(parts):
            counts += own[part]

    values = random.integers(_BINS, size=_VALUES, dtype=np.int32)
    work = f"{_BINS}-bin histogram of 10⁷ values"
    yield _checked(
        work, compiled(peer), histogram.over(_VALUES), [values], np.zeros(_BINS, np.int32)
    )


def _checked(work: str, peer: Any, ours: Any, inputs: list[Any], out: Any) -> Loop:
    expected = out.copy()
    loop = Loop(work, partial(peer, *inputs, expected), partial(ours, *inputs, out))
    loop.peer(), loop.ours()
    timing.require_close(work, out, expected, 1e-12, atol=1e-12)
    return loop
