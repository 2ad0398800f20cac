"""Mathematical functions of scalars and lines. On literals they give literals."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.errors import ArgumentError, CompileError
from cubelet.ir import opcodes as op
from cubelet.ir.types import F64, UNSIGNED
from cubelet.lang import arithmetic, promotion, tracing
from cubelet.lang.promotion import Scalar, rounded
from cubelet.lang.values import (
    UFUNCS,
    DType,
    Line,
    describe,
    lanewise,
    regrouped,
    resolved,
)


def _are_literals(*operands: Any) -> bool:
    return all(type(resolved(operand)) in (bool, int, float) for operand in operands)


def _are_host_arrays(*operands: Any) -> bool:
    """As they are when a marked function is called on the host."""
    return all(isinstance(x, np.ndarray) or _are_literals(x) for x in operands)


def _float_function(
    opcode: ir.Opcode, on_integers: Callable[..., ir.Value] | None = None
) -> Callable[..., Any]:
    arity = opcode.signature.count("F") - 1

    def on_scalars(*scalars: Scalar) -> ir.Value:
        type = promotion.common_type(scalars)
        if on_integers and (type.is_whole or (type.is_complex and opcode is op.FMA)):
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
        if _are_host_arrays(*operands):
            assert opcode.evaluate is not None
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
erf, erfc, sigmoid = map(_float_function, (op.ERF, op.ERFC, op.SIGMOID))
lgamma = _float_function(op.LGAMMA)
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


def is_differentiated() -> bool:
    """Some functions are then put another way, which has the same value and PyTorch's slopes."""
    return tracing.current().derivative_order > 0


def clip(value: Any, low: Any, high: Any) -> Any:
    if is_differentiated():  # at a bound, the whole slope is the value's
        raised = select((value < low) | isnan(low), low, value)
        return select((raised > high) | isnan(high), high, raised)
    return minimum(maximum(value, low), high)


def isnan(value: Any) -> Any:
    return value != value


def isinf(value: Any) -> Any:
    return reduce(operator.or_, (abs(part) == math.inf for part in _parts(value)))


def isfinite(value: Any) -> Any:
    return reduce(operator.and_, (abs(part) < math.inf for part in _parts(value)))


def _parts(value: Any) -> list[Any]:
    is_complex = isinstance(value, complex) or getattr(
        getattr(value, "dtype", 0), "is_complex", False
    )
    return [value.real, value.imag] if is_complex else [value]


def signbit(value: Any) -> Any:
    return copysign(1.0, value) < 0


def sign(value: Any) -> Any:
    """-1, 0 or 1, in the value's type; NaN for NaN."""
    kind = getattr(resolved(value), "dtype", None) or type(resolved(value))
    return select(value > 0, kind(1), select(value < 0, -kind(1), abs(value)))


def square(value: Any) -> Any:
    return value * value


def reciprocal(value: Any) -> Any:
    return 1 / value


def power(base: Any, exponent: Any) -> Any:
    return base**exponent


def degrees(angle: Any) -> Any:
    return angle * (180 / math.pi)


def radians(angle: Any) -> Any:
    return angle * (math.pi / 180)


def logaddexp(a: Any, b: Any) -> Any:
    if is_differentiated():  # with no kink where they are equal
        greater, less = select(a < b, b, a), select(a < b, a, b)
        return greater + log1p(exp(select((a == b) & isinf(a), 0, less - greater)))
    return maximum(a, b) + log1p(exp(select(a == b, 0, -abs(a - b))))


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """The quotient of two integers, rounded up. Nothing overflows on the way."""
    dividend, divisor = resolved(dividend), resolved(divisor)
    if isinstance(dividend, int) and isinstance(divisor, int):  # first, for `torch.compile`'s sake
        return -(-dividend // divisor)  # with no comparison, which would narrow a replay
    for operand in dividend, divisor:
        if not _is_integer(operand):
            error = CompileError if tracing.is_compiling() else ArgumentError
            raise error(f"cl.ceil_div takes integers, not {describe(operand)}")
    return dividend // divisor + (dividend % divisor != 0)


def _is_integer(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, DType):
        return dtype.element.is_whole
    return dtype.kind in "biu" if isinstance(dtype, np.dtype) else hasattr(value, "__index__")


def conj(value: Any) -> Any:
    return value.conjugate()


def angle(value: Any) -> Any:
    return arctan2(value.imag, value.real)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two values, both of which are evaluated."""
    if _are_literals(condition, if_true, if_false):
        return if_true if condition else if_false
    if _are_host_arrays(condition, if_true, if_false):
        return np.where(condition, if_true, if_false)
    return lanewise(arithmetic.select, condition, if_true, if_false)


def bitcast(value: Any, dtype: DType) -> Any:
    """The same bits, read as another type of the same width. A line may regroup its bits."""
    if isinstance(value, Line) and value.dtype.itemsize != dtype.itemsize:
        words = regrouped(bitcast(value, _word(value.dtype)), _word(dtype).element)
        return bitcast(words, dtype)
    return lanewise(lambda x: arithmetic.bitcast(arithmetic.typed(x), dtype.element), value)


def _word(dtype: DType) -> DType:
    return DType.of(UNSIGNED[min(dtype.element.bits, 64)])


UFUNCS.update(
    {name: value for name, value in globals().items() if isinstance(vars(np).get(name), np.ufunc)}
)
