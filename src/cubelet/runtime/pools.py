"""A device's memory pool. Small allocations are slices of pages, and large ones have a page each.

Memory is handed out again as soon as it is returned. Its next use waits, on the device, for the
streams that used it last.

Under the `exclusive_pages` setting nothing is pooled, so that a sanitizer sees each array apart: an
allocation is one of the driver's own, of the exact size, and goes back to the driver when it dies.
"""

from __future__ import annotations

import bisect
import gc
import logging
import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from cubelet.errors import OutOfMemoryError
from cubelet.runtime import settings
from cubelet.runtime.locks import fork_safe_lock
from cubelet.runtime.memory import ALLOCATION_ALIGNMENT

SLICED_PAGE_BYTES = 4 << 20
LARGEST_SLICE_BYTES = 1 << 20
_SIZES_PER_DOUBLING = 8  # of large pages, so one wastes an eighth at most

_log = logging.getLogger("cubelet.memory")
_lock = fork_safe_lock()


class PageSource(Protocol):
    """What a pool needs of its device. `Device` says what each member means."""

    allocation_limit: tuple[int, str]

    def allocate(self, byte_count: int) -> int | None: ...
    def free(self, address: int) -> None: ...
    def wait(self, stream: int | None = None) -> None: ...
    def order(self, earlier: int, later: int) -> None: ...
    def is_capturing(self, stream: int | None = None) -> bool: ...


class MemoryUsage(NamedTuple):
    """In bytes, but for the counts."""

    in_use: int
    reserved: int  # from the driver
    peak_in_use: int
    allocations: int
    pages: int


@dataclass(eq=False)
class _Page:
    address: int
    size: int
    is_sliced: bool
    gaps: list[tuple[int, int]]  # (start, end), in order
    streams: set[int] = field(default_factory=set)  # that may still be using a gap
    idle_since: float | None = None
    is_exclusive: bool = False  # it serves one allocation, and is then released

    def take(self, size: int) -> int | None:
        fitting = (
            (end - start, n) for n, (start, end) in enumerate(self.gaps) if end - start >= size
        )
        _, best = min(fitting, default=(0, None))
        if best is None:
            return None
        start, end = self.gaps[best]
        self.gaps[best : best + 1] = [(start + size, end)] * (start + size < end)
        self.idle_since = None
        return start

    def give(self, start: int, end: int, when: float) -> None:
        first = last = bisect.bisect(self.gaps, (start, end))
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if last < len(self.gaps) and self.gaps[last][0] == end:
            end = self.gaps[last][1]
            last += 1
        self.gaps[first:last] = [(start, end)]
        if end - start == self.size:
            self.idle_since = when


class Allocation:
    """Memory from a pool. It goes back when this object does."""

    __slots__ = ("__weakref__", "_page", "_pool", "_size", "address", "is_exported", "streams")

    def __init__(self, pool: MemoryPool, page: _Page, offset: int, size: int) -> None:
        self._pool, self._page, self._size = pool, page, size
        self.address = page.address + offset
        self.streams = set(page.streams)  # those that may still be at work on it
        self.is_exported = False  # so used on streams that we never hear of

    def before_use(self, stream: int) -> None:
        if stream in self.streams and len(self.streams) == 1:
            return
        device = self._pool.device
        if device.is_capturing(stream):  # a graph may run at any later time
            self._pool.captured.add(self)
            return
        for earlier in self.streams - {stream}:
            device.order(earlier, stream)
        self.streams = {stream}

    def __del__(self) -> None:
        # This may run in the middle of anything, so it only leaves a note.
        pool = self._pool
        pool.returned.append(
            (self._page, self.address, self._size, self.streams, self.is_exported, pool.clock())
        )


class MemoryPool:
    clock = staticmethod(time.monotonic)  # a finaliser may outlive this module's globals

    def __init__(self, device: PageSource) -> None:
        self.device = device
        self.returned: deque[tuple[_Page, int, int, set[int], bool, float]] = deque()
        self.captured: set[Allocation] = set()
        self._pages: list[_Page] = []
        self._in_use = self._peak = self._count = 0
        self._earliest_idle = math.inf  # no page has been idle since before then

    def allocate(self, byte_count: int) -> Allocation:
        most, limit = self.device.allocation_limit
        if byte_count > most:
            raise OutOfMemoryError(
                f"{self.device} cannot allocate {byte_count:,} bytes: "
                f"its {limit} allows {most:,} in one array"
            )
        is_exclusive, size = settings.current.exclusive_pages, max(byte_count, 1)
        with _lock:
            self._take_back()
            if is_exclusive:
                self._release_overdue()
                page, offset = self._exclusive_page(size), 0
            else:
                size += -size % ALLOCATION_ALIGNMENT
                reused = self._reuse(size)  # first, so no page is released only to be replaced
                self._release_overdue()
                page, offset, size = reused or self._grow(size, byte_count)
            self._in_use, self._count = self._in_use + size, self._count + 1
            self._peak = max(self._peak, self._in_use)
            return Allocation(self, page, offset, size)

    def usage(self) -> MemoryUsage:
        with _lock:
            self.tidy()
            return MemoryUsage(
                self._in_use, self._reserved, self._peak, self._count, len(self._pages)
            )

    def tidy(self) -> None:
        """Takes back what was returned, and releases the pages that have been idle for long."""
        with _lock:
            self._take_back()
            self._release_overdue()

    def release(self) -> None:
        with _lock:
            self._take_back()
            self._release(idle_before=math.inf)

    def _take_back(self) -> None:
        while self.returned:
            page, address, size, streams, is_exported, when = self.returned.popleft()
            if is_exported:
                self.device.wait()
            if page.is_exclusive:
                when = -math.inf  # so it is overdue at once
            page.give(address - page.address, address - page.address + size, when)
            page.streams = streams | (page.streams if page.is_sliced else set())
            self._in_use, self._count = self._in_use - size, self._count - 1
            self._earliest_idle = min(self._earliest_idle, when)

    def _release_overdue(self) -> None:
        idle_before = self.clock() - settings.current.memory_idle_seconds
        if self._earliest_idle <= idle_before:
            self._release(idle_before)
            times = (page.idle_since for page in self._pages if page.idle_since is not None)
            self._earliest_idle = min(times, default=math.inf)

    @property
    def _reserved(self) -> int:
        return sum(page.size for page in self._pages)

    def _release(self, idle_before: float) -> None:
        idle = [p for p in self._pages if p.idle_since is not None and p.idle_since <= idle_before]
        if idle and not self.device.is_capturing():
            self.device.wait()
            for page in idle:
                self._pages.remove(page)
                self.device.free(page.address)
            _log.debug("%s released %d idle pages", self.device, len(idle))

    def _reuse(self, size: int) -> tuple[_Page, int, int] | None:
        for page in self._pages:
            is_fit = (
                size <= LARGEST_SLICE_BYTES if page.is_sliced else size <= page.size <= 1.25 * size
            )
            taken = size if page.is_sliced else page.size
            is_free = is_fit and page.gaps and not page.is_exclusive
            if is_free and (offset := page.take(taken)) is not None:
                return page, offset, taken
        return None

    def _grow(self, size: int, byte_count: int) -> tuple[_Page, int, int]:
        is_sliced, step = (
            size <= LARGEST_SLICE_BYTES,
            (1 << size.bit_length() - 1) // _SIZES_PER_DOUBLING,
        )
        page = self._new_page(SLICED_PAGE_BYTES if is_sliced else size + -size % step, is_sliced)
        if page is None:
            self._make_room()
            if found := self._reuse(size):
                return found
            page = self._new_page(size, is_sliced=False)
        if page is None:
            raise self._out_of_memory(byte_count)
        taken = size if page.is_sliced else page.size
        return page, page.take(taken) or 0, taken

    def _exclusive_page(self, size: int) -> _Page:
        if (page := self._new_page(size, is_sliced=False)) is None:
            self._make_room()
            if (page := self._new_page(size, is_sliced=False)) is None:
                raise self._out_of_memory(size)
        page.is_exclusive = True
        page.take(size)
        return page

    def _make_room(self) -> None:
        gc.collect()  # arrays in cycles
        self.release()

    def _out_of_memory(self, byte_count: int) -> OutOfMemoryError:
        limit = settings.current.memory_limit
        capped = f", and the `memory_limit` setting is {limit:,}" if limit else ""
        return OutOfMemoryError(
            f"{self.device} cannot allocate {byte_count:,} bytes: Cubelet is using "
            f"{self._in_use:,} of the {self._reserved:,} that it has reserved{capped}"
        )

    def _new_page(self, size: int, is_sliced: bool) -> _Page | None:
        if size + self._reserved > (settings.current.memory_limit or 2**62):
            return None
        if (address := self.device.allocate(size)) is None:
            return None
        self._pages.append(_Page(address, size, is_sliced, [(0, size)]))
        _log.debug("%s reserved %d bytes", self.device, size)
        return self._pages[-1]
