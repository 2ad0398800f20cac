"""`ops.bincount`. Counts are atomic sums, but atomic sums of floats would not repeat bit for bit.

So weights are sorted by bin, and each bin adds up its own run of them.
"""

from typing import Any

import cubelet as cl
from cubelet.ops import axes, operands
from cubelet.ops.copies.plans import copy
from cubelet.ops.copies.views import flattened
from cubelet.ops.elementwise.plans import fill
from cubelet.ops.reductions import entry as reductions
from cubelet.ops.reductions.rules import rule_and_result
from cubelet.ops.scans.entry import cumsum
from cubelet.ops.sorting.entry import argsort

_INTEGERS = cl.bool_, cl.i8, cl.i16, cl.i32, cl.i64, cl.u8, cl.u16, cl.u32, cl.u64
_CUBE_DIM, _LOADS_AHEAD = 256, 8
_PART_LENGTH = 32768
_MOST_SHARED_BINS = 2048
_FAN = 32  # the terms of each partial sum


@cl.kernel(checked=False, dependent_launch=True)
def count(x: cl.Tensor, counts: cl.Tensor, shared_bins: cl.Const[int]) -> None:
    """With few bins, a cube first counts in shared memory, where contention costs less."""
    own = cl.shared(shared_bins, cl.i32, fill=0) if shared_bins else counts
    part = x[cl.CUBE_POS * _PART_LENGTH :][:_PART_LENGTH]
    cl.sync_cube()
    for start in range(cl.UNIT_POS, len(part), _LOADS_AHEAD * cl.CUBE_DIM):
        positions = [start + n * cl.CUBE_DIM for n in range(_LOADS_AHEAD)]
        for position, bin in [(n, part.get(n)) for n in positions]:
            if position < len(part):
                is_known = (bin >= 0) & (bin < len(counts))
                assert is_known, f"the bin {bin} is outside a `length` of {len(counts)}"
                if is_known and shared_bins and cl.CUBE_DIM == 1:
                    own[cl.index(bin)] += 1
                elif is_known:
                    cl.atomic_add(own, cl.index(bin), 1)
    cl.sync_cube()
    if shared_bins:
        for n in range(cl.UNIT_POS, len(counts), cl.CUBE_DIM):
            cl.atomic_add(counts, n, own[n])


@cl.kernel(checked=False, dependent_launch=True)
def reorder(weights: cl.Tensor, order: cl.Tensor, out: cl.Tensor) -> None:
    out[cl.ABSOLUTE_POS] = weights[order[cl.ABSOLUTE_POS]]


@cl.kernel(checked=False, dependent_launch=True)
def sum_runs(levels: tuple[cl.Tensor, ...], ends: cl.Tensor, out: cl.Tensor) -> None:
    """Each level sums the one before, `_FAN` at a time. A run takes its ragged ends from each."""
    start, end = cl.index(ends.get(cl.ABSOLUTE_POS - 1, 0)), cl.index(ends[cl.ABSOLUTE_POS])
    total = levels[0].dtype(0)
    for level in levels:
        while start < end and start % _FAN != 0:
            total, start = total + level[start], start + 1
        while start < end and end % _FAN != 0:
            total, end = total + level[end - 1], end - 1
        start, end = start // _FAN, end // _FAN
    out[cl.ABSOLUTE_POS] = total


@cl.replayed(any_length=True)
def bincount(x: Any, weights: Any = None, *, length: int, out: Any = None) -> Any:
    """How often each integer below `length` occurs in `x`, or the sum of its weights."""
    bins = operands.array("x", x)
    operands.dtype("x", bins.dtype, _INTEGERS)
    if not operands.is_integer(length, 0):
        raise cl.ArgumentError(f"argument `length` is {length!r}; expected a count of bins")
    if weights is None:
        out, result = operands.result(out, x, (int(length),), operands.position_type(bins))
        copy(_counts(flattened(bins), int(length)), result)
        return out
    terms = operands.numbers("weights", weights)
    operands.require_one_device({"x": bins, "weights": terms})
    if terms.shape != bins.shape:
        raise cl.ArgumentError(f"argument `weights` has shape {terms.shape}; expected {bins.shape}")
    rule, dtype = rule_and_result("sum", terms.dtype)
    out, result = operands.result(out, x, (int(length),), dtype, rule.accumulator)
    bins, levels = flattened(bins), [cl.empty(terms.size, rule.accumulator, like=terms)]
    ends = cumsum(_counts(bins, int(length)), dtype=operands.position_type(bins))
    if not (terms.size and result.size):
        fill(result, result.dtype(0))
        return out
    reorder.over(terms.size)(flattened(terms), argsort(bins), levels[0])
    while whole := levels[-1].size // _FAN:
        levels.append(reductions.sum(levels[-1][: whole * _FAN].reshape((whole, _FAN)), 1))
    sum_runs.over(result.size)(tuple(levels), ends, result)
    return out


def _counts(x: cl.Array, length: int) -> Any:
    """In 32 bits if that is enough, since not every device has wider atomics."""
    counts = cl.zeros(length, cl.i32 if x.size < 2**31 else cl.i64, like=x)
    shared_bins = _MOST_SHARED_BINS * (length <= _MOST_SHARED_BINS)
    cube_dim = 1 if x.device.target.vector_bytes else _CUBE_DIM
    count[axes.pieces(x.size, _PART_LENGTH), cube_dim](x, counts, shared_bins)
    return counts
