"""Descriptions of memory, wherever it lives."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cubelet.ir import ScalarType
from cubelet.ir.semantics import Array
from cubelet.ir.types import U8

ALLOCATION_ALIGNMENT = 256
_POINTERS = 2 * (sys.maxsize + 1)  # a device's addresses may be wider, as they are in a browser


class View(NamedTuple):
    """A strided array at an address. It keeps nothing alive."""

    address: int  # of the element whose indices are all 0
    element: ScalarType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements

    def span(self) -> tuple[int, int]:
        """The first byte that the view touches, and the byte past its last."""
        address, element, shape, strides = self
        if 0 in shape:
            return address, address
        low = high = 0
        for axis, stride in enumerate(strides):
            if stride < 0:
                low += (shape[axis] - 1) * stride
            else:
                high += (shape[axis] - 1) * stride
        return address + low * element.bytes, address + (high + 1) * element.bytes

    def is_dense(self) -> bool:
        """Whether the elements fill the span, with no gaps and no element twice."""
        expected = 1
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride != expected:
                return False
            expected *= extent
        return True

    def moved(self, byte_count: int) -> View:
        return self._replace(address=self.address + byte_count)

    def outline(self, keep_alive: object = None) -> Array:
        """Unsigned integers at this address, for NumPy to derive views from without reading."""
        size = self.element.bytes
        interface = {
            "version": 3,
            "data": (self._pointer, False),
            "typestr": f"<u{size}" if size < 16 else "<c16",
            "shape": self.shape,
            "strides": tuple(stride * size for stride in self.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=keep_alive))

    def like(self, outline: Array) -> View:
        """The view that a changed `outline` stands for."""
        strides = tuple(stride // self.element.bytes for stride in outline.strides)
        shift = (outline.ctypes.data - self._pointer + _POINTERS // 2) % _POINTERS - _POINTERS // 2
        return View(self.address + shift, self.element, outline.shape, strides)

    @property
    def _pointer(self) -> int:
        return self.address % _POINTERS or ALLOCATION_ALIGNMENT  # NumPy takes no null pointer

    def on_host(self) -> Array:
        """The NumPy array at this address, which has to be the host's."""
        return self.outline().view(self.element.numpy)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


# From a tuple of its fields, in half the time of the class's own constructor.
new_view: Callable[[tuple[Any, ...]], View] = functools.partial(tuple.__new__, View)


def host_bytes(address: int, count: int) -> Array:
    return View(address, U8, (count,), (1,)).outline()


def merged_spans(views: Iterable[View]) -> Iterator[tuple[int, int]]:
    """The stretches of memory that the views cover, with those that touch joined."""
    spans = sorted(view.span() for view in views)
    start, end = spans[0]
    for next_start, next_end in spans:
        if next_start > end:
            yield start, end
            start = next_start
        end = max(end, next_end)
    yield start, end
