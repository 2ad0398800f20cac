"""Casts operands that no matrix unit takes to a wider type that one does, and that holds them."""

from cubelet import ir
from cubelet.errors import Location
from cubelet.ir import opcodes
from cubelet.ir.types import BF16, F16, I8
from cubelet.passes.tiles.graph import DefUseGraph
from cubelet.passes.tiles.multipliers.choice import has_matrix_unit
from cubelet.passes.tiles.multipliers.parts import Product
from cubelet.passes.tiles.notes import Notes


def cast_narrow_operands(kernel: ir.Kernel, notes: Notes) -> None:
    graph = DefUseGraph(kernel.body)
    for op in graph.of_kind(opcodes.TILE_PRODUCT):
        (a, b), (*batch, rows, columns) = op.operands, op.result.shape
        types, sums = (a.type, b.type), op.result.type
        product = Product(tuple(batch), rows, columns, a.shape[-1], types, sums, (True, True))
        if has_matrix_unit(product, kernel.target):
            continue
        for wide in _wider_than(a.type):
            if has_matrix_unit(product._replace(operands=(wide, wide)), kernel.target):
                casts = [_cast(kernel, tile, wide, op.location) for tile in op.operands]
                place = graph.region[op].index(op)
                graph.region[op][place:place] = casts
                op.operands = [cast.result for cast in casts]
                text = f"no matrix unit multiplies {a.type} tiles here, so they are cast to {wide}"
                notes.add(op.location, text)
                break


def _wider_than(type: ir.ScalarType) -> list[ir.ScalarType]:
    """Some matrix units flush an f16 that is subnormal, and an e5m2 can be."""
    if type.is_float:
        return [BF16, F16] if type.width <= 8 else []
    return [I8] if type.width < 8 else []


def _cast(
    kernel: ir.Kernel, tile: ir.Value, type: ir.ScalarType, location: Location | None
) -> ir.Op:
    params = [ir.Value(x) for x in (kernel.index_type, kernel.index_type, tile.type)]
    function = ir.Function(params)
    function.results = [ir.Builder(function.body).cast(params[-1], type)]
    axes = tuple(n if extent > 1 else None for n, extent in enumerate(tile.shape))
    attributes = {"function": function, "axes": (axes,), "extents": tile.shape}
    op = ir.Op(opcodes.TILE_MAP, [tile], location, attributes=attributes)
    op.add_result(type).shape = tile.shape
    return op
