"""A cube takes a band of rows, or a part of one. If a tile holds whole rows, they are read once."""

from typing import Any

import cubelet as cl
from cubelet.ops.bands import Band, BandTiling, Part
from cubelet.ops.records import record
from cubelet.ops.reductions.rules import widened


@record
class NormInput:
    """What is normalised: `x`, or its sum with `residual`, which is rounded as `summed` has it."""

    x: Any
    residual: Any
    summed: Any

    @property
    def wide(self) -> cl.DType:
        return widened(self.x.dtype if self.residual is None else self.summed.dtype)

    def reader(self, tiling: BandTiling, band: Band) -> Any:
        def load(step: Any) -> Any:
            values = self.wide(tiling.tiles(self.x, band)[step])
            if self.residual is None:
                return values
            added = self.wide(tiling.tiles(self.residual, band)[step])
            return self.wide(self.summed.dtype(values + added))

        return tiling.reader(load)


def _moments(source: NormInput, read: Any, tiling: BandTiling, part: Part, centres: bool) -> Any:
    """Each row's mean over a part, and its sum of squares about that."""
    length, mean = source.x.shape[-1], 0
    if centres:
        end = length if tiling.holds_rows else cl.minimum(part.end * tiling.width, length)
        (total,) = tiling.row_sums(part, lambda step: (read(step),))
        mean = total / source.wide(end - part.first * tiling.width)

    def squares(step: Any) -> Any:
        is_real = tiling.positions(step) < length if centres else True
        return (cl.square(cl.select(is_real, read(step) - mean, 0)),)

    return mean, *tiling.row_sums(part, squares)


def _merged_moments(
    moments: tuple[Any, Any], length: Any, part_length: Any, tiling: BandTiling, band: Band
) -> Any:
    """Those of whole rows, from those of their parts."""
    (means, squares), parts = moments, tiling.whole(moments[1])
    (total,) = tiling.row_sums(parts, lambda step: (tiling.tiles(squares, band)[step],))
    if means is None:
        return 0, total

    def weighted(step: Any, f: Any) -> Any:
        first = cl.minimum(tiling.positions(step), means.shape[-1]) * part_length
        counts = means.dtype(cl.clip(length - first, 0, part_length))
        return (cl.select(counts > 0, counts * f(tiling.tiles(means, band)[step]), 0),)

    (mean,) = tiling.row_sums(parts, lambda step: weighted(step, lambda x: x / x.dtype(length)))
    (apart,) = tiling.row_sums(parts, lambda step: weighted(step, lambda x: cl.square(x - mean)))
    return mean, total + apart


@cl.kernel(checked=False, dependent_launch=True)
def measure_parts(
    source: NormInput,
    moments: tuple[cl.Tensor | None, cl.Tensor],  # each has a column for each part
    part_steps: int,
    tiling: cl.Const[BandTiling],
) -> None:
    tiling.promise_lengths(source.x, source.residual)
    number, part = tiling.place(source.x, part_steps)
    band = tiling.band(source.x, number)
    found = _moments(source, source.reader(tiling, band), tiling, part, moments[0] is not None)
    for moment, column in zip(moments, found, strict=True):
        if moment is not None:
            tiling.columns(moment, band)[part.number] = column


@cl.kernel(checked=False, dependent_launch=True)
def normalise(
    source: NormInput,
    weight: cl.Tensor | None,
    bias: cl.Tensor | None,
    out: cl.Tensor,
    statistics: cl.Tensor | None,  # for the backward pass: each row's scale, then its mean
    moments: tuple[cl.Tensor | None, cl.Tensor] | None,  # from `measure_parts`, if that has run
    part_steps: Any,
    eps: float,
    centres: cl.Const[bool],
    tiling: cl.Const[BandTiling],
) -> None:
    tiling.promise_lengths(source.x, source.residual, source.summed, weight, bias, out)
    number, part = tiling.place(out, part_steps)
    band, length, wide = tiling.band(out, number), source.x.shape[-1], source.wide
    read = source.reader(tiling, band)
    if moments is None:
        mean, squares = _moments(source, read, tiling, part, centres)
    else:
        mean, squares = _merged_moments(moments, length, part_steps * tiling.width, tiling, band)
    scale = cl.rsqrt(squares / wide(length) + wide(eps))
    for step in range(part.first, part.end):
        values = read(step)
        result = (values - mean) * scale
        if weight is not None:
            result *= wide(tiling.across(weight)[step])
        if bias is not None:
            result += wide(tiling.across(bias)[step])
        tiling.tiles(out, band)[step] = result
        if source.residual is not None:
            tiling.tiles(source.summed, band)[step] = values
    if statistics is not None and part.number == 0:
        tiling.columns(statistics, band)[0] = scale
        if centres:
            tiling.columns(statistics, band)[1] = mean


@record
class Saved:
    """What the backward pass reads."""

    grad: Any
    x: Any
    weight: Any
    statistics: Any
    centres: cl.Const[bool]

    def reader(self, tiling: BandTiling, band: Band) -> Any:
        """It gives the normalised input, the result's gradient, and that before the weight."""
        wide, known = self.statistics.dtype, tiling.columns(self.statistics, band)
        scale, mean = known[0], known[1] if self.centres else 0

        def load(step: Any) -> tuple[Any, Any, Any]:
            x, given = (wide(tiling.tiles(y, band)[step]) for y in (self.x, self.grad))
            weight = 1 if self.weight is None else wide(tiling.across(self.weight)[step])
            return (x - mean) * scale, given, given * weight

        return tiling.reader(load)

    def row_sums(self, read: Any, tiling: BandTiling, part: Part) -> list[Any]:
        """Divided by a row's length, these are the slopes through its scale and its mean."""

        def terms(step: Any) -> tuple[Any, ...]:
            normal, _, weighted = read(step)
            return (normal * weighted, weighted)[: 1 + self.centres]

        return tiling.row_sums(part, terms, 1 + self.centres)


@cl.kernel(checked=False, dependent_launch=True)
def sum_parts(saved: Saved, sums: cl.Tensor, part_steps: int, tiling: cl.Const[BandTiling]) -> None:
    """`sums` has the axes (part, batch..., row, sum)."""
    tiling.promise_lengths(saved.grad, saved.x, saved.weight)
    number, part = tiling.place(saved.x, part_steps)
    band = tiling.band(saved.x, number)
    for n, column in enumerate(saved.row_sums(saved.reader(tiling, band), tiling, part)):
        tiling.columns(sums[part.number], band)[n] = column


@cl.kernel(checked=False, dependent_launch=True)
def differentiate(
    saved: Saved,
    sums: cl.Tensor | None,
    of_x: cl.Tensor,
    shares: tuple[cl.Tensor | None, cl.Tensor | None],
    groups: int,
    part_steps: cl.Const[int | None],
    tiling: cl.Const[BandTiling],
) -> None:
    """A cube takes a *group* of bands, and sums its share of the weight's gradient and the bias's.

    Given the rows' `sums`, it takes only a part of each band. `shares` have a row for each group.
    If a cube takes several steps, they start as zeros.
    """
    tiling.promise_lengths(saved.grad, saved.x, saved.weight, of_x, *shares)
    x, wide = saved.x, saved.statistics.dtype
    group, part = tiling.place(x, part_steps)
    has_one_step = tiling.holds_rows or part_steps == 1
    held = [cl.tile(tiling.shape, wide), cl.tile(tiling.shape, wide)]
    per_element = 1 / wide(x.shape[-1])
    for number in range(group, tiling.bands(x), groups):
        band = tiling.band(x, number)
        read, scale = saved.reader(tiling, band), tiling.columns(saved.statistics, band)[0]
        if sums is None:
            found = saved.row_sums(read, tiling, part)
        else:
            found = [tiling.columns(sums, band)[n] for n in range(1 + saved.centres)]
        slope, shift = found[0] * per_element, found[1] * per_element if saved.centres else 0
        for step in (part.first,) if has_one_step else range(part.first, part.end):
            normal, given, weighted = read(step)
            for n, terms in enumerate((given * normal, given)):
                if (share := shares[n]) is not None and has_one_step:
                    held[n] += terms
                elif share is not None:
                    tiling.across(share[group])[step] += terms.sum(0, keepdims=True)
            tiling.tiles(of_x, band)[step] = (weighted - shift - normal * slope) * scale
    for share, terms in zip(shares, held, strict=True):
        if share is not None and has_one_step:
            tiling.across(share[group])[part.first] = terms.sum(0, keepdims=True)
