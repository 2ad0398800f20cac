"""Loaders bring one stage of an operand, `rows` of M or N by some depth of K, to shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.problem import is_k_major
from cubelet.ops.operands import transposed

hw = cl.hardware

_LINE_BYTES = 16
SWIZZLE_BYTES = 128
BOX_SIDE = 64  # 16-bit elements in a swizzled row


@dataclass(frozen=True)
class LineLoader:
    """All units read lines, as wide as the operand's strides allow. A stage is indexed (row, K)."""

    operand: Any  # with the axis of nearer neighbours last; narrow lines are read as words
    dtype: cl.DType
    rows: cl.Const[int]
    is_k_major: cl.Const[bool]
    width: cl.Const[int]
    keeps_order: cl.Const[bool]  # else a stage always has neighbouring rows side by side

    @classmethod
    def of(cls, operand: cl.Array, rows: int, keeps_order: bool, share: int) -> LineLoader:
        """`share` is how many elements of a stage each unit reads."""
        k_major = is_k_major(operand)
        stored = operand if k_major else transposed(operand)
        width = operands.line_width(stored, min(_LINE_BYTES if keeps_order else 4, share))
        # To take a word apart, a unit would have to wait for it.
        is_packed = stored.dtype.itemsize < 4 <= width * stored.dtype.itemsize
        if is_packed and stored.dtype is not cl.bool_ and stored.size:
            stored = stored.view(cl.u32)
        return cls(stored, operand.dtype, rows, k_major, width, keeps_order)

    def allocate(self, stages: int, depth: int, dtype: cl.DType) -> Any:
        padding = _LINE_BYTES // dtype.itemsize  # spreads the lines of a column over the banks
        if self.is_k_major and self.keeps_order:
            return cl.shared((stages, self.rows, depth + padding), dtype)[..., :depth]
        padding *= self.is_k_major or self.keeps_order
        storage = cl.shared((stages, depth, self.rows + padding), dtype)
        return storage[..., : self.rows].transpose(0, 2, 1)

    @cl.func
    def read(self, batch: tuple[Any, ...], first_row: Any, first_k: Any, depth: int) -> list[Any]:
        """This unit's share of a stage, with zeros past the edges."""
        count = self.width * self.dtype.itemsize // self.operand.dtype.itemsize
        lines = self.operand[(*batch, ...)].lines(count)
        outer, inner = (first_row, first_k) if self.is_k_major else (first_k, first_row)
        return [lines.get((outer + i, inner // self.width + j)) for i, j in self._share(depth)]

    @cl.func
    def write(self, stage: cl.Tensor, lines: list[Any]) -> None:
        share = self._share(stage.shape[1])
        if self.operand.dtype is not self.dtype:
            lines = [cl.bitcast(words, self.dtype) for words in lines]
        if self.keeps_order or not self.is_k_major:
            for place, line in zip(share, lines, strict=True):
                (stage if self.is_k_major else stage.T).lines(self.width)[place] = line
            return
        count = min(len(lines), 4)  # of this unit's neighbouring rows, which make a line
        for first in cl.unroll(range(0, len(lines), count)):
            row, along = share[first]
            for lane in cl.unroll(range(self.width)):
                turned = cl.line(line[lane] for line in lines[first : first + count])
                stage.T.lines(count)[along * self.width + lane, row // count] = turned

    def _share(self, depth: int) -> list[tuple[Any, Any]]:
        """Places in the operand's own order. Neighbouring units take neighbours in memory."""
        outer, inner = (self.rows, depth) if self.is_k_major else (depth, self.rows)
        across = min(inner // self.width, int(cl.CUBE_DIM))
        down = cl.CUBE_DIM // across
        first, along = divmod(cl.UNIT_POS, across)
        is_turned = self.is_k_major and not self.keeps_order
        return [
            (first * (outer // down) + n if is_turned else first + n * down, along + more)
            for more in range(0, inner // self.width, across)
            for n in range(outer // down)
        ]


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
