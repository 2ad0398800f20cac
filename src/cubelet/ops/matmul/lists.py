"""Separate matrices of differing sizes, which a kernel takes as if they were one batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.records import record


@record
class MatrixList:
    """Matrices of one type, which `cl.span` can cover."""

    matrices: tuple[cl.Array, ...]
    form = "list"

    @property
    def dtype(self) -> cl.DType:
        return self.matrices[0].dtype

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of a batch that would hold them all."""
        return len(self.matrices), *map(max, zip(*(x.shape for x in self.matrices), strict=True))

    # Each of these walks the members, and there may be hundreds.
    @cached_property
    def memory(self) -> cl.Array | None:
        return cl.span(self.matrices)

    @cached_property
    def is_k_major(self) -> bool:
        return 2 * sum(map(is_k_major, self.matrices)) >= len(self.matrices)

    @cached_property
    def T(self) -> MatrixList:  # noqa: N802
        return MatrixList(tuple(map(operands.transposed, self.matrices)))

    @cached_property
    def _widest_line(self) -> int:
        return min([operands.line_width(x) for x in self.matrices if x.size] or [1])

    def line_width(self, most: int) -> int:
        return math.gcd(self._widest_line, most)

    def stored_in_boxes(self, rows: int, row_bytes: int) -> Any:
        return as_argument(self)


def members(operand: Any) -> tuple[cl.Array, ...]:
    """The arrays that hold an operand's elements."""
    if isinstance(operand, cl.Array):
        return (operand,)
    return operand.matrices if isinstance(operand, MatrixList) else (operand.tensor,)


def is_k_major(operand: Any) -> bool:
    """Whether neighbours along K are the nearer ones in memory."""
    if isinstance(operand, cl.Array):
        shape, strides = operand.shape, operand.strides
        if shape[-1] == 1 or shape[-2] == 1:
            return abs(strides[-1]) == 1
        return abs(strides[-1]) <= abs(strides[-2])
    return bool(operand.is_k_major)


def map_members(operand: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(operand, MatrixList):
        return MatrixList(tuple(map(change, operand.matrices)))
    return change(operand)


def transposed(operand: Any) -> Any:
    return operands.transposed(operand) if isinstance(operand, cl.Array) else operand.T


def line_width(operand: Any, most: int = 16) -> int:
    if isinstance(operand, cl.Array):
        return operands.line_width(operand, most)
    return int(operand.line_width(most))


def as_argument(operand: Any) -> Any:
    """What a kernel takes for it."""
    return _Directory.of(operand) if isinstance(operand, MatrixList) else operand


def table(rows: Sequence[Sequence[int]], device: cl.Device) -> cl.Array:
    numbers = np.array(rows, np.int64)
    return cl.asarray(numbers if abs(numbers).max() >> 31 else numbers.astype(np.int32), device)


@record
class _Directory:
    """Memory that holds all the matrices, and a row of a table that places each."""

    memory: Any
    entries: Any
    grain: cl.Const[int]  # offsets and pitches count in these, which shows their alignment
    is_row_major: cl.Const[bool]

    @classmethod
    def of(cls, listed: MatrixList) -> _Directory:
        memory, size, grain = listed.memory, listed.dtype.itemsize, line_width(listed)
        assert memory is not None
        offsets = [(x.address - memory.address) // size if x.size else 0 for x in listed.matrices]
        grain = math.gcd(grain, *offsets)
        rows = [
            (offset // grain, *x.shape, x.strides[0] // grain, x.strides[1])
            for offset, x in zip(offsets, listed.matrices, strict=True)
        ]
        is_row_major = all(x.strides[1] == 1 for x in listed.matrices if x.size)
        return cls(memory, table(rows, memory.device), grain, is_row_major)

    @property
    def dtype(self) -> Any:
        return self.memory.dtype

    def __getitem__(self, key: tuple[Any, ...]) -> Any:
        """The matrix `key[0]`."""
        offset, rows, columns, pitch, step = (cl.index(self.entries[key[0], n]) for n in range(5))
        strides = pitch * self.grain, 1 if self.is_row_major else step
        return self.memory.strided((rows, columns), strides, offset * self.grain)

    def get(self, coordinates: tuple[Any, ...]) -> Any:
        return self[coordinates].get(coordinates[1:])

    def store_box(self, passage: Any, box: Any, batch: Any, top: Any, left: Any) -> None:
        store_in_lines(passage, box, self[batch], top, left)


def store_in_lines(passage: Any, box: Any, matrix: cl.Tensor, top: Any, left: Any) -> None:
    """A plane stores a box of a `hw.BoxWriter`, where the copy engine cannot."""
    lines = matrix.lines(LINE_BYTES // matrix.dtype.itemsize)
    passage.store(box, partial(_store_inside, lines), (top, left))


@cl.func
def _store_inside(lines: cl.Tensor, at: tuple[Any, Any], value: Any) -> None:
    if (at[0] < lines.shape[0]) & (at[1] < lines.shape[1]):
        lines[at] = value
