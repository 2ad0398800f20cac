"""The backward pass, which computes the weights anew.

With `of_queries` and `of_keys`, each sum has one owner, so results repeat bit for bit. That takes
seven products. With `QuerySums`, `of_keys` makes all three gradients in five.
"""

import math
from typing import Any

import cubelet as cl
from cubelet.ops.attention.dropout import Dropout
from cubelet.ops.attention.forward import plus_product, sums_of
from cubelet.ops.attention.plans import AttentionTiling
from cubelet.ops.attention.scoring import HIDDEN, MASKED, MaskCover, Patch, Scoring, scores_of
from cubelet.ops.attention.sequences import Batch, Sequence
from cubelet.ops.attention.walks import walk
from cubelet.ops.axes import unravelled
from cubelet.ops.records import record

_SUMMED_ROWS = 1024
_EXACT_LEVELS = {16: 2.0**13, 32: 2.0**8, 64: 2.0**8}  # by the bits of the inputs


@record
class QueryStatistics:
    """Two numbers for each query, as (batch, heads, rows).

    Each sequence has whole slots of its own, so that the main loops load these with no edge tests.
    A row that sees no key, or is past the end, has a level of infinity and so weights of 0.
    """

    levels: Any  # the log-sum-exp, in the units of `Scoring.weights`
    means: Any  # of the gradients of the row's weights
    slot: cl.Const[int]  # a multiple of each kernel's tile of queries

    def load(self, x: cl.Tensor, sequence: Sequence, head: Any, i: Any, count: int) -> Any:
        first = _first_slot(sequence, self.slot) * (self.slot // count)
        return x[sequence.entry, head].tiles(count)[first + i]


def _first_slot(sequence: Sequence, slot: int) -> Any:
    rows = sequence.query_rows
    return 0 if rows is None else rows.start // slot + sequence.number


@record
class QuerySums:
    """The queries' gradients in f32, to which each tile of keys adds, in no fixed order.

    A slot's tile is contiguous. Its longer side comes first, since groups share out the rows.
    """

    array: Any  # (batch, heads, slots * rows, columns)
    tiling: cl.Const[AttentionTiling]

    @staticmethod
    def shape_for(tiling: AttentionTiling) -> tuple[int, int]:
        return max(tiling.queries, tiling.depth), min(tiling.queries, tiling.depth)

    def slots(self, entry: Any, head: Any) -> Any:
        return self.array[entry, head].tiles(self.shape_for(self.tiling))

    def add(self, of_products: Any, keys: Any, sequence: Sequence, head: Any, i: Any) -> None:
        is_transposed = self.tiling.depth > self.tiling.queries
        part = keys.T @ of_products if is_transposed else of_products.T @ keys
        slot = _first_slot(sequence, self.tiling.queries) + i
        cl.atomic_add(self.slots(sequence.entry, head), (slot, 0), part)

    def total(self, entry: Any, head: Any, slot: Any) -> Any:
        total = self.slots(entry, head)[slot, 0]
        return total.T if self.tiling.depth > self.tiling.queries else total


@cl.kernel(checked=False, dependent_launch=True)
def prepare(
    grad: cl.Tensor,
    out: cl.Tensor,
    lse: cl.Tensor,
    grad_lse: cl.Tensor | None,
    rows: QueryStatistics,
    query_sums: QuerySums | None,
    batch: Batch,
    unit: cl.Const[float],
    tiling: cl.Const[AttentionTiling],
) -> None:
    entry, head, slot = unravelled(cl.CUBE_POS_X, (*out.shape[:2], batch.slots(tiling)))
    block, wide = batch.block(entry, slot, tiling), rows.means.dtype
    levels, means = cl.tile(rows.slot, wide, fill=math.inf), cl.tile(rows.slot, wide)

    def grid(x: cl.Tensor, *width: int, pad: float = 0) -> Any:
        return block.sequence.queries(x, head).tiles((rows.slot, *width), pad=pad)

    if block.is_real:
        i, depth = block.number, tiling.value_depth
        means = (wide(grid(grad, depth)[i, 0]) * wide(grid(out, depth)[i, 0])).sum(axis=1)
        if grad_lse is not None:
            means -= wide(grid(grad_lse)[i])
        sums = wide(grid(lse, pad=HIDDEN)[i])
        levels = cl.select(sums == HIDDEN, math.inf, sums * unit)
        means = cl.select(sums == HIDDEN, 0, means)
    rows.levels[entry, head].tiles(rows.slot)[slot] = levels
    rows.means[entry, head].tiles(rows.slot)[slot] = means
    if query_sums is not None:
        query_sums.slots(entry, head)[slot, 0] = 0


@cl.kernel(checked=False, dependent_launch=True)
def finish(sums: QuerySums, grad_q: cl.Tensor, batch: Batch, scale: float) -> None:
    tiling = sums.tiling
    entry, head, slot = unravelled(cl.CUBE_POS_X, (*grad_q.shape[:2], batch.slots(tiling)))
    block = batch.block(entry, slot, tiling)
    if block.is_real:
        grid = block.sequence.queries(grad_q, head).tiles((tiling.queries, tiling.depth))
        grid[block.number, 0] = sums.total(entry, head, slot) * cl.f32(scale)


@record
class _Weights:
    """The softmax's, on a patch. Those that are dropped are negated, which takes no registers."""

    signed: Any
    slopes: Any  # of the logits, or None where all are 1
    scoring: Scoring
    dropout: Dropout | None

    @classmethod
    def of(
        cls,
        products: Any,
        levels: Any,
        patch: Patch,
        cover: MaskCover,
        scoring: Scoring,
        dropout: Dropout | None,
    ) -> "_Weights":
        logits, slopes = scoring.logits(products, patch), scoring.slopes(products, patch)
        p = scoring.weights(scoring.hide(logits, patch, cover), levels)
        signed = p if dropout is None else dropout.apply(p, patch, negates=True)
        return cls(signed, slopes, scoring, dropout)

    @property
    def kept(self) -> Any:
        return self.signed if self.dropout is None else cl.maximum(self.signed, 0)

    def of_logits(self, of_weights: Any, means: Any) -> Any:
        """Their gradients, given those of the weights."""
        if self.dropout is None:
            return self.signed * (of_weights - means)
        of_kept = cl.select(self.signed > 0, of_weights, 0)
        return abs(self.signed) * (of_kept * self.dropout.gain(means.dtype) - means)

    def of_products(self, of_logits: Any) -> Any:
        """But for the scale."""
        if self.scoring.score is not None:  # whose slope may be anything where it is hidden
            return cl.select(self.signed == 0, 0, of_logits * self.slopes)
        return of_logits if self.slopes is None else of_logits * self.slopes


def renormalise(
    grad: cl.Tensor,
    q: cl.Tensor,
    k: cl.Tensor,
    sinks: cl.Tensor | None,
    rows: QueryStatistics,
    scaled: cl.Tensor,
    batch: Batch,
    scoring: Scoring,
    tiling: cl.Const[AttentionTiling],
) -> None:
    """Mends the rows whose level is too large to be exact, as when a mask of -1e9 covers all keys.

    Their weights do not add up to 1. Gradients are linear in `grad`, so that is divided instead.
    """
    entry, head = divmod(cl.CUBE_POS_Y, q.shape[1])
    block, wide = batch.block(entry, cl.CUBE_POS_X, tiling), sums_of(q.dtype)
    if not block.is_real:
        return
    sequence, i, count = block.sequence, block.number, tiling.queries

    def grid(x: cl.Tensor, width: int) -> Any:
        return sequence.queries(x, head).tiles((count, width))

    levels, gains = rows.load(rows.levels, sequence, head, i, count), cl.tile(count, wide, fill=1)
    is_coarse = (abs(levels) > _EXACT_LEVELS[q.dtype.bits]) & (levels != math.inf)
    if is_coarse.any():
        queries, steps = grid(q, tiling.depth)[i, 0], walk(block, head, scoring.band, None, tiling)
        keys = sequence.key_tiles(k, head // (q.shape[1] // k.shape[1]), tiling.depth, tiling)
        total = cl.tile(count, wide) if sinks is None else cl.exp(wide(sinks[head]) - levels)
        for j in range(steps.first, steps.end):
            patch = Patch(sequence, head, i, j, tiling)
            logits = scoring.logits(queries @ keys[j, 0].T, patch)
            logits = scoring.hide(logits, patch, MaskCover(MASKED))
            total += scoring.weights(logits, levels[:, None]).sum(axis=1)
        gains = cl.select(is_coarse & (total > 0), 1 / total, 1)
        means = rows.means[entry, head].tiles(count)
        means[block.slot] *= gains
    depth = tiling.value_depth
    grid(scaled, depth)[i, 0] = wide(grid(grad, depth)[i, 0]) * gains[:, None]


def of_queries(
    grad: cl.Tensor,
    q: cl.Tensor,
    k: cl.Tensor,
    v: cl.Tensor,
    rows: QueryStatistics,
    grad_q: cl.Tensor,
    grad_mask: cl.Tensor | None,
    batch: Batch,
    scoring: Scoring,
    dropout: Dropout | None,
    survey: cl.Tensor | None,
    tiling: cl.Const[AttentionTiling],
) -> None:
    """A cube keeps a tile of queries, as in the forward pass."""
    slots, wide = batch.slots(tiling), sums_of(q.dtype)
    entry, head = divmod(cl.CUBE_POS_Y, q.shape[1])
    block = batch.block(entry, slots - 1 - cl.CUBE_POS_X, tiling)
    if not block.is_real:
        return
    sequence, i, key_head = block.sequence, block.number, head // (q.shape[1] // k.shape[1])

    def grid(x: cl.Tensor, width: int) -> Any:
        return sequence.queries(x, head).tiles((tiling.queries, width))

    queries, grads = grid(q, tiling.depth)[i, 0], grid(grad, tiling.value_depth)[i, 0]
    levels = rows.load(rows.levels, sequence, head, i, tiling.queries)[:, None]
    means = rows.load(rows.means, sequence, head, i, tiling.queries)[:, None]
    keys = sequence.key_tiles(k, key_head, tiling.depth, tiling)
    values = sequence.key_tiles(v, key_head, tiling.value_depth, tiling)
    steps = walk(block, head, scoring.band, survey, tiling)
    total = cl.tile(queries.shape, wide)
    for step in range(steps.first, steps.end):
        j, cover = steps[step]
        patch, key = Patch(sequence, head, i, j, tiling), keys[j, 0]
        weights = _Weights.of(queries @ key.T, levels, patch, cover, scoring, dropout)
        of_logits = weights.of_logits(grads @ values[j, 0].T, means)
        total = plus_product(total, q.dtype(weights.of_products(of_logits)), key)
        if grad_mask is not None:
            scores_of(grad_mask, sequence, head).tiles(of_logits.shape)[i, j] = of_logits
    grid(grad_q, tiling.depth)[i, 0] = total * wide(scoring.scale)


def of_keys(
    grad: cl.Tensor,
    q: cl.Tensor,
    k: cl.Tensor,
    v: cl.Tensor,
    rows: QueryStatistics,
    grad_k: cl.Tensor | None,
    grad_v: cl.Tensor | None,
    query_sums: QuerySums | None,
    batch: Batch,
    scoring: Scoring,
    dropout: Dropout | None,
    survey: cl.Tensor | None,
    tiling: cl.Const[AttentionTiling],
) -> None:
    """A cube keeps a tile of keys. Scores are transposed, so that they multiply from registers."""
    group, wide = q.shape[1] // k.shape[1], sums_of(q.dtype)
    entry, key_head = divmod(cl.CUBE_POS_Y, k.shape[1])
    block = batch.block(entry, cl.CUBE_POS_X, tiling)
    if not block.is_real:
        return
    sequence, j = block.sequence, block.number
    if sequence.is_padded and j * tiling.keys >= sequence.key_count:
        for x, depth in (grad_k, tiling.depth), (grad_v, tiling.value_depth):
            if x is not None:
                sequence.keys(x, key_head).tiles((tiling.keys, depth))[j, 0] = 0
        return
    keys = sequence.key_tiles(k, key_head, tiling.depth, tiling)[j, 0]
    values = sequence.key_tiles(v, key_head, tiling.value_depth, tiling)[j, 0]
    of_k, of_v = cl.tile(keys.shape, wide), cl.tile(values.shape, wide)
    for head in range(key_head * group, (key_head + 1) * group):
        queries = sequence.queries(q, head).tiles((tiling.queries, tiling.depth))
        grads = sequence.queries(grad, head).tiles((tiling.queries, tiling.value_depth))
        steps = walk(block, head, scoring.band, survey, tiling)
        for step in range(steps.first, steps.end):
            i, cover = steps[step]
            patch = Patch(sequence, head, i, j, tiling)
            query = queries[i, 0]
            products, given = keys @ query.T, grads[i, 0]
            of_weights = None if grad_k is None else values @ given.T
            levels = rows.load(rows.levels, sequence, head, i, tiling.queries)
            weights = _Weights.of(products, levels, patch, cover, scoring, dropout)
            if grad_k is not None:
                means = rows.load(rows.means, sequence, head, i, tiling.queries)
                of_products = q.dtype(weights.of_products(weights.of_logits(of_weights, means)))
            if grad_v is not None:
                of_v = plus_product(of_v, q.dtype(weights.kept), given)
            if grad_k is not None:
                of_k = plus_product(of_k, of_products, query)
            if query_sums is not None:
                query_sums.add(of_products, keys, sequence, head, i)
    if grad_v is not None:
        gain = 1 if dropout is None else dropout.gain(wide)
        sequence.keys(grad_v, key_head).tiles(of_v.shape)[j, 0] = of_v * gain
    if grad_k is not None:
        sequence.keys(grad_k, key_head).tiles(of_k.shape)[j, 0] = of_k * wide(scoring.scale)


@cl.kernel(checked=False, dependent_launch=True)
def of_sinks(
    sinks: cl.Tensor, rows: QueryStatistics, grad_sinks: cl.Tensor, unit: cl.Const[float]
) -> None:
    """A cube takes a head."""
    head, wide = cl.CUBE_POS_X, rows.means.dtype
    total = cl.tile(_SUMMED_ROWS, wide)
    for entry in range(len(rows.means)):
        levels = rows.levels[entry, head].tiles(_SUMMED_ROWS, pad=math.inf)
        means = rows.means[entry, head].tiles(_SUMMED_ROWS)
        for i in range(means.shape[0]):
            total -= cl.exp(wide(sinks[head]) - levels[i] / unit) * means[i]
    grad_sinks[head] = total.sum()
