"""Register tiles: plain multiply-adds, for every type and target."""

from __future__ import annotations

from collections.abc import Iterator

import cubelet as cl
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.algorithms.planes import suits_matrix_unit
from cubelet.ops.matmul.algorithms.tiled import TiledFamily, small_tile_flaw
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.tiles.registers import BLOCK_SIDE, RegisterTiling

_LARGE_SIDE = 1024
_TILES_AND_UNITS = [
    ((128, 128, 8), (16, 16, 1)), ((64, 64, 16), (16, 16, 1)), ((64, 64, 8), (16, 16, 1)),
    ((32, 32, 16), (8, 8, 2)), ((16, 16, 16), (4, 4, 4)), ((16, 16, 8), (8, 8, 1)),
]  # fmt: skip


class RegisterFamily(TiledFamily):
    settings = "tile", "units", "loader", "order"

    def __init__(self, buffers: int) -> None:
        self.buffers = buffers

    def obstacle(self, problem: Problem) -> None:
        return None

    def is_contender(self, problem: Problem) -> bool:
        """With one buffer, only where two of a large tile would not fit, or would crowd a cube out.

        If both operands are K-major, a shader does best with deep stages, whose rows fill sectors.
        With sums in pairs, a large product does so in every layout.
        """
        target = problem.target
        if target.vector_bytes or suits_matrix_unit(problem):
            return False
        if _has_many_pairs(problem):
            return self.buffers == 1
        if (
            _is_roomy_shader(problem)
            and problem.a.storage.is_k_major
            and problem.b.storage.is_k_major
        ):
            return self.buffers == 1 or min(problem.sizes[:2]) < _LARGE_SIDE
        return self.buffers > 1 or target.max_shared_bytes <= 2**14

    def variants(self, problem: Problem) -> Iterator[Variant]:
        if _has_many_pairs(problem):
            yield Variant((128, 128, 16), units=(16, 8, 1), loader="strided")
        elif _is_roomy_shader(problem):
            yield Variant((128, 128, 16 // self.buffers), units=(8, 16, 1), loader="strided")
        else:
            if problem.target.is_shader:  # elsewhere it takes just too many registers for two cubes
                yield Variant((128, 128, 16), units=(16, 16, 1), loader="strided")
            yield Variant((128, 256, 16), units=(16, 16, 1))
        # For shaders and complex numbers it is slower than its estimate, and than its neighbours.
        if not (problem.target.is_shader or problem.accumulator.is_complex):
            yield Variant((128, 64, 16), units=(16, 8, 1), loader="strided")
        for tile, units in _TILES_AND_UNITS:
            yield Variant(tile, units=units, loader="strided")

    def tiling(self, problem: Problem, variant: Variant) -> RegisterTiling:
        is_roomy = all(variant.tile[n] >= 2 * BLOCK_SIDE * variant.units[n] for n in range(2))
        in_pairs = is_roomy and _can_pair(problem)
        return RegisterTiling(variant.tile, variant.units, problem.arithmetic, in_pairs)

    def sum_size(self, problem: Problem) -> int:
        return 2 if _can_pair(problem) else super().sum_size(problem)

    def tiling_flaw(self, problem: Problem, variant: Variant) -> str | None:
        block = self.tiling(problem, variant).side
        least = block * variant.units[0], block * variant.units[1], variant.units[2]
        if flaw := small_tile_flaw(variant, least, "units"):
            return flaw
        if variant.tile[1] > 64 * variant.units[1]:
            return "a unit takes at most 64 columns"
        return None

    def stages(self, problem: Problem, variant: Variant) -> tuple[int, int]:
        return self.buffers, self.buffers

    def repacks(self, problem: Problem) -> bool:
        return False

    def product_clocks(self, problem: Problem, variant: Variant) -> float:
        loads = variant.units[0] / variant.tile[0] + variant.units[1] / variant.tile[1]
        stalls = 1 if self.buffers > 1 else 1.1
        work = problem.accumulator.itemsize / 4 * (2 if problem.accumulator.is_complex else 1)
        return (1 + 0.11 * loads) * stalls * work * (8 if problem.arithmetic.in_words else 1) / 96


def _is_roomy_shader(problem: Problem, sums: cl.DType = cl.f32) -> bool:
    """GPUs with that much shared memory also have the registers for 128 sums in a unit."""
    target = problem.target
    is_plain = problem.accumulator is sums and not problem.is_coded
    return is_plain and target.is_shader and target.max_shared_bytes >= 48 * 1024


def _has_many_pairs(problem: Problem) -> bool:
    is_large = min(problem.sizes[:2]) >= 2 * _LARGE_SIDE
    return is_large and _can_pair(problem) and _is_roomy_shader(problem, cl.f16)


def _can_pair(problem: Problem) -> bool:
    return problem.accumulator is cl.f16 and problem.target.supports(cl.hardware.Feature.F16_PAIRS)
