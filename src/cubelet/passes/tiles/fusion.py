"""Joins tile operations, so that fewer tiles have to be kept."""

import math
from collections.abc import Callable, Sequence

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.tiles.graph import MAPS, DefUseGraph, scalars_of, tiles_of
from cubelet.passes.tiles.hoisting import hoist

_MOST_REPEATED_OPS = 32  # of a tile that is computed from coordinates, anew for each use
_Axes = tuple[int | None, ...]


def fuse(kernel: ir.Kernel) -> None:
    """Views come first, since they hide the patterns that the next two look for."""
    steps = _fuse_views, _transpose_loads, _accumulate, _fuse_maps, hoist, _fuse_maps
    for step in (*steps, _repeat_generators):
        remove_dead_code(kernel)
        step(DefUseGraph(kernel.body))
    remove_dead_code(kernel)


def _is_view(op: ir.Op) -> bool:
    function = op.attributes.get("function")
    return op.opcode is opcodes.TILE_MAP and not function.body and len(op.operands) == 1  # type: ignore[union-attr]


def is_generator(op: ir.Op | None) -> bool:
    """Whether it makes tiles cheaply, and from no other."""
    if op is None or op.opcode is not opcodes.TILE_MAP or tiles_of(op.operands):
        return False
    return sum(1 for _ in ir.walk(op.attributes["function"].body)) <= _MOST_REPEATED_OPS


def _fuse_views(graph: DefUseGraph) -> None:
    _fuse_where(graph, lambda source, op: _is_view(source) and _is_view(op))


def _fuse_maps(graph: DefUseGraph) -> None:
    def is_wanted(source: ir.Op, op: ir.Op) -> bool:
        sizes = {math.prod(x.attributes["extents"]) for x in (source, op)}
        users = {user for result in source.results for user in graph.uses[result]}
        is_private = users == {op} and graph.region[source] is graph.region[op] and len(sizes) == 1
        return is_private or _is_view(source) or is_generator(source)

    _fuse_where(graph, is_wanted)


def _fuse_where(graph: DefUseGraph, is_wanted: Callable[[ir.Op, ir.Op], bool]) -> None:
    for op in graph.of_kind(*MAPS):
        makers = (tile.op for tile in tiles_of(op.operands))
        sources = {x for x in makers if x and x.opcode is opcodes.TILE_MAP and is_wanted(x, op)}
        if sources:
            for operand in op.operands:
                graph.uses[operand].remove(op)
            _Fusion(op, sources).apply()
            for operand in op.operands:
                graph.uses[operand].append(op)


class _Fusion:
    """A map, with those of `sources` computed inside it."""

    def __init__(self, op: ir.Op, sources: set[ir.Op]) -> None:
        self._op, self._sources = op, sources
        params = op.attributes["function"].params[: len(op.attributes["extents"])]
        self._function = ir.Function([ir.Value(param.type) for param in params])
        self._elements: dict[tuple[ir.Value, _Axes], ir.Value] = {}
        self._calls: dict[tuple[ir.Op, _Axes], list[ir.Value]] = {}

    def apply(self) -> None:
        op, function = self._op, self._function
        function.results = self._call(op, tuple(range(len(function.params))))
        function.params += self._elements.values()
        op.operands = [*(tile for tile, _ in self._elements), *function.close()]
        op.attributes |= {"function": function, "axes": tuple(axes for _, axes in self._elements)}

    def _call(self, op: ir.Op, outer: _Axes) -> list[ir.Value]:
        if (op, outer) not in self._calls:
            coordinates = self._function.params
            zero = ir.Constant(coordinates[0].type, 0)
            arguments = [zero if axis is None else coordinates[axis] for axis in outer]
            for tile, axes in zip(op.operands, op.attributes["axes"], strict=False):
                composed = tuple(None if axis is None else outer[axis] for axis in axes)
                arguments.append(self._element(tile, composed, may_compute=op is self._op))
            arguments += scalars_of(op.operands)
            function: ir.Function = op.attributes["function"]
            self._calls[op, outer] = function.inline(self._function.body, arguments)
        return self._calls[op, outer]

    def _element(self, tile: ir.Value, axes: _Axes, may_compute: bool) -> ir.Value:
        if may_compute and tile.op in self._sources:
            return self._call(tile.op, axes)[tile.op.results.index(tile)]
        return self._elements.setdefault((tile, axes), ir.Value(tile.type))


def _transpose_loads(graph: DefUseGraph) -> None:
    """A load can read its axes in any order."""
    for view in filter(_is_view, graph.ops):
        (source,), function = view.operands, view.attributes["function"]
        load, rank = source.op, len(source.shape)
        if not load or load.opcode is not opcodes.TILE_LOAD or graph.uses[source] != [view]:
            continue
        (axes,) = view.attributes["axes"]
        if function.results != function.params[-1:] or set(axes) != {
            *range(len(view.result.shape))
        }:
            continue
        order = [axes.index(axis) for axis in range(rank)]
        load.operands[3:] = [load.operands[3 + rank * part + n] for part in range(3) for n in order]
        load.results, view.results = view.results, load.results
        load.result.op, view.operands = load, [load.result]


def _accumulate(graph: DefUseGraph) -> None:
    """Turns `c + a @ b` into one product."""
    for op in graph.of_kind(opcodes.TILE_MAP):
        for product, sums in summands(op):
            maker = product.op
            if not maker or maker.opcode is not opcodes.TILE_PRODUCT or len(maker.operands) > 2:
                continue
            # Matrix units keep few bits of a sum of 8-bit floats, so those sums stay short.
            is_coarse = maker.operands[0].type.is_float and maker.operands[0].type.bits == 8
            is_private = graph.uses[product] == [op] and graph.region[maker] is graph.region[op]
            if is_private and not is_coarse:
                op.opcode, op.operands = opcodes.TILE_PRODUCT, [*maker.operands, sums]
                op.attributes, op.location = {}, maker.location
                break


def summands(op: ir.Op) -> Sequence[Sequence[ir.Value]]:
    """If it only adds two tiles of its own shape, they are given in both orders."""
    function, shape = op.attributes["function"], op.attributes["extents"]
    if [x.opcode for x in function.body] != [opcodes.ADD] or len(op.operands) != 2:
        return ()
    (addition,), in_order = function.body, tuple(n if x > 1 else None for n, x in enumerate(shape))
    is_plain = addition.operands == function.params[-2:] and function.results == addition.results
    is_plain &= op.attributes["axes"] == (in_order, in_order)
    is_plain &= all(operand.shape == shape for operand in op.operands)
    return (op.operands, op.operands[::-1]) if is_plain else ()


def _repeat_generators(graph: DefUseGraph) -> None:
    """Each use gets a tile of its own, in the layout that suits it."""
    for op in graph.ops:
        for n, operand in enumerate(op.operands):
            if operand.op and is_generator(operand.op):
                copy, region = Cloner().op(operand.op), graph.region[op]
                region.insert(region.index(op), copy)
                op.operands[n] = copy.results[operand.op.results.index(operand)]
