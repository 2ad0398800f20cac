"""The parts of each kernel, for one task."""

from __future__ import annotations

from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul import repacking
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.codings import Blocks
from cubelet.ops.matmul.loaders.boxes import array_obstacle
from cubelet.ops.matmul.parts import Parts
from cubelet.ops.matmul.pipelines.copying import CopyLoader
from cubelet.ops.matmul.schedule import Schedule
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.weights.groups import PanelBoxLoader, WeightPipeline
from cubelet.ops.matmul.weights.planes import PlaneWeightPipeline
from cubelet.ops.matmul.weights.vectors import FewVectorsPipeline
from cubelet.ops.matmul.writers.lines import LineWriter

_PLANE_DIM = 32


class FewVectorsDesign(NamedTuple):
    """The weights are A."""

    shape: tuple[int, ...]
    order: str
    planes: tuple[int, int]
    folds: int

    @property
    def cube_dim(self) -> int:
        return self.planes[0] * self.planes[1] * _PLANE_DIM

    def parts(self, task: Task) -> Parts:
        weights, vectors = (_in_lines(x).view(cl.u32) for x in (task.a, task.b))
        blocks, types = Blocks.of(task.codings[0]), (task.a.dtype, task.b.dtype)
        pipeline = FewVectorsPipeline(
            weights, vectors, blocks, types, self.shape, self.planes, self.folds
        )
        schedule = Schedule.of(task, (self.shape[0], self.shape[1]), self.order)
        return Parts(schedule, pipeline, LineWriter.of(task))


class GroupWeightDesign(NamedTuple):
    """The weights are B."""

    shape: tuple[int, ...]
    order: str
    arithmetic: Arithmetic
    stages: int
    consumers: int

    @property
    def cube_dim(self) -> int:
        return (1 + self.consumers) * cl.hardware.GROUP_DIM

    def parts(self, task: Task) -> Parts:
        (rows, columns, depth), narrow = self.shape, task.b.dtype
        by_planes, weights = self.consumers > 2, _in_boxes(task.b.view(cl.u8))
        b: Any = PanelBoxLoader.of(weights, columns, depth, not by_planes, narrow.lanes)
        if isinstance(task.a, cl.Array):
            a: Any = PanelBoxLoader.of(_in_boxes(task.a), rows, depth, by_planes)
        else:
            a = CopyLoader.of(task.a, rows, depth)
        kind = PlaneWeightPipeline if by_planes else WeightPipeline
        pipeline = kind(
            a,
            b,
            self.arithmetic,
            (),
            self.stages,
            self.consumers,
            False,
            narrow,
            Blocks.of(task.codings[1]),
        )
        return Parts(Schedule.of(task, (rows, columns), self.order), pipeline, LineWriter.of(task))


def _in_lines(operand: Any) -> Any:
    is_fit = not isinstance(operand, cl.Array) or operands.has_whole_lines(operand, -1)
    return operand if is_fit else repacking.repacked(operand, k_major=True)


def _in_boxes(operand: cl.Array) -> cl.Array:
    return repacking.repacked(operand, k_major=True) if array_obstacle(operand) else operand
