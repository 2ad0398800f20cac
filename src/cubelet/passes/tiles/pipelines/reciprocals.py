"""Multiplies by a reciprocal where a persistent cube would divide by the same number each time.

A division is a long chain of dependent instructions, and a few stand before each cube's first load.
"""

from __future__ import annotations

import functools

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.lang import bits, maths, tracing
from cubelet.lang.dtypes import u32
from cubelet.lang.values import Value
from cubelet.passes.rewriting import rewrite
from cubelet.passes.tiles.control import computed_if


def use_reciprocals(kernel: ir.Kernel) -> None:
    outer, opening, cloner = tracing.current().builder, list[ir.Op](), Cloner()
    originals = set(ir.walk(kernel.body))

    @functools.cache
    def is_fixed(value: ir.Value) -> bool:
        if value.op is None:
            return isinstance(value, (ir.Param, ir.Constant))
        is_plain = value.op.opcode.is_pure and not (value.op.regions or value.shape)
        return is_plain and bool(value.op.operands) and all(map(is_fixed, value.op.operands))

    def at_the_start(value: ir.Value) -> ir.Value:
        if value.op and value not in cloner.values:
            for operand in value.op.operands:
                at_the_start(operand)
            opening.append(cloner.op(value.op))
        return cloner.values.get(value, value)

    @functools.cache
    def reciprocal_of(divisor: ir.Value) -> Value:
        positive = Value.of(at_the_start(divisor))
        with outer.inside(opening):
            return u32(u32.max) // u32(maths.maximum(positive, 1))  # type: ignore[no-any-return]

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode not in (opcodes.FLOOR_DIV, opcodes.MOD) or op not in originals:
            return None
        number, divisor = op.operands
        if not (divisor.type.is_signed and divisor.type.is_integer and divisor.type.bits == 32):
            return None
        if isinstance(divisor, ir.Constant) or is_fixed(number) or not is_fixed(divisor):
            return None
        reciprocal = reciprocal_of(divisor)
        with outer.inside(builder.region):
            return [_divided(op, reciprocal)]

    rewrite(kernel, rule)
    kernel.body[:0] = opening


def _divided(op: ir.Op, reciprocal: Value) -> ir.Value:
    """Below 2**31, the product is the quotient or one less. A negative number is inverted first."""
    builder, (number, divisor) = tracing.current().builder, map(Value.of, op.operands)
    sign = number >> 31
    guess = number.dtype(bits.mul_hi(u32(number ^ sign), reciprocal))
    with tracing.may_wrap():
        quotient = (guess + number.dtype((number ^ sign) - guess * divisor >= divisor)) ^ sign
        result = quotient if op.opcode is opcodes.FLOOR_DIV else number - quotient * divisor

    def slowly() -> list[Value]:
        return [Value.of(builder.compute(op.opcode, *op.operands))]

    return computed_if(divisor <= 0, slowly, [result])[0].ir
