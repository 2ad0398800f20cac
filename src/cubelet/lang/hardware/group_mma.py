"""Asynchronous matrix products by a group of four planes, from operands in shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import tracing
from cubelet.lang.dtypes import bf16, bool_, e4m3, e5m2, f16, f32, i8, i32, tf32, u8, u32, u64
from cubelet.lang.functions import Const, compile_time_int
from cubelet.lang.memory import local
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import CUBE_DIM, UNIT_POS
from cubelet.lang.values import DType

GROUP_DIM = 128
_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}
# Operand types that may mix, and their sums'. An f32 is read as a tf32, by dropping its last bits.
_FORMS: list[tuple[tuple[DType, ...], DType]] = [
    ((f16,), f32), ((bf16,), f32), ((tf32, f32), f32), ((e4m3, e5m2), f32), ((i8, u8), i32),
]  # fmt: skip


class Accumulator:
    """A 64 x `columns` matrix in the registers of a group. Index it for this unit's share."""

    def __init__(self, columns: int, dtype: DType = f32) -> None:
        self.columns = compile_time_int(columns, "an accumulator's columns", 8, 256)
        if self.columns % 8:
            raise CompileError(f"an accumulator's columns come in eights, not {columns}")
        self.registers = local(64 * self.columns // GROUP_DIM, dtype)

    def __len__(self) -> int:
        return len(self.registers)

    def __getitem__(self, register: int) -> Any:
        return self.registers[compile_time_int(register, "a register", 0, len(self) - 1)]

    def __setitem__(self, register: int, value: Any) -> None:
        self.registers[compile_time_int(register, "a register", 0, len(self) - 1)] = value

    def coordinates(self, register: int) -> tuple[Any, Any]:
        """The row and column that this unit's `register` holds."""
        plane, lane = UNIT_POS % GROUP_DIM // 32, UNIT_POS % 32
        row, column = 16 * plane + lane // 4, 2 * (lane % 4)
        return row + 8 * (register // 2 % 2), column + (8 * (register // 4) + register % 2)


@dataclass(frozen=True, eq=False)
class MatrixDescriptor:
    """Where an operand of one MMA lies in shared memory, in the hardware's 64-bit form."""

    low: Any
    high: Const[int]
    dtype: DType
    is_k_major: bool

    @staticmethod
    def of(
        tile: Tensor,
        *,
        k_major: bool = True,
        swizzle_bytes: int = 128,
        stride_bytes: int | None = None,
        leading_bytes: int = 16,
    ) -> MatrixDescriptor:
        """Describes the operand that starts at `tile`, whose rows are `swizzle_bytes` long.

        `stride_bytes` lie between groups of eight rows, by default those of packed rows. If K is
        not the contiguous axis, `leading_bytes` lie between one row-length of M or N and the next.
        """
        if swizzle_bytes not in _SWIZZLE_CODES:
            raise CompileError(f"swizzle_bytes must be 0, 32, 64 or 128, not {swizzle_bytes}")
        if stride_bytes is None:
            stride_bytes = 8 * (swizzle_bytes or 16)
        for name, distance in (("stride_bytes", stride_bytes), ("leading_bytes", leading_bytes)):
            if compile_time_int(distance, name, 0, 2**18 - 16) % 16:
                raise CompileError(f"{name} must be a multiple of 16, not {distance}")
        tile.buffer.alignment = max(tile.buffer.alignment, 8 * swizzle_bytes)
        low = (tile.address & 0x3FFFF) >> 4 | leading_bytes >> 4 << 16
        high = stride_bytes >> 4 | _SWIZZLE_CODES[swizzle_bytes] << 30
        return MatrixDescriptor(low, high, tile.dtype, k_major)

    def advanced(self, byte_count: Any) -> MatrixDescriptor:
        """The same layout, starting a multiple of 16 bytes further on."""
        return replace(self, low=self.low + u32(byte_count >> 4))

    @property
    def bits(self) -> Any:
        return u64(self.low) | self.high << 32


def has_group_mma(a: DType, b: DType, sums: DType) -> bool:
    """Whether a target with group MMA has it for those types."""
    return any(a in operands and b in operands and sums is result for operands, result in _FORMS)


def group_mma(
    accumulator: Accumulator, a: MatrixDescriptor, b: MatrixDescriptor, *, accumulate: Any = True
) -> None:
    """Starts `accumulator += a @ b`, or `=` unless `accumulate`, over 32 bytes of K."""
    result = accumulator.registers.dtype
    if not has_group_mma(a.dtype, b.dtype, result):
        forms = ", ".join(f"{' or '.join(x.name for x in xs)} into {y.name}" for xs, y in _FORMS)
        given = f"{a.dtype.name} and {b.dtype.name} into {result.name}"
        raise CompileError(f"group MMA takes {forms}; not {given}")
    if a.dtype.itemsize != 2 and not (a.is_k_major and b.is_k_major):
        raise CompileError(f"group MMA takes {a.dtype.name} only with K as the contiguous axis")
    if result is i32 and accumulator.columns > 32 and accumulator.columns % 16:
        raise CompileError("past 32, the columns of an i32 accumulator come in sixteens")
    elements = tuple((tf32 if x.dtype is f32 else x.dtype).element for x in (a, b))
    operands = a.bits.ir, b.bits.ir, bool_(accumulate).ir
    k_major = a.is_k_major, b.is_k_major
    buffers = [accumulator.registers.buffer]
    _emit(op.GROUP_MMA, *operands, buffers=buffers, elements=elements, k_major=k_major)


def mma_fence() -> None:
    """Comes before the first MMA, and after any other access to an accumulator."""
    _emit(op.MMA_FENCE)


def mma_commit() -> None:
    """Closes the batch of MMAs started since the last commit."""
    _emit(op.MMA_COMMIT)


def mma_wait(pending: int = 0) -> None:
    """Waits for all but the newest `pending` batches."""
    _emit(op.MMA_WAIT, pending=compile_time_int(pending, "pending", 0, 7))


def set_registers(*, shrink_to: int | None = None, grow_to: int | None = None) -> None:
    """Changes the group's registers per unit. Growing waits for other groups to shrink."""
    count = compile_time_int(shrink_to or grow_to, "a register count", 24, 256)
    if count % 8 or (shrink_to and grow_to):
        raise CompileError("set_registers takes one of shrink_to and grow_to, a multiple of 8")
    _emit(op.SET_REGISTERS, count=count, grows=grow_to is not None)


def _emit(opcode: ir.Opcode, *operands: ir.Value, **options: Any) -> None:
    tracing.emit(opcode, *operands, **options)
    if CUBE_DIM % GROUP_DIM:
        raise CompileError(f"group operations need a cube dim that {GROUP_DIM} divides")
