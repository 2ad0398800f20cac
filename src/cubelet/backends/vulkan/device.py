"""The Vulkan driver. Kernels reach memory by address, so a launch binds no descriptors."""

from __future__ import annotations

import functools
import struct
import threading
import weakref
from typing import Any

from cubelet import ir
from cubelet.backends.vulkan import adapters, commands, compiler, events, loader
from cubelet.backends.vulkan.adapters import COMPUTE_STAGE
from cubelet.backends.vulkan.memory import Allocator, Buffer, Copier
from cubelet.backends.vulkan.pipelines import Pipelines
from cubelet.errors import ArgumentError, OutOfMemoryError, UnsupportedError
from cubelet.runtime import libraries, packing
from cubelet.runtime.device import Converter, Device, Dim3, Event, HostEvent
from cubelet.runtime.executable import Executable
from cubelet.runtime.queued import BufferPosition, QueuedDevice, QueuedProgram

_DLPACK_VULKAN, _COMPUTE_BIND_POINT = 7, 1
_MOST_SPILLED_BYTES = 65536  # all that vkCmdUpdateBuffer takes
_MOST_KNOWN_ADDRESSES, _MOST_DISCARDED_PIPELINES = 4096, 64


def device_names() -> list[str]:
    return [f"vulkan:{ordinal}" for ordinal in range(len(adapters.usable()))]


def open_device(ordinal: str) -> Device:
    name = f"vulkan:{ordinal or 0}"
    if name not in device_names():
        raise ArgumentError(f"there is no device {name!r}; Vulkan's are {device_names()}")
    return _open(int(ordinal or 0))


class VulkanDevice(QueuedDevice[Buffer]):
    def __init__(self, ordinal: int) -> None:
        self.adapter = adapter = adapters.usable()[ordinal]
        self.name, self.description = f"vulkan:{ordinal}", adapter.name
        self.target, self.multiprocessors = adapter.target(), adapter.multiprocessors
        self.dlpack_device = _DLPACK_VULKAN, ordinal
        if adapter.name.startswith("llvmpipe"):
            libraries.require_own_llvm(libraries.MESA_SOFTWARE_DRIVER, self.name)
        self.vk = vk = adapter.open()
        self.queue = commands.Queue(vk, adapter.queue_family)
        self.pipelines = Pipelines(vk, adapter)
        self._allocator = Allocator(vk, adapter)
        self._copier = Copier(vk, self.queue, self._allocator)
        self._clock = events.Clock(vk, self.queue, adapter)
        self.spill = self._allocator.create(_MOST_SPILLED_BYTES)
        self.addresses = _Addresses(self)
        self.allocation_limit = self._allocator.most_bytes, self._allocator.limit_name
        self._is_inherited = False
        loader.after_fork(self._disown)
        super().__init__()

    def build(self, kernel: ir.Kernel) -> Executable:
        return compiler.build(kernel)

    def program(self, executable: Executable) -> QueuedProgram:
        if len(self.pipelines.discarded) > _MOST_DISCARDED_PIPELINES:
            self.finish()
        return _VulkanProgram(self, executable)

    def create_buffer(self, byte_count: int) -> Buffer | None:
        try:
            return self._allocator.create(max(byte_count, 16))
        except OutOfMemoryError:
            return None

    def destroy_buffer(self, buffer: Buffer) -> None:
        self._allocator.destroy(buffer)

    def upload(self, destination: BufferPosition[Buffer], source: int, byte_count: int) -> None:
        self._copier.upload(destination, source, byte_count)

    def download(self, destination: int, source: BufferPosition[Buffer], byte_count: int) -> None:
        self._copier.download(destination, source, byte_count)

    def move(
        self, destination: BufferPosition[Buffer], source: BufferPosition[Buffer], byte_count: int
    ) -> None:
        self._copier.move(destination, source, byte_count)

    def record(self, stream: int) -> Event:
        if self.adapter.timestamp_bits:
            return events.Timestamp(self, self._clock)
        self.wait()
        return HostEvent()

    def finish(self) -> None:
        if not self._is_inherited:
            self.queue.wait(self.queue.latest)
            self.pipelines.release_discarded()

    def raise_faults(self) -> None:
        if not self._is_inherited:
            super().raise_faults()

    def _disown(self) -> None:
        """A forked child has no work here, so it may still wait for every device, and exit."""
        self.lock = threading.RLock()  # the thread that held it is gone
        self.vk.failure = UnsupportedError, loader.AFTER_FORK
        self._is_inherited = True


_open = functools.cache(VulkanDevice)


class _Addresses(dict[int, int]):
    """The address that kernels use for each made-up one. Those are never made up twice."""

    def __init__(self, device: VulkanDevice) -> None:
        self._device = device

    def __missing__(self, address: int) -> int:
        try:
            with self._device.lock:
                buffer, offset = self._device.place(address)
        except IndexError:  # there are no buffers yet
            return self._device.spill.address
        if not 0 <= offset < buffer.size:  # an empty tensor may be anywhere
            return self._device.spill.address
        if len(self) >= _MOST_KNOWN_ADDRESSES:
            self.clear()
        self[address] = found = buffer.address + offset
        return found


class _VulkanProgram(QueuedProgram):
    def __init__(self, device: VulkanDevice, executable: Executable) -> None:
        self._device, self._params = device, executable.params
        unpadded, _ = packing.layout([*map(packing.code, executable.params)])
        arguments = struct.Struct(f"{unpadded.format}{-unpadded.size % 4}x")
        self._pack = arguments.pack
        self._spills = arguments.size > executable.target.max_argument_bytes
        most = _MOST_SPILLED_BYTES if self._spills else device.target.max_argument_bytes
        if arguments.size > most:
            raise UnsupportedError(
                f"kernel `{executable.name}` takes {arguments.size:,} bytes of arguments, "
                f"and {device} can pass it {most:,}"
            )
        self._spill_address = struct.pack("<Q", device.spill.address)
        self._layout = device.pipelines.layout(8 if self._spills else arguments.size)
        self._pipeline = device.pipelines.create(executable, self._layout)
        weakref.finalize(self, device.pipelines.discarded.append, self._pipeline).atexit = False
        super().__init__(device, executable)

    def converter(self, position: int, argument: Any) -> Converter | None:
        param = self._params[position]
        if isinstance(param, ir.Param):
            return packing.converter(param)
        return self._device.addresses.__getitem__

    def dispatch(self, cube_count: Dim3 | BufferPosition[Any], values: list[Any]) -> None:
        device, pushed = self._device, self._pack(*values)
        vk, queue = device.vk, device.queue
        if self._spills:
            vk.CmdUpdateBuffer(queue.begin_command(), device.spill.handle, 0, len(pushed), pushed)
            pushed = self._spill_address
        recording = queue.begin_command()
        vk.CmdBindPipeline(recording, _COMPUTE_BIND_POINT, self._pipeline)
        vk.CmdPushConstants(recording, self._layout, COMPUTE_STAGE, 0, len(pushed), pushed)
        if isinstance(cube_count, BufferPosition):
            vk.CmdDispatchIndirect(recording, cube_count.buffer.handle, cube_count.offset)
        else:
            vk.CmdDispatch(recording, *cube_count)
        queue.end_command()
