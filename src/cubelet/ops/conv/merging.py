"""Groups of few channels are merged into wider ones, whose filters are zero between them.

Tiles then load whole lines of pixels, and the matrix unit has time to spare for the zeros. A zero
would turn another group's infinity into NaN, so a sum that is NaN is worked out again.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul.loaders.boxes import box_side
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.schedule import TilePlace, unsigned_divmod
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.sums import SumRun
from cubelet.ops.radix import Radix
from cubelet.ops.records import record

_MOST_FILTERS = 256  # of a merged group: one tile's columns


class Merger(NamedTuple):
    """Of so many `groups` at a time, each with those channels and filters."""

    groups: int
    channels: int
    filters: int

    @classmethod
    def of(cls, task: Task) -> Merger | None:
        """If merged groups would fill more than half a box, in whole lines."""
        (groups, filters, *_, channels), dtype = task.b.shape, task.a.dtype
        if dtype not in (cl.f16, cl.bf16) or not task.target.supports(
            cl.hardware.Feature.GROUP_MMA
        ):
            return None
        side, width = box_side(dtype), LINE_BYTES // dtype.itemsize
        if 2 * channels >= side:  # a plane's instruction takes these as quickly, with no zeros
            return None
        for count in range(min(side // channels, _MOST_FILTERS // filters), 1, -1):
            if not (groups % count or count * channels % width) and 2 * count * channels > side:
                return cls(count, channels, filters)
        return None

    def merged(self, task: Task) -> Task:
        groups, filters, *taps, channels = task.b.shape
        shape = groups // self.groups, self.groups, filters, *taps, self.groups, channels
        blocks: cl.Array = cl.empty(shape, task.b.dtype, like=task.b)
        _spread_out.over(blocks.size)(task.b, Radix.of(shape), blocks)
        b = blocks.reshape(shape[0], -1, *taps, self.groups * channels)
        return task.with_results(self._widened)._replace(a=self._widened(task.a), b=b)

    def _widened(self, images: cl.Array) -> cl.Array:
        groups, *pixels, channels = images.shape
        split = images.reshape(groups // self.groups, self.groups, *pixels, channels)
        together = split.transpose(0, *range(2, images.ndim), 1, -1)
        return together.reshape(groups // self.groups, *pixels, self.groups * channels)


@cl.kernel(checked=False, dependent_launch=True)
def _spread_out(filters: cl.Tensor, numbering: Radix, out: cl.Tensor) -> None:
    merged, group, number, *taps, other, channel = index = numbering.digits(cl.ABSOLUTE_POS)
    value = filters[(merged * out.shape[1] + group, number, *taps, channel)]
    out[index] = cl.select(group == other, value, value.dtype(0))


@record
class Mender:
    """`a` and `b` are the merged matrices, whose K is the taps by all of a group's channels."""

    a: Any
    b: Any
    merger: Merger
    is_transposed: cl.Const[bool] = False

    @property
    def T(self) -> Mender:  # noqa: N802
        return replace(self, is_transposed=not self.is_transposed)

    @cl.func
    def mended(self, place: TilePlace, runs: list[SumRun]) -> list[SumRun]:
        values = [value for run in runs for value in run.values]
        if cl.isnan(sum(values)):
            cells = [(run.row, run.column + n) for run in runs for n in range(len(run.values))]
            sums, corners = (
                cl.local(len(values), values[0].dtype),
                cl.local((len(cells), 2), cl.i32),
            )
            for n, (value, cell) in enumerate(zip(values, cells, strict=True)):
                sums[n], corners[n, 0], corners[n, 1] = value, *cell
            for n in range(len(sums)):
                if cl.isnan(sums[n]):
                    at = place.row + corners[n, 0], place.column + corners[n, 1]
                    row, column = at[:: -1 if self.is_transposed else 1]
                    sums[n] = self._own_sum(place.batch, row, column, sums.dtype)
            values = [sums[n] for n in range(len(values))]
        width = len(runs[0].values)
        return [SumRun(*run[:2], values[n * width :][:width]) for n, run in enumerate(runs)]

    @cl.func
    def _own_sum(self, batch: tuple[Any, ...], row: Any, column: Any, dtype: cl.DType) -> Any:
        (count, channels, filters), total = self.merger, dtype(0)
        first = unsigned_divmod(column, filters)[0] * channels
        for start in range(first, self.b.shape[-1], cl.maximum(count * channels, 1)):
            for k in range(start, start + channels):
                total += dtype(self.a.get((*batch, row, k))) * dtype(
                    self.b.get((*batch, column, k))
                )
        return total
