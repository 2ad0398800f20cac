"""Boxes for the copy engine (TMA), and consumer groups for group MMA (`wgmma`)."""

from __future__ import annotations

from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul import repacking
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.loaders.boxes import CHAINED_COLUMNS, Boxes, BoxLoader, box_side
from cubelet.ops.matmul.parts import GroupWriter, Parts
from cubelet.ops.matmul.pipelines.copying import CopyLoader
from cubelet.ops.matmul.pipelines.specialised import SpecialisedPipeline
from cubelet.ops.matmul.schedule import schedule_of
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.writers.boxes import GroupBoxWriter
from cubelet.ops.matmul.writers.lines import LineWriter


class Chain(NamedTuple):
    """Of a second product."""

    boxes: tuple[int, int]  # of its B, along N and K
    group_rows: int
    repacks: bool


class GroupDesign(NamedTuple):
    tile_shape: tuple[int, int]
    order: str
    cluster: int
    arithmetic: Arithmetic
    stages: int
    consumers: int
    takes_turns: bool
    repacks: tuple[bool, bool]  # A and B
    chain: Chain | None

    @property
    def cube_dim(self) -> int:
        return (1 + self.consumers) * cl.hardware.GROUP_DIM

    def parts(self, task: Task) -> Parts:
        pipeline, columns = self.pipeline(task), self.tile_shape[1]
        writer = _chain_writer(task, self.chain) if self.chain else _writer(task, columns)
        return Parts(schedule_of(task, self.tile_shape, self.order, self.cluster), pipeline, writer)

    def pipeline(self, task: Task) -> SpecialisedPipeline:
        (rows, columns), precision = self.tile_shape, self.arithmetic.precision
        return SpecialisedPipeline(
            loader(task.a, self.repacks[0], precision, rows),
            loader(task.b, self.repacks[1], precision, columns, self.cluster),
            self.arithmetic,
            task.scales(in_loop=True),
            self.stages,
            self.consumers,
            self.takes_turns,
        )


def loader(operand: Any, repacks: bool, precision: str, rows: int, shares: int = 1) -> Any:
    if getattr(operand, "form", None) in ("list", "gathered"):
        return CopyLoader.of(operand, rows, box_side(operand.dtype))
    if repacks:
        operand = repacking.repacked(operand, k_major=operand.dtype.itemsize != 2)
    if precision == "tf32":
        operand = operand.view(cl.tf32)  # which the copy engine then rounds
    if precision != "tf32x3":
        return BoxLoader.of(operand, rows, shares)
    remainders = Boxes.of(repacking.tf32_remainder(operand), rows // shares)
    return BoxLoader.of(operand, rows, shares, remainders)


def _writer(task: Task, columns: int) -> GroupWriter:
    return GroupBoxWriter.of(task) if GroupBoxWriter.takes(task, columns) else LineWriter.of(task)


def _chain_writer(task: Task, chain: Chain) -> GroupWriter:
    from cubelet.ops.matmul.writers.chains import GroupChain  # which few programs need

    then = task.then
    assert then is not None
    return GroupChain(
        Epilogue.of(task),
        (task.sizes[1], then.sizes[1]),
        _writer(then, CHAINED_COLUMNS),
        loader(then.b, chain.repacks, then.arithmetic.precision, CHAINED_COLUMNS),
        chain.boxes,
        chain.group_rows,
    )
