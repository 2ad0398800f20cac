"""The types that can be profiled."""

from contextlib import suppress
from typing import NamedTuple

import cubelet as cl


class Numbers(NamedTuple):
    name: str
    dtype: cl.DType
    tolerance: float  # both relative and absolute, since operands are scaled to give sums near 1


_TYPES = [
    Numbers("f16", cl.f16, 2**-10),
    Numbers("bf16", cl.bf16, 2**-7),
    Numbers("f32", cl.f32, 1e-4),
    Numbers("f64", cl.f64, 1e-12),
]
_BY_NAME = {numbers.name: numbers for numbers in _TYPES}
NAMES = ", ".join(_BY_NAME)


def parse(text: str) -> Numbers:
    with suppress(cl.ArgumentError, KeyError):
        return _BY_NAME.get(text) or _BY_NAME[cl.dtype(text).name]
    raise cl.ArgumentError(f"--dtype is {text!r}; expected one of {NAMES}")
