"""Checks and times one case, with each algorithm that it asks for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import cubelet as cl
from cubelet import ops
from cubelet.cli.bench import timing
from cubelet.cli.bench.gemm.cases import ALL, DEFAULT, VARIANTS, Case
from cubelet.cli.bench.gemm.peers import Peer
from cubelet.cli.bench.report import Row
from cubelet.ops.operands import FLOATS, transposed

_CHECKED_ROWS = 64
_GROUP = 128  # weights that share a scale
_REFUSALS = cl.ArgumentError, cl.UnsupportedError


def checked_rows(count: int) -> tuple[Any, ...]:
    """An index for a sample of the rows, the last among them."""
    step = count // _CHECKED_ROWS | 1  # odd, so that it meets every row of a tile
    return ..., slice((count - 1) % step, None, step), slice(None)


def _gelu(x: Any, erf: Callable[[Any], Any] = cl.erf) -> Any:
    return 0.5 * x * (1 + erf(x * 2**-0.5))


def measure(case: Case, peer: Peer) -> Iterator[Row]:
    problem = _Problem(case, peer)

    def row(algorithm: object, outcome: Any) -> Row:
        real_products = case.size.multiply_adds * (4 if case.numbers.dtype.is_complex else 1)
        labels = case.labels | {"algorithm": str(algorithm)}
        return Row(labels, real_products, problem.least_bytes, outcome)

    try:
        choices = _choices(case.algorithm, problem.offers())
    except _REFUSALS as error:
        choices = [(case.algorithm, error.message)]
    for algorithm, obstacle in choices:
        yield row(algorithm, obstacle or problem.timed(algorithm))


def _choices(wanted: str | ops.Algorithm, offers: list[Any]) -> list[tuple[Any, str | None]]:
    """Algorithms, each with the reason that it cannot run, if there is one."""
    if isinstance(wanted, ops.Algorithm):
        return [(wanted, None)]
    if wanted == VARIANTS and not offers[0].obstacle:
        return [(x, None) for offer in offers if not offer.obstacle for x in offer.variants]
    if wanted == DEFAULT:
        offers = offers[:1]
    elif wanted not in (ALL, VARIANTS):
        offers = [offer for offer in offers if offer.name == wanted]
    return [(x.name if x.obstacle else x.variants[0], x.obstacle) for x in offers]


class _Problem:
    def __init__(self, case: Case, peer: Peer) -> None:
        (m, n, k, batch), numbers = case.size, case.numbers
        dtype, wide = numbers.dtype, cl.c128 if numbers.dtype.is_complex else cl.f64
        self._case, self._peer, self._rows = case, peer, checked_rows(m)
        self._poisoned = partial(peer.poisoned, (*batch, m, n), numbers.result or dtype)
        # Sums are near 1, unless the type is too narrow for small values.
        size = 16 if dtype.itemsize == 1 else 1
        self._typical: float = size * size * k**0.5 if dtype.itemsize == 1 else 1
        a = peer.matrices((*batch, m, k), dtype, case.layout[0], size)
        b = peer.matrices((*batch, k, n), dtype, case.layout[1], self._typical / size * k**-0.5)
        self._operands = peer.for_cubelet(a), peer.for_cubelet(b)
        stored = [a, b]
        if numbers.weights:
            weights = ops.quantise(
                transposed(cl.view(self._operands[1])), numbers.weights, block=_GROUP
            )
            self._operands = self._operands[0], weights.T
            stored = [a, weights.values, weights.scales]
            b = peer.cast(peer.taken(ops.dequantise(weights)).mT, dtype)
        self._options: dict[str, Any] = {"split_k": case.split_k, "split_k_mode": case.split_k_mode}
        self._options |= {"precision": numbers.precision, "complex_form": numbers.complex_form}
        self._options["acc_dtype"] = numbers.sums
        peer.set_precision(numbers.precision)
        sums = peer.cast(a[self._rows], wide) @ peer.cast(b, wide)
        if case.epilogue == "none":
            self._expected = cl.view(sums).numpy()
            self._theirs = peer.product(numbers, a, b, self._poisoned())
        elif dtype not in FLOATS:
            raise cl.ArgumentError(f"--epilogue {case.epilogue} is not for {numbers.name}")
        else:
            bias = peer.matrices((n,), dtype)
            stored.append(bias)
            sums += peer.cast(bias, cl.f64)
            self._expected = _gelu(cl.view(sums).numpy(), np.vectorize(math.erf))
            self._theirs = partial(peer.bias_gelu, a, b, bias, self._poisoned())
            self._options |= {"bias": peer.for_cubelet(bias), "epilogue": _gelu}
        result_bytes = math.prod((*batch, m, n)) * (numbers.result or dtype).itemsize
        self.least_bytes = result_bytes + sum(math.prod(x.shape) * x.dtype.itemsize for x in stored)

    def offers(self) -> list[Any]:
        return ops.matmul_algorithms(
            *self._operands, out_dtype=self._case.numbers.result, **self._options
        )

    def timed(self, algorithm: ops.Algorithm) -> Any:
        """The times, or the reason that the algorithm refused. A wrong result is an error."""
        case, peer = self._case, self._peer
        out = peer.for_cubelet(self._poisoned())
        ours = partial(ops.matmul, *self._operands, out=out, **self._options)
        if isinstance(case.algorithm, ops.Algorithm):
            ours = partial(ours, algorithm=algorithm)
        elif case.algorithm != DEFAULT:  # an offered variant has its own split, perhaps evened out
            ours = partial(ours, algorithm=algorithm, split_k=None)
        try:
            ours()
        except _REFUSALS as error:
            return error.message
        work = f"{case}, by {algorithm}"
        actual, tolerance = cl.view(out)[self._rows], case.numbers.tolerance
        timing.require_close(
            work, actual, self._expected, tolerance, atol=tolerance * self._typical
        )
        devices = {"device": peer.device, "peer_device": peer.own_device}
        return timing.compare_checked(ours, self._theirs, **devices)
