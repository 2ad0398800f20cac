"""Copies of any bytes, though WebGPU copies only whole words, and never within one buffer."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator

from cubelet.backends.webgpu.batching import Batches
from cubelet.backends.webgpu.gpu import Buffer
from cubelet.runtime.queued import BufferPosition

_WORD_BYTES = 4
_CHUNK_BYTES = 16 << 20  # so that a large copy needs little memory of its own
_LEAST_SPARE_BYTES = 64 << 10


class ScratchBuffer:
    """A buffer for the driver's own use, which grows as needed."""

    def __init__(self, batches: Batches, *usages: str) -> None:
        self._batches, self._usages = batches, usages
        self._buffer: Buffer | None = None

    def of(self, byte_count: int) -> Buffer:
        """What it held before may be gone."""
        if self._buffer is None or self._buffer.size < byte_count:
            outgrown, self._buffer = self._buffer, None
            if outgrown:
                self._batches.destroy(outgrown)
            # Doubling a large one could pass the limit on a buffer's size.
            doubled = min(1 << (byte_count - 1).bit_length(), _CHUNK_BYTES)
            size = max(byte_count, doubled, _LEAST_SPARE_BYTES)
            self._buffer = self._batches.gpu.buffer(size, *self._usages)
        return self._buffer


class Transfers:
    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._readable = ScratchBuffer(batches, "MapRead", "CopyDst")
        self._relay = ScratchBuffer(batches, "CopySrc", "CopyDst")

    def upload(self, destination: BufferPosition[Buffer], source: int, byte_count: int) -> None:
        head, body, tail = _split(destination.offset, byte_count)
        for start, size in (0, head), (head + body, tail):
            if size:
                self._patch_word(_moved(destination, start), source + start, size)
        for start, size in _chunks(body):
            self._batches.write(_moved(destination, head + start), source + head + start, size)

    def _patch_word(
        self, destination: BufferPosition[Buffer], source: int, byte_count: int
    ) -> None:
        """It waits for the queue, to learn the word's other bytes."""
        word, inside = ctypes.c_uint32(), destination.offset % _WORD_BYTES
        place, address = _moved(destination, -inside), ctypes.addressof(word)
        self.download(address, place, _WORD_BYTES)
        ctypes.memmove(address + inside, source, byte_count)
        self._batches.write(place, address, _WORD_BYTES)

    def download(self, destination: int, source: BufferPosition[Buffer], byte_count: int) -> None:
        inside = source.offset % _WORD_BYTES
        for start, size in _chunks(byte_count):
            covering = inside + size + -(inside + size) % _WORD_BYTES
            readable = self._readable.of(covering)
            self._batches.copy(
                BufferPosition(readable, 0), _moved(source, start - inside), covering
            )
            self._batches.finish()
            self._batches.gpu.read(destination + start, readable, inside, size)

    def move(
        self, destination: BufferPosition[Buffer], source: BufferPosition[Buffer], byte_count: int
    ) -> None:
        """The two may overlap."""
        head, body, tail = _split(destination.offset, byte_count)
        is_in_step = (destination.offset - source.offset) % _WORD_BYTES == 0
        is_direct = is_in_step and destination.buffer is not source.buffer
        middle = [(0, body)] if is_direct else _chunks(body)
        pieces = [(0, head), *((head + start, size) for start, size in middle), (head + body, tail)]
        if destination.offset > source.offset:  # so that no byte is overwritten before it is read
            pieces.reverse()
        for start, size in pieces:
            to, origin = _moved(destination, start), _moved(source, start)
            if not size:
                continue
            if not is_in_step or size < _WORD_BYTES:
                on_host = ctypes.create_string_buffer(size)
                self.download(ctypes.addressof(on_host), origin, size)
                self.upload(to, ctypes.addressof(on_host), size)
            elif is_direct:
                self._batches.copy(to, origin, size)
            else:
                relay = BufferPosition(self._relay.of(size), 0)
                self._batches.copy(relay, origin, size)
                self._batches.copy(to, relay, size)


def _moved(place: BufferPosition[Buffer], byte_count: int) -> BufferPosition[Buffer]:
    return BufferPosition(place.buffer, place.offset + byte_count)


def _split(offset: int, byte_count: int) -> tuple[int, int, int]:
    """The bytes before the first whole word, those in whole words, and those after them."""
    head = min(-offset % _WORD_BYTES, byte_count)
    tail = (byte_count - head) % _WORD_BYTES
    return head, byte_count - head - tail, tail


def _chunks(byte_count: int) -> Iterator[tuple[int, int]]:
    for start in range(0, byte_count, _CHUNK_BYTES):
        yield start, min(byte_count - start, _CHUNK_BYTES)
