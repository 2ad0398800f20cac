"""Estimates a variant's time, in clocks. The constants were fitted on an H100.

They were fitted to rank variants, so they are not measurements of the hardware.
"""

from __future__ import annotations

from typing import NamedTuple

from cubelet.ops.axes import pieces, rounded_up
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.loaders.boxes import box_side, loaded_rows
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.streaming import Streaming

# Bytes that each multiprocessor moves in a clock.
_FROM_MEMORY, _COPIED = 10.5, 6
_FROM_IDLE_CACHE, _FROM_BUSY_CACHE = 2100, 64
_WRITTEN = {0: 36, 32: 50, 64: 72, 128: 101}  # by the bytes of a box's row; with none, in lines
_JOINED, _HANDED_ON, _EXCHANGED = 11.4, 61, 16.6
# Clocks.
_CLUSTER, _TURN, _COPYING = 680, 330, 3500
_JOINING, _SLICE, _CLEARING, _SIGNAL = 3200, 90, 3900, 1300
_FILLED_ROW, _WALKED_ROW = 4.75, 1.1  # of a box: one past the edge, and one of patches
# What rows that start off a line of the cache cost, by their `sector_grain`.
_SKEWED_LOADS, _SKEWED_STORES = {0: 1, 16: 2.11, 32: 1.42}, {0: 1, 1: 9, 16: 4.2, 32: 2.6}
_HIDDEN_SHARE = 0.35  # of the writing, where consumers take turns
_WRITTEN_BACK = 0.82  # the share of the results that reach memory before a kernel ends
_CACHED_BYTES = 24 << 20  # of a copy, which the product then finds there
_SPLIT_CLUSTERS = 1.04  # cubes with short slices of K keep each other waiting
_EXCHANGE_MARGIN = 1.02  # a cluster exchanges its sums only when its slowest cube is done
_STREAM_MARGIN = 1.06  # it is one more kernel to compile, and its estimate is the roughest
_OVERLAP, _MEMORY_OVERLAP = 6, 2.2  # norms: of a stage's parts, and of the stages and memory


class Speeds(NamedTuple):
    """Of one multiprocessor."""

    stage_clocks: float  # of arithmetic
    stage_latency: float  # the least clocks between a cube's stages
    resident_cubes: int = 1
    start_clocks: float = 0
    tile_clocks: float = 160  # between one tile and the next, besides the writing
    result_row_bytes: int = 0  # of a box
    hides_writing: bool = False
    fills_boxes: bool = False  # the copy engine does, with zeros past the edges
    margin: float = (
        1  # by which an unusual variant must win, since it is one more kernel to compile
    )


class LayoutPenalty(NamedTuple):
    """Operands that a pipeline cannot read at full speed are copied, or else read slowly."""

    repacked_bytes: int = 0
    slowdown: float = 1  # of a stage's arithmetic


class Model:
    """Of one problem, for all the variants of a family."""

    def __init__(
        self, problem: Problem, penalty: LayoutPenalty, respaces: tuple[bool, bool]
    ) -> None:
        a, b, (m, n, _) = problem.a, problem.b, problem.sizes
        self._sizes, self._batch_size = problem.sizes, problem.batch_size
        self._machine, self._processors = problem.machine, problem.machine.multiprocessors
        self._walking = _WALKED_ROW * (a.form == "implicit"), _WALKED_ROW * (b.form == "implicit")
        self._store_skew = _SKEWED_STORES[problem.results.sector_grain]
        self._hidden_share = _HIDDEN_SHARE * (problem.results.sector_grain != 1)
        self._box_columns = 1 if b.storage.is_k_major else box_side(b.dtype)
        self._skews = [
            _SKEWED_LOADS[(x.storage.better_grain or 0) if is_respaced else x.storage.sector_grain]
            for x, is_respaced in zip((a, b), respaces, strict=True)
        ]
        self._size, self._sum_size = a.dtype.itemsize, problem.accumulator.itemsize
        self._out_size = sum(dtype.itemsize for dtype in problem.results.dtypes)
        copied = (
            penalty.repacked_bytes + a.stored_bytes * respaces[0] + b.stored_bytes * respaces[1]
        )
        copies = bool(penalty.repacked_bytes) + sum(respaces)
        self.copy_clocks = copies * _COPYING + copied / (self._processors * _COPIED)
        read = max(a.read_bytes + b.read_bytes - copied * (copied <= _CACHED_BYTES), 0)
        moved = read + _WRITTEN_BACK * self._batch_size * m * n * self._out_size
        self._memory_clocks = moved / (self._processors * _FROM_MEMORY)
        self._slowdown = penalty.slowdown

    def least_clocks(self, variant: Variant, speeds: Speeds) -> float:
        """However K is shared out."""
        steps = self.tiles(variant) * pieces(self._sizes[2], variant.tile[2])
        return self._with_memory(steps * speeds.stage_clocks / self._processors) + self.copy_clocks

    def clocks(self, variant: Variant, slices: int, speeds: Speeds) -> float:
        (m, n, k), processors = self._sizes, self._processors
        cubes, steps = self.tiles(variant) * slices, max(pieces(k, variant.tile[2] * slices), 1)
        work = self._work(variant, speeds, min(cubes / processors, 1), slices > 1)
        total = self._total(
            variant,
            speeds,
            work,
            work.waves(pieces(cubes, self._machine.reach(variant.cluster)), steps),
        )
        if slices > 1:
            total *= _SPLIT_CLUSTERS if variant.cluster > 1 else 1
            partial_bytes = self._batch_size * m * n * self._sum_size
            total += _JOINING + slices * (_SLICE + partial_bytes / (processors * _JOINED))
        return total

    def sliced(self, variant: Variant, speeds: Speeds) -> float:
        """The time if a cluster's cubes each take a slice of K, and then exchange their sums."""
        (rows, columns, depth), slices = variant.tile, variant.cluster_k
        cubes, steps = self.tiles(variant) * slices, pieces(self._sizes[2], depth * slices)
        work = self._work(variant, speeds, min(cubes / self._processors, 1), False)
        exchanging = slices * _SLICE + rows * columns * self._sum_size / _EXCHANGED
        work = work._replace(writing=work.writing / slices + exchanging)
        waves = pieces(cubes, self._machine.reach(slices))
        return self._total(variant, speeds, work, work.waves(waves, steps)) * _EXCHANGE_MARGIN

    def streamed(self, variant: Variant, slices: int, speeds: Speeds) -> tuple[float, Streaming]:
        """The time with stream-K, in at most so many slices."""
        (rows, columns, depth), cluster = variant.tile, variant.cluster
        tiles, steps = self.tiles(variant) // cluster, pieces(self._sizes[2], depth)
        work = self._work(
            variant, speeds, min(tiles * cluster * slices / self._processors, 1), False
        )
        handing = rows * columns * self._sum_size / _HANDED_ON + _SIGNAL
        workers = max(self._machine.reach(cluster) // cluster, 1)
        streaming = Streaming(slices, workers, round(handing / work.step(1)))
        if not (cut := streaming.cut(tiles, steps)):
            return self.clocks(variant, 1, speeds) * _STREAM_MARGIN, streaming
        busy = work.waves(tiles // workers, steps) + work.waves(1, cut.last_steps(steps))
        total = self._total(variant, speeds, work, busy + (cut.slices - 1) * handing)
        return (total + _CLEARING) * _STREAM_MARGIN, streaming

    def tiles(self, variant: Variant) -> int:
        (m, n, _), (rows, columns, _), (down, across) = (
            self._sizes,
            variant.tile,
            variant.cluster_shape,
        )
        return int(
            self._batch_size
            * pieces(m, rows * down)
            * pieces(n, columns * across)
            * variant.cluster
        )

    def _work(self, variant: Variant, speeds: Speeds, in_use: float, is_split: bool) -> _Work:
        cache = (
            variant.tile[2]
            * self._size
            * ((1 - in_use) / _FROM_IDLE_CACHE + in_use / _FROM_BUSY_CACHE)
        )
        rows, columns = inside = [*map(min, variant.tile[:2], self._sizes)]
        loaded, loading, skews, store_skew = variant.tile[:2], 0.0, self._skews, self._store_skew
        if speeds.fills_boxes and columns < self._sizes[1]:  # later tiles may start off a line
            if columns % self._box_columns:
                skews = [skews[0], max(skews[1], _SKEWED_LOADS[32])]
            if columns % 32:
                store_skew = max(store_skew, _SKEWED_STORES[32])
        if speeds.fills_boxes:
            down = loaded[0] if speeds.hides_writing else loaded_rows(loaded[0], rows)
            loaded = down, rounded_up(loaded[1], self._box_columns)
            inside[1] = min(loaded[1], self._sizes[1])
        for n, sharers in enumerate(variant.cluster_shape[::-1]):
            filling = _FILLED_ROW * (loaded[n] - inside[n]) + self._walking[n] * inside[n]
            loading += (inside[n] * skews[n] * cache + filling * speeds.fills_boxes) / sharers
        out_size = self._sum_size if is_split else self._out_size * store_skew
        rate = _WRITTEN[0 if is_split else speeds.result_row_bytes]
        working = (self._slowdown * speeds.stage_clocks) ** _OVERLAP + loading**_OVERLAP
        writing, hidden = (
            rows * columns * out_size / rate,
            self._hidden_share * speeds.hides_writing,
        )
        waiting = speeds.stage_latency**_OVERLAP
        return _Work(working, waiting, writing, hidden, speeds.tile_clocks, speeds.resident_cubes)

    def _total(self, variant: Variant, speeds: Speeds, work: _Work, busy: float) -> float:
        busy += work.hidden and work.writing * work.hidden + work.between - _TURN
        total = self._with_memory(busy) + speeds.start_clocks
        is_clustered = variant.cluster * variant.cluster_k > 1
        return (total + _CLUSTER * is_clustered + self.copy_clocks) * speeds.margin

    def _with_memory(self, busy: float) -> float:
        powers = busy**_MEMORY_OVERLAP + self._memory_clocks**_MEMORY_OVERLAP
        return float(powers ** (1 / _MEMORY_OVERLAP))


class _Work(NamedTuple):
    """Of one multiprocessor, on one variant's tiles."""

    working: float  # a step's clocks, to the power of `_OVERLAP`
    waiting: float  # likewise
    writing: float
    hidden: float  # the share of the writing
    between: float  # tiles
    resident_cubes: int

    def step(self, cubes: int) -> float:
        return float((cubes**_OVERLAP * self.working + self.waiting) ** (1 / _OVERLAP))

    def waves(self, count: int, steps: int) -> float:
        turning = _TURN if self.hidden else self.between

        def together(cubes: int) -> float:
            return steps * self.step(cubes) + cubes * self.writing * (1 - self.hidden) + turning

        rounds, rest = divmod(count, self.resident_cubes)
        return (rounds and rounds * together(self.resident_cubes)) + (rest and together(rest))
