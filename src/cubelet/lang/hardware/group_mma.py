"""Asynchronous matrix products by a group of four planes: group MMA (`wgmma`)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import matrix_units
from cubelet.ir import opcodes as op
from cubelet.lang import tracing
from cubelet.lang.dtypes import bf16, bool_, e4m3, e5m2, f16, f32, i8, i32, tf32, u8, u32, u64
from cubelet.lang.functions import Const, compile_time_int
from cubelet.lang.hardware.mma import checked_selector
from cubelet.lang.memory import local
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import CUBE_DIM, UNIT_POS
from cubelet.lang.values import DType, Value, is_run_time

GROUP_DIM = 128
_SWIZZLE_CODES = {0: 0, 128: 1, 64: 2, 32: 3}
# Operand types that may mix, and their sums'. An f32 is read as a tf32, by dropping its last bits.
_FORMS: list[tuple[tuple[DType, ...], DType]] = [
    ((f16,), f32), ((bf16,), f32), ((tf32, f32), f32), ((e4m3, e5m2), f32), ((i8, u8), i32),
]  # fmt: skip


class Accumulator:
    """A 64 x `columns` matrix in the registers of a group. Index it for this unit's share."""

    def __init__(self, columns: int, dtype: DType = f32) -> None:
        self.columns = _checked_columns(columns)
        self.registers = local(self.columns // 2, dtype)

    @classmethod
    def within(cls, registers: Tensor, first: int, columns: int) -> Accumulator:
        """One that is kept in a local tensor: in its `columns // 2` elements from `first` on."""
        if not _is_run_of_registers(registers):
            raise CompileError(
                "an accumulator lies within contiguous local memory, at a place that is known at "
                f"compile time, and not within {registers!r}"
            )
        window = cls(columns, registers.dtype)
        end = compile_time_int(first, "an accumulator's first register") + len(window)
        if end > registers.size:
            raise CompileError(f"{registers!r} has {registers.size} elements, and this needs {end}")
        window.registers = registers.flat[int(first) : end]
        return window

    @property
    def layout(self) -> matrix_units.OperandLayout:
        """Which unit of the group, and which of its registers, holds each element."""
        return matrix_units.group_sums(self.registers.dtype.element, self.columns)

    def __len__(self) -> int:
        return len(self.registers)

    def __getitem__(self, register: int) -> Any:
        return self.registers[compile_time_int(register, "a register", 0, len(self) - 1)]

    def __setitem__(self, register: int, value: Any) -> None:
        self.registers[compile_time_int(register, "a register", 0, len(self) - 1)] = value

    def coordinates(self, register: int) -> tuple[Any, Any]:
        """The row and column that this unit's `register` holds."""
        layout, down, along = self.layout, register // 2 % 2, register // 4 * 2 + register % 2
        row, column = layout.rows.start(UNIT_POS), layout.columns.start(UNIT_POS)
        return row + layout.rows.step(down), column + layout.columns.step(along)


def _checked_columns(columns: int) -> int:
    if (count := compile_time_int(columns, "an accumulator's columns", 8, 256)) % 8:
        raise CompileError(f"an accumulator's columns come in eights, not {columns}")
    return count


def _is_run_of_registers(tensor: Tensor) -> bool:
    if not isinstance(tensor, Tensor) or tensor.buffer.space is not ir.Space.LOCAL:
        return False
    flat = tensor.flat
    is_known = not any(map(is_run_time, (flat.offset, *flat.shape, *flat.strides)))
    return is_known and flat.base is None and not flat.line_width and flat.strides == (1,)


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


def group_a_layout(dtype: DType) -> matrix_units.OperandLayout:
    """Which elements of a 64 x (32 bytes of K) operand a unit gives `group_mma`, in order."""
    if not any(dtype in operands for operands, _ in _FORMS):
        raise CompileError(f"group MMA takes no operand of {dtype.name}")
    return matrix_units.group_a(dtype.element)


def group_mma(
    accumulator: Accumulator,
    a: MatrixDescriptor | Sequence[Any],
    b: MatrixDescriptor,
    *,
    accumulate: Any = True,
    metadata: Any = None,
    selector: int = 0,
) -> None:
    """Starts `accumulator += a @ b`, or `=` unless `accumulate`, over 32 bytes of K.

    `a` is in shared memory, or else it is this unit's elements, as `group_a_layout` orders them.

    With `metadata`, `a` is in shared memory and has two of each four elements, so `b` has 64 bytes
    of K. Each plane gives the words of its 16 rows, and a `selector`, as for `mma`.
    """
    if not isinstance(b, MatrixDescriptor):
        raise CompileError("group MMA takes `b` only from shared memory, as a MatrixDescriptor")
    if isinstance(a, MatrixDescriptor):
        left, a_dtype, k_major = [a.bits], a.dtype, (a.is_k_major, b.is_k_major)
    else:
        left = _share_of_a(a)
        a_dtype, k_major = left[0].dtype, (True, b.is_k_major)
    result = accumulator.registers.dtype
    if not has_group_mma(a_dtype, b.dtype, result):
        forms = ", ".join(f"{' or '.join(x.name for x in xs)} into {y.name}" for xs, y in _FORMS)
        given = f"{a_dtype.name} and {b.dtype.name} into {result.name}"
        raise CompileError(f"group MMA takes {forms}; not {given}")
    if a_dtype.itemsize != 2 and not all(k_major):
        raise CompileError(f"group MMA takes {a_dtype.name} only with K as the contiguous axis")
    if result is i32 and accumulator.columns > 32 and accumulator.columns % 16:
        raise CompileError("past 32, the columns of an i32 accumulator come in sixteens")
    sparsity: dict[str, Any] = {}
    if metadata is not None:
        if not (isinstance(a, MatrixDescriptor) and a.is_k_major) or a_dtype.itemsize > 2:
            raise CompileError("a sparse `a` is a K-major MatrixDescriptor, of 8 or 16 bits")
        left.append(u32(metadata))
        sparsity["selector"] = checked_selector(selector, a_dtype.element)
    first = int(accumulator.registers.offset)
    _emit(
        op.GROUP_MMA,
        *(value.ir for value in (b.bits, bool_(accumulate), *left)),
        buffers=[accumulator.registers.buffer],
        registers=(first, first + len(accumulator)),
        elements=tuple((tf32 if x is f32 else x).element for x in (a_dtype, b.dtype)),
        k_major=k_major,
        **sparsity,
    )


def _share_of_a(a: Any) -> list[Value]:
    share = list(a) if hasattr(a, "__iter__") else []
    if not share or not all(isinstance(x, Value) and x.dtype is share[0].dtype for x in share):
        raise CompileError("`a` is a MatrixDescriptor, or a sequence of values of one element type")
    if len(share) != (count := len(group_a_layout(share[0].dtype))):
        raise CompileError(f"`a` is {count} elements for each unit, not {len(share)}")
    return share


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
