"""Algorithms in which each plane multiplies on the matrix unit."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.algorithms.family import Variant
from cubelet.ops.matmul.algorithms.tiled import TiledFamily, narrow_bytes
from cubelet.ops.matmul.loaders.lines import LineLoader, Sharing
from cubelet.ops.matmul.pipelines.asynchronous import AsynchronousPipeline
from cubelet.ops.matmul.pipelines.staged import DividedPipeline
from cubelet.ops.matmul.problem import Problem, remembered
from cubelet.ops.matmul.tiles.fragments import FragmentTiling
from cubelet.ops.matmul.tiles.instructions import InstructionTiling

hw = cl.hardware

_USUAL_STAGES, _MOST_STAGES = 4, 8
_PRODUCTS_PER_CLOCK = {1: 3720, 2: 1860, 4: 930, 8: 128}  # by the size of an element
# Rows, columns, bytes of K, and planes.
_INSTRUCTION_TILES = [
    (128, 256, 128, (2, 4)), (128, 256, 64, (2, 4)), (128, 128, 64, (2, 2)),
    (128, 128, 128, (2, 4)), (128, 64, 128, (2, 2)), (64, 64, 128, (2, 2)), (32, 32, 128, (2, 2)),
]  # fmt: skip


class _PlaneFamily(TiledFamily):
    @abstractmethod
    def product(self, problem: Problem) -> tuple[int, int, int] | None:
        """The shape of the target's best instruction for the problem's types."""

    def obstacle(self, problem: Problem) -> str | None:
        if self.product(problem):
            return None
        types = f"{problem.a.dtype.name} and {problem.b.dtype.name} into {problem.accumulator.name}"
        return f"{problem.target.name} has no such matrix instruction for {types}"

    def tiling_flaw(self, problem: Problem, variant: Variant) -> str | None:
        m, n, k = self.tiling(problem, variant).product
        least = m * variant.planes[0], n * variant.planes[1], k
        if any(side < need for side, need in zip(variant.tile, least, strict=True)):
            return f"those planes need a tile of at least {'x'.join(map(str, least))}"
        return None

    def product_clocks(self, problem: Problem, variant: Variant) -> float:
        size = problem.a.dtype.itemsize
        loads = variant.planes[0] / variant.tile[0] + variant.planes[1] / variant.tile[1]
        stalls = 1.3 if self.passes_registers else 1
        return float(stalls * (1 / _PRODUCTS_PER_CLOCK[size] + 1.16 * loads * size / 128))


@dataclass(frozen=True)
class FragmentFamily(_PlaneFamily):
    buffers: tuple[int, int]
    settings = "tile", "planes", "loader", "reuse", "order"

    def product(self, problem: Problem) -> tuple[int, int, int] | None:
        return fragment_shape(problem)

    def is_contender(self, problem: Problem) -> bool:
        """A second stage costs more registers than it saves time."""
        return self.buffers == (1, 1) and not _instruction(problem)

    def variants(self, problem: Problem) -> Iterator[Variant]:
        m, _, k = self.product(problem) or (0, 0, 0)
        planes = (2, 2) if problem.target.plane_dim >= 32 else (4, 4)
        for side in 8 * min(m, 16), 4 * min(m, 16):
            yield Variant((side, side, max(k, 32)), planes)

    def tiling(self, problem: Problem, variant: Variant) -> FragmentTiling:
        product: Any = self.product(problem)
        return FragmentTiling(
            variant.tile, variant.planes, problem.accumulator, product, variant.reuse
        )

    def stages(self, problem: Problem, variant: Variant) -> tuple[int, int]:
        return self.buffers


class OrderedFamily(FragmentFamily):
    def variants(self, problem: Problem) -> Iterator[Variant]:
        for variant in super().variants(problem):
            yield variant._replace(planes=(2 * variant.planes[0], 1), reuse="a")

    def tiling_flaw(self, problem: Problem, variant: Variant) -> str | None:
        if variant.planes[1] != 1:
            return "each plane has rows of its own, so there is one plane along N"
        return super().tiling_flaw(problem, variant)

    def sharings(self, variant: Variant, units: int, plane_dim: int) -> tuple[Sharing, Sharing]:
        return Sharing("tile_wise", units), Sharing(variant.loader, units)


class DividedFamily(FragmentFamily):
    def obstacle(self, problem: Problem) -> str | None:
        chained = "its loading planes cannot follow a second product"
        return super().obstacle(problem) or (chained if problem.then else None)

    def loading_units(self, units: int, plane_dim: int) -> int:
        return units

    def sharings(self, variant: Variant, units: int, plane_dim: int) -> tuple[Sharing, Sharing]:
        return super().sharings(variant, self.loading_units(units, plane_dim), plane_dim)

    def pipeline(self, a: LineLoader, b: LineLoader, tiling: Any, stages: tuple[int, int]) -> Any:
        return DividedPipeline(a, b, tiling)


class TwoStageFamily(_PlaneFamily):
    settings: tuple[str, ...] = "tile", "planes", "loader", "order"

    def product(self, problem: Problem) -> tuple[int, int, int] | None:
        return instruction.shape if (instruction := _instruction(problem)) else None

    def is_contender(self, problem: Problem) -> bool:
        """Against the ring, only because it need not repack."""
        has_ring = problem.target.supports(hw.Feature.ASYNC_COPIES)
        return not self.passes_registers or not has_ring or narrow_bytes(problem) > 0

    def variants(self, problem: Problem) -> Iterator[Variant]:
        for rows, columns, depth_bytes, planes in _INSTRUCTION_TILES:
            yield Variant((rows, columns, depth_bytes // problem.a.dtype.itemsize), planes)

    def tiling(self, problem: Problem, variant: Variant) -> InstructionTiling:
        found: Any = _instruction(problem)
        return InstructionTiling(
            variant.tile, variant.planes, problem.accumulator, found.shape, found
        )

    def stages(self, problem: Problem, variant: Variant) -> tuple[int, int]:
        return 2, 2


class RingFamily(TwoStageFamily):
    settings = "tile", "planes", "stages", "loader", "order"
    passes_registers = False

    def obstacle(self, problem: Problem) -> str | None:
        if not problem.target.supports(hw.Feature.ASYNC_COPIES):
            return f"{problem.target.name} has no asynchronous copies"
        return super().obstacle(problem)

    def tiling_flaw(self, problem: Problem, variant: Variant) -> str | None:
        if not 2 <= (variant.stages or 2) <= _MOST_STAGES:
            return f"it takes 2 to {_MOST_STAGES} stages"
        return super().tiling_flaw(problem, variant)

    def stages(self, problem: Problem, variant: Variant) -> tuple[int, int]:
        fits = (
            self.shared_bytes(problem, variant, (_USUAL_STAGES,) * 2)
            <= problem.target.max_shared_bytes
        )
        return (variant.stages or _USUAL_STAGES - (not fits),) * 2

    def repacks(self, problem: Problem) -> bool:
        return not problem.is_listed

    def pipeline(self, a: LineLoader, b: LineLoader, tiling: Any, stages: tuple[int, int]) -> Any:
        return AsynchronousPipeline(a, b, tiling, stages[0])


@remembered
def _instruction(problem: Problem) -> hw.MatrixInstruction | None:
    return hw.find_instruction(
        problem.target, problem.a.dtype, problem.b.dtype, problem.accumulator
    )


@remembered
def fragment_shape(problem: Problem) -> tuple[int, int, int] | None:
    shapes = problem.target.fragment_shapes(problem.a.dtype, problem.accumulator)
    is_taken = problem.a.dtype is problem.b.dtype and problem.a.dtype.itemsize <= 2
    return shapes[0] if shapes and is_taken else None
