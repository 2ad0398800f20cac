"""What the algorithms share whose units read lines into stages."""

from __future__ import annotations

from abc import abstractmethod
from functools import lru_cache
from typing import TYPE_CHECKING

import cubelet as cl
from cubelet.ops.matmul.algorithms.costs import LayoutPenalty, Speeds
from cubelet.ops.matmul.algorithms.family import Family, shared_memory_flaw
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.loaders.stages import Sharing
from cubelet.ops.matmul.parts import Tiling
from cubelet.ops.matmul.problem import Problem

if TYPE_CHECKING:
    from cubelet.ops.matmul.designs.tiled import TiledDesign

_MOST_SUM_BYTES = 512  # in a unit's registers
_MOST_LOADED_BYTES = 512  # of a stage, by a unit
_LEAST_REPACKED_SIDE = 512  # with fewer rows of the other operand, a copy costs more than it saves
_MEMORY_LATENCY = 1230
_INDEXING = 0.02  # clocks for a byte of an implicit A
_REGISTER_BYTES = 2**18  # of a multiprocessor
_OTHER_REGISTER_BYTES = 224  # of a unit


class TiledFamily(Family):
    passes_registers = True  # on the way to shared memory
    can_stream = True

    @abstractmethod
    def tiling(self, problem: Problem, variant: Variant) -> Tiling: ...

    @abstractmethod
    def tiling_flaw(self, problem: Problem, variant: Variant) -> str | None: ...

    @abstractmethod
    def stages(self, problem: Problem, variant: Variant) -> tuple[int, int]:
        """Of A and of B."""

    @abstractmethod
    def product_clocks(self, problem: Problem, variant: Variant) -> float:
        """For one multiply-add, with its share of the loads from shared memory."""

    def sharings(self, variant: Variant, units: int) -> tuple[Sharing, Sharing]:
        """For A and for B, where so many units multiply."""
        return (Sharing(variant.loader, units),) * 2

    def loading_units(self, units: int) -> int:
        """Those that a cube has besides the ones that multiply."""
        return 0

    def sum_size(self, problem: Problem) -> int:
        """The bytes of registers that one element of the result takes."""
        return max(problem.accumulator.itemsize, 4)

    def repacks(self, problem: Problem) -> bool:
        return problem.may_repack and min(problem.sizes) >= _LEAST_REPACKED_SIDE

    def flaw(self, problem: Problem, variant: Variant) -> str | None:
        target, (rows, columns, depth) = problem.target, variant.tile
        if any(n.bit_count() != 1 for n in variant.tile + variant.planes + variant.units):
            return "the sides of its tile, and of its grid of planes or units, are powers of two"
        if flaw := self.tiling_flaw(problem, variant):
            return flaw
        units = self.tiling(problem, variant).cube_dim(target.plane_dim)
        if (cube_dim := units + self.loading_units(units)) > target.max_cube_dim:
            return (
                f"it needs cubes of {cube_dim} units, and {target.name} has {target.max_cube_dim}"
            )
        if self._sum_bytes(problem, variant) > _MOST_SUM_BYTES * units:
            return f"a unit has registers for at most {_MOST_SUM_BYTES} bytes of sums"
        for side, sharing in zip((rows, columns), self.sharings(variant, units), strict=True):
            if side * depth < sharing.units or not 0 < sharing.teams(target.plane_dim) <= side:
                return "a stage is too small for its loader to share out"
            if side * depth * problem.a.dtype.itemsize > _MOST_LOADED_BYTES * sharing.units:
                return f"a unit loads at most {_MOST_LOADED_BYTES} bytes of a stage"
        if problem.then and not problem.sizes[1]:
            return "the first product has no columns"
        if problem.then and problem.then.arithmetic != problem.arithmetic:
            return "both products must have the same types"
        if problem.then and not max(problem.sizes[1], depth) <= columns:
            return "a tile must span the first product's columns, and a stage's K"
        return shared_memory_flaw(
            problem, self.shared_bytes(problem, variant, self.stages(problem, variant))
        )

    def shared_bytes(self, problem: Problem, variant: Variant, stages: tuple[int, int]) -> int:
        tiling, (_, columns, depth) = self.tiling(problem, variant), variant.tile
        a, b = _stage_bytes(tiling, problem.target)
        total: int = stages[0] * a + stages[1] * b + tiling.scratch_bytes
        if problem.then:
            total += columns // depth * a + b + tiling.scratch_bytes
        return total

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        stages, (rows, columns, depth) = self.stages(problem, variant), variant.tile
        units = self.tiling(problem, variant).cube_dim(problem.target.plane_dim)
        waiting = (rows + columns) * depth * problem.a.dtype.itemsize * self.passes_registers
        registers = self._sum_bytes(problem, variant) + waiting + _OTHER_REGISTER_BYTES * units
        target = problem.target
        shared_bytes = max(target.max_shared_bytes, target.multiprocessor_shared_bytes)
        fitting = shared_bytes // self.shared_bytes(problem, variant, stages)
        resident = max(min(_REGISTER_BYTES // registers, fitting), 1)
        arithmetic = rows * columns * depth * self.product_clocks(problem, variant)
        if problem.a.form == "implicit":
            arithmetic += _INDEXING * rows * depth * problem.a.dtype.itemsize
        return Speeds(arithmetic, _MEMORY_LATENCY / max(stages[1] - 1, 1), resident)

    def layout_penalty(self, problem: Problem) -> LayoutPenalty:
        if self.repacks(problem):
            return LayoutPenalty(problem.narrow_bytes)
        return LayoutPenalty(
            slowdown=2.5 if problem.narrow_bytes and problem.a.dtype.itemsize < 4 else 1
        )

    def design(self, problem: Problem, variant: Variant) -> TiledDesign:
        from cubelet.ops.matmul.designs.tiled import Feed, TiledDesign

        tiling, target = self.tiling(problem, variant), problem.target
        units = tiling.cube_dim(target.plane_dim)

        def feed(product: Problem, operand: int) -> Feed:
            layouts = tiling.layout(operand, False, target), tiling.layout(operand, True, target)
            return Feed(layouts, self.sharings(variant, units)[operand], self.repacks(product))

        feeds = (
            feed(problem, 0),
            feed(problem, 1),
            *([feed(problem.then, 1)] if problem.then else []),
        )
        stages, cube_dim = self.stages(problem, variant), units + self.loading_units(units)
        return TiledDesign(tiling, variant.order, stages, feeds, cube_dim)

    def _sum_bytes(self, problem: Problem, variant: Variant) -> int:
        parts = variant.units[2] if variant.units else 1
        return variant.tile[0] * variant.tile[1] * parts * self.sum_size(problem)


def small_tile_flaw(variant: Variant, least: tuple[int, ...], sharers: str) -> str | None:
    if all(side >= need for side, need in zip(variant.tile, least, strict=True)):
        return None
    return f"those {sharers} need a tile of at least {'x'.join(map(str, least))}"


@lru_cache(maxsize=1024)
def _stage_bytes(tiling: Tiling, target: cl.Target) -> list[int]:
    """Of A and of B, whichever their order."""
    return [
        max(tiling.layout(operand, order, target).bytes for order in (True, False))
        for operand in range(2)
    ]
