"""Mathematical functions of scalars and lines. On literals they give literals."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.ir.types import F64
from cubelet.lang import arithmetic, promotion
from cubelet.lang.promotion import Scalar, rounded
from cubelet.lang.values import UFUNCS, DType, lanewise, resolved


def _are_literals(*operands: Any) -> bool:
    return all(type(resolved(operand)) in (bool, int, float) for operand in operands)


def _float_function(
    opcode: ir.Opcode, on_integers: Callable[..., ir.Value] | None = None
) -> Callable[..., Any]:
    arity = opcode.signature.count("F") - 1

    def on_scalars(*scalars: Scalar) -> ir.Value:
        if on_integers and not promotion.common_type(scalars).is_float:
            return on_integers(*scalars)
        return arithmetic.on_floats(opcode, *scalars)

    def function(*operands: Any) -> Any:
        if len(operands) != arity:
            wanted = f"{arity} argument{'s' * (arity > 1)}"
            raise CompileError(f"cl.{opcode.name} takes {wanted}, not {len(operands)}")
        if _are_literals(*operands):
            exact = arithmetic.compute(opcode, *(rounded(resolved(x), F64) for x in operands))
            assert isinstance(exact, ir.Constant)
            is_integer = on_integers and all(isinstance(resolved(x), int) for x in operands)
            return int(exact.number) if is_integer else exact.number
        if all(isinstance(x, np.ndarray) or _are_literals(x) for x in operands):
            assert opcode.evaluate is not None  # a marked function, called on the host
            common = np.result_type(*operands, 1.0)
            return opcode.evaluate(*(np.asarray(x, common) for x in operands))
        return lanewise(on_scalars, *operands)

    function.__name__ = function.__qualname__ = opcode.name
    return function


sqrt, rsqrt, cbrt = map(_float_function, (op.SQRT, op.RSQRT, op.CBRT))
exp, exp2, expm1 = map(_float_function, (op.EXP, op.EXP2, op.EXPM1))
log, log2, log10, log1p = map(_float_function, (op.LOG, op.LOG2, op.LOG10, op.LOG1P))
sin, cos, tan = map(_float_function, (op.SIN, op.COS, op.TAN))
arcsin, arccos, arctan = map(_float_function, (op.ARCSIN, op.ARCCOS, op.ARCTAN))
sinh, cosh, tanh = map(_float_function, (op.SINH, op.COSH, op.TANH))
arcsinh, arccosh, arctanh = map(_float_function, (op.ARCSINH, op.ARCCOSH, op.ARCTANH))
erf, erfc = map(_float_function, (op.ERF, op.ERFC))
arctan2, hypot, copysign = map(_float_function, (op.ARCTAN2, op.HYPOT, op.COPYSIGN))
floor, ceil, trunc, rint = (
    _float_function(opcode, arithmetic.typed) for opcode in (op.FLOOR, op.CEIL, op.TRUNC, op.RINT)
)
fmin = _float_function(op.FMIN, partial(arithmetic.extreme, op.MIN))
fmax = _float_function(op.FMAX, partial(arithmetic.extreme, op.MAX))
fmod = _float_function(op.FMOD, lambda a, b: _integer_fmod(a, b))
fma = _float_function(
    op.FMA, lambda a, b, c: arithmetic.on_numbers(op.ADD, arithmetic.on_numbers(op.MUL, a, b), c)
)


def _integer_fmod(a: Scalar, b: Scalar) -> ir.Value:
    floored = arithmetic.modulo(a, b)
    is_negative = partial(arithmetic.compare, op.LT, b=0)
    signs_differ = arithmetic.compute(op.XOR, is_negative(a), is_negative(b))
    is_shifted = arithmetic.compute(op.AND, signs_differ, arithmetic.truth(floored))
    return arithmetic.select(is_shifted, arithmetic.on_numbers(op.SUB, floored, b), floored)


def _extreme(opcode: ir.Opcode, operands: tuple[Any, ...]) -> Any:
    return reduce(partial(lanewise, partial(arithmetic.extreme, opcode)), operands)


def minimum(*operands: Any) -> Any:
    """The least operand, or NaN if any is NaN."""
    if _are_literals(*operands):
        return next((x for x in operands if isnan(x)), min(map(resolved, operands)))
    return _extreme(op.MIN, operands)


def maximum(*operands: Any) -> Any:
    """The greatest operand, or NaN if any is NaN."""
    if _are_literals(*operands):
        return next((x for x in operands if isnan(x)), max(map(resolved, operands)))
    return _extreme(op.MAX, operands)


def clip(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)


def isnan(value: Any) -> Any:
    return value != value


def isinf(value: Any) -> Any:
    return abs(value) == float("inf")


def isfinite(value: Any) -> Any:
    return abs(value) < float("inf")


def mul_hi(a: Any, b: Any) -> Any:
    """The upper half of the double-width product."""
    return lanewise(partial(arithmetic.on_integers, op.MUL_HI), a, b)


def popcount(value: Any) -> Any:
    """How many bits are set."""
    return lanewise(partial(arithmetic.on_integers, op.POPCOUNT), value)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two values, both of which are evaluated."""
    if _are_literals(condition, if_true, if_false):
        return if_true if condition else if_false
    return lanewise(arithmetic.select, condition, if_true, if_false)


def bitcast(value: Any, dtype: DType) -> Any:
    """The same bits, read as another type of the same width."""
    return lanewise(lambda x: arithmetic.bitcast(arithmetic.typed(x), dtype.element), value)


UFUNCS.update(
    {name: value for name, value in globals().items() if isinstance(vars(np).get(name), np.ufunc)}
)
