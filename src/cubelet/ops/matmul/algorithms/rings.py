"""`mma_sync`: a plane's matrix instruction, fed by a ring of asynchronous copies."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import cubelet as cl
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.algorithms.planes import InstructionFamily
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.tiles.instructions import InstructionTiling
from cubelet.ops.matmul.tiles.weights import WeightTiling

if TYPE_CHECKING:
    from cubelet.ops.matmul.designs.tiled import TiledDesign

_USUAL_STAGES, _MOST_STAGES = 4, 8
_WEIGHT_TILES = [
    ((16, 64, 256), (1, 4)), ((16, 128, 128), (1, 8)), ((32, 64, 128), (1, 4)),
    ((64, 128, 128), (1, 8)), ((128, 128, 64), (2, 4)),
]  # fmt: skip


class RingFamily(InstructionFamily):
    settings = "tile", "planes", "stages", "loader", "order"
    passes_registers = False

    def transposes(self, problem: Problem) -> bool:
        """So that weights are B."""
        return problem.a.dtype.itemsize < problem.b.dtype.itemsize

    def obstacle(self, problem: Problem) -> str | None:
        if not problem.target.supports(cl.hardware.Feature.ASYNC_COPIES):
            return f"{problem.target.name} has no asynchronous copies"
        if not (product := self.product(problem)):
            return super().obstacle(problem)
        if any(depth % product[2] for depth in problem.scaled_depths):
            return f"it takes scales for multiples of {product[2]} along K"
        if problem.b.dtype.lanes > 1 and problem.b.coding and not problem.b.coding.packs_k:
            return "it takes weights that are packed along K"
        return None

    def product(self, problem: Problem) -> tuple[int, int, int] | None:
        product = super().product(problem)
        if product and _has_weights(problem):
            return *product[:2], LINE_BYTES * problem.b.dtype.lanes
        return product

    def variants(self, problem: Problem) -> Iterator[Variant]:
        if _has_weights(problem):
            return (Variant(tile, planes) for tile, planes in _WEIGHT_TILES)
        return super().variants(problem)

    def tiling(self, problem: Problem, variant: Variant) -> InstructionTiling:
        tiling = super().tiling(problem, variant)
        if not _has_weights(problem):
            return tiling
        return WeightTiling(**vars(tiling), weights=problem.b.dtype)

    def tiling_flaw(self, problem: Problem, variant: Variant) -> str | None:
        if not 2 <= (variant.stages or 2) <= _MOST_STAGES:
            return f"it takes 2 to {_MOST_STAGES} stages"
        return super().tiling_flaw(problem, variant)

    def stages(self, problem: Problem, variant: Variant) -> tuple[int, int]:
        usual_bytes = self.shared_bytes(problem, variant, (_USUAL_STAGES,) * 2)
        fitting = _USUAL_STAGES - (
            usual_bytes > problem.target.max_shared_bytes or _has_weights(problem)
        )
        return (variant.stages or fitting,) * 2

    def repacks(self, problem: Problem) -> bool:
        """An asynchronous copy takes at least 4 bytes."""
        is_wide = min(problem.a.dtype.itemsize, problem.b.dtype.itemsize) >= 4
        return super().repacks(problem) if is_wide else problem.may_repack

    def design(self, problem: Problem, variant: Variant) -> TiledDesign:
        from cubelet.ops.matmul.designs.tiled import RingDesign

        return RingDesign(*super().design(problem, variant))


def _has_weights(problem: Problem) -> bool:
    return problem.b.dtype.itemsize < problem.a.dtype.itemsize
