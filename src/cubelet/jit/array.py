"""`cl.Array`: strided memory on a device, or a view of another library's array."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cubelet.errors import ArgumentError
from cubelet.interop.dynamo import graph_break
from cubelet.ir.semantics import Array as HostArray
from cubelet.jit import array_methods, devices, dlpack, foreign, owners, recording, streams
from cubelet.lang import dtypes
from cubelet.lang.values import DType, describe
from cubelet.runtime import views
from cubelet.runtime.device import Device, Event
from cubelet.runtime.memory import ALLOCATION_ALIGNMENT, View

_BASIC_INDICES = (int, np.integer, slice, NoneType, EllipsisType)
_DTYPES = DType._by_element
_OVERLAP_EFFORT: Any = 10_000  # candidate solutions that NumPy may try


def _operators(function: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    """An operator's method, and those of its reflected and in-place forms."""

    def calculate(*operands: Any, in_place: bool = False) -> Any:
        return array_methods.load().calculate(function, *operands, in_place=in_place)

    return (
        graph_break(calculate),
        graph_break(lambda self, other: calculate(other, self)),
        graph_break(lambda self, other: calculate(self, other, in_place=True)),
    )


class Array:
    """Made by `cl.asarray`, `cl.empty`, `cl.zeros` and `cl.view`. Indexing gives views."""

    __slots__ = ("__weakref__", "_owner", "_view")

    def __init__(self, view: View, owner: owners.Owner) -> None:
        self._view = view
        self._owner = owner

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._view.strides

    @property
    def ndim(self) -> int:
        return len(self._view.shape)

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def dtype(self) -> DType:
        return _DTYPES[self._view.element]

    @property
    def address(self) -> int:
        """Of the first element, in its device's memory."""
        return self._view.address

    @property
    def device(self) -> Device:
        """Where a kernel on this array runs. For host memory, that is the current device."""
        return self._owner.device or devices.device()

    @property
    def requires_grad(self) -> bool:
        """Whether this is a view of a tensor that autograd is following."""
        return self._owner.requires_grad

    @property
    def is_writable(self) -> bool:
        return self._owner.is_writable

    @property
    def T(self) -> Array:  # noqa: N802
        return self.transpose()

    @graph_break
    def transpose(self, *axes: Any) -> Array:
        return self._derived(views.transposed(self._view, axes), np.ndarray.transpose, *axes)

    @graph_break
    def reshape(self, *shape: Any) -> Array:
        """A view with that shape. It is an error if the strides do not allow one."""
        return self._derived(views.reshaped(self._view, shape), _reshaped, *shape)

    @graph_break
    def view(self, dtype: Any) -> Array:
        """The same bytes as another type. If its size differs, so does the last axis."""
        element = dtypes.dtype(dtype).element
        address, own, shape, strides = self._view
        if own.bytes == element.bytes:
            return Array(View(address, element, shape, strides), self._owner)
        if view := views.retyped(self._view, element):
            return Array(view, self._owner)
        outline = self._outline(np.ndarray.view, View(0, element, (), ()).outline().dtype)
        axes = zip(outline.shape, outline.strides, strict=True)
        if math.gcd(*(stride for extent, stride in axes if extent > 1)) % element.bytes:
            raise ArgumentError(f"the strides of {self!r} are not whole elements of {element}")
        return Array(self._view._replace(element=element).like(outline), self._owner)

    @graph_break
    def broadcast_to(self, shape: tuple[int, ...]) -> Array:
        return self._derived(views.broadcast(self._view, shape), np.broadcast_to, shape)

    @graph_break
    def windows(self, width: int) -> Array:
        """A view with one more axis: for each place on the last, `width` neighbours from there."""
        return self._derived(None, sliding_window_view, width, -1)

    @graph_break
    def __getitem__(self, key: Any) -> Array:
        entries = key if isinstance(key, tuple) else (key,)
        if view := views.indexed(self._view, entries):
            return Array(view, self._owner)
        if any(isinstance(e, bool) or not isinstance(e, _BASIC_INDICES) for e in entries):
            raise ArgumentError(f"an Array takes integers, slices, None and ..., not {key!r}")
        entries += () if Ellipsis in entries else (Ellipsis,)  # or NumPy would read the element
        return self._derived(None, operator.getitem, entries)

    def __len__(self) -> int:
        return self._view.shape[0] if self._view.shape else len(self._view.outline())

    def __bool__(self) -> bool:
        raise ArgumentError("an Array is neither true nor false; read its values with .numpy()")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (int, float, complex, np.generic)):
            raise ArgumentError("an Array does not compare; read its values with .numpy()")
        return self is other

    __hash__ = object.__hash__

    __add__, __radd__, __iadd__ = _operators(operator.add)
    __sub__, __rsub__, __isub__ = _operators(operator.sub)
    __mul__, __rmul__, __imul__ = _operators(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__, __imod__ = _operators(operator.mod)
    __pow__, __rpow__, __ipow__ = _operators(operator.pow)
    __and__, __rand__, __iand__ = _operators(operator.and_)
    __or__, __ror__, __ior__ = _operators(operator.or_)
    __xor__, __rxor__, __ixor__ = _operators(operator.xor)
    __lt__, __le__ = _operators(operator.lt)[0], _operators(operator.le)[0]
    __gt__, __ge__ = _operators(operator.gt)[0], _operators(operator.ge)[0]
    __neg__, __abs__ = _operators(operator.neg)[0], _operators(operator.abs)[0]
    __invert__ = _operators(operator.invert)[0]

    @graph_break
    def __setitem__(self, key: Any, value: Any) -> None:
        array_methods.load().assign(self[key], value)

    def fill(self, value: complex) -> None:
        self[...] = value

    @graph_break
    def copy(self) -> Array:
        """A row-major copy, on the same device."""
        return array_methods.load().copy(self)  # type: ignore[no-any-return]

    def item(self) -> Any:
        """Its only element, as a Python number, once the work on this array has finished."""
        if self.size != 1:
            raise ArgumentError(f"{self!r} is not one number; read its values with .numpy()")
        return self.numpy().item()

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    @graph_break
    def overlaps(self, other: Array) -> bool:
        """Whether the two have an element in common, or may have where that is hard to tell."""
        (start, end), (other_start, other_end) = self._view.span(), other._view.span()
        is_apart = end <= other_start or other_end <= start
        if is_apart or self._owner.device is not other._owner.device:
            return False
        shift = ALLOCATION_ALIGNMENT - min(start, other_start)  # so that both fit in a pointer
        ours, theirs = (x._view.moved(shift).outline() for x in (self, other))
        try:
            return np.shares_memory(ours, theirs, _OVERLAP_EFFORT)
        except np.exceptions.TooHardError:
            return True

    @graph_break
    def numpy(self) -> HostArray:
        """A copy on the host, once the work on this array has finished."""
        recording.leave_out("a copy to the host")
        device = self._owner.device
        if device is None:
            return self._view.on_host().copy()
        start, end = self._view.span()
        span = np.empty(end - start, np.uint8)
        stream = self._owner.current_stream()
        self._owner.before_use(stream)
        device.copy(span.ctypes.data, start, end - start, stream)
        device.raise_faults()
        return self._view.moved(span.ctypes.data - start).on_host().copy()

    @graph_break
    def to(self, device: str | Device) -> Array:
        """This array if it lives on `device`, else a copy there."""
        chosen = devices.device(device)
        return (
            self if chosen is self._owner.device else upload(self.numpy(), chosen).view(self.dtype)
        )

    @graph_break
    def copy_from(self, source: Any) -> Event:
        """Starts a copy on the current stream. Both arrays are row-major, of one shape and type.

        The host goes on if its side is `cl.pinned`. Leave that side alone until the event is done.
        """
        return _start_copy(self, source)

    @graph_break
    def copy_to(self, destination: Any) -> Event:
        """`copy_from`, the other way."""
        return _start_copy(destination, self)

    @graph_break
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ArgumentError("an Array reaches NumPy as a copy, or through np.from_dlpack")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (self._owner.device or Device).dlpack_device

    @graph_break
    def __dlpack__(self, **options: Any) -> Any:
        return dlpack.export(self._view, self._owner, **options)

    def __repr__(self) -> str:
        place = self._owner.device or "the host"
        return f"<cl.Array of {self.dtype.name}, shape {self.shape}, on {place}>"

    @graph_break
    def _derived(self, view: View | None, change: Callable[..., Any], *arguments: Any) -> Array:
        """Without a `view`, NumPy works out what `change` gives, or says why it cannot."""
        return Array(view or self._view.like(self._outline(change, *arguments)), self._owner)

    def _outline(self, change: Callable[..., HostArray], *arguments: Any) -> HostArray:
        try:
            return change(self._view.outline(), *arguments)
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"no such view of {self!r}: {error}") from None


def _reshaped(array: HostArray, *shape: Any) -> HostArray:
    return array.reshape(*shape, copy=False)


def upload(values: HostArray, device: Device) -> Array:
    recording.leave_out("a copy from the host")
    values = np.asarray(values, order="C")
    borrowed = borrow(values)
    assert borrowed is not None
    source = borrowed._view
    view, owner = owners.allocate(device, source.shape, source.element)
    owner.before_use(stream := owner.current_stream())
    device.copy(view.address, source.address, values.nbytes, stream)
    return Array(view, owner)


def _start_copy(destination: Any, source: Any) -> Event:
    recording.leave_out("`copy_from` or `copy_to`")
    to, origin = borrow(destination), borrow(source)
    if to is None or origin is None or (to.shape, to.dtype) != (origin.shape, origin.dtype):
        raise ArgumentError(
            f"{describe(source)} and {describe(destination)} differ in shape or type"
        )
    if not all(x._view.outline().flags.c_contiguous for x in (to, origin)) or not to.is_writable:
        raise ArgumentError("a copy takes row-major arrays, and a destination that is writable")
    homes = [x._owner for x in (to, origin) if x._owner.device and not x.device.uses_host_memory]
    if len({owner.device for owner in homes}) > 1:
        raise ArgumentError("a copy stays on one device or goes to the host; see Array.to")
    device = (homes[0].device if homes else None) or devices.host()
    stream = next((x.stream() for x in homes if x.stream), streams.current(device))
    for owner in homes:
        owner.before_use(stream)
    to._owner.after_write()
    device.start_copy(to.address, origin.address, to.size * to.dtype.itemsize, stream)
    return device.record(stream)


def borrow(value: object) -> Array | None:
    """`value` as an Array over the same memory, or None if it is not an array."""
    if isinstance(value, Array):
        return value
    if (owning := foreign.memory_class(type(value))) is None:  # type: ignore[arg-type]
        return None
    memory = owning(value)
    return Array(memory.describe(), memory)
