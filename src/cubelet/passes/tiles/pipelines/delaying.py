"""Puts a loop's last product off until the next step's first has started (software pipelining).

In attention, the weights of one step then meet their values while the next step's softmax runs.
"""

from __future__ import annotations

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.ir.nodes import written
from cubelet.lang.hardware import GROUP_DIM
from cubelet.passes import dead_code
from cubelet.passes.tiles.graph import DefUseGraph
from cubelet.passes.tiles.multipliers import choice, groups
from cubelet.passes.tiles.pipelines import registers

_WORD_BYTES = 4
_OTHER_REGISTERS = 32  # that a unit needs beside its shares of the products' tiles
_MOST_OPS_BETWEEN = 400  # scalar ones, for each element. More leave no registers for a second tile.


def delay_last_products(kernel: ir.Kernel) -> None:
    if kernel.hints is None or kernel.hints.stages == 1 or not kernel.delays_products:
        return
    graph = DefUseGraph(kernel.body)
    if not graph.of_kind(opcodes.TILE_PRODUCT):
        return
    units = choice.unit_count(graph, kernel.target, kernel.hints.planes)
    for loop in graph.of_kind(opcodes.LOOP):
        products = [op for op in ir.walk([loop]) if op.opcode is opcodes.TILE_PRODUCT]
        if _gains(graph, loop, products, kernel.target, units) and (
            tail := _tail(graph, loop, *products)
        ):
            _Delay(loop, products[0], tail).apply()
            graph = DefUseGraph(kernel.body)
    dead_code.remove_dead_code(kernel)


def _gains(
    graph: DefUseGraph, loop: ir.Op, products: list[ir.Op], target: ir.Target, units: int
) -> bool:
    """Whether one group product feeds another, and registers hold two steps' tiles."""
    (body,), described = loop.regions, list(map(choice.product_of, products))
    if len(products) != 2 or any(graph.region[op] is not body for op in products):
        return False
    if not all(choice.takes_groups(x, target, units) for x in described):
        return False
    if units // GROUP_DIM > groups.MOST_GROUPS_WITH_PRODUCER or written(body):
        return False
    first, last = described
    sums = first.rows * first.columns + last.rows * last.columns
    words = sums + last.rows * last.depth * last.operands[0].bytes // _WORD_BYTES
    if any(_gathers_columns(op, first.columns) for op in ir.walk(body)):
        return False
    functions = [op.attributes["function"] for op in ir.walk(body) if "function" in op.attributes]
    return (
        choice.follows_a_product(products[1].operands[0])
        and words // units + _OTHER_REGISTERS <= registers.most_for_consumers(units)
        and sum(1 for x in functions for _ in ir.walk(x.body)) <= _MOST_OPS_BETWEEN
    )


def _gathers_columns(op: ir.Op, columns: int) -> bool:
    """Each unit then holds a value and a checked index for a quarter of them."""
    return op.opcode is opcodes.TILE_VISIT and any(x.shape == (1, columns) for x in op.results)


def _tail(graph: DefUseGraph, loop: ir.Op, first: ir.Op, last: ir.Op) -> list[ir.Op]:
    """The last product, and what serves it alone but for its A. Empty if they cannot wait."""
    (body,), repeat = loop.regions, loop.regions[0][-1]
    jumps = [op for op in ir.walk(body) if op.target is loop]
    if [op.opcode for op in jumps] != [opcodes.EXIT, opcodes.REPEAT] or ir.leaves([loop]):
        return []
    if graph.time[jumps[0]] > graph.time[first] or graph.uses[last.result] != [repeat]:
        return []
    if repeat.operands.count(last.result) > 1:
        return []
    tail = [last]
    for op in reversed(body[body.index(first) + 1 : body.index(last)]):
        users = {user for result in op.results for user in graph.uses[result]}
        if users and users <= {*tail} and not op.regions and last.operands[0] not in op.results:
            tail.insert(0, op)
    sums = loop.params[repeat.operands.index(last.result)]
    is_private = {*graph.uses[sums]} <= {*tail, jumps[0]}
    # An operand that was loaded for the first product too would have to outlast its stage.
    loads = (x.op for x in last.operands[1:2] if x.op and graph.region.get(x.op) is body)
    return tail if is_private and all(op in tail for op in loads) else []


class _Delay:
    """The loop becomes a block: a first step with no tail, the other steps, and the last tail."""

    def __init__(self, loop: ir.Op, first: ir.Op, tail: list[ir.Op]) -> None:
        *steps, self._repeat = loop.regions[0]
        self._block, self._tail, self._params = loop, tail, loop.params
        self._head = [op for op in steps if op not in tail]
        self._early = self._head.index(first) + 1
        self._place = self._repeat.operands.index(tail[-1].result)
        self._sums = loop.params[self._place]
        own = {*loop.params, *(x for op in self._head for x in op.results)} - {self._sums}
        self._passed = [*dict.fromkeys(x for op in tail for x in op.operands if x in own)]

    def apply(self) -> None:
        block, opening = self._block, Cloner()
        opening.values |= zip(self._params, block.operands, strict=True)
        region = opening.region(self._head)
        loop = ir.Op(opcodes.LOOP, self._handed_on(opening, self._sums), block.location)
        loop.attributes = dict(block.attributes)
        loop.params = [x.anew(loop) for x in self._params + self._passed]
        loop.results = [x.anew(loop) for x in [*block.results, self._sums, *self._passed]]
        loop.regions, exited = self._step(loop)

        count = len(block.results)
        closing, sums = self._tail_from(*loop.results[count:])
        pairs = zip(exited, loop.results, strict=False)
        results = [sums if is_sums else result for is_sums, result in pairs]
        done = ir.Op(opcodes.EXIT, results, block.location, target=block)
        block.opcode, block.operands, block.params, block.attributes = opcodes.BLOCK, [], [], {}
        block.regions = ([*region, loop, *closing, done],)

    def _step(self, loop: ir.Op) -> tuple[tuple[ir.Region], list[bool]]:
        """Also which of the old loop's results are the sums."""
        cloner = Cloner()
        cloner.values |= zip(self._params, loop.params, strict=False)
        cloner.targets[self._block] = loop
        waiting = [loop.params[self._place], *loop.params[len(self._params) :]]
        early = cloner.region(self._head[: self._early])
        (leave,) = (op for op in ir.walk(early) if op.target is loop)
        exited = [x is waiting[0] for x in leave.operands]
        leave.operands += waiting
        tail, sums = self._tail_from(*waiting)
        late = cloner.region(self._head[self._early :])
        again = ir.Op(opcodes.REPEAT, self._handed_on(cloner, sums), loop.location, target=loop)
        return ([*early, *tail, *late, again],), exited

    def _tail_from(self, sums: ir.Value, *passed: ir.Value) -> tuple[ir.Region, ir.Value]:
        cloner = Cloner()
        cloner.values |= zip([self._sums, *self._passed], [sums, *passed], strict=True)
        region = cloner.region(self._tail)
        return region, region[-1].result

    def _handed_on(self, cloner: Cloner, sums: ir.Value) -> list[ir.Value]:
        values = [*self._repeat.operands, *self._passed]
        values[self._place] = sums
        return [cloner.values.get(value, value) for value in values]
