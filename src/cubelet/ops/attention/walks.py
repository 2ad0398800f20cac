"""Which tiles a cube visits: those in the band that the mask does not hide wholly."""

from typing import Any

import cubelet as cl
from cubelet.ops.attention.plans import Tiling
from cubelet.ops.attention.scoring import HIDDEN, Band, Mask, Patch, Scoring
from cubelet.ops.attention.sequences import Batch, Block
from cubelet.ops.axes import unravelled
from cubelet.ops.records import record

_SKIPPED, _CLEAR, _MASKED = range(3)
_LISTING_UNITS = 64


@record
class Walk:
    """The steps from `first` to before `end`."""

    first: Any
    end: Any
    visits: Any  # with a mask: twice each step's tile, and one more if the mask touches it

    def __getitem__(self, step: Any) -> tuple[Any, Any]:
        """A step's tile, and whether it needs the mask."""
        if self.visits is None:
            return step, False
        visit = cl.index(self.visits[step])
        return visit >> 1, visit & 1 == 1

    def part(self, number: Any, count: Any) -> "Walk":
        """One of `count` nearly equal parts. It may be empty."""
        each, rest = divmod(self.end - self.first, count)
        first = self.first + number * each + cl.minimum(number, rest)
        return Walk(first, first + each + cl.index(number < rest), self.visits)


def walk(block: Block, head: Any, band: Band, visits: Any, tiling: Tiling) -> Walk:
    if visits is None:
        return Walk(*_in_band(block, band, tiling), None)
    listed = visits[block.sequence.entry, head // tiling.stacked, block.slot]
    return Walk(1, 1 + cl.index(listed[0]), listed)


def _in_band(block: Block, band: Band, tiling: Tiling) -> tuple[Any, Any]:
    sequence, top = block.sequence, block.number * tiling.kept
    reach = band.queries_seeing if tiling.keeps_keys else band.keys_seen
    count = sequence.key_count if tiling.keeps_keys else sequence.query_count
    bottom = cl.minimum((top + tiling.kept - 1) // tiling.stacked, count - 1)
    first = cl.maximum(reach(sequence, top // tiling.stacked)[0], 0)
    last = reach(sequence, bottom)[1]
    is_any = (first <= last) & (top // tiling.stacked < count)
    return first // tiling.walked, cl.select(
        is_any, last // tiling.walked + 1, first // tiling.walked
    )


def survey(q: cl.Array, batch: Batch, scoring: Scoring, tiling: Tiling) -> Any:
    """For each entry, head and kept tile: how many tiles to visit, and then those. Or None."""
    if (mask := scoring.mask) is None:
        return None
    whole = q.shape[0], q.shape[1] // tiling.stacked
    entries = whole[0] if mask.varies_by_batch or batch.key_lengths is not None else 1
    heads, slots = whole[1] if mask.varies_by_head else 1, batch.slots(tiling)
    length = batch.query_count if tiling.keeps_keys else batch.key_count
    tiles, rows = (length + tiling.walked - 1) // tiling.walked, entries * heads * slots
    states = cl.empty((entries, heads, slots, tiles), cl.i32, like=q)
    visits = cl.empty((rows, 1 + tiles), cl.i32, like=q)
    wide = cl.f64 if q.dtype is cl.f64 else cl.f32
    _classify.cubes(rows * tiles, planes=4)(states, batch, mask, scoring.band, tiling, wide)
    _list_visits[rows, _LISTING_UNITS](states.reshape((rows, tiles)), visits)
    shape = slots, 1 + tiles
    return visits.reshape((entries, heads, *shape)).broadcast_to((*whole, *shape))


@cl.kernel(dependent_launch=True)
def _classify(
    states: cl.Tensor,
    batch: Batch,
    mask: Mask,
    band: Band,
    tiling: cl.Const[Tiling],
    wide: cl.Const[cl.DType],
) -> None:
    entry, head, slot, tile = unravelled(cl.CUBE_POS_X, states.shape)
    block, state = batch.block(entry, slot, tiling), _SKIPPED
    first, end = _in_band(block, band, tiling)
    if block.is_real and first <= tile < end:
        tiles = (tile, block.number) if tiling.keeps_keys else (block.number, tile)
        patch = Patch(block.sequence, head * tiling.stacked, *tiles, tiling)
        terms = mask.apply(cl.tile((tiling.kept, tiling.walked), wide), patch)
        if (terms != HIDDEN).any():
            state = _MASKED if terms.any() else _CLEAR
    states[entry, head, slot, tile] = state


@cl.kernel(checked=False, dependent_launch=True)
def _list_visits(states: cl.Tensor, visits: cl.Tensor) -> None:
    row, listed, count = states[cl.CUBE_POS], visits[cl.CUBE_POS], 0
    for start in range(0, len(row), cl.CUBE_DIM):
        tile = start + cl.UNIT_POS
        state = row.get(tile, _SKIPPED)
        place = count + cl.cube_inclusive_sum(state != _SKIPPED)
        if state != _SKIPPED:
            listed[place] = 2 * tile + (state == _MASKED)
        count += cl.cube_sum(state != _SKIPPED)
    if cl.UNIT_POS == 0:
        listed[0] = count
