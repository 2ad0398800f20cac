"""Which tiles a cube visits: those in the band that the mask does not hide wholly."""

from typing import Any

import cubelet as cl
from cubelet.ops.attention.plans import AttentionTiling
from cubelet.ops.attention.scoring import CLEAR, STATES, KeyWindow, MaskCover
from cubelet.ops.attention.sequences import KeptTile
from cubelet.ops.records import record

_LEAST_ROWS_WITH_SPANS = 64


@record
class Walk:
    """The steps from `first` to before `end`."""

    first: Any
    end: Any
    survey: Any = None  # with a mask, the kept tile's row of what `surveys` found
    spans: Any = None  # the same row, if it starts with spans

    def __getitem__(self, step: Any) -> tuple[Any, MaskCover]:
        """A step's tile, and what the mask does to it."""
        if self.survey is None:
            return step, MaskCover(CLEAR)
        tile, state = divmod(cl.u32(self.survey.get(step)), STATES)
        return cl.index(tile), MaskCover(state, self.spans)

    def part(self, number: Any, count: Any) -> "Walk":
        """One of `count` nearly equal parts. It may be empty."""
        each, rest = divmod(self.end - self.first, count)
        first = self.first + number * each + cl.minimum(number, rest)
        return Walk(first, first + each + cl.index(number < rest), self.survey, self.spans)


def walk(block: KeptTile, head: Any, band: KeyWindow, survey: Any, tiling: AttentionTiling) -> Walk:
    if survey is None:
        return Walk(*in_band(block, band, tiling))
    own = survey[block.sequence.entry, head // tiling.stacked, block.slot]
    first = span_words(tiling) + 1
    return Walk(
        first, first + cl.index(own.get(first - 1)), own, own if span_words(tiling) else None
    )


def span_words(tiling: AttentionTiling) -> int:
    """Three for each kept row. For few rows, one more launch would cost more than the mask."""
    return 3 * tiling.kept if tiling.kept >= _LEAST_ROWS_WITH_SPANS else 0


def in_band(block: KeptTile, band: KeyWindow, tiling: AttentionTiling) -> tuple[Any, Any]:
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
