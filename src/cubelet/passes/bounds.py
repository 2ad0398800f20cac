"""Turns each bounds check into comparisons and a report, or drops it from an unchecked kernel."""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL, UNSIGNED
from cubelet.passes.rewriting import rewrite


def lower_bounds_checks(kernel: ir.Kernel) -> None:
    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode is not opcodes.CHECK_BOUNDS:
            return None
        is_inside: ir.Value = ir.Constant(BOOL, True)
        if kernel.checked:
            # Read as unsigned, a negative index is too large, so one comparison does for both ends.
            unsigned = [builder.cast(value, UNSIGNED[value.type.bits]) for value in op.operands]
            rank = len(unsigned) // 2
            for index, extent in zip(unsigned[:rank], unsigned[rank:], strict=True):
                is_below = builder.compute(opcodes.LT, index, extent)
                is_inside = builder.compute(opcodes.AND, is_inside, is_below)
            with builder.when(builder.compute(opcodes.NOT, is_inside)):
                builder.emit(opcodes.REPORT, *op.operands, **op.attributes)
        return [is_inside]

    rewrite(kernel, rule)
