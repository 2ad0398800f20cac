"""Rewrites the operations that a target lacks into those it has, mostly by inlining polyfills."""

from collections.abc import Callable
from typing import Any

from cubelet import frontend, ir
from cubelet.ir import Feature, opcodes
from cubelet.ir.types import BF16, F16, F32, F64
from cubelet.lang.functions import func
from cubelet.lang.tracing import Trace
from cubelet.lang.values import DType, Value
from cubelet.passes.rewriting import rewrite
from cubelet.polyfills import exponentials, floats, integers, logarithms, trigonometry

_INTEGER_POLYFILLS = {
    opcodes.FLOOR_DIV: integers.floor_div,
    opcodes.MOD: integers.mod,
    opcodes.SHL: integers.shift_left,
    opcodes.SHR: integers.shift_right,
    opcodes.MUL_HI: integers.mul_hi,
}
_EXTREMES = {opcodes.MIN: floats.minimum, opcodes.MAX: floats.maximum}
_MATHS_POLYFILLS = {
    opcode: vars(module)[opcode.name]
    for module, provided in (
        (floats, "RSQRT HYPOT FMOD"),
        (exponentials, "EXP EXP2 EXPM1 SINH COSH TANH ERF ERFC"),
        (logarithms, "LOG LOG2 LOG10 LOG1P POW CBRT ARCSINH ARCCOSH ARCTANH"),
        (trigonometry, "SIN COS TAN ARCSIN ARCCOS ARCTAN ARCTAN2"),
    )
    for opcode in map(vars(opcodes).__getitem__, provided.split())
}
_MOVES_BITS = (opcodes.SELECT, opcodes.BITCAST)
_HALVES = (F16, BF16)


def legalise(kernel: ir.Kernel) -> None:
    rewrite(kernel, lambda op, builder: _Legaliser(kernel, op, builder).replacement())


class _Legaliser:
    def __init__(self, kernel: ir.Kernel, op: ir.Op, builder: ir.Builder) -> None:
        self.kernel, self.op, self.builder = kernel, op, builder
        self.supports = kernel.target.supports

    def replacement(self) -> list[ir.Value] | None:
        opcode = self.op.opcode
        if opcode.evaluate is None or opcode in _MOVES_BITS:
            return None
        result = self.cast() if opcode is opcodes.CAST else self.arithmetic()
        return None if result is None else [self.builder.cast(result, self.op.result.type)]

    def arithmetic(self) -> ir.Value | None:
        opcode, type = self.op.opcode, self.op.operands[0].type
        if type in _HALVES:  # f32 has over twice the precision, so rounding twice does no harm
            widened = (self.builder.cast(operand, F32) for operand in self.op.operands)
            return self.builder.compute(opcode, *widened)
        if opcode in _INTEGER_POLYFILLS:
            return self.inline(_INTEGER_POLYFILLS[opcode])
        if opcode in _MATHS_POLYFILLS and not self.supports(Feature.MATHS_LIBRARY):
            return self.inline(_MATHS_POLYFILLS[opcode])
        if opcode is opcodes.POPCOUNT and type.bits < 32:
            return self.inline(integers.narrow_popcount)
        has_extremes = type is F32 and self.supports(Feature.NAN_EXTREMES)
        if opcode in _EXTREMES and type.is_float and not has_extremes:
            return self.inline(_EXTREMES[opcode])
        return None

    def cast(self) -> ir.Value | None:
        (value,), to = self.op.operands, self.op.result.type
        source = value.type
        if (source, to) == (BF16, F32):
            return self.inline(floats.bf16_to_f32)
        if (source, to) == (F32, BF16):
            return None if self.supports(Feature.BF16_CASTS) else self.inline(floats.f32_to_bf16)
        if F32 not in (source, to) and (source in _HALVES or to in _HALVES):
            # An integer that f32 must round is far past the range of f16.
            rounds_twice = source is F64 or (to is BF16 and source.bits > 16)
            if rounds_twice:
                return self.inline(floats.round_by_way_of_f32, DType.of(to))
            return self.builder.cast(value, F32)
        if source.is_float and to.is_integer:
            return self.inline(floats.saturate, DType.of(to))
        return None

    def inline(self, polyfill: Callable[..., Any], *options: Any) -> ir.Value:
        trace = Trace(self.kernel.target, self.builder, self.kernel.index_type)
        arguments = [polyfill, *map(Value.of, self.op.operands), *options]
        result: Value = frontend.compile_call(trace, _call, arguments, {})
        return result.ir


@func
def _call(polyfill: Callable[..., Any], *arguments: Any) -> Any:
    """Most polyfills do not branch, so Python itself runs them, which is quicker."""
    return polyfill(*arguments)
