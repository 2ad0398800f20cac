"""A filter for each channel: a cube keeps a band of a vector of channels in its cache."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.conv.direct import swap_groups_and_channels
from cubelet.ops.conv.staging import OperandCopies
from cubelet.ops.conv.vectors.sums import SumWriter, by_pixels, register_lanes
from cubelet.ops.conv.windows import Window
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.lists import transposed
from cubelet.ops.matmul.loaders.panels import PanelLoader
from cubelet.ops.matmul.running import plan_log
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.task import Task
from cubelet.ops.radix import Radix
from cubelet.ops.records import record

_TILE_PIXELS = 8
_BAND_PIXELS = 256  # of the output, unless one row has more
_MOST_PIXELS, _MOST_READ, _MOST_TAPS, _MOST_ENTRIES = 2048, 8192, 1024, 2**16  # in a cube's memory
_CUBES_OF_A_THREAD = 4
_MOST_POSITION = 2**30


@record
class _Bands:
    """Whole rows of the output, along its first spatial axis."""

    rows: int
    windows: tuple[Window, ...]
    sizes: tuple[int, ...]  # of the input
    places: Radix
    taps: Radix

    @property
    def pixels(self) -> Any:
        return self.rows * math.prod([window.places for window in self.windows[1:]])

    def input_rows(self, band: Any) -> tuple[Any, Any]:
        """The first that a band reads, and the one after its last."""
        window, size = self.windows[0], self.sizes[0]
        span, top = (window.taps - 1) * window.step, window.position(band * self.rows, 0)
        bottom = top + (self.rows - 1) * window.stride + cl.maximum(span, 0) + 1
        return cl.clip(top + cl.minimum(span, 0), 0, size), cl.clip(bottom, 0, size)

    @cl.func
    def tabulate(self, table: cl.Tensor, band: Any, count: Any) -> None:
        """For each tap and pixel, where its vector starts among those read. The first is zeros."""
        top = self.input_rows(band)[0]
        for start in range(0, count, cl.CUBE_DIM):
            number = min(band * self.pixels + start + cl.UNIT_POS, self.places.count - 1)
            places = self.places.digits(min(number, (band + 1) * self.pixels - 1))
            for tap in range(self.taps.count):
                at = list(map(Window.position, self.windows, places, self.taps.digits(tap)))
                inside = [(x >= 0) & (x < size) for x, size in zip(at, self.sizes, strict=True)]
                offset = at[0] - top
                for position, size in zip(at[1:], self.sizes[1:], strict=True):
                    offset = offset * size + position
                entry = cl.select(reduce(operator.and_, inside), (offset + 1) * cl.CUBE_DIM, 0)
                table[start * self.taps.count + tap * cl.CUBE_DIM + cl.UNIT_POS] = entry


def correlate(task: Task, windows: Sequence[Window], staging: OperandCopies) -> bool:
    """Unless the task is of another type, has too few channels, or has rows too long to hold."""
    lanes, (groups, count, *taps, channels) = register_lanes(task), task.b.shape
    if not lanes or count * channels > 1 or 2 * groups < lanes:
        return False
    bands = _bands(tuple(windows), task.a.shape[2:-1], math.prod(taps), lanes)
    if bands is None:
        return False
    plan_log.info("direct")
    images = by_pixels(swap_groups_and_channels(staging.disjoint(task.a)))
    filters = Folded.of(staging.disjoint(task.b), 0, 1)
    loaders = PanelLoader.of(transposed(images), lanes), PanelLoader.of(filters, lanes)
    band_count, vectors = axes.pieces(windows[0].places, bands.rows), axes.pieces(groups, lanes)
    planes = task.a.shape[1] * vectors
    parts = axes.pieces(_CUBES_OF_A_THREAD * task.device.multiprocessors, band_count)
    share = axes.pieces(planes, parts)
    cubes = Radix.of([axes.pieces(planes, share), band_count])
    arguments = bands, cubes, Radix.of([task.a.shape[1], vectors]), share, task.accumulator
    writer = SumWriter.of(task.with_results(swap_groups_and_channels))
    _correlate_channels[cubes.count, lanes](*loaders, writer, *arguments)
    return True


def _bands(windows: tuple[Window, ...], sizes: Any, taps: int, lanes: int) -> _Bands | None:
    first, *others = windows
    row = math.prod(window.places for window in others)
    span = (first.taps - 1) * abs(first.step) + 1
    readable = _MOST_READ // math.prod(sizes[1:])
    most = min(_MOST_PIXELS, _MOST_ENTRIES // taps // lanes * lanes) // row
    if readable < sizes[0]:
        most = min(most, (readable - span) // first.stride + 1)
    reach = max(abs(x) for window in windows for x in window.reach)
    if most < 1 or taps > _MOST_TAPS or max(reach, first.places * row) >= _MOST_POSITION:
        return None
    count = axes.pieces(first.places, min(max(_BAND_PIXELS // row, span), most))
    grids = (Radix.of(x) for x in zip(*((x.places, x.taps) for x in windows), strict=True))
    return _Bands(axes.pieces(first.places, count), windows, tuple(sizes), *grids)


@cl.kernel(checked=False)
def _correlate_channels(
    images: PanelLoader,
    filters: PanelLoader,
    writer: SumWriter,
    bands: _Bands,
    cubes: Radix,
    planes: Radix,  # each is an image's vector of channels
    share: int,
    dtype: cl.Const[cl.DType],
) -> None:
    """A cube takes one band of its share of the planes, so they have one table."""
    (part, band), lanes, taps = cubes.digits(cl.CUBE_POS), images.rows, bands.taps.count
    first, (top, bottom) = band * bands.pixels, bands.input_rows(band)
    count, row = min(bands.pixels, bands.places.count - first), math.prod(bands.sizes[1:])
    table = cl.shared(_MOST_ENTRIES, cl.u32, align=64)
    read = cl.shared((1, _MOST_READ + 1, lanes), dtype, align=64)
    weights = cl.shared((1, _MOST_TAPS, lanes), dtype, align=64)
    sums = cl.shared((1, _MOST_PIXELS + lanes, lanes), dtype, align=64)
    height, values = min(_TILE_PIXELS, lanes), read.reshape(-1)

    bands.tabulate(table, band, count)
    read[0, 0, cl.UNIT_POS] = 0
    for spare in range(count, count + lanes):
        sums[0, spare, cl.UNIT_POS] = 0
    cl.sync_plane()
    for plane in range(part * share, min((part + 1) * share, planes.count)):
        image, vector = planes.digits(plane)
        column = vector * lanes
        images.at((0, image)).pack_block(read[:, 1 : 1 + (bottom - top) * row], column, top * row)
        filters.pack_block(weights[:, :taps], column, 0)
        for start in range(0, count, height):
            totals, entries = [dtype(0)] * height, (start & -lanes) * taps + (start & lanes - 1)
            writer.prefetch(TilePlace((0, image), first + start, column), height, 1)
            for tap in range(taps):
                weight, at = weights[0, tap, cl.UNIT_POS], entries + tap * lanes
                totals = [
                    total + values[cl.index(table[at + n]) + cl.UNIT_POS] * weight
                    for n, total in enumerate(totals)
                ]
            for n, total in enumerate(totals):
                sums[0, start + n, cl.UNIT_POS] = total
        writer.write(sums, 0, count, TilePlace((0, image), first, column))
