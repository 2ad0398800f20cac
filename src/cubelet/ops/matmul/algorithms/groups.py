"""Hopper's algorithms: the copy engine feeds group MMAs."""

from __future__ import annotations

from collections.abc import Iterator

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul.algorithms.costs import Misfit, Speeds
from cubelet.ops.matmul.algorithms.family import Family, shortfall
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.designs import Design
from cubelet.ops.matmul.loaders.boxes import (
    BLOCK_ROWS,
    CHAINED_COLUMNS,
    INSTRUCTION_BYTES,
    MOST_AXES,
    SWIZZLE_BYTES,
    box_side,
)
from cubelet.ops.matmul.problem import Operand, Problem

hw = cl.hardware

_MOST_BATCH_AXES = MOST_AXES - 2
_MOST_STAGES = 16
_MOST_SUMS = 192  # in a unit's registers
_MOST_SCALED_COLUMNS = 128  # more leave no registers for the scales
_BARRIER_BYTES = 1024
_SHARED_TILES = (128, 256), (256, 128), (128, 192), (128, 128), (128, 64), (128, 32), (64, 256)
_SMALL_TILES = (64, 128), (64, 64), (64, 32), (64, 16)
_NARROW_TILES = (256, 64), (256, 8)  # for results with no more columns
_TURN_TILES = (128, 128), (128, 64), (64, 256), (64, 128), (64, 64)
_FULLEST_TURN_TILE = 128, 192


class GroupFamily(Family):
    settings = "tile", "stages", "cluster", "order"
    takes_boxes = can_stream = True

    def __init__(self, takes_turns: bool) -> None:
        self.takes_turns = takes_turns

    def most_cubes(self, problem: Problem) -> int:
        return problem.machine.multiprocessors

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
        if problem.is_scattered and types[0] is cl.tf32:
            return "only the copy engine rounds to tf32, and it takes no lists or gathered rows"
        if len(problem.batch_shape) > _MOST_BATCH_AXES:
            return f"it takes at most {_MOST_BATCH_AXES} batch axes"
        if not all(0 < size < 2**31 - 2**10 for size in problem.sizes + problem.batch_shape):
            return "a tensor map's axes are from 1 to 2**31 - 1025 long"
        if problem.then and problem.then.b.storage.is_batched:
            return "all matrices of a batch must share the second product's B"
        return None if problem.may_repack else _obstacle_in_place(problem)

    def variants(self, problem: Problem) -> Iterator[Variant]:
        depth = box_side(problem.a.dtype)
        narrow = tuple(tile for tile in _NARROW_TILES if problem.sizes[1] <= tile[1])
        shared = _SHARED_TILES + _SMALL_TILES + narrow
        # The most sums leave no registers for what an epilogue reads.
        turned = _TURN_TILES + (() if problem.results.has_terms else (_FULLEST_TURN_TILE,))
        for rows, columns in turned if self.takes_turns else shared:
            if problem.scaled_depths and columns > _MOST_SCALED_COLUMNS:
                continue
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
        if problem.is_listed and (variant.cluster > 1 or columns.bit_count() > 1 or columns < 16):
            return "for lists, it has no clusters, and a tile's columns are a power of two from 16"
        if columns % (step := variant.cluster * (8 if _is_loaded_k_major(problem.b) else side)):
            return f"with this layout and cluster, a tile's columns come in steps of {step}"
        if problem.then and (columns < problem.sizes[1] or columns % side or columns > 128):
            return f"a tile must span the first product's columns, with {side} or 128 of its own"
        if not 2 <= (stages := variant.stages or 2) <= _MOST_STAGES:
            return f"it takes 2 to {_MOST_STAGES} stages"
        return shortfall(
            problem,
            self._other_bytes(problem, variant) + stages * self.stage_bytes(problem, variant),
        )

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        rows, columns, _ = variant.tile
        return Speeds(
            stage_clocks=(0.0231 * rows * columns + 0.65 * rows) * len(problem.arithmetic.products),
            stage_latency=96 + 550 / self._stages(problem, variant),
            start_clocks=1070,
            writes_boxes=columns >= box_side(problem.results.dtypes[0]),
            hides_writing=self.takes_turns,
        )

    def misfit(self, problem: Problem) -> Misfit:
        return Misfit(sum(x.stored_bytes for x in (problem.a, problem.b) if _why_copied(x)))

    def design(self, problem: Problem, variant: Variant) -> Design:
        from cubelet.ops.matmul.designs.groups import Chain, GroupDesign

        then, group_rows = problem.then, self._group_rows(variant)
        return GroupDesign(
            (variant.tile[0], variant.tile[1]),
            variant.order,
            variant.cluster,
            problem.arithmetic,
            self._stages(problem, variant),
            self._consumers(variant),
            self.takes_turns,
            (bool(_why_copied(problem.a)), bool(_why_copied(problem.b))),
            then and Chain(_chained_boxes(then, variant), group_rows, bool(_why_copied(then.b))),
        )

    def stage_bytes(self, problem: Problem, variant: Variant) -> int:
        return (variant.tile[0] + variant.tile[1]) * SWIZZLE_BYTES * (1 + _is_split(problem))

    def _consumers(self, variant: Variant) -> int:
        return 2 if self.takes_turns or variant.tile[0] > BLOCK_ROWS else 1

    def _group_rows(self, variant: Variant) -> int:
        return variant.tile[0] // (1 if self.takes_turns else self._consumers(variant))

    def _other_bytes(self, problem: Problem, variant: Variant) -> int:
        """Shared memory that is not the ring's."""
        consumers, total = self._consumers(variant), _BARRIER_BYTES
        if problem.then:
            across, deep = _chained_boxes(problem.then, variant)
            rows = across * CHAINED_COLUMNS + consumers * self._group_rows(variant)
            total += rows * deep * SWIZZLE_BYTES
        return total + consumers * hw.BoxWriter.BUFFERS * BLOCK_ROWS * SWIZZLE_BYTES

    def _stages(self, problem: Problem, variant: Variant) -> int:
        free_bytes = problem.target.max_shared_bytes - self._other_bytes(problem, variant)
        return variant.stages or min(free_bytes // self.stage_bytes(problem, variant), _MOST_STAGES)


def _is_split(problem: Problem) -> bool:
    return problem.arithmetic.precision == "tf32x3"


def _promotes(problem: Problem) -> bool:
    return problem.arithmetic.promotes or bool(problem.scaled_depths)


def _chained_boxes(then: Problem, variant: Variant) -> tuple[int, int]:
    return pieces(then.sizes[1], CHAINED_COLUMNS), variant.tile[1] // variant.tile[2]


def _why_copied(operand: Operand) -> str | None:
    """Why it cannot be loaded as it lies."""
    if not operand.storage.is_k_major and operand.dtype.itemsize != 2:
        return "it takes types of other than 16 bits only with neighbours along K"
    return operand.storage.box_obstacle


def _obstacle_in_place(problem: Problem) -> str | None:
    if _is_split(problem):
        return "for tf32x3 it would need another copy of the operands"
    return _why_copied(problem.a) or _why_copied(problem.b)


def _is_loaded_k_major(operand: Operand) -> bool:
    if operand.dtype.itemsize != 2:
        return True
    return operand.storage.becomes_k_major if _why_copied(operand) else operand.storage.is_k_major
