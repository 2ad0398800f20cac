"""Chooses the kernel, the tile and the lines for a copy."""

import math
from typing import Any

import cubelet as cl
from cubelet.ops import axes, operands
from cubelet.ops.copies import kernels

_CUBE_DIM = 256
_LOADS_AHEAD = 4
_TILE_SIDE, _CPU_TILE_SIDE = 64, 128
_WIDEST_BLOCK = 8  # a unit holds the square of this
_BITS = {1: cl.u8, 2: cl.u16, 4: cl.u32}


def copy(source: cl.Array, out: cl.Array) -> None:
    """The two have one shape, unless a packed type shortens the last axis. They may overlap."""
    if not out.size:
        return
    if out.overlaps(source) and not operands.coincide(source, out):
        original, source = source, cl.empty(source.shape, source.dtype, like=source)
        copy(original, source)
    if source.dtype is out.dtype and out.dtype.itemsize in _BITS:  # one kernel for each size
        source, out = (x.view(_BITS[x.dtype.itemsize]) for x in (source, out))
    if source.dtype.lanes > 1 or out.dtype.lanes > 1:
        leading = axes.merged_shape([source, out], range(out.ndim - 1))
        _copy_rows(*(x.reshape(*leading, -1) for x in (source, out)))
        return
    order = axes.in_memory_order(out, range(out.ndim))
    arrays = axes.with_positive_strides([out, source], order)
    shape = axes.merged_shape(arrays, order)
    out, source = (axes.rearranged(x, order, shape) for x in arrays)
    *others, nearest = axes.in_memory_order(source, range(out.ndim))
    if nearest == out.ndim - 1 or not source.strides[-1]:
        _copy_rows(source, out)
    else:
        order = [*sorted(others)[:-1], nearest, out.ndim - 1]
        _transpose(source.transpose(*order), out.transpose(*order))


def _copy_rows(source: cl.Array, out: cl.Array) -> None:
    """Lengths count lanes here, so that a packed type can meet any other."""
    length, arrays = out.shape[-1] * out.dtype.lanes, (source, out)
    width = least = max(x.dtype.lanes for x in arrays)
    if not out.device.target.vector_bytes and length >= 16:
        # Cut to a whole number of the widest lines, they show what their strides allow.
        width = max(
            least, min(operands.line_width(_whole_lines(x)) * x.dtype.lanes for x in arrays)
        )
    whole = length - length % width
    for start, stop, step in (0, whole, width), (whole, length, least):
        if start < stop:
            parts = [_stretch(x, start // x.dtype.lanes, stop // x.dtype.lanes) for x in arrays]
            lines = (stop - start) // step
            columns = axes.next_power_of_two(lines, most := _CUBE_DIM * _LOADS_AHEAD)
            tile, widths = (most // columns, columns), tuple(step // x.dtype.lanes for x in arrays)
            count = axes.pieces(math.prod(out.shape[:-1]), tile[0]) * axes.pieces(lines, columns)
            kernels.copy_rows[count, _CUBE_DIM](*parts, tile, widths)


def _whole_lines(array: cl.Array) -> cl.Array:
    return _stretch(array, 0, array.shape[-1] // 16 * 16 or array.shape[-1])


def _stretch(array: cl.Array, start: int, stop: int) -> cl.Array:
    """Of the last axis."""
    return array if stop - start == array.shape[-1] else array[..., start:stop]


def _transpose(source: cl.Array, out: cl.Array) -> None:
    target, (*batch, rows, columns) = out.device.target, out.shape

    def count(tile: tuple[int, int]) -> Any:
        return math.prod(batch) * axes.pieces(rows, tile[0]) * axes.pieces(columns, tile[1])

    if target.vector_bytes and 2 * min(rows, columns) >= target.plane_dim:
        tile, height = (_CPU_TILE_SIDE,) * 2, min(16 // out.dtype.itemsize, _WIDEST_BLOCK)
        kernels.transpose_in_cache[count(tile), target.plane_dim](source, out, tile, height)
        return
    height, width = (
        operands.line_width(x, _WIDEST_BLOCK) for x in (operands.transposed(source), out)
    )
    area = _TILE_SIDE**2 * (2 if max(source.dtype.itemsize, out.dtype.itemsize) <= 2 else 1)
    if target.vector_bytes:  # whose units' scalars are a vector already
        height, width, area = 1, 1, _CUBE_DIM * _LOADS_AHEAD
    area = min(area, target.max_shared_bytes // out.dtype.itemsize)
    area = 1 << area.bit_length() - 1
    tile_rows = axes.next_power_of_two(
        rows, max(_TILE_SIDE, area // axes.next_power_of_two(columns, area))
    )
    tile = tile_rows, area // tile_rows
    cube_dim = min(_CUBE_DIM, area // (height * width))
    kernels.transpose_tiles[count(tile), cube_dim](source, out, tile, (height, width))
