"""What the suites share: tables, checks, peers, and the host's time for a call."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from timeit import repeat, timeit
from typing import Any

from rich.table import Table

import cubelet as cl
from cubelet import testing
from cubelet.jit.tuning.benchmark import Benchmark, wait_for_idle_threads

_HOST_ROUNDS, _CALLS_IN_A_ROUND = 63, 200
_WARM_ROUNDS, _WARM_BURST_SECONDS = 9, 0.004
_SLOW_ROUNDS, _SLOW_SECONDS = 3, 0.05  # for a call that takes so long
_is_warm = ContextVar("is_warm", default=False)


def table(title: str, *headers: str) -> Table:
    """Each row ends with `cells`."""
    return Table(*headers, "Peer's time", "Our time", "Ratio", title=title, box=None)


def cells(result: Benchmark) -> list[str]:
    return [duration(result.peer_seconds or 0), duration(result.seconds), f"{result.ratio:.3f}"]


def spread(ratios: list[float]) -> str:
    """The three figures of a random sweep."""
    mean, ratios = statistics.geometric_mean(ratios), sorted(ratios)
    tenth = ratios[len(ratios) // 10]
    return f"Geometric mean {mean:.2f}; a tenth are under {tenth:.2f}; the worst is {ratios[0]:.2f}"


def compare_checked(ours: Callable[[], Any], peer: Callable[[], Any], **devices: Any) -> Benchmark:
    """For results that the suite has checked itself, because the peer's are of another form."""

    def run(call: Callable[[], Any]) -> None:
        call()

    if _is_warm.get():
        return _compare_warm(ours, peer)
    return cl.benchmark(partial(run, ours), partial(run, peer), **devices)


@contextmanager
def warm_caches() -> Iterator[None]:
    """`compare_checked` then times calls back to back, as a program's loop makes them."""
    token = _is_warm.set(True)
    try:
        yield
    finally:
        _is_warm.reset(token)


def _compare_warm(ours: Callable[[], Any], peer: Callable[[], Any]) -> Benchmark:
    if not (device := cl.device()).uses_host_memory:
        raise cl.ArgumentError(f"--warm is for the CPU, and this is {device}")

    def burst(call: Callable[[], Any], count: int) -> float:
        if device.multiprocessors > 1:
            wait_for_idle_threads()
        if not is_slow:
            call()
        return timeit(call, number=count) / count

    is_slow = any(min(repeat(call, number=1, repeat=2)) > _SLOW_SECONDS for call in (ours, peer))
    count = 1 if is_slow else int(_WARM_BURST_SECONDS / max(burst(ours, 2), burst(peer, 2))) + 1
    rounds = range(_SLOW_ROUNDS if is_slow else _WARM_ROUNDS)
    return _medians([(burst(ours, count), burst(peer, count)) for _ in rounds])


def compare_on_host(
    ours: Callable[[], Any], peer: Callable[[], Any], calls: int = _CALLS_IN_A_ROUND
) -> Benchmark:
    """The time until a warm call returns."""

    def burst(call: Callable[[], Any]) -> float:
        cl.synchronize()
        return timeit(call, number=calls) / calls

    return _medians([(burst(ours), burst(peer)) for _ in range(_HOST_ROUNDS)])


def _medians(rounds: list[tuple[float, float]]) -> Benchmark:
    own, theirs = map(statistics.median, zip(*rounds, strict=True))
    return Benchmark(own, theirs, statistics.median(b / a for a, b in rounds))


def require_close(
    what: str, actual: Any, expected: Any, rtol: float, atol: float | None = None
) -> None:
    try:
        testing.assert_close(actual, expected, rtol=rtol, atol=atol)
    except AssertionError as error:
        raise cl.Error(f"{what}: {error}") from None


def require_near(what: str, actual: Any, expected: Any, tolerance: float) -> None:
    """For PyTorch's tensors, where the peer has rounded too."""
    actual, expected = actual.detach().float(), expected.detach().float()
    if not (error := float((actual - expected).norm() / expected.norm())) < tolerance:
        raise cl.Error(f"{what}: the results differ by {error:.2g} of their norm")


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def pytorch() -> Any:
    try:
        import torch
    except ImportError:
        raise cl.UnsupportedError("this peer needs PyTorch, which is not installed") from None
    return torch


def cuda_torch() -> Any:
    torch = pytorch()
    if not torch.cuda.is_available():
        raise cl.UnsupportedError("the peer on a GPU needs PyTorch, but this build has no CUDA")
    return torch


def require_torch_place(device: cl.Device) -> None:
    if device.target.is_shader or device.target.is_simulated:
        raise cl.UnsupportedError(f"PyTorch's tensors cannot live on {device}")


def torch_place(device: cl.Device) -> str:
    """Where PyTorch works beside a device. Its ROCm builds call their GPUs cuda too."""
    if device.uses_host_memory:
        return "cpu"
    return "cuda" if device.target.is_shader else f"cuda:{device.dlpack_device[1]}"


def triton_peers() -> Any:
    try:
        from cubelet.cli.bench import triton_peers
    except ImportError:
        raise cl.UnsupportedError("the peer on a GPU is Triton, which is not installed") from None
    return triton_peers
