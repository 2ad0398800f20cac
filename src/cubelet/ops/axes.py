"""Views that restate a problem with as few axes as its strides allow."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import cubelet as cl


def in_memory_order(model: cl.Array, axes: Iterable[int]) -> list[int]:
    """From the longest step to the shortest. Axes that only repeat come first."""
    strides = model.strides
    return sorted(axes, key=lambda axis: -(abs(strides[axis]) or math.inf))


def with_positive_strides(arrays: Sequence[cl.Array], axes: Iterable[int]) -> list[cl.Array]:
    """Reverses, in all arrays, those of `axes` that run backwards in the first."""
    backwards = {axis for axis in axes if arrays[0].strides[axis] < 0}
    if not backwards:
        return list(arrays)
    key = tuple(slice(None, None, -1 if n in backwards else 1) for n in range(arrays[0].ndim))
    return [array[key] for array in arrays]


def merged_shape(arrays: Sequence[cl.Array], axes: Sequence[int]) -> list[int]:
    """The extents of `axes`, once those that every array crosses as one are joined."""
    shape, extents, previous = arrays[0].shape, list[int](), None
    for axis in axes:
        if (extent := shape[axis]) == 1:
            continue
        if previous is not None and all(
            x.strides[previous] == x.strides[axis] * extent for x in arrays
        ):
            extents[-1] *= extent
        else:
            extents.append(extent)
        previous = axis
    return extents or [1]


def rearranged(array: cl.Array, order: Sequence[int], shape: Sequence[int]) -> cl.Array:
    """A view with its axes in that order, and then of that shape."""
    if list(order) != sorted(order):
        array = array.transpose(*order)
    return array if array.shape == tuple(shape) else array.reshape(tuple(shape))


def unravelled(position: Any, shape: Sequence[Any]) -> tuple[Any, ...]:
    """The coordinates of a row-major position."""
    coordinates = []
    for extent in reversed(shape[1:]):
        position, coordinate = divmod(position, cl.maximum(extent, 1))
        coordinates.append(coordinate)
    return (position, *reversed(coordinates))[: len(shape)]


def next_power_of_two(extent: int, most: int = 2**63) -> int:
    """The least power of two that reaches `extent`, or else `most`."""
    return min(1 << max(extent - 1, 0).bit_length(), most)


def pieces(extent: Any, size: Any) -> Any:
    """How many of that size it takes to cover `extent`."""
    return (extent + size - 1) // size


def rounded_up(count: int, multiple: int) -> int:
    return int(pieces(count, multiple) * multiple)
