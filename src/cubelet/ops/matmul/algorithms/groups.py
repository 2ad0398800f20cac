"""Hopper's algorithms: the copy engine feeds group MMAs."""

from __future__ import annotations

from collections.abc import Iterator

import cubelet as cl
from cubelet.ops.axes import pieces, rounded_up
from cubelet.ops.matmul.algorithms import shapes
from cubelet.ops.matmul.algorithms.boxed import BoxedFamily
from cubelet.ops.matmul.algorithms.costs import LayoutPenalty, Speeds
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.designs import Design
from cubelet.ops.matmul.loaders.boxes import (
    BLOCK_ROWS,
    CHAINED_COLUMNS,
    INSTRUCTION_BYTES,
    SWIZZLE_BYTES,
    box_side,
)
from cubelet.ops.matmul.problem import Operand, Problem
from cubelet.ops.matmul.result_boxes import result_row_bytes

hw = cl.hardware

_MOST_SUMS = {1: 192, 2: 192, 3: 128}  # in a unit's registers, by the consumers
_MOST_COLUMNS_OF_THREE = 200  # consumers: ptxas fits one MMA into the registers of the launch
_SPARE_SUMS = 64  # that some writers need. With less room, ptxas serialises the MMAs (C7514).
_MOST_SCALED_COLUMNS = 128  # more leave no registers for the scales
_UNUSUAL_MARGIN = 1.02
_LEAST_STREAMED_BYTES = 8 << 20


class GroupFamily(BoxedFamily):
    settings: tuple[str, ...] = (
        "tile",
        "stages",
        "cluster",
        "cluster_columns",
        "order",
        "cluster_k",
    )

    def __init__(self, takes_turns: bool) -> None:
        self.takes_turns = takes_turns

    def obstacle(self, problem: Problem) -> str | None:
        if obstacle := super().obstacle(problem):
            return obstacle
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
        if problem.then and problem.then.b.storage.is_batched:
            return "all matrices of a batch must share the second product's B"
        return None if problem.may_repack else _obstacle_in_place(problem)

    def variants(self, problem: Problem) -> Iterator[Variant]:
        found = shapes.ping_pong(problem) if self.takes_turns else shapes.cooperative(problem)
        return (variant for variant in found if self._suits(problem, variant))

    def _suits(self, problem: Problem, variant: Variant) -> bool:
        (_, columns, depth), results = variant.tile, problem.results
        is_heavy = results.has_terms or results.sector_grain == 1 or not results.order
        is_light = not (is_heavy or problem.then or problem.is_scattered)
        if problem.scaled_depths and columns > _MOST_SCALED_COLUMNS:
            return False
        if columns < depth and not _is_loaded_k_major(problem.b):
            return False  # it would load a whole box, and use a part
        spare = _MOST_SUMS[self._consumers(variant)] - self._sums(problem, variant)
        if spare < _SPARE_SUMS and not (is_light or _promotes(problem)):
            return False
        if self._consumers(variant) > 2 and (_promotes(problem) or results.are_ragged):
            return False
        # A group's last tile would waste twice the rows.
        return not (results.are_ragged and variant.cluster_shape[0] > 1)

    def flaw(self, problem: Problem, variant: Variant) -> str | None:
        (rows, columns, depth), side = variant.tile, box_side(problem.a.dtype)
        if rows not in (64, 128, 192, 256) or columns > 256 or depth != side:
            return f"a tile has 64, 128, 192 or 256 rows, at most 256 columns, and a K of {side}"
        if self._sums(problem, variant) > (most := _MOST_SUMS[self._consumers(variant)]):
            return f"a unit has registers for at most {most} sums"
        if rows == 192 and columns > _MOST_COLUMNS_OF_THREE:
            return f"a tile of 192 rows has at most {_MOST_COLUMNS_OF_THREE} columns"
        if problem.a.dtype.is_integer and columns % 16:
            return "for integers, a tile's columns come in steps of 16"
        if variant.cluster not in (1, 2, 4, 8) or variant.cluster % variant.cluster_columns:
            return "a cluster has 1, 2, 4 or 8 cubes, in whole columns"
        if variant.cluster_k > 1 and (self.takes_turns or variant.cluster > 1 or columns % 16):
            return "cluster_k takes no turns and no other cluster, and columns in steps of 16"
        if variant.cluster_k not in (1, 2, 4, 8):
            return "cluster_k is 1, 2, 4 or 8"
        if problem.is_listed and (variant.cluster > 1 or columns.bit_count() > 1 or columns < 16):
            return "for lists, it has no clusters, and a tile's columns are a power of two from 16"
        if problem.is_scattered and (variant.cluster_columns > 1 or rows.bit_count() > 1):
            return "rows that units copy come in powers of two, and no other cube shares them"
        step = 8 * variant.cluster_shape[0]
        if not _is_loaded_k_major(problem.b):  # a box of patches must lie within one tap
            step = 8 if problem.b.form == "array" else side
        if columns % step:
            return f"with this layout and cluster, a tile's columns come in steps of {step}"
        if problem.then and (columns < problem.sizes[1] or columns % side or columns > 128):
            return f"a tile must span the first product's columns, with {side} or 128 of its own"
        other = self._other_bytes(problem, variant, self._result_row_bytes(problem, variant))
        return self.ring_flaw(problem, variant, other)

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        rows, columns, _ = variant.tile
        clocks = 0.26 + max(0.0311 * columns, 0.0192 * columns + 1.23)  # or it waits for its A
        return Speeds(
            stage_clocks=rows * clocks * len(problem.arithmetic.products),
            stage_latency=100 + 2020 / self._stages(problem, variant),
            start_clocks=450,
            tile_clocks=800,
            result_row_bytes=self._result_row_bytes(problem, variant),
            hides_writing=self.takes_turns,
            fills_boxes=not problem.is_scattered,
            margin=1 if shapes.is_usual(variant) else _UNUSUAL_MARGIN,
        )

    def layout_penalty(self, problem: Problem) -> LayoutPenalty:
        return LayoutPenalty(sum(x.stored_bytes for x in (problem.a, problem.b) if _why_copied(x)))

    def design(self, problem: Problem, variant: Variant) -> Design:
        from cubelet.ops.matmul.designs.groups import Chain, GroupDesign

        then, group_rows = problem.then, self._group_rows(variant)
        return GroupDesign(
            (variant.tile[0], variant.tile[1]),
            variant.order,
            variant.cluster_shape,
            problem.arithmetic,
            self._stages(problem, variant),
            self._consumers(variant),
            self.takes_turns,
            (bool(_why_copied(problem.a)), bool(_why_copied(problem.b))),
            then and Chain(_chained_boxes(then, variant), group_rows, bool(_why_copied(then.b))),
            self._result_row_bytes(problem, variant),
            (_is_streamed(problem, variant, 0), _is_streamed(problem, variant, 1)),
            self._held_boxes(problem, variant),
        )

    def _held_boxes(self, problem: Problem, variant: Variant) -> int:
        """The last of a tile's, which wait in registers until the next tile has begun."""
        results, row_bytes = problem.results, self._result_row_bytes(problem, variant)
        is_plain = len(results.dtypes) == 1 and results.order == "rows" and not problem.then
        # A group's last boxes are stored by units, whose code would crowd the loop over K.
        if self.takes_turns or _promotes(problem) or results.are_ragged or problem.is_scattered:
            return 0
        if not (is_plain and row_bytes):
            return 0
        sums, words = self._sums(problem, variant), row_bytes // 8
        across = pieces(variant.tile[1] * results.dtypes[0].itemsize, row_bytes)
        boxes = across * self._group_rows(variant) // BLOCK_ROWS
        room = (_MOST_SUMS[self._consumers(variant)] - sums) // words
        return max(min(boxes - hw.BoxWriter.BUFFERS, room), 0)

    def stage_bytes(self, problem: Problem, variant: Variant) -> int:
        return variant.tile[0] * SWIZZLE_BYTES * (1 + _is_split(problem)) + b_bytes(
            problem, variant
        )

    def _consumers(self, variant: Variant) -> int:
        blocks = variant.tile[0] // BLOCK_ROWS
        return 2 if self.takes_turns or blocks > 3 else blocks

    def _sums(self, problem: Problem, variant: Variant) -> int:
        """In a unit's registers."""
        rows = self._group_rows(variant) + BLOCK_ROWS * _promotes(problem)
        return rows * variant.tile[1] // hw.GROUP_DIM

    def _group_rows(self, variant: Variant) -> int:
        return variant.tile[0] // (1 if self.takes_turns else self._consumers(variant))

    def _fitting_stages(self, problem: Problem, variant: Variant, row_bytes: int) -> int:
        return self.fitting_stages(problem, variant, self._other_bytes(problem, variant, row_bytes))

    def _other_bytes(self, problem: Problem, variant: Variant, row_bytes: int) -> int:
        """Shared memory that is not the ring's, where results pass in boxes with such rows."""
        consumers, total = self._consumers(variant), 0
        if variant.cluster_k > 1:
            total += variant.tile[0] * variant.tile[1] * problem.accumulator.itemsize
        if problem.then:
            across, deep = _chained_boxes(problem.then, variant)
            rows = across * CHAINED_COLUMNS + consumers * self._group_rows(variant)
            total, row_bytes = total + rows * deep * SWIZZLE_BYTES, SWIZZLE_BYTES
        return total + consumers * hw.BoxWriter.BUFFERS * BLOCK_ROWS * row_bytes

    def _result_row_bytes(self, problem: Problem, variant: Variant) -> int:
        """Of a box. It is halved if that makes room for a stage that the ring needs."""
        results = problem.results
        if variant.cluster_k > 1:
            return 0
        widest = result_row_bytes(variant.tile[1], results.dtypes[0]) if results.order else 0
        wide, narrow = (self._fitting_stages(problem, variant, x) for x in (widest, widest // 2))
        enough = variant.stages or (4 if self.takes_turns else 5)  # turns are for short K
        is_halved = widest == SWIZZLE_BYTES and wide < min(enough, narrow)
        return widest // 2 if is_halved else widest

    def _stages(self, problem: Problem, variant: Variant) -> int:
        fitting = self._fitting_stages(problem, variant, self._result_row_bytes(problem, variant))
        return variant.stages or fitting


def b_bytes(problem: Problem, variant: Variant) -> int:
    """In a stage. Unless K is contiguous, it has whole square boxes."""
    _, columns, side = variant.tile
    rows = columns if _is_loaded_k_major(problem.b) else rounded_up(columns, side)
    return int(rows * SWIZZLE_BYTES * (1 + _is_split(problem)))


def _is_streamed(problem: Problem, variant: Variant, operand: int) -> int:
    """Whether A (0) or B (1) is most of the traffic, and is read once by tiles that run together.

    It is 0 or 1, since a bool would be part of the kernel.
    """
    own, others = (problem.a, problem.b)[operand], problem.sizes[1 - operand]
    is_read_once = others <= 2 * variant.tile[1 - operand] and own.read_bytes == own.stored_bytes
    is_large = own.read_bytes >= _LEAST_STREAMED_BYTES and problem.sizes[2] > 4 * others
    return int(is_read_once and is_large and own.form == "array")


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
