"""Algorithms in which each plane multiplies on the matrix unit."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import cubelet as cl
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.algorithms.tiled import TiledFamily, small_tile_flaw
from cubelet.ops.matmul.arithmetic import IN_F64, AndByXor, Arithmetic, Gaussian
from cubelet.ops.matmul.loaders.stages import Sharing
from cubelet.ops.matmul.problem import Machine, Problem
from cubelet.ops.matmul.tiles.fragments import FragmentTiling
from cubelet.ops.matmul.tiles.instructions import InstructionTiling

if TYPE_CHECKING:
    from cubelet.ops.matmul.designs.tiled import TiledDesign

hw = cl.hardware

_PRODUCTS_PER_CLOCK = {1: 3720, 2: 1860, 4: 930, 8: 128}  # by the size of an element
# Rows, columns, bytes of K, and planes.
_INSTRUCTION_TILES = [
    (128, 256, 128, (2, 4)), (128, 256, 64, (2, 4)), (128, 128, 64, (2, 2)),
    (128, 128, 128, (2, 4)), (128, 64, 128, (2, 2)), (64, 64, 128, (2, 2)), (32, 32, 128, (2, 2)),
]  # fmt: skip
_NARROW_TILES = [
    (128, 32, 128, (4, 1)),
    (128, 16, 64, (4, 1)),
    (128, 8, 64, (4, 1)),
]
_SMALLER_TILES = [(64, 64, 512, (4, 2)), (64, 64, 256, (4, 2)), (32, 32, 128, (2, 2))]
# The operands of an instruction that is 16 each way leave fewer registers for the rest.
_CROWDED_TILES = [(128, 128, 64, (2, 4)), (64, 64, 128, (2, 2)), (32, 32, 128, (2, 2))]
_LEAST_AHEAD_DEPTH = 512  # of a product, for a longer start to pay
_DECODING = 4  # times as long, where a loader decodes each element alone


class _PlaneFamily(TiledFamily):
    @abstractmethod
    def tiling(self, problem: Problem, variant: Variant) -> FragmentTiling | InstructionTiling: ...

    @abstractmethod
    def product(self, problem: Problem) -> tuple[int, int, int] | None:
        """The shape of the target's best instruction for the problem's types."""

    def obstacle(self, problem: Problem) -> str | None:
        if self.product(problem):
            return None
        types = "{} and {} into {}".format(*(x.name for x in problem.arithmetic.unit_types))
        return f"{problem.target.name} has no such matrix instruction for {types}"

    def tiling_flaw(self, problem: Problem, variant: Variant) -> str | None:
        m, n, k = self.tiling(problem, variant).product
        least = m * variant.planes[0], n * variant.planes[1], k
        return small_tile_flaw(variant, least, "planes")

    def product_clocks(self, problem: Problem, variant: Variant) -> float:
        tiling = self.tiling(problem, variant)
        staged, products = tiling.staged(0), len(problem.arithmetic.products)
        multiplied = cl.f64 if tiling.arithmetic.precision == IN_F64 else staged.part
        loads = 1 / tiling.block[0] + 1 / tiling.block[1]
        stalls = (_DECODING if problem.is_coded else 1.3) if self.passes_registers else 1
        arithmetic = products / _PRODUCTS_PER_CLOCK[multiplied.itemsize]
        return float(stalls * (arithmetic + 1.16 * loads * staged.itemsize / 128))


class FragmentFamily(_PlaneFamily):
    settings: tuple[str, ...] = "tile", "planes", "loader", "reuse", "order"

    def __init__(self, buffers: tuple[int, int]) -> None:
        self.buffers = buffers

    def product(self, problem: Problem) -> tuple[int, int, int] | None:
        return _fragment_shape(problem)

    def is_contender(self, problem: Problem) -> bool:
        """A second stage costs more registers than it saves time."""
        return self.buffers == (1, 1) and not _instruction(problem)

    def variants(self, problem: Problem) -> Iterator[Variant]:
        m, _, k = self.product(problem) or (0, 0, 0)
        planes = (2, 2) if problem.target.plane_dim >= 32 else (4, 4)
        for side in 8 * min(m, 16), 4 * min(m, 16):
            yield Variant((side, side, max(k, 32)), planes, loader="strided")

    def tiling(self, problem: Problem, variant: Variant) -> FragmentTiling:
        product: Any = self.product(problem)
        return FragmentTiling(
            variant.tile, variant.planes, problem.arithmetic, product, variant.reuse
        )

    def stages(self, problem: Problem, variant: Variant) -> tuple[int, int]:
        return self.buffers


class AheadFamily(FragmentFamily):
    settings = "tile", "planes", "loader", "order"

    def is_contender(self, problem: Problem) -> bool:
        """It takes nearly all of 256 registers, which only plain loads of whole lines leave it."""
        is_plain = not (problem.is_coded or problem.narrow_bytes or problem.then)
        is_long = problem.a.form != "implicit" and problem.sizes[2] >= _LEAST_AHEAD_DEPTH
        fits = self.product(problem) == (16, 16, 16) and problem.target.plane_dim == 32
        return super().is_contender(problem) and is_plain and is_long and fits

    def variants(self, problem: Problem) -> Iterator[Variant]:
        for variant in super().variants(problem):
            depth = max(variant.tile[2], 2 * self.tiling(problem, variant).product[2])
            yield variant._replace(tile=(*variant.tile[:2], depth))

    def tiling_flaw(self, problem: Problem, variant: Variant) -> str | None:
        if variant.tile[2] < (least := 2 * self.tiling(problem, variant).product[2]):
            return f"a stage holds at least two products along K, which is {least}"
        return super().tiling_flaw(problem, variant)

    def product_clocks(self, problem: Problem, variant: Variant) -> float:
        return 0.93 * super().product_clocks(problem, variant)

    def design(self, problem: Problem, variant: Variant) -> TiledDesign:
        from cubelet.ops.matmul.designs.tiled import AheadDesign

        return AheadDesign(*super().design(problem, variant))


class OrderedFamily(FragmentFamily):
    def variants(self, problem: Problem) -> Iterator[Variant]:
        for variant in super().variants(problem):
            yield variant._replace(planes=(2 * variant.planes[0], 1), reuse="a")

    def tiling_flaw(self, problem: Problem, variant: Variant) -> str | None:
        if variant.planes[1] != 1:
            return "each plane has rows of its own, so there is one plane along N"
        return super().tiling_flaw(problem, variant)

    def sharings(self, variant: Variant, units: int) -> tuple[Sharing, Sharing]:
        return Sharing("tile_wise", units), Sharing(variant.loader, units)


class LoadingPlanesFamily(FragmentFamily):
    def obstacle(self, problem: Problem) -> str | None:
        chained = "its loading planes cannot follow a second product"
        return super().obstacle(problem) or (chained if problem.then else None)

    def loading_units(self, units: int) -> int:
        return units

    def design(self, problem: Problem, variant: Variant) -> TiledDesign:
        from cubelet.ops.matmul.designs.tiled import LoadingPlanesDesign

        return LoadingPlanesDesign(*super().design(problem, variant))


class InstructionFamily(_PlaneFamily):
    def product(self, problem: Problem) -> tuple[int, int, int] | None:
        if not (instruction := _instruction(problem)):
            return None
        m, n, k = instruction.shape
        return m, n, k // instruction.a.per_register if problem.arithmetic.in_words else k

    def sum_size(self, problem: Problem) -> int:
        running = _on_matrix_unit(problem).running_type.itemsize
        return max(running * (1 + problem.accumulator.is_complex), super().sum_size(problem))

    def variants(self, problem: Problem) -> Iterator[Variant]:
        size = max(problem.a.dtype.itemsize, problem.b.dtype.itemsize)
        found: Any = _instruction(problem)
        has_several_sums = (
            problem.accumulator.is_complex or found.combine != problem.arithmetic.combine
        )
        tiles = _CROWDED_TILES if min(found.shape) >= 16 else _INSTRUCTION_TILES
        narrow = [x for x in _NARROW_TILES if problem.sizes[1] <= x[1]]
        tiles = _SMALLER_TILES if has_several_sums else tiles + narrow
        for rows, columns, depth_bytes, planes in tiles:
            yield Variant((rows, columns, depth_bytes // size), planes)

    def tiling(self, problem: Problem, variant: Variant) -> InstructionTiling:
        product: Any = self.product(problem)
        instruction: Any = _instruction(problem)
        arithmetic = _on_matrix_unit(problem)
        if instruction.combine != arithmetic.combine:
            arithmetic = AndByXor(**vars(arithmetic))
        return InstructionTiling(variant.tile, variant.planes, arithmetic, product, instruction)


class TwoStageFamily(InstructionFamily):
    settings = "tile", "planes", "loader", "order"

    def obstacle(self, problem: Problem) -> str | None:
        if problem.scaled_depths and problem.arithmetic.factors[0].itemsize == 1:
            return "it cannot scale the sums of 8-bit products along K"
        return super().obstacle(problem)

    def is_contender(self, problem: Problem) -> bool:
        """Against the ring, only because it need not repack, and decodes any weights."""
        has_ring = problem.target.supports(hw.Feature.ASYNC_COPIES)
        return not has_ring or problem.narrow_bytes > 0 or problem.is_coded

    def stages(self, problem: Problem, variant: Variant) -> tuple[int, int]:
        return 2, 2


def _instruction(problem: Problem) -> hw.MatrixInstruction | None:
    return _best_instruction(problem.machine, _on_matrix_unit(problem))


def _on_matrix_unit(problem: Problem) -> Arithmetic:
    """No instruction multiplies all the digits of f32, but one for f64 does."""
    arithmetic = problem.arithmetic
    is_f32 = problem.a.dtype.part is problem.b.dtype.part is cl.f32 and not problem.is_coded
    if is_f32 and arithmetic.precision == "exact":
        return _widened(arithmetic, problem.machine)
    return arithmetic


@lru_cache(maxsize=256)
def _widened(arithmetic: Arithmetic, machine: Machine) -> Arithmetic:
    is_fast = machine.target.supports(hw.Feature.FAST_F64_MMA)
    return replace(arithmetic, precision=IN_F64) if is_fast else arithmetic


@lru_cache(maxsize=256)
def _best_instruction(machine: Machine, arithmetic: Arithmetic) -> hw.MatrixInstruction | None:
    find = partial(hw.find_instruction, machine.target, *arithmetic.unit_types)
    # Three sums leave few registers for operands, which a shallower instruction needs fewer of.
    if isinstance(arithmetic, Gaussian) and (shallow := find(shape=(16, 8, 4))):
        return shallow
    return find(combine=arithmetic.combine) or find(combine="xor")


def suits_matrix_unit(problem: Problem) -> bool:
    """Whether plain multiply-adds are no match for it: it takes fragments, or packed factors."""
    return bool(_fragment_shape(problem) or (problem.arithmetic.in_words and _instruction(problem)))


_fragment_shapes = lru_cache(maxsize=256)(cl.Target.fragment_shapes)


def _fragment_shape(problem: Problem) -> tuple[int, int, int] | None:
    arithmetic, (a, b) = problem.arithmetic, problem.arithmetic.factors
    shapes = _fragment_shapes(problem.target, a, problem.accumulator)
    is_plain = not (
        arithmetic.in_words or arithmetic.promotes or (problem.scaled_depths and a.itemsize == 1)
    )
    return (
        shapes[0] if shapes and is_plain and a is b and (a.itemsize <= 2 or a is cl.f32) else None
    )
