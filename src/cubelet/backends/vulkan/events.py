"""Events, as timestamps that the queue writes."""

from __future__ import annotations

import ctypes
from typing import Any

from cubelet.backends.vulkan import structures
from cubelet.backends.vulkan.adapters import Adapter
from cubelet.backends.vulkan.commands import Queue
from cubelet.backends.vulkan.loader import FunctionTable
from cubelet.runtime.device import Event
from cubelet.runtime.queued import QueuedDevice

_QUERIES_PER_POOL = 256
_TIMESTAMP, _BOTTOM_OF_PIPE, _WIDE_AND_WAITED_FOR = 2, 0x2000, 1 | 2


class Clock:
    """Hands out a device's timestamp queries. Its caller holds the device's lock."""

    def __init__(self, vk: FunctionTable, queue: Queue, adapter: Adapter) -> None:
        self._vk, self.queue = vk, queue
        self._period = 1 << adapter.timestamp_bits  # after which the counter wraps
        self._seconds_per_tick: float = adapter.facts.limits.timestampPeriod * 1e-9
        self.spare: list[tuple[int, int]] = []  # a pool, and a position in it

    def stamp(self) -> tuple[int, int]:
        vk = self._vk
        if not self.spare:
            wanted = structures.QueryPoolCreateInfo(
                queryType=_TIMESTAMP, queryCount=_QUERIES_PER_POOL
            )
            pool = vk.create(vk.CreateQueryPool, wanted)
            self.spare += [(pool, position) for position in range(_QUERIES_PER_POOL)]
        recording, query = self.queue.begin_command(), self.spare.pop()
        vk.CmdResetQueryPool(recording, *query, 1)
        vk.CmdWriteTimestamp(recording, _BOTTOM_OF_PIPE, *query)
        self.queue.submit()  # or it would give the time of whatever later submits it
        return query

    def read(self, query: tuple[int, int]) -> int:
        vk, ticks = self._vk, ctypes.c_uint64()
        result = 8, ctypes.byref(ticks), 8, _WIDE_AND_WAITED_FOR
        vk.check(vk.GetQueryPoolResults(vk.handle, *query, 1, *result))
        return ticks.value

    def seconds(self, ticks: int) -> float:
        half = self._period // 2
        return ((ticks + half) % self._period - half) * self._seconds_per_tick


class Timestamp(Event):
    def __init__(self, device: QueuedDevice[Any], clock: Clock) -> None:
        self._device, self._clock = device, clock
        with device.lock:
            self._query = clock.stamp()
            self._batch = clock.queue.latest

    def is_done(self) -> bool:
        with self._device.lock:
            return self._clock.queue.is_done(self._batch)

    def synchronize(self) -> None:
        with self._device.lock:
            self._clock.queue.wait(self._batch)

    def seconds_since(self, earlier: Timestamp) -> float:
        return self._clock.seconds(self._ticks() - earlier._ticks())

    def _ticks(self) -> int:
        with self._device.lock:
            self.synchronize()
            return self._clock.read(self._query)

    def __del__(self) -> None:
        if hasattr(self, "_query"):  # the queue resets it only after this one's write
            self._clock.spare.append(self._query)
