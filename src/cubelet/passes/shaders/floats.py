"""Allows a driver fused multiply-adds, and no other change to a kernel's arithmetic."""

from collections import Counter

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import U32, UNSIGNED
from cubelet.passes.rewriting import rewrite
from cubelet.passes.shaders.bits import apply, bitcast
from cubelet.passes.shaders.parameters import argument_offsets, read_argument

_SUMS = opcodes.ADD, opcodes.SUB
_CONVERSIONS = {opcodes.CAST, opcodes.TRUNCATE, opcodes.HALF_BITS}


def fuse_products(kernel: ir.Kernel) -> None:
    """For a language that can forbid all changes, but not allow only this one."""
    uses = Counter(operand for op in ir.walk(kernel.body) for operand in op.operands)

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode not in _SUMS or not op.result.type.is_float:
            return None
        for side in 1, 0:
            product, other = op.operands[side], op.operands[1 - side]
            if product.op and product.op.opcode is opcodes.MUL and uses[product] == 1:
                terms = [*product.op.operands, other]
                if op.opcode is opcodes.SUB:
                    negated = 0 if side else 2
                    terms[negated] = builder.compute(opcodes.NEG, terms[negated])
                return [builder.compute(opcodes.FMA, *terms)]
        return None

    rewrite(kernel, rule)


def hide_floats(kernel: ir.Kernel, has_exact_mode: bool) -> None:
    """Passes operands that a driver might reason about through a zero that it cannot know.

    Drivers drop a rounding cast that another undoes, and a division by 0. With no exact mode they
    also regroup arithmetic, and such a language cannot spell infinity.
    """
    prologue, (_, end) = ir.Builder([]), argument_offsets(kernel)
    unknown_zero = apply(prologue, opcodes.MACHINE_SHR, read_argument(prologue, end - 4, U32), 31)
    unknown_zero.name, seen = "zero", set[ir.Op]()

    def hidden(builder: ir.Builder, value: ir.Value) -> ir.Value:
        word = UNSIGNED[value.type.bits]
        zero = builder.cast(unknown_zero, word)
        return bitcast(
            builder, apply(builder, opcodes.XOR, bitcast(builder, value, word), zero), value.type
        )

    def is_at_risk(op: ir.Op, operand: ir.Value) -> bool:
        if op in seen:
            return False
        if not operand.type.is_float:
            return op.opcode is opcodes.HALF_VALUE
        if operand.op and {op.opcode, operand.op.opcode} <= _CONVERSIONS:
            return True
        if op.opcode is opcodes.DIV and isinstance(operand, ir.Constant) and not operand.number:
            return True
        return not has_exact_mode and _may_be_regrouped(op, operand, kernel)

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if not any(is_at_risk(op, operand) for operand in op.operands):
            return None
        op.operands = [hidden(builder, x) if is_at_risk(op, x) else x for x in op.operands]
        seen.update([*builder.region, op])
        builder.region.append(op)
        return op.results

    rewrite(kernel, rule)
    kernel.body[:0] = prologue.region


def _may_be_regrouped(op: ir.Op, operand: ir.Value, kernel: ir.Kernel) -> bool:
    if isinstance(operand, ir.Constant):
        is_normal = 2.0 ** (1 - operand.type.bias) <= abs(operand.number) <= operand.type.largest
        is_arithmetic = op.opcode in (*_SUMS, opcodes.MUL, opcodes.DIV, opcodes.FMA)
        return not is_normal and (is_arithmetic or operand.bits != 0)
    if operand.op is None or kernel.fast_math:
        return False
    pair = op, operand.op
    has_constant = [any(isinstance(x, ir.Constant) for x in step.operands) for step in pair]
    if all(step.opcode in _SUMS for step in pair):  # terms that could cancel, or be gathered
        return any(step.opcode is opcodes.SUB for step in pair) or any(has_constant)
    if all(step.opcode in (opcodes.MUL, opcodes.DIV) for step in pair):
        return all(has_constant) or opcodes.DIV in (step.opcode for step in pair)
    return False
