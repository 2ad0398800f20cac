"""Lets one cube do the work of several, so that more loads are in flight.

A unit that moves one scalar spends its life waiting for it, and a GPU cannot hold enough of them to
keep its memory busy. Independent units may take their steps in any order, so these take turns.
"""

from functools import partial, reduce

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.passes.alignment import is_wide_access

_CUBES_AT_ONCE = 4
_LARGEST_BODY = 250  # operations; a longer one hides its own loads


def interleave_cubes(kernel: ir.Kernel) -> None:
    if not _would_gain(kernel):
        return
    kernel.cubes_at_once = _CUBES_AT_ONCE
    *start, guard = kernel.body
    builder, index = ir.Builder([], lambda: guard.location), kernel.index_type
    launched = builder.emit(opcodes.CUBE_POS, results=[index], axis=0).result
    first = builder.compute(opcodes.MUL, launched, ir.Constant(index, _CUBES_AT_ONCE))

    def started(number: ir.Value) -> Cloner:
        cloner, position = Cloner(), builder.compute(opcodes.ADD, first, number)
        for op in start:
            if op.opcode is opcodes.CUBE_POS and op.attributes["axis"] == 0:
                cloner.values[op.result] = position
            else:
                builder.region.append(cloner.op(op))
        return cloner

    numbers = [ir.Constant(index, number) for number in range(_CUBES_AT_ONCE)]
    cloners = list(map(started, numbers))
    conditions = (cloner.values.get(guard.operands[0], guard.operands[0]) for cloner in cloners)
    branch = builder.construct(
        opcodes.IF, reduce(partial(builder.compute, opcodes.AND), conditions)
    )
    with builder.inside(branch.regions[0]):
        builder.region += [cloner.op(op) for op in guard.regions[0][:-1] for cloner in cloners]
        builder.jump(opcodes.EXIT, branch)
    with builder.inside(branch.regions[1]):
        for number in numbers:
            builder.region.append(started(number).op(guard))
        builder.jump(opcodes.EXIT, branch)
    kernel.body = builder.region


def _would_gain(kernel: ir.Kernel) -> bool:
    if not kernel.is_independent or kernel.target.vector_bytes or not kernel.body:
        return False
    (*start, guard), ops = kernel.body, list(ir.walk(kernel.body))
    if guard.opcode is not opcodes.IF or not all(op.opcode.is_pure for op in start):
        return False
    wanted = guard.regions[0]
    return (
        len(ops) <= _LARGEST_BODY
        and any(op.opcode is opcodes.LOAD for op in wanted)
        and [op for op in ops if op.target is guard] == [wanted[-1], guard.regions[1][0]]
        and not any(op.opcode is opcodes.CUBE_POS for op in ir.walk([guard]))
        and not kernel.buffers(ir.Space.LOCAL)
        and not any(_stands_in_the_way(op) for op in ops)
    )


def _stands_in_the_way(op: ir.Op) -> bool:
    if op.opcode is opcodes.REPORT:
        return bool(op.attributes["site"].kind == "print")
    return op.opcode in (opcodes.LOOP, opcodes.CUBE_COUNT) or is_wide_access(op)
