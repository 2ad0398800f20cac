"""Scalar types. Every SSA value is one scalar; a line is several values."""

from __future__ import annotations

import enum
import importlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


class Kind(enum.Enum):
    BOOL = "bool"
    SIGNED = "int"
    UNSIGNED = "uint"
    FLOAT = "float"


@dataclass(frozen=True, eq=False)
class ScalarType:
    name: str
    kind: Kind
    bits: int
    numpy_name: str
    precision: int = 0  # a float's significant bits, the hidden one included
    is_index: bool = False  # overflow is a bug, where other integers wrap

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        module = np if hasattr(np, self.numpy_name) else importlib.import_module("ml_dtypes")
        dtype: np.dtype[Any] = np.dtype(getattr(module, self.numpy_name))
        return dtype

    @cached_property
    def bytes(self) -> int:
        return self.bits // 8

    @cached_property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @cached_property
    def is_signed(self) -> bool:
        return self.kind is Kind.SIGNED

    @cached_property
    def lowest(self) -> int:
        """The least value of an integer or bool type."""
        return -(1 << self.bits - 1) if self.is_signed else 0

    @cached_property
    def highest(self) -> int:
        """The greatest value of an integer or bool type."""
        return 1 if self.kind is Kind.BOOL else (1 << self.bits - self.is_signed) - 1

    @cached_property
    def largest(self) -> float:
        """The greatest finite value of a float type."""
        exponent_bits = self.bits - self.precision
        return math.ldexp(2 - 2.0 ** (1 - self.precision), (1 << exponent_bits - 1) - 1)

    def holds(self, number: int) -> bool:
        return self.lowest <= number <= self.highest


BOOL = ScalarType("bool", Kind.BOOL, 8, "bool_")
SIGNED = {n: ScalarType(f"i{n}", Kind.SIGNED, n, f"int{n}") for n in (8, 16, 32, 64)}
UNSIGNED = {n: ScalarType(f"u{n}", Kind.UNSIGNED, n, f"uint{n}") for n in (8, 16, 32, 64)}
INDEX = {n: ScalarType(f"index{n}", Kind.SIGNED, n, f"int{n}", is_index=True) for n in (32, 64)}
I8, I16, I32, I64 = SIGNED.values()
U8, U16, U32, U64 = UNSIGNED.values()
F16 = ScalarType("f16", Kind.FLOAT, 16, "float16", precision=11)
BF16 = ScalarType("bf16", Kind.FLOAT, 16, "bfloat16", precision=8)
F32 = ScalarType("f32", Kind.FLOAT, 32, "float32", precision=24)
F64 = ScalarType("f64", Kind.FLOAT, 64, "float64", precision=53)

ELEMENT_TYPES = (BOOL, *SIGNED.values(), *UNSIGNED.values(), F16, BF16, F32, F64)
BY_NUMPY_NAME = {element.numpy_name.rstrip("_"): element for element in ELEMENT_TYPES}
