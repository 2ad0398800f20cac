"""Descriptions of memory, wherever it lives."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cubelet.errors import OutOfMemoryError
from cubelet.ir import ScalarType
from cubelet.ir.semantics import Array

ALLOCATION_ALIGNMENT = 256


class View(NamedTuple):
    """A strided array at an address. It keeps nothing alive."""

    address: int  # of the element whose indices are all 0
    element: ScalarType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    def span(self) -> tuple[int, int]:
        """The first byte that the view touches, and the byte past its last."""
        if 0 in self.shape:
            return self.address, self.address
        low = high = 0
        for extent, stride in zip(self.shape, self.strides, strict=True):
            low, high = low + min((extent - 1) * stride, 0), high + max((extent - 1) * stride, 0)
        size = self.element.bytes
        return self.address + low * size, self.address + (high + 1) * size

    def is_dense(self) -> bool:
        """Whether the elements fill the span, with no gaps and no element twice."""
        expected = 1
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride != expected:
                return False
            expected *= extent
        return True

    def on_host(self) -> Array:
        """The NumPy array at this address, which has to be the host's."""
        start, end = self.span()
        if start == end:
            return np.empty(self.shape, self.element.numpy)
        strides = tuple(stride * self.element.bytes for stride in self.strides)
        memory = host_bytes(start, end - start)
        return np.ndarray(self.shape, self.element.numpy, memory, self.address - start, strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def host_bytes(address: int, count: int) -> Array:
    pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8))
    return np.ctypeslib.as_array(pointer, (count,)) if count else np.empty(0, np.uint8)


@dataclass(eq=False)
class Allocation:
    """Memory that a device handed out. It is freed with this object."""

    address: int
    stream: int = 0  # the last one to use it
    storage: object = None


def allocate_on_host(byte_count: int) -> Allocation:
    try:
        storage = np.empty(byte_count + ALLOCATION_ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(f"the host cannot allocate {byte_count:,} bytes") from None
    address = storage.ctypes.data
    return Allocation(address + -address % ALLOCATION_ALIGNMENT, storage=storage)
