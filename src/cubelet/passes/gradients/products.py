"""Finds loops whose sums, over all cubes, are one product of two whole matrices.

Each cube would add a part to every tile of the operands' gradients that it loaded, by atomics. It
is far quicker to gather the sums' own gradient in a matrix, and multiply that as a whole.
"""

from __future__ import annotations

from typing import NamedTuple

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import F32, TF32
from cubelet.passes.gradients.building import Steps, only_counts
from cubelet.passes.gradients.program import ForwardProgram
from cubelet.passes.gradients.sizes import Affine, Sizes
from cubelet.passes.gradients.tile_rules import only_moves
from cubelet.passes.tiles.fusion import summands
from cubelet.passes.tiles.graph import DefUseGraph


class Matrices(NamedTuple):
    """A batch of them, within a tensor."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class MatrixAccess(NamedTuple):
    """A load or a store of a matrix's tile."""

    op: ir.Op
    is_transposed: bool = False

    def part(self, number: int) -> list[ir.Value]:
        """The corner, the extents or the strides."""
        return self.op.operands[3 + 2 * number :][:2][:: -1 if self.is_transposed else 1]

    def matrices(self, sizes: Sizes, batch: Affine, most: tuple[int, ...]) -> Matrices | None:
        offset, *rest = map(sizes.of, [self.op.operands[2], *self.part(1), *self.part(2)])
        if any(x.terms for x in rest) or not sizes.always_holds(self.op.operands[1]):
            return None
        step = next((offset.terms.get(x, 0) for x, n in batch.terms.items() if n == 1), 0)
        if offset != batch * step + Affine(offset.constant):
            return None
        rows, columns, *strides = (x.constant for x in rest)
        shape = most[0], min(rows, most[1]), min(columns, most[2])
        return Matrices(offset.constant, shape, (step, *strides))


class ProductSizes(NamedTuple):
    """A product at the sizes of one launch."""

    batch_axis: int | None  # of the cubes
    batch: Affine
    shape: tuple[int, int, int, int]  # batch, rows, columns and depth, in whole tiles


class ProductLoop(NamedTuple):
    op: ir.Op
    loop: ir.Op
    sums: ir.Value  # the loop's result
    left: MatrixAccess
    right: MatrixAccess
    store: MatrixAccess | None  # if nothing else becomes of the sums

    def whole(self, sizes: Sizes) -> ProductSizes | None:
        """None unless the cubes take each tile of the result once."""
        (rows, depth), columns = self.op.operands[0].shape, self.sums.shape[1]
        (top, along), (down, left) = (map(sizes.of, x.part(0)) for x in (self.left, self.right))
        step = sizes.of(self.loop.params[0])
        steps = sizes.of(Steps.of(self.loop).end).known
        if not steps or not along == down == step * depth or top.terms.keys() & left.terms.keys():
            return None
        cubes = list(map(sizes.of, sizes.program.positions[:3]))
        used = top.terms.keys() | left.terms.keys()
        rest = [n for n, x in enumerate(cubes) if x.terms.keys() - used]
        batch = cubes[rest[0]] if rest else Affine()
        if (
            len(rest) > 1
            or used & batch.terms.keys()
            or not used <= {y for x in cubes for y in x.terms}
        ):
            return None
        extents = [int(sizes.spread(batch).highest) + 1]
        for corner, side in (top, rows), (left, columns):
            lowest, highest, _, is_dense = sizes.spread(corner + sizes.variable("within", side))
            if lowest or not is_dense:
                return None
            extents.append(int(highest) + 1)
        return ProductSizes(rest[0] if rest else None, batch, (*extents, steps * depth))  # type: ignore[arg-type]

    def stores_in_place(self, sizes: Sizes) -> bool:
        corner = self.left.part(0)[0], self.right.part(0)[1]
        return bool(self.store) and [*map(sizes.of, self.store.part(0))] == [*map(sizes.of, corner)]  # type: ignore[union-attr]


def find(program: ForwardProgram) -> list[ProductLoop]:
    graph, found = DefUseGraph(program.body), []
    for loop in (x for x in program.body if x.opcode is opcodes.LOOP and not only_counts(x)):
        steps = Steps.of(loop)
        for before, after, sums in zip(steps.state, steps.following, loop.results, strict=True):
            if (op := _added(graph, before, after)) is None or graph.parent.get(op) is not loop:
                continue
            left, right = map(_loaded, op.operands)
            if not (left and right and left.op.result.type is right.op.result.type):
                continue
            if {left.op.buffer, right.op.buffer} & program.gradients.keys():
                found.append(ProductLoop(op, loop, sums, left, right, _stored(graph, sums)))
    return found


def _added(graph: DefUseGraph, before: ir.Value, after: ir.Value) -> ir.Op | None:
    """The product that is added at each step, if nothing else sees the sums on their way."""
    addition = after.op
    if not addition or addition.opcode is not opcodes.TILE_MAP or len(after.shape) != 2:
        return None
    term = next((x for x, other in summands(addition) if other is before), None)
    if not (term and term.op and term.op.opcode is opcodes.TILE_PRODUCT):
        return None
    is_private = [len(graph.uses[x]) for x in (before, term, after)] == [2, 1, 1]
    return term.op if is_private else None


def _loaded(tile: ir.Value) -> MatrixAccess | None:
    is_transposed = False
    while (op := tile.op) and only_moves(op):
        (source,), (axes,) = op.operands, op.attributes["axes"]
        is_kept = source.type is tile.type or (source.type, tile.type) == (F32, TF32)
        if axes not in ((0, 1), (1, 0)) or len(tile.shape) != 2 or not is_kept:
            return None
        tile, is_transposed = source, is_transposed != (axes == (1, 0))
    if not op or op.opcode is not opcodes.TILE_LOAD or op.buffer.space is not ir.Space.GLOBAL:
        return None
    is_usual = tile.type.is_float and not tile.type.is_storage
    return (
        MatrixAccess(op, is_transposed)
        if is_usual and op.operands[0] == ir.Constant(tile.type, 0)
        else None
    )


def _stored(graph: DefUseGraph, tile: ir.Value) -> MatrixAccess | None:
    while len(graph.uses[tile]) == 1 and (op := graph.uses[tile][0]) not in graph.parent:
        if op.opcode is opcodes.TILE_STORE:
            return MatrixAccess(op)
        if (
            not only_moves(op)
            or op.attributes["axes"] != ((0, 1),)
            or op.result.shape != tile.shape
        ):
            break
        tile = op.result
    return None
