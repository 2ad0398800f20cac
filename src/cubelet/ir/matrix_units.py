"""Instructions with which a plane or a group multiplies matrices, and where its units keep them."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Any

from cubelet.ir import types
from cubelet.ir.layouts import Axis, Digit
from cubelet.ir.types import B1, BF16, E4M3, E5M2, F16, F32, F64, I4, I8, I32, TF32, U4, U8


@dataclass(frozen=True)
class OperandLayout:
    """A lane holds every pairing of its rows and its columns. Two lanes may hold one element."""

    element: types.ScalarType
    rows: Axis
    columns: Axis
    cells: tuple[tuple[int, int], ...]  # steps of the two axes, in the order of the registers

    def __len__(self) -> int:
        return len(self.cells)

    def coordinates(self, lane: Any, number: int) -> tuple[Any, Any]:
        """The row and column of that lane's element `number`."""
        row, column = self.cells[number]
        return self.rows.start(lane) + row, self.columns.start(lane) + column

    def transposed(self) -> OperandLayout:
        return OperandLayout(
            self.element, self.columns, self.rows, tuple((j, i) for i, j in self.cells)
        )

    @property
    def per_register(self) -> int:
        return max(32 // self.element.width, 1)


@dataclass(frozen=True)
class MatrixInstruction:
    """`c + a @ b`. On single bits, `combine` is the "and" or "xor" that stands for a product.

    If it is sparse, `a` has only two of each four elements along K, and so half the columns.
    """

    name: str
    a: OperandLayout
    b: OperandLayout
    c: OperandLayout
    combine: str = ""

    @property
    def shape(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.c.rows.size, self.c.columns.size, self.b.rows.size

    @property
    def is_sparse(self) -> bool:
        return self.a.columns.size < self.b.rows.size

    def __repr__(self) -> str:
        return self.name


_QUAD, _IN_QUAD = Digit(8, 4), Digit(4, 1)  # four neighbouring lanes share a row
_GROUP_ROWS = Axis.of(_QUAD, Digit(2), Digit(4, 32))  # 16 to each plane
_PTX_NAMES = {I8: "s8", I4: "s4", I32: "s32"}


def ptx_name(type: types.ScalarType) -> str:
    return _PTX_NAMES.get(type, type.name)


def _in_quads(element: types.ScalarType, rows: Axis, run: int, extent: int) -> OperandLayout:
    """Each lane of a quad has `run` neighbours. Registers go down the rows, and then along."""
    columns = Axis.of(Digit(run), _IN_QUAD).covering(extent)
    firsts = columns.steps[::run]
    cells = tuple((row, first + n) for first in firsts for row in rows.steps for n in range(run))
    return OperandLayout(element, rows, columns, cells)


@cache
def group_sums(element: types.ScalarType, columns: int) -> OperandLayout:
    """The accumulator of a group MMA (`wgmma`)."""
    return _in_quads(element, _GROUP_ROWS, 2, columns)


@cache
def group_a(element: types.ScalarType) -> OperandLayout:
    """The A of a group MMA that takes it from registers."""
    return _in_quads(element, _GROUP_ROWS, 4 // element.bytes, 32 // element.bytes)


def _mma_sync(m: int, k: int, a: Any, b: Any, c: Any, combine: str = "") -> MatrixInstruction:
    run, eight = max(32 // a.width, 1), Axis.of(_QUAD)
    spelling = ".".join(ptx_name(type) for type in (c, a, b, c))
    return MatrixInstruction(
        f"m{m}n8k{k}.row.col.{spelling}" + f".{combine}.popc" * bool(combine),
        _in_quads(a, eight.covering(m), run, k),
        _in_quads(b, eight, run, k).transposed(),
        _in_quads(c, eight.covering(m), 2, 8),
        combine,
    )


@cache
def sparse_twin(dense: MatrixInstruction) -> MatrixInstruction | None:
    """The `mma.sp` with the same registers of A. Every target that has the one has the other."""
    (m, n, k), a, b = dense.shape, dense.a, dense.b.element
    if (m, n, k * b.width) != (16, 8, 256) or b.width not in (8, 16):
        return None
    deeper = _in_quads(b, Axis.of(_QUAD), 32 // b.width, 2 * k).transposed()
    return MatrixInstruction(dense.name.replace(f"k{k}.", f"k{2 * k}."), a, deeper, dense.c)


@cache
def sparse_metadata(element: types.ScalarType) -> OperandLayout:
    """Which nibble of which lane's word describes each four elements, in 16 rows by 64 of K.

    An instruction on 16-bit types spans half of that, and its selector says which half.
    """
    if element.width > 8:
        return _in_quads(U4, Axis.of(_QUAD, Digit(2)), 4, 16)
    rows, fours = Axis.of(_QUAD, Digit(2, 1)), Axis.of(Digit(8), Digit(2, 2))
    return OperandLayout(U4, rows, fours, tuple((0, n) for n in fours.steps))


def _quad_pairs() -> MatrixInstruction:
    """Volta's instruction is four 8x8x4 products, which here make the quarters of one result."""
    depth, upper, lower, right = Axis.of(Digit(4)), Digit(2, 16), Digit(2, 4), Digit(2, 8)
    a_rows, b_columns = Axis.of(_IN_QUAD, upper, lower), Axis.of(_IN_QUAD, upper, right)
    rows = Axis.of(Digit(2, 1), Digit(2), upper, lower)
    columns = Axis.of(Digit(2), Digit(2, 2), Digit(2), right)
    return MatrixInstruction(
        "m8n8k4.row.col.f32.f16.f16.f32",
        OperandLayout(F16, a_rows, depth, tuple((0, k) for k in depth.steps)),
        OperandLayout(F16, depth, b_columns, tuple((k, 0) for k in depth.steps)),
        OperandLayout(F32, rows, columns, tuple((n & 2, n & 5) for n in range(8))),
    )


# (first version, M, K, operand types that may mix, type of the sums, combination), the best first
_MMA_SYNC: list[tuple[Any, ...]] = [
    (80, 16, 16, [F16], F32), (80, 16, 16, [F16], F16), (80, 16, 16, [BF16], F32),
    (75, 16, 8, [F16], F32), (75, 16, 8, [F16], F16), (80, 16, 8, [TF32], F32),
    (90, 16, 8, [F64], F64), (90, 16, 4, [F64], F64), (80, 8, 4, [F64], F64),
    (89, 16, 32, [E4M3, E5M2], F32),
    (80, 16, 32, [I8, U8], I32), (75, 8, 16, [I8, U8], I32),
    (80, 16, 64, [I4, U4], I32), (75, 8, 32, [I4, U4], I32),
    (80, 16, 256, [B1], I32, "and"), (80, 16, 256, [B1], I32, "xor"),
    (75, 8, 128, [B1], I32, "xor"),
]  # fmt: skip


def cuda(version: int) -> tuple[MatrixInstruction, ...]:
    if version < 75:
        return (_quad_pairs(),)
    return tuple(
        _mma_sync(m, k, a, b, *rest)
        for since, m, k, operands, *rest in _MMA_SYNC
        if version >= since
        for a, b in itertools.product(operands, repeat=2)
    )


# AMD's instructions are 16x16, in the layouts that its Matrix Instruction Calculator and GPUOpen
# give. A lane has row `lane % 16` of A, and that column of B and of the sums.
_IN_SIXTEEN = Axis.of(Digit(16, 1))
# f64 sums alone have a lane's rows 4 apart. Trading A's rows gives them the others' layout.
_IN_SIXTEEN_TRADED = Axis.of(Digit(4, 4), Digit(4, 1))


def _runs(size: int, plane_dim: int) -> Axis:
    return Axis.of(Digit(size * 16 // plane_dim), Digit(plane_dim // 16, 16))


def _amd(name: str, a: Any, b: Any, depth: Axis, sum_rows: Axis) -> MatrixInstruction:
    across, sums = _IN_SIXTEEN, F64 if a is F64 else F32 if a.is_float else I32
    rows = _IN_SIXTEEN_TRADED if a is F64 else across
    return MatrixInstruction(
        name,
        OperandLayout(a, rows, depth, tuple((0, k) for k in depth.steps)),
        OperandLayout(b, depth, across, tuple((k, 0) for k in depth.steps)),
        OperandLayout(sums, sum_rows, across, tuple((row, 0) for row in sum_rows.steps)),
    )


# (the compiler's name for it, K, operand types that may mix)
_WMMA = [
    ("f32_16x16x16_f16", 16, [F16]),
    ("f32_16x16x16_bf16", 16, [BF16]),
    ("i32_16x16x16_iu8", 16, [I8, U8]),
]
_MFMA = [
    ("f32_16x16x16f16", 16, [F16]), ("f32_16x16x16bf16_1k", 16, [BF16]),
    ("f32_16x16x4f32", 4, [F32]), ("f64_16x16x4f64", 4, [F64]),
]  # fmt: skip
_AMD: dict[str, tuple[str, list[Any]]] = {
    "RDNA2": ("", []),
    "RDNA3": ("wmma_{}_w32", [*_WMMA, ("i32_16x16x16_iu4", 16, [I4, U4])]),
    "RDNA4": ("wmma_{}_w32_gfx12", [*_WMMA, ("i32_16x16x32_iu4", 32, [I4, U4])]),
    "CDNA2": ("mfma_{}", [*_MFMA, ("i32_16x16x16i8", 16, [I8])]),
    "CDNA3": ("mfma_{}", [*_MFMA, ("i32_16x16x32_i8", 32, [I8])]),
}


def amd(generation: str, plane_dim: int) -> tuple[MatrixInstruction, ...]:
    def axes(k: int) -> tuple[Axis, Axis]:
        if generation == "RDNA3":  # each half of a plane has all of K, and alternate rows of sums
            return Axis.of(Digit(k)), Axis.of(Digit(2, 16), Digit(8))
        return _runs(k, plane_dim), _runs(16, plane_dim)

    pattern, rows = _AMD[generation]
    return tuple(
        _amd(pattern.format(name), a, b, *axes(k))
        for name, k, operands in rows
        for a, b in itertools.product(operands, repeat=2)
    )
