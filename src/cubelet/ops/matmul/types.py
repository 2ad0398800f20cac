"""Which types multiply, and in which type their products are summed."""

from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands

# For each operand type: the result's, then those that can accumulate it, the default first.
_TYPES: dict[cl.DType, tuple[cl.DType, tuple[cl.DType, ...]]] = {
    cl.f16: (cl.f16, (cl.f32, cl.f64)),
    cl.bf16: (cl.bf16, (cl.f32, cl.f64)),
    cl.f32: (cl.f32, (cl.f32, cl.f64)),
    cl.f64: (cl.f64, (cl.f64,)),
    cl.bool_: (cl.bool_, (cl.i32, cl.i64)),
    **dict.fromkeys((cl.i8, cl.u8, cl.i16, cl.i32), (cl.i32, (cl.i32, cl.i64))),
    **dict.fromkeys((cl.u16, cl.u32), (cl.u32, (cl.u32, cl.u64))),
    cl.i64: (cl.i64, (cl.i64,)),
    cl.u64: (cl.u64, (cl.u64,)),
}


def result_and_accumulator(a: cl.DType, b: cl.DType, acc_dtype: Any) -> tuple[cl.DType, cl.DType]:
    if a is not b and {a, b} != {cl.i8, cl.u8}:
        raise cl.ArgumentError(
            f"argument `b` is {b.name}; expected {a.name}, like `a`. Only i8 and u8 mix"
        )
    if a not in _TYPES:
        known = ", ".join(dtype.name for dtype in _TYPES)
        raise cl.ArgumentError(f"argument `a` is {a.name}; expected one of {known}")
    result, accumulators = _TYPES[a]
    accumulator = accumulators[0] if acc_dtype is None else operands.dtype("acc_dtype", acc_dtype)
    if accumulator not in accumulators:
        choices = " or ".join(choice.name for choice in accumulators)
        raise cl.ArgumentError(
            f"argument `acc_dtype` is {accumulator.name}; {a.name} takes {choices}"
        )
    return accumulator if result.is_integer else result, accumulator


def scale(name: str, value: Any, accumulator: cl.DType) -> Any:
    """`alpha` or `beta` as a typed scalar. A whole number keeps integer sums exact."""
    number = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, int) and abs(number) > cl.f64.max:
        raise cl.ArgumentError(f"argument `{name}` is too large for a float")
    if not isinstance(number, (int, float)):
        raise cl.ArgumentError(f"argument `{name}` must be a number, not {type(value).__name__}")
    if accumulator.is_float:
        return accumulator(float(number))
    if accumulator.min <= number <= accumulator.max and number == int(number):
        return accumulator(int(number))
    return (cl.f32 if accumulator.bits == 32 else cl.f64)(float(number))
