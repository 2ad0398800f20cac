"""How the product of two elements is made from what a multiplier takes.

Plain multiply-adds use `staged` and `add_product`. A matrix unit takes `pieces` of the elements,
multiplies those that `products` pairs, and `total` joins its sums.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import cubelet as cl
from cubelet.ops.quantisation.elements import decode

FP8 = cl.e4m3, cl.e5m2
IN_F64 = "f64"  # f32 factors are widened for the matrix unit, and its sums are rounded once
_IMAGINARY_SIGN = 1 << 31  # of a word that holds a complex number's 16-bit parts
_SPLIT_PRODUCTS = (1, 0), (0, 1), (0, 0)  # of a tf32 (0) and its remainder (1), the least first

Products = list[tuple[int, int, int]]  # a sum, a piece of A, and a piece of B


@dataclass(frozen=True)
class Arithmetic:
    """Of real numbers, one to an element."""

    factors: tuple[cl.DType, cl.DType]  # the real numbers that are multiplied
    accumulator: cl.DType
    precision: str = "exact"  # the caller's, or `IN_F64`
    combine: str = ""  # what stands for the product of two bits
    in_words: ClassVar[bool] = False  # an operand's element is a u32 with several factors

    def transposed(self) -> Self:
        a, b = self.factors
        return self if a is b else replace(self, factors=(b, a))

    @property
    def staged(self) -> cl.DType:
        """The type in which operands wait to be multiplied."""
        return cl.u32 if self.in_words else self.accumulator

    def add_product(self, total: Any, a: Any, b: Any) -> Any:
        return total + a * b

    @property
    def unit_types(self) -> tuple[cl.DType, cl.DType, cl.DType]:
        """Of an instruction's A, B and sums."""
        if self.precision.startswith("tf32"):
            return cl.tf32, cl.tf32, self.accumulator.part
        if self.precision == IN_F64:
            return cl.f64, cl.f64, cl.f64
        is_scaled = self.factors[0].is_integer and self.accumulator is cl.f32
        return *self.factors, cl.i32 if is_scaled else self.accumulator.part

    @property
    def promotes(self) -> bool:
        """Whether sums soon leave the matrix unit, which adds with fewer digits than f32 has."""
        is_exact_fp8 = self.factors[0] in FP8 and self.precision != "fast"
        changes_type = self.unit_types[2].is_integer and self.accumulator.is_float
        return self.precision == "tf32x3" or is_exact_fp8 or changes_type

    @property
    def running_type(self) -> cl.DType:
        """Of the real sums that a matrix unit's tile keeps from stage to stage."""
        return self.accumulator.part if self.promotes else self.unit_types[2]

    @property
    def products(self) -> Products:
        if self.precision != "tf32x3":
            return self._products_of_parts()
        whole = self._products_of_parts()
        return [(n, 2 * a + i, 2 * b + j) for i, j in _SPLIT_PRODUCTS for n, a, b in whole]

    def pieces(self, element: Any, operand: int) -> list[Any]:
        """Of one element of A (0) or B (1), or of one word of them."""
        if self.precision == IN_F64:
            wide = cl.c128(element) if self.accumulator.is_complex else cl.bitcast(element, cl.f32)
            return list(map(cl.f64, self._parts(wide, operand)))
        parts = self._parts(element, operand)
        if not self.precision.startswith("tf32"):
            return parts
        parts = [cl.bitcast(part, cl.f32) for part in parts]
        if self.precision == "tf32":
            return [cl.tf32(part) for part in parts]
        return [x for part in parts for x in (cl.tf32(part), cl.tf32(part - cl.f32(cl.tf32(part))))]

    def total(self, sums: Any) -> Any:
        return self.accumulator(*sums)

    def _parts(self, element: Any, operand: int) -> list[Any]:
        return [element]

    def _products_of_parts(self) -> Products:
        return [(0, 0, 0)]


class Words(Arithmetic):
    """Of bits, nibbles or bytes, a word at a time."""

    in_words = True

    def add_product(self, total: Any, a: Any, b: Any) -> Any:
        if self.combine:
            return total + self.accumulator(cl.popcount(a ^ b if self.combine == "xor" else a & b))
        if self.factors[0].bits == 8:
            signed = self.factors[0].is_signed, self.factors[1].is_signed
            return cl.hardware.dot_bytes(a, b, total, signed=signed)
        for x, y in zip(*map(_nibbles, (a, b), self.factors), strict=True):
            total += x * y
        return total


class AndByXor(Words):
    """For a matrix unit that has only XOR: twice |a & b| is |a ^ 0| + |0 ^ b| - |a ^ b|."""

    def total(self, sums: Any) -> Any:
        return (sums[0] - sums[1]) >> 1

    def _parts(self, element: Any, operand: int) -> list[Any]:
        return [element, cl.u32(0)]

    def _products_of_parts(self) -> Products:
        return [(0, 0, 1), (0, 1, 0), (1, 0, 0)]


@dataclass(frozen=True)
class Complex(Arithmetic):
    """By four real products."""

    conjugates: tuple[bool, ...] = (False, False)

    def transposed(self) -> Self:
        return replace(self, factors=self.factors[::-1], conjugates=self.conjugates[::-1])

    def add_product(self, total: Any, a: Any, b: Any) -> Any:
        (a_real, a_imag), (b_real, b_imag) = self._halves(a, 0), self._halves(b, 1)
        real = total.real + a_real * b_real - a_imag * b_imag
        return self.accumulator(real, total.imag + a_real * b_imag + a_imag * b_real)

    def _halves(self, number: Any, operand: int) -> tuple[Any, Any]:
        return number.real, -number.imag if self.conjugates[operand] else number.imag

    def _parts(self, element: Any, operand: int) -> list[Any]:
        real, imag = self._halves(element, operand)
        return [real, imag, -imag]

    def _products_of_parts(self) -> Products:
        return [(0, 0, 0), (1, 0, 1), (0, 2, 1), (1, 1, 0)]


class Gaussian(Complex):
    """By three: of the real parts, of the imaginary parts, and of their sums."""

    def total(self, sums: Any) -> Any:
        return self.accumulator(sums[0] - sums[1], sums[2] - sums[0] - sums[1])

    def _parts(self, element: Any, operand: int) -> list[Any]:
        real, imag = self._halves(element, operand)
        return [real, imag, real + imag]

    def _products_of_parts(self) -> Products:
        return [(0, 0, 0), (1, 1, 1), (2, 2, 2)]


class ComplexWords(Complex):
    """With 16-bit parts. An instruction runs along the two parts as if they were K."""

    in_words = True

    def _halves(self, number: Any, operand: int) -> tuple[Any, Any]:
        parts = cl.f32(cl.bitcast(cl.line(number), self.factors[operand]))
        return super()._halves(cl.c64(*parts), operand)

    def _parts(self, element: Any, operand: int) -> list[Any]:
        word = element ^ _IMAGINARY_SIGN if self.conjugates[operand] else element
        return [word ^ _IMAGINARY_SIGN, word >> 16 | word << 16] if operand else [word]

    def _products_of_parts(self) -> Products:
        return [(0, 0, 0), (1, 0, 1)]


def _nibbles(word: Any, dtype: cl.DType) -> list[Any]:
    if dtype.is_float:
        return list(decode(cl.bitcast(cl.line(word), cl.e2m1x2)))
    wide = cl.i32 if dtype.is_signed else cl.u32
    return [cl.i32(wide(word << shift) >> 28) for shift in range(28, -1, -4)]
