"""Estimates a variant's time, in clocks. The constants were fitted on an H100.

They were fitted to rank variants, so they are not measurements of the hardware.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.implicit import Implicit
from cubelet.ops.matmul.problem import Problem, is_k_major, remembered

# Bytes that each multiprocessor moves in a clock.
_FROM_MEMORY = 16.8
_FROM_IDLE_CACHE, _FROM_BUSY_CACHE = 900, 130
_WRITTEN_IN_BOXES, _WRITTEN_IN_LINES = 85, 25
_JOINED = 12.7
# Clocks.
_LAUNCH, _CLUSTER, _TILE, _SLICE = 6750, 2260, 470, 100
_HIDDEN_SHARE = 0.6  # of the writing, where consumers take turns
_SKEWED_LOADS = 4.4  # the extra cost of rows that do not start on a sector
_OVERLAP = 1.5  # the norm that joins a stage's arithmetic, loads and latency


class Speeds(NamedTuple):
    """Of one multiprocessor."""

    stage_clocks: float  # of arithmetic
    stage_latency: float  # the least clocks between a cube's stages
    resident_cubes: int = 1
    start_clocks: float = 0
    writes_boxes: bool = False
    hides_writing: bool = False
    repacked_bytes: int = 0


def clocks(problem: Problem, variant: Any, slices: int, speeds: Speeds) -> float:
    (m, n, k), (rows, columns, depth), cluster = problem.sizes, variant.tile, variant.cluster
    processors, size, (a_skew, b_skew), out_size, memory = _facts(problem)
    tiles = problem.batch_size * pieces(m, rows * cluster) * cluster * pieces(n, columns)
    steps = max(pieces(pieces(k, depth), slices), 1)
    rows, columns = min(rows, m), min(columns, n)
    loaded = (rows * (1 + a_skew) + columns * (1 + b_skew / cluster)) * depth * size
    in_use = min(tiles * slices / processors, 1)
    loading = loaded * ((1 - in_use) / _FROM_IDLE_CACHE + in_use / _FROM_BUSY_CACHE)
    if slices > 1:
        out_size = problem.accumulator.itemsize
    is_boxed = speeds.writes_boxes and slices == 1
    writing = rows * columns * out_size / (_WRITTEN_IN_BOXES if is_boxed else _WRITTEN_IN_LINES)
    hidden = _HIDDEN_SHARE * speeds.hides_writing

    def together(cubes: int) -> float:
        parts = cubes * speeds.stage_clocks, cubes * loading, speeds.stage_latency
        step: float = sum(part**_OVERLAP for part in parts) ** (1 / _OVERLAP)
        return steps * step + (cubes * writing + _TILE) * (1 - hidden) if cubes else 0

    rounds, rest = divmod(pieces(tiles * slices, processors), speeds.resident_cubes)
    busy = rounds * together(speeds.resident_cubes) + together(rest) + (writing + _TILE) * hidden
    total = math.hypot(busy, memory) + speeds.start_clocks + _CLUSTER * (cluster > 1)
    if slices > 1:
        partial_bytes = problem.batch_size * m * n * out_size
        total += _LAUNCH + slices * (_SLICE + partial_bytes / (processors * _JOINED))
    if speeds.repacked_bytes:
        total += 2 * (_LAUNCH + speeds.repacked_bytes / (processors * _FROM_MEMORY))
    return float(total)


@remembered
def _facts(problem: Problem) -> tuple[int, int, list[float], int, float]:
    """Multiprocessors, an element's bytes, skews, a result's bytes, and clocks for memory."""
    (m, n, _), processors, size = (
        problem.sizes,
        problem.device.multiprocessors,
        problem.a.dtype.itemsize,
    )
    out_size = sum(out.dtype.itemsize for out in problem.outs)
    moved = sum(_read_bytes(x, problem.batch_size) for x in (problem.a, problem.b))
    moved += problem.batch_size * m * n * out_size
    skews = [_skew(lists.members(operand)[0]) for operand in (problem.a, problem.b)]
    return processors, size, skews, out_size, moved / (processors * _FROM_MEMORY)


def _read_bytes(operand: Any, batch_size: int) -> int:
    count: int = batch_size * math.prod(operand.shape[-2:])
    if isinstance(operand, Implicit):  # which may hold an element many times
        count = min(count, operand.tensor.size)
    return count * int(operand.dtype.itemsize)


def _skew(operand: cl.Array) -> float:
    pitch = operand.strides[-2 if is_k_major(operand) else -1] * operand.dtype.itemsize
    return _SKEWED_LOADS * {16: 1, 32: 0.3, 64: 0.3}.get(math.gcd(pitch, 128), 0)  # or repacked
