"""Blocks of a matrix's rows, which a CPU's threads share evenly, by a few vectors."""

from __future__ import annotations

import math
from typing import NamedTuple

import cubelet as cl
from cubelet.ops.axes import pieces, rounded_up
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.codings import Decoded
from cubelet.ops.matmul.loaders.panels import PanelLoader
from cubelet.ops.matmul.loaders.rows import RowLoader
from cubelet.ops.matmul.parts import Parts, Scheduler
from cubelet.ops.matmul.pipelines.unpacked import AxpyPipeline, DotPipeline
from cubelet.ops.matmul.schedule import BlockListSchedule, BlockSchedule
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.writers.lines import LineWriter

_LEAST_SHARED_PRODUCTS = 1 << 16  # fewer are over before another thread wakes


class DotDesign(NamedTuple):
    shape: tuple[int, ...]
    cube_dim: int
    rows_at_once: int
    loads: int  # by a unit, from a row, in a step
    arithmetic: Arithmetic

    def parts(self, task: Task) -> Parts:
        matrix = RowLoader.of(task.a, task.codings[0], self.loads)
        if self.shape[1] == 1 and self.arithmetic.staged is cl.f32:  # then decoding is the cost
            matrix = matrix.raised(self.cube_dim)
        vectors = lists.as_argument(Decoded.of(task.b, task.codings[1]))
        pipeline = DotPipeline(matrix, vectors, self.shape, self.rows_at_once, self.arithmetic)
        return Parts(_schedule(task, self.shape, self.cube_dim), pipeline, LineWriter.of(task))


class AxpyDesign(NamedTuple):
    shape: tuple[int, ...]
    cube_dim: int
    runs: int
    arithmetic: Arithmetic

    def parts(self, task: Task) -> Parts:
        matrix, vectors = map(Decoded.of, (task.a, task.b), task.codings)
        loaders = lists.as_argument(matrix), PanelLoader.of(vectors, self.shape[1])
        pipeline = AxpyPipeline(*loaders, self.shape, self.runs, self.arithmetic)
        return Parts(_schedule(task, self.shape, self.cube_dim), pipeline, LineWriter.of(task))


def _schedule(task: Task, shape: tuple[int, ...], grain: int) -> Scheduler:
    """Blocks side by side go in turn, so that the later ones find the matrix in the cache."""
    (m, n, k), batch = task.sizes, math.prod(task.batch_shape)
    blocks = pieces(m, shape[0])
    if (threads := task.device.multiprocessors) > 1 and m * n * k >= _LEAST_SHARED_PRODUCTS:
        blocks = rounded_up(blocks, pieces(threads, batch * pieces(n, shape[1])))
    kind = BlockListSchedule if task.is_listed else BlockSchedule
    return kind.of(task, (rounded_up(pieces(m, blocks), grain), shape[1]), "rows")
