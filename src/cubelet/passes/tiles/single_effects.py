"""Scalar code under `kernel.cubes`, which all units run, but which takes effect only once."""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import tracing
from cubelet.lang.values import Value
from cubelet.passes.tiles.barriers import memory_of
from cubelet.passes.tiles.control import truth, when
from cubelet.passes.tiles.team import Team

_ACCESSES = opcodes.LOAD, opcodes.STORE, opcodes.ATOMIC, opcodes.ATOMIC_LOAD


def emit_once(team: Team, op: ir.Op, may_differ: bool) -> list[ir.Value]:
    """Returns its results. With `may_differ`, those of a load are made to agree."""
    builder = tracing.current().builder
    with when(op.opcode is not opcodes.REPORT or team.unit == 0):
        memory = memory_of(op.buffers) if op.opcode in _ACCESSES else set()
        is_read = op.opcode is opcodes.LOAD
        team.touch(reads=memory if is_read else (), writes=() if is_read else memory)
        if memory and not is_read:
            op.operands[1] = truth(Value.of(op.operands[1]) & (team.unit == 0))
        builder.region.append(op)
    if may_differ:
        return [team.uniform(Value.of(result)).ir for result in op.results]
    return op.results
