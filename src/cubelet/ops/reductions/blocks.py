"""A CPU's kernels, for arrays with the axes (outer..., column, reduced).

A cube is one vector, and takes a *block* of results. Each *slot* of the block is a vector of
states, which grows by a vector of terms at each *step*. No load or store has a mask: where an axis
is no whole number of vectors, its last vector overlaps the one before.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.lanes import merged_by_lane
from cubelet.ops.records import record
from cubelet.ops.reductions.kernels import Results, correction
from cubelet.ops.reductions.rules import Exponentials, Fold, Search, padding
from cubelet.ops.reductions.sweeps import State

_STEPS_AT_ONCE = 4
_LONGEST_OF_A_UNIT = 3  # such rows are better taken side by side, one in each lane
_LONGEST_ROW = 2**16  # of a reduction, and the most terms in its block. Cubes share longer rows.
_LEAST_WIDE_ROW = 256
_LEAST_MATRIX = 32  # elements, to repay finding a block
_MOST_SLOTS, _LEAST_SLOTS = 128, 4  # of a block of columns
_STREAMS, _NARROW_STEPS = 8, 64  # of a chunk: rows that are far apart in memory, or close
_CACHED_TERMS = 4096  # of a softmax's block, so that its passes meet in the first cache
_HELD_BYTES = 1 << 20

Commuting: TypeAlias = Fold | Exponentials | Search
Term: TypeAlias = Callable[[Any, Any, Any], Any]  # of a slot, a step, and that step's position


@record
class Rows:
    """A slot is a row, and a step is a vector along it. A block has at most a row for each lane."""

    slots: int
    lanes: cl.Const[int]
    steps: cl.Const[int | None]  # if they are so few that a loop would cost more than they do

    def cubes(self, shape: Any) -> Any:
        return math.prod(shape[:-3]) * axes.pieces(shape[-3], self.slots)

    def block(self, shape: Any, part_chunks: Any = None) -> _RowBlock:
        outer, number = 0, cl.CUBE_POS
        if len(shape) > 3:
            outer, number = divmod(number, self.cubes(shape[-3:]))
        first, steps = number * self.slots, axes.pieces(shape[-1], self.lanes)
        count = cl.minimum(self.slots, shape[-3] - first)
        batch = axes.unravelled(outer, shape[:-3])
        return _RowBlock(batch, first, count, self.steps or steps, shape[-1])


@record
class _RowBlock:
    outer: tuple[Any, ...]
    first: Any
    slots: Any
    steps: Any
    length: Any

    def position(self, step: Any) -> Any:
        """Of any step but the last."""
        return step * cl.CUBE_DIM + cl.UNIT_POS

    def index(self, slot: Any, position: Any) -> tuple[Any, ...]:
        return *self.outer, self.first + slot, 0, position

    @cl.func
    def fold(self, rule: Commuting, term: Term) -> State:
        """Each lane gets the state of the row with its number."""
        board, last = _Board(rule, int(cl.CUBE_DIM)), self.steps - 1
        at_end = self.length - cl.CUBE_DIM + cl.UNIT_POS
        for slot in range(self.slots):
            state = _folded(rule, term, self, slot, 0, last)
            end = cl.select(at_end >= last * cl.CUBE_DIM, term(slot, last, at_end), padding(rule))
            board.put(slot, rule.add(state, [end], [at_end]))
        for slot in range(self.slots, cl.CUBE_DIM):
            board.put(slot, rule.start())
        return merged_by_lane([board.get(slot) for slot in range(int(cl.CUBE_DIM))], rule.merge)

    def by_slot(self, state: State, change: Callable[[Any], Any]) -> Callable[[Any], Any]:
        changed = change(state[0])
        return lambda slot: cl.plane_shuffle(changed, slot)

    @cl.func
    def finish(self, state: State, write: Callable[[tuple[Any, ...], State], None]) -> None:
        if self.slots > cl.UNIT_POS:
            write((0, *self.outer, self.first + cl.UNIT_POS, 0), state)

    @cl.func
    def store(self, out: cl.Tensor, term: Term) -> None:
        for slot in range(self.slots):
            for step in range(self.steps):
                at = cl.minimum(step * cl.CUBE_DIM, self.length - cl.CUBE_DIM) + cl.UNIT_POS
                cl.sync_plane()
                out[self.index(slot, at)] = term(slot, step, at)


@record
class Columns:
    """A slot is a vector of columns, and a step is a row. All slots take a *chunk* in turn."""

    slots: int
    chunk_length: int
    lanes: cl.Const[int]
    steps: cl.Const[int | None]  # as for `Rows`

    def cubes(self, shape: Any) -> Any:
        """Of one part."""
        return math.prod(shape[:-2]) * axes.pieces(shape[-2] // self.lanes, self.slots)

    def chunks(self, shape: Any) -> Any:
        return axes.pieces(shape[-1], self.chunk_length)

    def block(self, shape: Any, part_chunks: Any = None) -> _ColumnBlock:
        """The last of a matrix has one more slot if need be, so that no two blocks overlap."""
        *outer_shape, columns, length = shape
        part, number, start = 0, cl.CUBE_POS, 0
        if part_chunks is not None:
            part, number = divmod(number, self.cubes(shape))
            start = part * part_chunks * self.chunk_length
            length = cl.minimum(length - start, part_chunks * self.chunk_length)
        outer, number = divmod(number, across := self.cubes(shape[-2:]))
        first = number * self.slots
        count = cl.select(number + 1 < across, self.slots, axes.pieces(columns, self.lanes) - first)
        place = part, axes.unravelled(outer, outer_shape), first, start
        sizes = count, self.steps or length, columns, self.chunk_length
        return _ColumnBlock(*place, *sizes, self.steps is not None)


@record
class _ColumnBlock:
    part: Any
    outer: tuple[Any, ...]
    first: Any
    start: Any  # of the part's steps
    slots: Any
    steps: Any
    columns: Any
    chunk_length: Any
    is_unrolled: cl.Const[bool]

    def position(self, step: Any) -> Any:
        return self.start + step

    def index(self, slot: Any, position: Any) -> tuple[Any, ...]:
        left = cl.minimum((self.first + slot) * cl.CUBE_DIM, self.columns - cl.CUBE_DIM)
        return *self.outer, left + cl.UNIT_POS, position

    @cl.func
    def fold(self, rule: Commuting, term: Term) -> _Board:
        board = _Board(rule, _most_slots(rule) + 1)
        if self.is_unrolled:
            for slot in range(self.slots):
                board.put(slot, _added(rule, rule.start(), term, self, slot, range(self.steps)))
            return board
        for first in range(0, self.steps, self.chunk_length):
            end = min(first + self.chunk_length, self.steps)
            for slot in range(self.slots):
                state = _folded(rule, term, self, slot, first, end)
                if first > 0:
                    state = rule.merge(board.get(slot), state)
                board.put(slot, state)
        return board

    @cl.func
    def by_slot(self, board: _Board, change: Callable[[Any], Any]) -> Callable[[Any], Any]:
        for slot in range(self.slots):
            board.put(slot, (change(board.get(slot)[0]),))
        return lambda slot: board.get(slot)[0]

    @cl.func
    def finish(self, board: _Board, write: Callable[[tuple[Any, ...], State], None]) -> None:
        for slot in range(self.slots):
            cl.sync_plane()
            write((self.part, *self.index(slot, 0)[:-1]), board.get(slot))

    @cl.func
    def store(self, out: cl.Tensor, term: Term) -> None:
        for step in range(self.steps):
            at = self.position(step)
            for slot in range(self.slots):
                cl.sync_plane()
                out[self.index(slot, at)] = term(slot, step, at)


class _Board:
    """A state for each slot."""

    def __init__(self, rule: Commuting, slots: int) -> None:
        shape = slots, int(cl.CUBE_DIM)
        self._arrays = [cl.shared(shape, x.dtype, align=64) for x in rule.start()]

    def get(self, slot: Any) -> State:
        return tuple(array[slot, cl.UNIT_POS] for array in self._arrays)

    def put(self, slot: Any, state: State) -> None:
        for array, value in zip(self._arrays, state, strict=True):
            array[slot, cl.UNIT_POS] = value


@cl.func
def _folded(rule: Commuting, term: Term, block: Any, slot: Any, first: Any, end: Any) -> State:
    state, rest = rule.start(), end - (end - first & _STEPS_AT_ONCE - 1)
    for start in range(first, rest, _STEPS_AT_ONCE):
        state = _added(rule, state, term, block, slot, [start + n for n in range(_STEPS_AT_ONCE)])
    for step in range(rest, end):
        state = _added(rule, state, term, block, slot, [step])
    return state


def _added(rule: Commuting, state: State, term: Term, block: Any, slot: Any, steps: Any) -> State:
    positions = [block.position(step) for step in steps]
    terms = [term(slot, step, at) for step, at in zip(steps, positions, strict=True)]
    return rule.add(state, terms, positions)


def for_reduction(x: cl.Array, outer_rank: int, rule: Commuting) -> Rows | Columns | None:
    """None where a `Sweep` does as well."""
    walk, length = _widest(x, outer_rank, rule), x.shape[-1]
    if not isinstance(walk, Rows) or walk.slots * length <= _LONGEST_ROW:
        return walk
    return replace(walk, slots=_LONGEST_ROW // length) if length <= _LONGEST_ROW else None


def for_held_softmax(x: cl.Array, outer_rank: int, rule: Commuting) -> Rows | Columns | None:
    """None also where a block's weights would be too many to hold."""
    walk, length = _widest(x, outer_rank, rule), x.shape[-1]
    if walk is None:
        return None
    held = _HELD_BYTES // rule.accumulator.itemsize
    if isinstance(walk, Rows):
        slots = min(max(_CACHED_TERMS // length, 1), walk.slots)
        return replace(walk, slots=slots) if length <= held else None
    slots = min(max(_CACHED_TERMS // (length * walk.lanes), _LEAST_SLOTS), walk.slots)
    most = min(slots + 1, axes.pieces(x.shape[-2], walk.lanes))
    return replace(walk, slots=slots) if most * walk.lanes * length <= held else None


def _widest(x: cl.Array, outer_rank: int, rule: Commuting) -> Rows | Columns | None:
    target, columns, length = x.device.target, x.shape[outer_rank], x.shape[-1]
    if not target.vector_bytes or x.ndim > outer_rank + 2:
        return None
    register = target.vector_bytes // max(rule.accumulator.part.itemsize, 4)
    if columns == 1:
        if length <= _LONGEST_OF_A_UNIT:
            return None
        # Each step of a search waits for the last, so a long row needs two registers to overlap.
        is_long = length >= _LEAST_WIDE_ROW and target.vector_registers > 16
        is_wide = is_long and isinstance(rule, Search)
        lanes = _lanes_within(length, register * (2 if is_wide else 1))
        return Rows(lanes, lanes, int(axes.pieces(length, lanes)) if length <= 2 * lanes else None)
    if columns * length < _LEAST_MATRIX:
        return None
    steps = int(length) if length <= _STEPS_AT_ONCE else None
    if columns < _LEAST_SLOTS * 2 * register:
        return Columns(_most_slots(rule), _NARROW_STEPS, _lanes_within(columns, register), steps)
    return Columns(_most_slots(rule), _STREAMS, 2 * register, steps)


def _most_slots(rule: Commuting) -> int:
    """A board stays in the first cache, so the largest states get fewer."""
    return _MOST_SLOTS // 4 if isinstance(rule, Search) else _MOST_SLOTS


def _lanes_within(extent: int, most: int) -> int:
    return int(axes.next_power_of_two(extent + 1, 2 * most) // 2)


@cl.kernel(checked=False)
def reduce(
    x: cl.Tensor,
    results: Results,
    part_chunks: Any,
    walk: Rows | Columns,
    rule: cl.Const[Commuting],
) -> None:
    block: Any = walk.block(x.shape, part_chunks)
    states = block.fold(rule, _reader(x, block, rule.accumulator))

    def write(index: tuple[Any, ...], state: State) -> None:
        if results.initial is not None:
            state = results.after_initial(state, rule)
        results.write(index, rule.finish(state))

    block.finish(states, write)


@cl.kernel(checked=False)
def held_softmax(
    x: cl.Tensor,
    out: cl.Tensor,
    walk: Rows | Columns,
    dtype: cl.Const[cl.DType],
    is_log: cl.Const[bool],
) -> None:
    """It holds a block's weights, so each term takes one exponential."""
    block: Any = walk.block(x.shape)
    held = cl.shared((_HELD_BYTES // dtype.itemsize // walk.lanes, walk.lanes), dtype, align=64)
    term = _reader(x, block, dtype)

    def weight(slot: Any, step: Any, at: Any) -> Any:
        exponential = cl.exp(lowered := term(slot, step, at) - peak(slot))
        held[slot * block.steps + step, cl.UNIT_POS] = lowered if is_log else exponential
        return exponential

    def result(slot: Any, step: Any, at: Any) -> Any:
        value = held[slot * block.steps + step, cl.UNIT_POS]
        return value - by(slot) if is_log else value * by(slot)

    peak = block.by_slot(block.fold(Fold(_greater, dtype, -math.inf), term), lambda x: x)
    totals = block.fold(Fold(operator.add, dtype, 0), weight)
    by = block.by_slot(totals, lambda total: correction(total, is_log))
    block.store(out, result)


def _greater(a: Any, b: Any) -> Any:
    """One instruction. It may drop a NaN, which then spoils the sum of the weights."""
    return cl.select(a > b, a, b)


@cl.kernel(checked=False)
def weigh_parts(
    x: cl.Tensor,
    parts: tuple[cl.Tensor, cl.Tensor],  # with the axes (part, outer..., column)
    part_chunks: int,
    walk: Columns,
    rule: cl.Const[Exponentials],
) -> None:
    """The first pass of a softmax down columns that are too long to hold."""
    block = walk.block(x.shape, part_chunks)

    def write(index: tuple[Any, ...], state: State) -> None:
        parts[0][index], parts[1][index] = state

    block.finish(block.fold(rule, _reader(x, block, rule.accumulator)), write)


@cl.kernel(checked=False)
def scale_parts(
    x: cl.Tensor,
    out: cl.Tensor,
    parts: tuple[cl.Tensor, cl.Tensor],
    part_chunks: int,
    walk: Columns,
    rule: cl.Const[Exponentials],
    is_log: cl.Const[bool],
) -> None:
    """The second. `out` must lie apart from `x`, since some columns are read after their store."""
    block, board = walk.block(x.shape, part_chunks), _Board(rule, _most_slots(rule) + 1)
    term = _reader(x, block, rule.accumulator)
    for slot in range(block.slots):
        state, index = rule.start(), block.index(slot, 0)[:-1]
        for part in range(len(parts[0])):
            state = rule.merge(state, tuple(array[(part, *index)] for array in parts))
        board.put(slot, (state[0], correction(state[1], is_log)))

    def result(slot: Any, step: Any, at: Any) -> Any:
        peak, by = board.get(slot)
        lowered = term(slot, step, at) - peak
        return lowered - by if is_log else cl.exp(lowered) * by

    block.store(out, result)


def _reader(x: cl.Tensor, block: Any, dtype: cl.DType) -> Term:
    return lambda slot, step, at: dtype(x[block.index(slot, at)])
