"""Hopper's sparse group MMA (`wgmma.mma_async.sp`), in the pipeline of the dense one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.algorithms.costs import Speeds
from cubelet.ops.matmul.algorithms.groups import GroupFamily, b_bytes
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.designs import Design
from cubelet.ops.matmul.designs.groups import GroupDesign
from cubelet.ops.matmul.loaders import boxes
from cubelet.ops.matmul.loaders.boxes import SWIZZLE_BYTES, Boxes
from cubelet.ops.matmul.pipelines.specialised import SpecialisedPipeline
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.sparse.stages import SparseLayout, SparseStage, selector
from cubelet.ops.matmul.sparse.weights import BLOCK_DEPTH, BLOCK_ROWS, BLOCK_WORDS
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.groups import GroupTile
from cubelet.ops.records import record

hw = cl.hardware

_VALUE_BYTES = SWIZZLE_BYTES // 2  # of a stage's row
_STEPS = 2  # instructions in a stage
_FEW_COLUMNS = (128, 8), (64, 8)


def _layout(rows: int, dtype: cl.DType) -> SparseLayout:
    depth = _VALUE_BYTES // dtype.itemsize
    return SparseLayout(hw.SharedLayout(rows, depth, dtype, swizzle_bytes=_VALUE_BYTES))


class SparseGroupFamily(GroupFamily):
    settings = "tile", "stages", "cluster", "order"

    def variants(self, problem: Problem) -> Iterator[Variant]:
        yield from (x for x in super().variants(problem) if x.cluster_columns == 1)
        for tile in _FEW_COLUMNS:  # a few tokens are B's rows here
            yield Variant((*tile, boxes.box_side(problem.a.dtype)))

    def stage_bytes(self, problem: Problem, variant: Variant) -> int:
        return _layout(variant.tile[0], problem.a.dtype).bytes + b_bytes(problem, variant)

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        """An instruction is twice as deep, and so waits for its operands from shared memory."""
        rows, columns, _ = variant.tile
        clocks = rows * (0.2 + max(0.0185 * columns, 0.0156 * columns + 0.6))
        return super().speeds(problem, variant)._replace(stage_clocks=clocks)

    def design(self, problem: Problem, variant: Variant) -> Design:
        dense: Any = super().design(problem, variant)
        return _SparseDesign(*dense)


class _SparseDesign(GroupDesign):
    __slots__ = ()

    def pipeline(self, task: Task) -> SpecialisedPipeline:
        layout = _layout(self.tile_shape[0], task.a.values.dtype)
        a: Any = _SparseLoader(
            _boxes(task.a.values, layout.values.stored_shape, _VALUE_BYTES),
            _boxes(task.a.metadata, layout.metadata_shape, 0),
            layout,
        )
        rest = self.arithmetic, (None, None), self.stages, self.consumers, self.takes_turns
        return _SparsePipeline(a, self.loader(task, 1), *rest)


def _boxes(matrices: cl.Array, box: tuple[int, int], swizzle_bytes: int) -> Boxes:
    stored, axes = operands.without_repeats(matrices, matrices.ndim - 2)
    return Boxes(hw.TensorMap(stored, (*[1] * len(axes), *box), swizzle_bytes), axes, box[0])


@record
class _SparseLoader:
    """What the pipeline asks of a `BoxLoader`."""

    boxes: Boxes
    metadata: Boxes
    layout: cl.Const[SparseLayout]

    @property
    def rows(self) -> int:
        return self.layout.values.rows

    @property
    def depth(self) -> int:
        return 2 * self.layout.values.depth

    @property
    def bytes(self) -> int:
        return self.layout.bytes

    def at(self, batch: tuple[Any, ...]) -> _SparseLoader:
        return self

    def load(
        self, stage: SparseStage, batch: tuple[Any, ...], first_row: Any, k: Any, full: Any
    ) -> None:
        self.boxes.load(stage.values.box(), (batch, first_row, k // 2), full, False)
        corner = first_row // BLOCK_ROWS, k // BLOCK_DEPTH * BLOCK_WORDS
        self.metadata.load(stage.metadata, (batch, *corner), full, False)


class _SparsePipeline(SpecialisedPipeline):
    def _tile(self, group: Any, top: Any, rows: int) -> GroupTile:
        kind = _PromotingSparseTile if self.arithmetic.promotes else _SparseTile
        return kind(group, top, rows, self.b.rows, self.arithmetic.accumulator)


class _SparseTile(GroupTile):
    """The next stage's metadata takes the same registers, so a stage's MMAs are waited for."""

    leaves_mmas_running = False

    def multiply(self, a: Any, b: hw.SharedTile, is_first: Any, at: Any = None) -> None:
        lefts = [self._lefts(a, number) for number in range(len(self.blocks))]
        hw.mma_fence()
        for step in range(_STEPS):
            for block, left in zip(self.blocks, lefts, strict=True):
                _start(block, left[step], b, step, step > 0 or is_first == 0)
        hw.mma_commit()
        hw.mma_wait(0)

    def _lefts(self, a: SparseStage, block: int) -> list[tuple[Any, Any, int]]:
        """For each step: a descriptor, a word of metadata, and its selector."""
        top, depth = self.top + block * boxes.BLOCK_ROWS, a.values.layout.depth
        own = top + cl.PLANE_POS % (boxes.BLOCK_ROWS // BLOCK_ROWS) * BLOCK_ROWS
        ks = range(0, _STEPS * depth, depth)
        words = {k // BLOCK_DEPTH: a.word(own, k) for k in ks if not selector(k)}
        return [
            (a.values.descriptor(top, step), words[k // BLOCK_DEPTH], selector(k))
            for step, k in enumerate(ks)
        ]


class _PromotingSparseTile(_SparseTile):
    """Each stage's MMAs start a new sum, which ordinary instructions then add."""

    def __init__(self, group: Any, top: Any, rows: int, columns: int, dtype: cl.DType) -> None:
        super().__init__(group, top, rows, columns, dtype)
        self.partial = hw.Accumulator(columns, dtype)

    def begin(self, place: Any) -> None:
        for block in self.blocks:
            for n in range(len(block)):
                block[n] = 0

    def multiply(self, a: Any, b: hw.SharedTile, is_first: Any, at: Any = None) -> None:
        lefts = [self._lefts(a, number) for number in range(len(self.blocks))]
        for block, left in zip(self.blocks, lefts, strict=True):
            hw.mma_fence()
            for step in range(_STEPS):
                _start(self.partial, left[step], b, step, step > 0)
            hw.mma_commit()
            hw.mma_wait(0)
            for n in range(len(block)):
                block[n] += self.partial[n]


def _start(sums: hw.Accumulator, left: Any, b: hw.SharedTile, step: int, adds: Any) -> None:
    descriptor, word, half = left
    right = b.descriptor(0, 2 * step)
    hw.group_mma(sums, descriptor, right, accumulate=adds, metadata=word, selector=half)
