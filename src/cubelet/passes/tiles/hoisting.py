"""Moves a map's loads and bounds checks to a smaller map, if they follow only some of its axes.

In `slopes[head] * (starts[j] - i)`, the first load is then made once, and the second once for each
column. No later pass can do this, since a check that fails has an effect.
"""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.nodes import written
from cubelet.passes.tiles.graph import DefUseGraph, scalars_of, tiles_of

_HOISTED = opcodes.LOAD, opcodes.CHECK_BOUNDS


def hoist(graph: DefUseGraph) -> None:
    for op in graph.of_kind(opcodes.TILE_VISIT):
        function, region = op.attributes["function"], graph.region[op]
        if written(function.body) or function.prints:
            continue
        while smaller := _split(op):
            region.insert(region.index(op), smaller)
        if op.attributes["function"].is_pure:
            op.opcode = opcodes.TILE_MAP


def _split(op: ir.Op) -> ir.Op | None:
    """Takes out the accesses that follow the fewest axes."""
    function, extents = op.attributes["function"], op.attributes["extents"]
    followed, rank = _axes_followed(op), len(extents)
    choices = [followed[x] for x in function.body if x.opcode in _HOISTED]
    whole = frozenset(axis for axis, extent in enumerate(extents) if extent > 1)
    if (axes := min(choices, key=len, default=whole)) == whole:
        return None
    moved = [x for x in function.body if x.opcode in _HOISTED and followed[x] == axes]
    others = [x for x in function.body if x not in moved]
    rest = _needed(
        others, [x for x in others if not ir.Function([], [x]).is_pure], function.results
    )
    used = {*function.results, *(value for x in ir.walk(rest) for value in x.operands)}
    passed = [value for x in moved for value in x.results if value in used]

    tiles, scalars = tiles_of(op.operands), scalars_of(op.operands)
    elements, numbers = function.params[rank:][: len(tiles)], function.params[rank + len(tiles) :]
    taken = [n for n, element in enumerate(elements) if followed[element] <= axes]
    params = [*function.params[:rank], *(elements[n] for n in taken), *numbers]
    inner = ir.Function([ir.Value(param.type) for param in params])
    part = ir.Function(params, _needed(function.body, moved, []), passed)
    inner.results = part.inline(inner.body, inner.params)
    shape = tuple(extent if axis in axes else 1 for axis, extent in enumerate(extents))
    smaller = ir.Op(opcodes.TILE_VISIT, [*(tiles[n] for n in taken), *scalars], op.location)
    along = op.attributes["axes"]
    smaller.attributes = {
        "function": inner,
        "axes": tuple(along[n] for n in taken),
        "extents": shape,
    }
    smaller.results = [ir.Value(value.type, smaller, value.name, shape) for value in passed]

    params = [*function.params[:rank], *elements, *passed, *numbers]
    outer = ir.Function([ir.Value(param.type) for param in params])
    outer.results = ir.Function(params, rest, function.results).inline(outer.body, outer.params)
    own = tuple(axis if axis in axes else None for axis in range(rank))
    op.operands = [*tiles, *smaller.results, *scalars]
    op.attributes |= {"function": outer, "axes": (*along, *[own] * len(passed))}
    return smaller


def _axes_followed(op: ir.Op) -> dict[ir.Op | ir.Value, frozenset[int]]:
    """For the function's parameters, and for its outermost operations and their results."""
    function, extents = op.attributes["function"], op.attributes["extents"]
    of_coordinates = [(axis,) * (extent > 1) for axis, extent in enumerate(extents)]
    found: dict[ir.Op | ir.Value, frozenset[int]] = {
        param: frozenset(axis for axis in axes if axis is not None)
        for param, axes in zip(
            function.params, [*of_coordinates, *op.attributes["axes"]], strict=False
        )
    }
    for each in function.body:
        operands = (value for x in ir.walk([each]) for value in x.operands)
        axes = frozenset[int]().union(*(found.get(value, ()) for value in operands))
        found |= dict.fromkeys([each, *each.results], axes)
    return found


def _needed(body: ir.Region, roots: list[ir.Op], results: list[ir.Value]) -> ir.Region:
    live, kept = set(results), []
    for op in reversed(body):
        if op in roots or live.intersection(op.results):
            live.update(value for x in ir.walk([op]) for value in x.operands)
            kept.append(op)
    return kept[::-1]
