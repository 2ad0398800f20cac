"""The kinds of memory that an array can live in: NumPy's, PyTorch's, or Cubelet's own."""

from __future__ import annotations

import ctypes
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.errors import ArgumentError, OutOfMemoryError
from cubelet.jit import devices, streams
from cubelet.lang import dtypes
from cubelet.lang.tensors import row_major_strides
from cubelet.runtime.device import Device
from cubelet.runtime.memory import View
from cubelet.runtime.pools import Allocation

# NumPy's ABI puts an array's address first among its fields, and `.ctypes.data` takes 1 µs.
word_at = ctypes.c_size_t.from_address
DATA_OFFSET = object.__basicsize__


class Owner:
    """Keeps memory alive, and knows how work on it is ordered."""

    device: Device | None = None  # None for the host
    is_writable = True
    requires_grad = False
    # The stream that the memory's library works on, and how that library is told of a write.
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
        self._owners = owners
        self.device = owners[0].device
        self.is_writable = all(owner.is_writable for owner in owners)
        self.requires_grad = any(owner.requires_grad for owner in owners)
        self.stream = next((owner.stream for owner in owners if owner.stream), None)

    def before_use(self, stream: int) -> None:
        for owner in self._owners:
            owner.before_use(stream)

    def after_write(self) -> None:
        for owner in self._owners:
            owner.after_write()


class ForeignMemory(Owner, ABC):
    array: Any

    @property
    def root(self) -> int:
        return id(self.array)

    def after_write(self) -> None:
        if self.mark_written:
            self.mark_written((self.array,))

    @abstractmethod
    def describe(self) -> View: ...

    @abstractmethod
    def wrap(self, memory: Any, view: View) -> Any:
        """An array like this one, for a view into `memory`, which is an array of bytes."""

    @abstractmethod
    def has_type(self, element: ir.ScalarType) -> bool:
        """Whether the library has a name for it. If not, `maker` gives a type of its size."""

    @abstractmethod
    def maker(self, shape: tuple[int, ...], element: ir.ScalarType) -> Callable[[], Any]:
        """What makes a new array of the same library, in the same place."""


def _making(failure: type[Exception], make: Callable[[], Any]) -> Any:
    try:
        return make()
    except failure as error:
        raise OutOfMemoryError(str(error)) from None


class _NumpyMemory(ForeignMemory):
    def __init__(self, array: np.ndarray[Any, Any]) -> None:
        if type(array).__module__.startswith("numpy.ma"):
            raise ArgumentError("a kernel would ignore this array's mask; pass array.filled(...)")
        self.array = array
        self.is_writable = array.flags.writeable

    def describe(self) -> View:
        array = self.array
        element = dtypes.dtype(array.dtype).element
        pitches = (stride for n, stride in zip(array.shape, array.strides, strict=True) if n > 1)
        if not array.flags.aligned or math.gcd(*pitches) % element.bytes:
            raise ArgumentError(f"its elements are not {element.bytes}-byte aligned; pass a copy")
        strides = tuple(stride // element.bytes for stride in array.strides)
        return View(array.ctypes.data, element, array.shape, strides)

    def wrap(self, memory: Any, view: View) -> Any:
        return view.outline(keep_alive=memory).view(self.array.dtype)

    def has_type(self, element: ir.ScalarType) -> bool:
        return element in ir.types.NUMPY_TYPES

    def maker(self, shape: tuple[int, ...], element: ir.ScalarType) -> Callable[[], Any]:
        return partial(_making, MemoryError, partial(np.empty, shape, element.numpy))


class _TorchMemory(ForeignMemory):
    def __init__(self, tensor: Any) -> None:
        self.torch, self.array = sys.modules["torch"], tensor
        if tensor.is_cuda:
            self.device = devices.of_torch(self.torch, tensor.get_device())
            self.stream = partial(self.torch._C._cuda_getCurrentRawStream, tensor.get_device())
        elif not tensor.is_cpu:
            raise ArgumentError(f"a tensor on {tensor.device} is not supported")
        self.requires_grad = tensor.requires_grad and self.torch.is_grad_enabled()
        self.mark_written = self.torch._C._increment_version

    def describe(self) -> View:
        tensor = self.array
        if tensor.layout is not self.torch.strided or tensor.is_nested:
            raise ArgumentError("a sparse or nested tensor is not supported; make it dense")
        if tensor.is_conj():
            raise ArgumentError("this tensor's conjugation is pending; pass tensor.resolve_conj()")
        if tensor.is_neg():
            raise ArgumentError("this tensor's negation is pending; pass tensor.resolve_neg()")
        element = dtypes.dtype(tensor.dtype).element
        if tensor.numel() and not tensor.data_ptr():
            raise ArgumentError(f"this {type(tensor).__name__} has no memory of its own")
        return View(tensor.data_ptr(), element, tuple(tensor.shape), tensor.stride())

    def wrap(self, memory: Any, view: View) -> Any:
        offset = (view.address - memory.data_ptr()) // view.element.bytes
        return memory.view(self.array.dtype).as_strided(view.shape, view.strides, offset)

    def _dtype(self, element: ir.ScalarType) -> Any:
        name = "float4_e2m1fn_x2" if element is ir.types.E2M1X2 else element.numpy_name.rstrip("_")
        return getattr(self.torch, "uint8" if element.width < 8 else name, self.torch.uint8)

    def has_type(self, element: ir.ScalarType) -> bool:
        return dtypes.dtype(self._dtype(element)).element is element

    def maker(self, shape: tuple[int, ...], element: ir.ScalarType) -> Callable[[], Any]:
        dtype = self._dtype(element)
        make = partial(self.torch.empty, shape, dtype=dtype, device=self.array.device)
        return partial(_making, self.torch.OutOfMemoryError, make)


def is_plain_tensor(kind: type) -> bool:
    """A subclass may mean anything by its fields."""
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.Tensor, torch.nn.Parameter)


def torch_guard(sample: Any, has_unit_stride: bool) -> Callable[[Any], bool]:
    """One call that compares a tensor's class, type, device, rank and pending operations."""
    guards, free = sys.modules["torch"]._C._dynamo.guards, [None] * sample.ndim
    strides = [1] if has_unit_stride else free
    guard = guards.TensorGuards(sample, dynamic_dims_sizes=[free], dynamic_dims_strides=[strides])
    check: Callable[[Any], bool] = guard.check
    return check


def foreign_memory(value: object) -> ForeignMemory | None:
    """The owner of another library's array, or None if `value` is no array that we know."""
    if isinstance(value, np.ndarray):
        return _NumpyMemory(value)
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return _TorchMemory(value)
    return None


def allocate(device: Device, shape: tuple[int, ...], element: ir.ScalarType) -> tuple[View, Owner]:
    allocation = device.pool.allocate(math.prod(shape) * element.bytes)
    view = View(allocation.address, element, shape, row_major_strides(shape))
    return view, DeviceMemory(device, allocation)
