"""Finds the `k` greatest of each row, and reads nearly all of it only once.

The `k` are *chosen* in their order in the row, and only then sorted. A tile chooses by finding the
`k`-th key bit by bit.

A longer row is cut into *groups* of neighbours. Only the `k` groups with the greatest maxima can
hold any of the answer, so those and the row's ragged end are the *candidates*. Choosing the groups,
and then choosing among the candidates, are two far smaller problems of the same kind.
"""

import math
from typing import Any

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.bands import BandTiling, as_rows
from cubelet.ops.copies.plans import copy
from cubelet.ops.interning import interned
from cubelet.ops.operands import position_type
from cubelet.ops.reductions import entry as reductions
from cubelet.ops.sorting import plans
from cubelet.ops.sorting.orders import SortOrder, as_bits

_LEAST_GROUP, _MOST_GROUP = 4, 4096
_SHORTEST_GROUPED = 1024
_LONGEST_SORTED, _LONGEST_IN_A_TILE = 32, 8192
_LEAST_GROUPED_ON_A_GPU = 1 << 21  # elements, which repay the launches that groups take
_TIE = 1 << 16  # so that one scan counts both the better elements and the ties
_BIAS_OF_A_CPU = 16


@cl.kernel(checked=False, dependent_launch=True)
def choose_in_tiles(
    x: cl.Tensor, chosen: cl.Tensor, order: cl.Const[SortOrder], tiling: cl.Const[BandTiling]
) -> None:
    band, (rows, columns) = tiling.band(x, cl.CUBE_POS), cl.indices(tiling.shape)
    k, results = chosen.shape[-1], tiling.rows_of(chosen, band)
    keys = cl.select(columns < x.shape[-1], order.key(tiling.tiles(x, band)[0]), x.dtype.max)
    last = cl.tile((tiling.rows, 1), x.dtype)
    for bit in reversed(range(x.dtype.bits)):
        trial = last | x.dtype(1) << x.dtype(bit)
        last = cl.select((keys < trial).sum(1, keepdims=True) < k, trial, last)
    marks = cl.select(keys < last, 1, cl.select(keys == last, _TIE, 0))

    @cl.func
    def write(mark: Any, so_far: Any, better: Any, row: Any, column: Any) -> None:
        ties, room = so_far // _TIE, k - better
        if (mark == 1 or (mark == _TIE and ties <= room)) and row < len(results):
            results[row, so_far % _TIE + cl.minimum(ties, room) - 1] = column

    marks.map(write, marks.cumsum(1), (marks == 1).sum(1, keepdims=True), rows, columns)


def _source(groups: cl.Tensor, group: Any, count: Any) -> Any:
    """Which of a row's `count` groups that one of the candidates is. The ragged end comes last."""
    return cl.index(groups.get(group, count))


@cl.kernel(checked=False, dependent_launch=True)
def gather(x: cl.Tensor, groups: cl.Tensor, candidates: cl.Tensor, size: cl.Const[int]) -> None:
    """A cube copies one group."""
    number, group = divmod(cl.CUBE_POS, axes.pieces(candidates.shape[-1], size))
    row = axes.unravelled(number, x.shape[:-1])
    chosen = _source(groups[(*row, ...)], group, x.shape[-1] // size)
    candidates[(*row, ...)].tiles(size)[group] = x[(*row, ...)].tiles(size)[chosen]


@cl.kernel(checked=False, dependent_launch=True)
def locate(chosen: cl.Tensor, groups: cl.Tensor, count: int, size: cl.Const[int]) -> None:
    """Positions among the candidates become positions in the row."""
    place = axes.unravelled(cl.ABSOLUTE_POS, chosen.shape)
    group, offset = divmod(cl.index(chosen[place]), size)
    chosen[place] = chosen.dtype(_source(groups[(*place[:-1], ...)], group, count)) * size + offset


@cl.kernel(checked=False, dependent_launch=True)
def take(x: cl.Tensor, chosen: cl.Tensor, out: cl.Tensor) -> None:
    place = axes.unravelled(cl.ABSOLUTE_POS, chosen.shape)
    out[place] = x[(*place[:-1], cl.index(chosen[place]))]


def greatest(x: cl.Array, values: cl.Array, positions: cl.Array) -> None:
    """Along the last axis."""
    length, k = x.shape[-1], positions.shape[-1]
    can_choose = length <= _LONGEST_IN_A_TILE or _can_group(length, k)
    if not can_choose or length <= max(_LONGEST_SORTED, 2 * k):
        _sort_all(x, values, positions)
        return
    chosen, unsorted = _chosen(x, k), _scratch(x, k, x.dtype)
    take.over(chosen.size)(as_bits(x), chosen, as_bits(unsorted))
    plans.sort(unsorted, values, positions, _order(x), chosen)


def _chosen(x: cl.Array, k: int) -> Any:
    """The positions of each row's `k` greatest, in ascending order."""
    (*leading, length), target = x.shape, x.device.target
    is_large = target.vector_bytes or x.size >= _LEAST_GROUPED_ON_A_GPU
    if not _can_group(length, k) or (length <= _LONGEST_IN_A_TILE and not is_large):
        return _chosen_among_all(x, k)
    size = _group_size(length, k, target)
    count = length // size
    maxima = reductions.max(x[..., : count * size].reshape((*leading, count, size)), -1)
    groups, candidates = _chosen(maxima, k), _scratch(x, k * size + length % size, x.dtype)
    cubes = math.prod(leading) * axes.pieces(candidates.shape[-1], size)
    gather.cubes(cubes)(x, groups, candidates, size)
    chosen = _chosen(candidates, k)
    locate.over(chosen.size)(chosen, groups, count, size)
    return chosen


def _chosen_among_all(x: cl.Array, k: int) -> Any:
    chosen = _scratch(x, k, position_type(x))
    if x.shape[-1] <= _LONGEST_IN_A_TILE:
        bits, results = as_rows([as_bits(x), chosen])
        tiling = BandTiling.of(bits, longest=_LONGEST_IN_A_TILE, size=1024, splits=False)
        launch = choose_in_tiles.cubes(tiling.bands(bits), planes=tiling.planes)
        launch(bits, results, _order(x), tiling)
    else:
        _sort_all(x, None, best := _scratch(x, k, position_type(x)))
        plans.sort(best, chosen, None, interned(SortOrder(best.dtype)))
    return chosen


def _sort_all(x: cl.Array, values: Any, positions: cl.Array) -> None:
    """The results get the first of each row. `values` may be None."""
    length, results = x.shape[-1], (values, positions)
    if length <= plans.longest_in_a_tile(x.device.target):
        plans.sort(x, values, positions, _order(x))
        return
    whole: Any = [y if y is None else _scratch(x, length, y.dtype) for y in results]
    plans.sort(x, whole[0], whole[1], _order(x))
    for found, result in zip(whole, results, strict=True):
        if result is not None:
            copy(found[..., : result.shape[-1]], result)


def _order(x: cl.Array) -> SortOrder:
    return interned(SortOrder(x.dtype, True, puts_nan_first=True))


def _scratch(x: cl.Array, length: int, dtype: cl.DType) -> Any:
    return cl.empty((*x.shape[:-1], length), dtype, like=x)


def _can_group(length: int, k: int) -> bool:
    return length >= max(_SHORTEST_GROUPED, 2 * _LEAST_GROUP * k)


def _group_size(length: int, k: int, target: cl.Target) -> int:
    """The two smaller problems are about as large, but a CPU is slow to reduce short groups."""
    size, bias = _LEAST_GROUP, _BIAS_OF_A_CPU if target.vector_bytes else 1
    while size < _MOST_GROUP and size * size * k < bias * length and 8 * size * k <= length:
        size *= 2
    return size
