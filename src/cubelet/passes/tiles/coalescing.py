"""Finds tiles that can be kept in the same registers, so that a loop updates its tiles in place."""

from collections.abc import Mapping

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.layouts import Layout
from cubelet.passes.tiles.graph import DefUseGraph, jump_arguments
from cubelet.passes.tiles.liveness import Liveness, overwritten


def coalesce_registers(
    body: ir.Region, graph: DefUseGraph, layouts: Mapping[ir.Value, Layout]
) -> dict[ir.Value, ir.Value]:
    """For each tile, the one whose registers it has."""
    rivals = Liveness(body).rivals
    groups = {tile: {tile} for tile in layouts}
    products = graph.of_kind(opcodes.TILE_PRODUCT)
    pairs = [(op.result, x) for op in products for x in overwritten(op)]
    by_depth = sorted(graph.ops, key=lambda op: -len(graph.loops_around(op)))
    pairs += [pair for op in by_depth for pair in jump_arguments(op)]
    pairs += [(result, x) for op in by_depth for x in overwritten(op) for result in op.results]
    for a, b in pairs:
        if (
            a in groups
            and b in groups
            and (a.type, a.shape, layouts[a]) == (b.type, b.shape, layouts[b])
        ):
            joined = groups[a] | groups[b]
            if not any(rivals[tile] & joined for tile in joined):
                groups |= dict.fromkeys(joined, joined)
    return {tile: min(group, key=lambda x: x.serial) for tile, group in groups.items()}
