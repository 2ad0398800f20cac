"""The CPU's algorithm."""

from __future__ import annotations

import math

from cubelet.ops.axes import pieces
from cubelet.ops.matmul.algorithms.costs import Speeds
from cubelet.ops.matmul.algorithms.family import Family, Plan, Variant
from cubelet.ops.matmul.codings import Decoded
from cubelet.ops.matmul.loaders.panels import PanelLoader
from cubelet.ops.matmul.pipelines.packed import PackedPipeline
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.schedule import BlockListSchedule, BlockSchedule
from cubelet.ops.matmul.writers.lines import LineWriter

# A block's packed share of B is 384 KiB, which a core's second cache holds.
_BLOCK_ROWS, _BLOCK_ROW_BYTES, _BLOCK_DEPTH = 1032, 2048, 192
_LEAST_BLOCK_SIDE = 64
_SLICE_GRAIN = 16


class PanelFamily(Family):
    settings = ("order",)

    def obstacle(self, problem: Problem) -> str | None:
        if not problem.target.vector_registers:
            return f"the planes of {problem.target.name} are not vector registers"
        return "its tiles do not span the first product's columns" if problem.then else None

    def variants(self, problem: Problem) -> list[Variant]:
        """A quarter of the registers are left for the operands, or more where those need it."""
        target, parts = problem.target, 2 if problem.accumulator.is_complex else 1
        registers, size = target.vector_registers, max(problem.accumulator.part.itemsize, 4)
        width = 2 if registers >= 16 * parts else 1  # in registers, for each part of a row
        spare = max(registers // 4, parts * (width + 2))
        rows, columns = (registers - spare) // (parts * width), width * target.vector_bytes // size
        return [Variant((rows, columns, _SLICE_GRAIN))]

    def flaw(self, problem: Problem, variant: Variant) -> None:
        return None

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        return Speeds(variant.tile[0] * variant.tile[2], 0)  # a clock for each row of registers

    def plan(self, problem: Problem, variant: Variant) -> Plan:
        (rows, columns, _), size = variant.tile, max(problem.accumulator.itemsize, 4)
        largest = (_BLOCK_ROWS // rows, _BLOCK_ROW_BYTES // (size * columns), _BLOCK_DEPTH)
        sources = map(Decoded.of, (problem.a, problem.b), problem.codings)
        a, b = map(PanelLoader.of, sources, (rows, columns))
        pipeline = PackedPipeline(a, b, largest, problem.arithmetic)
        blocks = BlockListSchedule if problem.is_listed else BlockSchedule
        schedule = blocks.of(problem, _block_shape(problem, variant, largest), variant.order)
        return Plan(schedule, pipeline, LineWriter.of(problem), columns)


def _block_shape(problem: Problem, variant: Variant, largest: tuple[int, ...]) -> tuple[int, int]:
    panels = [pieces(problem.sizes[axis], variant.tile[axis]) for axis in range(2)]
    blocks = [pieces(count, most) for count, most in zip(panels, largest, strict=False)]
    while True:
        rows, columns = (pieces(panels[n], blocks[n]) * variant.tile[n] for n in range(2))
        count = problem.batch_size * math.prod(blocks)
        # Smaller blocks pack more often, so cut them only until every thread has an equal share.
        is_even = -count % problem.device.multiprocessors <= count // 16
        if is_even or max(rows, columns) <= _LEAST_BLOCK_SIDE:
            return rows, columns
        blocks[columns > rows] += 1
