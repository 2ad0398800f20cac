"""A few rows of sums in a CPU's vector registers."""

from __future__ import annotations

from typing import Any

import cubelet as cl
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.tiles.sums import SumRun, TileInRegisters


class PlaneTile(TileInRegisters):
    """Each unit has a column. The first rows may `overlap` the tile before, and are not written."""

    STEP, _AHEAD = 4, 16  # along K

    def __init__(self, rows: int, arithmetic: Arithmetic, overlap: Any = 0) -> None:
        self.add_product, self.overlap = arithmetic.add_product, overlap
        self.totals: list[Any] = [arithmetic.accumulator(0)] * rows

    @cl.func
    def multiply(self, a_panel: cl.Tensor, b_panel: cl.Tensor, is_padded: bool) -> None:
        """Both are indexed (K, row). If they are padded, K is in whole steps."""
        depth = min(len(a_panel), len(b_panel))
        whole = depth if is_padded else depth // self.STEP * self.STEP
        for first in range(0, whole, self.STEP):
            for k in cl.unroll(range(self.STEP)):
                b_panel.prefetch((first + k + self._AHEAD, cl.UNIT_POS))
                self._add(a_panel[first + k], b_panel[first + k, cl.UNIT_POS])
        if not is_padded:
            for k in range(whole, depth):
                self._add(a_panel[k], b_panel[k, cl.UNIT_POS])

    def _add(self, a: cl.Tensor, b: Any) -> None:
        self.totals = [self.add_product(total, a[row], b) for row, total in enumerate(self.totals)]

    def runs(self) -> list[SumRun]:
        """Rows that overlap go last, where they are past the edge."""
        count = len(self.totals)
        return [
            SumRun(row - self.overlap + count * cl.index(row < self.overlap), cl.UNIT_POS, [total])
            for row, total in enumerate(self.totals)
        ]
