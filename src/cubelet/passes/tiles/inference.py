"""Chooses each tile's layout. It never fails: where two disagree, the lowering converts.

Products have theirs from the matrix unit. Those spread to the tiles that they meet, and what is
left starts from the order of memory.
"""

import math
from collections.abc import Container, Iterator, Mapping

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.layouts import Axis, Layout
from cubelet.passes.alignment import Factors
from cubelet.passes.tiles import shares
from cubelet.passes.tiles.graph import MAPS, DefUseGraph, jump_arguments, tiles_of
from cubelet.passes.tiles.windows import Window

_Guess = tuple[ir.Value, Layout]
_COMBINATIONS = opcodes.TILE_REDUCE, opcodes.TILE_SCAN


def operand_layout(op: ir.Op, layout: Layout) -> Layout:
    """That in which a reduction or a scan takes a tile that it finds in `layout`."""
    return (
        layout
        if op.attributes["commutes"]
        else shares.with_contiguous_registers(layout, op.attributes["axis"])
    )


def result_layout(op: ir.Op, layout: Layout) -> Layout:
    if op.opcode is opcodes.TILE_SCAN:
        return operand_layout(op, layout)
    return shares.with_axis(layout, op.attributes["axis"], Axis())


class Inference:
    def __init__(
        self,
        kernel: ir.Kernel,
        graph: DefUseGraph,
        units: int,
        anchors: Mapping[ir.Value, Layout],
        never_held: Container[ir.Value],
    ) -> None:
        self.layouts = dict(anchors)
        self.of_maps: dict[ir.Op, Layout] = {}
        self._kernel, self._units, self._factors = kernel, units, Factors(kernel)
        self._ops = [op for op in graph.ops if op.opcode in MAPS or tiles_of(op.operands)]
        self._spread()
        seeds = [(op.result, op) for op in graph.of_kind(opcodes.TILE_LOAD)]
        seeds += [(op.operands[0], op) for op in graph.of_kind(opcodes.TILE_STORE)]
        seeds += [(x, op) for op in graph.ops for x in tiles_of(op.results + op.params)]
        for tile, op in sorted(seeds, key=lambda seed: -math.prod(seed[0].shape)):
            if tile not in self.layouts and tile not in never_held:
                self.layouts[tile] = self._seed(tile.shape, op)
                self._spread()
        for op in graph.of_kind(*MAPS):
            self.of_maps.setdefault(op, shares.blocked_layout(op.attributes["extents"], units))

    def _seed(self, shape: tuple[int, ...], op: ir.Op) -> Layout:
        if op.opcode not in (opcodes.TILE_LOAD, opcodes.TILE_STORE):
            return shares.blocked_layout(shape, self._units)
        window = Window.of(op)
        each = 1 << max(math.prod(shape) // self._units, 1).bit_length() - 1
        width = min(window.widest(self._factors, self._kernel.target), each)
        return shares.blocked_layout(shape, self._units, window.fastest, width)

    def _spread(self) -> None:
        """Backwards only when nothing more follows forwards, since that way loses nothing."""
        while sum(map(self._adopt, map(self._forwards, self._ops))) or any(
            map(self._adopt, map(self._back, reversed(self._ops)))
        ):
            pass

    def _adopt(self, guesses: Iterator[_Guess]) -> bool:
        """Says whether any was news."""
        before = len(self.layouts)
        for tile, layout in guesses:
            self.layouts.setdefault(tile, layout)
        return len(self.layouts) > before

    def _forwards(self, op: ir.Op) -> Iterator[_Guess]:
        known = self.layouts
        yield from ((receiver, known[x]) for receiver, x in jump_arguments(op) if x in known)
        if op.opcode in MAPS:
            if layout := self._of_map(op):
                yield from ((result, layout) for result in op.results)
        elif op.opcode in _COMBINATIONS and (source := self._first_known(op)):
            yield from ((result, result_layout(op, source)) for result in op.results)

    def _first_known(self, op: ir.Op) -> Layout | None:
        return next((self.layouts[tile] for tile in op.operands if tile in self.layouts), None)

    def _of_map(self, op: ir.Op) -> Layout | None:
        """That of a result, or of an operand that has all its axes."""
        shape, known = op.attributes["extents"], self.layouts
        found = [known[result] for result in op.results if result in known]
        for tile, axes in zip(op.operands, op.attributes["axes"], strict=False):
            if tile in known and math.prod(tile.shape) == math.prod(shape):
                along = dict(zip(axes, known[tile], strict=True))
                found.append(tuple(along.get(axis, Axis()) for axis in range(len(shape))))
        return self.of_maps.setdefault(op, found[0]) if found else None

    def _back(self, op: ir.Op) -> Iterator[_Guess]:
        known = self.layouts
        yield from ((x, known[receiver]) for receiver, x in jump_arguments(op) if receiver in known)
        if op in self.of_maps:
            for tile, axes in zip(op.operands, op.attributes["axes"], strict=False):
                yield tile, shares.projected(self.of_maps[op], axes)
        elif op.opcode is opcodes.TILE_PRODUCT:
            yield from ((sums, known[op.result]) for sums in op.operands[2:])
        elif op.opcode is opcodes.TILE_TAKE and op.result in known:
            yield op.operands[1], known[op.result]
        elif op.opcode is opcodes.TILE_TAKE and op.operands[1] in known:
            yield op.result, known[op.operands[1]]
        elif op.opcode in _COMBINATIONS and (source := self._first_known(op)):
            yield from ((tile, operand_layout(op, source)) for tile in tiles_of(op.operands))
