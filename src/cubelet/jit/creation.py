"""Functions that make arrays."""

import operator
from typing import Any

import numpy as np

from cubelet.errors import ArgumentError
from cubelet.jit import devices, owners
from cubelet.jit.array import Array, borrow, upload
from cubelet.jit.kernel import kernel
from cubelet.lang import dtypes
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import ABSOLUTE_POS
from cubelet.lang.values import describe
from cubelet.runtime.device import Device


def view(array: Any) -> Array:
    """An Array over the memory of a NumPy array or a PyTorch tensor. Kernels treat both alike."""
    borrowed = borrow(array)
    if borrowed is None:
        raise ArgumentError(
            f"expected a NumPy array, a PyTorch tensor or a cl.Array, got {describe(array)}"
        )
    return borrowed


def asarray(values: Any, device: str | Device | None = None) -> Array:
    """`values` on a device: by default where they live, or for host data the current device."""
    borrowed = borrow(values)
    if borrowed is None:
        return upload(np.asarray(values), devices.device(device))
    return borrowed.to(device or borrowed.device)


def empty(
    shape: Any, dtype: Any = dtypes.f32, device: str | Device | None = None, *, like: Any = None
) -> Any:
    """An Array with unset contents; or, with `like`, an array of that one's library and device."""
    try:
        extents = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        extents = (-1,)
    if min(extents, default=0) < 0:
        raise ArgumentError(f"`shape` must be integers that are not negative, not {shape!r}")
    element = dtypes.dtype(dtype).element
    if like is not None:
        if device is not None:
            raise ArgumentError("give `device` or `like`, not both")
        owner = view(like)._owner
        if isinstance(owner, owners.ForeignMemory):
            made = owner.empty(extents, element)
            return view(made) if isinstance(like, Array) else made
        device = owner.device
    return Array(*owners.allocate(devices.device(device), extents, element))


def zeros(
    shape: Any, dtype: Any = dtypes.f32, device: str | Device | None = None, *, like: Any = None
) -> Any:
    """`empty`, filled with zeros."""
    array = empty(shape, dtype, device, like=like)
    elements = view(array).reshape(-1)
    _clear.over(elements.size)(elements)
    return array


@kernel
def _clear(elements: Tensor) -> None:
    elements[ABSOLUTE_POS] = 0
