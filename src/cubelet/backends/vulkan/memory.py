"""Buffers, each with an allocation of its own, and copies between them and the host."""

from __future__ import annotations

import ctypes
import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from cubelet.backends.vulkan import commands, structures
from cubelet.backends.vulkan.adapters import Adapter
from cubelet.backends.vulkan.loader import FunctionTable
from cubelet.errors import OutOfMemoryError
from cubelet.runtime.memory import ALLOCATION_ALIGNMENT
from cubelet.runtime.queued import BufferPosition

CHUNK_BYTES, _CHUNKS = 4 << 20, 4  # several, so that the host fills one while another travels

_DEVICE_LOCAL, _HOST_VISIBLE, _HOST_COHERENT, _HOST_CACHED = 1, 2, 4, 8
_ORDINARY = _DEVICE_LOCAL | _HOST_VISIBLE | _HOST_COHERENT | _HOST_CACHED
# The properties to look for, best first. Vulkan promises a memory type with the last of each.
_ON_DEVICE = (_DEVICE_LOCAL,)
_ON_HOST = (_HOST_VISIBLE | _HOST_COHERENT | _HOST_CACHED, _HOST_VISIBLE | _HOST_COHERENT)
_USAGE = 0x1 | 0x2 | 0x20 | 0x100 | 0x20000  # copies both ways, storage, cube counts, an address
_WITH_ADDRESS = 2


class Buffer(NamedTuple):
    handle: int
    memory: int
    address: int  # as kernels see it
    size: int


class Allocator:
    def __init__(self, vk: FunctionTable, adapter: Adapter) -> None:
        self._vk, self._memory = vk, adapter.memory
        self._allocations_left: int = adapter.facts.limits.maxMemoryAllocationCount
        limits = ("maxMemoryAllocationSize", "maxBufferSize")
        most, self.limit_name = min((getattr(adapter.facts, name), name) for name in limits)
        self.most_bytes: int = most - most % ALLOCATION_ALIGNMENT

    def create(self, size: int, choices: tuple[int, ...] = _ON_DEVICE) -> Buffer:
        vk = self._vk
        vk.check()
        if size > self.most_bytes or not self._allocations_left:
            raise OutOfMemoryError(f"Vulkan's limits allow no new buffer of {size:,} bytes")
        handle = vk.create(vk.CreateBuffer, structures.BufferCreateInfo(size=size, usage=_USAGE))
        memory = 0
        try:
            memory = self._allocate(handle, choices)
            vk.check(vk.BindBufferMemory(vk.handle, handle, memory, 0))
        except BaseException:
            vk.DestroyBuffer(vk.handle, handle, None)
            vk.FreeMemory(vk.handle, memory, None)
            raise
        self._allocations_left -= 1
        which = ctypes.byref(structures.BufferDeviceAddressInfo(buffer=handle))
        return Buffer(handle, memory, vk.GetBufferDeviceAddress(vk.handle, which), size)

    def destroy(self, buffer: Buffer) -> None:
        vk = self._vk
        if not vk.failure:
            vk.DestroyBuffer(vk.handle, buffer.handle, None)
            vk.FreeMemory(vk.handle, buffer.memory, None)
            self._allocations_left += 1

    def _allocate(self, buffer: int, choices: tuple[int, ...]) -> int:
        vk, needs = self._vk, structures.MemoryRequirements()
        vk.GetBufferMemoryRequirements(vk.handle, buffer, ctypes.byref(needs))
        types = self._memory.memoryTypes[: self._memory.memoryTypeCount]
        # Of the types that have some properties, Vulkan lists the fastest and plainest first.
        fitting = (
            index
            for wanted in choices
            for index, type in enumerate(types)
            if needs.memoryTypeBits >> index & 1
            and type.propertyFlags & (wanted | ~_ORDINARY) == wanted
            and needs.size <= self._memory.memoryHeaps[type.heapIndex].size
        )
        if (chosen := next(fitting, None)) is None:
            raise OutOfMemoryError(f"no heap of Vulkan's can hold {needs.size:,} bytes")
        description = structures.MemoryAllocateInfo(
            pNext=structures.MemoryAllocateFlagsInfo(flags=_WITH_ADDRESS),
            allocationSize=needs.size,
            memoryTypeIndex=chosen,
        )
        return vk.create(vk.AllocateMemory, description)


@dataclass
class _Chunk:
    """A part of the staging buffer."""

    place: BufferPosition[Buffer]
    host_address: int
    batch: int = 0  # the last that used it


class Copier:
    """Its caller holds the device's lock."""

    def __init__(self, vk: FunctionTable, queue: commands.Queue, allocator: Allocator) -> None:
        self._vk, self._queue = vk, queue
        staging, mapped = allocator.create(_CHUNKS * CHUNK_BYTES, _ON_HOST), ctypes.c_uint64()
        vk.check(vk.MapMemory(vk.handle, staging.memory, 0, staging.size, 0, ctypes.byref(mapped)))
        starts = range(0, staging.size, CHUNK_BYTES)
        self._chunks = itertools.cycle(
            _Chunk(BufferPosition(staging, n), mapped.value + n) for n in starts
        )

    def upload(self, destination: BufferPosition[Buffer], source: int, byte_count: int) -> None:
        for start in range(0, byte_count, CHUNK_BYTES):
            chunk, size = self._free_chunk(), min(byte_count - start, CHUNK_BYTES)
            ctypes.memmove(chunk.host_address, source + start, size)
            self._copy(
                BufferPosition(destination.buffer, destination.offset + start), chunk.place, size
            )
            chunk.batch = self._queue.latest
            self._queue.end_command()

    def download(self, destination: int, source: BufferPosition[Buffer], byte_count: int) -> None:
        travelling: deque[tuple[_Chunk, int, int]] = deque()
        for start in range(0, byte_count, CHUNK_BYTES):
            if len(travelling) == _CHUNKS:
                self._receive(*travelling.popleft())
            # The queue's order protects an upload that still has to read this chunk.
            chunk, size = next(self._chunks), min(byte_count - start, CHUNK_BYTES)
            recording = self._copy(
                chunk.place, BufferPosition(source.buffer, source.offset + start), size
            )
            self._vk.CmdPipelineBarrier2(recording, commands.BEFORE_HOST)
            chunk.batch = self._queue.latest
            self._queue.submit()
            travelling.append((chunk, destination + start, size))
        for arrival in travelling:
            self._receive(*arrival)

    def move(
        self, destination: BufferPosition[Buffer], source: BufferPosition[Buffer], byte_count: int
    ) -> None:
        distance = abs(destination.offset - source.offset)
        if destination.buffer is source.buffer and distance < byte_count:
            # Vulkan forbids a copy that overlaps itself.
            between = ctypes.create_string_buffer(byte_count)
            self.download(ctypes.addressof(between), source, byte_count)
            self.upload(destination, ctypes.addressof(between), byte_count)
        else:
            self._copy(destination, source, byte_count)
            self._queue.end_command()

    def _free_chunk(self) -> _Chunk:
        chunk = next(self._chunks)
        self._queue.wait(chunk.batch)
        return chunk

    def _receive(self, chunk: _Chunk, destination: int, size: int) -> None:
        self._queue.wait(chunk.batch)
        ctypes.memmove(destination, chunk.host_address, size)

    def _copy(
        self, destination: BufferPosition[Buffer], source: BufferPosition[Buffer], size: int
    ) -> int:
        """Gives the command buffer."""
        region = structures.BufferCopy(
            srcOffset=source.offset, dstOffset=destination.offset, size=size
        )
        recording, buffers = self._queue.begin_command(), (source.buffer, destination.buffer)
        self._vk.CmdCopyBuffer(recording, *(x.handle for x in buffers), 1, ctypes.byref(region))
        return recording
