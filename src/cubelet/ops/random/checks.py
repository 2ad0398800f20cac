"""Checks of parameters. Those that only a running kernel knows are checked for their type alone."""

import numbers
import operator
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands

INTEGERS = cl.i4, cl.i8, cl.i16, cl.i32, cl.i64, cl.u4, cl.u8, cl.u16, cl.u32, cl.u64
REALS = cl.bool_, *INTEGERS, *operands.FLOATS


def refusal(name: str, value: Any, expected: str) -> cl.ArgumentError:
    return cl.ArgumentError(f"argument `{name}` is {value!r}; expected {expected}")


def shape(value: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, value if np.iterable(value) else [value]))
    except TypeError:
        extents = (-1,)
    if min(extents, default=0) < 0:
        raise refusal("shape", value, "integers that are not negative")
    return extents


def integer(name: str, value: Any, least: int, most: int) -> Any:
    number = _plain(value)
    if is_run_time(number) and number.dtype.is_integer:
        return number
    if not isinstance(number, int) or not least <= number <= most:
        raise refusal(name, value, f"an integer from {least} to {most}")
    return number


def unsigned(name: str, value: Any) -> Any:
    return integer(name, value, 0, 2**64 - 1)


def real(name: str, value: Any, least: float, most: float) -> Any:
    number = _plain(value)
    if is_run_time(number) and not number.dtype.is_complex:
        return number
    if not isinstance(number, numbers.Real) or not least <= number <= most:  # type: ignore[operator]
        raise refusal(name, value, f"a number from {least} to {most}")
    return number if isinstance(number, int) else float(number)


def is_run_time(number: Any) -> bool:
    """For what `integer` and `real` return."""
    return isinstance(getattr(number, "dtype", None), cl.DType) and not hasattr(number, "shape")


def _plain(value: Any) -> Any:
    """A Python number, if the value is a number that is known by now."""
    if isinstance(value, np.generic):
        return value.item()
    if not hasattr(value, "known"):
        return value
    try:
        return value.known("")
    except cl.CompileError:
        return +value  # which reads a name such as cl.UNIT_POS
