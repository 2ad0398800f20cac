"""A cube copies one tile. All of a unit's loads come before its stores, so they overlap."""

import math
from typing import Any

import cubelet as cl
from cubelet.ops.axes import pieces, unravelled


def _share(rows: int, columns: int) -> list[tuple[Any, Any]]:
    """This unit's places in a tile. Neighbouring units take neighbouring columns."""
    across = min(columns, int(cl.CUBE_DIM))
    row, column = divmod(cl.UNIT_POS, across)
    return [
        (row + lower, column + further)
        for lower in range(0, rows, cl.CUBE_DIM // across)
        for further in range(0, columns, across)
    ]


@cl.kernel(checked=False)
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


@cl.kernel(checked=False)
def transpose_tiles(
    source: cl.Tensor,
    out: cl.Tensor,
    tile: cl.Const[tuple[int, int]],
    widths: cl.Const[tuple[int, int]],
) -> None:
    """For matrices that `source` holds by columns and `out` by rows. `tile` counts elements.

    A unit turns a small block in its registers, so that all memory is accessed in lines.
    """
    (height, width), (rows, columns) = widths, out.shape[-2:]
    rest, left = divmod(cl.CUBE_POS, pieces(columns, tile[1]))
    matrix, top = divmod(rest, pieces(rows, tile[0]))
    batch, down, across = unravelled(matrix, out.shape[:-2]), tile[0] // height, tile[1] // width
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
