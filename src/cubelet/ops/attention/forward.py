"""The forward pass: a softmax that is kept up to date as the keys go by (FlashAttention)."""

from typing import Any

import cubelet as cl
from cubelet.ops.attention.dropout import Dropout
from cubelet.ops.attention.plans import LINE, AttentionTiling
from cubelet.ops.attention.scoring import HIDDEN, Patch, Scoring
from cubelet.ops.attention.sequences import Batch
from cubelet.ops.attention.walks import walk
from cubelet.ops.axes import unravelled


def sums_of(dtype: cl.DType) -> cl.DType:
    return cl.f64 if dtype is cl.f64 else cl.f32


def plus_product(total: Any, a: Any, b: Any) -> Any:
    """For wide types the product is summed apart, or rounding errors would grow with each key."""
    return total + a @ b if a.dtype.bits == 16 else cl.fma(total, 1, a @ b)


def attend(
    q: cl.Tensor,
    k: Any,
    v: Any,
    out: cl.Tensor,
    lse: cl.Tensor | None,
    sinks: cl.Tensor | None,
    group: int,
    splits: int | None,
    batch: Batch,
    scoring: Scoring,
    dropout: Dropout | None,
    survey: cl.Tensor | None,
    tiling: cl.Const[AttentionTiling],
) -> None:
    """A cube takes a tile of queries. With `splits`, the results have a batch for each split."""
    rows, stacked, wide = tiling.queries, tiling.stacked, sums_of(q.dtype)
    for x in (q, k, v, out) if tiling.has_whole_lines else ():
        getattr(x, "pages", x).lines(LINE)
    slots, stacks = batch.slots(tiling), q.shape[1] // stacked
    place, stack = divmod(cl.CUBE_POS_Y, stacks)
    split, entry = (0, place) if splits is None else divmod(place, q.shape[0])
    # The last queries go first, since under a causal mask they have the most to do.
    block, head = batch.block(entry, slots - 1 - cl.CUBE_POS_X, tiling), stack * stacked
    if not block.is_real:
        return
    sequence, i = block.sequence, block.number
    queries = sequence.query_tile(q, head, i, tiling)
    keys = sequence.key_tiles(k, head // group, tiling.depth, tiling)
    values = sequence.key_tiles(v, head // group, tiling.value_depth, tiling)
    steps = walk(block, head, scoring.band, survey, tiling)
    if splits is not None:
        steps = steps.part(split, splits)

    # `most` stays finite, so a row that sees nothing has weights of 0, and not NaN.
    most, weight = cl.tile((rows, 1), wide, fill=wide.min), cl.tile((rows, 1), wide)
    total = cl.tile((rows, tiling.value_depth), wide)
    for step in range(steps.first, steps.end):
        j, cover = steps[step]
        patch = Patch(sequence, head, i, j, tiling)
        logits = scoring.hide(scoring.logits(queries @ keys[j, 0].T, patch), patch, cover)
        new = cl.maximum(most, scoring.levels(logits.max(axis=1, keepdims=True)))
        p, decay = scoring.weights(logits, new), scoring.power(most - new)
        most, weight = new, weight * decay + p.sum(axis=1, keepdims=True)
        if dropout is not None:
            p = dropout.apply(p, patch)
        total = plus_product(total * decay, q.dtype(p), values[j, 0])

    share = 1.0 if dropout is None else dropout.gain(wide)
    if sinks is not None:
        heads, _, _ = Patch(sequence, head, i, 0, tiling).positions()
        sink = cl.select(split == 0, wide(sinks[heads]) * scoring.unit, HIDDEN)
        new = cl.maximum(most, sink)
        decay = scoring.power(most - new)
        most, weight, share = new, weight * decay + scoring.power(sink - new), share * decay
    if lse is not None:
        sums = cl.select(weight == 0, HIDDEN, most / scoring.unit + cl.log(weight))
        sequence.stack(lse, place, head, tiling).tiles((rows, 1))[i, 0] = sums
    total *= cl.select(weight == 0, 0, share / weight)
    sequence.stack(out, place, head, tiling).tiles(total.shape)[i, 0] = total


@cl.kernel(checked=False, dependent_launch=True)
def merge(
    parts: cl.Tensor,
    part_lse: cl.Tensor,
    out: cl.Tensor,
    lse: cl.Tensor | None,
    shape: cl.Const[tuple[int, int]],
) -> None:
    """A cube takes some columns of one row, from all the splits. An empty one has no weight."""
    pieces = cl.ceil_div(out.shape[3], shape[1])
    entry, head, i, piece = unravelled(cl.CUBE_POS_X, (*out.shape[:3], pieces))
    sums = part_lse[:, entry, head, i].tiles((shape[0], 1), pad=HIDDEN)[0, 0]
    most = cl.maximum(sums.max(), sums.dtype.min)
    shares = cl.exp(sums - most)
    weight = shares.sum()
    total = (shares * parts[:, entry, head, i].tiles(shape)[0, piece]).sum(axis=0)
    if lse is not None and piece == 0:
        lse[entry, head, i, 0] = cl.select(weight == 0, HIDDEN, most + cl.log(weight))
    out[entry, head, i].tiles(shape[1])[piece] = total * cl.select(weight == 0, 0, 1 / weight)
