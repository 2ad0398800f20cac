"""A cube copies one tile. All of a unit's loads come before its stores, so they overlap."""

import math
from typing import Any

import cubelet as cl
from cubelet.ops.axes import pieces, unravelled

_PADDING = 16  # keeps the rows of a tile in different sets of a cache


def _share(rows: int, columns: int) -> list[tuple[Any, Any]]:
    """This unit's places in a tile. Neighbouring units take neighbouring columns."""
    across = min(columns, int(cl.CUBE_DIM))
    row, column = divmod(cl.UNIT_POS, across)
    return [
        (row + lower, column + further)
        for lower in range(0, rows, cl.CUBE_DIM // across)
        for further in range(0, columns, across)
    ]


def _place(matrices: cl.Tensor, tile: tuple[int, int]) -> tuple[tuple[Any, ...], Any, Any]:
    """This cube's matrix, and its row and column of tiles."""
    rest, left = divmod(cl.CUBE_POS, pieces(matrices.shape[-1], tile[1]))
    matrix, top = divmod(rest, pieces(matrices.shape[-2], tile[0]))
    return unravelled(matrix, matrices.shape[:-2]), top, left


@cl.kernel(checked=False, dependent_launch=True)
def copy_rows(
    source: cl.Tensor,
    out: cl.Tensor,
    tile: cl.Const[tuple[int, int]],
    widths: cl.Const[tuple[int, int]],
) -> None:
    """For arrays whose last axis is the nearest in both. `tile` counts rows and lines."""
    source, out = source.lines(widths[0]), out.lines(widths[1])
    rows, columns = math.prod(out.shape[:-1]), out.shape[-1]
    top, left = divmod(cl.CUBE_POS, pieces(columns, tile[1]))
    places = [(top * tile[0] + row, left * tile[1] + column) for row, column in _share(*tile)]
    indices = [(*unravelled(row, out.shape[:-1]), column) for row, column in places]
    lines = [source.get(index) for index in indices]
    for (row, column), index, line in zip(places, indices, lines, strict=True):
        if (row < rows) & (column < columns):
            out[index] = line


@cl.kernel(checked=False, dependent_launch=True)
def transpose_tiles(
    source: cl.Tensor,
    out: cl.Tensor,
    tile: cl.Const[tuple[int, int]],
    widths: cl.Const[tuple[int, int]],
) -> None:
    """For matrices that `source` holds by columns and `out` by rows. `tile` counts elements.

    A unit transposes a small block in its registers, so that all memory is accessed in lines.
    """
    (height, width), rows, (batch, top, left) = widths, out.shape[-2], _place(out, tile)
    down, across = tile[0] // height, tile[1] // width
    source, out = source[(*batch, ...)].T.lines(height), out[(*batch, ...)].lines(width)
    staged = cl.shared(tile, out.dtype).lines(width)

    def staggered(i: Any, j: Any) -> Any:
        """Puts the blocks of one column in different banks."""
        return j if cl.target().vector_bytes else j ^ i % across

    places = _share(across, down)
    blocks = [
        [source.get((left * tile[1] + j * width + n, top * down + i)) for n in range(width)]
        for j, i in places
    ]
    for (j, i), block in zip(places, blocks, strict=True):
        for lane in cl.unroll(range(height)):
            staged[i * height + lane, staggered(i, j)] = cl.line(line[lane] for line in block)
    cl.sync_cube()
    for row, j in _share(tile[0], across):
        line = staged[row, staggered(row // height, j)]
        if (top * tile[0] + row < rows) & (left * across + j < out.shape[1]):
            out[top * tile[0] + row, left * across + j] = line


@cl.kernel(checked=False, dependent_launch=True)
def transpose_in_cache(
    source: cl.Tensor, out: cl.Tensor, tile: cl.Const[tuple[int, int]], height: cl.Const[int]
) -> None:
    """For a cube that is one vector of a CPU. It gathers only from its cache, and only lines."""
    batch, top, left = _place(out, tile)
    corner = (*batch, slice(top * tile[0], None), slice(left * tile[1], None))
    source, out = source[corner][: tile[0], : tile[1]], out[corner][: tile[0], : tile[1]]
    staged = cl.shared((tile[1], tile[0] + _PADDING), out.dtype, align=64)
    for column in range(out.shape[1]):
        for row in range(cl.UNIT_POS, len(out), cl.CUBE_DIM):
            staged[column, row] = source[row, column]
        for row in range(len(out), len(out) + -len(out) % height):  # to fill the last line
            if cl.UNIT_POS == 0:
                staged[column, row] = source[0, column]
    cl.sync_plane()
    for first in range(0, len(out), height):
        for column in range(cl.UNIT_POS, out.shape[1], cl.CUBE_DIM):
            line = staged.lines(height)[column, first // height]
            for lane in cl.unroll(range(height)):
                if first + lane < len(out):
                    out[first + lane, column] = line[lane]
