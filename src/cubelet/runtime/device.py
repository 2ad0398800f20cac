"""The interface between the launcher and a back end."""

from __future__ import annotations

import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from cubelet import ir
from cubelet.errors import UnsupportedError
from cubelet.ir import Kernel, to_graphviz, to_text
from cubelet.ir.semantics import Array
from cubelet.runtime.executable import Executable
from cubelet.runtime.memory import ALLOCATION_ALIGNMENT
from cubelet.runtime.pools import MemoryPool, MemoryUsage

Dim3: TypeAlias = tuple[int, int, int]
Converter: TypeAlias = Callable[[Any], Any]

# The devices of the enclosing `with` statements.
entered: ContextVar[tuple[Device, ...]] = ContextVar("devices", default=())
# The address of an OpenMP library's `GOMP_parallel`, while the CPU is to launch on its threads.
# They spin between that library's own loops, and would fight the pool's for their cores. A caller
# that waits for them does not notice Ctrl-C, so this is only for kernels that are sure to end.
lent_threads: ContextVar[int] = ContextVar("threads", default=0)


@dataclass(frozen=True)
class Compiled:
    """A kernel at each stage of its compilation."""

    ir: str
    source: str
    binary: bytes
    graphviz: str  # the control flow of `ir`

    executable: Executable = field(repr=False)

    @classmethod
    def of(cls, kernel: Kernel, executable: Executable) -> Compiled:
        source, binary = executable.source, executable.binary
        return cls(to_text(kernel), source, binary, to_graphviz(kernel), executable)


class CountInMemory(NamedTuple):
    """Stands for a cube count that the device reads when the kernel starts: three u32 values."""

    address: int


class Program(ABC):
    """A kernel that is ready to run on one device."""

    name = ""

    @abstractmethod
    def converter(self, position: int, argument: Any) -> Converter | None:
        """What prepares a number, or the address of a view like `argument`, for that parameter."""

    @abstractmethod
    def launch(self, cube_count: Dim3, values: list[Any], stream: int) -> None:
        """Takes a prepared value for each parameter."""

    def prepared(
        self, cube_count: Dim3, values: list[Any], addresses: Sequence[int]
    ) -> Callable[..., None] | None:
        """A quicker `launch` under the current settings, if there is one. It takes no stream.

        It takes a new address for each of the positions in `addresses`, of which there are some.
        """
        return None


class Event(ABC):
    """A point in a stream's work."""

    @abstractmethod
    def is_done(self) -> bool: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits until the stream has got here."""

    @abstractmethod
    def seconds_since(self, earlier: Any) -> float:
        """On the device's clock. It waits for both events."""


class Device(ABC):
    """Somewhere to run kernels. `with device:` makes it the place where host arrays run.

    The abstract methods are all that a driver supplies. A stream is a number, and 0 is the default.
    """

    name: str
    description: str
    target: ir.Target
    multiprocessors: int  # how many cubes can run side by side, at the least
    uses_host_memory: bool
    dlpack_device = (1, 0)  # the host
    allocation_limit = (2**63, "address space")  # in bytes, and what the driver calls it
    most_binding_bytes = 2**63  # that one view may span in a launch
    most_indirect_cubes = 0  # if not 0, its programs also take a `CountInMemory`

    def load(self, kernel: ir.Kernel) -> Program:
        return self.open(self.build(kernel))

    @abstractmethod
    def build(self, kernel: ir.Kernel) -> Executable:
        """Compiles the front end's IR, which it may rewrite."""

    def compiler_version(self) -> str:
        """What `build` depends on, beside the target and Cubelet itself."""
        return ""

    def open(self, executable: Executable) -> Program:
        """Takes what this back end compiled, perhaps in another process."""
        raise UnsupportedError(f"{self} cannot run a kernel that is already compiled")

    @abstractmethod
    def allocate(self, byte_count: int) -> int | None:
        """An aligned address, or None if memory has run out."""

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def start_copy(self, destination: int, source: int, byte_count: int, stream: int) -> None:
        """Between addresses of the device or the host."""

    @abstractmethod
    def record(self, stream: int) -> Event: ...

    @abstractmethod
    def wait(self, stream: int | None = None) -> None:
        """Waits for one stream, or for all."""

    @abstractmethod
    def raise_faults(self) -> None:
        """Prints what finished kernels have printed, and raises the first fault among them."""

    # A driver with one queue keeps the next four as they are.

    def new_stream(self) -> int:
        return 0

    def wait_for(self, event: Event, stream: int) -> None:
        """Makes the stream's later work wait."""
        event.synchronize()

    def is_capturing(self, stream: int | None = None) -> bool:
        """Whether work on that stream, or on a current one, goes into a graph and does not run."""
        return False

    def pinned_bytes(self, byte_count: int) -> Array:
        """Host memory that the device can copy while the host goes on."""
        return np.empty(byte_count, np.uint8)

    def graph(self, launches: Sequence[tuple[Program, Dim3, list[Any]]]) -> Program | None:
        """A program that does all those launches, if the driver has a quicker way than in turn."""
        return None

    def array_reader(self, sample: Array, must_be_writable: bool) -> Callable[[Any], int] | None:
        """What quickly gives the address of a NumPy array like `sample`, and 0 for anything else.

        Such an array is row-major and not empty, and 32-bit indices are enough for it.
        """
        return None

    def layouts_reader(self, samples: Sequence[Array], alignment: int) -> Callable[..., Any] | None:
        """What quickly describes NumPy arrays of those types and ranks, and gives None for others.

        It gives a key, and then their addresses. The key stands for their shapes and strides, their
        addresses modulo `alignment`, and whether they are writable.
        """
        return None

    @cached_property
    def pool(self) -> MemoryPool:
        return MemoryPool(self)

    def memory_usage(self) -> MemoryUsage:
        return self.pool.usage()

    def release_memory(self) -> None:
        """Gives the driver back every page that no array is using."""
        self.pool.release()

    def copy(self, destination: int, source: int, byte_count: int, stream: int = 0) -> None:
        self.start_copy(destination, source, byte_count, stream)
        self.wait(stream)

    def order(self, earlier: int, later: int) -> None:
        """Makes one stream wait for the work that is on another."""
        self.wait_for(self.record(earlier), later)

    def synchronize(self, stream: int | None = None) -> None:
        self.wait(stream)
        self.raise_faults()

    def __enter__(self) -> Self:
        entered.set((*entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        entered.set(entered.get()[:-1])

    def __repr__(self) -> str:
        return f"cl.device({self.name!r})"

    def __str__(self) -> str:
        return self.name


class HostEvent(Event):
    def __init__(self) -> None:
        self.time = time.perf_counter()

    def is_done(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def seconds_since(self, earlier: HostEvent) -> float:
        return self.time - earlier.time


class HostDevice(Device):
    """A device that works in the host's memory. A launch finishes, and raises its own fault."""

    uses_host_memory = True
    _pages: ClassVar[dict[int, Array]] = {}

    def allocate(self, byte_count: int) -> int | None:
        try:
            page = np.empty(byte_count + ALLOCATION_ALIGNMENT, np.uint8)
        except MemoryError:
            return None
        address: int = page.ctypes.data + -page.ctypes.data % ALLOCATION_ALIGNMENT
        self._pages[address] = page
        return address

    def free(self, address: int) -> None:
        del self._pages[address]

    def start_copy(self, destination: int, source: int, byte_count: int, stream: int) -> None:
        ctypes.memmove(destination, source, byte_count)

    def record(self, stream: int) -> Event:
        return HostEvent()

    def wait(self, stream: int | None = None) -> None:
        pass

    def raise_faults(self) -> None:
        pass
