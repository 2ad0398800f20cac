"""Finds where a map divides a line of elements by one number, as a softmax does.

A GPU has no divider. For each exact division it refines a reciprocal and then branches, and a
dividend of zero takes the slow side. One reciprocal can give a line's quotients with the same bits.
"""

from typing import NamedTuple

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.layouts import Layout
from cubelet.ir.types import BF16, F16, F32

_LEAST_WIDTH = 4  # for the test of the divisor's range to pay
_MOST_WIDTH = 8  # more would keep too many values in registers


class SharedDivisions(NamedTuple):
    """These have one divisor for each line of `width` elements along an axis."""

    ops: frozenset[ir.Op] = frozenset()
    along: int = 0
    width: int = 1


def find(op: ir.Op, layout: Layout, target: ir.Target, fast_math: bool) -> SharedDivisions:
    function = op.attributes["function"]
    if fast_math or not target.supports(ir.Feature.RECIPROCAL_INSTRUCTION):
        return SharedDivisions()
    divisions = list(filter(_is_slow_division, function.body))
    for number, axis in enumerate(layout) if divisions and function.is_pure else ():
        width, varying = min(axis.neighbours, _MOST_WIDTH), _varying_along(op, number)
        is_whole = not (axis.neighbours % width or op.attributes["extents"][number] % width)
        shared = [x for x in divisions if x.operands[0] in varying and x.operands[1] not in varying]
        if shared and is_whole and width >= _LEAST_WIDTH:
            return SharedDivisions(frozenset(shared), number, width)
    return SharedDivisions()


def _is_slow_division(op: ir.Op) -> bool:
    is_made_in_f32 = op.opcode is opcodes.DIV and op.result.type in (F32, F16, BF16)
    return is_made_in_f32 and not isinstance(op.operands[1], ir.Constant)


def _varying_along(op: ir.Op, number: int) -> set[ir.Value]:
    function, rank = op.attributes["function"], len(op.attributes["extents"])
    elements = zip(function.params[rank:], op.attributes["axes"], strict=False)
    varying = {function.params[number], *(param for param, axes in elements if number in axes)}
    for inner in function.body:
        if inner.regions or varying.intersection(inner.operands):
            varying.update(inner.results)
    return varying
