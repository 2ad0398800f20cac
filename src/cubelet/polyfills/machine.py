"""Raw instructions, for polyfills alone. They have no meaning outside their range."""

from typing import Any

from cubelet.ir import opcodes as op
from cubelet.lang import arithmetic
from cubelet.lang.values import DType, Value, unwrap


def quotient(a: Any, b: Any) -> Any:
    return Value.of(arithmetic.on_integers(op.QUOTIENT, unwrap(a), unwrap(b)))


def remainder(a: Any, b: Any) -> Any:
    return Value.of(arithmetic.on_integers(op.REMAINDER, unwrap(a), unwrap(b)))


def shift_left(value: Any, count: Any) -> Any:
    return Value.of(arithmetic.on_integers(op.MACHINE_SHL, unwrap(value), unwrap(count)))


def shift_right(value: Any, count: Any) -> Any:
    return Value.of(arithmetic.on_integers(op.MACHINE_SHR, unwrap(value), unwrap(count)))


def truncate(value: Any, dtype: DType) -> Any:
    return Value.of(arithmetic.compute(op.TRUNCATE, value.ir, type=dtype.element))


def exp2(value: Any) -> Any:
    return Value.of(arithmetic.compute(op.MACHINE_EXP2, value.ir))


def reciprocal(value: Any) -> Any:
    return Value.of(arithmetic.compute(op.MACHINE_RECIPROCAL, value.ir))
