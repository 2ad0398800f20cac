"""What turns products of queries and keys into the softmax's logits, and which are hidden."""

import math
from collections.abc import Callable
from typing import Any

import cubelet as cl
from cubelet.ops.attention.plans import AttentionTiling
from cubelet.ops.attention.sequences import Sequence
from cubelet.ops.records import record

LOG2_E = math.log2(math.e)
HIDDEN = -math.inf
SKIPPED, CLEAR, SPANNED, MASKED, STATES = range(5)  # what a mask does to a tile


@record
class Patch:
    """A tile of scores. Its rows are whichever of queries and keys the cube keeps."""

    sequence: Sequence
    head: Any  # the first, if they are stacked
    query_tile: Any
    key_tile: Any
    tiling: cl.Const[AttentionTiling]

    def columns(self) -> Any:
        tiling = self.tiling
        tile = self.query_tile if tiling.keeps_keys else self.key_tile
        return tile * tiling.walked + cl.indices((1, tiling.walked))[1]

    def positions(self) -> tuple[Any, Any, Any]:
        """The head, query and key of each score, which broadcast. They may be past the end."""
        tiling = self.tiling
        tile = self.key_tile if tiling.keeps_keys else self.query_tile
        rows = tile * tiling.kept + cl.indices((tiling.kept, 1))[0]
        i, j = (self.columns(), rows) if tiling.keeps_keys else (rows, self.columns())
        if tiling.stacked == 1:
            return self.head, i, j
        return self.head + i % tiling.stacked, i // tiling.stacked, j

    def map(self, function: Callable[..., Any], scores: Any) -> Any:
        """`function(score, batch, head, i, j)`, which never meets a position past the end."""
        sequence, (head, i, j) = self.sequence, self.positions()
        i, j = cl.minimum(i, sequence.query_count - 1), cl.minimum(j, sequence.key_count - 1)
        return scores.map(function, sequence.number, head, i, j)


@record
class MaskCover:
    """What the survey found out about a patch.

    With most masks, such as padding and documents, each row sees one run of columns, its span.
    A patch is then `SPANNED`, and two numbers for each row stand in for the mask.
    """

    state: Any
    spans: Any = None  # the rows' first columns, and then their ends

    @property
    def is_spanned(self) -> Any:
        return self.spans is not None and self.state == SPANNED

    def narrowed(self, first: Any, last: Any, rows: int) -> tuple[Any, Any]:
        """The first and last column that each row sees, given those that it would see otherwise."""

        def of_row(row: Any, first: Any, last: Any) -> tuple[Any, Any]:
            own_first, own_end = self.spans.get(row), self.spans.get(rows + row)
            first = cl.select(self.is_spanned, cl.maximum(first, own_first), first)
            return first, cl.select(self.is_spanned, cl.minimum(last, own_end - 1), last)

        return cl.indices((rows, 1))[0].map(of_row, first, last)  # type: ignore[no-any-return]


@record
class KeyWindow:
    """`causal` and `window`: how far a query sees before and after its own key, or None."""

    before: Any
    after: Any

    def keys_seen(self, sequence: Sequence, i: Any) -> tuple[Any, Any]:
        """The first and the last."""
        own, last = i + (sequence.key_count - sequence.query_count), sequence.key_count - 1
        first = 0 if self.before is None else own - self.before
        return first, last if self.after is None else cl.minimum(own + self.after, last)

    def queries_seeing(self, sequence: Sequence, j: Any) -> tuple[Any, Any]:
        own, last = j - (sequence.key_count - sequence.query_count), sequence.query_count - 1
        first = 0 if self.after is None else own - self.after
        return first, last if self.before is None else cl.minimum(own + self.before, last)

    @cl.func
    def hide(self, logits: Any, patch: Patch, cover: MaskCover) -> Any:
        """Only a tile on the edge of the band, or of a span, pays for this."""
        sequence, tiling = patch.sequence, patch.tiling
        top, left = patch.query_tile * tiling.queries, patch.key_tile * tiling.keys
        _, last = self.keys_seen(sequence, top // tiling.stacked)
        first, _ = self.keys_seen(sequence, (top + tiling.queries - 1) // tiling.stacked)
        if (left < first) | (left + tiling.keys - 1 > last) | cover.is_spanned:
            logits = cl.select(self._is_seen(patch, cover), logits, HIDDEN)
        return logits

    def _is_seen(self, patch: Patch, cover: MaskCover) -> Any:
        """The bounds are found for each row, since a unit holds few rows and many columns."""
        sequence, (_, i, j), columns = patch.sequence, patch.positions(), patch.columns()
        if patch.tiling.keeps_keys:
            first, last = self.queries_seeing(sequence, j)
            first = cl.select(j < sequence.key_count, first, sequence.query_count)
        else:
            first, last = self.keys_seen(sequence, i)
        if cover.spans is not None:
            first, last = cover.narrowed(first, last, patch.tiling.kept)
        elif self.before is None:
            return first <= columns if patch.tiling.keeps_keys else columns <= last
        return (first <= columns) & (columns <= last)


@record
class Mask:
    """An array of the scores' shape, or a function and its further arguments."""

    array: Any
    function: cl.Const[Callable[..., Any] | None]
    arguments: tuple[Any, ...]
    # Where it does not vary, all entries or heads share one survey of its tiles.
    varies_by_batch: cl.Const[bool]
    varies_by_head: cl.Const[bool]

    def apply(self, logits: Any, patch: Patch) -> Any:
        sequence = patch.sequence

        def masked(logit: Any, batch: Any, head: Any, i: Any, j: Any) -> Any:
            if self.function is not None:
                value = cl.bool_(self.function(batch, head, i, j, *self.arguments))
            else:
                value = scores_of(self.array, sequence, head).get((i, j))
            if value.dtype is cl.bool_:
                return cl.select(value, logit, HIDDEN)
            return logit + logit.dtype(value)

        return patch.map(masked, logits)


def scores_of(x: cl.Tensor, sequence: Sequence, head: Any) -> Any:
    """One sequence's part of an array that has an element for each score."""
    matrix = sequence.queries(x, head)
    return matrix if sequence.key_rows is None else matrix[:, sequence.key_rows]


@record
class Scoring:
    scale: float
    softcap: float | None
    score: cl.Const[Callable[..., Any] | None]
    score_args: tuple[Any, ...]
    mask: Mask | None
    band: KeyWindow
    # Logits then lack a last positive factor, which joins the exponential's own multiply-add.
    # That is for logits of modest size: the product's rounding error must stay well under 1.
    defers_factor: cl.Const[bool]

    @property
    def may_offset_rows(self) -> bool:
        """Whether a mask or a function may add a huge number to all of a row's logits."""
        array = None if self.mask is None else self.mask.array
        return self.score is not None or (array is not None and array.dtype.is_float)

    def logits(self, products: Any, patch: Patch) -> Any:
        if self.defers_factor:
            return products if self.softcap is None else self._tanh(products)
        logits = self._capped(products)
        return logits if self.score is None else patch.map(self._scored, logits)

    def slopes(self, products: Any, patch: Patch) -> Any:
        """The derivatives of the whole logits, but for the scale. None where all are 1."""
        slopes = None if self.softcap is None else 1 - cl.square(self._tanh(products))
        if self.score is None:
            return slopes
        of_score = patch.map(self._slope, self._capped(products))
        return of_score if slopes is None else of_score * slopes

    @cl.func
    def hide(self, logits: Any, patch: Patch, cover: MaskCover) -> Any:
        if self.mask is not None and cover.state == MASKED:
            logits = self.mask.apply(logits, patch)
        return self.band.hide(logits, patch, cover)

    def levels(self, logits: Any) -> Any:
        """Logits in the units of what `weights` takes off them."""
        if not self.defers_factor:
            return logits
        return logits * logits.dtype(
            (self.scale if self.softcap is None else self.softcap) * LOG2_E
        )

    @property
    def unit(self) -> float:
        """The level of a whole logit of 1."""
        return LOG2_E if self.defers_factor else 1.0

    def power(self, levels: Any) -> Any:
        return cl.exp2(levels if self.defers_factor else levels * LOG2_E)

    def weights(self, logits: Any, level: Any) -> Any:
        return self.power(self.levels(logits) - level)

    def _tanh(self, products: Any) -> Any:
        assert self.softcap is not None
        return cl.tanh(products * products.dtype(self.scale / self.softcap))

    def _capped(self, products: Any) -> Any:
        if self.softcap is None:
            return products * products.dtype(self.scale)
        return self._tanh(products) * products.dtype(self.softcap)

    def _scored(self, logit: Any, *place: Any) -> Any:
        assert self.score is not None
        return logit.dtype(self.score(logit, *place, *self.score_args))

    def _slope(self, logit: Any, *place: Any) -> Any:
        return cl.grad(lambda x: self._scored(x, *place))(logit)
