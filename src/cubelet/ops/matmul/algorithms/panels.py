"""The CPU's algorithm."""

from __future__ import annotations

from cubelet.ops.axes import rounded_up
from cubelet.ops.matmul.algorithms.costs import Speeds
from cubelet.ops.matmul.algorithms.family import Family
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.algorithms.unpacked import UnpackedFamily
from cubelet.ops.matmul.designs import Design
from cubelet.ops.matmul.problem import Problem

# A block's packed share of B is 384 KiB, which a core's second cache holds.
_BLOCK_ROWS, _BLOCK_ROW_BYTES, _BLOCK_DEPTH = 1032, 2048, 192
_SLICE_GRAIN = 16
_NARROW_ROWS = 12  # enough sums to hide the latency of a multiply-add
_MOST_UNPACKED_ROWS, _LONGEST_UNPACKED_ROW_BYTES = 8, 256  # of a tile, and of the result


class PanelFamily(Family):
    settings = ("order",)

    def is_contender(self, problem: Problem) -> bool:
        return not (problem.target.vector_bytes and UnpackedFamily().is_contender(problem))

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
        # Half the width is slower for each column, but may have far fewer of them to pad.
        n, half = problem.sizes[1], columns // 2
        if width == 2 and parts == 1 and 4 * rounded_up(n, half) <= 3 * rounded_up(n, columns):
            rows, columns = _NARROW_ROWS, half
        rows = rows if _packs_a(problem) else min(rows, _MOST_UNPACKED_ROWS)
        return [Variant((rows, columns, _SLICE_GRAIN))]

    def flaw(self, problem: Problem, variant: Variant) -> None:
        return None

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        return Speeds(variant.tile[0] * variant.tile[2], 0)  # a clock for each row of registers

    def design(self, problem: Problem, variant: Variant) -> Design:
        from cubelet.ops.matmul.designs.panels import PanelDesign

        (rows, columns, _), size = variant.tile, max(problem.accumulator.itemsize, 4)
        largest = (_BLOCK_ROWS // rows, _BLOCK_ROW_BYTES // (size * columns), _BLOCK_DEPTH)
        packs_a = _packs_a(problem)
        return PanelDesign((rows, columns), largest, variant.order, problem.arithmetic, packs_a)


def _packs_a(problem: Problem) -> bool:
    """Not if a tile's share of it is side by side already, and few tiles will read that."""
    a, staged = problem.a, problem.arithmetic.staged
    is_plain = a.form == "array" and not a.coding and a.dtype is staged and not staged.is_complex
    is_ready = is_plain and a.storage.has_unit_stride and not a.storage.is_k_major
    return not is_ready or problem.sizes[1] * staged.itemsize > _LONGEST_UNPACKED_ROW_BYTES
