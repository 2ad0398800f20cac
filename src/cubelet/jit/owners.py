"""The kinds of memory that an array can live in."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

from cubelet import ir
from cubelet.jit import devices, streams
from cubelet.lang.tensors import row_major_strides
from cubelet.runtime.device import Device
from cubelet.runtime.memory import View
from cubelet.runtime.pools import Allocation

Shape: TypeAlias = tuple[int, ...]
Sized: TypeAlias = Callable[[Shape], Callable[[], Any]]  # gives what makes an array of a shape


class Owner:
    """Keeps memory alive, and knows how work on it is ordered."""

    device: Device | None = None  # None for the host
    is_writable = True
    requires_grad = False
    # The stream that the memory's library works on, by a function that all its arrays on a device
    # share; and how that library is told of a write.
    stream: Callable[[], int] | None = None
    mark_written: Callable[[tuple[Any, ...]], None] | None = None

    @property
    def root(self) -> int:
        """The same for all views that were derived from one array."""
        return id(self)

    def current_stream(self) -> int:
        return self.stream() if self.stream else streams.current(self.device or devices.device())

    def before_use(self, stream: int) -> None:
        pass

    def after_write(self) -> None:
        pass


class DeviceMemory(Owner):
    device: Device

    def __init__(self, device: Device, allocation: Allocation) -> None:
        self.device, self.allocation = device, allocation

    def before_use(self, stream: int) -> None:
        self.allocation.before_use(stream)


class SpannedMemory(Owner):
    """That of several arrays, and whatever lies between them."""

    def __init__(self, owners: list[Owner]) -> None:
        self.parts = owners
        self.device = owners[0].device
        self.is_writable = all(owner.is_writable for owner in owners)
        self.requires_grad = any(owner.requires_grad for owner in owners)
        self.stream = next((owner.stream for owner in owners if owner.stream), None)

    def before_use(self, stream: int) -> None:
        for owner in self.parts:
            owner.before_use(stream)

    def after_write(self) -> None:
        for owner in self.parts:
            owner.after_write()


class BorrowedMemory(Owner):
    """That of another library's array."""

    array: Any

    @property
    def root(self) -> int:
        return id(self.array)

    @abstractmethod
    def describe(self) -> View: ...


class ForeignMemory(BorrowedMemory):
    """That of a library whose arrays a kernel may write, so that results can be made in it."""

    address_of: Callable[[Any], int]  # any of its arrays

    def after_write(self) -> None:
        if self.mark_written:
            self.mark_written((self.array,))

    @abstractmethod
    def wrap(self, memory: Any, view: View) -> Any:
        """An array like this one, for a view into `memory`, which is an array of bytes."""

    @abstractmethod
    def has_type(self, element: ir.ScalarType) -> bool:
        """Whether the library has a name for it. If not, `maker` gives a type of its size."""

    @abstractmethod
    def maker(self, element: ir.ScalarType, axes: Shape | None) -> Sized:
        """For new arrays of the same library and place, which are then transposed by any `axes`."""


def transposing(make: Callable[[], Any], axes: Shape | None) -> Callable[[], Any]:
    return make if axes is None else lambda: make().transpose(axes)


def allocate(device: Device, shape: tuple[int, ...], element: ir.ScalarType) -> tuple[View, Owner]:
    allocation = device.pool.allocate(math.prod(shape) * element.bytes)
    view = View(allocation.address, element, shape, row_major_strides(shape))
    return view, DeviceMemory(device, allocation)
