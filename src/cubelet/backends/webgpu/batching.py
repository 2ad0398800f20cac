"""Gathers commands into batches, since a submission costs as much as tens of dispatches."""

from __future__ import annotations

import ctypes
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

from cubelet.backends.webgpu.gpu import Buffer, BufferRange, Gpu, Handle, Pipeline
from cubelet.runtime.device import Dim3
from cubelet.runtime.queued import BufferPosition

_DISPATCHES_PER_BATCH = 48
_UPLOAD_BYTES_PER_BATCH = 16 << 20  # the library holds a copy of them until the batch is done
_MOST_BATCHES_IN_FLIGHT = 4
_MOST_BIND_GROUPS = 1024
RING_BYTES = 64 << 10


class Batches:
    """Commands take effect in the order of the calls. Batches are numbered from 1."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._encoder: Handle = None
        self._pass: Handle = None
        self._dispatches = self._uploaded_bytes = 0
        self._submitted = self._finished = 0
        self._in_flight: deque[tuple[int, Handle]] = deque()  # each number, and its submission
        self._bind_groups: dict[tuple[Pipeline, tuple[BufferRange, ...]], Handle] = {}
        # Every batch starts the ring again: the queue orders its write after the last one's reads.
        self._ring = gpu.buffer(RING_BYTES, "Uniform", "CopyDst")
        self._arguments, self._ring_end = ctypes.create_string_buffer(RING_BYTES), 0
        self._ring_alignment = gpu.adapter.limits["minUniformBufferOffsetAlignment"]
        self._cube_count = gpu.buffer(16, "Indirect", "CopyDst")

    @property
    def current(self) -> int:
        """The number of the batch that takes the next command."""
        return self._submitted + 1

    def encoder(self) -> Handle:
        """For a command outside a compute pass."""
        self.gpu.check()
        if self._pass is not None:
            ended, self._pass = self._pass, None
            self.gpu.end_pass(ended)
        if self._encoder is None:
            self._encoder = self.gpu.encoder()
        return self._encoder

    def dispatch(
        self,
        pipeline: Pipeline,
        windows: tuple[BufferRange, ...],
        layout: struct.Struct,
        arguments: Sequence[Any],
        cube_count: Dim3 | BufferPosition[Buffer],
    ) -> None:
        self.gpu.check()
        bind_group = self._bind_groups.get((pipeline, windows)) or self._bind(pipeline, windows)
        size = pipeline.argument_bytes
        if self._ring_end + size > RING_BYTES:
            self.submit()
        offset = self._ring_end
        layout.pack_into(self._arguments, offset, *arguments)
        self._ring_end += size + -size % self._ring_alignment
        count: Dim3 | Buffer
        if isinstance(
            cube_count, BufferPosition
        ):  # a buffer that is bound writable cannot also give it
            count = self._cube_count
            self.copy(BufferPosition(count, 0), cube_count, 12)
        else:
            count = cube_count
        if self._pass is None:
            self._pass = self.gpu.begin_pass(self.encoder())
        self.gpu.dispatch(self._pass, pipeline, bind_group, offset, count)
        self._dispatches += 1
        if self._dispatches >= _DISPATCHES_PER_BATCH:
            self.submit()

    def _bind(self, pipeline: Pipeline, windows: tuple[BufferRange, ...]) -> Handle:
        if len(self._bind_groups) >= _MOST_BIND_GROUPS:
            del self._bind_groups[next(iter(self._bind_groups))]
        arguments = BufferRange(self._ring, 0, pipeline.argument_bytes)
        group = self.gpu.bind_group(pipeline, [arguments, *windows])
        self._bind_groups[pipeline, windows] = group
        return group

    def copy(
        self, destination: BufferPosition[Buffer], source: BufferPosition[Buffer], byte_count: int
    ) -> None:
        """Whole words, between two buffers."""
        self.gpu.copy(self.encoder(), *destination, *source, byte_count)

    def write(self, destination: BufferPosition[Buffer], source: int, byte_count: int) -> None:
        """Whole words, from the host."""
        # The queue puts a write ahead of the commands that are submitted with it.
        if self._encoder is not None or self._uploaded_bytes >= _UPLOAD_BYTES_PER_BATCH:
            self.submit()
        self._uploaded_bytes += byte_count
        self.gpu.write(*destination, source, byte_count)

    def destroy(self, buffer: Buffer) -> None:
        self.submit()  # submitting a command on a destroyed buffer is fatal
        self._bind_groups = {
            (pipeline, windows): group
            for (pipeline, windows), group in self._bind_groups.items()
            if all(window.buffer is not buffer for window in windows)
        }
        self.gpu.destroy_buffer(buffer)

    def submit(self) -> None:
        if self._encoder is None and not self._uploaded_bytes:
            return
        encoder = self.encoder()
        if used := min(self._ring_end, RING_BYTES):
            self.gpu.write(self._ring, 0, ctypes.addressof(self._arguments), used)
        self._encoder = None
        self._dispatches = self._uploaded_bytes = self._ring_end = 0
        self._submitted += 1
        self._in_flight.append((self._submitted, self.gpu.submit(encoder)))
        if len(self._in_flight) > _MOST_BATCHES_IN_FLIGHT:
            self.wait(self._in_flight[0][0])

    def wait(self, batch: int) -> None:
        """For that batch and those before it."""
        if batch >= self.current:
            self.submit()
        due = [entry for entry in self._in_flight if entry[0] <= batch]
        if due:
            self.gpu.wait(due[-1][1])
            for _ in due:
                self._in_flight.popleft()
        self._finished = max(self._finished, min(batch, self._submitted))

    def finish(self) -> None:
        self.gpu.check()
        self.wait(self.current)

    def is_done(self, batch: int) -> bool:
        """The answer may come late, since the library tells only whether all its work is done."""
        if batch >= self.current:
            self.submit()
        if batch > self._finished and self.gpu.is_idle():
            self._finished = self._submitted
            self._in_flight.clear()
        return batch <= self._finished
