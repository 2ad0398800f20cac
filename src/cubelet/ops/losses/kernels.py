"""Each kernel reads the logits once. A cube takes a band of rows, or a part of one."""

import math
from typing import Any

import cubelet as cl
from cubelet.ops.bands import Band, BandTiling, Part
from cubelet.ops.records import record

# A row's statistics: its greatest logit, the logarithm of its sum of exponentials under that peak,
# and the sum of its targets.
PEAK, LOG_SUM, MASS = range(STATISTICS := 3)
_SCALED_AT_ONCE, SCALED_BY_A_CUBE = 4096, 65536


@record
class Targets:
    labels: Any  # one column
    weights: Any  # of the classes, or None
    classes: int
    ignored: Any  # the label of rows that do not count
    smoothing: float | None

    @property
    def sum_count(self) -> int:
        """How many sums over its classes a row's loss needs."""
        return 1 if self.smoothing is None else 3

    @cl.func
    def of_label(self, label: Any, dtype: cl.DType) -> tuple[Any, Any]:
        """A label as an index, which is -1 if it is ignored, and its weight."""
        is_known = (label >= 0) & (label < self.classes)
        assert is_known | (label == self.ignored), (
            f"the label {label} is not among {self.classes} classes"
        )
        if not is_known or label == self.ignored:
            return cl.index(-1), dtype(0)
        return cl.index(label), dtype(1 if self.weights is None else self.weights[label])

    def of_band(self, tiling: BandTiling, band: Band, dtype: cl.DType) -> Any:
        labels = tiling.repeating_column(self.labels, band, 0)
        return labels.map(lambda label: self.of_label(label, dtype))


def _exp(x: Any) -> Any:
    """In half the instructions of `cl.exp`, which could not keep up with 16-bit logits."""
    return cl.exp2(x * math.log2(math.e))


def _merged(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    peak = cl.maximum(a[0], b[0])
    total = a[1] * _exp(a[0] - peak) + b[1] * _exp(b[0] - peak)
    return peak, total, *[x + y for x, y in zip(a[2:], b[2:], strict=True)]


def _summary(tiling: BandTiling, part: Part, of_step: Any, count: int, wide: cl.DType) -> Any:
    """Each row's peak, and `count` sums. The first is of exponentials, under that peak.

    `of_step(step)` gives a tile of exponents, the factors of their exponentials, and other terms.
    """

    def of_tile(step: Any) -> tuple[Any, ...]:
        exponents, factors, *others = of_step(step)
        peak = cl.maximum(exponents.max(1, keepdims=True), wide.min)
        terms = factors * _exp(exponents - peak), *others
        return peak, *[tile.sum(1, keepdims=True) for tile in terms]

    return tiling.fold(part, of_tile, _merged, (wide(wide.min), *[wide(0)] * count))


def _summary_of_logits(
    logits: cl.Tensor, targets: Targets, tiling: BandTiling, band: Band, part: Part, wide: cl.DType
) -> Any:
    """With smoothing, it ends with the sums of weights and of weighted logits."""

    def of_step(step: Any) -> tuple[Any, ...]:
        tile = wide(tiling.tiles(logits, band, pad=-math.inf)[step])
        if targets.smoothing is None:
            return tile, 1
        is_real = tiling.positions(step) < targets.classes
        weights = wide(1 if targets.weights is None else tiling.across(targets.weights)[step])
        return tile, 1, *[cl.select(is_real, x, 0) for x in (weights, weights * tile)]

    return _summary(tiling, part, of_step, targets.sum_count, wide)


@cl.kernel(checked=False, dependent_launch=True)
def summarise_parts(
    logits: cl.Tensor,
    targets: Targets,
    summaries: tuple[cl.Tensor, ...],  # each has a column for each part
    part_steps: int,
    tiling: cl.Const[BandTiling],
) -> None:
    tiling.promise_lengths(logits, targets.weights)
    number, part = tiling.place(logits, part_steps)
    band = tiling.band(logits, number)
    found = _summary_of_logits(logits, targets, tiling, band, part, summaries[0].dtype)
    for summary, column in zip(summaries, found, strict=True):
        tiling.columns(summary, band)[part.number] = column


@cl.kernel(checked=False, dependent_launch=True)
def cross_entropy(
    logits: cl.Tensor,
    targets: Targets,
    summaries: tuple[cl.Tensor, ...] | None,  # from `summarise_parts`, if that has run
    losses: cl.Tensor,
    label_weights: cl.Tensor,
    statistics: cl.Tensor,
    tiling: cl.Const[BandTiling],
) -> None:
    tiling.promise_lengths(logits, targets.weights)
    band, wide, smoothing = tiling.band(logits, cl.CUBE_POS), statistics.dtype, targets.smoothing
    label, weight = targets.of_band(tiling, band, wide)
    chosen = wide(tiling.rows_of(logits, band).get((cl.indices((tiling.rows, 1))[0], label), 0))
    if summaries is None:
        found = _summary_of_logits(logits, targets, tiling, band, tiling.whole(logits), wide)
    else:
        grids = [tiling.tiles(x, band, pad=0 if n else wide.min) for n, x in enumerate(summaries)]
        parts = tiling.whole(summaries[0])
        found = _summary(tiling, parts, lambda n: [x[n] for x in grids], targets.sum_count, wide)
    peak, total, *rest = found
    mass, loss = weight, weight * (peak - chosen + cl.log(total))
    if smoothing is not None:
        each = wide(smoothing) / wide(targets.classes)
        mass = (1 - wide(smoothing)) * mass + each * rest[0]
        loss = (1 - wide(smoothing)) * loss + each * (rest[0] * (peak + cl.log(total)) - rest[1])
    tiling.columns(losses, band)[0] = cl.select(label >= 0, loss, 0)
    tiling.columns(label_weights, band)[0] = weight
    for column, values in (PEAK, peak), (LOG_SUM, cl.log(total)), (MASS, mass):
        tiling.columns(statistics, band)[column] = values


@cl.kernel(checked=False, dependent_launch=True)
def differentiate(
    grad: cl.Tensor,
    logits: cl.Tensor,
    targets: Targets,
    statistics: cl.Tensor,
    out: cl.Tensor,
    first: int,
    tiling: cl.Const[BandTiling],
) -> None:
    """`logits` and `out` have the classes from `first` on, and may be one array."""
    tiling.promise_lengths(logits, out)
    number, step = divmod(cl.CUBE_POS, tiling.steps(logits))
    band = tiling.band(logits, number)
    wide, smoothing, known = statistics.dtype, targets.smoothing, tiling.columns(statistics, band)
    tile = wide(tiling.tiles(logits, band)[step])
    label, weight = targets.of_band(tiling, band, wide)
    wanted = cl.select(tiling.positions(step) == label - first, weight, 0)
    if smoothing is not None:
        weights = 1 if targets.weights is None else tiling.across(targets.weights[first:])[step]
        each = wide(smoothing) / wide(targets.classes)
        wanted = (1 - wide(smoothing)) * wanted + each * wide(weights)
    slope = known[MASS] * _exp(tile - known[PEAK] - known[LOG_SUM]) - wanted
    scaled = slope * wide(tiling.columns(grad, band)[0])
    tiling.tiles(out, band)[step] = cl.select(label >= 0, scaled, 0)


@cl.kernel(checked=False, dependent_launch=True)
def scale(x: cl.Tensor, factor: cl.Tensor) -> None:
    """A loss's own gradient is nearly always 1, and then this touches nothing."""
    if factor[()] != 1:
        own = x[cl.CUBE_POS * SCALED_BY_A_CUBE :][:SCALED_BY_A_CUBE].tiles(_SCALED_AT_ONCE)
        for step in range(len(own)):
            own[step] = factor.dtype(own[step]) * factor[()]
