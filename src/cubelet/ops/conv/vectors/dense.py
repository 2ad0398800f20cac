"""Filters that sum over channels: each pixel is broadcast to a few vectors of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.conv.staging import OperandCopies
from cubelet.ops.conv.vectors.padding import pad
from cubelet.ops.conv.vectors.sums import SumWriter, register_lanes
from cubelet.ops.conv.windows import Window
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.loaders.panels import PanelLoader
from cubelet.ops.matmul.running import plan_log
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.task import Task
from cubelet.ops.radix import Radix
from cubelet.ops.records import record

_MOST_TILE_PIXELS = 10  # each keeps its address in a register
_RUN_LENGTHS = 4, 3, 5, 7, 2, 1
_BLOCK_PIXELS, _LEAST_BLOCK_PIXELS = 720, 48
_PANEL_BYTES, _DEEPEST_PANEL = 24 << 10, 256  # of filters, which stay in the first cache
_MOST_ELEMENTS = 2**30  # whose offsets are in 32 bits


@record
class _PointGrid:
    """Numbers the points of a grid, and finds each in the flattened images."""

    points: Radix
    strides: tuple[int, ...]
    origin: int  # which leaves no offset negative

    @cl.func
    def tabulate(self, table: cl.Tensor, first: Any, count: Any, shift: Any = 0) -> None:
        """Past the last point, that one is repeated."""
        for start in range(0, count, cl.CUBE_DIM):
            digits = self.points.digits(min(first + start + cl.UNIT_POS, self.points.count - 1))
            steps = [digit * stride for digit, stride in zip(digits, self.strides, strict=True)]
            table[start + cl.UNIT_POS] = self.origin + shift + sum(steps)


class _Tile(NamedTuple):
    pixels: int
    vectors: int
    run: int  # of terms that are neighbours in the images, and so share an address


def correlate(task: Task, windows: Sequence[Window], staging: OperandCopies) -> bool:
    """Unless the task is of another type, or there is no room to pad even one image."""
    images, dtype = task.a, task.accumulator
    groups, count, *sizes, channels = images.shape
    lows, highs = zip(*(window.reach for window in windows), strict=True)
    extents = [high + 1 - low for low, high in zip(lows, highs, strict=True)]
    image_size = groups * math.prod(extents) * channels
    if not register_lanes(task) or max(count * image_size, images.size) >= _MOST_ELEMENTS:
        return False
    holds_all = min(lows) >= 0 and all(map(operator.lt, highs, sizes))
    if holds_all and images.dtype is dtype and _is_dense(images) and not task.overwrites(images):
        _launch(task._replace(b=staging.disjoint(task.b)), windows)
        return True
    at_once = staging.room_for_images(task) // (image_size * dtype.itemsize)
    if at_once < (count if task.overwrites(images) else 1):
        return False
    at_once = axes.pieces(count, axes.pieces(count, at_once))
    order = 1, *axes.in_memory_order(images, [0, *range(2, images.ndim)])
    room = cl.empty((groups, at_once, *extents, channels), dtype, like=images, order=order)
    windows = [x._replace(origin=x.origin - low) for x, low in zip(windows, lows, strict=True)]
    task = task._replace(b=staging.disjoint(task.b))
    for first in range(0, count, at_once):
        some = operator.itemgetter((slice(None), slice(first, first + at_once)))
        padded = room[:, : min(at_once, count - first)]
        pad(some(images), padded, (0, 0, *lows, 0))
        _launch(task.with_results(some)._replace(a=padded), windows)
    return True


def _is_dense(images: cl.Array) -> bool:
    stepped = [axis for axis, extent in enumerate(images.shape) if extent > 1]
    order = axes.in_memory_order(images, stepped)
    is_one_run = len(axes.merged_shape([images], order)) == 1
    return is_one_run and all(images.strides[axis] == 1 for axis in order[-1:])


def _launch(task: Task, windows: Sequence[Window]) -> None:
    """The images are dense, and hold all that the windows reach."""
    plan_log.info("direct")
    images, filters, target = task.a, task.b, task.target
    group_stride, image_stride, *strides, channel_stride = images.strides
    by_axis = list(zip(windows, strides, strict=True))
    corner = sum(window.reach[0] * stride for window, stride in by_axis)
    pixels = _PointGrid(
        Radix.of([images.shape[1], *(window.places for window in windows)]),
        (image_stride, *(window.stride * stride for window, stride in by_axis)),
        corner,
    )
    steps = [*(window.step * stride for window, stride in by_axis), channel_stride]
    order = axes.in_memory_order(filters, range(2, filters.ndim))
    terms = _PointGrid(
        Radix.of([filters.shape[axis] for axis in order]),
        tuple(steps[axis - 2] for axis in order),
        sum(window.origin * stride for window, stride in by_axis) - corner,
    )
    flat = images.transpose(*axes.in_memory_order(images, range(images.ndim))).reshape(-1)

    groups, count = filters.shape[:2]
    run = _run_length([filters.shape[axis] for axis in order], terms.strides)
    lanes = axes.next_power_of_two(max(count, 2), register_lanes(task))
    loader = PanelLoader.of(Folded.of(filters.transpose(0, 1, *order), 1, 1), lanes)
    arguments = flat, group_stride, pixels, terms, loader, SumWriter.of(task)
    for first, panels, vectors in _panels(axes.pieces(count, lanes), target):
        # LLVM loads all of a step's operands first, so each needs a register.
        height = min((target.vector_registers - vectors) // (vectors + 1), _MOST_TILE_PIXELS)
        size = _block_size(pixels.points.count, height, groups * panels, task.device)
        cubes = Radix.of([axes.pieces(pixels.points.count, size), groups, panels])
        tile = _Tile(
            height, vectors, run if vectors == 1 else 1
        )  # or it would load a whole run first
        _correlate_vectors[cubes.count, lanes](*arguments, cubes, size, first * lanes, tile)


def _run_length(extents: Sequence[int], strides: Sequence[int]) -> int:
    length = 1
    for extent, stride in reversed([*zip(extents, strides, strict=True)]):
        if extent > 1 and stride != length:
            break
        length *= extent
    return next(n for n in _RUN_LENGTHS if length % n == 0)


def _panels(vectors: int, target: cl.Target) -> list[tuple[int, int, int]]:
    """Panels of nearly one width: for each width, its first vector, its count, and that width."""
    count = axes.pieces(vectors, 4 if target.vector_registers > 16 else 3)
    width, wider = divmod(vectors, count)
    kinds = (0, wider, width + 1), (wider * (width + 1), count - wider, width)
    return [kind for kind in kinds if kind[1]]


def _block_size(pixels: int, height: int, panels: int, device: cl.Device) -> int:
    """Each block packs the filters anew, so they are cut only until threads have equal shares."""
    blocks, threads = axes.pieces(pixels, _BLOCK_PIXELS // height * height), device.multiprocessors
    while -blocks * panels % threads > blocks * panels // 16:
        if pixels < (blocks + 1) * _LEAST_BLOCK_PIXELS:
            break
        blocks += 1
    return axes.rounded_up(axes.pieces(pixels, blocks), height)


@cl.kernel(checked=False)
def _correlate_vectors(
    images: cl.Tensor,
    group_stride: int,
    pixels: _PointGrid,
    terms: _PointGrid,
    filters: PanelLoader,
    writer: SumWriter,
    cubes: Radix,
    block_size: int,
    first_filter: int,
    tile: cl.Const[_Tile],
) -> None:
    """A cube takes a block of pixels through one panel of filters, a stretch of terms at a time."""
    (block, group, panel), lanes, dtype = cubes.digits(cl.CUBE_POS), filters.rows, images.dtype
    first, column = block * block_size, first_filter + panel * tile.vectors * lanes
    count = min(block_size, pixels.points.count - first)
    deepest = min(_PANEL_BYTES // (tile.vectors * lanes * dtype.itemsize), _DEEPEST_PANEL)
    depth = deepest - deepest % math.lcm(tile.run, lanes // 2)  # whole lines of the packing
    weights = cl.shared((tile.vectors, depth + 1, lanes), dtype, align=64)
    sums = cl.shared((tile.vectors, _BLOCK_PIXELS + lanes + 1, lanes), dtype, align=64)
    places, taps = (
        cl.shared(_BLOCK_PIXELS + tile.pixels + lanes, cl.i32),
        cl.shared(depth + lanes, cl.i32),
    )
    per_image = math.prod([divisor.value for divisor in pixels.points.divisors])

    pixels.tabulate(places, first, block_size + tile.pixels, group * group_stride)
    for row in range(block_size + lanes):
        for n in cl.unroll(range(tile.vectors)):
            sums[n, row, cl.UNIT_POS] = 0
    for start in range(0, terms.points.count, depth):
        used = min(terms.points.count - start, depth)
        cl.sync_plane()
        terms.tabulate(taps, start, used)
        filters.at((group,)).pack_block(weights[:, :used], column, start)
        cl.sync_plane()
        for top in range(0, count, tile.pixels):
            for k in range(0, used, cl.target().cache_line_bytes // dtype.itemsize):
                for row in cl.unroll(range(tile.pixels)):  # of the next tile
                    images.prefetch(places[top + tile.pixels + row] + taps[k])
            if start + used == terms.points.count:
                image, pixel = divmod(first + top, per_image)
                writer.prefetch(TilePlace((group, image), pixel, column), tile.pixels, tile.vectors)
            totals = _multiplied(images, places[top:], taps[:used], weights, tile)
            for row, by_vector in enumerate(totals):
                for n, total in enumerate(by_vector):
                    sums[n, top + row, cl.UNIT_POS] += total

    for image in range(first // per_image, axes.pieces(first + count, per_image)):
        begin, end = max(image * per_image, first), min((image + 1) * per_image, first + count)
        place = TilePlace((group, image), begin - image * per_image, column)
        writer.write(sums, begin - first, end - begin, place)


@cl.func
def _multiplied(images: Any, places: Any, taps: Any, weights: Any, tile: _Tile) -> Any:
    """A tile's sums over those taps, by pixel and vector.

    The masks change no offset. They tell LLVM that sums of two need no sign extension.
    """
    starts = [cl.index(places[row]) & _MOST_ELEMENTS - 1 for row in range(tile.pixels)]
    totals = [[images.dtype(0)] * tile.vectors for _ in starts]
    for k in range(0, len(taps), tile.run):
        tap = cl.index(taps[k]) & _MOST_ELEMENTS - 1
        for step in cl.unroll(range(tile.run)):
            by_vector = [weights[n, k + step, cl.UNIT_POS] for n in range(tile.vectors)]
            for row, start in enumerate(starts):
                value = images[start + tap + step]
                totals[row] = [x + value * y for x, y in zip(totals[row], by_vector, strict=True)]
    return totals
