"""Rewrites the operations that a target lacks into those it has, mostly by inlining polyfills."""

import functools
from collections.abc import Callable
from typing import Any

from cubelet import ir
from cubelet.ir import Feature, opcodes
from cubelet.ir.cloning import Cloner
from cubelet.ir.types import BF16, F16, F32, F64
from cubelet.lang.values import DType, Value
from cubelet.passes.rewriting import inline, rewrite
from cubelet.polyfills import (
    complex_numbers,
    exponentials,
    floats,
    gamma,
    integers,
    logarithms,
    narrow_floats,
    rounding,
    shaders,
    trigonometry,
)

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
# Libraries overflow near the greatest float, and miss exact powers of two.
_DISTRUSTED = ((opcodes.HYPOT, F64), (opcodes.LOG2, F64))
_MAY_DROP_NAN = opcodes.HYPOT, opcodes.POW
_NARROW_POLYFILLS = {
    opcodes.POPCOUNT: integers.narrow_popcount,
    opcodes.LEADING_ZEROS: integers.narrow_leading_zeros,
    opcodes.REVERSE_BITS: integers.narrow_reverse_bits,
}
_SHADER_FLOAT_POLYFILLS = {
    opcodes.MIN: shaders.minimum,
    opcodes.MAX: shaders.maximum,
    opcodes.FMIN: shaders.fmin,
    opcodes.FMAX: shaders.fmax,
    opcodes.COPYSIGN: shaders.copysign,
}
_SHADER_F64_POLYFILLS = {
    opcodes.FLOOR: rounding.floor,
    opcodes.CEIL: rounding.ceil,
    opcodes.TRUNC: rounding.trunc,
    opcodes.RINT: rounding.rint,
}
_SHADER_NAN_TESTS = {opcodes.NE: shaders.is_nan, opcodes.EQ: shaders.is_number}
_MOVES_BITS = (opcodes.SELECT, opcodes.BITCAST, opcodes.COMPLEX, opcodes.REAL, opcodes.IMAG)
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
        if type.is_complex:
            return self.inline(vars(complex_numbers)[opcode.name])
        if type in _HALVES:  # f32 has over twice the precision, so rounding twice does no harm
            widened = {x: self.builder.cast(x, F32) for x in dict.fromkeys(self.op.operands)}
            return self.builder.compute(opcode, *map(widened.__getitem__, self.op.operands))
        if self.kernel.target.is_shader and (polyfill := self.for_shaders()):
            return self.inline(polyfill)
        if opcode in _INTEGER_POLYFILLS:
            return self.inline(_INTEGER_POLYFILLS[opcode])
        if opcode is opcodes.SIGMOID:
            has_reciprocal = type is F32 and self.supports(Feature.RECIPROCAL_INSTRUCTION)
            return self.inline(floats.sigmoid, has_reciprocal)
        if opcode is opcodes.LGAMMA:
            return self.inline(gamma.lgamma)
        if opcode is opcodes.ERF and type is F32 and self.supports(Feature.EXP2_INSTRUCTION):
            return self.inline(exponentials.erf_by_exp2)
        is_provided = self.supports(Feature.MATHS_LIBRARY) and (opcode, type) not in _DISTRUSTED
        if opcode in _MATHS_POLYFILLS and not is_provided:
            if self.kernel.target.is_shader and opcode not in _MAY_DROP_NAN:
                return self.inline(shaders.keeping_nan, _MATHS_POLYFILLS[opcode])
            return self.inline(_MATHS_POLYFILLS[opcode])
        if opcode in _NARROW_POLYFILLS and type.bits < 32:
            return self.inline(_NARROW_POLYFILLS[opcode])
        has_extremes = type is F32 and self.supports(Feature.NAN_EXTREMES)
        if opcode in _EXTREMES and type.is_float and not has_extremes:
            return self.inline(_EXTREMES[opcode])
        return None

    def for_shaders(self) -> Callable[..., Any] | None:
        opcode, (first, *others) = self.op.opcode, self.op.operands
        if not first.type.is_float:
            is_wide = opcode in _NARROW_POLYFILLS and first.type.bits == 64
            return vars(shaders)[opcode.name] if is_wide else None
        if first.type is F64 and opcode in _SHADER_F64_POLYFILLS:
            return _SHADER_F64_POLYFILLS[opcode]
        is_nan_test = others == [first] and opcode in _SHADER_NAN_TESTS
        return (_SHADER_NAN_TESTS if is_nan_test else _SHADER_FLOAT_POLYFILLS).get(opcode)

    def cast(self) -> ir.Value | None:
        (value,), to = self.op.operands, self.op.result.type
        source, has_native = value.type, self.kernel.target.has_native
        if _is_narrow_float(source):
            if to is not F32:
                return self.builder.cast(value, F32)
            # With the exponents of an f32, it is only a shift.
            return (
                None
                if has_native(source) and source.exponent_bits < 8
                else self.inline(narrow_floats.widen)
            )
        if source.is_storage:
            return self.inline(integers.from_part_of_a_byte)
        if _is_narrow_float(to):
            if source is F32:
                return None if has_native(to) else self.inline(narrow_floats.narrow, DType.of(to))
            # An integer that f32 must round is far past the range of a type with few exponents.
            if source is F64 or (to.exponent_bits == 8 and source.bits > 16):
                return self.inline(narrow_floats.round_by_way_of_f32, DType.of(to))
            return self.builder.cast(value, F32)
        if to.is_storage:
            return self.inline(integers.to_part_of_a_byte, DType.of(to))
        if source.is_float and to.is_integer:
            return self.inline(floats.saturate, DType.of(to))
        if source.is_float and to is ir.types.BOOL and self.kernel.target.is_shader:
            return self.inline(shaders.truth)
        if {source, to} == {F32, F64} and self.kernel.target.is_shader:
            return self.inline(shaders.widen_to_f64 if to is F64 else shaders.round_to_f32)
        return None

    def inline(self, polyfill: Callable[..., Any], *options: Any) -> ir.Value:
        """A copy of the polyfill's code, which is compiled once for each kind of operands."""
        kinds = tuple(x if isinstance(x, ir.Constant) else x.type for x in self.op.operands)
        inputs, region, result = _template(
            polyfill, self.kernel.target, self.kernel.index_type, kinds, options
        )
        cloner = Cloner()
        cloner.values |= zip(inputs, self.op.operands, strict=True)
        self.builder.region += cloner.region(region)
        for op in ir.walk(self.builder.region):  # profilers should blame the line that asked
            op.location = self.op.location
        return cloner.values.get(result, result)


@functools.lru_cache(maxsize=1024)
def _template(
    polyfill: Callable[..., Any],
    target: ir.Target,
    index_type: ir.ScalarType,
    kinds: Any,
    options: Any,
) -> tuple[list[ir.Value], ir.Region, ir.Value]:
    inputs = [kind if isinstance(kind, ir.Constant) else ir.Value(kind) for kind in kinds]
    builder = ir.Builder([])
    kernel = ir.Kernel(polyfill.__name__, target, index_type, 1)
    result = inline(kernel, builder, polyfill, *map(Value.of, inputs), *options)
    return inputs, builder.region, result.ir


def _is_narrow_float(type: ir.ScalarType) -> bool:
    return type.is_float and type.precision < F32.precision
