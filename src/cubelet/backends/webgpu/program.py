"""A kernel on a WebGPU device: which bindings its tensors get, and its pipeline for each choice."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from cubelet import ir
from cubelet.backends.webgpu import linking
from cubelet.backends.webgpu.native import Buffer, Pipeline, Window
from cubelet.errors import UnsupportedError
from cubelet.runtime import packing
from cubelet.runtime.device import Converter, Dim3
from cubelet.runtime.executable import Executable
from cubelet.runtime.queued import Place, QueuedProgram

if TYPE_CHECKING:
    from cubelet.backends.webgpu.device import WebGpuDevice

_ROW_BYTES = 16  # a shader may see any binding as an array of vec4<u32>


@dataclass(slots=True, eq=False)
class _Group:
    """The buffer parameters that lie in one buffer, and the bytes of it that they cover."""

    buffer: Buffer
    low: int
    high: int
    positions: list[int]


class WebGpuProgram(QueuedProgram):
    def __init__(self, device: WebGpuDevice, executable: Executable) -> None:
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
        self._pipelines: dict[tuple[int, ...], Pipeline] = {}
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

    def dispatch(self, cube_count: Dim3 | Place[Any], values: list[Any]) -> None:
        device, values = self._device, list(values)
        groups = self._group(values)
        if len(groups) > device.most_bindings:
            self._dispatch_gathered(cube_count, values, groups)
        else:
            self._dispatch(cube_count, values, groups)

    def _group(self, values: list[Any]) -> list[_Group]:
        """Also turns each view among the values into its offset in its buffer."""
        device = self._device
        groups: dict[Buffer, _Group] = {}
        for position in self._positions:
            if values[position] is None:
                buffer, offset, before, after = device.placeholder, 0, 0, _ROW_BYTES
            else:
                address, before, after = values[position]
                buffer, offset = device.place(address)
            values[position], low, high = offset, offset - before, offset + after
            if group := groups.get(buffer):
                group.low, group.high = min(group.low, low), max(group.high, high)
                group.positions.append(position)
            else:
                groups[buffer] = _Group(buffer, low, high, [position])
        return list(groups.values())

    def _dispatch(
        self, cube_count: Dim3 | Place[Buffer], values: list[Any], groups: list[_Group]
    ) -> None:
        """The groups are in order of first use."""
        device, windows, numbers = self._device, [], {}
        for number, group in enumerate(groups):
            if (
                group.buffer.size <= device.most_binding_bytes
            ):  # then one bind group serves all views
                window = Window(group.buffer, 0, group.buffer.size)
            else:
                window = self._cover(group)
                self._require_fit(window.size, group.positions)
            windows.append(window)
            for position in group.positions:
                numbers[position] = number
                values[position] -= window.start
        sharing = tuple([numbers[position] for position in self._positions])
        pipeline = self._pipelines.get(sharing) or self._link(sharing)
        device.batches.dispatch(pipeline, tuple(windows), self._layout, values, cube_count)

    def _dispatch_gathered(
        self, cube_count: Dim3 | Place[Buffer], values: list[Any], groups: list[_Group]
    ) -> None:
        """With too few bindings, the smallest groups share one, as copies in a scratch buffer."""
        device, by_size = self._device, sorted(groups, key=lambda group: group.high - group.low)
        count = len(groups) - device.most_bindings + 1
        gathered, kept = by_size[:count], by_size[count:]
        positions = sorted(position for group in gathered for position in group.positions)
        windows, starts = [self._cover(group) for group in gathered], [0]
        for window in windows:
            starts.append(_rounded_up(starts[-1] + window.size, device.binding_alignment))
        size = starts.pop()
        self._require_fit(size, positions)
        scratch, written = device.scratch.of(size), set(self._executable.facts["written"])
        for group, window, start in zip(gathered, windows, starts, strict=True):
            device.batches.copy(Place(scratch, start), Place(*window[:2]), window.size)
            for position in group.positions:
                values[position] += start - window.start
        kept.append(_Group(scratch, 0, size, positions))
        self._dispatch(cube_count, values, sorted(kept, key=lambda group: group.positions[0]))
        for group, window, start in zip(gathered, windows, starts, strict=True):
            if written.intersection(group.positions):
                device.batches.copy(Place(*window[:2]), Place(scratch, start), window.size)

    def _cover(self, group: _Group) -> Window:
        start = group.low - group.low % self._device.binding_alignment
        return Window(group.buffer, start, _rounded_up(group.high, _ROW_BYTES) - start)

    def _require_fit(self, byte_count: int, positions: list[int]) -> None:
        if byte_count <= (limit := self._device.most_binding_bytes):
            return
        names = ", ".join(f"`{self._params[position].name}`" for position in positions)
        verb = "spans" if len(positions) == 1 else "share a binding, and together span"
        raise UnsupportedError(
            f"kernel `{self.name}`: {names} {verb} {byte_count:,} bytes, but {self._device} binds "
            f"at most {limit:,} at once (max-storage-buffer-binding-size); launch it on slices"
        )

    def _link(self, sharing: tuple[int, ...]) -> Pipeline:
        source, is_written = linking.link(self._executable, sharing)
        self._pipelines[sharing] = pipeline = self._device.gpu.pipeline(
            self.name, source, linking.ENTRY, self._argument_bytes, is_written
        )
        return pipeline


def _rounded_up(number: int, step: int) -> int:
    return number + -number % step
