"""What a launch knows of its tensors beyond their specs, which makes for leaner code."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from cubelet.jit.array import Array
from cubelet.jit.binding import find_unit_axis
from cubelet.jit.specialisation import EmptyKernel
from cubelet.lang.tensors import row_major_strides

_WIDEST_LINE = 8


class LayoutFacts(NamedTuple):
    # For these, and for their gradients, `x.flat[i]` needs no division.
    row_major: tuple[str, ...] = ()
    # Each is a name, an axis and a divisor of its extent. An edge then cuts no line of that width.
    divisors: tuple[tuple[str, int, int], ...] = ()

    @classmethod
    def of(cls, arrays: Mapping[str, Array], gradients: Mapping[str, Array]) -> LayoutFacts:
        row_major, divisors = [], []
        for name, x in arrays.items():
            if x.ndim > 1 and _is_row_major(x) and _is_row_major(gradients.get(name, x)):
                row_major.append(name)
            if (axis := find_unit_axis(x.shape, x.strides)) is not None:
                divisors.append((name, axis, math.gcd(x.shape[axis], _WIDEST_LINE)))
        return cls(tuple(row_major), tuple(divisors))

    def declare(self, start: EmptyKernel) -> None:
        tensors = {buffer.name: tensor for buffer, tensor in start.tensors.items()}
        start.trace.row_major_layouts = {tensors[name]._sizes() for name in self.row_major}
        for name, axis, divisor in self.divisors:
            tensors[name].shape[axis].ir.multiple_of = divisor


def _is_row_major(array: Array) -> bool:
    axes = zip(array.shape, array.strides, row_major_strides(array.shape), strict=True)
    return all(extent < 2 or x == y for extent, x, y in axes)
