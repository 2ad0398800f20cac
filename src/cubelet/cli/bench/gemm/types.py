"""The types that can be profiled."""

from contextlib import suppress
from typing import NamedTuple

import cubelet as cl


class Numbers(NamedTuple):
    name: str
    dtype: cl.DType
    tolerance: float  # relative, and absolute in units of a typical sum
    precision: str = "exact"
    complex_form: str = "4m"
    result: cl.DType | None = None  # if it is not `dtype`
    weights: cl.DType | None = None  # to which B is quantised, for Cubelet alone
    sums: cl.DType | None = None  # Cubelet's `acc_dtype`


_TYPES = [
    Numbers("f16", cl.f16, 2**-10),
    Numbers("f16-sums", cl.f16, 2**-3, sums=cl.f16),
    Numbers("bf16", cl.bf16, 2**-7),
    Numbers("f32", cl.f32, 1e-4),
    Numbers("tf32", cl.f32, 2e-3, "tf32"),
    Numbers("tf32x3", cl.f32, 1e-5, "tf32x3"),
    Numbers("f64", cl.f64, 1e-12),
    Numbers("c64", cl.c64, 1e-4),
    Numbers("c128", cl.c128, 1e-12),
    Numbers("c128-3m", cl.c128, 1e-12, complex_form="3m"),
    Numbers("e4m3", cl.e4m3, 2**-7, result=cl.bf16),
    Numbers("e4m3-fast", cl.e4m3, 2**-5, "fast", result=cl.bf16),
    Numbers("i8", cl.i8, 0, result=cl.i32),
    Numbers("i4-weights", cl.bf16, 2**-6, weights=cl.i4),
]
_BY_NAME = {numbers.name: numbers for numbers in _TYPES}
NAMES = ", ".join(_BY_NAME)


def parse(text: str) -> Numbers:
    with suppress(cl.ArgumentError, KeyError):
        return _BY_NAME.get(text.lower()) or _BY_NAME[cl.dtype(text.lower()).name]
    raise cl.ArgumentError(f"--dtype is {text!r}; expected one of {NAMES}")
