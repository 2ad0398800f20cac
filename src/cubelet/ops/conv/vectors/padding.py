"""Copies images into their padding, a vector at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.radix import Radix

_CUBE_SIZE = 8192  # elements


def pad(images: cl.Array, out: cl.Array, origin: Sequence[int]) -> None:
    """Fills a dense `out` from the place `origin` of the images on, with zeros around them."""
    order, shape = axes.in_memory_order(out, range(out.ndim)), out.shape
    merged, step = [(1, 1, 0)], None  # each axis's size, padded size and origin
    for axis in (
        axis for axis in order if (images.shape[axis], shape[axis], origin[axis]) != (1, 1, 0)
    ):
        size, extent, start = images.shape[axis], shape[axis], origin[axis]
        if (size, 0) == (extent, start) and step == images.strides[axis] * size:
            size, extent, start = (n * size for n in merged.pop())
        merged.append((size, extent, start))
        step = images.strides[axis]
    sizes, extents, starts = zip(*[(1, 1, 0)] * (3 - len(merged)), *merged, strict=True)
    rows = max(_CUBE_SIZE // extents[-1], 1)
    bands = Radix.of([*extents[:-2], axes.pieces(extents[-2], rows)])
    lanes = images.device.target.vector_bytes // out.dtype.itemsize
    views = axes.rearranged(images, order, sizes), axes.rearranged(out, order, extents)
    _pad[bands.count, lanes](*views, starts, bands, rows)


@cl.kernel(checked=False)
def _pad(images: cl.Tensor, out: cl.Tensor, origin: Any, bands: Radix, rows: int) -> None:
    *outer, band = bands.digits(cl.CUBE_POS)
    for row in range(band * rows, min((band + 1) * rows, out.shape[-2])):
        index = [at + start for at, start in zip((*outer, row), origin, strict=False)]
        for first in range(0, out.shape[-1], cl.CUBE_DIM):
            if (column := first + cl.UNIT_POS) < out.shape[-1]:
                out[(*outer, row, column)] = images.get((*index, origin[-1] + column))
