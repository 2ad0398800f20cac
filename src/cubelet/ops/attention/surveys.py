"""Evaluates a mask once, ahead of the main kernels, to find the tiles that they can skip."""

import math
from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops.attention.filling import fill
from cubelet.ops.attention.forward import sums_of
from cubelet.ops.attention.plans import AttentionTiling
from cubelet.ops.attention.scoring import (
    CLEAR,
    HIDDEN,
    MASKED,
    SKIPPED,
    SPANNED,
    STATES,
    KeyWindow,
    Mask,
    Patch,
    Scoring,
    scores_of,
)
from cubelet.ops.attention.sequences import Batch, KeptTile
from cubelet.ops.attention.walks import in_band, span_words
from cubelet.ops.axes import pieces, unravelled

_LISTING_UNITS = 64
_SCORES_AT_ONCE = 2048
_FAR = cl.i32.max


def survey(q: cl.Array, batch: Batch, scoring: Scoring, tiling: AttentionTiling) -> Any:
    """A row for each entry, head and kept tile, or None if there is no mask.

    It has any spans, how many tiles to visit, and then `STATES` times each of those plus its state.
    """
    if (mask := scoring.mask) is None:
        return None
    whole = q.shape[0], q.shape[1] // tiling.stacked
    entries = whole[0] if mask.varies_by_batch or batch.key_lengths is not None else 1
    heads, slots = whole[1] if mask.varies_by_head else 1, batch.slots(tiling)
    length = batch.query_count if tiling.keeps_keys else batch.key_count
    tiles, rows = pieces(length, tiling.walked), entries * heads * slots
    states = cl.empty((rows, tiles), cl.i32, like=q)
    found, spans = cl.empty((rows, span_words(tiling) + 1 + tiles), cl.i32, like=q), None
    if span_words(tiling):
        spans = found[:, : span_words(tiling)].reshape((rows, 3, tiling.kept))
        fill(spans, 0.0)
    wide, shape = sums_of(q.dtype), (entries, heads, slots)
    _classify.cubes(rows * tiles, planes=4)(
        states.reshape((*shape, tiles)), spans, batch, mask, scoring.band, tiling, wide
    )
    _list_visits[rows, _LISTING_UNITS](states, spans, found[:, span_words(tiling) :])
    width = found.shape[1]
    return found.reshape((*shape, width)).broadcast_to((*whole, slots, width))


@cl.kernel(dependent_launch=True)
def _classify(
    states: cl.Tensor,
    spans: cl.Tensor | None,
    batch: Batch,
    mask: Mask,
    band: KeyWindow,
    tiling: cl.Const[AttentionTiling],
    wide: cl.Const[cl.DType],
) -> None:
    """A row's span gathers `_FAR` less its first column, its end, and its untouched scores."""
    entry, head, slot, tile = unravelled(cl.CUBE_POS_X, states.shape)
    block, state = batch.block(entry, slot, tiling), SKIPPED
    first, end = in_band(block, band, tiling)
    if block.is_real and first <= tile < end:
        counts_of = block.sequence.query_count, block.sequence.key_count
        height, length = counts_of[::-1] if tiling.keeps_keys else counts_of
        (rows,), left = cl.indices(tiling.kept), tile * tiling.walked
        is_real = (block.number * tiling.kept + rows) // tiling.stacked < height
        right = cl.minimum(left + tiling.walked, length)
        nearness, ends, counts = (cl.tile(tiling.kept, cl.i32) for _ in range(3))
        width = math.gcd(tiling.walked, max(_SCORES_AT_ONCE // tiling.kept, 1))
        for strip in range(left // width, cl.ceil_div(right, width)):
            terms = _terms(mask, block, head * tiling.stacked, strip, width, tiling, wide)
            columns = cl.i32(strip * width + cl.indices((width, 1))[0])
            terms = cl.select(is_real & (columns < right), terms, HIDDEN)
            is_seen = terms != HIDDEN
            nearness = cl.maximum(nearness, cl.select(is_seen, _FAR - columns, 0).max(axis=0))
            ends = cl.maximum(ends, cl.select(is_seen, columns + 1, 0).max(axis=0))
            counts += cl.select(terms == 0, 1, 0).sum(axis=0)
        if ends.any():
            state = MASKED if (is_real & (counts < right - left)).any() else CLEAR
            if spans is not None:
                own = spans[cl.CUBE_POS_X // states.shape[3]]
                cl.atomic_max(own[0], rows, nearness)
                cl.atomic_max(own[1], rows, ends)
                cl.atomic_add(own[2], rows, counts)
    states[entry, head, slot, tile] = state


def _terms(
    mask: Mask,
    block: KeptTile,
    head: Any,
    strip: Any,
    width: int,
    tiling: AttentionTiling,
    wide: cl.DType,
) -> Any:
    """What the mask adds to some columns. It is transposed, so that each unit has a whole row."""
    if mask.array is not None and not tiling.keeps_keys and tiling.stacked == 1:
        # A unit's own elements are neighbours, so they are loaded in lines, and not gathered.
        grid = scores_of(mask.array, block.sequence, head).tiles((tiling.kept, width))
        values = grid[block.number, strip].T
        return cl.select(values, wide(0), HIDDEN) if values.dtype is cl.bool_ else wide(values)
    if tiling.keeps_keys:
        tiles, transposed = (strip, block.number), replace(tiling, queries=width, keeps_keys=False)
    else:
        tiles, transposed = (block.number, strip), replace(tiling, keys=width, keeps_keys=True)
    patch = Patch(block.sequence, head, *tiles, transposed)
    return mask.apply(cl.tile((width, tiling.kept), wide), patch)


@cl.kernel(checked=False, dependent_launch=True)
def _list_visits(states: cl.Tensor, spans: cl.Tensor | None, visits: cl.Tensor) -> None:
    row, listed, count = states[cl.CUBE_POS], visits[cl.CUBE_POS], 0
    if_masked = MASKED if spans is None or _has_gaps(spans[cl.CUBE_POS]) else SPANNED
    for start in range(0, len(row), cl.CUBE_DIM):
        tile = start + cl.UNIT_POS
        state = row.get(tile, SKIPPED)
        place = count + cl.cube_inclusive_sum(state != SKIPPED)
        if state != SKIPPED:
            listed[place] = STATES * tile + cl.select(state == MASKED, if_masked, state)
        count += cl.cube_sum(state != SKIPPED)
    if cl.UNIT_POS == 0:
        listed[0] = count


@cl.func
def _has_gaps(spans: cl.Tensor) -> Any:
    """Whether the mask touches any score within a span. It leaves each one's first column."""
    gaps = 0
    for row in range(cl.UNIT_POS, spans.shape[1], cl.CUBE_DIM):
        spans[0, row] = first = _FAR - spans[0, row]
        gaps += spans[2, row] < spans[1, row] - first
    return cl.cube_sum(gaps) > 0
