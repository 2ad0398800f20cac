"""One unit drives the copy engine, which moves swizzled boxes."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.implicit import Indexed
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.problem import is_k_major

hw = cl.hardware

SWIZZLE_BYTES = 128
INSTRUCTION_BYTES = 32  # of K
MOST_AXES = 5  # of a tensor map


def box_side(dtype: cl.DType) -> int:
    """The elements in a swizzled row."""
    return SWIZZLE_BYTES // dtype.itemsize


@dataclass(frozen=True)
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

    def corner(self, batch: tuple[Any, ...], outer: Any, inner: Any) -> tuple[Any, ...]:
        return *[batch[axis] for axis in self.batch_axes], outer, inner

    def load(self, place: cl.Tensor, at: tuple[Any, ...], full: Any, multicast: bool) -> None:
        """`at` has the arguments of `corner`."""
        self.map.load(place, self.corner(*at), full, multicast=multicast)


def _boxes(operand: Any, rows: int) -> Any:
    """Or, for an implicit operand, why there are none."""
    if not is_k_major(operand):
        operand, rows = lists.turned(operand), box_side(operand.dtype)
    return operand.boxes(rows) if isinstance(operand, Indexed) else Boxes.of(operand, rows)


def obstacle(operand: Any) -> str | None:
    """Why a `BoxLoader` cannot take the operand as it lies."""
    boxes = _boxes(operand, box_side(operand.dtype))
    return boxes if isinstance(boxes, str) else boxes.obstacle


@dataclass(frozen=True)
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
    def of(cls, operand: Any, rows: int, shares: int = 1) -> BoxLoader:
        return cls(_boxes(operand, rows // shares), rows, is_k_major(operand), shares)

    @property
    def sources(self) -> list[Boxes]:
        return [self.boxes] if self.remainders is None else [self.boxes, self.remainders]

    @property
    def stage_bytes(self) -> int:
        return len(self.sources) * self.rows * SWIZZLE_BYTES

    @property
    def depth(self) -> int:
        return self.boxes.map.box[-1]

    def allocate(self, stages: int) -> Any:
        return cl.shared((stages, len(self.sources) * self.rows, self.depth), self.boxes.map.dtype)

    @cl.func
    def load(
        self, stage: cl.Tensor, batch: tuple[Any, ...], first_row: Any, k: Any, full: Any
    ) -> None:
        share, multicast = self.rows // self.shares, self.shares > 1
        for offset in cl.unroll(range(0, share, self.boxes.rows)):
            row = cl.CUBE_POS_CLUSTER % self.shares * share + offset
            corner = (first_row + row, k) if self.is_k_major else (k, first_row + row)
            for n, boxes in enumerate(self.sources):
                place = stage[n * self.rows + row]
                boxes.load(place, (batch, *corner), full, multicast)

    def clear_surplus(self, stage: cl.Tensor, row: Any) -> None:
        """Of one row of a K-major stage, in the widest lines that fit."""
        column = self.depth - self.boxes.surplus
        while column < self.depth:
            width = math.gcd(column, LINE_BYTES // stage.dtype.itemsize)
            stage.lines(width)[row, hw.swizzle(row, column, stage.dtype) // width] = 0
            column += width


def descriptors(stage: cl.Tensor, is_k_major: bool, row: Any = 0) -> list[hw.MatrixDescriptor]:
    """For the operand that starts at that row of a stage: one for each instruction along K."""
    side = box_side(stage.dtype)
    first = hw.MatrixDescriptor.of(
        stage[row], k_major=is_k_major, leading_bytes=side * SWIZZLE_BYTES
    )
    steps = range(0, SWIZZLE_BYTES, INSTRUCTION_BYTES)
    return [first.advanced(step if is_k_major else step * side) for step in steps]
