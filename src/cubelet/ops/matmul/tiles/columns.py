"""A few long columns of sums, which wait in a core's cache."""

from __future__ import annotations

from typing import Any

import cubelet as cl
from cubelet.ops.lanes import merged_by_lane
from cubelet.ops.matmul.parts import Scheduler
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.sums import SumRun, Visitor


class ColumnTile:
    """Units take its rows in turn. Only the first `rows` and `columns` are in use."""

    def __init__(self, shape: tuple[int, ...], dtype: cl.DType) -> None:
        # The padding keeps the columns in different sets of the cache.
        self.sums = cl.shared((shape[1], shape[0] + int(cl.CUBE_DIM)), dtype, align=64)
        self.rows: Any = cl.index(0)
        self.columns: Any = cl.index(0)

    @cl.func
    def clear(self, schedule: Scheduler, place: TilePlace, a: Any, b: Any) -> None:
        self.rows = min(a.shape[0] - place.row, schedule.tile_shape[0])
        self.columns = min(b.shape[0] - place.column, len(self.sums))
        for column in range(len(self.sums)):
            for band in range(0, self.rows, cl.CUBE_DIM):
                self.sums[column, band + cl.UNIT_POS] = 0

    @cl.func
    def take(self, other: ColumnTile) -> None:
        """Adds its sums, and leaves it cleared."""
        for column in range(self.columns):
            for band in range(0, self.rows, cl.CUBE_DIM):
                self.sums[column, band + cl.UNIT_POS] += other.sums[column, band + cl.UNIT_POS]
                other.sums[column, band + cl.UNIT_POS] = 0

    @cl.func
    def visit(self, visitor: Visitor, width: int) -> None:
        for column in range(self.columns):
            for band in range(0, self.rows, cl.CUBE_DIM):
                row = band + cl.UNIT_POS
                visitor([SumRun(row, column, [self.sums[column, row]])])


def sums_by_unit(values: list[Any]) -> Any:
    """Unit n gets the sum over all units of `values[n]`."""
    return merged_by_lane([(x,) for x in values], lambda a, b: (a[0] + b[0],))[0]
