"""Quick keys for a call's arguments. Calls with one key differ only in what is left out of it.

A reader returns an argument's part of the key, and appends two inputs for each thing that it leaves
out: an address or a number, then the object that had it. This runs on every warm call.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from cubelet.frontend import objects
from cubelet.ir.nodes import INDEX32_LIMIT
from cubelet.ir.types import BOOL, ScalarType
from cubelet.jit.array import Array
from cubelet.jit.binding import WIDEST_ACCESS_BYTES
from cubelet.jit.constants import constant_key
from cubelet.lang.functions import field_annotations, is_const
from cubelet.lang.values import DType

Reader: TypeAlias = Callable[[Any, list[Any]], object]

_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__  # NumPy's ABI puts it first, and `.ctypes.data` takes 1 µs


class Readers(dict[type, Reader]):
    """The reader for each type, for one kind of parameter."""

    def __init__(self, choose: Callable[[type], Reader], known: dict[type, Reader]) -> None:
        super().__init__(known)
        self._choose = choose

    def __missing__(self, kind: type) -> Reader:
        return self.setdefault(kind, self._choose(kind))


def _numpy(array: Any, inputs: list[Any]) -> object:
    address = _pointer_at(id(array) + _DATA_FIELD).value
    inputs += address, array
    misalignment = address % WIDEST_ACCESS_BYTES
    return array.dtype, array.shape, array.strides, misalignment, array.flags.writeable


def _torch_reader(torch: Any) -> Reader:
    is_grad_enabled = torch.is_grad_enabled

    def read(tensor: Any, inputs: list[Any]) -> object:
        address = tensor.data_ptr()
        inputs += address, tensor
        return (
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            address % WIDEST_ACCESS_BYTES if address else None,
            tensor.device,
            tensor.is_neg(),
            tensor.requires_grad and is_grad_enabled(),
        )

    return read


def _array(array: Array, inputs: list[Any]) -> object:
    view, owner = array._view, array._owner
    inputs += view.address, array
    misalignment = view.address % WIDEST_ACCESS_BYTES
    return view[1:], misalignment, type(owner), owner.device, owner.is_writable, owner.requires_grad


def _constant(value: Any, inputs: list[Any]) -> object:
    return constant_key(value)


def _plain(value: Any, inputs: list[Any]) -> object:
    return type(value), value


def _composite(value: Any, inputs: list[Any]) -> object:
    hints, parts = field_annotations(type(value)), objects.parts(value) or {}
    return type(value), *[
        (name, (CONSTANT if is_const(hints.get(name)) else FIXED)[type(part)](part, inputs))
        for name, part in zip(getattr(value, "_fields", parts), parts.values(), strict=True)
    ]


def _passed_integer(lowest: int, highest: int) -> Reader:
    """One outside that range is refused, or needs wider indices, so it stays in the key."""

    def read(number: int, inputs: list[Any]) -> object:
        inputs += number, number
        return int if lowest <= number <= highest else number

    return read


def _passed_float(number: float, inputs: list[Any]) -> object:
    inputs += number, number
    return float


def _choose(kind: type) -> Reader:
    torch = sys.modules.get("torch")
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        return _torch_reader(torch)
    if issubclass(kind, (np.ndarray, torch.Tensor if torch else ())):
        return _refuse
    is_record = dataclasses.is_dataclass(kind) and "__call__" not in dir(kind)
    return _composite if is_record or issubclass(kind, (tuple, list, dict)) else _constant


def _refuse(value: Any, inputs: list[Any]) -> object:
    raise TypeError("a subclass may mean anything by its fields")


_PLAIN: dict[type, Reader] = dict.fromkeys((type(None), bool, int, str), _plain)
CONSTANT = Readers(lambda kind: _constant, _PLAIN)  # for a `cl.Const`
FIXED = Readers(_choose, {**_PLAIN, np.ndarray: _numpy, Array: _array})  # leaves out addresses


@functools.cache
def _passing(element: ScalarType | None) -> Readers:
    """These leave out numbers too."""
    is_ranged = element is not None and not element.is_float and not element.is_index
    limits = (
        (element.lowest, element.highest)
        if element and is_ranged
        else (1 - INDEX32_LIMIT, INDEX32_LIMIT - 1)
    )
    return Readers(_choose, {**FIXED, int: _passed_integer(*limits), float: _passed_float})


def readers(annotation: Any) -> Readers:
    """For a kernel's parameter."""
    if is_const(annotation):
        return CONSTANT
    return _passing(
        BOOL
        if annotation is bool
        else annotation.element
        if isinstance(annotation, DType)
        else None
    )


def is_passed(chosen: Readers, value: Any) -> bool:
    return chosen is not CONSTANT and type(value) in (int, float)
