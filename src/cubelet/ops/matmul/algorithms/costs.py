"""Estimates a variant's time, in clocks. The constants were fitted on an H100."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from cubelet.ops.axes import pieces
from cubelet.ops.matmul.problem import Problem

# For each multiprocessor.
_MEMORY_BYTES_PER_CLOCK = 11.5
_CACHE_BYTES_PER_CLOCK = 40
_WRITTEN_BYTES_PER_CLOCK = 32
_LAUNCH_CLOCKS = 4000
_TILE_CLOCKS = 300


class Speeds(NamedTuple):
    """Of one multiprocessor."""

    products_per_clock: float
    stage_latency: float  # the least clocks between a cube's stages
    resident_cubes: int = 1
    hides_writing: bool = False
    repacked_bytes: int = 0


def clocks(problem: Problem, variant: Any, speeds: Speeds) -> float:
    (m, n, k), (rows, columns, depth) = problem.sizes, variant.tile
    size, slices, cluster = problem.a.dtype.itemsize, variant.split_k, variant.cluster
    processors, out_size = problem.device.multiprocessors, problem.outs[0].dtype.itemsize
    tiles = problem.batch_size * pieces(m, rows * cluster) * cluster * pieces(n, columns)
    turns, steps = pieces(tiles * slices, processors), max(pieces(pieces(k, depth), slices), 1)
    step = max(
        rows * columns * depth / speeds.products_per_clock,
        (min(rows, m) + min(columns, n) / cluster) * depth * size / _CACHE_BYTES_PER_CLOCK,
        speeds.stage_latency / min(turns, speeds.resident_cubes),
    )
    written_size = out_size if slices == 1 else problem.accumulator.itemsize
    writing = _TILE_CLOCKS + rows * columns * written_size / _WRITTEN_BYTES_PER_CLOCK
    busy = turns * steps * step + writing * (1 if speeds.hides_writing else turns)
    rate = processors * _MEMORY_BYTES_PER_CLOCK
    moved = problem.batch_size * ((m + n) * k * size + m * n * out_size)
    total = math.hypot(busy**2, (moved / rate) ** 2) ** 0.5
    if slices > 1:
        total += _LAUNCH_CLOCKS + problem.batch_size * m * n * slices * written_size / rate
    if speeds.repacked_bytes:
        total += 2 * _LAUNCH_CLOCKS + 2 * speeds.repacked_bytes / rate
    return float(total)
