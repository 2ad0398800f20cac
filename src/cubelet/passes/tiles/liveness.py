"""Finds the tiles that are needed at the same time."""

import math
from collections import defaultdict
from collections.abc import Iterator

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.passes.tiles.graph import MAPS, tiles_of

_Live = frozenset[ir.Value]


def overwritten(op: ir.Op) -> Iterator[ir.Value]:
    """The operands that a result may replace, element by element."""
    if op.opcode is opcodes.TILE_PRODUCT:
        yield from (sums for sums in op.operands[2:] if sums not in op.operands[:2])
    elif op.opcode in MAPS:
        pairs = list(zip(op.operands, op.attributes["axes"], strict=False))
        moved = {
            x for x, axes in pairs if any(axis not in (n, None) for n, axis in enumerate(axes))
        }
        yield from (x for x, _ in pairs if x not in moved and x.shape == op.attributes["extents"])


class Liveness:
    def __init__(self, body: ir.Region) -> None:
        self.rivals: defaultdict[ir.Value, set[ir.Value]] = defaultdict(set)
        self.most_bytes = 0  # of the tiles that are needed at one time
        self._beyond: defaultdict[tuple[ir.Op, ir.Opcode], _Live] = defaultdict(frozenset)
        before = None
        while before != self._beyond:
            before = dict(self._beyond)
            self._region(body)

    def _define(self, tiles: list[ir.Value], live: _Live) -> _Live:
        for tile in tiles:
            self.rivals[tile] |= {*live, *tiles} - {tile}
        held = sum(math.prod(tile.shape) * tile.type.bytes for tile in {*live, *tiles})
        self.most_bytes = max(self.most_bytes, held)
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
                self._define(results, frozenset(operands) - set(overwritten(op)))
            live |= frozenset(operands)
        return live
