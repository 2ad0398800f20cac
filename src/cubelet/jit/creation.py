"""Functions that make arrays."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from cubelet.errors import ArgumentError, CompileError, OutOfMemoryError
from cubelet.interop.dynamo import graph_break
from cubelet.ir import ScalarType, semantics
from cubelet.jit import devices, foreign, owners, recording
from cubelet.jit.array import Array, borrow, upload
from cubelet.jit.foreign import KINDS
from cubelet.jit.kernel import kernel
from cubelet.jit.owners import Shape
from cubelet.lang import dtypes, tracing
from cubelet.lang.functions import Const
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import ABSOLUTE_POS
from cubelet.lang.values import describe
from cubelet.runtime.device import Device
from cubelet.runtime.memory import ALLOCATION_ALIGNMENT, View, new_view

POISON = 0xFF
# While candidates are on trial, so that a result cannot be right by inheriting old memory.
poisons_allocations = ContextVar("poisons_allocations", default=False)


@graph_break
def view(array: Any) -> Array:
    """An Array over the memory of another library's array. Kernels treat both alike."""
    borrowed = borrow(array)
    if borrowed is None:
        raise ArgumentError(f"expected {KINDS}, got {describe(array)}")
    return borrowed


@graph_break
def span(arrays: Sequence[Any]) -> Array | None:
    """One axis over several arrays of one type and all that lies between, for `Tensor.strided`.

    Only a kernel may use it, and only on the arrays' own elements. It is None unless the arrays
    share an allocation, or lie in a processor's own address space, as on `cpu`, `cuda` and `hip`.
    """
    views = [view(array) for array in arrays]
    if len({(x.dtype, x.device) for x in views}) != 1:
        raise ArgumentError("a span takes one array or more, of one type and on one device")
    views = [x for x in views if x.size] or views[:1]
    element, device = views[0].dtype.element, views[0].device
    starts, ends = zip(*(x._view.span() for x in views), strict=True)
    owner, holders = views[0]._owner, [x._owner for x in views]
    if len({holder.root for holder in holders}) > 1:
        is_lent = not device.uses_host_memory and not all(holder.device for holder in holders)
        if is_lent or device.target.is_shader or device.target.is_simulated:
            return None
        owner = owners.SpannedMemory(holders)
    if any((start - starts[0]) % element.bytes for start in starts):
        return None
    recording.forbid_replay()  # the arrays may lie otherwise next time
    length = (max(ends) - min(starts)) // element.bytes
    return Array(View(min(starts), element, (length,), (1,)), owner)


@graph_break
def asarray(values: Any, device: str | Device | None = None) -> Array:
    """`values` on a device: by default where they live, or for host data the current device."""
    borrowed = borrow(values)
    if borrowed is None:
        try:
            on_host = np.asarray(values)
        except ValueError as error:
            raise ArgumentError(f"`values` do not make an array: {error}") from None
        return upload(on_host, devices.device(device))
    return borrowed.to(device or borrowed.device)


@graph_break
def empty(
    shape: Any,
    dtype: Any = dtypes.f32,
    device: str | Device | None = None,
    *,
    like: Any = None,
    order: Sequence[int] | None = None,
) -> Any:
    """An Array with unset contents; or, with `like`, an array of that one's library and device.

    `order` lists the axes from the longest step in memory to the shortest.
    """
    extents, element = _extents(shape), dtypes.dtype(dtype).element
    axes = None
    if order is not None:
        if sorted(order) != list(range(len(extents))):
            raise ArgumentError(f"`order` must list each of {len(extents)} axes, not {order!r}")
        extents = tuple([extents[axis] for axis in order])
        axes = tuple(map(list(order).index, range(len(extents))))
    if like is not None and device is not None:
        raise ArgumentError("give `device` or `like`, not both")
    if math.prod(extents) * element.bytes >= 2**63:
        raise OutOfMemoryError(f"no address space holds {element.name} of shape {extents}")
    if dry_run := recording.dry_run():
        return dry_run.empty(extents, element, axes)
    owning = foreign.memory_class(type(like))  # type: ignore[arg-type]
    owner = owning(like) if owning else None if like is None else view(like)._owner
    address_of, stream, viewed = None, None, None
    if isinstance(owner, owners.ForeignMemory):
        home, stream, sized = owner.device, owner.stream, owner.maker(element, axes)
        address_of = owner.address_of
        if isinstance(like, Array) or not owner.has_type(element):
            viewed = partial(_viewed, element)
    else:
        home = devices.device(owner.device if owner else device)
        sized = partial(_allocating, home, element, axes)
        if like is None and device is None:
            recording.forbid_replay()  # the current device may be another next time
    layout = extents, element, axes
    maker = recording.RecordedAllocation(
        sized(extents), sized, layout, address_of, home, stream, viewed
    )
    made = maker.new()
    if recorder := recording.active.get():
        recorder.allocated(made, maker)
    if poisons_allocations.get():
        stored = view(made) if order is None else view(made).transpose(order)
        _fill_all(stored.reshape(-1).view(dtypes.u8), POISON)
    return made


def _extents(shape: Any) -> Shape:
    given = shape if type(shape) is tuple or np.iterable(shape) else [shape]
    try:
        extents = tuple([n if type(n) is int else recording.as_size(n) for n in given])
    except TypeError:
        extents = (-1,)
    for extent in extents:
        if extent < 0:
            raise ArgumentError(f"`shape` must be integers that are not negative, not {shape!r}")
    return extents


def _viewed(element: ScalarType, foreign_array: Any) -> Array:
    made = view(foreign_array)
    return Array(new_view((made.address, element, made.shape, made.strides)), made._owner)


def _allocating(
    device: Device, element: ScalarType, axes: Shape | None, shape: Shape
) -> Callable[[], Any]:
    return owners.transposing(lambda: Array(*owners.allocate(device, shape, element)), axes)


@graph_break
def zeros(
    shape: Any, dtype: Any = dtypes.f32, device: str | Device | None = None, *, like: Any = None
) -> Any:
    """`empty`, filled with zeros."""
    if tracing.is_compiling():
        raise CompileError("cl.zeros is for the host; in a kernel, use cl.tile or cl.local")
    array = empty(shape, dtype, device, like=like)
    elements = view(array).reshape(-1)
    if elements.dtype.min > 0:
        raise ArgumentError(f"{elements.dtype.name} has no zero")
    _fill_all(elements, 0)
    return array


def _fill_all(elements: Array, value: int) -> None:
    """In pieces, where an allocation may be larger than a launch can reach."""
    most_bytes = elements.device.most_binding_bytes
    step = (most_bytes - most_bytes % ALLOCATION_ALIGNMENT) // elements.dtype.itemsize
    for start in range(0, elements.size, step):
        piece = elements if elements.size <= step else elements[start : start + step]
        _fill.over(piece.size)(piece, value)


@kernel(dependent_launch=True)
def _fill(elements: Tensor, value: Const[int]) -> None:
    elements[ABSOLUTE_POS] = value


@graph_break
def empty_together(
    *parts: tuple[Any, Any], device: str | Device | None = None, like: Any = None
) -> list[Array]:
    """An Array for each (shape, dtype), all in one allocation."""
    sized = [(_extents(shape), dtypes.dtype(dtype)) for shape, dtype in parts]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in sized]
    starts = [0, *itertools.accumulate(size + -size % ALLOCATION_ALIGNMENT for size in sizes)]
    memory = view(empty(starts[-1], dtypes.u8, device, like=like))
    return [
        memory[start : start + size].view(dtype).reshape(shape)
        for (shape, dtype), start, size in zip(sized, starts, sizes, strict=False)
    ]


@graph_break
def pinned(shape: Any, dtype: Any = dtypes.f32, device: str | Device | None = None) -> Any:
    """A NumPy array, with unset contents, that the device can copy while the host goes on."""
    extents, element = _extents(shape), dtypes.dtype(dtype).element
    memory = devices.device(device).pinned_bytes(math.prod(extents) * element.bytes)
    return memory.view(element.numpy).reshape(extents)


@graph_break
def pack(values: Any, dtype: Any, device: str | Device | None = None) -> Array:
    """Host `values`, cast to a type that NumPy lacks. A packed type groups the last axis."""
    element = dtypes.dtype(dtype).element
    lanes = np.atleast_1d(values.numpy() if isinstance(values, Array) else values)
    if lanes.shape[-1] % element.lanes:
        raise ArgumentError(f"{element} cannot divide a last axis of length {lanes.shape[-1]}")
    with np.errstate(all="ignore"):
        lanes = semantics.cast(lanes, element.part if element.is_packed else element)
    if element.is_packed:
        groups = lanes.view(np.uint8).reshape(
            *lanes.shape[:-1], lanes.shape[-1] // element.lanes, element.lanes
        )
        lanes = np.bitwise_or.reduce(groups << _lane_shifts(element), axis=-1)
    return upload(lanes, devices.device(device)).view(dtype)


@graph_break
def unpack(array: Any) -> Any:
    """A NumPy array with an element for each lane, of `ml_dtypes`' type for it."""
    viewed = view(array)
    element, stored = viewed.dtype.element, viewed.numpy()
    if not element.is_packed:
        return stored
    lanes = stored[..., None] >> _lane_shifts(element) & (1 << element.part.width) - 1
    length = math.prod(stored.shape[-1:]) * element.lanes
    return lanes.reshape(*stored.shape[:-1], length).view(element.part.numpy)


def _lane_shifts(element: ScalarType) -> Any:
    return np.arange(0, 8, element.part.width, dtype=np.uint8)
