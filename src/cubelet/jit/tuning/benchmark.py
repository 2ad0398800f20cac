"""How every figure is measured: checked first, on the device's clock, cold, and taking turns."""

import statistics
import time
from collections.abc import Callable
from functools import partial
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
_REST_SECONDS, _MOST_RESTS = 0.02, 15
_FLUSH_BYTES, _SHADER_FLUSH_BYTES = 256 << 20, 128 << 20  # a binding may hold no more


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
    peer_device: str | Device | None = None,
    tolerance: float | None = None,
) -> Benchmark:
    """Times a call, in short bursts that alternate with its peer's. Caches are flushed each time.

    If both return arrays, those must agree: to `tolerance`, or by default to half their digits.
    The clock is that of `device`; by default, of the arrays returned, or else the current one.
    A peer that runs elsewhere is timed on `peer_device`.
    """
    calls = [function] if peer is None else [function, peer]
    returned = [call() for call in calls]
    ours, theirs = (results.numbers_in(x) if peer else [] for x in (returned[0], returned[-1]))
    if ours and theirs and (complaint := results.difference(ours, theirs, tolerance)):
        raise Error(f"the function and its peer disagree: {complaint}")
    arrays = results.arrays_in(returned)
    chosen = arrays[0].device if arrays and device is None else devices.device(device)
    places = chosen, devices.device(peer_device or chosen)
    timers = {place: _Timer(place) for place in dict.fromkeys(places)}
    bursts = [
        partial(timers[place].burst, call) for place, call in zip(places, calls, strict=False)
    ]
    is_slow = chosen.target.is_simulated
    slowest = max(burst(1 if is_slow else 3) for burst in bursts)
    count = min(int(_BURST_SECONDS / max(slowest, 1e-9)) + 1, _MOST_CALLS_IN_A_BURST)
    rounds = [[burst(count) for burst in bursts] for _ in range(1 if is_slow else _ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    if peer is None:
        return Benchmark(medians[0])
    if not all(map(all, rounds)):  # browsers round their clocks
        raise Error(f"the calls are too quick for the clock of {chosen}; compare longer ones")
    return Benchmark(medians[0], medians[1], statistics.median(b / a for a, b in rounds))


def wait_for_idle_threads() -> None:
    """Until the other side's stop spinning. OpenBLAS's go on for over 0.1 s."""
    for _ in range(_MOST_RESTS):
        before = time.process_time()
        time.sleep(_REST_SECONDS)
        if time.process_time() - before < _REST_SECONDS * 0.75:
            return


@kernel(checked=False)
def _flush(words: Any) -> None:
    words.lines(4)[ABSOLUTE_POS] = 0


class _Timer:
    def __init__(self, device: Device) -> None:
        self._device = device
        size = _SHADER_FLUSH_BYTES if device.target.is_shader else _FLUSH_BYTES
        self._words = creation.empty(4 if device.target.is_simulated else size // 4, u32, device)
        self._stream = next((s for d, s in reversed(streams.current_queues()) if d is device), 0)

    def burst(self, call: Callable[[], Any], count: int) -> float:
        device, words, stream, events = self._device, self._words, self._stream, []
        if device.uses_host_memory and not device.target.is_simulated:
            wait_for_idle_threads()
        for _ in range(count):
            _flush.over(len(words) // 4)(words)
            words._owner.before_use(stream)
            start = device.record(stream)
            call()
            events.append((start, device.record(stream)))
        return statistics.median(end.seconds_since(start) for start, end in events)
