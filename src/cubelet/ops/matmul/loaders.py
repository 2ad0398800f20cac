"""Loaders bring one stage of an operand, `rows` of M or N by some depth of K, to shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.problem import is_k_major, transposed

hw = cl.hardware

SWIZZLE_BYTES = 128
BOX_SIDE = 64  # 16-bit elements in a swizzled row


@dataclass(frozen=True)
class ElementLoader:
    """All units read single elements, so it takes any strides. A stage is (K, rows)."""

    operand: Any
    rows: cl.Const[int]
    is_k_major: cl.Const[bool]

    @classmethod
    def of(cls, operand: cl.Array, rows: int) -> ElementLoader:
        return cls(operand, rows, is_k_major(operand))

    def allocate(self, depth: int, dtype: cl.DType) -> Any:
        # The padding spreads a K-major operand's writes over the banks.
        return cl.shared((depth, self.rows + 4), dtype)[:, : self.rows]

    @cl.func
    def read(self, batch: tuple[Any, ...], first_row: Any, first_k: Any, depth: int) -> list[Any]:
        """This unit's share of a stage, with zeros past the edges."""
        matrix = self.operand[(*batch, ...)]
        return [matrix.get((first_row + row, first_k + k)) for row, k in self._share(depth)]

    @cl.func
    def write(self, stage: cl.Tensor, values: list[Any]) -> None:
        for (row, k), value in zip(self._share(len(stage)), values, strict=True):
            stage[k, row] = value

    def _share(self, depth: int) -> list[tuple[Any, Any]]:
        """Neighbouring units take neighbours in memory."""
        width = depth if self.is_k_major else self.rows
        first, along = divmod(cl.UNIT_POS, width)
        lines = range(0, self.rows * depth // width, cl.CUBE_DIM // width)
        return [(first + n, along) if self.is_k_major else (along, first + n) for n in lines]


@dataclass(frozen=True)
class PanelLoader:
    """One plane packs `rows` of an operand by some depth of K, so that a tile reads them in order.

    A panel is indexed (K, row). Past the end of K it holds zeros; past the last row, any number.
    """

    operand: Any
    rows: cl.Const[int]
    is_k_major: cl.Const[bool]

    @classmethod
    def of(cls, operand: cl.Array, rows: int) -> PanelLoader:
        return cls(operand, rows, is_k_major(operand))

    def allocate(self, depth: int, dtype: cl.DType) -> Any:
        """One panel whose elements are read singly, so that it can keep the operand's order."""
        if self.is_k_major:
            return cl.shared((self.rows, depth + cl.CUBE_DIM), dtype, align=64)[:, :depth].T
        return cl.shared((depth, self.rows), dtype, align=64)

    @cl.func
    def pack(self, panel: cl.Tensor, batch: tuple[Any, ...], first_row: Any, first_k: Any) -> None:
        matrix = self.operand[(*batch, slice(first_row, None), slice(first_k, None))]
        if self.is_k_major:
            for row in range(self.rows):
                for first in range(0, len(panel), cl.CUBE_DIM):
                    if (k := first + cl.UNIT_POS) < len(panel):
                        panel[k, row] = matrix.get((row, k))
        else:
            for k in range(len(panel)):
                for first in cl.unroll(range(0, self.rows, cl.CUBE_DIM)):
                    if (row := first + cl.UNIT_POS) < self.rows:
                        panel[k, row] = matrix.get((row, k))

    @cl.func
    def prefetch(
        self, batch: tuple[Any, ...], first_row: Any, first_k: Any, depth: int, share: Any
    ) -> None:
        """Asks for part of a panel. `share` is which part, and of how many."""
        matrix = self.operand[(*batch, ...)]
        across, along = (self.rows, depth) if self.is_k_major else (depth, self.rows)
        for line in range(share[0], across, share[1]):
            for first in cl.unroll(range(0, along, cl.CUBE_DIM)):
                row, k = (line, first + cl.UNIT_POS)[:: 1 if self.is_k_major else -1]
                matrix.prefetch((first_row + row, first_k + k))

    @cl.func
    def pack_block(
        self, panels: cl.Tensor, batch: tuple[Any, ...], first_row: Any, first_k: Any
    ) -> None:
        """Panels side by side, in each of which a unit has a row."""
        matrix = self.operand[(*batch, slice(first_row, None), slice(first_k, None))]
        count, depth, unit = len(panels), panels.shape[1], cl.UNIT_POS
        if not self.is_k_major:
            for k in range(depth):
                for panel in range(count):
                    panels[panel, k, unit] = matrix.get((panel * self.rows + unit, k))
            return
        width = self.rows // 2
        whole = min(depth, matrix.shape[1]) // width * width
        for panel in range(count):
            row = matrix[min(panel * self.rows + unit, len(matrix) - 1)]
            for number, line in enumerate(row[:whole].lines(width)):  # which transposes a block
                for lane in cl.unroll(range(width)):
                    panels[panel, number * width + lane, unit] = line[lane]
            for k in range(whole, depth):
                panels[panel, k, unit] = row.get(k)


@dataclass(frozen=True)
class BoxLoader:
    """One unit drives the copy engine. A stage is square swizzled boxes, one after another.

    If the cubes of a cluster need the same stage, each loads a share of it for all.
    """

    boxes: hw.TensorMap
    batch_axes: cl.Const[tuple[int, ...]]
    rows: cl.Const[int]
    is_k_major: cl.Const[bool]
    shares: cl.Const[int]

    @classmethod
    def of(cls, operand: cl.Array, rows: int, shares: int = 1) -> BoxLoader:
        k_major = is_k_major(operand)
        stored, axes = operands.without_repeats(
            operand if k_major else transposed(operand), operand.ndim - 2
        )
        box = (*[1] * len(axes), rows // shares if k_major else BOX_SIDE, BOX_SIDE)
        return cls(hw.TensorMap(stored, box, SWIZZLE_BYTES), axes, rows, k_major, shares)

    @property
    def stage_bytes(self) -> int:
        return self.rows * SWIZZLE_BYTES

    def allocate(self, stages: int) -> Any:
        return cl.shared((stages, self.rows // BOX_SIDE, BOX_SIDE, BOX_SIDE), self.boxes.dtype)

    @cl.func
    def load(
        self, stage: cl.Tensor, batch: tuple[Any, ...], first_row: Any, k: Any, full: Any
    ) -> None:
        share = self.rows // self.shares
        outer = [batch[axis] for axis in self.batch_axes]
        for offset in cl.unroll(range(0, share, self.boxes.box[-2])):
            row = cl.CUBE_POS_CLUSTER % self.shares * share + offset
            corner = (first_row + row, k) if self.is_k_major else (k, first_row + row)
            self.boxes.load(
                stage[row // BOX_SIDE], (*outer, *corner), full, multicast=self.shares > 1
            )

    def descriptors(self, stage: cl.Tensor, first_box: Any = 0) -> list[hw.MatrixDescriptor]:
        """One for each 16 of K, which is what an instruction takes."""
        first = hw.MatrixDescriptor.of(
            stage[first_box], k_major=self.is_k_major, leading_bytes=BOX_SIDE * SWIZZLE_BYTES
        )
        k_bytes = self.boxes.dtype.itemsize if self.is_k_major else SWIZZLE_BYTES
        return [first.advanced(k * k_bytes) for k in range(0, BOX_SIDE, 16)]
