"""What devices share that have one queue, and whose memory is buffers with no host address.

Their kernels take some parameters after the launch's own: each constant table; the log and the
number of the first site, if the kernel reports; and the cubes before and outside this dispatch.
"""

from __future__ import annotations

import bisect
import threading
from abc import abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from cubelet import ir
from cubelet.errors import OutOfMemoryError, UnsupportedError
from cubelet.runtime import records
from cubelet.runtime.device import CountInMemory, Device, Dim3, Program
from cubelet.runtime.executable import Executable, Origin
from cubelet.runtime.memory import View

MOST_CUBES_PER_DISPATCH = 65535  # along each axis
LOG_HEAD_BYTES = 16  # a u32 cursor for each log, before the logs
_FIRST_ADDRESS = 1 << 62  # far from any of the host's
_ADDRESS_STEP = 1 << 12

Handle = TypeVar("Handle")


class BufferPosition(NamedTuple, Generic[Handle]):
    """A position in one of the driver's buffers."""

    buffer: Handle
    offset: int


class QueuedDevice(Device, Generic[Handle]):
    """It makes up an address for each buffer, so that views work as on any other device.

    The abstract methods are called with `lock` held, and their work runs in the order of the calls.
    """

    uses_host_memory = False
    most_indirect_cubes = MOST_CUBES_PER_DISPATCH

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._starts: list[int] = []
        self._buffers: dict[int, Handle] = {}
        self._next_address = _FIRST_ADDRESS
        self._tables: dict[bytes, int] = {}
        self._origins: list[Origin] = []
        self._log_address = 0
        self._may_report = self._may_have_reported = False
        records.report_at_exit(self)

    @abstractmethod
    def create_buffer(self, byte_count: int) -> Handle | None:
        """Or None if memory has run out. The count is a multiple of 16."""

    @abstractmethod
    def destroy_buffer(self, buffer: Handle) -> None:
        """No work that uses it is left."""

    @abstractmethod
    def upload(self, destination: BufferPosition[Handle], source: int, byte_count: int) -> None:
        """From the host, which may change the source once this returns. Any alignment will do."""

    @abstractmethod
    def download(self, destination: int, source: BufferPosition[Handle], byte_count: int) -> None:
        """To the host, and finished when this returns."""

    @abstractmethod
    def move(
        self, destination: BufferPosition[Handle], source: BufferPosition[Handle], byte_count: int
    ) -> None:
        """Within the device."""

    @abstractmethod
    def finish(self) -> None:
        """Submits what is pending, and waits for all of it."""

    @abstractmethod
    def program(self, executable: Executable) -> QueuedProgram: ...

    def open(self, executable: Executable) -> Program:
        mine, theirs = self.target, executable.target
        lacking = [name for name in executable.facts["needs"] if name not in capabilities(mine)]
        if "planes" in executable.facts["needs"] and theirs.plane_dim != mine.plane_dim:
            raise UnsupportedError(
                f"kernel `{executable.name}` needs planes of {theirs.plane_dim} units, but {self} "
                f"has planes of {mine.plane_dim}; export it again, on this device or with "
                f"--target {mine.backend}"
            )
        if executable.cube_dim > mine.max_cube_dim:
            lacking.append(f"cubes of {executable.cube_dim} units")
        if executable.shared_bytes > mine.max_shared_bytes:
            lacking.append(f"{executable.shared_bytes} bytes of shared memory")
        if lacking:
            needs = ", ".join(lacking)
            raise UnsupportedError(f"kernel `{executable.name}` needs {needs}, which {self} lacks")
        with self.lock:
            return self.program(executable)

    def place(self, address: int) -> BufferPosition[Handle]:
        start = self._starts[bisect.bisect(self._starts, address) - 1]
        return BufferPosition(self._buffers[start], address - start)

    def find(self, address: int) -> BufferPosition[Handle] | None:
        """`place`, for the address of an array, which may be anywhere if that is empty."""
        return self.place(address) if self._starts and self._starts[0] <= address else None

    def allocate(self, byte_count: int) -> int | None:
        with self.lock:
            buffer = self.create_buffer(byte_count + -byte_count % 16)
            if buffer is None:
                return None
            address = self._next_address
            self._next_address += (byte_count // _ADDRESS_STEP + 2) * _ADDRESS_STEP
            self._buffers[address] = buffer
            self._starts.append(address)
            return address

    def free(self, address: int) -> None:
        with self.lock:
            self._starts.remove(address)
            self.destroy_buffer(self._buffers.pop(address))

    def start_copy(self, destination: int, source: int, byte_count: int, stream: int) -> None:
        if not byte_count:
            return
        with self.lock:
            if source < _FIRST_ADDRESS:
                self.upload(self.place(destination), source, byte_count)
            elif destination < _FIRST_ADDRESS:
                self.download(destination, self.place(source), byte_count)
            else:
                self.move(self.place(destination), self.place(source), byte_count)

    def wait(self, stream: int | None = None) -> None:
        with self.lock:
            self.finish()
            self._may_have_reported |= self._may_report
            self._may_report = False

    def raise_faults(self) -> None:
        """Reading the log waits for the queue, so it is left until something else has waited."""
        if not self._may_have_reported:
            return
        with self.lock:
            self._may_report = self._may_have_reported = False
            cursors = np.empty(len(records.LOGS), np.uint32)
            self.download(cursors.ctypes.data, self.place(self._log_address), cursors.nbytes)
            if not cursors.any():
                return
            words = np.empty(records.TOTAL_WORDS, np.uint64)
            logs = self.place(self._log_address + LOG_HEAD_BYTES)
            self.download(words.ctypes.data, logs, words.nbytes)
            self._clear_log()
            fault = records.drain(words, cursors.tolist(), self._origins)
        if fault:
            raise fault

    def own_arguments(self, executable: Executable) -> list[Any]:
        """For a kernel's tables and its log, as views and numbers."""
        buffers = (param for param in executable.params if isinstance(param, ir.Buffer))
        contents = (buffer.contents for buffer in buffers if buffer.contents is not None)
        arguments: list[Any] = [self._table(values.tobytes()) for values in contents]
        if executable.origins:
            if not self._log_address:
                self._log_address = self._keep(_LOG_BYTES)
                self._clear_log()
            arguments += [_bytes_at(self._log_address, _LOG_BYTES), len(self._origins) + 1]
            self._origins += executable.origins
        return arguments

    def _table(self, content: bytes) -> View:
        if content not in self._tables:
            self._tables[content] = address = self._keep(len(content))
            source = np.frombuffer(content, np.uint8)
            self.upload(self.place(address), source.ctypes.data, len(content))
        return _bytes_at(self._tables[content], len(content))

    def _keep(self, byte_count: int) -> int:
        """A buffer apart from the pool's, so that no argument shares it."""
        if (address := self.allocate(byte_count)) is None:
            raise OutOfMemoryError(f"{self} cannot allocate {byte_count:,} bytes")
        return address

    def _clear_log(self) -> None:
        zeros = np.zeros(_LOG_BYTES, np.uint8)
        self.upload(self.place(self._log_address), zeros.ctypes.data, _LOG_BYTES)


_LOG_BYTES = LOG_HEAD_BYTES + 8 * records.TOTAL_WORDS


def _bytes_at(address: int, count: int) -> View:
    return View(address, ir.types.U8, (count,), (1,))


def capabilities(target: ir.Target) -> set[str]:
    """The names that a kernel's `needs` may hold."""
    return {
        "planes",
        *(type.name for type in target.native_types),
        *(feature.value for feature in target.features),
        *(f"atomic sums of {type}" for type in target.atomic_sums),
        *(f"fragments of {product}" for product in map(tuple, target.opaque_products)),
    }


class QueuedProgram(Program):
    """A driver's subclass calls this constructor once its `converter` works."""

    def __init__(self, device: QueuedDevice[Any], executable: Executable) -> None:
        self._queue = device
        self._reports, self._cubes_at_once = bool(executable.origins), executable.cubes_at_once
        arguments = device.own_arguments(executable)
        self._own_values = []
        for position, value in enumerate(arguments, len(executable.params) - 2 - len(arguments)):
            convert = self.converter(position, value)
            raw = value.address if isinstance(value, View) else value
            self._own_values.append(convert(raw) if convert else raw)

    @abstractmethod
    def dispatch(self, cube_count: Dim3 | BufferPosition[Any], values: list[Any]) -> None:
        """Takes a prepared value for every parameter. A place holds the count, as three u32."""

    def launch(self, cube_count: Any, values: list[Any], stream: int) -> None:
        device = self._queue
        with device.lock:
            device._may_report |= self._reports
            if isinstance(cube_count, CountInMemory):
                self.dispatch(device.place(cube_count.address), [*values, *self._own_values, 0, 0])
                return
            x, y, z = cube_count
            x = -(-x // self._cubes_at_once)
            for first in range(0, x, MOST_CUBES_PER_DISPATCH):
                count = min(x - first, MOST_CUBES_PER_DISPATCH)
                self.dispatch((count, y, z), [*values, *self._own_values, first, x - count])
