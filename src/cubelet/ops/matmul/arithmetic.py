"""How the product of two elements is made from what a multiplier takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import cubelet as cl
from cubelet.ops.quantisation.elements import decode

hw = cl.hardware

FP8 = cl.e4m3, cl.e5m2
_IMAGINARY_SIGN = 1 << 31  # of a word that holds a complex number's 16-bit parts
# (sum, part of A, part of B). A's third part is -imag, or for both it is real + imag.
_FOUR_PRODUCTS = (0, 0, 0), (1, 0, 1), (0, 2, 1), (1, 1, 0)
_THREE_PRODUCTS = (0, 0, 0), (1, 1, 1), (2, 2, 2)
SPLIT_PRODUCTS = (1, 0), (0, 1), (0, 0)  # of a tf32 (0) and its remainder (1), the least first


@dataclass(frozen=True)
class Arithmetic:
    factors: tuple[cl.DType, cl.DType]  # the real numbers that are multiplied
    accumulator: cl.DType
    precision: str = "exact"
    combine: str = ""  # what stands for the product of two bits
    conjugates: tuple[bool, ...] = (False, False)
    is_gaussian: bool = False
    in_words: bool = False  # an operand's element is a u32 with several factors

    def transposed(self) -> Arithmetic:
        return replace(self, factors=self.factors[::-1], conjugates=self.conjugates[::-1])

    # For plain multiply-adds.

    @property
    def staged(self) -> cl.DType:
        """The type in which operands wait to be multiplied."""
        return cl.u32 if self.in_words else self.accumulator

    def add_product(self, total: Any, a: Any, b: Any) -> Any:
        if self.accumulator.is_complex:
            (a_real, a_imag), (b_real, b_imag) = self._halves(a, 0), self._halves(b, 1)
            real = total.real + a_real * b_real - a_imag * b_imag
            return self.accumulator(real, total.imag + a_real * b_imag + a_imag * b_real)
        if not self.in_words:
            return total + a * b
        if self.combine:
            return total + self.accumulator(cl.popcount(a ^ b if self.combine == "xor" else a & b))
        if self.factors[0].bits == 8:
            return hw.dot_bytes(
                a, b, total, signed=(self.factors[0].is_signed, self.factors[1].is_signed)
            )
        for x, y in zip(*map(_nibbles, (a, b), self.factors), strict=True):
            total += x * y
        return total

    def _halves(self, number: Any, operand: int) -> tuple[Any, Any]:
        if self.in_words:
            real, imag = cl.f32(cl.bitcast(cl.line(number), self.factors[operand]))
        else:
            real, imag = number.real, number.imag
        return real, -imag if self.conjugates[operand] else imag

    # For matrix units.

    @property
    def unit_types(self) -> tuple[cl.DType, cl.DType, cl.DType]:
        """Of an instruction's A, B and sums."""
        if self.precision.startswith("tf32"):
            return cl.tf32, cl.tf32, self.accumulator.part
        is_scaled = self.factors[0].is_integer and self.accumulator is cl.f32
        return *self.factors, cl.i32 if is_scaled else self.accumulator.part

    @property
    def promotes(self) -> bool:
        """Whether sums soon leave the matrix unit, which adds with fewer digits than f32 has."""
        is_careful = self.precision == "tf32x3" or (
            self.factors[0] in FP8 and self.precision != "fast"
        )
        return is_careful or self.unit_types[2] is not self.accumulator.part

    @property
    def products(self) -> list[tuple[int, int, int]]:
        """The instructions for one product: a sum, and which of the `pieces` of A and B it gets."""
        if self.combine == "and by xor":  # twice |a & b| is |a ^ 0| + |0 ^ b| - |a ^ b|
            return [(0, 0, 1), (0, 1, 0), (1, 0, 0)]
        if not self.accumulator.is_complex:
            products: Any = [(0, 0, 0)]
        elif self.in_words:
            products = (0, 0, 0), (1, 0, 1)
        else:
            products = _THREE_PRODUCTS if self.is_gaussian else _FOUR_PRODUCTS
        if self.precision != "tf32x3":
            return list(products)
        return [(n, 2 * a + i, 2 * b + j) for i, j in SPLIT_PRODUCTS for n, a, b in products]

    def without_and(self) -> Arithmetic:
        """For a matrix unit that has only XOR."""
        return replace(self, combine="and by xor")

    def pieces(self, element: Any, operand: int) -> list[Any]:
        """What instructions take of one element of A (0) or B (1), or of one word of them."""
        parts = [element, cl.u32(0)] if self.combine == "and by xor" else [element]
        if self.accumulator.is_complex and self.in_words:
            # The instruction runs along real and imaginary parts as if they were K.
            word = element ^ _IMAGINARY_SIGN if self.conjugates[operand] else element
            return [word ^ _IMAGINARY_SIGN, word >> 16 | word << 16] if operand else [word]
        if self.accumulator.is_complex:
            real, imag = self._halves(element, operand)
            parts = [real, imag, real + imag if self.is_gaussian else -imag]
        if not self.precision.startswith("tf32"):
            return parts
        parts = [cl.bitcast(part, cl.f32) for part in parts]
        if self.precision == "tf32":
            return [cl.tf32(part) for part in parts]
        return [x for part in parts for x in (cl.tf32(part), cl.tf32(part - cl.f32(cl.tf32(part))))]

    def total(self, sums: Any) -> Any:
        """From the sums that `products` name."""
        if self.combine == "and by xor":
            return (sums[0] - sums[1]) >> 1
        if len(sums) == 3:
            return self.accumulator(sums[0] - sums[1], sums[2] - sums[0] - sums[1])
        return self.accumulator(*sums)


def _nibbles(word: Any, dtype: cl.DType) -> list[Any]:
    if dtype.is_float:
        return list(decode(cl.bitcast(cl.line(word), cl.e2m1x2)))
    wide = cl.i32 if dtype.is_signed else cl.u32
    return [cl.i32(wide(word << shift) >> 28) for shift in range(28, -1, -4)]
