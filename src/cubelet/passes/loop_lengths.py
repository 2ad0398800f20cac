"""Finds the loops that count up to a constant or to a tensor's length, and so are soon over."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from cubelet import ir
from cubelet.ir import opcodes

# It stands for every length and position, so that a product of two is known to be far larger.
_USUAL_LENGTH = 1 << 14
_POSITIONS = opcodes.CUBE_POS, opcodes.CUBE_COUNT
# How large a result is, given how large its operands are.
_REACHES: dict[ir.Opcode, Callable[..., float]] = {
    opcodes.ADD: operator.add,
    opcodes.SUB: operator.add,
    opcodes.MUL: lambda a, b: a and b and a * b,
    opcodes.MIN: min,
    opcodes.MAX: max,
    opcodes.SELECT: lambda condition, a, b: max(a, b),
    opcodes.QUOTIENT: lambda a, b: a,
    opcodes.MACHINE_SHR: lambda a, b: a,
    opcodes.REMAINDER: min,
    opcodes.CAST: abs,
    opcodes.NEG: abs,
}


class Count(NamedTuple):
    start: ir.Value
    stop: ir.Value
    step: int
    usual_steps: float


def count_loops(kernel: ir.Kernel) -> dict[ir.Op, Count]:
    """A loop is left out if it may never end, or if a number argument or an element says when."""
    reaches: dict[ir.Value, float] = {}
    counts: dict[ir.Op, Count] = {}

    def reach(value: ir.Value) -> float:
        if isinstance(value, ir.Constant) and value.type.is_integer:
            return float(abs(value.number))
        if isinstance(value, ir.Param) and value.is_extent and value.type.bits == 32:
            return _USUAL_LENGTH
        return reaches.get(value, math.inf)

    for op in ir.walk(kernel.body):
        if op.opcode is opcodes.UNIT_POS:
            reaches[op.result] = kernel.cube_dim
        elif op.opcode in _POSITIONS:
            reaches[op.result] = _USUAL_LENGTH / kernel.cube_dim
        elif op.opcode in _REACHES and op.result.type.is_integer:
            reaches[op.result] = _REACHES[op.opcode](*map(reach, op.operands))
        elif op.opcode is opcodes.EXIT:
            for result, operand in zip(op.receivers, op.operands, strict=True):
                reaches[result] = max(reaches.get(result, 0), reach(operand))
        elif op.opcode is opcodes.LOOP and (found := _counter(op)):
            counter, stop, step = found
            start = op.operands[op.params.index(counter)]
            reaches[counter] = max(reach(start), reach(stop))
            if reaches[counter] < math.inf:
                counts[op] = Count(start, stop, step, reaches[counter] / step)
    return counts


def _counter(loop: ir.Op) -> tuple[ir.Value, ir.Value, int] | None:
    """A parameter that rises by a constant, the bound that it stays below, and that constant."""
    (body,) = loop.regions
    inside = list(ir.walk(body))
    repeats = [op for op in inside if op.opcode is opcodes.REPEAT and op.target is loop]
    if repeats != body[-1:]:
        return None
    own = {*loop.params, *(result for op in inside for result in op.results)}
    bounds = dict(filter(None, (_kept_below(op) for op in body if op.opcode is opcodes.IF)))
    for counter, following in zip(loop.params, body[-1].operands, strict=True):
        addition, stop = following.op, bounds.get(counter) or bounds.get(following)
        if not (stop and addition and addition.opcode is opcodes.ADD) or stop in own:
            continue
        held, step = addition.operands
        may_wrap = not counter.type.is_integer or counter.type.bits < 32
        if held is counter and isinstance(step, ir.Constant) and not may_wrap and step.number > 0:
            return counter, stop, step.number
    return None


def _kept_below(branch: ir.Op) -> tuple[ir.Value, ir.Value] | None:
    """`a` and `b`, if code goes on after this branch only where `a < b`."""
    test, leaving = branch.operands[0].op, branch.regions[1]
    if test and test.opcode is opcodes.NOT:
        test, leaving = test.operands[0].op, branch.regions[0]
    if not test or test.opcode not in (opcodes.LT, opcodes.ALL_BELOW):
        return None
    goes_on = any(op.target is branch for op in ir.walk(leaving))
    return None if goes_on else (test.operands[0], test.operands[1])
