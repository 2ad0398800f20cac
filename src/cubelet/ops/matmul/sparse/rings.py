"""Ampere's sparse instruction (`mma.sp`), in the ring of asynchronous copies of the dense one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.algorithms.rings import RingFamily
from cubelet.ops.matmul.codings import TileScales
from cubelet.ops.matmul.designs.tiled import Feed, RingDesign, TiledDesign
from cubelet.ops.matmul.loaders.lines import LineLoader, LineReader
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.sparse.stages import SparseLayout, SparseStage, selector
from cubelet.ops.matmul.sparse.weights import BLOCK_DEPTH, BLOCK_ROWS, BLOCK_WORDS
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.instructions import InstructionTile, InstructionTiling, Shares
from cubelet.ops.records import record

hw = cl.hardware

_DEPTH_BYTES = 128
_DEPTHS = 64, 128  # which divide the K that is stored
_LINE_WORDS = LINE_BYTES // 4
_TILES_AND_PLANES = [
    ((256, 128), (4, 2)), ((128, 128), (2, 2)), ((128, 64), (2, 2)), ((64, 64), (2, 2)),
    ((64, 16), (4, 1)),
]  # fmt: skip


def _instruction(problem: Problem) -> Any:
    return hw.find_instruction(problem.target, *problem.arithmetic.unit_types, sparse=True)


class SparseRingFamily(RingFamily):
    def product(self, problem: Problem) -> tuple[int, int, int] | None:
        return (instruction := _instruction(problem)) and instruction.shape  # type: ignore[no-any-return]

    def variants(self, problem: Problem) -> Iterator[Variant]:
        for tile, planes in _TILES_AND_PLANES:
            yield Variant((*tile, _DEPTH_BYTES // problem.a.dtype.itemsize), planes)

    def tiling(self, problem: Problem, variant: Variant) -> InstructionTiling:
        found = _instruction(problem)
        return _SparseTiling(variant.tile, variant.planes, problem.arithmetic, found.shape, found)

    def tiling_flaw(self, problem: Problem, variant: Variant) -> str | None:
        if variant.tile[2] not in _DEPTHS:
            return f"a sparse stage has a K of {' or '.join(map(str, _DEPTHS))}"
        return super().tiling_flaw(problem, variant)

    def product_clocks(self, problem: Problem, variant: Variant) -> float:
        return 0.6 * super().product_clocks(problem, variant)

    def design(self, problem: Problem, variant: Variant) -> TiledDesign:
        return _SparseDesign(*super().design(problem, variant))


class _SparseDesign(RingDesign):
    __slots__ = ()

    def _loader(self, task: Task, operand: int, feed: Feed) -> Any:
        if operand:
            return super()._loader(task, operand, feed)
        layout: Any = feed.layouts[True]
        values = LineLoader.of(task.a.values, layout.values, feed.sharing, LINE_BYTES, False)
        return _SparseLoader(replace(values, lanes=2), task.a.metadata, layout)


@record
class _SparseLoader:
    """What the pipeline asks of a `LineLoader`."""

    values: LineLoader
    metadata: Any
    layout: cl.Const[SparseLayout]

    def reader(self, batch: tuple[Any, ...], first_row: Any) -> _SparseReader:
        lines = self.metadata[(*batch, ...)].lines(_LINE_WORDS)
        return _SparseReader(self.values.reader(batch, first_row), lines, first_row // BLOCK_ROWS)


@record
class _SparseReader:
    values: LineReader
    metadata: Any
    first_block: Any

    @cl.func
    def copy(self, stage: SparseStage, k: Any, where: Any = None) -> None:
        self.values.copy(stage.values, k, where)
        places, first = stage.metadata.lines(_LINE_WORDS), k // BLOCK_DEPTH * BLOCK_WORDS
        for start in cl.unroll(range(0, places.size, cl.CUBE_DIM)):
            block, line = divmod(start + cl.UNIT_POS, places.shape[1])
            if block < places.shape[0]:
                index = self.first_block + block, first // _LINE_WORDS + line
                hw.copy_async(places, (block, line), self.metadata, index)


@dataclass(frozen=True)
class _SparseTiling(InstructionTiling):
    def layout(self, operand: int, is_k_major: bool, target: cl.Target) -> Any:
        if operand:
            return super().layout(operand, is_k_major, target)
        rows, depth = self.shape[0], self.shape[2] // 2
        return SparseLayout(hw.SharedLayout.for_planes(rows, depth, self.staged(0), True, target))

    def tile(self, scales: TileScales | None = None) -> InstructionTile:
        return _SparseTile(self, scales)


class _SparseTile(InstructionTile):
    """A share of A is its words of values, a word of metadata, and the selector of that."""

    def shares(self, stage: Any, operand: int, k: int) -> Shares:
        if operand:
            return super().shares(stage, operand, k)
        top = self.tiling.corner()[0]
        return [
            [values, stage.word(top + n * BLOCK_ROWS, k), selector(k)]
            for n, values in enumerate(super().shares(stage.values, operand, k // 2))
        ]

    def pieces(self, share: list[Any], operand: int) -> Any:
        return [share]

    def mma(self, a: Any, b: Any, sums: list[Any]) -> list[Any]:
        values, word, half = a
        return hw.mma(self.tiling.instruction, values, b, sums, metadata=word, selector=half)
