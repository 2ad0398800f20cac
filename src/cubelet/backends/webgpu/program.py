"""A kernel on a WebGPU device: which bindings its tensors get, and its pipeline for each choice."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

from cubelet import ir
from cubelet.backends.webgpu import linking
from cubelet.backends.webgpu.gpu import Buffer, BufferRange, Pipeline
from cubelet.backends.webgpu.memory import BufferDevice
from cubelet.errors import UnsupportedError
from cubelet.runtime import packing
from cubelet.runtime.device import Converter, Dim3
from cubelet.runtime.executable import Executable
from cubelet.runtime.queued import BufferPosition, QueuedProgram

_BARRIER = re.compile("workgroup(Barrier|UniformLoad)")
_ROW_BYTES = 16  # a shader may see any binding as an array of vec4<u32>


@dataclass(slots=True, eq=False)
class _Group:
    """The buffer parameters that share a binding, and the bytes of a buffer that they cover."""

    buffer: Buffer
    low: int
    high: int
    positions: list[int]
    is_writable: bool = False  # even if none of these is written


class WebGpuProgram(QueuedProgram):
    def __init__(self, device: BufferDevice, executable: Executable) -> None:
        self.name, self._device, self._executable = executable.name, device, executable
        self._params = cast("list[ir.Param | ir.Buffer]", executable.params)  # no tensor maps
        self._positions = [n for n, each in enumerate(self._params) if isinstance(each, ir.Buffer)]
        self._layout, _ = packing.layout([packing.code(param) for param in self._params])
        self._argument_bytes = _rounded_up(self._layout.size, _ROW_BYTES)
        if self._argument_bytes > device.most_argument_bytes:
            raise UnsupportedError(
                f"kernel `{self.name}` takes {self._argument_bytes:,} bytes of arguments, "
                f"but {device} allows {device.most_argument_bytes:,}"
            )
        self._written = frozenset(executable.facts["written"])
        self._steering: list[int] = []  # see `steering`
        if device.gpu.checks_uniformity and _BARRIER.search(executable.source):
            # Of a kernel that was compiled elsewhere, any tensor may steer.
            read_only = [n for n in self._positions if n not in self._written]
            self._steering = executable.facts.get("steering", read_only)
        self._pipelines: dict[tuple[tuple[int, ...], tuple[int, ...]], Pipeline] = {}
        super().__init__(device, executable)

    def converter(self, position: int, argument: Any) -> Converter | None:
        """A view becomes its address and its span around that, or None if it is empty."""
        param = self._params[position]
        if not isinstance(param, ir.Buffer):
            return packing.converter(param)
        low, high = argument.span()
        if low == high:
            return lambda address: None
        before, after = argument.address - low, high - argument.address
        return lambda address: (address, before, after)

    def dispatch(self, cube_count: Dim3 | BufferPosition[Any], values: list[Any]) -> None:
        device, values = self._device, list(values)
        groups = self._group(values)
        if len(groups) > device.most_bindings:
            self._dispatch_gathered(cube_count, values, groups)
        else:
            self._dispatch(cube_count, values, groups)

    def _group(self, values: list[Any]) -> list[_Group]:
        """In order of first use. Also turns each view among the values into its offset."""
        device, spans = self._device, {}
        by_buffer: dict[Buffer, _Group] = {}
        copies = self._copy_steering(values) if self._steering else None
        for position in self._positions:
            if values[position] is None:
                buffer, offset, before, after = device.placeholder, 0, 0, _ROW_BYTES
            else:
                address, before, after = values[position]
                buffer, offset = (copies and copies.get(position)) or device.place(address)
            values[position] = offset
            spans[position] = low, high = offset - before, offset + after
            if group := by_buffer.get(buffer):
                group.low, group.high = min(group.low, low), max(group.high, high)
                group.positions.append(position)
            else:
                by_buffer[buffer] = _Group(buffer, low, high, [position])
        groups = list(by_buffer.values())
        if all(buffer.size <= device.most_binding_bytes for buffer in by_buffer):
            return groups
        return _by_first_use([part for group in groups for part in self._split(group, spans)])

    def _copy_steering(self, values: list[Any]) -> dict[int, BufferPosition[Buffer]]:
        """Gives each steering tensor that is in a written buffer a place in one that is not."""
        device = self._device
        places = {n: device.place(values[n][0]) for n in self._positions if values[n]}
        written = {place.buffer for n, place in places.items() if n in self._written}
        windows = {}
        for position, (buffer, offset) in places.items():
            if position in self._steering and buffer in written:
                _, before, after = values[position]
                windows[position] = self._cover(_Group(buffer, offset - before, offset + after, []))
        if not windows:
            return {}
        *starts, size = self._side_by_side(windows.values())
        spare, copies = device.steering_copies.of(size), {}
        for (position, window), start in zip(windows.items(), starts, strict=True):
            device.batches.copy(
                BufferPosition(spare, start), BufferPosition(*window[:2]), window.size
            )
            copies[position] = BufferPosition(spare, start + places[position].offset - window.start)
        return copies

    def _side_by_side(self, windows: Iterable[BufferRange]) -> list[int]:
        """Where a copy of each would start in one buffer, and then that buffer's size."""
        starts = [0]
        for window in windows:
            starts.append(_rounded_up(starts[-1] + window.size, self._device.binding_alignment))
        return starts

    def _split(self, group: _Group, spans: dict[int, tuple[int, int]]) -> list[_Group]:
        """If one binding cannot cover it. WebGPU forbids writable bindings that overlap."""
        if self._cover(group).size <= self._device.most_binding_bytes:
            return [group]
        # It also forbids binding one buffer both read-only and writable.
        is_writable = not self._written.isdisjoint(group.positions)
        parts: list[_Group] = []
        for position in sorted(group.positions, key=spans.__getitem__):
            view = _Group(group.buffer, *spans[position], [position], is_writable)
            if parts and self._cover(view).start < parts[-1].high:
                parts[-1].high = max(parts[-1].high, view.high)
                bisect.insort(parts[-1].positions, position)
            else:
                parts.append(view)
        for part in parts:
            self._require_fit(part)
        return parts

    def _dispatch(
        self, cube_count: Dim3 | BufferPosition[Buffer], values: list[Any], groups: list[_Group]
    ) -> None:
        """The groups are in order of first use."""
        device, windows, numbers, writable = self._device, [], {}, []
        for number, group in enumerate(groups):
            if group.buffer.size <= device.most_binding_bytes:  # one bind group serves all views
                window = BufferRange(group.buffer, 0, group.buffer.size)
            else:
                window = self._cover(group)
            windows.append(window)
            if group.is_writable:
                writable.append(number)
            for position in group.positions:
                numbers[position] = number
                values[position] -= window.start
        choice = tuple([numbers[position] for position in self._positions]), tuple(writable)
        pipeline = self._pipelines.get(choice) or self._link(*choice)
        device.batches.dispatch(pipeline, tuple(windows), self._layout, values, cube_count)

    def _dispatch_gathered(
        self, cube_count: Dim3 | BufferPosition[Buffer], values: list[Any], groups: list[_Group]
    ) -> None:
        """With too few bindings, the smallest groups share one, as copies in a scratch buffer."""
        device, by_size = self._device, sorted(groups, key=lambda group: group.high - group.low)
        by_size.sort(key=lambda group: any(n in self._steering for n in group.positions))
        count = len(groups) - device.most_bindings + 1
        gathered, kept = by_size[:count], by_size[count:]
        positions = sorted(position for group in gathered for position in group.positions)
        windows = [self._cover(group) for group in gathered]
        *starts, size = self._side_by_side(windows)
        if size > device.most_binding_bytes:
            raise UnsupportedError(
                f"kernel `{self.name}` needs {len(groups)} storage buffers, but {device} binds at "
                f"most {device.most_bindings} (max-storage-buffers-per-shader-stage), and the "
                f"{count} smallest, of {size:,} bytes in all, are too large to share one binding "
                f"of {device.most_binding_bytes:,}; pass fewer or smaller arrays to each launch"
            )
        scratch = device.scratch.of(size)
        for group, window, start in zip(gathered, windows, starts, strict=True):
            device.batches.copy(
                BufferPosition(scratch, start), BufferPosition(*window[:2]), window.size
            )
            for position in group.positions:
                values[position] += start - window.start
        kept.append(_Group(scratch, 0, size, positions))
        self._dispatch(cube_count, values, _by_first_use(kept))
        for group, window, start in zip(gathered, windows, starts, strict=True):
            if not self._written.isdisjoint(group.positions):
                device.batches.copy(
                    BufferPosition(*window[:2]), BufferPosition(scratch, start), window.size
                )

    def _cover(self, group: _Group) -> BufferRange:
        start = group.low - group.low % self._device.binding_alignment
        return BufferRange(group.buffer, start, _rounded_up(group.high, _ROW_BYTES) - start)

    def _require_fit(self, group: _Group) -> None:
        size, limit = self._cover(group).size, self._device.most_binding_bytes
        if size <= limit:
            return
        names = ", ".join(f"`{self._params[position].name}`" for position in group.positions)
        verb = "spans" if len(group.positions) == 1 else "overlap or touch, and together span"
        raise UnsupportedError(
            f"kernel `{self.name}`: {names} {verb} {size:,} bytes, but {self._device} binds at "
            f"most {limit:,} at once (max-storage-buffer-binding-size); work on the data in "
            "smaller pieces, or on another device"
        )

    def _link(self, sharing: tuple[int, ...], writable: tuple[int, ...]) -> Pipeline:
        source, is_written = linking.link(self._executable, sharing, writable)
        self._pipelines[sharing, writable] = pipeline = self._device.gpu.pipeline(
            self.name, source, linking.ENTRY, self._argument_bytes, is_written
        )
        return pipeline


def _by_first_use(groups: list[_Group]) -> list[_Group]:
    return sorted(groups, key=lambda group: group.positions[0])


def _rounded_up(number: int, step: int) -> int:
    return number + -number % step
