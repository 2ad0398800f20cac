"""Streams, and the profiles that time the work on them."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from cubelet.jit import devices
from cubelet.runtime import profiling
from cubelet.runtime.device import Device, Event

_entered: ContextVar[tuple[Stream, ...]] = ContextVar("streams", default=())
# Memory remembers the streams that used it, so a stream is used again and never destroyed.
_spare: defaultdict[Device, list[int]] = defaultdict(list)


class Stream:
    """A queue of work on a device. `with stream:` sends work on its `cl.Array`s there.

    An array that moves to another stream waits for the one that it was on.
    """

    def __init__(self, device: str | Device | None = None) -> None:
        self.device = devices.device(device)
        self._spare = _spare[self.device]
        try:
            self.handle = self._spare.pop()
        except IndexError:
            self.handle = self.device.new_stream()

    def record(self) -> Event:
        return self.device.record(self.handle)

    def wait(self, event: Event) -> None:
        """Later work on this stream starts after the event. The host goes on."""
        self.device.wait_for(event, self.handle)

    def synchronize(self) -> None:
        self.device.synchronize(self.handle)

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._spare.append(self.handle)


class BorrowedStream(Stream):
    """Another library's, which must last as long as the process."""

    def __init__(self, device: Device, handle: int) -> None:
        self.device, self.handle, self._spare = device, handle, []


def current(device: Device) -> int:
    for stream in reversed(_entered.get()):
        if stream.device is device:
            return stream.handle
    return 0


def current_queues() -> list[profiling.Queue]:
    """Where work goes now: that of host arrays and `cl.Array`s, then that of PyTorch's GPU."""
    queues = [(devices.device(), current(devices.device()))]
    queues += [(stream.device, stream.handle) for stream in _entered.get()]
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream()
        queues.append((devices.of_torch(torch, stream.device_index), stream.cuda_stream))
    return queues


@contextmanager
def profile(name: str = "") -> Iterator[profiling.Span]:
    """Times what is inside, and each kernel in it, on device clocks. Spans nest."""
    span = profiling.Span(str(name), current_queues())
    token = profiling.innermost.set(span)
    try:
        yield span
    finally:
        profiling.innermost.reset(token)
        span.close()
