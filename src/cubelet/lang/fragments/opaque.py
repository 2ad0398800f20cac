"""Fragments whose layout only the driver knows. They move whole, to and from shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes as op
from cubelet.lang import arithmetic, tracing
from cubelet.lang.functions import func
from cubelet.lang.memory import shared, sync_plane
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import CUBE_DIM, PLANE_DIM, PLANE_POS, UNIT_POS_PLANE
from cubelet.lang.values import DType, is_run_time, unwrap

_ALIGNMENT_BYTES = 16
_DEEPEST = 10  # steps back, in search of an offset's factors


def scratch(sizes: tuple[int, int], dtype: DType) -> Tensor:
    """This plane's own matrix in shared memory. Every fragment of its kind uses the same one."""
    (rows, columns), known, key = sizes, tracing.in_kernel().tables, (sizes, dtype)
    if key not in known:
        pitch = columns + -columns % (_ALIGNMENT_BYTES // dtype.itemsize)
        known[key] = shared((CUBE_DIM // PLANE_DIM, rows, pitch), dtype)
    matrix: Tensor = known[key][PLANE_POS, :, :columns]
    return matrix


class Opaque:
    def __init__(self, role: str, sizes: tuple[int, int], dtype: DType) -> None:
        self.dtype, self._sizes = dtype, sizes
        count = math.prod(sizes) // PLANE_DIM
        self._buffer = ir.Buffer(ir.Space.LOCAL, dtype.element, role, count, matrix=(role, *sizes))

    def fill(self, value: Any) -> None:
        tracing.emit(op.FRAGMENT_FILL, self.dtype(value).ir, buffers=[self._buffer])

    def load(self, source: Tensor, pad: bool) -> None:
        if not pad and self._can_move(source):
            self._move_if_inside(op.FRAGMENT_LOAD, source)
        else:
            self._assign(lambda *at: source.get(at) if pad else source[at])

    @func
    def store(self, destination: Tensor, clip: bool) -> None:
        if not clip and self._can_move(destination):
            self._move_if_inside(op.FRAGMENT_STORE, destination)
            return
        for row, column, value in self.elements():
            if not clip or (row < destination.shape[0]) & (column < destination.shape[1]):
                destination[row, column] = value

    def apply(self, function: Callable[[Any, Any, Any], Any]) -> None:
        elements = iter(self.elements())
        self._assign(lambda row, column: function(next(elements)[2], row, column))

    def elements(self) -> list[tuple[Any, Any, Any]]:
        matrix = scratch(self._sizes, self.dtype)
        sync_plane()
        self._move(op.FRAGMENT_STORE, matrix)
        sync_plane()
        return [(row, column, matrix[row, column]) for row, column in self._share()]

    def take(self, other: object) -> bool:
        return False

    def multiply(self, a: Opaque, b: Opaque, product: ir.targets.OpaqueProduct) -> None:
        buffers = [self._buffer, a._buffer, b._buffer]
        tracing.emit(op.FRAGMENT_MULTIPLY, buffers=buffers, product=product)

    def _share(self) -> list[tuple[Any, Any]]:
        firsts = range(0, math.prod(self._sizes), PLANE_DIM)
        return [divmod(first + UNIT_POS_PLANE, self._sizes[1]) for first in firsts]

    def _assign(self, value_at: Callable[[Any, Any], Any]) -> None:
        matrix, share = scratch(self._sizes, self.dtype), self._share()
        values = [value_at(*at) for at in share]
        sync_plane()
        for at, value in zip(share, values, strict=True):
            matrix[at] = value
        sync_plane()
        self._move(op.FRAGMENT_LOAD, matrix)

    def _can_move(self, matrix: Tensor) -> bool:
        is_plain = matrix.buffer.space is ir.Space.SHARED and matrix.base is None
        if not is_plain or matrix.dtype is not self.dtype or any(map(is_run_time, matrix.strides)):
            return False
        step, pitch = sorted(map(int, matrix.strides))
        factor = math.gcd(pitch, _factor(arithmetic.typed(unwrap(matrix.offset)), _DEEPEST))
        return step == 1 and factor * self.dtype.itemsize % _ALIGNMENT_BYTES == 0

    @func
    def _move_if_inside(self, opcode: ir.Opcode, matrix: Tensor) -> None:
        (rows, columns), shape = self._sizes, matrix.shape
        is_inside = (shape[0] >= rows) & (shape[1] >= columns)
        if not tracing.current().is_checked:
            self._move(opcode, matrix)
            return
        assert is_inside, f"a fragment of shape {self._sizes} is out of bounds for shape {shape}"
        if is_inside & matrix.is_valid:
            self._move(opcode, matrix)
        elif opcode is op.FRAGMENT_LOAD:
            self.fill(0)

    def _move(self, opcode: ir.Opcode, matrix: Tensor) -> None:
        buffers = [self._buffer, matrix.buffer][:: 1 if opcode is op.FRAGMENT_LOAD else -1]
        offset, strides = arithmetic.typed(unwrap(matrix.offset)), list(map(int, matrix.strides))
        layout = {"pitch": max(strides), "is_column_major": strides[1] != 1}
        tracing.emit(opcode, offset, buffers=buffers, **layout)


def _factor(value: ir.Value, depth: int) -> int:
    """A number that divides the value."""
    if isinstance(value, ir.Constant):
        return int(value.number)
    if value.op is None or not depth or not value.type.is_integer:
        return 1
    opcode, operands = value.op.opcode, value.op.operands[-2:]
    if opcode not in (op.MUL, op.ADD, op.SUB, op.MIN, op.MAX, op.SELECT, op.CAST):
        return 1
    factors = [_factor(operand, depth - 1) for operand in operands]
    return math.prod(factors) if opcode is op.MUL else math.gcd(*factors)
