"""Spans of work, timed on the clocks of the devices that did it."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from cubelet.errors import ArgumentError
from cubelet.runtime.device import Device, Dim3, Event, Program

Queue: TypeAlias = tuple[Device, int]  # a stream of a device

innermost: ContextVar[Span | None] = ContextVar("span", default=None)


class KernelTime(NamedTuple):
    name: str
    device: str
    calls: int
    seconds: float  # in all


class _Launch(NamedTuple):
    name: str
    queue: Queue
    start: Event
    end: Event


class Span:
    """What `cl.profile` gives. Its results can be read once its `with` statement has ended."""

    def __init__(self, name: str, queues: list[Queue]) -> None:
        self.name = name
        self.children: list[Span] = []
        self._parent = innermost.get()
        self._launches: list[_Launch] = []
        self._starts: dict[Queue, tuple[Event, float]] = {}  # with the host's time
        self._ends: dict[Queue, Event] | None = None
        if self._parent:
            self._parent.children.append(self)
        for queue in queues:
            self._watch(queue)

    def _watch(self, queue: Queue) -> None:
        if queue not in self._starts and not queue[0].is_capturing(queue[1]):
            if self._parent:
                self._parent._watch(queue)
            self._starts[queue] = queue[0].record(queue[1]), time.perf_counter()

    def launch(
        self, device: Device, program: Program, count: Dim3, values: Any, stream: int
    ) -> None:
        if device.is_capturing(stream):
            program.launch(count, values, stream)
            return
        self._watch((device, stream))
        start = device.record(stream)
        program.launch(count, values, stream)
        self._launches.append(_Launch(program.name, (device, stream), start, device.record(stream)))

    def close(self) -> None:
        self._ends = {queue: queue[0].record(queue[1]) for queue in self._starts}

    def _all(self) -> Iterator[Span]:
        yield self
        for child in self.children:
            yield from child._all()

    def _all_launches(self) -> list[_Launch]:
        return [launch for span in self._all() for launch in span._launches]

    def _durations(self) -> dict[Queue, float]:
        """On the queues that ran a kernel; or, if none did, on all that were current."""
        if self._ends is None:
            raise ArgumentError(f"the span {self.name!r} has no times until its `with` has ended")
        used = {launch.queue for launch in self._all_launches()} or self._ends.keys()
        return {queue: self._ends[queue].seconds_since(self._starts[queue][0]) for queue in used}

    @property
    def seconds(self) -> float:
        """It waits for the work that the span started."""
        return max(self._durations().values(), default=0.0)

    @property
    def kernels(self) -> list[KernelTime]:
        """Those of the spans inside this one too, the slowest first."""
        times = defaultdict(list)
        for name, (device, _), start, end in self._all_launches():
            times[name, device.name].append(end.seconds_since(start))
        rows = (KernelTime(*kernel, len(each), sum(each)) for kernel, each in times.items())
        return sorted(rows, key=lambda row: -row.seconds)

    def table(self) -> str:
        rows = [("Kernel", "Device", "Calls", "Total µs", "Mean µs")] + [
            (name, device, str(calls), f"{seconds * 1e6:.1f}", f"{seconds * 1e6 / calls:.1f}")
            for name, device, calls, seconds in self.kernels
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map("{:{}{}}".format, row, "<<>>>", widths)) for row in rows)

    def save_trace(self, path: str | Path) -> None:
        """As Chrome's trace events, which Perfetto opens. Each stream is a track."""
        tracks = {queue: number for number, queue in enumerate(self._starts, 1)}
        first = min((host_time for _, host_time in self._starts.values()), default=0)

        def interval(name: str, kind: str, queue: Queue, start: Event, seconds: float) -> Any:
            origin, host_time = self._starts[queue]
            at = host_time - first + start.seconds_since(origin)
            place = {"pid": 1, "tid": tracks[queue], "ts": at * 1e6, "dur": seconds * 1e6}
            return {"name": name, "cat": kind, "ph": "X", **place}

        events = [
            {
                "name": "thread_name",
                "ph": "M",
                "pid": 1,
                "tid": number,
                "args": {"name": f"{device} stream {stream}"},
            }
            for (device, stream), number in tracks.items()
        ]
        for span in self._all():
            for queue, seconds in span._durations().items():
                events.append(interval(span.name, "span", queue, span._starts[queue][0], seconds))
            for name, queue, start, end in span._launches:
                events.append(interval(name, "kernel", queue, start, end.seconds_since(start)))
        Path(path).write_text(json.dumps({"traceEvents": events}), "utf-8")

    def __repr__(self) -> str:
        return f"<cl.profile span {self.name!r}>"
