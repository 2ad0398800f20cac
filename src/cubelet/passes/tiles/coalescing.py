"""Finds tiles that can be kept in the same registers, so that a loop updates its tiles in place."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.layouts import Layout
from cubelet.passes.tiles.graph import MAPS, DefUseGraph, jump_arguments, tiles_of

_Live = frozenset[ir.Value]


def coalesce_registers(
    body: ir.Region, graph: DefUseGraph, layouts: Mapping[ir.Value, Layout]
) -> dict[ir.Value, ir.Value]:
    """For each tile, the one whose registers it has."""
    rivals = _Liveness(body).rivals
    groups = {tile: {tile} for tile in layouts}
    products = graph.of_kind(opcodes.TILE_PRODUCT)
    pairs = [(op.result, x) for op in products for x in _overwritten(op)]
    by_depth = sorted(graph.ops, key=lambda op: -len(graph.loops_around(op)))
    pairs += [pair for op in by_depth for pair in jump_arguments(op)]
    pairs += [(result, x) for op in by_depth for x in _overwritten(op) for result in op.results]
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


def _overwritten(op: ir.Op) -> Iterator[ir.Value]:
    """The operands that a result may replace, element by element."""
    if op.opcode is opcodes.TILE_PRODUCT:
        yield from (sums for sums in op.operands[2:] if sums not in op.operands[:2])
    elif op.opcode in MAPS:
        pairs = list(zip(op.operands, op.attributes["axes"], strict=False))
        moved = {
            x for x, axes in pairs if any(axis not in (n, None) for n, axis in enumerate(axes))
        }
        yield from (x for x, _ in pairs if x not in moved and x.shape == op.attributes["extents"])


class _Liveness:
    def __init__(self, body: ir.Region) -> None:
        self.rivals: defaultdict[ir.Value, set[ir.Value]] = defaultdict(set)
        self._beyond: defaultdict[tuple[ir.Op, ir.Opcode], _Live] = defaultdict(frozenset)
        before = None
        while before != self._beyond:
            before = dict(self._beyond)
            self._region(body)

    def _define(self, tiles: list[ir.Value], live: _Live) -> _Live:
        for tile in tiles:
            self.rivals[tile] |= {*live, *tiles} - {tile}
        return live - set(tiles)

    def _region(self, region: ir.Region) -> _Live:
        """The tiles that are needed at its start."""
        live: _Live = frozenset()
        for op in reversed(region):
            operands, results = tiles_of(op.operands), tiles_of(op.results)
            live = self._beyond[op.target, op.opcode] if op.target else self._define(results, live)
            if op.regions:
                self._beyond[op, opcodes.EXIT] = live
                live = frozenset().union(*map(self._region, op.regions))
                live = self._beyond[op, opcodes.REPEAT] = self._define(tiles_of(op.params), live)
            else:
                self._define(results, frozenset(operands) - set(_overwritten(op)))
            live |= frozenset(operands)
        return live
