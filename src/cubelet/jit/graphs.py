"""`cl.Graph`: launches that are recorded once and replayed, as a CUDA graph where there is one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

from cubelet.errors import ArgumentError
from cubelet.interop.dynamo import graph_break
from cubelet.jit import recording, streams
from cubelet.jit.call_reader import NamedArray
from cubelet.jit.code_writer import CodeWriter
from cubelet.jit.launching import Step, write_sequence
from cubelet.jit.owners import DeviceMemory
from cubelet.jit.recording import KernelInstance, RecordedAllocation, RecordedLaunch, Recorder
from cubelet.runtime import profiling
from cubelet.runtime.device import Device, Dim3


class Graph:
    """The launches inside `with cl.Graph() as graph:` run as usual, and `replay` runs them again.

    They are replayed on the same arrays, with the same numbers. The graph keeps those arrays.
    """

    def __init__(self) -> None:
        self._recorder: _GraphRecorder | None = None
        self._one_by_one: Callable[[], None] | None = None
        self._at_once: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        if self._recorder:
            raise ArgumentError("a graph is recorded once; make another `cl.Graph`")
        recording.leave_out("another graph")
        self._recorder = _GraphRecorder()
        self._token = recording.active.set(self._recorder)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        recording.active.reset(self._token)
        if failure is not None or (recorder := self._recorder) is None:
            return
        if (device := recorder.device) is None:
            raise ArgumentError("nothing was launched while the graph was being recorded")
        launches = [launch[:3] for launch in recorder.launches]
        if whole := device.graph([(instance[0], *rest) for instance, *rest in launches]):  # type: ignore[misc]
            self._at_once = recorder.sequence([((whole, launches[0][0][1]), (1, 1, 1), [])])
        self._device, self._one_by_one = device, recorder.sequence(launches)

    @graph_break
    def replay(self) -> None:
        """Puts the launches on the current stream."""
        if self._one_by_one is None:
            raise ArgumentError("a graph can be replayed once its `with` statement has ended well")
        recording.leave_out("another graph")
        # A profile times each kernel, and a capture takes no graph.
        if self._at_once is None or profiling.innermost.get() or self._is_captured():
            self._one_by_one()
        else:
            self._at_once()

    def _is_captured(self) -> bool:
        return self._device.is_capturing(streams.current(self._device))


class _GraphRecorder(Recorder):
    """Its launches keep their addresses, so it needs no places, and only holds the memory."""

    def __init__(self) -> None:
        super().__init__([], [], [])
        self._owners: dict[DeviceMemory, None] = {}

    def allocated(self, array: Any, maker: RecordedAllocation) -> None:
        pass

    def launched(
        self,
        device: Device,
        instance: KernelInstance,
        cube_count: Dim3,
        values: list[Any],
        arrays: Sequence[Any],
        owners: Sequence[Any],
    ) -> None:
        if self.device not in (None, device):
            raise ArgumentError(f"a graph is for one device, and got {self.device} and {device}")
        for owner in [part for x in owners for part in getattr(x, "parts", [x])]:
            if not isinstance(owner, DeviceMemory):
                self.leave_out("another library's array")
            self._owners[owner] = None
        self.device = device
        self.launches.append(RecordedLaunch(instance, cube_count, values, []))

    def leave_out(self, what: str) -> None:
        raise ArgumentError(f"a graph holds launches on `cl.Array`s, and cannot hold {what}")

    def sequence(
        self, launches: Sequence[tuple[KernelInstance, Dim3, list[Any]]]
    ) -> Callable[[], None]:
        writer = CodeWriter()
        steps = [Step(instance, *map(writer.known, rest)) for instance, *rest in launches]
        arrays = [NamedArray("", "", writer.known(owner)) for owner in self._owners]
        assert self.device is not None
        write_sequence(writer, self.device, steps, arrays, written=())
        return writer.function()
