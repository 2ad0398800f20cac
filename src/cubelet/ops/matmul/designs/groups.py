"""Boxes for the copy engine (TMA), and consumer groups for group MMA (`wgmma`)."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul import repacking
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.loaders.boxes import (
    BLOCK_ROWS,
    CHAINED_COLUMNS,
    SWIZZLE_BYTES,
    Boxes,
    BoxLoader,
    box_side,
)
from cubelet.ops.matmul.parts import GroupWriter, Parts
from cubelet.ops.matmul.pipelines.copying import CopyLoader
from cubelet.ops.matmul.pipelines.specialised import SpecialisedPipeline
from cubelet.ops.matmul.result_boxes import result_box_starts
from cubelet.ops.matmul.schedule import schedule_of
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.writers.boxes import GroupBoxWriter, HeldBoxes
from cubelet.ops.matmul.writers.lines import LineWriter


class Chain(NamedTuple):
    """Of a second product."""

    boxes: tuple[int, int]  # of its B, along N and K
    group_rows: int
    repacks: bool


class GroupDesign(NamedTuple):
    tile_shape: tuple[int, int]
    order: str
    cluster: tuple[int, int]  # its cubes, along M and N
    arithmetic: Arithmetic
    stages: int
    consumers: int
    takes_turns: bool
    repacks: tuple[bool, bool]  # A and B
    chain: Chain | None
    result_row_bytes: int  # of a box, or 0 if units store their own results
    streams: tuple[int, int]  # whether A and B are read only once, and so are evicted first
    held_boxes: int = 0  # the last of a tile's results, which wait for the next tile to begin

    @property
    def cube_dim(self) -> int:
        return (1 + self.consumers) * cl.hardware.GROUP_DIM

    def parts(self, task: Task) -> Parts:
        pipeline, row_bytes = self.pipeline(task), self.result_row_bytes
        if self.chain:
            writer = _chain_writer(task, self.chain)
        else:
            writer = _writer(task, row_bytes, self._holding(task) if self.held_boxes else None)
        return Parts(schedule_of(task, self.tile_shape, self.order, self.cluster), pipeline, writer)

    def _holding(self, task: Task) -> HeldBoxes:
        side = self.result_row_bytes // task.outs[0].dtype.itemsize
        tops = range(0, self.tile_shape[0] // self.consumers, BLOCK_ROWS)
        corners = tuple(itertools.product(tops, result_box_starts(self.tile_shape[1], side)))
        first = len(corners) - self.held_boxes
        return HeldBoxes(first, corners[first:], len(task.batch_shape))

    def pipeline(self, task: Task) -> SpecialisedPipeline:
        return SpecialisedPipeline(
            self.loader(task, 0),
            self.loader(task, 1),
            self.arithmetic,
            task.scales(in_loop=True),
            self.stages,
            self.consumers,
            self.takes_turns,
        )

    def loader(self, task: Task, operand: int) -> Any:
        """For A (0), which cubes that lie side by side share; or for B (1)."""
        sharing = (self.cluster[0], 1) if operand else self.cluster[::-1]
        source, rows = (task.a, task.b)[operand], self.tile_shape[operand]
        if getattr(source, "form", None) in ("list", "gathered"):
            return CopyLoader.of(source, rows, box_side(source.dtype))
        source = _prepared(source, self.repacks[operand], self.arithmetic.precision)
        made = BoxLoader.of(source, rows, *sharing)
        if self.arithmetic.precision == "tf32x3":
            remainders = Boxes.of(repacking.tf32_remainder(source), made.boxes.rows)
            made = replace(made, remainders=remainders)
        elif not operand and self.consumers == 1:
            made = made.shortened(source)
        return replace(made, boxes=replace(made.boxes, evicts_first=self.streams[operand]))


def _prepared(operand: Any, repacks: bool, precision: str) -> Any:
    if repacks:
        operand = repacking.repacked(operand, k_major=operand.dtype.itemsize != 2)
    return operand.view(cl.tf32) if precision == "tf32" else operand  # the copy engine rounds it


def _writer(task: Task, row_bytes: int, holding: HeldBoxes | None = None) -> GroupWriter:
    return GroupBoxWriter.of(task, row_bytes, holding) or LineWriter.of(task)


def _chain_writer(task: Task, chain: Chain) -> GroupWriter:
    from cubelet.ops.matmul.writers.chains import GroupChain  # which few programs need

    then = task.then
    assert then is not None
    return GroupChain(
        Epilogue.of(task),
        (task.sizes[1], then.sizes[1]),
        _writer(then, SWIZZLE_BYTES),
        BoxLoader.of(_prepared(then.b, chain.repacks, then.arithmetic.precision), CHAINED_COLUMNS),
        chain.boxes,
        chain.group_rows,
    )
