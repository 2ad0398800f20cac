"""Units that read lines into stages."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple, cast

import cubelet as cl
from cubelet.ops.matmul import repacking
from cubelet.ops.matmul.codings import Decoded, Scales
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.lists import is_k_major
from cubelet.ops.matmul.loaders.lines import LineLoader
from cubelet.ops.matmul.loaders.stages import LINE_BYTES, Sharing
from cubelet.ops.matmul.parts import Parts, Pipeline, Tiling
from cubelet.ops.matmul.pipelines.asynchronous import AsynchronousPipeline
from cubelet.ops.matmul.pipelines.staged import AheadPipeline, LoadingPlanesPipeline, StagedPipeline
from cubelet.ops.matmul.schedule import schedule_of
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.fragments import FragmentTiling
from cubelet.ops.matmul.tiles.instructions import InstructionTiling
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.matmul.writers.chains import StagedChain
from cubelet.ops.matmul.writers.lines import LineWriter

hw = cl.hardware


class Feed(NamedTuple):
    """How one operand reaches its stages."""

    layouts: tuple[hw.SharedLayout, hw.SharedLayout]  # unless it is K-major, and if it is
    sharing: Sharing
    repacks: bool  # if its lines are narrow, or for bytes if they do not run along K


class TiledDesign(NamedTuple):
    """Operands pass through registers."""

    tiling: Tiling
    order: str
    stages: tuple[int, int]
    feeds: tuple[Feed, ...]  # of A, of B, and of a second product's B
    cube_dim: int

    def parts(self, task: Task) -> Parts:
        a, b = (self._loader(task, n, self.feeds[n]) for n in range(2))
        writer: Writer = self._chain(task, task.then) if task.then else LineWriter.of(task)
        rows, columns, _ = self.tiling.shape
        schedule = schedule_of(task, (rows, columns), self.order)
        return Parts(schedule, self._pipeline(task, a, b), writer)

    def _pipeline(self, task: Task, a: LineLoader, b: LineLoader) -> Pipeline[Writer]:
        return StagedPipeline(a, b, self.tiling, self.stages)

    def _loader(self, task: Task, operand: int, feed: Feed) -> LineLoader:
        """For A (0) or B (1)."""
        source = Decoded.of((task.a, task.b)[operand], task.codings[operand])
        if isinstance(source, cl.Array) and feed.repacks:
            source = _aligned(source, k_major=source.dtype.itemsize == 1)
        layout = feed.layouts[is_k_major(source)]
        return LineLoader.of(source, layout, feed.sharing, self.tiling.widest_line)

    def _chain(self, task: Task, then: Task) -> StagedChain:
        return StagedChain(
            Epilogue.of(task),
            (task.sizes[1], then.sizes[1]),
            LineWriter.of(then),
            TiledDesign._loader(self, then, 1, self.feeds[2]),
            self.feeds[0].layouts[True],
            self.tiling,
        )


class LoadingPlanesDesign(TiledDesign):
    __slots__ = ()

    def _pipeline(self, task: Task, a: LineLoader, b: LineLoader) -> Pipeline[Writer]:
        return LoadingPlanesPipeline(a, b, self.tiling)


class AheadDesign(TiledDesign):
    __slots__ = ()

    def _pipeline(self, task: Task, a: LineLoader, b: LineLoader) -> Pipeline[Writer]:
        return AheadPipeline(a, b, cast(FragmentTiling, self.tiling))


class RingDesign(TiledDesign):
    """Operands go straight to a ring of stages, by asynchronous copies."""

    __slots__ = ()

    def _pipeline(self, task: Task, a: LineLoader, b: LineLoader) -> Pipeline[Writer]:
        tiling = cast(InstructionTiling, self.tiling)
        scales = *task.scales(in_loop=True), Scales.zeros_of(task.codings[1])
        return AsynchronousPipeline(a, b, tiling, self.stages[0], scales if any(scales) else None)

    def _loader(self, task: Task, operand: int, feed: Feed) -> LineLoader:
        source, lanes, b_size = (task.a, task.b)[operand], 1, task.b.dtype.itemsize
        if operand and b_size < task.a.dtype.itemsize:  # weights, which are staged as bytes
            source, lanes = source.view(cl.u8), source.dtype.lanes
        if feed.repacks:
            source = _aligned(source, k_major=b_size == 1)
        layout = feed.layouts[is_k_major(source)]
        loader = LineLoader.of(source, layout, feed.sharing, LINE_BYTES, as_words=False)
        return loader if lanes == 1 else replace(loader, lanes=lanes)


def _aligned(operand: Any, k_major: bool) -> cl.Array:
    """With wide lines; and with `k_major`, along K."""
    is_fit = repacking.has_wide_lines(operand) and (is_k_major(operand) or not k_major)
    return operand if is_fit else repacking.repacked(operand, k_major)
