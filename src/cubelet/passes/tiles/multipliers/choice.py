"""Chooses the number of units, and a way to multiply for each product."""

from __future__ import annotations

import math

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang.hardware import GROUP_DIM
from cubelet.passes.tiles.graph import MAPS, DefUseGraph, jump_arguments, tiles_of
from cubelet.passes.tiles.liveness import Liveness
from cubelet.passes.tiles.multipliers import fragments, groups, planes
from cubelet.passes.tiles.multipliers.groups import BLOCK_ROWS
from cubelet.passes.tiles.multipliers.parts import Multiplier, Product
from cubelet.passes.tiles.multipliers.plain import PlainMultiplier
from cubelet.passes.tiles.notes import Notes
from cubelet.passes.tiles.operands import k_axis
from cubelet.passes.tiles.windows import Window

_ELEMENTS_PER_UNIT = 16
# Of tiles, in a unit's registers. With 16 more registers for arithmetic, they come to 64 and 128,
# at which a multiprocessor holds a half and a quarter of the units that it could.
_USUAL_HELD_BYTES, _MOST_HELD_BYTES = 4 * 48, 4 * 112
_WORD_BYTES = 4  # in which a shader holds a narrow value
_SUMS_PER_UNIT = 64
_LARGE_FRAGMENT = 16
_LEAST_UNITS, _MOST_UNITS = 32, 1024
_USUAL_MULTIPLYING_UNITS, _MOST_MULTIPLYING_UNITS = 128, 256


def product_of(op: ir.Op) -> Product:
    (a, b), (*batch, rows, columns) = op.operands[:2], op.result.shape
    majors, depth = (
        (_fastest(a) == k_axis(op, 0), _fastest(b) == k_axis(op, 1)),
        a.shape[k_axis(op, 0)],
    )
    return Product(
        tuple(batch), rows, columns, depth, op.attributes["types"], op.result.type, majors
    )


def _fastest(tile: ir.Value) -> int:
    """The axis along which it was contiguous in memory."""
    op = tile.op
    if op and op.opcode is opcodes.TILE_LOAD:
        return Window.of(op).fastest
    if op and op.opcode in MAPS:
        for source, axes in zip(op.operands, op.attributes["axes"], strict=False):
            is_whole = math.prod(source.shape) == math.prod(tile.shape)
            if is_whole and (axis := axes[_fastest(source)]) is not None:
                return int(axis)
    return len(tile.shape) - 1


def unit_count(graph: DefUseGraph, target: ir.Target, plane_count: int) -> int:
    shapes = [tile.shape for op in graph.ops for tile in tiles_of(op.results + op.operands)]
    shapes += [op.attributes["extents"] for op in graph.of_kind(*MAPS)]
    if plane_count or target.vector_bytes or not shapes:
        units = max(plane_count, 1) * target.plane_dim
        # A hint must not leave so few units that their memory cannot hold the tiles.
        tiles = (tile for op in graph.ops for tile in tiles_of(op.results + op.params))
        needed = sum(math.prod(tile.shape) * max(tile.type.bytes, _WORD_BYTES) for tile in tiles)
        while not target.vector_bytes and needed > units * target.max_local_bytes:
            units *= 2
        return min(units, target.max_cube_dim)
    products = list(map(product_of, graph.of_kind(opcodes.TILE_PRODUCT)))
    rows = max((x.rows for x in products if groups.has_instruction(x, target)), default=0)
    if _fills_groups(rows, 1):
        blocks = -(-rows // BLOCK_ROWS)
        return GROUP_DIM * (blocks if blocks <= 3 else 2)
    wanted, most = max(map(math.prod, shapes)) // _ELEMENTS_PER_UNIT, _MOST_UNITS
    if products:
        sums = sum(math.prod((*x.batch, x.rows, x.columns)) for x in products)
        is_roomy = all(_fits_a_large_block(x, target) for x in products)
        wanted = max(sums // (_SUMS_PER_UNIT << is_roomy), min(wanted, _USUAL_MULTIPLYING_UNITS))
        most = _MOST_MULTIPLYING_UNITS
    else:
        wanted = _units_without_products(graph, wanted)
    units = 1 << (max(wanted, _LEAST_UNITS, target.plane_dim) - 1).bit_length()
    return min(units, most, target.max_cube_dim)


def _units_without_products(graph: DefUseGraph, usual: int) -> int:
    """Fewer repeat less of a reduction's shuffles. More keep more loads on their way."""
    held = Liveness(graph.body).most_bytes
    if graph.of_kind(opcodes.TILE_REDUCE):
        return min(max(usual // 2, held // _MOST_HELD_BYTES), usual)
    return 2 * usual if held > usual * _USUAL_HELD_BYTES else usual


def _fits_a_large_block(product: Product, target: ir.Target) -> bool:
    """Whether a plane does best with 64 by 64 sums, as it does on NVIDIA's matrix units."""
    if product.sums.bytes != _WORD_BYTES or target.plane_dim != _LEAST_UNITS:
        return False
    if target.supports(ir.Feature.ASYNC_COPIES):
        return planes.instruction_for(product, target) is not None
    return min(fragments.shape_for(product, target) or [0]) >= _LARGE_FRAGMENT


def has_matrix_unit(product: Product, target: ir.Target) -> bool:
    ways = groups.has_instruction, planes.instruction_for, fragments.shape_for
    return any(way(product, target) for way in ways)


def _fills_groups(rows: int, count: int) -> bool:
    return 2 * rows > count * BLOCK_ROWS


def takes_groups(product: Product, target: ir.Target, units: int) -> bool:
    is_filled = units % GROUP_DIM == 0 and _fills_groups(product.rows, units // GROUP_DIM)
    return is_filled and groups.has_instruction(product, target)


def multipliers(
    graph: DefUseGraph, target: ir.Target, units: int, notes: Notes
) -> dict[ir.Op, Multiplier]:
    ops = graph.of_kind(opcodes.TILE_PRODUCT)
    keeps_rows = bool(graph.of_kind(opcodes.TILE_REDUCE, opcodes.TILE_SCAN)) or any(
        follows_a_product(op.operands[0]) for op in ops
    )

    def best(op: ir.Op) -> Multiplier:
        product = product_of(op)
        if takes_groups(product, target, units):
            return groups.GroupMultiplier(product, units)
        if groups.has_instruction(product, target):
            notes.add(
                op.location,
                f"this product cannot use group MMA, which takes {BLOCK_ROWS} rows for four planes",
            )
        if units % target.plane_dim == 0 and planes.instruction_for(product, target):
            return planes.PlaneMultiplier(product, units, target, keeps_rows)
        if units % target.plane_dim == 0 and fragments.shape_for(product, target):
            return fragments.FragmentMultiplier(product, units, target)
        if target.matrix_instructions or target.opaque_products:
            what = "a batch of matrices" if product.batch else f"{product.operands[0]} tiles here"
            notes.add(op.location, f"no matrix unit multiplies {what}, so plain multiply-adds do")
        return PlainMultiplier(product, units, target)

    return {op: best(op) for op in ops}


def follows_a_product(tile: ir.Value) -> bool:
    pending, seen = [tile.op], set()
    while pending:
        op = pending.pop()
        if op and op.opcode is opcodes.TILE_PRODUCT:
            return True
        if op and op.opcode in MAPS and op not in seen:
            seen.add(op)
            pending += (source.op for source in tiles_of(op.operands))
        elif op and op.regions and op not in seen:
            seen.add(op)
            handed = (x for jump in ir.walk([op]) for _, x in jump_arguments(jump))
            pending += (source.op for source in handed if source.shape)
    return False
