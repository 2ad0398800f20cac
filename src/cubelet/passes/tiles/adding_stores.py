"""Turns an atomic sum into a grid, if its result is unused, into a store that adds.

Such a store can go through a tensor map, and does not hold back the loads of other tensors.
"""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.tiles.graph import DefUseGraph


def find_sums(kernel: ir.Kernel) -> None:
    remove_dead_code(kernel)
    graph = DefUseGraph(kernel.body)
    for op in graph.of_kind(opcodes.TILE_VISIT):
        buffer, count = op.attributes.pop("sums_into", (None, 0))
        if buffer and not graph.uses[op.result]:
            op.opcode, op.operands = opcodes.TILE_STORE, [op.operands[0], *op.operands[-count:]]
            op.results, op.buffers, op.attributes = [], (buffer,), {"adds": True}


def adds(op: ir.Op) -> bool:
    return op.opcode is opcodes.TILE_STORE and op.attributes.get("adds", False)
