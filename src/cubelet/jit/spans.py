"""Reads a long list of arrays at once, without making an `Array` of each of PyTorch's."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cubelet.errors import ArgumentError
from cubelet.interop import tracers
from cubelet.interop.dynamo import graph_break
from cubelet.jit import creation, foreign, owners, recording
from cubelet.jit.array import Array
from cubelet.jit.owners import Shape
from cubelet.runtime.memory import new_view

_MOST_LISTS = 256  # a model's lists of weights come again and again
_IS_NESTED, _SHAPE = operator.attrgetter("is_nested"), operator.attrgetter("shape")


class Layouts(NamedTuple):
    """Offsets and strides count in elements. An empty array's offset is 0."""

    memory: Array  # as `span` gives it
    offsets: tuple[int, ...]
    shapes: tuple[Shape, ...]
    strides: tuple[Shape, ...]


@graph_break
def span_layouts(arrays: Sequence[Any]) -> Layouts | None:
    """`span(arrays)`, and where each array lies in it.

    It is None if that is, or unless the arrays have one library, type, device and number of axes.
    It is None for JAX's arrays too, and if all are empty or any is misaligned.
    """
    if not arrays:
        raise ArgumentError("a span takes one array or more")
    kinds = {*map(type, arrays)}
    if all(map(foreign.is_plain_tensor, kinds)):
        return _of_tensors(arrays)
    if len(kinds) > 1 or not (Array in kinds or foreign.is_plain_array(*kinds)):
        return None
    views = [*map(creation.view, arrays)]
    addresses, elements, shapes, strides = zip(*[x._view for x in views], strict=True)
    is_alike = len({*elements}) == len({*map(len, shapes)}) == len({x.device for x in views}) == 1
    if not is_alike or (memory := creation.span(views)) is None:
        return None
    start, _, offsets = _placed(addresses, shapes, strides, memory.dtype.itemsize)
    return Layouts(memory, offsets, shapes, strides) if start else None


class _Tensors(owners.SpannedMemory):
    """Tensors that are alike, so that the first can answer for all."""

    def __init__(self, first: owners.Owner, tensors: Sequence[Any]) -> None:
        super().__init__([first])
        self._tensors = tuple(tensors)

    def after_write(self) -> None:
        sys.modules["torch"]._C._increment_version(self._tensors)


def _of_tensors(tensors: Sequence[Any]) -> Layouts | None:
    first, torch = creation.view(tensors[0]), sys.modules["torch"]
    device = first.device
    is_lent = first._owner.device is None and not device.uses_host_memory
    if is_lent or device.target.is_simulated or torch.autograd.forward_ad._current_level >= 0:
        return None
    if any(map(_IS_NESTED, tensors)) or not all(
        map(tracers.tensor_guard(tensors[0], False), tensors)
    ):
        return None
    addresses, shapes = tuple(map(torch.Tensor.data_ptr, tensors)), tuple(map(_SHAPE, tensors))
    strides = tuple(map(torch.Tensor.stride, tensors))
    start, length, offsets = _placed(addresses, shapes, strides, first.dtype.itemsize)
    if not start:
        return None
    recording.forbid_replay()  # the tensors may lie otherwise next time
    whole = new_view((start, first._view.element, (length,), (1,)))
    return Layouts(Array(whole, _Tensors(first._owner, tensors)), offsets, shapes, strides)


@functools.lru_cache(maxsize=_MOST_LISTS)
def _placed(
    addresses: Shape, shapes: tuple[Shape, ...], strides: tuple[Shape, ...], size: int
) -> tuple[int, int, Shape]:
    """The span's address, its length, and the offsets. That address is 0 if there is no span."""
    extents, steps = (
        np.fromiter(itertools.chain.from_iterable(x), np.int64).reshape(len(x), len(x[0]))
        for x in (shapes, strides)
    )
    is_used, reaches = extents.all(1), (extents - 1) * steps
    places, strays = np.divmod(addresses, size)
    if not is_used.any() or strays[is_used].any():
        return 0, 0, (0,) * len(addresses)
    first = int((places + np.minimum(reaches, 0).sum(1))[is_used].min())
    last = int((places + np.maximum(reaches, 0).sum(1))[is_used].max())
    return first * size, last + 1 - first, tuple(((places - first) * is_used).tolist())
