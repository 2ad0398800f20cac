"""Estimates a variant's time, in clocks. The constants were fitted on an H100.

They were fitted to rank variants, so they are not measurements of the hardware.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from cubelet.ops.axes import pieces
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.streaming import Streaming

# Bytes that each multiprocessor moves in a clock.
_FROM_MEMORY = 16.8
_FROM_IDLE_CACHE, _FROM_BUSY_CACHE = 900, 130
_WRITTEN_IN_BOXES, _WRITTEN_IN_LINES = 85, 25
_JOINED = 12.7
# Clocks.
_LAUNCH, _CLUSTER, _TILE, _SLICE = 6750, 2260, 470, 100
_HIDDEN_SHARE = 0.6  # of the writing, where consumers take turns
_SKEWED_LOADS = {0: 0, 16: 4.4, 32: 4.4 * 0.3}  # the extra cost of rows that start off a sector
# Stream-K's are estimates, so it must promise a clear gain.
_HANDED_ON, _CLEARING, _SIGNAL, _STREAM_MARGIN = 32, 3000, 1000, 1.07
_OVERLAP = 1.5  # the norm that joins a stage's arithmetic, loads and latency


class Speeds(NamedTuple):
    """Of one multiprocessor."""

    stage_clocks: float  # of arithmetic
    stage_latency: float  # the least clocks between a cube's stages
    resident_cubes: int = 1
    start_clocks: float = 0
    writes_boxes: bool = False
    hides_writing: bool = False


class Misfit(NamedTuple):
    """Operands that a pipeline cannot read at full speed are copied, or else read slowly."""

    repacked_bytes: int = 0
    slowdown: int = 1  # of a stage's arithmetic


class Model:
    """Of one problem, for all the variants of a family."""

    def __init__(self, problem: Problem, misfit: Misfit, respaces: tuple[bool, bool]) -> None:
        a, b, (m, n, _) = problem.a, problem.b, problem.sizes
        self._sizes, self._batch_size = problem.sizes, problem.batch_size
        self._processors = problem.machine.multiprocessors
        self._skews = [
            _SKEWED_LOADS[(x.storage.better_grain or 0) if is_respaced else x.storage.sector_grain]
            for x, is_respaced in zip((a, b), respaces, strict=True)
        ]
        self._size, self._sum_size = a.dtype.itemsize, problem.accumulator.itemsize
        self._out_size = sum(dtype.itemsize for dtype in problem.results.dtypes)
        moved = a.read_bytes + b.read_bytes + self._batch_size * m * n * self._out_size
        self._memory_clocks = moved / (self._processors * _FROM_MEMORY)
        copied = misfit.repacked_bytes + a.stored_bytes * respaces[0] + b.stored_bytes * respaces[1]
        copying = _LAUNCH + copied / (self._processors * _FROM_MEMORY)
        self.copy_clocks = 2 * copying + _LAUNCH * all(respaces) if copied else 0
        self._slowdown = misfit.slowdown

    def clocks(self, variant: Variant, slices: int, speeds: Speeds) -> float:
        (m, n, k), processors = self._sizes, self._processors
        cubes, steps = self.tiles(variant) * slices, max(pieces(k, variant.tile[2] * slices), 1)
        work = self._work(variant, speeds, min(cubes / processors, 1), slices > 1)
        total = self._total(variant, speeds, work, work.waves(pieces(cubes, processors), steps))
        if slices > 1:
            partial_bytes = self._batch_size * m * n * self._sum_size
            total += _LAUNCH + slices * (_SLICE + partial_bytes / (processors * _JOINED))
        return total

    def streamed(self, variant: Variant, slices: int, speeds: Speeds) -> tuple[float, Streaming]:
        """The time with stream-K, in at most so many slices."""
        (rows, columns, depth), cluster = variant.tile, variant.cluster
        tiles, steps = self.tiles(variant) // cluster, pieces(self._sizes[2], depth)
        work = self._work(variant, speeds, 1, False)
        handing = rows * columns * self._sum_size / _HANDED_ON + _SIGNAL
        workers = max(self._processors // cluster, 1)
        streaming = Streaming(slices, workers, round(handing / work.step(1)))
        if not (cut := streaming.cut(tiles, steps)):
            return self.clocks(variant, 1, speeds) * _STREAM_MARGIN, streaming
        busy = work.waves(tiles // workers, steps) + work.waves(1, cut.last_steps(steps))
        total = self._total(variant, speeds, work, busy + (cut.slices - 1) * handing)
        return (total + _CLEARING) * _STREAM_MARGIN, streaming

    def tiles(self, variant: Variant) -> int:
        (m, n, _), (rows, columns, _), cluster = self._sizes, variant.tile, variant.cluster
        return int(self._batch_size * pieces(m, rows * cluster) * cluster * pieces(n, columns))

    def _work(self, variant: Variant, speeds: Speeds, in_use: float, is_split: bool) -> _Work:
        (m, n, _), (rows, columns, depth) = self._sizes, variant.tile
        rows, columns, (a_skew, b_skew) = min(rows, m), min(columns, n), self._skews
        loaded = rows * (1 + a_skew) + columns * (1 + b_skew / variant.cluster)
        loading = (1 - in_use) / _FROM_IDLE_CACHE + in_use / _FROM_BUSY_CACHE
        loading *= loaded * depth * self._size
        out_size = self._sum_size if is_split else self._out_size
        rate = _WRITTEN_IN_BOXES if speeds.writes_boxes and not is_split else _WRITTEN_IN_LINES
        working = (self._slowdown * speeds.stage_clocks) ** _OVERLAP + loading**_OVERLAP
        writing, hidden = rows * columns * out_size / rate, _HIDDEN_SHARE * speeds.hides_writing
        waiting = speeds.stage_latency**_OVERLAP
        return _Work(working, waiting, writing, hidden, speeds.resident_cubes)

    def _total(self, variant: Variant, speeds: Speeds, work: _Work, busy: float) -> float:
        busy += (work.writing + _TILE) * work.hidden
        total = math.hypot(busy, self._memory_clocks) + speeds.start_clocks
        return total + _CLUSTER * (variant.cluster > 1) + self.copy_clocks


class _Work(NamedTuple):
    """Of one multiprocessor, on one variant's tiles."""

    working: float  # a step's clocks, to the power of `_OVERLAP`
    waiting: float  # likewise
    writing: float
    hidden: float  # the share of the writing
    resident_cubes: int

    def step(self, cubes: int) -> float:
        return float((cubes**_OVERLAP * self.working + self.waiting) ** (1 / _OVERLAP))

    def waves(self, count: int, steps: int) -> float:
        def together(cubes: int) -> float:
            return steps * self.step(cubes) + (cubes * self.writing + _TILE) * (1 - self.hidden)

        rounds, rest = divmod(count, self.resident_cubes)
        return (rounds and rounds * together(self.resident_cubes)) + (rest and together(rest))
