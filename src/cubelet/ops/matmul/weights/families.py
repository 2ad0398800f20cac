"""What `matvec` and `group_mma` become for 16-bit activations by narrow weights."""

from __future__ import annotations

import math
from collections.abc import Iterator

import cubelet as cl
from cubelet.ops.axes import next_power_of_two, pieces
from cubelet.ops.matmul.algorithms.boxed import BoxedFamily
from cubelet.ops.matmul.algorithms.costs import LayoutPenalty, Speeds
from cubelet.ops.matmul.algorithms.family import Family, shared_memory_flaw
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.designs import Design
from cubelet.ops.matmul.loaders.boxes import BLOCK_ROWS, SWIZZLE_BYTES
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.problem import Operand, Problem
from cubelet.ops.matmul.tiles.ahead import QUAD
from cubelet.ops.matmul.tiles.sums import SplitKTile

hw = cl.hardware

_MOST_VECTORS = 16
_PLANES = 8
_COLUMNS = 8  # of a plane's instruction
_MOST_ROW_STEPS = 64  # of a plane's stage, which give each unit eight lines in flight
_STEP = 16  # along K, of one instruction
_MOST_SUMS = 128  # in a unit's registers
_LONG_DEPTH, _LONG_TILES = 512, [(16, 128), (32, 128)]  # for 4-bit weights by few rows
_GROUP_TILES = [
    (16, 128, 256), (32, 128, 256), (64, 128, 256), (128, 128, 128), (192, 128, 64), (256, 128, 64),
]  # fmt: skip


def _obstacle(weights: Operand, other: Operand, grain: int) -> str | None:
    if other.form == "implicit":
        return "with weights, it takes rows that are stored as such"
    if other.form == "gathered" and other.storage.box_obstacle:
        return other.storage.box_obstacle
    if (coding := weights.coding) and weights.dtype.lanes > 1 and not coding.packs_k:
        return "it takes weights that are packed along K"
    if coding and coding.scaled_depth % grain:
        return f"it takes scales for multiples of {grain} along K"
    return None


class FewVectorsFamily(Family):
    settings = ("tile",)

    def transposes(self, problem: Problem) -> bool:
        """So that weights are A."""
        return problem.a.dtype.itemsize >= problem.b.dtype.itemsize

    def obstacle(self, problem: Problem) -> str | None:
        if problem.sizes[1] > _MOST_VECTORS:
            return f"it takes weights by at most {_MOST_VECTORS} vectors"
        return _obstacle(problem.a, problem.b, _span(problem.a) // QUAD)

    def is_contender(self, problem: Problem) -> bool:
        """With 16 vectors a tall tile takes too many registers, and group MMA is then faster."""
        problem = problem.transposed() if self.transposes(problem) else problem
        is_crowded = problem.sizes[1] > 8 and _even_rows(problem) > 32
        return not (is_crowded and problem.target.supports(hw.Feature.GROUP_MMA))

    def variants(self, problem: Problem) -> Iterator[Variant]:
        (_, n, k), span = problem.sizes, _span(problem.a)
        rows = min(_even_rows(problem), 64 if n <= 8 else 32)
        steps = next_power_of_two(pieces(k, span), _PLANES * _MOST_ROW_STEPS // rows)
        yield Variant((rows, max(next_power_of_two(n), _COLUMNS // steps), steps * span))

    def flaw(self, problem: Problem, variant: Variant) -> str | None:
        rows, columns, depth = variant.tile
        if rows not in (16, 32, 64) or columns not in (1, 2, 4, 8, 16):
            return "with weights, a tile has 16, 32 or 64 rows, and 1, 2, 4, 8 or 16 columns"
        least, most = _span(problem.a) * _folds(variant), 64 * _span(problem.a)
        if not least <= depth <= most or depth.bit_count() > 1:
            return f"with these weights, that tile's K is a power of two from {least} to {most}"
        parts = _planes(problem, variant)[1] * _folds(variant)
        return shared_memory_flaw(problem, SplitKTile.shared_bytes(parts, (rows, columns), cl.f32))

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        rows, columns, depth = variant.tile
        return Speeds((rows + columns) * depth / 128, 300, resident_cubes=2)

    def layout_penalty(self, problem: Problem) -> LayoutPenalty:
        copied = [x for x in (problem.a, problem.b) if x.narrow_bytes or not x.storage.is_k_major]
        return LayoutPenalty(sum(x.stored_bytes for x in copied))

    def design(self, problem: Problem, variant: Variant) -> Design:
        from cubelet.ops.matmul.weights.designs import FewVectorsDesign

        planes = _planes(problem, variant)
        return FewVectorsDesign(variant.tile, variant.order, planes, _folds(variant))


def _even_rows(problem: Problem) -> int:
    """A tile for each multiprocessor leaves room for the next kernel's to fetch ahead."""
    share = pieces(problem.batch_size * problem.sizes[0], problem.machine.multiprocessors)
    return max(next_power_of_two(share), 16)


def _span(weights: Operand) -> int:
    """Along K, of a line for each unit of a quad."""
    return QUAD * LINE_BYTES * weights.dtype.lanes


def _folds(variant: Variant) -> int:
    """The columns of an instruction that each vector has."""
    return max(_COLUMNS // variant.tile[1], 1)


def _planes(problem: Problem, variant: Variant) -> tuple[int, int]:
    """Along the rows, and along K."""
    (rows, _, depth), folds = variant.tile, _folds(variant)
    parts = min(depth // (_span(problem.a) * folds), _PLANES)
    return min(_PLANES // parts, folds, rows * folds // 16), parts


class GroupWeightFamily(BoxedFamily):
    settings = "tile", "stages", "cluster", "order"

    def stage_bytes(self, problem: Problem, variant: Variant) -> int:
        rows, columns, depth = variant.tile
        return (2 * rows + columns // problem.b.dtype.lanes) * depth

    def transposes(self, problem: Problem) -> bool:
        """So that weights are B."""
        return problem.a.dtype.itemsize < problem.b.dtype.itemsize

    def obstacle(self, problem: Problem) -> str | None:
        return super().obstacle(problem) or _obstacle(problem.b, problem.a, _STEP)

    def variants(self, problem: Problem) -> Iterator[Variant]:
        """A unit holds the scales of two stages, so a stage has at most four blocks."""
        most = 4 * math.gcd(SWIZZLE_BYTES // 4 * problem.b.dtype.lanes, *problem.scaled_depths)
        for rows, columns, depth in _GROUP_TILES:
            yield Variant((rows, columns, min(depth, most)))
        if not _long_stage_flaw(problem):
            yield from (Variant((*tile, _LONG_DEPTH)) for tile in _LONG_TILES)

    def flaw(self, problem: Problem, variant: Variant) -> str | None:
        rows, columns, depth = variant.tile
        is_long = depth == _LONG_DEPTH
        if is_long and (flaw := _long_stage_flaw(problem)):
            return flaw
        sides = {columns} if is_long else {columns, depth}
        if rows % 8 or rows > 256 or not sides <= {64, 128, 256}:
            return "with weights, a tile has up to 256 rows in eights; 64, 128 or 256 columns and K"
        if rows * columns // _consumers(variant) > _MOST_SUMS * hw.GROUP_DIM:
            return f"a unit has registers for at most {_MOST_SUMS} sums"
        if problem.a.form == "gathered" and rows % 16:
            return "a tile's gathered rows come in sixteens"
        if variant.cluster > 1:
            return "with weights, it has no clusters"
        return self.ring_flaw(problem, variant, _handed_bytes(variant))

    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        rows, columns, depth = variant.tile
        instructions = columns // BLOCK_ROWS * depth // _STEP
        fewest = 24 if depth < _LONG_DEPTH else 22 if _consumers(variant) <= 2 else 21
        return Speeds(instructions * max(0.4 * rows, fewest), 150, start_clocks=1070)

    def layout_penalty(self, problem: Problem) -> LayoutPenalty:
        operands = problem.a, problem.b
        copied = [x for x in operands if x.storage.box_obstacle or not x.storage.is_k_major]
        return LayoutPenalty(sum(x.stored_bytes for x in copied))

    def design(self, problem: Problem, variant: Variant) -> Design:
        from cubelet.ops.matmul.weights.designs import GroupWeightDesign

        stages = variant.stages or self.fitting_stages(problem, variant, _handed_bytes(variant))
        return GroupWeightDesign(
            variant.tile,
            variant.order,
            problem.arithmetic,
            stages,
            _consumers(variant),
        )


def _long_stage_flaw(problem: Problem) -> str | None:
    has_long_blocks = not any(4 * depth % _LONG_DEPTH for depth in problem.scaled_depths)
    if problem.b.dtype.lanes > 1 and has_long_blocks and not problem.is_scattered:
        return None
    return f"a K of {_LONG_DEPTH} is for 4-bit weights in blocks of 128 or more, and rows in order"


def _handed_bytes(variant: Variant) -> int:
    return 4 * variant.tile[0] * variant.tile[1] * (_consumers(variant) == 4)


def _consumers(variant: Variant) -> int:
    """Four take a plane's instruction, in place of group MMA."""
    rows, columns, depth = variant.tile
    if rows <= 16 and (columns, depth) == (2 * BLOCK_ROWS, _LONG_DEPTH):
        return 4
    return 2 if columns > BLOCK_ROWS else 1


FAMILIES: dict[str, Family] = {"matvec": FewVectorsFamily(), "group_mma": GroupWeightFamily()}
