"""NumPy's integer operations, from a machine's. Range analysis folds what cannot happen."""

from typing import Any

from cubelet.ir.types import SIGNED, UNSIGNED
from cubelet.lang import bits, tracing
from cubelet.lang.dtypes import i8, u8, u32, u64
from cubelet.lang.maths import bitcast, clip, select
from cubelet.lang.values import DType, is_run_time
from cubelet.polyfills import machine


def _log2(divisor: Any) -> int | None:
    """The exponent, if `divisor` is a known power of two."""
    if is_run_time(divisor) or int(divisor) <= 0 or int(divisor).bit_count() != 1:
        return None
    return int(divisor).bit_length() - 1


def _harmless(divisor: Any) -> Any:
    """Machines trap on 0, and on -1 under the least integer."""
    return select((divisor == 0) | (divisor == -1), 1, divisor)


def floor_div(a: Any, b: Any) -> Any:
    if _log2(b) is not None:
        return machine.shift_right(a, _log2(b))
    divisor = _harmless(b)
    is_rounded_up = ((a < 0) ^ (b < 0)) & (machine.remainder(a, divisor) != 0)
    floored = machine.quotient(a, divisor) - is_rounded_up
    return select(b == 0, 0, select(b == -1, -a, floored))


def mod(a: Any, b: Any) -> Any:
    if _log2(b) is not None:
        return a & (b - 1)
    truncated = machine.remainder(a, _harmless(b))
    return truncated + select(((a < 0) ^ (b < 0)) & (truncated != 0), b, 0)


def shift_left(value: Any, count: Any) -> Any:
    is_inside = (count >= 0) & (count < value.dtype.bits)
    return select(is_inside, machine.shift_left(value, select(is_inside, count, 0)), 0)


def shift_right(value: Any, count: Any) -> Any:
    is_inside = (count >= 0) & (count < value.dtype.bits)
    shifted = machine.shift_right(value, select(is_inside, count, value.dtype.bits - 1))
    return shifted if value.dtype.is_signed else select(is_inside, shifted, 0)


def mul_hi(a: Any, b: Any) -> Any:
    bits, is_signed = a.dtype.bits, a.dtype.is_signed
    if bits < 32 or (bits == 32 and tracing.current().target.has_native(u64)):
        wide = DType.of((SIGNED if is_signed else UNSIGNED)[max(2 * bits, 32)])
        return a.dtype(wide(a) * wide(b) >> bits)
    word, half = DType.of(UNSIGNED[bits]), bits // 2
    (a_high, a_low), (b_high, b_low) = divmod(word(a), 2**half), divmod(word(b), 2**half)
    first = a_high * b_low + (a_low * b_low >> half)
    second = a_low * b_high + first % 2**half
    unsigned = a_high * b_high + (first >> half) + (second >> half)
    return a.dtype(unsigned - word(select(a < 0, b, 0)) - word(select(b < 0, a, 0)))


def narrow_popcount(value: Any) -> Any:
    return value.dtype(bits.popcount(u32(value) % 2**value.dtype.bits))


def narrow_leading_zeros(value: Any) -> Any:
    width = value.dtype.bits
    return value.dtype(bits.leading_zeros(u32(value) % 2**width) - (32 - width))


def narrow_reverse_bits(value: Any) -> Any:
    return value.dtype(bits.reverse_bits(u32(value)) >> 32 - value.dtype.bits)


def from_part_of_a_byte(value: Any) -> Any:
    spare = 8 - value.dtype.bits
    return bitcast(value, i8 if value.dtype.is_signed else u8) << spare >> spare


def to_part_of_a_byte(value: Any, dtype: DType) -> Any:
    byte = u8(clip(i8(value), dtype.min, dtype.max) if value.dtype.is_float else value)
    return bitcast(byte % 2**dtype.bits, dtype)
