"""The half of the driver that needs no compiler: a device's limits, buffers and copies."""

from __future__ import annotations

import os
import threading

from cubelet.backends.webgpu.batching import RING_BYTES, Batches
from cubelet.backends.webgpu.gpu import Buffer, Gpu
from cubelet.backends.webgpu.transfers import ScratchBuffer, Transfers
from cubelet.errors import OutOfMemoryError
from cubelet.runtime.memory import ALLOCATION_ALIGNMENT
from cubelet.runtime.queued import BufferPosition, QueuedDevice

_STORAGE = "Storage", "CopySrc", "CopyDst"
_METAL_BINDINGS = 29  # of 31 slots, since the arguments and the buffers' sizes take one each


class BufferDevice(QueuedDevice[Buffer]):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.name, adapter = gpu, gpu.name, gpu.adapter
        limits = adapter.limits
        self.most_buffer_bytes = _rounded_down(limits["maxBufferSize"], ALLOCATION_ALIGNMENT)
        # A shader's byte offsets are 32-bit.
        binding_bytes = min(limits["maxStorageBufferBindingSize"], 2**32 - 1)
        self.most_binding_bytes = _rounded_down(min(binding_bytes, self.most_buffer_bytes), 16)
        self.binding_alignment = max(limits["minStorageBufferOffsetAlignment"], 16)
        self.most_argument_bytes = min(limits["maxUniformBufferBindingSize"], RING_BYTES)
        self.most_bindings = limits["maxStorageBuffersPerShaderStage"]
        if adapter.backend == "Metal":
            self.most_bindings = min(self.most_bindings, _METAL_BINDINGS)
        self.allocation_limit = self.most_buffer_bytes, "max-buffer-size"

        self.batches = Batches(gpu)
        self.scratch = ScratchBuffer(self.batches, *_STORAGE)
        self.steering_copies = ScratchBuffer(self.batches, *_STORAGE)
        self.placeholder = gpu.buffer(ALLOCATION_ALIGNMENT, *_STORAGE)  # for empty views
        self._transfers = Transfers(self.batches)
        super().__init__()
        if hasattr(os, "register_at_fork"):  # another thread may hold the lock at that moment
            os.register_at_fork(after_in_child=lambda: setattr(self, "lock", threading.RLock()))

    def create_buffer(self, byte_count: int) -> Buffer | None:
        if byte_count > self.most_buffer_bytes:  # the pool then tries again without rounding up
            return None
        try:
            return self.gpu.buffer(byte_count, *_STORAGE)
        except OutOfMemoryError:
            return None

    def upload(self, destination: BufferPosition[Buffer], source: int, byte_count: int) -> None:
        self._transfers.upload(destination, source, byte_count)

    def download(self, destination: int, source: BufferPosition[Buffer], byte_count: int) -> None:
        self._transfers.download(destination, source, byte_count)

    def move(
        self, destination: BufferPosition[Buffer], source: BufferPosition[Buffer], byte_count: int
    ) -> None:
        self._transfers.move(destination, source, byte_count)

    # A forked child has no work here, yet it synchronises every device when it tidies or exits.

    def destroy_buffer(self, buffer: Buffer) -> None:
        if not self.gpu.is_inherited:
            self.batches.destroy(buffer)

    def finish(self) -> None:
        if not self.gpu.is_inherited:
            self.batches.finish()

    def raise_faults(self) -> None:
        if not self.gpu.is_inherited:
            super().raise_faults()


def _rounded_down(number: int, step: int) -> int:
    return number - number % step
