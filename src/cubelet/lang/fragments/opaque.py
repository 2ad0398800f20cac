"""Fragments whose layout only the driver knows. They move whole, to and from shared memory."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes as op
from cubelet.lang import arithmetic, tracing
from cubelet.lang.fragments.padding import PaddedFragment, Sides, store_if
from cubelet.lang.functions import func
from cubelet.lang.memory import shared, sync_plane
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import CUBE_DIM, PLANE_DIM, PLANE_POS, UNIT_POS_PLANE
from cubelet.lang.values import DType, is_run_time, unwrap

_ALIGNMENT_BYTES = 16
_DEEPEST = 10  # steps back, in search of an offset's factors


def scratch(sizes: Sides, dtype: DType) -> Tensor:
    """This plane's own matrix in shared memory. Every fragment of its kind uses the same one."""
    (rows, columns), known, key = sizes, tracing.in_kernel().tables, (sizes, dtype)
    if key not in known:
        pitch = columns + -columns % (_ALIGNMENT_BYTES // dtype.itemsize)
        known[key] = shared((CUBE_DIM // PLANE_DIM, rows, pitch), dtype)
    matrix: Tensor = known[key][PLANE_POS, :, :columns]
    return matrix


class OpaqueFragment(PaddedFragment):
    """A grid of the target's own fragments, its *blocks*. Those at the edges may stick out."""

    def __init__(self, role: str, sizes: Sides, dtype: DType, block: Sides) -> None:
        self.role, self.dtype, self.block, self._sizes = role, dtype, block, sizes
        count = math.prod(block) // PLANE_DIM
        self._blocks = {
            corner: ir.Buffer(ir.Space.LOCAL, dtype.element, role, count, matrix=(role, *block))
            for corner in corners(sizes, block)
        }

    def part(self, corner: Sides, sizes: Sides) -> OpaqueFragment:
        """A view of whole blocks."""
        part = copy.copy(self)
        part._sizes = sizes
        part._blocks = {
            (top, left): self._blocks[corner[0] + top, corner[1] + left]
            for top, left in corners(sizes, self.block)
        }
        return part

    def fill(self, value: Any) -> None:
        value = self.dtype(value)
        for corner, block in self._blocks.items():
            if self.role == "accumulator" or self._is_whole(corner):
                tracing.emit(op.FRAGMENT_FILL, value.ir, buffers=[block])
            else:
                self._assign(corner, [value] * block.count)

    def load(self, source: Tensor, pad: bool) -> None:
        if not pad and self._can_move(source):
            self._move_if_inside(op.FRAGMENT_LOAD, source)
            return
        for corner in self._blocks:
            values = [self._load_element(source, pad, at) for at in self._share(corner)]
            self._assign(corner, values)

    def store(self, destination: Tensor, clip: bool) -> None:
        if not clip and self._can_move(destination):
            self._move_if_inside(op.FRAGMENT_STORE, destination)
            return
        for corner in self._blocks:
            for row, column, value in self._elements(corner):
                is_wanted = self._is_stored(destination, clip, row, column)
                store_if(is_wanted, destination, (row, column), value)

    def apply(self, function: Callable[[Any, Any, Any], Any]) -> None:
        for corner in self._blocks:
            self._assign(corner, [function(value, *at) for *at, value in self._elements(corner)])

    def elements(self) -> list[tuple[Any, Any, Any]]:
        return [element for corner in self._blocks for element in self._elements(corner)]

    def take(self, other: object) -> bool:
        return False

    def multiply(
        self, a: OpaqueFragment, b: OpaqueFragment, product: ir.targets.OpaqueProduct
    ) -> None:
        for k in range(0, a._sizes[1], product.shape[2]):
            for (top, left), sums in self._blocks.items():
                buffers = [sums, a._blocks[top, k], b._blocks[k, left]]
                tracing.emit(op.FRAGMENT_MULTIPLY, buffers=buffers, product=product)

    def _is_whole(self, corner: Sides) -> bool:
        return all(corner[n] + self.block[n] <= self._sizes[n] for n in range(2))

    def _is_padded(self, axis: int) -> bool:
        return self._sizes[axis] % self.block[axis] != 0

    def _places(self) -> list[tuple[Any, Any]]:
        """The lanes take a block's elements in turn."""
        firsts = range(0, math.prod(self.block), PLANE_DIM)
        return [divmod(first + UNIT_POS_PLANE, self.block[1]) for first in firsts]

    def _share(self, corner: Sides) -> list[tuple[Any, Any]]:
        return [(corner[0] + row, corner[1] + column) for row, column in self._places()]

    def _elements(self, corner: Sides) -> list[tuple[Any, Any, Any]]:
        matrix = scratch(self.block, self.dtype)
        sync_plane()
        _move(op.FRAGMENT_STORE, self._blocks[corner], matrix)
        sync_plane()
        pairs = zip(self._share(corner), self._places(), strict=True)
        return [(*at, self._unless_padding(at, matrix[place])) for at, place in pairs]

    def _assign(self, corner: Sides, values: list[Any]) -> None:
        matrix = scratch(self.block, self.dtype)
        sync_plane()
        for at, place, value in zip(self._share(corner), self._places(), values, strict=True):
            matrix[place] = self._unless_padding(at, value)
        sync_plane()
        _move(op.FRAGMENT_LOAD, self._blocks[corner], matrix)

    def _can_move(self, matrix: Tensor) -> bool:
        """Whether the driver can, with no help from the units."""
        is_plain = matrix.buffer.space is ir.Space.SHARED and matrix.base is None
        if not is_plain or matrix.dtype is not self.dtype or any(map(is_run_time, matrix.strides)):
            return False
        strides = list(map(int, matrix.strides))
        starts = (top * strides[0] + left * strides[1] for top, left in self._blocks)
        offset = _factor(arithmetic.typed(unwrap(matrix.offset)), _DEEPEST)
        is_aligned = (
            math.gcd(max(strides), offset, *starts) * self.dtype.itemsize % _ALIGNMENT_BYTES == 0
        )
        return min(strides) == 1 and is_aligned and all(map(self._is_whole, self._blocks))

    @func
    def _move_if_inside(self, opcode: ir.Opcode, matrix: Tensor) -> None:
        (rows, columns), shape = self._sizes, matrix.shape
        is_inside = (shape[0] >= rows) & (shape[1] >= columns)
        if not tracing.current().is_checked:
            self._move_blocks(opcode, matrix)
            return
        assert is_inside, f"a fragment of shape {self._sizes} is out of bounds for shape {shape}"
        if is_inside & matrix.is_valid:
            self._move_blocks(opcode, matrix)
        elif opcode is op.FRAGMENT_LOAD:
            self.fill(0)

    def _move_blocks(self, opcode: ir.Opcode, matrix: Tensor) -> None:
        for corner, block in self._blocks.items():
            _move(opcode, block, matrix, corner)


def corners(sizes: Sides, block: Sides) -> list[Sides]:
    """Of the blocks that cover a matrix."""
    return list(itertools.product(range(0, sizes[0], block[0]), range(0, sizes[1], block[1])))


def _move(opcode: ir.Opcode, block: ir.Buffer, matrix: Tensor, corner: Sides = (0, 0)) -> None:
    buffers = [block, matrix.buffer][:: 1 if opcode is op.FRAGMENT_LOAD else -1]
    strides = list(map(int, matrix.strides))
    offset = matrix.offset + corner[0] * strides[0] + corner[1] * strides[1]
    layout = {"pitch": max(strides), "is_column_major": strides[1] != 1}
    tracing.emit(opcode, arithmetic.typed(unwrap(offset)), buffers=buffers, **layout)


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
