"""How every figure is measured: on the device's clock, from a cold cache, taking turns."""

import statistics
import time
from collections.abc import Callable
from timeit import timeit
from typing import Any, NamedTuple

import numpy as np
from rich.table import Table

import cubelet as cl
from cubelet.cli.options import is_simulator

_ROUNDS = 7
_BURST_SECONDS = 0.015
_MOST_CALLS_IN_A_BURST = 50
_CALLS_IN_A_HOST_BURST = 200
_SETTLING_SECONDS = 0.15  # for the idle threads of the other side to stop spinning
_FLUSH_BYTES = 256 << 20


class Comparison(NamedTuple):
    peer_seconds: float
    our_seconds: float
    ratio: float  # the median over rounds of peer time / our time

    def cells(self) -> list[str]:
        return [duration(self.peer_seconds), duration(self.our_seconds), f"{self.ratio:.3f}"]


def table(title: str, *headers: str) -> Table:
    """Each row ends with the cells of a `Comparison`."""
    return Table(*headers, "Peer's time", "Our time", "Ratio", title=title, box=None)


def compare(device: cl.Device, peer: Callable[[], Any], ours: Callable[[], Any]) -> Comparison:
    return _summary(_rounds(device, peer, ours))


def compare_on_host(peer: Callable[[], Any], ours: Callable[[], Any]) -> Comparison:
    """The time until a warm call returns."""
    count = _CALLS_IN_A_HOST_BURST
    return _summary(
        [[timeit(call, number=count) / count for call in (peer, ours)] for _ in range(9 * _ROUNDS)]
    )


def _summary(rounds: list[list[float]]) -> Comparison:
    ratio = statistics.median(theirs / own for theirs, own in rounds)
    peer_seconds, our_seconds = map(statistics.median, zip(*rounds, strict=True))
    return Comparison(peer_seconds, our_seconds, ratio)


def median_seconds(device: cl.Device, *calls: Callable[[], Any]) -> list[float]:
    return [statistics.median(times) for times in zip(*_rounds(device, *calls), strict=True)]


@cl.kernel(checked=False)
def _flush(words: cl.Tensor) -> None:
    words.lines(4)[cl.ABSOLUTE_POS] = 0


def _rounds(device: cl.Device, *calls: Callable[[], Any]) -> list[list[float]]:
    """Short bursts of each call in turn, so that all meet the same clocks and temperature."""
    is_slow = is_simulator(device)
    words = cl.empty(4 if is_slow else _FLUSH_BYTES // 4, cl.u32, device)

    def burst(call: Callable[[], Any], count: int) -> float:
        timers = []
        if device.uses_host_memory and not is_slow:
            time.sleep(_SETTLING_SECONDS)
        for _ in range(count):
            _flush.over(len(words) // 4)(words)
            stop = device.start_timer()
            call()
            timers.append(stop())
        return statistics.median(seconds() for seconds in timers)

    slowest = max(burst(call, 1 if is_slow else 3) for call in calls)
    count = min(int(_BURST_SECONDS / slowest) + 1, _MOST_CALLS_IN_A_BURST)
    return [[burst(call, count) for call in calls] for _ in range(1 if is_slow else _ROUNDS)]


def require_close(what: str, actual: Any, expected: Any, tolerance: float) -> None:
    """Element by element, to `tolerance` of the element's own size plus a typical one's."""
    allowed = tolerance * (np.abs(expected) + np.abs(expected).mean())
    wrong = np.count_nonzero(~(np.abs(actual - expected) <= allowed))
    if wrong:
        raise cl.Error(f"{what}: {wrong:,} of {expected.size:,} elements are wrong")


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def cuda_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise cl.UnsupportedError(
            "the peer on a GPU needs PyTorch, which is not installed"
        ) from None
    if not torch.cuda.is_available():
        raise cl.UnsupportedError("the peer on a GPU needs PyTorch, but this build has no CUDA")
    return torch


def triton_peers() -> Any:
    try:
        from cubelet.cli.bench import triton_peers
    except ImportError:
        raise cl.UnsupportedError("the peer on a GPU is Triton, which is not installed") from None
    return triton_peers
