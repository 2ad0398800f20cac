"""A plane's matrix instruction (`mma.sync`, WMMA or MFMA), on registers whose layout is known."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from cubelet import ir
from cubelet.ir.layouts import Layout
from cubelet.lang import hardware as hw
from cubelet.lang.values import DType
from cubelet.passes.tiles.control import counted_loop, when
from cubelet.passes.tiles.multipliers import matrices
from cubelet.passes.tiles.multipliers.matrices import MatrixForm, MatrixStage
from cubelet.passes.tiles.multipliers.parts import Multiplier, Product
from cubelet.passes.tiles.shares import Share
from cubelet.passes.tiles.team import Team


def instruction_for(product: Product, target: ir.Target) -> hw.MatrixInstruction | None:
    """Types of under a byte would have to be packed."""
    is_plain = not product.batch and product.operands[0].width >= 8
    a, b, sums = map(DType.of, product.types)
    return hw.find_instruction(target, a, b, sums) if is_plain else None


class PlaneMultiplier(Multiplier):
    def __init__(self, product: Product, units: int, target: ir.Target, keeps_rows: bool) -> None:
        """With `keeps_rows`, each row of the sums stays within one plane."""
        instruction, width = instruction_for(product, target), target.plane_dim
        assert instruction is not None
        self.product, self._instruction, self._target = product, instruction, target
        self.depth_step, planes = instruction.shape[2], units // width
        down, across = matrices.plane_grid(product.rows, product.columns, instruction.shape, planes)
        if keeps_rows and product.rows >= planes * instruction.shape[0]:
            down, across = planes, 1
        self._planes = down, across
        self._interludes: list[Callable[[], None]] = []
        self.layout: Layout = (
            matrices.over_planes(instruction.c.rows, product.rows, down, width * across),
            matrices.over_planes(instruction.c.columns, product.columns, across, width),
        )
        if across == 1:
            rows = matrices.over_planes(instruction.a.rows, product.rows, down, width)
            self.left_layout = rows, instruction.a.columns.covering(product.depth)

    def interrupt(self, early: Callable[[], None], late: Callable[[], None]) -> bool:
        """Puts code before the second step's instructions and the last's, if there is a second."""
        self._interludes = [early, late] if self.product.depth > self.depth_step else []
        return bool(self._interludes)

    def form(self, operand: int, depth: int) -> MatrixForm:
        layout = hw.SharedLayout.for_planes(
            self.layout[operand].size,
            matrices.rounded_up(depth, self.depth_step),
            DType.of(self.product.operands[operand]),
            self.product.are_k_major[operand],
            self._target,
        )
        return MatrixForm(layout, operand)

    def multiply(
        self, team: Team, a: Share | MatrixStage, b: MatrixStage, sums: Share | None, result: Share
    ) -> None:
        instruction, (m, n, k) = self._instruction, self._instruction.shape
        height, width = (axis.size // n for axis, n in zip(self.layout, self._planes, strict=True))
        down, across = divmod(team.unit // self._target.plane_dim, self._planes[1])
        rows, columns, count = range(height // m), range(width // n), len(instruction.c)
        blocks = itertools.product(rows, columns)
        places = [at for block in blocks for at in matrices.registers_of(instruction.c, *block)]
        totals: list[Any] = [result.dtype(0) if sums is None else sums[at] for at in places]
        steps = b.form.layout.depth // k
        for step in counted_loop(steps, team.unrolls(self.layout), totals):
            if isinstance(a, Share):
                lefts = [matrices.held_operand(a, team.unit, instruction.a, i, step) for i in rows]
            else:
                lefts = a.tile.shares(instruction.a, down * height, step * k, height)
            rights = b.tile.shares(instruction.b.transposed(), across * width, step * k, width)
            for place, interlude in zip((1, steps - 1), self._interludes, strict=False):
                with when(step == place):
                    interlude()
            for i in rows:
                # Back and forth, so that each instruction has an operand in common with the last.
                for j in columns[:: -1 if i % 2 else 1]:
                    block = slice(first := (i * len(columns) + j) * count, first + count)
                    totals[block] = hw.mma(instruction, lefts[i], rights[j], totals[block])
        for at, total in zip(places, totals, strict=True):
            result[at] = total
