"""Blocks of panels, which a CPU's threads share evenly."""

from __future__ import annotations

import math
from typing import NamedTuple

from cubelet.ops.axes import pieces
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.codings import Decoded
from cubelet.ops.matmul.loaders.panels import PanelLoader
from cubelet.ops.matmul.parts import Parts
from cubelet.ops.matmul.pipelines.packed import PackedPipeline
from cubelet.ops.matmul.schedule import BlockListSchedule, BlockSchedule
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.writers.lines import LineWriter

_LEAST_BLOCK_SIDE = 64
_LEAST_SHARED_WORK = 3 << 18  # multiply-adds. Waking a thread and moving data to it takes as long.


class PanelDesign(NamedTuple):
    panel_rows: tuple[int, int]  # of A and of B
    largest_block: tuple[int, int, int]  # panels of A, panels of B, and depth
    order: str
    arithmetic: Arithmetic
    packs_a: bool

    @property
    def cube_dim(self) -> int:
        return self.panel_rows[1]

    def parts(self, task: Task) -> Parts:
        sources = map(Decoded.of, (task.a, task.b), task.codings)
        a, b = map(PanelLoader.of, sources, self.panel_rows)
        packs_a = self.packs_a or task.sizes[0] < a.rows
        pipeline = PackedPipeline(a, b, self.largest_block, self.arithmetic, packs_a)
        blocks = BlockListSchedule if task.is_listed else BlockSchedule
        schedule = blocks.of(task, self._block_shape(task), self.order)
        return Parts(schedule, pipeline, LineWriter.of(task))

    def _block_shape(self, task: Task) -> tuple[int, int]:
        sides, threads = self.panel_rows, task.device.multiprocessors
        panels = list(map(pieces, task.sizes, sides))
        blocks, matrices = (
            list(map(pieces, panels, self.largest_block)),
            math.prod(task.batch_shape),
        )
        if matrices * math.prod(task.sizes) < _LEAST_SHARED_WORK:
            threads = 1
        while True:
            rows, columns = (pieces(panels[n], blocks[n]) * sides[n] for n in range(2))
            count = matrices * math.prod(blocks)
            # Smaller blocks pack more often, so cut them only until each thread has an equal share.
            if -count % threads <= count // 16 or max(rows, columns) <= _LEAST_BLOCK_SIDE:
                return rows, columns
            blocks[columns > rows] += 1
