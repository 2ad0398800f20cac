"""Chooses between sorting in a tile and by radix."""

from typing import Any

import cubelet as cl
from cubelet.ops.bands import BandTiling, as_rows
from cubelet.ops.sorting import radix
from cubelet.ops.sorting.orders import SortOrder, as_bits

_LONGEST_IN_A_TILE, _LONGEST_ON_A_CPU = 2048, 64
_TILE_SIZE = 512  # unless a row is longer


@cl.kernel(checked=False, dependent_launch=True)
def sort_tiles(
    x: cl.Tensor,
    places: cl.Tensor | None,
    values: cl.Tensor | None,
    origins: cl.Tensor | None,
    order: cl.Const[SortOrder],
    tiling: cl.Const[BandTiling],
) -> None:
    """The results may be shorter than the rows."""
    band, (rows, columns) = tiling.band(x, cl.CUBE_POS), cl.indices(tiling.shape)
    keys = order.key(tiling.tiles(x, band)[0])
    found = cl.select(columns < x.shape[-1], keys, x.dtype.max).argsort()
    if values is not None:
        tiling.tiles(values, band)[0] = tiling.rows_of(x, band).get((rows, found), 0)
    if origins is not None:
        given = None if places is None else tiling.rows_of(places, band)
        tiling.tiles(origins, band)[0] = found if given is None else given.get((rows, found), 0)


def longest_in_a_tile(target: cl.Target) -> int:
    return _LONGEST_ON_A_CPU if target.vector_bytes else _LONGEST_IN_A_TILE


def sort(x: cl.Array, values: Any, origins: Any, order: SortOrder, places: Any = None) -> None:
    """Along the last axis. The results do not overlap `x`, and either may be None.

    If the rows fit a tile, results that are shorter get the first of each row. `places` has
    the elements' origins, if those are not their positions in `x`.
    """
    if not x.size:
        return
    x, places, values, origins = as_rows([as_bits(x), places, as_bits(values), origins])
    if x.shape[-1] > longest_in_a_tile(x.device.target):
        radix.sort(radix.SortedRows(x, places), radix.SortedRows(values, origins), order)
        return
    tiling = BandTiling.of(x, longest=_LONGEST_IN_A_TILE, size=_TILE_SIZE, share=4, splits=False)
    launch = sort_tiles.cubes(tiling.bands(x), planes=tiling.planes)
    launch(x, places, values, origins, order, tiling)
