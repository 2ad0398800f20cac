"""One unit drives the copy engine, which moves swizzled boxes."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, replace
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.implicit import Indexed
from cubelet.ops.matmul.lists import is_k_major
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.records import record

hw = cl.hardware

SWIZZLE_BYTES = 128
INSTRUCTION_BYTES = 32  # of K
MOST_AXES = 5  # of a tensor map
BLOCK_ROWS = 64  # of one group MMA
CHAINED_COLUMNS = 64  # of a box of a second product's B
_MOST_PITCH_BYTES = 2**40


def box_side(dtype: cl.DType) -> int:
    """The elements in a swizzled row."""
    return SWIZZLE_BYTES // dtype.itemsize


@record
class Boxes:
    """Matrices as the copy engine takes them, which is without the batch axes that only repeat."""

    map: hw.TensorMap
    batch_axes: cl.Const[tuple[int, ...]]
    rows: cl.Const[int]
    _: KW_ONLY
    surplus: cl.Const[int] = 0  # elements at the end of each row, which have to count as zeros

    @classmethod
    def of(cls, matrices: cl.Array, rows: int) -> Boxes:
        stored, axes = operands.without_repeats(matrices, matrices.ndim - 2)
        box = (*[1] * len(axes), rows, box_side(matrices.dtype))
        return cls(hw.TensorMap(stored, box, SWIZZLE_BYTES), axes, rows)

    @property
    def obstacle(self) -> str | None:
        return self.map.obstacle(self.map.tensor)

    def at(self, batch: tuple[Any, ...]) -> Boxes:
        """For one tile, with all that its boxes share looked up."""
        return self

    def corner(self, batch: tuple[Any, ...], outer: Any, inner: Any) -> tuple[Any, ...]:
        return *[batch[axis] for axis in self.batch_axes], outer, inner

    def load(self, place: cl.Tensor, at: tuple[Any, ...], full: Any, multicast: bool) -> None:
        """`at` has the arguments of `corner`."""
        self.map.load(place, self.corner(*at), full, multicast=multicast)


def _boxes(operand: Any, rows: int, k_major: bool) -> Any:
    """Or, for an implicit operand, why there are none."""
    if not k_major:
        operand, rows = lists.turned(operand), box_side(operand.dtype)
    return Boxes.of(operand, rows) if isinstance(operand, cl.Array) else operand.boxes(rows)


def indexed_obstacle(operand: Indexed) -> str | None:
    """Why a `BoxLoader` cannot take the operand."""
    boxes = _boxes(operand, box_side(operand.dtype), operand.is_k_major)
    return boxes if isinstance(boxes, str) else boxes.obstacle


def array_obstacle(matrices: cl.Array, along_rows: bool = True) -> str | None:
    """What its strides put in the way of boxes. A `TensorMap` is much slower to ask."""
    shape, strides, size = matrices.shape, matrices.strides, matrices.dtype.itemsize
    inner, outer = (-1, -2) if along_rows else (-2, -1)
    if strides[inner] != 1 and shape[inner] > 1:
        return "a tensor map's last axis must have stride 1"
    is_fit = not matrices.address % LINE_BYTES
    for axis in *range(len(shape) - 2), outer:
        if shape[axis] > 1 and (strides[axis] or axis == outer):
            pitch = strides[axis] * size
            is_fit &= 0 < pitch < _MOST_PITCH_BYTES and not pitch % LINE_BYTES
    if is_fit:
        return None
    return "a tensor map's address and other strides must be positive multiples of 16 bytes"


@record
class BoxLoader:
    """A stage is a swizzled row of K for each row, or else square boxes one after another.

    If the cubes of a cluster need the same stage, each loads a share of it for all.
    """

    boxes: Boxes
    rows: cl.Const[int]
    is_k_major: cl.Const[bool]
    shares: cl.Const[int]
    remainders: Boxes | None = None  # of tf32 values. In a stage, their rows follow the others.

    @classmethod
    def of(
        cls, operand: Any, rows: int, shares: int = 1, remainders: Boxes | None = None
    ) -> BoxLoader:
        k_major = is_k_major(operand)
        return cls(_boxes(operand, rows // shares, k_major), rows, k_major, shares, remainders)

    @property
    def sources(self) -> list[Boxes]:
        return [self.boxes] if self.remainders is None else [self.boxes, self.remainders]

    @property
    def layout(self) -> hw.SharedLayout:
        rows, dtype = len(self.sources) * self.rows, self.boxes.map.dtype
        return hw.SharedLayout(
            rows, self.depth, dtype, self.is_k_major, swizzle_bytes=SWIZZLE_BYTES
        )

    @property
    def depth(self) -> int:
        return self.boxes.map.box[-1]

    def at(self, batch: tuple[Any, ...]) -> BoxLoader:
        return replace(self, boxes=self.boxes.at(batch))

    @cl.func
    def load(
        self, stage: hw.SharedTile, batch: tuple[Any, ...], first_row: Any, k: Any, full: Any
    ) -> None:
        share, multicast = self.rows // self.shares, self.shares > 1
        for offset in cl.unroll(range(0, share, self.boxes.rows)):
            row = cl.CUBE_POS_CLUSTER % self.shares * share + offset
            corner = (first_row + row, k) if self.is_k_major else (k, first_row + row)
            for n, boxes in enumerate(self.sources):
                place = stage.box(n * self.rows + row)
                boxes.load(place, (batch, *corner), full, multicast)

    def clear_surplus(self, stage: hw.SharedTile, row: Any) -> None:
        """Of one row of a K-major stage, in the widest lines that fit."""
        column, dtype = self.depth - self.boxes.surplus, stage.layout.dtype
        while column < self.depth:
            width = math.gcd(column, LINE_BYTES // dtype.itemsize)
            stage.storage.lines(width)[row, hw.swizzle(row, column, dtype) // width] = 0
            column += width


def descriptors(stage: hw.SharedTile, row: Any = 0) -> list[hw.MatrixDescriptor]:
    """For the operand that starts at that row of a stage: one for each instruction along K."""
    return [stage.descriptor(row, step) for step in range(SWIZZLE_BYTES // INSTRUCTION_BYTES)]
