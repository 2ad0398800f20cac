"""Hopper's algorithms: the copy engine feeds group MMAs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul import repacking
from cubelet.ops.matmul.algorithms.costs import Speeds
from cubelet.ops.matmul.algorithms.family import Family, Plan, Variant, schedule_of, shortfall
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.loaders import boxes
from cubelet.ops.matmul.loaders.boxes import (
    INSTRUCTION_BYTES,
    SWIZZLE_BYTES,
    Boxes,
    BoxLoader,
    box_side,
)
from cubelet.ops.matmul.pipelines.specialised import SpecialisedPipeline
from cubelet.ops.matmul.problem import Problem, is_k_major, remembered
from cubelet.ops.matmul.tiles.groups import BLOCK_ROWS
from cubelet.ops.matmul.writers.boxes import SHARED_BYTES_OF_A_GROUP, BoxWriter
from cubelet.ops.matmul.writers.chains import GroupChain
from cubelet.ops.matmul.writers.lines import LineWriter

hw = cl.hardware

_MOST_BATCH_AXES = boxes.MOST_AXES - 2
_MOST_STAGES = 16
_MOST_SUMS = 192  # in a unit's registers
_BARRIER_BYTES = 1024
_CHAINED_COLUMNS = 64
_SHARED_TILES = (128, 256), (256, 128), (128, 192), (128, 128), (128, 64), (128, 32), (64, 256)
_SMALL_TILES = (64, 128), (64, 64), (64, 32), (64, 16)
_NARROW_TILES = (256, 64), (256, 8)  # for results with no more columns
_TURN_TILES = (128, 128), (128, 64), (64, 256), (64, 128), (64, 64)
_FULLEST_TURN_TILE = 128, 192


@dataclass(frozen=True)
class GroupFamily(Family):
    takes_turns: bool
    settings = "tile", "stages", "cluster", "order"

    def oriented(self, problem: Problem) -> Problem:
        return problem.in_boxes or problem

    def obstacle(self, problem: Problem) -> str | None:
        if not problem.target.supports(hw.Feature.GROUP_MMA, hw.Feature.TENSOR_MAPS):
            return f"{problem.target.name} has no group MMA"
        arithmetic, types = problem.arithmetic, problem.arithmetic.unit_types
        is_plain = (problem.a.dtype, problem.b.dtype) == arithmetic.factors
        if not (is_plain and hw.has_group_mma(*types)) or types[0] is cl.f32:  # read as tf32
            return "it takes f16, bf16, tf32 or fp8 into f32, and 8-bit integers into i32"
        if any(depth % INSTRUCTION_BYTES for depth in problem.scaled_depths):
            return f"it takes scales for multiples of {INSTRUCTION_BYTES} along K"
        if self.takes_turns and _promotes(problem):
            return "one consumer alone would leave the matrix unit idle while it promotes its sums"
        if problem.then and types[0].itemsize != 2:
            return "it chains only 16-bit products"
        if problem.is_listed:
            return "a tensor map cannot describe a list of matrices"
        if len(problem.batch_shape) > _MOST_BATCH_AXES:
            return f"it takes at most {_MOST_BATCH_AXES} batch axes"
        if not all(0 < size < 2**31 - 2**10 for size in problem.sizes + problem.batch_shape):
            return "a tensor map's axes are from 1 to 2**31 - 1025 long"
        if problem.then and BoxLoader.of(problem.then.b, _CHAINED_COLUMNS).boxes.batch_axes:
            return "all matrices of a batch must share the second product's B"
        return None if problem.may_repack else _obstacle_in_place(problem)

    def variants(self, problem: Problem) -> Iterator[Variant]:
        depth = box_side(problem.a.dtype)
        narrow = tuple(tile for tile in _NARROW_TILES if problem.sizes[1] <= tile[1])
        shared = _SHARED_TILES + _SMALL_TILES + narrow
        # The most sums leave no registers for what an epilogue reads.
        has_terms = problem.c is not None or problem.bias is not None or bool(problem.arguments)
        turned = _TURN_TILES + (() if has_terms else (_FULLEST_TURN_TILE,))
        for rows, columns in turned if self.takes_turns else shared:
            yield Variant((rows, columns, depth))
            if columns >= 128 and problem.sizes[0] > rows >= 128:
                yield Variant((rows, columns, depth), cluster=2)

    def flaw(self, problem: Problem, variant: Variant) -> str | None:
        (rows, columns, depth), side = variant.tile, box_side(problem.a.dtype)
        if rows not in (64, 128, 256) or columns > 256 or depth != side:
            return f"a tile has 64, 128 or 256 rows, at most 256 columns, and a K of {side}"
        sum_rows = self._group_rows(variant) + BLOCK_ROWS * _promotes(problem)
        if sum_rows * columns > _MOST_SUMS * hw.GROUP_DIM:
            return f"a unit has registers for at most {_MOST_SUMS} sums"
        if problem.a.dtype.is_integer and columns % 16:
            return "for integers, a tile's columns come in steps of 16"
        if variant.cluster not in (1, 2, 4):
            return "a cluster has 1, 2 or 4 cubes"
        if columns % (step := variant.cluster * (8 if _is_b_k_major(problem) else side)):
            return f"with this layout and cluster, a tile's columns come in steps of {step}"
        if problem.then and (columns < problem.sizes[1] or columns % side or columns > 128):
            return f"a tile must span the first product's columns, with {side} or 128 of its own"
        if not 2 <= (stages := variant.stages or 2) <= _MOST_STAGES:
            return f"it takes 2 to {_MOST_STAGES} stages"
        return shortfall(
            problem, self._other_bytes(problem, variant) + stages * _stage_bytes(problem, variant)
        )

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        rows, columns, _ = variant.tile
        return Speeds(
            stage_clocks=(0.0231 * rows * columns + 0.65 * rows) * len(problem.arithmetic.products),
            stage_latency=96 + 550 / self._stages(problem, variant),
            start_clocks=1070,
            writes_boxes=columns >= box_side(problem.outs[0].dtype),
            hides_writing=self.takes_turns,
            repacked_bytes=_repacked_bytes(problem),
        )

    def plan(self, problem: Problem, variant: Variant) -> Plan:
        (rows, columns, _), consumers = variant.tile, self._consumers(variant)
        pipeline = SpecialisedPipeline(
            _loader(problem, problem.a, rows),
            _loader(problem, problem.b, columns, variant.cluster),
            problem.arithmetic,
            problem.loop_scales(),
            self._stages(problem, variant),
            consumers,
            self.takes_turns,
        )
        if then := problem.then:
            writer: Any = GroupChain(
                Epilogue.of(problem),
                (problem.sizes[1], then.sizes[1]),
                _writer(then, _CHAINED_COLUMNS),
                _loader(then, then.b, _CHAINED_COLUMNS),
                _chained_boxes(then, variant),
                self._group_rows(variant),
            )
        else:
            writer = _writer(problem, columns)
        cube_dim, processors = (1 + consumers) * hw.GROUP_DIM, problem.device.multiprocessors
        return Plan(schedule_of(problem, variant), pipeline, writer, cube_dim, processors)

    def _consumers(self, variant: Variant) -> int:
        return 2 if self.takes_turns or variant.tile[0] > BLOCK_ROWS else 1

    def _group_rows(self, variant: Variant) -> int:
        return variant.tile[0] // (1 if self.takes_turns else self._consumers(variant))

    def _other_bytes(self, problem: Problem, variant: Variant) -> int:
        """Shared memory that is not the ring's."""
        consumers, total = self._consumers(variant), _BARRIER_BYTES
        if problem.then:
            across, deep = _chained_boxes(problem.then, variant)
            rows = across * _CHAINED_COLUMNS + consumers * self._group_rows(variant)
            total += rows * deep * SWIZZLE_BYTES
        return total + consumers * SHARED_BYTES_OF_A_GROUP

    def _stages(self, problem: Problem, variant: Variant) -> int:
        free_bytes = problem.target.max_shared_bytes - self._other_bytes(problem, variant)
        return variant.stages or min(free_bytes // _stage_bytes(problem, variant), _MOST_STAGES)


def _stage_bytes(problem: Problem, variant: Variant) -> int:
    return (variant.tile[0] + variant.tile[1]) * SWIZZLE_BYTES * (1 + _is_split(problem))


def _is_split(problem: Problem) -> bool:
    return problem.arithmetic.precision == "tf32x3"


def _promotes(problem: Problem) -> bool:
    return problem.arithmetic.promotes or bool(problem.scaled_depths)


def _loader(problem: Problem, operand: Any, rows: int, shares: int = 1) -> BoxLoader:
    if _misfit(operand):
        operand = repacking.repacked(operand, k_major=operand.dtype.itemsize != 2)
    if problem.arithmetic.precision == "tf32":
        operand = operand.view(cl.tf32)  # which the copy engine then rounds
    loader = BoxLoader.of(operand, rows, shares)
    if not _is_split(problem):
        return loader
    return replace(loader, remainders=Boxes.of(repacking.tf32_remainder(operand), rows // shares))


def _chained_boxes(then: Problem, variant: Variant) -> tuple[int, int]:
    return pieces(then.sizes[1], _CHAINED_COLUMNS), variant.tile[1] // variant.tile[2]


def _writer(problem: Problem, columns: int) -> BoxWriter | LineWriter:
    return (BoxWriter if BoxWriter.takes(problem, columns) else LineWriter).of(problem)


def _misfit(operand: Any) -> str | None:
    """Why it cannot be loaded as it lies."""
    if operand.dtype.itemsize != 2 and not is_k_major(operand):
        return "it takes types of other than 16 bits only with neighbours along K"
    return boxes.obstacle(operand)


@remembered
def _obstacle_in_place(problem: Problem) -> str | None:
    if _is_split(problem):
        return "for tf32x3 it would need another copy of the operands"
    return _misfit(problem.a) or _misfit(problem.b)


@remembered
def _repacked_bytes(problem: Problem) -> int:
    return sum(repacking.stored_bytes(x) for x in (problem.a, problem.b) if _misfit(x))


@remembered
def _is_b_k_major(problem: Problem) -> bool:
    if problem.b.dtype.itemsize != 2:
        return True
    return (repacking.becomes_k_major if _misfit(problem.b) else is_k_major)(problem.b)
