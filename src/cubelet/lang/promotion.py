"""Which type an operation on mixed operands has, and what a literal becomes in a type."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import ScalarType, semantics
from cubelet.ir.types import BOOL, C64, COMPLEX, F32, I32, I64, SIGNED, U64
from cubelet.lang import tracing

Literal: TypeAlias = bool | int | float | complex
Scalar: TypeAlias = ir.Value | Literal


def type_name(type: ScalarType) -> str:
    return "index" if type.is_index else "bool_" if type is BOOL else type.name


def computed(type: ScalarType) -> ScalarType:
    """The type in which arithmetic on `type` is done."""
    if type.is_packed:
        wide = "f32" if type.part.is_float else "i32"
        raise CompileError(
            f"{type} is packed; take a lane, or cast it to a line, as in cl.{wide}(v)"
        )
    return (F32 if type.is_float else I32) if type.is_storage else type


def promote(a: ScalarType, b: ScalarType) -> ScalarType:
    if a is b or b is BOOL:
        return a
    if a is BOOL:
        return b
    for narrow, other in (a, b), (b, a):
        if narrow.is_storage:
            wide = computed(narrow)
            is_held = wide is I32 and other.is_integer and other.holds(narrow.lowest)
            return other if is_held and not other.is_storage else promote(wide, other)
    if a.is_complex or b.is_complex:
        return COMPLEX[promote(promote(a.part, F32), b.part)]
    if a.is_float or b.is_float:
        floats = [type for type in (a, b) if type.is_float]
        return max(F32, *floats, key=lambda type: type.bits)
    if a.is_signed != b.is_signed:
        signed, unsigned = (a, b) if a.is_signed else (b, a)
        # An index counts as 32 bits, so that what compiles does not depend on tensor sizes.
        if unsigned.bits >= (32 if signed.is_index else signed.bits):
            raise CompileError(
                f"{type_name(signed)} and {unsigned} have no common type; cast one of them, "
                f"as in cl.{unsigned}(value) or cl.{type_name(signed)}(value)"
            )
        return signed
    return max(a, b, key=lambda type: (type.bits, not type.is_index))


def common_type(operands: Sequence[Scalar]) -> ScalarType:
    """Literals are weak: they adopt the type of the other operands, where it is of their kind."""
    result = BOOL
    for operand in operands:
        if isinstance(operand, ir.Value):
            result = promote(result, operand.type)
    if result.is_whole and any(isinstance(operand, (float, complex)) for operand in operands):
        result = tracing.current().float_type
    if any(isinstance(operand, complex) for operand in operands):
        return promote(result, C64)
    if result is BOOL and (integers := [x for x in operands if type(x) is int]):
        return _integer_type(integers)
    return result


def _integer_type(literals: Sequence[int]) -> ScalarType:
    default = SIGNED[tracing.current().index_type.bits]
    return next((type for type in (default, I64) if all(map(type.holds, literals))), U64)


def accumulator_type(type: ScalarType, start: Literal) -> ScalarType:
    """The type of a variable that starts as the literal `start`, then is given a `type`."""
    if isinstance(start, bool) or type.is_packed:
        return type
    type = computed(type)
    if isinstance(start, (float, complex)):
        return promote(type, tracing.current().float_type)
    if type.bits >= 32:
        return type
    return F32 if type.is_float else promote(type, I32 if I32.holds(start) else I64)


def constant(literal: Literal, type: ScalarType) -> ir.Constant:
    """A literal in a type. A float is cast; an integer has to fit."""
    if type is BOOL:
        return ir.Constant(BOOL, literal != 0)
    if type.is_complex:
        real, imaginary = (constant(x, type.part).array for x in (literal.real, literal.imag))
        return ir.Constant(type, semantics.make_complex(real, imaginary))
    if isinstance(literal, complex):
        raise not_real(type)
    if type.is_packed:
        lane = constant(literal, type.part).bits
        return ir.Constant(type, sum(lane << n * type.part.width for n in range(type.lanes)))
    if type.is_integer and isinstance(literal, int):
        if type.holds(literal):
            return ir.Constant(type, literal)
    elif isinstance(literal, float) or abs(literal) < 2**1023:
        result = rounded(literal, type)
        if isinstance(literal, float) or math.isfinite(result.number):
            return result
    raise CompileError(
        f"the integer {literal} does not fit {type_name(type)}; "
        "cast the other operand to a type that holds it"
    )


def not_real(type: ScalarType) -> CompileError:
    return CompileError(f"{type_name(type)} cannot hold a complex number; take its .real or abs()")


def rounded(literal: float, type: ScalarType) -> ir.Constant:
    is_machine_integer = isinstance(literal, int) and I64.lowest <= literal <= U64.highest
    with np.errstate(all="ignore"):
        exact = np.array([literal if is_machine_integer else float(literal)])
        return ir.Constant(type, semantics.cast(exact, type))
