"""The tiles of groups, which a small kernel counts before the product starts."""

from __future__ import annotations

from typing import Any

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul.parts import Scheduler
from cubelet.ops.matmul.ragged.matrices import bounds
from cubelet.ops.matmul.schedule import TileOrder, TilePlace, own_corner, unsigned_divmod
from cubelet.ops.records import record

_CUBE_DIM = 256
_FIELDS = (
    4  # of a row of tiles: its group, and that one's first row of tiles, rows, and first token
)


@record
class TokenSchedule:
    """Tiles start at a group's first token. One group's tiles come before the next one's."""

    first: int
    count: int  # at most
    table: Any  # an entry for each row of clusters' tiles, and a last that counts them
    columns: int
    k: int
    order: TileOrder
    tile_shape: cl.Const[tuple[int, int]]
    cluster: cl.Const[tuple[int, int]]
    is_transposed: cl.Const[bool]  # tokens run along the result's columns

    @cl.func
    def numbers(self) -> Any:
        cluster, clusters = cl.CUBE_POS_X // cl.CLUSTER_DIM, cl.CUBE_COUNT_X // cl.CLUSTER_DIM
        return range(cluster, cl.index(self.table[-1, 0]) * self.columns, clusters)

    def place(self, number: Any) -> TilePlace:
        """Any number has one. Lavapipe makes a loop's uniform loads once more after its end."""
        row = cl.minimum(unsigned_divmod(number, self.columns)[0], self.table.shape[0] - 2)
        entry = self.table.lines(_FIELDS)[row, 0]
        group, first, rows, start = map(cl.index, entry)
        row, column = self.order.row_and_column(number - first * self.columns, rows, self.columns)
        step = -1 if self.is_transposed else 1
        token, channel = own_corner((row, column)[::step], self.cluster, self.tile_shape)[::step]
        top, left = (start + token, channel)[::step]
        return TilePlace((group,), top, left, 0, self.k)


@record
class TokenBlockSchedule(TokenSchedule):
    tile_shape: tuple[int, int]


@record
class SumSchedule:
    """The tiles of a batch, each of which sums over its group's tokens."""

    first: int
    count: int
    tiles: Scheduler
    ends: Any
    tokens: int

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.tiles.tile_shape

    def numbers(self) -> Any:
        return self.tiles.numbers()

    def place(self, number: Any) -> TilePlace:
        place = self.tiles.place(number)
        start, end = bounds(self.ends, place.batch[0], self.tokens)
        return place._replace(end_k=cl.maximum(end - start, 1))  # an empty group sums a zero


def tabulate(
    ends: cl.Array, tokens: int, rows: int, outs: tuple[cl.Array, ...], gather: Any
) -> cl.Array:
    """The table of a `TokenSchedule` whose clusters take so many `rows`.

    It also checks the call's indices, and writes zeros to the rows of `outs` that no group has.
    """
    table: cl.Array = cl.empty((tokens // rows + ends.shape[0] + 1, _FIELDS), cl.i32, like=ends)
    cubes = min(pieces(outs[0].size, 64 * _CUBE_DIM), ends.device.multiprocessors)
    prepare_groups[cubes, _CUBE_DIM](ends, tokens, rows, table, outs, gather)
    return table


def check(ends: cl.Array, tokens: int) -> None:
    check_groups.over(ends.shape[0])(ends, tokens)


@cl.kernel(dependent_launch=True)
def check_groups(ends: cl.Tensor, tokens: int) -> None:
    _require_in_order(ends, cl.ABSOLUTE_POS, tokens)


@cl.func
def _require_in_order(ends: cl.Tensor, group: Any, tokens: Any) -> None:
    start, end = ends.get(group - 1), ends[group]
    assert start <= end, f"`offsets[{group}]` is {end}, but offsets never decrease from {start}"
    assert end <= tokens, f"`offsets[{group}]` is {end}, but there are {tokens} tokens"


@cl.kernel(dependent_launch=True)
def prepare_groups(
    ends: cl.Tensor, tokens: int, rows: int, table: cl.Tensor, outs: Any, gather: Any
) -> None:
    """`gather` is None, or an index for each token and the number of rows that they choose from."""
    if cl.CUBE_POS == 0:
        _fill_table(ends, tokens, rows, table)
    used = bounds(ends, len(ends), tokens)[0]
    for row in range(used + cl.CUBE_POS, tokens, cl.CUBE_COUNT):
        for column in range(cl.UNIT_POS, outs[0].shape[1], cl.CUBE_DIM):
            for out in outs:
                out[row, column] = 0
    if gather is not None:
        indices, count = gather
        for token in range(cl.ABSOLUTE_POS, used, cl.CUBE_COUNT * cl.CUBE_DIM):
            row = indices[token]
            assert 0 <= row < count, f"`gather[{token}]` is {row}, but `a` has {count} rows"


@cl.func
def _fill_table(ends: cl.Tensor, tokens: Any, rows: Any, table: cl.Tensor) -> None:
    total, most = cl.index(0), len(table) - 1  # which only bad ends could pass
    for first_group in range(0, len(ends), cl.CUBE_DIM):
        group = first_group + cl.UNIT_POS
        if group < len(ends):
            _require_in_order(ends, group, tokens)
        start, end = bounds(ends, group, tokens)
        count = pieces(end - start, rows)
        first = total + cl.cube_exclusive_sum(count)
        for row in range(first, min(first + count, most)):
            table.lines(_FIELDS)[row, 0] = cl.line(map(cl.i32, (group, first, count, start)))
        total = cl.minimum(total + cl.cube_sum(count), most)
    for row in range(total + cl.UNIT_POS, most, cl.CUBE_DIM):
        table.lines(_FIELDS)[row, 0] = 0
    if cl.UNIT_POS == 0:
        table[most, 0] = total
