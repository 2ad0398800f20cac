"""Arranges a reduction's axes for a `Sweep`, and chooses that."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops import axes, operands
from cubelet.ops.interning import interned
from cubelet.ops.operands import position_type
from cubelet.ops.reductions import blocks, kernels
from cubelet.ops.reductions.rules import Exponentials, Fold, Ordered, Rule, Search
from cubelet.ops.reductions.sweeps import Sweep

_CUBE_DIM = 256
_CUBES_PER_MULTIPROCESSOR = 32
_CUBES_OF_A_CPU = 512  # not from its threads, whose number must not change a result
_CUBES_OF_BLOCKS, _LEAST_PART_OF_BLOCKS = 64, 2**17  # elements
_NARROW, _ABREAST = 8, 128
_STEPS, _SCALAR_STEPS = 4, 8
_BYTES_IN_FLIGHT = 32  # of each unit, to keep memory busy
_MOST_SPREAD, _LEAST_ACROSS = 4, 8
_LEAST_TEAM, _SECTOR_BYTES = 8, 32
_CHUNKS_OF_A_ROW = 4  # a team that makes that many wastes little of its last
_HELD_TERMS = 32  # of a softmax, by each unit
_CPU_ACROSS, _CPU_SPREAD = 1024, 4
_CACHE_LINE_BYTES = 128
_MOST_CHUNKS_IN_A_PART = 1024  # rounding errors grow with each
_SCRATCH_SHARE = 128  # of the input, so that two rounds of partial results stay under 1%
_SOFTMAX_SPLITS_LESS = 8  # than a reduction, since its second pass then misses the cache
_MOST_RESIDENT_BYTES = 256  # of one unit's registers


def reduce(
    x: cl.Array,
    out: cl.Array,
    reduced: Sequence[int],
    rule: Rule,
    divisor: int | None = None,
    initial: Any = None,
) -> None:
    """`out` has the axes of `x`, with a length of 1 on those that are `reduced`."""
    is_search = isinstance(rule, Search)
    if not isinstance(rule, (Search, Ordered)):  # whose results depend on the order
        (x,), reduced = axes.with_positive_strides([x], reduced), axes.in_memory_order(x, reduced)
    (x, out), outer_rank = _arranged([x], reduced, out)
    if isinstance(rule, Fold) and _has_narrow_rows(x, outer_rank):
        x = _rows_abreast(x, outer_rank, rule)
    values, positions = (None, out[None]) if is_search else (out[None], None)
    _reduce(x, kernels.Results(values, positions, divisor, initial), outer_rank, rule)


def _has_narrow_rows(x: cl.Array, outer_rank: int) -> bool:
    """Whether many rows, which lie end to end, would each fill little of a CPU's vector."""
    if not x.device.target.vector_bytes or x.ndim > outer_rank + 2:
        return False
    columns, length = x.shape[-2:]
    return 1 < columns < _NARROW and length >= _ABREAST**2 and x.strides[-2:] == (1, columns)


def _rows_abreast(x: cl.Array, outer_rank: int, rule: Fold) -> cl.Array:
    """Reduces several rows at a time, as one long row. Gives the few terms that are then left."""
    *outer, columns, length = x.shape
    whole = length - length % _ABREAST
    long_rows = operands.transposed(x[..., :whole]).reshape(*outer, -1, _ABREAST * columns)
    left: cl.Array = cl.empty((*outer, _ABREAST + 1, columns), rule.accumulator, like=x)
    firsts, last = left[..., :-1, :].reshape(*outer, -1), left[..., -1, :]
    for terms, into in (operands.transposed(long_rows), firsts), (x[..., whole:], last):
        _reduce(terms, kernels.Results(into[None]), outer_rank, rule)
    return operands.transposed(left)


def _reduce(x: cl.Array, results: kernels.Results, outer_rank: int, rule: Rule) -> None:
    walk: Any = None if isinstance(rule, Ordered) else blocks.for_reduction(x, outer_rank, rule)
    if isinstance(walk, blocks.Rows):
        blocks.reduce[walk.cubes(x.shape), walk.lanes](x, results, None, walk, rule)
        return
    if walk is None:
        walk = interned(replace(_sweep(x, outer_rank, [x]), is_ordered=isinstance(rule, Ordered)))
        kernel, cubes, cube_dim = kernels.reduce, math.prod(walk.grid(x.shape)), walk.cube_dim
        wanted = _cubes_wanted(x.device)
    else:
        kernel, cubes, cube_dim = blocks.reduce, walk.cubes(x.shape), walk.lanes
        wanted = min(x.size // _LEAST_PART_OF_BLOCKS, _CUBES_OF_BLOCKS)
    chunks, kept = walk.chunks(x.shape), x.shape[: outer_rank + 1]
    state_bytes = rule.accumulator.itemsize + cl.i64.itemsize * isinstance(rule, Search)
    affordable = x.size * x.dtype.itemsize // (_SCRATCH_SHARE * math.prod(kept) * state_bytes)
    wanted = max(wanted // cubes, axes.pieces(chunks, _MOST_CHUNKS_IN_A_PART))
    part_chunks = max(axes.pieces(chunks, max(min(wanted, affordable), 1)), _STEPS)
    parts = axes.pieces(chunks, part_chunks)
    if parts <= 1 or results.origins is not None:
        kernel[cubes, cube_dim](x, results, chunks, walk, rule)
        return

    def scratch(dtype: cl.DType) -> Any:
        """With the neighbours that `x` has."""
        if kept[-1] > 1:
            return cl.empty((parts, *kept), dtype, like=x)
        return cl.empty((*kept, parts), dtype, like=x).transpose(-1, *range(len(kept)))

    partial = kernels.Results(
        scratch(rule.accumulator), scratch(position_type(x)) if isinstance(rule, Search) else None
    )
    kernel[cubes * parts, cube_dim](x, partial, part_chunks, walk, rule)
    values, origins = (
        None if y is None else y.transpose(*range(1, y.ndim), 0)
        for y in (partial.values, partial.positions)
    )
    assert values is not None
    _reduce(values, replace(results, origins=origins), outer_rank, rule)


def softmax(x: cl.Array, out: cl.Array, axis: int, rule: Exponentials, is_log: bool) -> None:
    (x, out), outer_rank = _arranged(axes.with_positive_strides([x, out], [axis]), [axis])
    if walk := blocks.for_held_softmax(x, outer_rank, rule):
        launch = blocks.held_softmax[walk.cubes(x.shape), walk.lanes]
        launch(x, out, walk, rule.accumulator, is_log)
        return
    walk = blocks.for_reduction(x, outer_rank, rule)
    if isinstance(walk, blocks.Columns) and not out.overlaps(x):
        _softmax_in_parts(x, out, walk, rule, is_log)
        return
    sweep, dtype = _sweep(x, outer_rank, [x, out], may_split=False), rule.accumulator
    cubes, chunks = math.prod(sweep.grid(x.shape)), sweep.chunks(x.shape)
    steps = axes.next_power_of_two(axes.pieces(x.shape[-1] * sweep.steps, sweep.chunk_length))
    if steps * sweep.spread * sweep.width * dtype.itemsize <= _MOST_RESIDENT_BYTES // (
        4 if x.device.target.vector_bytes else 1
    ):
        sweep = interned(replace(sweep, steps=steps))
        kernels.softmax_in_registers[cubes, sweep.cube_dim](x, out, sweep, rule, is_log)
        return
    wanted = _cubes_wanted(x.device) // (_SOFTMAX_SPLITS_LESS * cubes)
    wanted = max(wanted, axes.pieces(chunks, _MOST_CHUNKS_IN_A_PART))
    part_chunks = max(axes.pieces(chunks, wanted), _STEPS)
    count, parts = axes.pieces(chunks, part_chunks), None
    if count > 1:
        shape = *x.shape[: outer_rank + 1], count
        parts = cl.empty(shape, dtype, like=x), cl.empty(shape, dtype, like=x)
        kernels.weigh_parts[cubes * count, sweep.cube_dim](x, parts, part_chunks, sweep, rule)
    launch = kernels.softmax_in_two_passes[cubes * count, sweep.cube_dim]
    launch(x, out, parts, part_chunks, sweep, rule, is_log)


def _softmax_in_parts(
    x: cl.Array, out: cl.Array, walk: blocks.Columns, rule: Exponentials, is_log: bool
) -> None:
    cubes, chunks = walk.cubes(x.shape), walk.chunks(x.shape)
    wanted = _CUBES_OF_BLOCKS // (_SOFTMAX_SPLITS_LESS * cubes)
    part_chunks = axes.pieces(chunks, max(wanted, axes.pieces(chunks, _MOST_CHUNKS_IN_A_PART)))
    count = axes.pieces(chunks, part_chunks)
    parts = tuple(cl.empty((count, *x.shape[:-1]), rule.accumulator, like=x) for _ in range(2))
    blocks.weigh_parts[cubes * count, walk.lanes](x, parts, part_chunks, walk, rule)
    blocks.scale_parts[cubes * count, walk.lanes](x, out, parts, part_chunks, walk, rule, is_log)


def _arranged(
    whole: list[cl.Array], reduced: Sequence[int], *results: cl.Array
) -> tuple[list[cl.Array], int]:
    """Views with the axes (outer..., column, reduced...), and how many are outer.

    `results` lack the reduced axes. There is one column, unless neighbours are different results.
    """
    x, arrays = whole[0], [*whole, *results]
    kept = axes.in_memory_order(x, (axis for axis in range(x.ndim) if axis not in reduced))
    arrays = axes.with_positive_strides(arrays, kept)
    outer, inner = axes.merged_shape(arrays, kept), axes.merged_shape(arrays[: len(whole)], reduced)
    stepped = [axis for axis in range(x.ndim) if x.shape[axis] > 1]
    if stepped and axes.in_memory_order(x, stepped)[-1] in kept:
        outer = outer if outer[1:] else [1, *outer]
    else:
        outer = [*outer, 1]
    shapes = [outer + inner] * len(whole) + [outer] * len(results)
    order = [*kept, *reduced]
    views = [axes.rearranged(y, order, shape) for y, shape in zip(arrays, shapes, strict=True)]
    return views, len(outer) - 1


def _cubes_wanted(device: cl.Device) -> int:
    if device.target.vector_bytes:
        return _CUBES_OF_A_CPU
    return _CUBES_PER_MULTIPROCESSOR * device.multiprocessors


def _sweep(x: cl.Array, outer_rank: int, arrays: list[cl.Array], may_split: bool = True) -> Sweep:
    is_cpu, lines_are_columns = bool(x.device.target.vector_bytes), x.shape[outer_rank] > 1
    if not lines_are_columns:
        width = min(operands.line_width(y, 1 if is_cpu else 16) for y in arrays)
        return interned(_along_rows(x, outer_rank, width, may_split))
    if is_cpu:
        return interned(_down_columns_of_a_cpu(x, outer_rank, may_split))
    order = [*range(outer_rank), *range(outer_rank + 1, x.ndim), outer_rank]
    width = min(operands.line_width(y.transpose(*order), 4) for y in arrays)  # for few registers
    return interned(_down_columns(x, outer_rank, width, may_split))


def _along_rows(x: cl.Array, outer_rank: int, width: int, may_split: bool) -> Sweep:
    target, loads = x.device.target, x.shape[-1] // width
    cube_dim = target.plane_dim if target.vector_bytes else _CUBE_DIM
    steps = _STEPS if width > 1 else _SCALAR_STEPS
    team = axes.next_power_of_two(axes.pieces(loads, steps), cube_dim)
    if not target.vector_bytes:
        if may_split:
            least = max(_SECTOR_BYTES // (width * x.dtype.itemsize), _LEAST_TEAM)
            share = steps * _CHUNKS_OF_A_ROW
        else:
            least, share = target.plane_dim, max(_HELD_TERMS // width, steps)
        enough = _team_for(math.prod(x.shape[:outer_rank]), x.device)
        team = min(team, max(enough, least, axes.next_power_of_two(axes.pieces(loads, share))))
    steps = axes.next_power_of_two(axes.pieces(loads, team), steps)
    return Sweep(outer_rank, cube_dim, 1, team, steps, 1, width, False)


def _down_columns(x: cl.Array, outer_rank: int, width: int, may_split: bool) -> Sweep:
    plane_dim, length = x.device.target.plane_dim, x.shape[-1]
    columns, line_bytes = x.shape[outer_rank] // width, width * x.dtype.itemsize
    loads, spread = max(_BYTES_IN_FLIGHT // line_bytes, _STEPS), 1
    if may_split:  # loads side by side share the arithmetic of their address
        spread = min(loads // axes.next_power_of_two(length, _STEPS), _MOST_SPREAD)
        spread = min(spread, max(axes.next_power_of_two(columns) // _LEAST_ACROSS, 1))
    steps, columns = min(loads // spread, 16), axes.pieces(columns, spread)
    team = axes.next_power_of_two(axes.pieces(length, steps), _CUBE_DIM)
    if may_split:
        enough = _team_for(math.prod(x.shape[:outer_rank]) * columns, x.device)
        team = min(team, max(enough, plane_dim // axes.next_power_of_two(columns)))
    widest = max(_CUBE_DIM // team, _CACHE_LINE_BYTES // line_bytes, plane_dim * may_split)
    across = axes.next_power_of_two(columns, widest)
    team = min(team, _CUBE_DIM // across)
    steps = axes.next_power_of_two(axes.pieces(length, team), steps)
    return Sweep(outer_rank, _CUBE_DIM, across, team, steps, spread, width, True)


def _down_columns_of_a_cpu(x: cl.Array, outer_rank: int, may_split: bool) -> Sweep:
    columns, length = x.shape[outer_rank], x.shape[-1]
    across = axes.next_power_of_two(columns, _CPU_ACROSS if may_split else _CPU_ACROSS // 2)
    cube_dim = max(x.device.target.plane_dim, across)
    spread = axes.next_power_of_two(columns // across, _CPU_SPREAD if may_split else 1)
    team = axes.next_power_of_two(axes.pieces(length, _STEPS), cube_dim // across)
    steps = axes.next_power_of_two(axes.pieces(length, team), _STEPS)
    return Sweep(outer_rank, cube_dim, across, team, steps, spread, 1, True)


def _team_for(teams: int, device: cl.Device) -> int:
    """Merging costs more than loads do, so a team only makes up for there being few."""
    return axes.next_power_of_two(axes.pieces(_cubes_wanted(device) * _CUBE_DIM, teams))
