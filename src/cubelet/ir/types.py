"""Scalar types. Every SSA value is one scalar; a line is several values."""

from __future__ import annotations

import enum
import importlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cubelet.errors import UnsupportedError


class Kind(enum.Enum):
    BOOL = "bool"
    SIGNED = "int"
    UNSIGNED = "uint"
    FLOAT = "float"
    COMPLEX = "complex"
    PACKED = "packed"


class Specials(enum.Enum):
    """What a float's greatest bit patterns stand for."""

    IEEE = "infinities and NaNs"
    NAN = "one NaN of each sign"
    NONE = "numbers"


@dataclass(frozen=True, eq=False)
class ScalarType:
    name: str
    kind: Kind
    bits: int  # in memory
    numpy_name: str
    value_bits: int = 0  # the lowest ones, if the value does not need them all
    precision: int = 0  # a float's significant bits, the hidden one included
    exponent_bits: int = 0
    specials: Specials = Specials.IEEE
    is_index: bool = False  # overflow is a bug, where other integers wrap
    is_storage: bool = False  # it is cast and moved, and arithmetic widens it first
    inner: ScalarType | None = None  # see `part`

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        try:
            module = np if hasattr(np, self.numpy_name) else importlib.import_module("ml_dtypes")
        except ModuleNotFoundError:
            raise UnsupportedError(
                f"{self} needs the `ml_dtypes` package, which is not installed. In a browser, load "
                'the build in Pyodide\'s full distribution, with `pyodide.loadPackage("ml-dtypes")`'
            ) from None
        dtype: np.dtype[Any] = np.dtype(getattr(module, self.numpy_name))
        return dtype

    @cached_property
    def bytes(self) -> int:
        return self.bits // 8

    @cached_property
    def width(self) -> int:
        return self.value_bits or self.bits

    @cached_property
    def part(self) -> ScalarType:
        """The type of a complex number's halves or of a packed type's lanes; else this one."""
        return self.inner or self

    @cached_property
    def lanes(self) -> int:
        return self.bits // self.part.width if self.is_packed else 1

    @cached_property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @cached_property
    def is_complex(self) -> bool:
        return self.kind is Kind.COMPLEX

    @cached_property
    def is_packed(self) -> bool:
        return self.kind is Kind.PACKED

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @cached_property
    def is_whole(self) -> bool:
        """An integer or a bool."""
        return self.is_integer or self.kind is Kind.BOOL

    @cached_property
    def is_signed(self) -> bool:
        return self.kind is Kind.SIGNED

    @cached_property
    def lowest(self) -> int:
        """The least value of an integer or bool type."""
        return -(1 << self.width - 1) if self.is_signed else 0

    @cached_property
    def highest(self) -> int:
        """The greatest value of an integer or bool type."""
        return 1 if self.kind is Kind.BOOL else (1 << self.width - self.is_signed) - 1

    @cached_property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @cached_property
    def largest(self) -> float:
        """The greatest finite value of a float type."""
        step = 1 << self.precision - 1
        reserved = {Specials.IEEE: step, Specials.NAN: 1, Specials.NONE: 0}[self.specials]
        exponent, fraction = divmod((step << self.exponent_bits) - 1 - reserved, step)
        return math.ldexp(1 + fraction / step, exponent - self.bias)

    @cached_property
    def least(self) -> float:
        """The least finite value of a float type. One that is all exponent has no sign or zero."""
        return 2.0**-self.bias if self.precision == 1 else -self.largest

    def holds(self, number: int) -> bool:
        return self.lowest <= number <= self.highest


def _float(name: str, bits: int, numpy_name: str, exponent: int, fraction: int, **more: Any) -> Any:
    fields: dict[str, Any] = {"exponent_bits": exponent, "precision": fraction + 1}
    return ScalarType(name, Kind.FLOAT, bits, numpy_name, **fields | more)


def _minifloat(name: str, numpy_name: str, specials: Specials) -> Any:
    exponent, fraction = int(name[-3]), int(name[-1])
    width = name.startswith("e") + exponent + fraction
    more = {"specials": specials, "value_bits": width, "is_storage": True}
    return _float(name, 8, numpy_name, exponent, fraction, **more)


def _packed(lane: ScalarType) -> ScalarType:
    name = f"{lane}x{8 // lane.width}"
    return ScalarType(name, Kind.PACKED, 8, "uint8", is_storage=True, inner=lane)


BOOL = ScalarType("bool", Kind.BOOL, 8, "bool_")
SIGNED = {n: ScalarType(f"i{n}", Kind.SIGNED, n, f"int{n}") for n in (8, 16, 32, 64)}
UNSIGNED = {n: ScalarType(f"u{n}", Kind.UNSIGNED, n, f"uint{n}") for n in (8, 16, 32, 64)}
INDEX = {n: ScalarType(f"index{n}", Kind.SIGNED, n, f"int{n}", is_index=True) for n in (32, 64)}
I8, I16, I32, I64 = SIGNED.values()
U8, U16, U32, U64 = UNSIGNED.values()
F16: ScalarType = _float("f16", 16, "float16", 5, 10)
BF16: ScalarType = _float("bf16", 16, "bfloat16", 8, 7)
F32: ScalarType = _float("f32", 32, "float32", 8, 23)
F64: ScalarType = _float("f64", 64, "float64", 11, 52)
C64 = ScalarType("c64", Kind.COMPLEX, 64, "complex64", inner=F32)
C128 = ScalarType("c128", Kind.COMPLEX, 128, "complex128", inner=F64)
COMPLEX = {F32: C64, F64: C128}

TF32: ScalarType = _float("tf32", 32, "float32", 8, 10, is_storage=True)
E4M3: ScalarType = _minifloat("e4m3", "float8_e4m3fn", Specials.NAN)
E5M2: ScalarType = _minifloat("e5m2", "float8_e5m2", Specials.IEEE)
E2M3: ScalarType = _minifloat("e2m3", "float6_e2m3fn", Specials.NONE)
E3M2: ScalarType = _minifloat("e3m2", "float6_e3m2fn", Specials.NONE)
E2M1: ScalarType = _minifloat("e2m1", "float4_e2m1fn", Specials.NONE)
UE8M0: ScalarType = _minifloat("ue8m0", "float8_e8m0fnu", Specials.NAN)
I4 = ScalarType("i4", Kind.SIGNED, 8, "int4", value_bits=4, is_storage=True)
U4 = ScalarType("u4", Kind.UNSIGNED, 8, "uint4", value_bits=4, is_storage=True)
B1 = ScalarType("b1", Kind.UNSIGNED, 8, "bool_", value_bits=1, is_storage=True)
E2M1X2, I4X2, U4X2, B1X8 = map(_packed, (E2M1, I4, U4, B1))

MINIFLOATS = (E4M3, E5M2, E2M3, E3M2, E2M1, UE8M0)
ORDINARY_TYPES = (BOOL, *SIGNED.values(), *UNSIGNED.values(), F32, F64)
# Those that NumPy and ml_dtypes can tell from every other.
NUMPY_TYPES = (*ORDINARY_TYPES, F16, BF16, C64, C128, *MINIFLOATS, I4, U4)
ELEMENT_TYPES = (*NUMPY_TYPES, TF32, B1, E2M1X2, I4X2, U4X2, B1X8)
BY_NUMPY_NAME = {element.numpy_name.rstrip("_"): element for element in NUMPY_TYPES}


def named(name: str) -> ScalarType:
    return next(type for type in (*ELEMENT_TYPES, *INDEX.values()) if type.name == name)


_named = named  # as pickles of the first release call it
