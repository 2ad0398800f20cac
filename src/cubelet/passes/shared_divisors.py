"""Finds one reciprocal for neighbouring divisions by the same number, such as a line's.

A GPU has no divider. For each exact division it refines a reciprocal and then branches, and a
dividend of zero takes the slow side. The quotients here have the same bits.
"""

import itertools
from collections.abc import Hashable

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import F32
from cubelet.lang.values import Value
from cubelet.passes.rewriting import inline, rewrite
from cubelet.polyfills import floats

LEAST_DIVISIONS = 4  # for the test of the divisor's range to pay


def is_slow_division(op: ir.Op, kernel: ir.Kernel) -> bool:
    if op.opcode is not opcodes.DIV or op.result.type is not F32 or kernel.fast_math:
        return False
    has_no_divider = kernel.target.supports(ir.Feature.RECIPROCAL_INSTRUCTION)
    return has_no_divider and not isinstance(op.operands[1], ir.Constant)


def share_divisors(kernel: ir.Kernel) -> None:
    def divisor_of(op: ir.Op) -> Hashable:
        return op.operands[1] if is_slow_division(op, kernel) else op

    runs: dict[ir.Op, list[ir.Op]] = {}
    for region in kernel.body, *(x for op in ir.walk(kernel.body) for x in op.regions):
        for _, group in itertools.groupby(region, divisor_of):
            if len(run := list(group)) >= LEAST_DIVISIONS and _are_independent(run):
                runs |= dict.fromkeys(run, run)
    quotients: dict[ir.Value, ir.Value] = {}

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op not in runs:
            return None
        if op.result not in quotients:
            dividends = [Value.of(quotients.get(x.operands[0], x.operands[0])) for x in runs[op]]
            found = inline(kernel, builder, floats.quotients, dividends, Value.of(op.operands[1]))
            quotients.update((x.result, y.ir) for x, y in zip(runs[op], found, strict=True))
        return [quotients[op.result]]

    if runs:
        rewrite(kernel, rule)


def _are_independent(divisions: list[ir.Op]) -> bool:
    return not any(op.operands[0].op in divisions for op in divisions)
