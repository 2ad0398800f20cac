"""The kernels. Their arrays have the axes that a `Sweep` takes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import cubelet as cl
from cubelet.ops.records import record
from cubelet.ops.reductions.rules import Exponentials, Ordered, Rule, padding, pairwise
from cubelet.ops.reductions.sweeps import State, Sweep, UnitWork


@record
class Results:
    """Where states go. The arrays have the axes (part, outer..., column), and may be None."""

    values: Any
    positions: Any = None
    divisor: Any = None
    initial: Any = None  # comes before the terms
    origins: Any = None  # if the terms are earlier winners: the position that each came from

    @cl.func
    def write(self, index: tuple[Any, ...], state: State) -> None:
        if self.values is not None:
            self.values[index] = _stored(self._divided(state[0]), self.values.dtype)
        if self.positions is not None:
            origins = self.origins
            self.positions[index] = state[1] if origins is None else origins[(*index[1:], state[1])]

    def after_initial(self, state: State, rule: Rule) -> State:
        return rule.merge((rule.accumulator(self.initial), cl.bool_(True)), state)

    def _divided(self, total: Any) -> Any:
        if self.divisor is None:
            return total
        return cl.select(self.divisor > 0, total / total.dtype.part(self.divisor), math.nan)


def _stored(value: Any, dtype: cl.DType) -> Any:
    """An extreme of e5m2 may be infinite, which a cast would saturate."""
    return cl.bitcast(cl.line(cl.f16(value)), dtype)[1] if dtype is cl.e5m2 else value


@cl.kernel(checked=False, dependent_launch=True)
def reduce(
    x: cl.Tensor, results: Results, part_chunks: int, sweep: cl.Const[Sweep], rule: cl.Const[Rule]
) -> None:
    seat = sweep.seat(x.shape)
    states = _swept(x, seat, *_part(x, seat, part_chunks, sweep), sweep, rule)
    for column, state in zip(sweep.columns(seat), states, strict=True):
        if (seat.member == 0) & (column < x.shape[sweep.outer_rank]):
            if results.initial is not None:
                state = results.after_initial(state, rule)
            results.write((seat.part, *seat.outer, column), rule.finish(state))


def _part(x: cl.Tensor, seat: UnitWork, part_chunks: Any, sweep: Sweep) -> tuple[Any, Any]:
    """The range of this cube's chunks."""
    first = seat.part * part_chunks
    return first, cl.minimum(first + part_chunks, sweep.chunks(x.shape))


@cl.func
def _swept(
    x: cl.Tensor, seat: UnitWork, first: Any, end: Any, sweep: Sweep, rule: Rule
) -> list[State]:
    """The state of each of this unit's results, over its team's terms in those chunks."""
    states = [rule.start()] * sweep.results
    for chunk in range(first, end):
        terms, positions = sweep.read(x, seat, chunk, padding(rule))
        if isinstance(rule, Ordered):  # whose team must merge each chunk before it takes the next
            pairs = zip(terms, sweep.presence(x, seat, chunk), strict=True)
            own = [pairwise(rule.merge, [*zip(*pair, strict=True)]) for pair in pairs]
            states = list(map(rule.merge, states, sweep.combine(own, rule.merge)))
            cl.sync_cube()
        else:
            states = [rule.add(*pair, positions) for pair in zip(states, terms, strict=True)]
            sweep.keep_pace()
    return states if isinstance(rule, Ordered) else sweep.combine(states, rule.merge)


@cl.kernel(checked=False, dependent_launch=True)
def softmax_in_registers(
    x: cl.Tensor,
    out: cl.Tensor,
    sweep: cl.Const[Sweep],
    rule: cl.Const[Exponentials],
    is_log: cl.Const[bool],
) -> None:
    """For an axis that is one chunk long, so that it is read only once."""
    seat = sweep.seat(x.shape)
    rows, _ = sweep.read(x, seat, 0, padding(rule))
    peaks = _over_team(sweep, cl.maximum, rows)
    rows = [[term - peak for term in row] for row, peak in zip(rows, peaks, strict=True)]
    weights = [[cl.exp(term) for term in row] for row in rows]
    totals = _over_team(sweep, operator.add, weights)
    pairs = zip(rows if is_log else weights, [correction(x, is_log) for x in totals], strict=True)
    sweep.write(out, seat, 0, [[x - by if is_log else x * by for x in row] for row, by in pairs])


def _over_team(sweep: Sweep, combine: Callable[..., Any], rows: list[list[Any]]) -> list[Any]:
    states = [(pairwise(combine, row),) for row in rows]
    return [state[0] for state in sweep.combine(states, lambda a, b: (combine(a[0], b[0]),))]


def correction(total: Any, is_log: bool) -> Any:
    """What to multiply the weights by, or to take from their logarithms."""
    return cl.log(total) if is_log else 1 / total


@cl.kernel(checked=False, dependent_launch=True)
def weigh_parts(
    x: cl.Tensor,
    parts: tuple[cl.Tensor, cl.Tensor],
    part_chunks: int,
    sweep: cl.Const[Sweep],
    rule: cl.Const[Exponentials],
) -> None:
    """The first pass of a softmax whose axis several cubes share. `parts` gets their states."""
    seat = sweep.seat(x.shape)
    states = _swept(x, seat, *_part(x, seat, part_chunks, sweep), sweep, rule)
    for column, state in zip(sweep.columns(seat), states, strict=True):
        if (seat.member == 0) & (column < x.shape[sweep.outer_rank]):
            for array, value in zip(parts, state, strict=True):
                array[(*seat.outer, column, seat.part)] = value


@cl.kernel(checked=False, dependent_launch=True)
def softmax_in_two_passes(
    x: cl.Tensor,
    out: cl.Tensor,
    parts: tuple[cl.Tensor, cl.Tensor] | None,
    part_chunks: int,
    sweep: cl.Const[Sweep],
    rule: cl.Const[Exponentials],
    is_log: cl.Const[bool],
) -> None:
    """With `parts`, `weigh_parts` has made the first pass."""
    seat = sweep.seat(x.shape)
    first, end = (0, sweep.chunks(x.shape)) if parts is None else _part(x, seat, part_chunks, sweep)
    if parts is None:
        states = _swept(x, seat, first, end, sweep, rule)
    else:
        states = [rule.start()] * sweep.results
        for part in range(seat.member, parts[0].shape[-1], sweep.team):
            places = [(*seat.outer, column, part) for column in sweep.columns(seat)]
            found = [tuple(array.get(place) for array in parts) for place in places]
            states = list(map(rule.merge, states, found))
        states = sweep.combine(states, rule.merge)
    states = [(peak, correction(total, is_log)) for peak, total in states]
    # The last is the likeliest to be in the cache, but a CPU reads ahead only forwards.
    for chunk in range(first, end) if cl.target().vector_bytes else reversed(range(first, end)):
        rows = zip(sweep.read(x, seat, chunk, padding(rule))[0], states, strict=True)
        results = [
            [term - peak - by if is_log else cl.exp(term - peak) * by for term in row]
            for row, (peak, by) in rows
        ]
        sweep.write(out, seat, chunk, results)
        sweep.keep_pace()
