"""A matrix that is read once, by a few vectors."""

from __future__ import annotations

from typing import NamedTuple

import cubelet as cl
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.loaders.lines import LineLoader
from cubelet.ops.matmul.loaders.stages import Sharing
from cubelet.ops.matmul.parts import Parts
from cubelet.ops.matmul.pipelines.direct import DirectPipeline
from cubelet.ops.matmul.schedule import schedule_of
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.writers.lines import LineWriter

hw = cl.hardware


class VectorDesign(NamedTuple):
    tile_shape: tuple[int, int]
    order: str
    arithmetic: Arithmetic
    stage: hw.SharedLayout
    sharing: Sharing
    widest_line: int

    @property
    def cube_dim(self) -> int:
        return self.sharing.units

    def parts(self, task: Task) -> Parts:
        # The vectors are read in A's lines, and only A may have been padded to whole ones.
        bits = self.widest_line | (task.b.shape[-1] if self.stage.is_k_major else 0)
        a = LineLoader.of(task.a, self.stage, self.sharing, bits & -bits)
        pipeline = DirectPipeline(a, lists.as_argument(task.b), self.tile_shape[1], self.arithmetic)
        return Parts(schedule_of(task, self.tile_shape, self.order), pipeline, LineWriter.of(task))
