"""Finds one reciprocal for a line of elements that a map divides by one number, as a softmax does.

A GPU has no divider. For each exact division it refines a reciprocal and then branches, and a
dividend of zero takes the slow side. The quotients here have the same bits.
"""

from collections.abc import Sequence
from typing import NamedTuple

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.ir.layouts import Layout
from cubelet.ir.types import F32
from cubelet.lang import tracing
from cubelet.lang.values import Value
from cubelet.passes.rewriting import inline
from cubelet.polyfills import floats

_LEAST_WIDTH = 4  # for the test of the divisor's range to pay
_MOST_WIDTH = 8  # more would keep too many values in registers


class Lanes(NamedTuple):
    """The neighbouring elements that a unit computes in step."""

    along: int = 0
    width: int = 1
    divisions: frozenset[ir.Op] = frozenset()  # whose divisor is the same for them all

    def call(
        self, kernel: ir.Kernel, function: ir.Function, arguments: Sequence[Sequence[Value]]
    ) -> list[Value]:
        """Gives the first lane's results, then the next one's."""
        builder, lanes = tracing.current().builder, [Cloner() for _ in arguments]
        for lane, values in zip(lanes, arguments, strict=True):
            lane.values |= zip(function.params, (x.ir for x in values), strict=True)
        for op in function.body:
            if op not in self.divisions:
                builder.region += [lane.op(op) for lane in lanes]
                continue
            dividends, divisors = ([Value.of(x.values[y]) for x in lanes] for y in op.operands)
            quotients = inline(kernel, builder, floats.quotients, dividends, divisors[0])
            for lane, quotient in zip(lanes, quotients, strict=True):
                lane.values[op.result] = quotient.ir
        return [Value.of(lane.values.get(x, x)) for lane in lanes for x in function.results]


def lanes_for(kernel: ir.Kernel, op: ir.Op, layout: Layout) -> Lanes:
    """There is just one, unless several share a divisor."""
    function, target = op.attributes["function"], tracing.current().target
    if kernel.fast_math or not target.supports(ir.Feature.RECIPROCAL_INSTRUCTION):
        return Lanes()
    divisions = list(filter(_is_slow_division, function.body))
    for number, axis in enumerate(layout) if divisions and function.is_pure else ():
        width, varying = min(axis.neighbours, _MOST_WIDTH), _varying_along(op, number)
        is_whole = not (axis.neighbours % width or op.attributes["extents"][number] % width)
        shared = [x for x in divisions if x.operands[0] in varying and x.operands[1] not in varying]
        if shared and is_whole and width >= _LEAST_WIDTH:
            return Lanes(number, width, frozenset(shared))
    return Lanes()


def _is_slow_division(op: ir.Op) -> bool:
    is_of_f32 = op.opcode is opcodes.DIV and op.result.type is F32
    return is_of_f32 and not isinstance(op.operands[1], ir.Constant)


def _varying_along(op: ir.Op, number: int) -> set[ir.Value]:
    function, rank = op.attributes["function"], len(op.attributes["extents"])
    elements = zip(function.params[rank:], op.attributes["axes"], strict=False)
    varying = {function.params[number], *(param for param, axes in elements if number in axes)}
    for inner in function.body:
        if inner.regions or varying.intersection(inner.operands):
            varying.update(inner.results)
    return varying
