"""Level 1, the schedule: which cube computes which tile of the result, and which slice of K."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.axes import pieces, unravelled
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.task import Task
from cubelet.ops.records import record

ORDERS = ("bands", "snake", "rows", "columns")
_BAND_TILES = 16


class TilePlace(NamedTuple):
    """Where a tile starts in the result, and the stretch of K that it sums."""

    batch: tuple[Any, ...]
    row: Any
    column: Any
    first_k: Any = 0
    end_k: Any = 0
    slice: Any = 0
    tile: Any = 0  # the same number in each slice

    def last_k(self, depth: int) -> Any:
        """Where the last stage starts, which is the only one that K may not fill."""
        return cl.maximum(self.end_k - 1, 0) // depth * depth


@record
class TileOrder:
    """Tiles are numbered down the columns of a band of rows.

    Those in flight together then share their operands in the cache.
    """

    band_rows: int
    turns_back: cl.Const[bool]  # a band starts at the columns where the last one ended

    @classmethod
    def named(cls, name: str, rows: int, cluster_dim: int) -> TileOrder:
        band_rows = (
            1 if name == "rows" else rows if name == "columns" else _BAND_TILES // cluster_dim
        )
        return cls(band_rows, name == "snake")

    def row_and_column(self, number: Any, rows: Any, columns: Any) -> tuple[Any, Any]:
        band, within = unsigned_divmod(number, self.band_rows * columns)
        column, row = unsigned_divmod(
            within, cl.minimum(self.band_rows, rows - band * self.band_rows)
        )
        if self.turns_back:
            column = cl.select(band % 2 == 0, column, columns - 1 - column)
        return band * self.band_rows + row, column


def unsigned_divmod(number: Any, divisor: Any) -> Any:
    """The bounds change nothing, but spare the code for signs and for a divisor of 0."""
    return divmod(cl.maximum(number, 0), cl.maximum(divisor, 1))


def own_corner(at: Any, cluster: tuple[int, int], shape: Any) -> tuple[Any, Any]:
    """Of this cube's tile, in the cluster that is `at` a row and a column of clusters.

    A cluster's cubes count down its columns.
    """
    row, column = cl.CUBE_POS_CLUSTER % cluster[0], cl.CUBE_POS_CLUSTER // cluster[0] % cluster[1]
    return (at[0] * cluster[0] + row) * shape[0], (at[1] * cluster[1] + column) * shape[1]


@record
class _Numbered:
    first: int
    count: int

    @cl.func
    def numbers(self) -> Any:
        """Of this cube's tiles."""
        cluster, clusters = cl.CUBE_POS_X // cl.CLUSTER_DIM, cl.CUBE_COUNT_X // cl.CLUSTER_DIM
        return range(self.first + cluster, self.count, cl.maximum(clusters, 1))


@record
class Schedule(_Numbered):
    """Clusters take tiles in turn, and the cubes of one take neighbouring tiles.

    If K is split, every tile's first slice comes before any tile's second.
    """

    batch_shape: tuple[int, ...]
    rows: int  # of clusters' tiles
    columns: int
    k: int
    order: TileOrder
    tile_shape: cl.Const[tuple[int, int]]
    cluster: cl.Const[tuple[int, int]] = (1, 1)  # its cubes, along M and N
    slicing: tuple[int, int] | None = None  # the tiles and the depth of a slice

    @classmethod
    def of(
        cls, task: Task, tile_shape: tuple[int, int], order: str, cluster: tuple[int, int] = (1, 1)
    ) -> Schedule:
        (m, n, k), batch_shape = task.sizes, task.batch_shape
        rows, columns = pieces(m, tile_shape[0] * cluster[0]), pieces(n, tile_shape[1] * cluster[1])
        count, ordered = (
            math.prod(batch_shape) * rows * columns,
            TileOrder.named(order, rows, cluster[0]),
        )
        return cls(0, count, batch_shape, rows, columns, k, ordered, tile_shape, cluster)

    def split(self, slices: int, depth: int) -> Schedule:
        grid = self.batch_shape, self.rows, self.columns, self.k, self.order, self.tile_shape
        return type(self)(self.first, self.count * slices, *grid, self.cluster, (self.count, depth))

    def place(self, number: Any) -> TilePlace:
        batch, slice_, first_k, end_k = (), 0, 0, self.k
        if self.slicing is not None:
            slice_, number = unsigned_divmod(number, self.slicing[0])
            first_k = slice_ * self.slicing[1]
            end_k = cl.minimum(first_k + self.slicing[1], self.k)
        tile = number * cl.CLUSTER_DIM + cl.CUBE_POS_CLUSTER
        if self.batch_shape:
            matrix, number = unsigned_divmod(number, self.rows * self.columns)
            batch = unravelled(matrix, self.batch_shape)
        row, column = self.order.row_and_column(number, self.rows, self.columns)
        corner = own_corner((row, column), self.cluster, self.tile_shape)
        return TilePlace(batch, *corner, first_k, end_k, slice_, tile)


@record
class ClusterSchedule(Schedule):
    """The cubes of a cluster take one tile, and each a slice of its K. None of those is empty."""

    depth: cl.Const[int] = 1  # of a step

    def place(self, number: Any) -> TilePlace:
        steps, own = pieces(self.k, self.depth), cl.CUBE_POS_CLUSTER
        first_k, end_k = (steps * n // cl.CLUSTER_DIM * self.depth for n in (own, own + 1))
        return Schedule.place(self, number)._replace(first_k=first_k, end_k=end_k)


@record
class BlockSchedule(Schedule):
    """A schedule whose tiles are sized at run time, so that they can divide the work evenly."""

    tile_shape: tuple[int, int]


@record
class ListSchedule(_Numbered):
    """The tiles of one product after those of another."""

    products: Any  # for each: its first tile's number, its rows and columns of tiles, and K
    order: TileOrder
    tile_shape: cl.Const[tuple[int, int]]

    @classmethod
    def of(cls, task: Task, tile_shape: tuple[int, int], order: str) -> ListSchedule:
        grids = [
            (
                pieces(len(a), tile_shape[0]),
                pieces(len(b), tile_shape[1]),
                max(min(a.shape[1], b.shape[1]), 1),  # with no K, it sums a zero
            )
            for a, b in zip(lists.members(task.a), lists.members(task.b), strict=True)
        ]
        *firsts, count = [0, *itertools.accumulate(rows * columns for rows, columns, _ in grids)]
        products = [(first, *grid) for first, grid in zip(firsts, grids, strict=True)]
        ordered = TileOrder.named(order, max(grid[0] for grid in grids), 1)
        return cls(0, count, lists.table(products, task.device), ordered, tile_shape)

    @cl.func
    def place(self, number: Any) -> TilePlace:
        low, high = cl.index(0), len(self.products)
        while high - low > 1:
            middle = (low + high) // 2
            if self.products[middle, 0] <= number:
                low = middle
            else:
                high = middle
        first, rows, columns, k = [cl.index(self.products[low, n]) for n in range(4)]
        row, column = self.order.row_and_column(number - first, rows, columns)
        return TilePlace((low,), row * self.tile_shape[0], column * self.tile_shape[1], 0, k)


@record
class BlockListSchedule(ListSchedule):
    tile_shape: tuple[int, int]


def schedule_of(
    task: Task, tile_shape: tuple[int, int], order: str, cluster: tuple[int, int] = (1, 1)
) -> Schedule | ListSchedule:
    if task.is_listed:
        return ListSchedule.of(task, tile_shape, order)
    return Schedule.of(task, tile_shape, order, cluster)
