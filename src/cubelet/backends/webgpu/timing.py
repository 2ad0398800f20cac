"""Events on the GPU's clock."""

from __future__ import annotations

import numpy as np

from cubelet.backends.webgpu.gpu import Adapter
from cubelet.backends.webgpu.memory import BufferDevice
from cubelet.runtime.device import Event
from cubelet.runtime.queued import BufferPosition

_MOST_UNREAD = 2048


def has_clock(adapter: Adapter) -> bool:
    # Metal may run a timestamp beside earlier work, since the two share no resource.
    needed = {"timestamps", "timestamps between passes"}
    return needed <= adapter.features and adapter.backend != "Metal"


class Clock:
    """Its methods need the device's lock. Timestamps are fetched together, once one is wanted."""

    def __init__(self, device: BufferDevice) -> None:
        self._device, gpu = device, device.gpu
        self.seconds_per_tick = gpu.seconds_per_tick()
        self._timestamps = gpu.timestamps(_MOST_UNREAD)
        self._resolved = gpu.buffer(8 * _MOST_UNREAD, "QueryResolve", "CopySrc")
        self._unread: list[Timestamp] = []

    def record(self) -> Timestamp:
        device = self._device
        if len(self._unread) == _MOST_UNREAD:
            self.read()
        device.gpu.write_timestamp(device.batches.encoder(), self._timestamps, len(self._unread))
        self._unread.append(Timestamp(device, self))
        return self._unread[-1]

    def read(self) -> None:
        device, ticks = self._device, np.empty(len(self._unread), np.uint64)
        device.gpu.resolve(device.batches.encoder(), self._resolved, self._timestamps, len(ticks))
        device.download(ticks.ctypes.data, BufferPosition(self._resolved, 0), ticks.nbytes)
        for event, value in zip(self._unread, ticks.tolist(), strict=True):
            event.ticks = value
        self._unread.clear()


class Timestamp(Event):
    def __init__(self, device: BufferDevice, clock: Clock) -> None:
        self.device, self._clock, self._batch = device, clock, device.batches.current
        self.ticks = -1  # until the clock is read

    def is_done(self) -> bool:
        with self.device.lock:
            return self.device.batches.is_done(self._batch)

    def synchronize(self) -> None:
        with self.device.lock:
            self.device.batches.wait(self._batch)

    def seconds_since(self, earlier: Timestamp) -> float:
        return (self._read() - earlier._read()) * self._clock.seconds_per_tick

    def _read(self) -> int:
        with self.device.lock:
            if self.ticks < 0:
                self._clock.read()
            return self.ticks
