"""One unit drives the copy engine, which moves swizzled boxes."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, replace
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import rounded_up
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
_FEWEST_ROWS = 16  # of a box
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
    evicts_first: Any = False  # from the cache, since no later tile will read them

    @classmethod
    def of(cls, matrices: cl.Array, rows: int, row_bytes: int = SWIZZLE_BYTES) -> Boxes:
        stored, axes = operands.without_repeats(matrices, matrices.ndim - 2)
        box = (*[1] * len(axes), rows, row_bytes // matrices.dtype.itemsize)
        return cls(hw.TensorMap(stored, box, row_bytes), axes, rows)

    @property
    def obstacle(self) -> str | None:
        return self.map.obstacle(self.map.tensor)

    def at(self, batch: tuple[Any, ...]) -> Boxes:
        """For one tile, with all that its boxes share looked up."""
        return self

    def reordered_k(self, k: Any) -> Any:
        """The K of the stage that is loaded when a plain walk would be at `k`."""
        return k

    def corner(self, batch: tuple[Any, ...], outer: Any, inner: Any) -> tuple[Any, ...]:
        return *[batch[axis] for axis in self.batch_axes], outer, inner

    def load(self, place: cl.Tensor, at: tuple[Any, ...], full: Any, multicast: Any) -> None:
        """`at` has the arguments of `corner`."""
        self.map.load(
            place, self.corner(*at), full, multicast=multicast, evict_first=self.evicts_first
        )


def _boxes(operand: Any, rows: int, k_major: bool) -> Any:
    """With so many stored rows. Or, for an implicit operand, why there are none."""
    operand = operand if k_major else lists.transposed(operand)
    return Boxes.of(operand, rows) if isinstance(operand, cl.Array) else operand.boxes(rows)


def loaded_rows(tile_rows: int, rows: int) -> int:
    """The copy engine is slow to fill rows with zeros, so a stage keeps those."""
    if tile_rows != BLOCK_ROWS or rows > 2 * _FEWEST_ROWS:
        return tile_rows
    return _FEWEST_ROWS if rows <= _FEWEST_ROWS else 2 * _FEWEST_ROWS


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

    If the cubes of a cluster need the same stage, each loads a share of it for all: some of its
    rows, or else a stretch of K of each box.
    """

    boxes: Boxes
    rows: cl.Const[int]
    is_k_major: cl.Const[bool]
    shares: cl.Const[int]
    spacing: cl.Const[int] = 1  # in the cluster, of the cubes that share
    remainders: Boxes | None = None  # of tf32 values. In a stage, their rows follow the others.

    @classmethod
    def of(cls, operand: Any, rows: int, shares: int = 1, spacing: int = 1) -> BoxLoader:
        k_major, side = is_k_major(operand), box_side(operand.dtype)
        height = rows // shares if k_major else side // shares if rows % (side * shares) else side
        return cls(_boxes(operand, height, k_major), rows, k_major, shares, spacing)

    def shortened(self, operand: Any) -> BoxLoader:
        """With lower boxes, if the operand has few rows. Those below need `clear_unloaded`."""
        if self.shares > 1 or not (self.is_k_major and isinstance(operand, cl.Array)):
            return self
        rows = loaded_rows(self.rows, operand.shape[-2])
        return self if rows == self.rows else replace(self, boxes=Boxes.of(operand, rows))

    @property
    def sources(self) -> list[Boxes]:
        return [self.boxes] if self.remainders is None else [self.boxes, self.remainders]

    @property
    def layout(self) -> hw.SharedLayout:
        rows = self.rows if self.is_k_major else rounded_up(self.rows, self.depth)
        rows, dtype = len(self.sources) * rows, self.boxes.map.dtype
        return hw.SharedLayout(
            rows, self.depth, dtype, self.is_k_major, swizzle_bytes=SWIZZLE_BYTES
        )

    @property
    def depth(self) -> int:
        return self.boxes.map.box[-1]

    @property
    def bytes(self) -> int:
        """That arrive in a stage."""
        rows = self.boxes.rows * self.shares
        return len(self.sources) * rows * SWIZZLE_BYTES if self.is_k_major else self.layout.bytes

    def at(self, batch: tuple[Any, ...]) -> BoxLoader:
        return replace(self, boxes=self.boxes.at(batch))

    @cl.func
    def load(
        self, stage: hw.SharedTile, batch: tuple[Any, ...], first_row: Any, k: Any, full: Any
    ) -> None:
        own = cl.CUBE_POS_CLUSTER // self.spacing % self.shares
        mask = sum(1 << n * self.spacing for n in range(self.shares))
        first = 0 if self.shares == cl.CLUSTER_DIM else cl.CUBE_POS_CLUSTER - own * self.spacing
        sharers = mask << first if self.shares > 1 else False
        for row, depth in self._corners(own):
            corner = (first_row + row, k + depth)[:: 1 if self.is_k_major else -1]
            for n, boxes in enumerate(self.sources):
                place = stage.box(n * self.rows + row, depth)
                boxes.load(place, (batch, *corner), full, sharers)

    def _corners(self, own: Any) -> list[tuple[Any, Any]]:
        """Of this cube's boxes, as a row and a K of the stage."""
        height = self.boxes.rows
        if not self.is_k_major and height < self.depth:
            return [(row, own * height) for row in range(0, self.rows, self.depth)]
        share = height if self.is_k_major else self.rows // self.shares
        return [(own * share + row, 0) for row in range(0, share, height)]

    @cl.func
    def clear_unloaded(self, stages: hw.SharedTile, unit: Any) -> None:
        """By the units of one group."""
        width = LINE_BYTES // self.layout.dtype.itemsize
        row, line = divmod(unit, SWIZZLE_BYTES // LINE_BYTES)
        for stage in range(len(stages)):
            for first in cl.unroll(range(self.boxes.rows, self.rows, _FEWEST_ROWS)):
                stages.storage.lines(width)[stage, first + row, line] = 0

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
