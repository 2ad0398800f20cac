"""A matrix by a few vectors, which takes as long as reading the matrix."""

from __future__ import annotations

import math
from collections.abc import Iterator

import cubelet as cl
from cubelet.ops.axes import next_power_of_two, pieces
from cubelet.ops.matmul.algorithms.costs import Speeds
from cubelet.ops.matmul.algorithms.family import Family, shared_memory_flaw
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.designs import Design
from cubelet.ops.matmul.loaders.stages import LINE_BYTES, Sharing
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.tiles.sums import SplitKTile

hw = cl.hardware

MOST_VECTORS = 8
_CUBE_DIM = 128
_LINES_AT_ONCE = 8  # of a unit. A small matrix is read at memory's speed only if all is in flight.
_MOST_PRODUCTS = 512  # by a unit, in a stage


class VectorFamily(Family):
    settings = ("tile",)

    def transposes(self, problem: Problem) -> bool:
        """So that the vectors are B."""
        m, n, _ = problem.sizes
        return m < n and not problem.then

    def obstacle(self, problem: Problem) -> str | None:
        if problem.sizes[1] > MOST_VECTORS:
            return f"it takes at most {MOST_VECTORS} vectors"
        if problem.b.form == "implicit":
            return "it takes vectors that are stored as such"
        is_packed = max(problem.a.dtype.lanes, problem.b.dtype.lanes) > 1
        if problem.scaled_depths or problem.has_zeros or is_packed:
            return "it cannot decode quantised values"
        if (
            problem.arithmetic.in_words
            and problem.a.storage.is_padded != problem.b.storage.is_padded
        ):
            return "its operands are padded differently"
        return "it cannot chain a second product" if problem.then else None

    def variants(self, problem: Problem) -> Iterator[Variant]:
        vectors, units, width = next_power_of_two(problem.sizes[1]), _CUBE_DIM, _width(problem)
        if _is_k_major(problem):
            planes = units // problem.target.plane_dim
            step = problem.target.plane_dim * width
            shapes = [(2 * planes, 2 * step)]
            has_room = not (problem.target.is_shader or problem.narrow_bytes) and vectors == 1
            if has_room and problem.sizes[2] > 2 * step:
                shapes = [
                    (
                        planes,
                        next_power_of_two(pieces(problem.sizes[2], step), _LINES_AT_ONCE) * step,
                    )
                ]
        else:
            shapes = [(lines * width, 4 * units // lines) for lines in (16, 4, 2)]
        for columns in dict.fromkeys([vectors, 1]):
            yield from (Variant((rows, columns, depth)) for rows, depth in shapes)

    def flaw(self, problem: Problem, variant: Variant) -> str | None:
        (rows, columns, depth), sharing = variant.tile, _sharing(problem)
        if any(side.bit_count() != 1 for side in variant.tile):
            return "the sides of its tile are powers of two"
        teams = sharing.teams(problem.target.plane_dim)
        if rows * depth < sharing.units or rows < teams or columns > MOST_VECTORS:
            return "its tile is too small to share out, or has too many columns"
        if rows * columns * depth > _MOST_PRODUCTS * sharing.units:
            return f"a unit takes at most {_MOST_PRODUCTS} products of a stage"
        seats = sharing.units // (
            teams if _is_k_major(problem) else max(rows // _width(problem), 1)
        )
        return shared_memory_flaw(
            problem, SplitKTile.shared_bytes(seats, (rows, columns), problem.accumulator)
        )

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        products = math.prod(variant.tile)
        if _is_k_major(problem) and variant.tile[:2] == (_CUBE_DIM // problem.target.plane_dim, 1):
            return Speeds(products / 160, stage_latency=900, resident_cubes=8)
        # Group MMA reads one large matrix a little sooner.
        has_rival = (
            problem.target.supports(hw.Feature.GROUP_MMA) and not problem.a.storage.is_batched
        )
        rivalry = 2500 * has_rival
        return Speeds(products / 39, stage_latency=1790, resident_cubes=8, start_clocks=rivalry)

    def design(self, problem: Problem, variant: Variant) -> Design:
        from cubelet.ops.matmul.designs.vectors import VectorDesign

        rows, columns, depth = variant.tile
        stage = hw.SharedLayout(rows, depth, problem.a.dtype, _is_k_major(problem))
        loading = stage, _sharing(problem), _width(problem)
        return VectorDesign((rows, columns), variant.order, problem.arithmetic, *loading)


def _is_k_major(problem: Problem) -> bool:
    return problem.a.storage.is_k_major


def _width(problem: Problem) -> int:
    return min(LINE_BYTES // problem.a.dtype.itemsize, 8)


def _sharing(problem: Problem) -> Sharing:
    return Sharing("tile_wise" if _is_k_major(problem) else "cyclic", _CUBE_DIM)
