"""Narrow weights become 16-bit floats two at a time, in the halves of a word, for a matrix unit.

A conversion instruction is slow and takes one value. Here a weight's bits are put into a float that
differs from it by a constant, which one multiply-add removes from both halves.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.quantisation.elements import fraction_bits, stored_bits

hw = cl.hardware

_BOTH_HALVES = 0x10001
_HALVES = 0x5410, 0x7632  # select the low halves of two words, and the high ones
_SIGNS = 0x8000 * _BOTH_HALVES
# The least code that is NaN or infinite.
_LEAST_SPECIAL: dict[cl.DType, int] = {cl.e4m3: 0x7F, cl.e5m2: 0x7C}


class BlockTerms(NamedTuple):
    """What the weights of one row and block share. Each is a pair, or None if it is not needed."""

    factor: Any  # in place of the constant one
    offset: Any  # removes the constant and a zero point at once
    late_offset: Any  # removes a zero point afterwards, where one sum of both would be rounded
    scale: Any


class Widening:
    """`narrow` is the type that is stored, perhaps two to a byte. Whole planes make one."""

    def __init__(self, narrow: cl.DType, wide: cl.DType) -> None:
        self.narrow, self.wide = narrow, wide
        self.field_bits = 8 * narrow.itemsize // narrow.lanes
        if narrow.part.is_integer:
            # A negative excess is brought nearer to 0 by a zero point, so their sum is exact.
            negative = self._twice(-self._anchor) | int(narrow.part.max) * _BOTH_HALVES
            flips = self._twice(self._anchor) if self._splits_bytes else negative
            # An instruction takes one constant, and ptxas would load a second anew for each use.
            self._flips = cl.plane_broadcast(flips + cl.u32(cl.UNIT_POS_PLANE))

    def block(self, zero: Any, scale: Any) -> BlockTerms:
        """From a zero point as it is stored, and an f32 scale. Either may be None."""
        unit, factor = 1, None
        if scale is not None and self.wide is cl.f16:
            # A scale below f16's range hands a power of two to the values.
            is_tiny = abs(scale) < (least := cl.f16.smallest_normal)
            unit, scale = (
                cl.select(is_tiny, cl.f32(least), 1),
                cl.select(is_tiny, scale / least, scale),
            )
            factor = self._twice(unit * self._ratio)
        is_early = zero is not None and zero.dtype in (cl.u4, cl.u8)
        excess = self._excess + cl.f32(zero) if is_early else self._excess
        return BlockTerms(
            factor,
            self._twice(excess * -unit) if is_early or factor is not None else None,
            None if zero is None or is_early else self._twice(cl.f32(zero) * -unit),
            None if scale is None else self._twice(scale),
        )

    def pair(self, fields: Any, block: BlockTerms) -> Any:
        """Each half of `fields` has a weight in its lowest bits, and anything above them."""
        is_float = self.narrow.part.is_float
        values = self._float_fields(fields) if is_float else self._integer_fields(fields)
        if self._excess or is_float:
            factor = self._twice(self._ratio) if block.factor is None else block.factor
            offset = self._twice(-self._excess) if block.offset is None else block.offset
            values = hw.fma_pairs(values, factor, 0 if is_float else offset, self.wide)
        if block.late_offset is not None:
            values = self._sum(values, block.late_offset)
        return values if block.scale is None else hw.fma_pairs(values, block.scale, 0, self.wide)

    def pairs(self, words: Iterable[Any], block: BlockTerms) -> list[Any]:
        """Of whole words of weights. A pair has those that lie half a word apart."""
        shifts = range(0, 16, self.field_bits)
        return [self.pair(word >> shift, block) for word in words for shift in shifts]

    def paired_alike(self, words: Sequence[Any]) -> list[Any]:
        """Words of 16-bit neighbours, rearranged to meet `pairs`."""
        apart = 8 // self.field_bits
        return [
            hw.permute_bytes(words[n], words[n + apart], halves)
            for first in range(0, len(words), 2 * apart)
            for n in range(first, first + apart)
            for halves in _HALVES
        ]

    @property
    def _ratio(self) -> float:
        """By what factor `_float_fields` are too small."""
        part = self.narrow.part
        return part.smallest_normal / self.wide.smallest_normal if part.is_float else 1

    @property
    def _anchor(self) -> int:
        """The float whose last place is 1."""
        return 1 << fraction_bits(self.wide)

    @property
    def _excess(self) -> int:
        """By how much `_integer_fields` are too large."""
        if (part := self.narrow.part).is_float:
            return 0
        return int(-128 * (not part.is_signed) if self._splits_bytes else -self._anchor - part.max)

    @property
    def _splits_bytes(self) -> bool:
        return self.narrow.part.bits > fraction_bits(self.wide)

    def _integer_fields(self, fields: Any) -> Any:
        part, flips = self.narrow.part, self._flips
        if not self._splits_bytes:
            return fields & ((1 << part.bits) - 1) * _BOTH_HALVES ^ flips
        # A byte's top bit lands in the exponent, which turns -128 into -256.
        top = _SIGNS | 0x80 * _BOTH_HALVES * (not part.is_signed)
        low, high = fields & 0x7F * _BOTH_HALVES ^ flips, fields & 0x80 * _BOTH_HALVES
        return self._sum(low, high ^ (flips | top))

    def _float_fields(self, fields: Any) -> Any:
        """The same exponent and fraction make a number that is smaller by a constant."""
        part, places = self.narrow.part, fraction_bits(self.wide)
        sign = stored_bits(part) - 1
        sizes = fields & ((1 << sign) - 1) * _BOTH_HALVES
        floats = sizes << places - fraction_bits(part) | fields << 15 - sign & _SIGNS
        if part not in _LEAST_SPECIAL:
            return floats
        carries = sizes + (0x80 - _LEAST_SPECIAL[part]) * _BOTH_HALVES & 0x80 * _BOTH_HALVES
        return floats | carries * (0x8000 - self._anchor >> 7)

    def _sum(self, a: Any, b: Any) -> Any:
        return hw.fma_pairs(a, self._twice(1), b, self.wide)

    def _twice(self, number: Any) -> Any:
        return cl.bitcast(self.wide(cl.line([cl.f32(number)] * 2)), cl.u32)
