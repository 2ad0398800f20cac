"""Turns an element's bits into a key, whose ascending order is the one that is wanted."""

from dataclasses import dataclass
from typing import Any

import cubelet as cl

UNSIGNED = {1: cl.u8, 2: cl.u16, 4: cl.u32, 8: cl.u64}
_INFINITIES: dict[cl.DType, int] = {
    cl.f16: 0x7C00,
    cl.bf16: 0x7F80,
    cl.f32: 0xFF << 23,
    cl.f64: 0x7FF << 52,
}
SORTABLE = *_INFINITIES, cl.bool_, cl.i8, cl.i16, cl.i32, cl.i64, *UNSIGNED.values()


def as_bits(x: Any) -> Any:
    """A view of an array as unsigned integers. None stays None."""
    return None if x is None else x.view(UNSIGNED[x.dtype.itemsize])


@dataclass(frozen=True)
class SortOrder:
    dtype: cl.DType
    is_descending: bool = False
    puts_nan_first: bool = False

    def key(self, bits: Any) -> Any:
        """The two zeros get one key, and so does every NaN. Integers flush no subnormals."""
        kind, key = bits.dtype, bits
        sign = kind(1 << kind.bits - 1)
        if self.dtype.is_float:
            magnitude = bits & ~sign
            key = cl.select(bits >= sign, sign - magnitude, sign + magnitude)
        elif self.dtype.is_integer and self.dtype.is_signed:
            key = bits ^ sign
        key = ~key if self.is_descending else key
        if not self.dtype.is_float:
            return key
        of_nan = kind(0 if self.puts_nan_first else kind.max)
        return cl.select(magnitude > _INFINITIES[self.dtype], of_nan, key)
