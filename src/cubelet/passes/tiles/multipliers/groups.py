"""Group MMA (`wgmma`). The groups take blocks of 64 rows in turn, and each has all columns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cubelet import ir
from cubelet.ir import matrix_units
from cubelet.ir.layouts import Axis, Digit, Layout
from cubelet.lang import hardware as hw
from cubelet.lang.hardware.shared_tiles import PLANE_ROWS
from cubelet.lang.values import DType
from cubelet.passes.tiles import exchanges
from cubelet.passes.tiles.multipliers import matrices
from cubelet.passes.tiles.multipliers.matrices import MatrixForm, MatrixStage, rounded_up
from cubelet.passes.tiles.multipliers.parts import Multiplier, Product
from cubelet.passes.tiles.shares import Share
from cubelet.passes.tiles.team import Team

BLOCK_ROWS = 64
MOST_GROUPS_WITH_PRODUCER = 4
_MOST_COLUMNS = 256  # of one instruction
_STEP_BYTES = 32  # of K
_CUBE_REGISTERS = 65536
_OTHER_REGISTERS = 32  # that an instruction needs besides its sums
_PANEL_COLUMNS = 64  # the most, so an operand may start at any multiple


def has_instruction(product: Product, target: ir.Target) -> bool:
    """It would read an f32 as a tf32."""
    is_exact = ir.types.F32 not in product.operands and not product.batch
    return (
        is_exact
        and target.supports(ir.Feature.GROUP_MMA)
        and hw.has_group_mma(*map(DType.of, product.types))
    )


def _most_columns(units: int) -> int:
    """ptxas wants each instruction to fit the registers that a unit has at the launch."""
    units += hw.GROUP_DIM * (units <= MOST_GROUPS_WITH_PRODUCER * hw.GROUP_DIM)
    columns = 2 * (_CUBE_REGISTERS // units - _OTHER_REGISTERS)
    return min(columns - columns % _PANEL_COLUMNS, _MOST_COLUMNS)


def sums_layout(rows: int, columns: int, units: int) -> Layout:
    sums, groups = (
        matrix_units.group_sums(ir.types.F32, 8),
        Digit(units // hw.GROUP_DIM, hw.GROUP_DIM),
    )
    return Axis.of(*sums.rows.digits, groups).covering(rows), sums.columns.covering(columns)


def planes_boxes(
    team: Team, sums: Share, width: int
) -> Iterator[tuple[list[Any], tuple[Any, int]]]:
    """For each box of 16 by `width` in a plane's rows: this unit's values, and the corner."""
    box, plane_dim = matrix_units.group_sums(sums.dtype.element, width), team.target.plane_dim
    for block, top in enumerate(range(0, sums.shape[0], team.units // plane_dim * PLANE_ROWS)):
        for along, left in enumerate(range(0, sums.shape[1], width)):
            values = [sums[at] for at in matrices.registers_of(box, block, along)]
            yield values, (top + team.unit // plane_dim * PLANE_ROWS, left)


class GroupMultiplier(Multiplier):
    def __init__(self, product: Product, units: int) -> None:
        self.product, self._groups = product, units // hw.GROUP_DIM
        self.depth_step = _STEP_BYTES // product.operands[0].bytes
        columns = rounded_up(product.columns, 8 if product.sums.is_float else 16)
        self.layout = sums_layout(product.rows, columns, units)
        self._left = matrix_units.group_a(product.operands[0])
        self.left_layout = self.layout[0], self._left.columns.covering(product.depth)

    def form(self, operand: int, depth: int) -> MatrixForm:
        element = self.product.operands[operand]
        is_k_major = self.product.are_k_major[operand] or element.bytes != 2
        rows = rounded_up(self.layout[operand].size, 8 if is_k_major else self.depth_step)
        depth = rounded_up(depth, self.depth_step)
        layout = hw.SharedLayout.in_panels(rows, depth, DType.of(element), is_k_major)
        return MatrixForm(layout, operand)

    def multiply(
        self, team: Team, a: Share | MatrixStage, b: MatrixStage, sums: Share | None, result: Share
    ) -> None:
        """It leaves one batch running."""
        if sums is not None:
            exchanges.copy(team, sums, result)
        columns, steps = self.layout[1].size, range(b.form.layout.depth // self.depth_step)
        blocks = range(self.layout[0].size // (BLOCK_ROWS * self._groups))

        def left(block: int, step: int) -> Any:
            if isinstance(a, Share):
                return matrices.held_operand(a, team.unit, self._left, block, step)
            return a.tile.descriptor((block * self._groups + team.group) * BLOCK_ROWS, step)

        lefts = [[left(block, step) for block in blocks] for step in steps]
        most = _most_columns(self._groups * hw.GROUP_DIM)
        hw.mma_fence()
        for step in steps:
            for first in range(0, columns, most):
                right, width = b.tile.descriptor(first, step), min(columns - first, most)
                for block in blocks:
                    start = (block * columns + first) // 2
                    hw.group_mma(
                        hw.Accumulator.within(result.memory, start, width),
                        lefts[step][block],
                        right,
                        accumulate=sums is not None or step > 0,
                    )
        hw.mma_commit()

    def finish(self, team: Team, result: Share) -> None:
        hw.mma_wait(0)
