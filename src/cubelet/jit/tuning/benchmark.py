"""How every figure is measured: checked first, on the device's clock, cold, and taking turns."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from cubelet.errors import Error
from cubelet.jit import creation, devices, streams
from cubelet.jit.kernel import kernel
from cubelet.jit.tuning import results
from cubelet.lang.dtypes import u32
from cubelet.lang.topology import ABSOLUTE_POS
from cubelet.runtime.device import Device

_ROUNDS = 7
_BURST_SECONDS = 0.015
_MOST_CALLS_IN_A_BURST = 50
_SETTLING_SECONDS = 0.15  # for the idle threads of the other side to stop spinning
_FLUSH_BYTES = 256 << 20


class Benchmark(NamedTuple):
    """Medians over the rounds."""

    seconds: float
    peer_seconds: float | None = None
    ratio: float | None = None  # the peer's time divided by ours


def benchmark(
    function: Callable[[], Any],
    peer: Callable[[], Any] | None = None,
    *,
    device: str | Device | None = None,
    tolerance: float | None = None,
) -> Benchmark:
    """Times a call, in short bursts that alternate with its peer's. Caches are flushed each time.

    If both return arrays, those must agree: to `tolerance`, or by default to half their digits.
    The clock is that of `device`; by default, of the arrays returned, or else the current one.
    """
    calls = [function] if peer is None else [function, peer]
    returned = [call() for call in calls]
    ours, theirs = (results.numbers_in(x) if peer else [] for x in (returned[0], returned[-1]))
    if ours and theirs and (complaint := results.difference(ours, theirs, tolerance)):
        raise Error(f"the function and its peer disagree: {complaint}")
    arrays = results.arrays_in(returned)
    chosen = arrays[0].device if arrays and device is None else devices.device(device)
    rounds = _rounds(chosen, calls)
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    if peer is None:
        return Benchmark(medians[0])
    return Benchmark(medians[0], medians[1], statistics.median(b / a for a, b in rounds))


@kernel(checked=False)
def _flush(words: Any) -> None:
    words.lines(4)[ABSOLUTE_POS] = 0


def _rounds(device: Device, calls: list[Callable[[], Any]]) -> list[list[float]]:
    is_slow = device.target.is_simulated
    words = creation.empty(4 if is_slow else _FLUSH_BYTES // 4, u32, device)
    stream = next((s for d, s in reversed(streams.current_queues()) if d is device), 0)

    def burst(call: Callable[[], Any], count: int) -> float:
        if device.uses_host_memory and not is_slow:
            time.sleep(_SETTLING_SECONDS)
        events = []
        for _ in range(count):
            _flush.over(len(words) // 4)(words)
            words._owner.before_use(stream)
            start = device.record(stream)
            call()
            events.append((start, device.record(stream)))
        return statistics.median(end.seconds_since(start) for start, end in events)

    slowest = max(burst(call, 1 if is_slow else 3) for call in calls)
    count = min(int(_BURST_SECONDS / max(slowest, 1e-9)) + 1, _MOST_CALLS_IN_A_BURST)
    return [[burst(call, count) for call in calls] for _ in range(1 if is_slow else _ROUNDS)]
