"""The interface between the launcher and a back end."""

from __future__ import annotations

import ctypes
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from cubelet import ir
from cubelet.ir import Kernel, to_graphviz, to_text
from cubelet.runtime.memory import Allocation, allocate_on_host

Dim3: TypeAlias = tuple[int, int, int]
Converter: TypeAlias = Callable[[Any], Any]

# The devices of the enclosing `with` statements.
entered: ContextVar[tuple[Device, ...]] = ContextVar("devices", default=())


@dataclass(frozen=True)
class Compiled:
    """A kernel at each stage of its compilation."""

    ir: str
    source: str
    binary: bytes
    graphviz: str  # the control flow of `ir`

    @classmethod
    def of(cls, kernel: Kernel, source: str, binary: bytes) -> Compiled:
        return cls(to_text(kernel), source, binary, to_graphviz(kernel))


class Program(ABC):
    """A kernel that is ready to run on one device."""

    @abstractmethod
    def converter(self, position: int, argument: Any) -> Converter | None:
        """What prepares a number, or the address of a view like `argument`, for that parameter."""

    @abstractmethod
    def launch(self, cube_count: Dim3, values: list[Any], stream: int) -> None:
        """Takes a prepared value for each parameter."""


class Device(ABC):
    """Somewhere to run kernels. `with device:` makes it the place where host arrays run."""

    name: str
    description: str
    target: ir.Target
    multiprocessors: int  # how many cubes can run side by side, at the least
    uses_host_memory: bool
    dlpack_device = (1, 0)  # the host

    @abstractmethod
    def load(self, kernel: ir.Kernel) -> Program:
        """Compiles the front end's IR, which it may rewrite."""

    @abstractmethod
    def allocate(self, byte_count: int) -> Allocation: ...

    @abstractmethod
    def copy(self, destination: int, source: int, byte_count: int, stream: int = 0) -> None:
        """Copies bytes between addresses of the device or the host, and waits for them."""

    @abstractmethod
    def order(self, earlier: int, later: int) -> None:
        """Makes one stream wait for the work that is on another."""

    @abstractmethod
    def wait(self, stream: int | None = None) -> None:
        """Waits for one stream, or for all."""

    @abstractmethod
    def raise_faults(self) -> None:
        """Prints what finished kernels have printed, and raises the first fault among them."""

    @abstractmethod
    def start_timer(self, stream: int = 0) -> Callable[[], Callable[[], float]]:
        """Returns what stops the timer, which returns what waits for the seconds between."""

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


class HostDevice(Device):
    """A device that works in the host's memory. A launch finishes, and raises its own fault."""

    uses_host_memory = True

    def allocate(self, byte_count: int) -> Allocation:
        return allocate_on_host(byte_count)

    def copy(self, destination: int, source: int, byte_count: int, stream: int = 0) -> None:
        ctypes.memmove(destination, source, byte_count)

    def order(self, earlier: int, later: int) -> None:
        pass

    def wait(self, stream: int | None = None) -> None:
        pass

    def raise_faults(self) -> None:
        pass

    def start_timer(self, stream: int = 0) -> Callable[[], Callable[[], float]]:
        start = time.perf_counter()

        def stop() -> Callable[[], float]:
            seconds = time.perf_counter() - start
            return lambda: seconds

        return stop
