"""The Metal driver. Buffers are shared with the host, which copies once the queue is idle."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
from typing import Any, NamedTuple

import numpy as np

from cubelet import ir
from cubelet.backends.metal import compiler
from cubelet.errors import ArgumentError, CompileError, Error, UnsupportedError
from cubelet.runtime import packing
from cubelet.runtime.device import Converter, Device, Dim3, Event, HostEvent
from cubelet.runtime.executable import Executable
from cubelet.runtime.queued import BufferPosition, QueuedDevice, QueuedProgram

_DLPACK_METAL = 8
_MULTIPROCESSORS = 16  # Metal does not say, and its GPUs have from 7 to 80
_MOST_ARGUMENT_BYTES = 4096  # all that setBytes takes
_DISPATCHES_IN_A_BATCH, _MOST_BATCHES = 64, 16


def device_names() -> list[str]:
    """None: until it has run on a Mac, it is opened only by name."""
    return []


def open_device(ordinal: str) -> Device:
    if ordinal not in ("", "0"):
        raise ArgumentError(f"there is no device 'metal:{ordinal}'; Metal's is 'metal:0'")
    return _open()


class Buffer(NamedTuple):
    handle: Any
    gpu_address: int
    host_address: int


class MetalDevice(QueuedDevice[Buffer]):
    name, target = "metal:0", ir.targets.METAL
    multiprocessors, dlpack_device = _MULTIPROCESSORS, (_DLPACK_METAL, 0)

    def __init__(self) -> None:
        try:
            self.metal, objc = map(importlib.import_module, ("Metal", "objc"))
        except ImportError:
            raise UnsupportedError("Metal needs macOS and the extra `cubelet[metal]`") from None
        self.autorelease_pool, self._process = objc.autorelease_pool, os.getpid()
        self.gpu = self.metal.MTLCreateSystemDefaultDevice()
        is_fit = self.gpu is not None and self.gpu.supportsFamily_(self.metal.MTLGPUFamilyApple7)
        if not (is_fit and objc.macos_available(14, 0)):
            raise UnsupportedError("metal needs an M1 or later, and macOS 14; use webgpu here")
        self.description = str(self.gpu.name())
        self.allocation_limit = self.gpu.maxBufferLength(), "maxBufferLength"
        self._queue = self.gpu.newCommandQueue()
        self._encoder: Any = None
        self._batches: list[Any] = []  # command buffers, of which the last may still be open
        self._dispatches = 0
        super().__init__()

    def build(self, kernel: ir.Kernel) -> Executable:
        return compiler.build(kernel)

    def program(self, executable: Executable) -> QueuedProgram:
        self._require_own_process()
        return _MetalProgram(self, executable)

    def create_buffer(self, byte_count: int) -> Buffer | None:
        self._require_own_process()
        length, options = max(byte_count, 16), self.metal.MTLResourceStorageModeShared
        if (handle := self.gpu.newBufferWithLength_options_(length, options)) is None:
            return None
        contents = np.frombuffer(handle.contents().as_buffer(length), np.uint8)
        return Buffer(handle, handle.gpuAddress(), contents.ctypes.data)

    def destroy_buffer(self, buffer: Buffer) -> None:
        """Its last reference releases it."""

    def upload(self, destination: BufferPosition[Buffer], source: int, byte_count: int) -> None:
        self._copy(_on_host(destination), source, byte_count)

    def download(self, destination: int, source: BufferPosition[Buffer], byte_count: int) -> None:
        self._copy(destination, _on_host(source), byte_count)

    def move(
        self, destination: BufferPosition[Buffer], source: BufferPosition[Buffer], byte_count: int
    ) -> None:
        self._copy(_on_host(destination), _on_host(source), byte_count)

    def record(self, stream: int) -> Event:
        self.wait()
        return HostEvent()

    def encoder(self) -> Any:
        """For one dispatch. It runs them one after another, as the queue does its batches."""
        self._require_own_process()
        if self._encoder is None:
            self._batches.append(self._queue.commandBuffer())
            self._encoder = self._batches[-1].computeCommandEncoder()
        return self._encoder

    def count_dispatch(self) -> None:
        """A batch is kept open only while the GPU has other work."""
        self._dispatches += 1
        is_busy = any(
            x.status() < self.metal.MTLCommandBufferStatusCompleted for x in self._batches[-2:-1]
        )
        if not is_busy or self._dispatches == _DISPATCHES_IN_A_BATCH:
            self._commit()
            self._retire(_MOST_BATCHES)

    def finish(self) -> None:
        if os.getpid() == self._process:  # a forked child has no work here
            with self.autorelease_pool():
                self._commit()
                self._retire(0)

    def _commit(self) -> None:
        if self._encoder is not None:
            self._encoder.endEncoding()
            self._batches[-1].commit()
            self._encoder, self._dispatches = None, 0

    def _retire(self, left: int) -> None:
        while len(self._batches) > left:
            batch = self._batches.pop(0)
            batch.waitUntilCompleted()
            if batch.status() == self.metal.MTLCommandBufferStatusError:
                raise Error(f"Metal failed: {batch.error().localizedDescription()}")

    def _copy(self, destination: int, source: int, byte_count: int) -> None:
        self._require_own_process()
        self.finish()
        ctypes.memmove(destination, source, byte_count)

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise UnsupportedError("Metal does not work after fork; start processes with spawn")


_open = functools.cache(MetalDevice)


def _on_host(place: BufferPosition[Buffer]) -> int:
    return place.buffer.host_address + place.offset


class _MetalProgram(QueuedProgram):
    def __init__(self, device: MetalDevice, executable: Executable) -> None:
        self._device, self._cube_dim = device, (executable.cube_dim, 1, 1)
        self._params = executable.params
        self._arguments, _ = packing.layout([*map(packing.code, self._params)])
        if self._arguments.size > _MOST_ARGUMENT_BYTES:
            raise UnsupportedError(
                f"kernel `{executable.name}` takes {self._arguments.size:,} bytes of arguments, "
                f"and {device} can pass it {_MOST_ARGUMENT_BYTES:,}"
            )
        read, write = device.metal.MTLResourceUsageRead, device.metal.MTLResourceUsageWrite
        self._usages = {
            position: read | write * (position in executable.facts["written"])
            for position, param in enumerate(self._params)
            if isinstance(param, ir.Buffer)
        }
        with device.autorelease_pool():
            self._pipeline = _pipeline(device, executable)
        super().__init__(device, executable)

    def converter(self, position: int, argument: Any) -> Converter | None:
        return packing.converter(self._params[position])

    def dispatch(self, cube_count: Dim3 | BufferPosition[Any], values: list[Any]) -> None:
        device = self._device
        with device.autorelease_pool():
            encoder = device.encoder()
            encoder.setComputePipelineState_(self._pipeline)
            for position, usage in self._usages.items():
                place = device.find(values[position])
                values[position] = place.buffer.gpu_address + place.offset if place else 0
                if place:  # a buffer that is not bound is neither resident nor ordered without this
                    encoder.useResource_usage_(place.buffer.handle, usage)
            packed = self._arguments.pack(*values)
            encoder.setBytes_length_atIndex_(packed, len(packed), 0)
            if isinstance(cube_count, BufferPosition):
                encoder.dispatchThreadgroupsWithIndirectBuffer_indirectBufferOffset_threadsPerThreadgroup_(
                    cube_count.buffer.handle, cube_count.offset, self._cube_dim
                )
            else:
                encoder.dispatchThreadgroups_threadsPerThreadgroup_(cube_count, self._cube_dim)
            device.count_dispatch()


def _pipeline(device: MetalDevice, kernel: Executable) -> Any:
    options, gpu = device.metal.MTLCompileOptions.new(), device.gpu
    options.setLanguageVersion_(device.metal.MTLLanguageVersion3_1)
    options.setFastMathEnabled_(False)  # which would take all numbers to be finite
    pipeline, (library, error) = (
        None,
        gpu.newLibraryWithSource_options_error_(kernel.source, options, None),
    )
    if library is not None:
        function = library.newFunctionWithName_(kernel.facts["entry"])
        pipeline, error = gpu.newComputePipelineStateWithFunction_error_(function, None)
    if pipeline is None:
        raise CompileError(f"Metal refused kernel `{kernel.name}`:\n{error.localizedDescription()}")
    most, width = pipeline.maxTotalThreadsPerThreadgroup(), pipeline.threadExecutionWidth()
    if most < kernel.cube_dim or width != kernel.target.plane_dim:
        raise UnsupportedError(
            f"kernel `{kernel.name}` needs cubes of {kernel.cube_dim} units in planes of "
            f"{kernel.target.plane_dim}, and Metal gives it at most {most} in planes of {width}"
        )
    return pipeline
