"""Removes all that the gradients do not need, which includes the forward kernel's own effects."""

from collections.abc import Container, Iterable

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.nodes import written
from cubelet.lang.gradients import marks
from cubelet.passes.dead_code import keep_only, needed_by
from cubelet.passes.tiles.graph import MAPS, tiles_of


def needed(
    body: ir.Region, results: Iterable[ir.Value], ignored: Container[object]
) -> set[ir.Op | ir.Value]:
    """For those results, and for writes to any buffer that is not `ignored`."""
    roots = [op for op in ir.walk(body) if _has_effect(op, ignored)]
    return needed_by(body, [*roots, *results])


def _has_effect(op: ir.Op, ignored: Container[object]) -> bool:
    if op.regions:
        return False
    changed = op.attributes["function"].written() if "function" in op.attributes else written([op])
    return op.opcode is opcodes.SYNC_CUBE or any(x not in ignored for x in changed)


def prune(body: ir.Region, results: list[ir.Value], ignored: Container[object]) -> None:
    """It leaves none of `marks`."""
    marks.erase(body)
    has_changed = True
    while has_changed:
        live = needed(body, results, ignored)
        keep_only(body, live)
        ops = [op for op in ir.walk(body) if "function" in op.attributes]
        has_changed = any([prune_function(op, live, ignored) for op in ops])  # noqa: C419


def prune_function(op: ir.Op, live: Container[object], ignored: Container[object]) -> bool:
    """Gives the operation a pruned function of its own. Says whether it lost operands."""
    old, is_map = op.attributes["function"], op.opcode in MAPS
    function = ir.Function([ir.Value(param.type) for param in old.params])
    given = zip(op.results, old.inline(function.body, function.params), strict=True)
    kept = [(outer, inner) for outer, inner in given if outer in live or not is_map]
    op.results, function.results = [x for x, _ in kept], [x for _, x in kept]
    prune(function.body, function.results, ignored)
    op.attributes = op.attributes | {"function": function}
    if not is_map:
        return False
    op.opcode = opcodes.TILE_MAP if function.is_pure else opcodes.TILE_VISIT
    used = {*function.results, *(x for inner in ir.walk(function.body) for x in inner.operands)}
    rank, count = len(op.attributes["extents"]), len(op.operands)
    places = [n for n in range(count) if function.params[rank + n] in used]
    tile_count, axes = len(tiles_of(op.operands)), op.attributes["axes"]
    op.attributes["axes"] = tuple(axes[n] for n in places if n < tile_count)
    function.params[rank:] = [function.params[rank + n] for n in places]
    op.operands = [op.operands[n] for n in places]
    return len(places) < count
