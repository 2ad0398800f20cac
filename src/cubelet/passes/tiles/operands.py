"""Prepares the operands of products."""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import F32, TF32
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.tiles.graph import DefUseGraph
from cubelet.passes.tiles.windows import Window


def prepare_operands(kernel: ir.Kernel) -> None:
    graph = DefUseGraph(kernel.body)
    for op in graph.of_kind(opcodes.TILE_PRODUCT):
        op.attributes["types"] = tuple(tile.type for tile in op.operands[:2])
        # A stage reads as well one way as the other, so a tile and its transpose can share one.
        sources = [_transposed_from(tile) for tile in op.operands[:2]]
        op.attributes["transposed"] = tuple(source is not None for source in sources)
        op.operands[:2] = [x or tile for x, tile in zip(sources, op.operands, strict=False)]
        for operand in range(2 * kernel.target.supports(ir.Feature.GROUP_MMA)):
            _round_while_staging(graph, op, operand)
        _sink_maker_of_a(graph, op)
    remove_dead_code(kernel)


def _transposed_from(tile: ir.Value) -> ir.Value | None:
    op = tile.op
    if op is None or op.opcode is not opcodes.TILE_MAP or op.attributes["axes"] != ((1, 0),):
        return None
    function = op.attributes["function"]
    return (
        op.operands[0]
        if len(tile.shape) == 2 and function.results == [function.params[2]]
        else None
    )


def _round_while_staging(graph: DefUseGraph, product: ir.Op, operand: int) -> None:
    """A tensor map can round a load of f32 to tf32, which group MMA takes with K contiguous."""
    tile = product.operands[operand]
    if not tile.op or not _only_rounds(tile.op) or not (load := tile.op.operands[0].op):
        return
    if load.opcode is not opcodes.TILE_LOAD or graph.uses[load.result] != [tile.op]:
        return
    transposed = list(product.attributes["transposed"])
    transposes = tile.op.attributes["axes"] == ((1, 0),)
    if Window.of(load).fastest == k_axis(product, operand) ^ transposes:
        transposed[operand] ^= transposes
        product.operands[operand], product.attributes["transposed"] = load.result, tuple(transposed)


def _only_rounds(op: ir.Op) -> bool:
    """Whether it casts a matrix of f32, or its transpose, to tf32."""
    if op.opcode is not opcodes.TILE_MAP or op.attributes["axes"] not in (((0, 1),), ((1, 0),)):
        return False
    function = op.attributes["function"]
    steps = [(x.opcode, x.operands, x.results) for x in function.body]
    is_cast = steps == [(opcodes.CAST, function.params[2:], function.results)]
    return is_cast and (op.operands[0].type, op.result.type) == (F32, TF32)


def _sink_maker_of_a(graph: DefUseGraph, product: ir.Op) -> None:
    """One instruction rounds and packs a pair, but only if no wait comes between the two."""
    maker, region = product.operands[0].op, graph.region[product]
    if maker is None or maker.opcode is not opcodes.TILE_MAP or graph.region[maker] is not region:
        return
    if [user for result in maker.results for user in graph.uses[result]] == [product]:
        region.remove(maker)
        region.insert(region.index(product), maker)


def k_axis(product: ir.Op, operand: int) -> int:
    """Among the axes of that operand's tile."""
    is_last_but_one: bool = bool(operand) != product.attributes["transposed"][operand]
    return len(product.operands[operand].shape) - 1 - is_last_but_one
