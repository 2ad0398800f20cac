"""A matrix by a few vectors on a CPU, where packing the matrix would cost more than it saves."""

from __future__ import annotations

import math

from cubelet.ops.axes import next_power_of_two
from cubelet.ops.matmul.algorithms.costs import Speeds
from cubelet.ops.matmul.algorithms.family import Family, shared_memory_flaw
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.designs import Design
from cubelet.ops.matmul.problem import Operand, Problem

_MOST_COLUMNS = 8  # of a tile
_STAGED_BYTES = 32 << 10  # of the vectors, which a core's first cache holds
_DOT_ROWS, _MOST_ROWS_AT_ONCE, _MOST_LOADS = 256, 4, 8
_AXPY_ROWS, _AXPY_DEPTH, _RUNS = 4096, 256, 8
_LEAST_STREAMED_BYTES = 2 << 20  # less stays in a core's cache, and is soon packed
_MOST_STREAMED_DOTS, _MOST_STREAMED_AXPYS = 32, 16  # vectors
_LEAST_LONG_DOT, _MOST_LONG_DOTS = 128, 16  # in shorter ones, adding up the units' sums dominates
_LEAST_ROWS_FOR_GATHERING = 128  # of a matrix that repays gathering its vectors along K


class UnpackedFamily(Family):
    settings = ("tile",)

    def transposes(self, problem: Problem) -> bool:
        """So that the vectors are B, and quantised weights are A."""
        (m, n, _), a, b = problem.sizes, problem.a, problem.b
        if min(m, n) > _MOST_COLUMNS and _is_weights(a) != _is_weights(b):
            return _is_weights(b)
        return m < n and not problem.then

    def is_contender(self, problem: Problem) -> bool:
        """Where this is one, `packed_panels` is not."""
        problem = problem.transposed() if self.transposes(problem) else problem
        (m, n, k), matrix, most = problem.sizes, problem.a, _MOST_COLUMNS
        if matrix.form == "implicit":  # packing finds each of its runs only once
            return False
        if m * k * _sum_bytes(problem) >= _LEAST_STREAMED_BYTES and matrix.form == "array":
            most = _MOST_STREAMED_DOTS if matrix.storage.is_k_major else _MOST_STREAMED_AXPYS
        elif matrix.storage.is_k_major and k >= _LEAST_LONG_DOT:
            is_staged_soon = problem.b.storage.is_k_major or m >= _LEAST_ROWS_FOR_GATHERING
            most = _MOST_LONG_DOTS if is_staged_soon else most
        return (n <= most or _is_weights(matrix)) and not self.obstacle(problem)

    def obstacle(self, problem: Problem) -> str | None:
        if problem.b.form == "implicit":
            return "it takes vectors that are stored as such"
        if _is_decoded(problem.a) and not _is_weights(problem.a):
            return "it decodes a quantised matrix only along K"
        return "it cannot chain a second product" if problem.then else None

    def variants(self, problem: Problem) -> list[Variant]:
        columns = next_power_of_two(problem.sizes[1], _MOST_COLUMNS)
        if not problem.a.storage.is_k_major:
            return [Variant((_AXPY_ROWS, columns, _AXPY_DEPTH))]
        return [Variant((_DOT_ROWS, columns, _STAGED_BYTES // (columns * _sum_bytes(problem))))]

    def flaw(self, problem: Problem, variant: Variant) -> str | None:
        rows, columns, depth = variant.tile
        if any(side.bit_count() != 1 for side in variant.tile):
            return "the sides of its tile are powers of two"
        units = problem.target.plane_dim
        if rows < units or depth < _MOST_LOADS * units or columns > _MOST_COLUMNS:
            return "its tile is too small to share out, or has too many columns"
        return shared_memory_flaw(
            problem, (2 * rows + depth + units**2) * columns * _sum_bytes(problem)
        )

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        return Speeds(math.prod(variant.tile) / problem.target.plane_dim, 0)

    def design(self, problem: Problem, variant: Variant) -> Design:
        from cubelet.ops.matmul.designs.unpacked import AxpyDesign, DotDesign

        target, part = problem.target, problem.accumulator.part
        lanes = target.vector_bytes // max(part.itemsize, 4)
        # Half of the registers hold sums.
        parts = 2 if problem.accumulator.is_complex else 1
        room = max(target.vector_registers // (2 * parts * variant.tile[1]), 1)
        if not problem.a.storage.is_k_major:
            return AxpyDesign(variant.tile, lanes * min(room, 2), _RUNS, problem.arithmetic)
        loads = target.cache_line_bytes // (lanes * problem.a.dtype.itemsize)
        loads = min(max(loads, 2), _MOST_LOADS)
        rows = min(room, lanes, _MOST_ROWS_AT_ONCE)
        return DotDesign(variant.tile, lanes, rows, loads, problem.arithmetic)


def _sum_bytes(problem: Problem) -> int:
    return max(problem.accumulator.itemsize, 4)


def _is_decoded(x: Operand) -> bool:
    return bool(x.coding and (x.coding.scaled_depth or x.coding.zeros or x.dtype.lanes > 1))


def _is_weights(x: Operand) -> bool:
    """Whether it is decoded, and can be as it is read."""
    lies_along_k = x.storage.is_k_major and (x.dtype.lanes == 1 or (x.coding and x.coding.packs_k))
    return _is_decoded(x) and bool(lies_along_k)
