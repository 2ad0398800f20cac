"""One plane packs panels, which stay in its core's caches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.implicit import Implicit, Indexed
from cubelet.ops.matmul.lists import is_k_major
from cubelet.ops.records import record


@record
class PanelLoader:
    """One plane packs `rows` of an operand by some depth of K, so that a tile reads them in order.

    A panel is indexed (K, row). Past the end of K it holds zeros; past the last row, any number.
    """

    operand: Any
    rows: cl.Const[int]
    is_k_major: cl.Const[bool]

    @classmethod
    def of(cls, operand: Any, rows: int) -> PanelLoader:
        return cls(lists.as_argument(operand), rows, is_k_major(operand))

    def at(self, batch: tuple[Any, ...]) -> PanelLoader:
        """For one matrix, which is what the methods that load take."""
        return replace(self, operand=self.operand[(*batch, ...)])

    def allocate(self, depth: int, dtype: cl.DType) -> Any:
        """One panel whose elements are read singly, so that it can keep the operand's order."""
        if self.is_k_major:
            return cl.shared((self.rows, depth + cl.CUBE_DIM), dtype, align=64)[:, :depth].T
        return cl.shared((depth, self.rows), dtype, align=64)

    @cl.func
    def pack(self, panel: cl.Tensor, first_row: Any, first_k: Any) -> None:
        get = self._past(first_row, first_k)
        if self.is_k_major and isinstance(self.operand, Indexed):
            self._pack_runs(panel, first_row, first_k)
        elif self.is_k_major:
            for row in range(self.rows):
                for first in range(0, len(panel), cl.CUBE_DIM):
                    if (k := first + cl.UNIT_POS) < len(panel):
                        panel[k, row] = get((row, k))
        else:
            for k in range(len(panel)):
                for first in cl.unroll(range(0, self.rows, cl.CUBE_DIM)):
                    if (row := first + cl.UNIT_POS) < self.rows:
                        panel[k, row] = get((row, k))

    @cl.func
    def _pack_runs(self, panel: cl.Tensor, first_row: Any, first_k: Any) -> None:
        """Finds each run along the tensor's last axis once, so that units read neighbours."""
        operand, k = self.operand, cl.index(0)
        while k < len(panel):
            length = len(panel) - k
            if operand.inner.divisors:
                within = operand.inner.digits(first_k + k)[-1]
                length = min(operand.inner.last_extent - within, length)
            for row in range(self.rows):
                *index, start = operand.locate((first_row + row, first_k + k))
                for first in range(0, length, cl.CUBE_DIM):
                    if (n := first + cl.UNIT_POS) < length:
                        panel[k + n, row] = operand.tensor.get((*index, start + n))
            k += length

    def _past(self, first_row: Any, first_k: Any) -> Callable[[tuple[Any, Any]], Any]:
        """`get`, counting from that corner."""
        if isinstance(self.operand, Implicit):
            return lambda at: self.operand.get((first_row + at[0], first_k + at[1]))
        return self.operand[first_row:, first_k:].get  # type: ignore[no-any-return]

    @cl.func
    def prefetch(self, first_row: Any, first_k: Any, depth: Any, share: Any) -> None:
        """Asks for part of a panel. `share` is which part, and of how many."""
        across, along = (self.rows, depth) if self.is_k_major else (depth, self.rows)
        for line in range(share[0], across, share[1]):
            for first in range(0, along, cl.CUBE_DIM):
                row, k = (line, first + cl.UNIT_POS)[:: 1 if self.is_k_major else -1]
                self.operand.prefetch((first_row + row, first_k + k))

    @cl.func
    def pack_block(self, panels: cl.Tensor, first_row: Any, first_k: Any) -> None:
        """Panels side by side, in each of which a unit has a row."""
        count, depth, unit = len(panels), panels.shape[1], cl.UNIT_POS
        if not self.is_k_major or isinstance(self.operand, Implicit):
            get = self._past(first_row, first_k)
            for k in range(depth):
                for panel in range(count):
                    panels[panel, k, unit] = get((panel * self.rows + unit, k))
            return
        matrix, width = self.operand[first_row:, first_k:], self.rows // 2
        whole = min(depth, matrix.shape[1]) // width * width
        for panel in range(count):
            row = matrix[min(panel * self.rows + unit, len(matrix) - 1)]
            for number, line in enumerate(row[:whole].lines(width)):  # which transposes a block
                for lane in cl.unroll(range(width)):
                    panels[panel, number * width + lane, unit] = line[lane]
            for k in range(whole, depth):
                panels[panel, k, unit] = row.get(k)
