"""`hw.SharedTile` as the stage of an operand, whose axes are (M, K) or (K, N)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.ir.layouts import Axis, Digit
from cubelet.ir.matrix_units import OperandLayout
from cubelet.lang import hardware as hw
from cubelet.lang import maths
from cubelet.passes.tiles.shares import Share


class MatrixForm(NamedTuple):
    layout: hw.SharedLayout
    operand: int
    is_vector: bool = False  # its tile has just the second axis

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout[:2][:: -1 if self.operand else 1][self.is_vector :]

    @property
    def contiguous_axis(self) -> int:
        return int(self.layout.is_k_major != bool(self.operand)) - self.is_vector

    @property
    def element(self) -> ir.ScalarType:
        return self.layout.dtype.element

    @property
    def bytes(self) -> int:
        return self.layout.bytes

    def stored(self, is_transposed: bool) -> MatrixForm:
        rows, depth = self.layout.stored_shape
        layout = self.layout._replace(rows=rows, depth=depth, is_k_major=True)
        return MatrixForm(layout, int(self.contiguous_axis == is_transposed))

    def allocate(self, stages: int) -> MatrixStage:
        return MatrixStage(self, self.layout.allocate(stages))


@dataclass(frozen=True, eq=False)
class MatrixStage:
    form: MatrixForm
    tile: hw.SharedTile

    @property
    def buffer(self) -> ir.Buffer:
        return self.tile.storage.buffer

    def __getitem__(self, number: Any) -> MatrixStage:
        return MatrixStage(self.form, self.tile[number])

    def viewed(self, form: MatrixForm) -> MatrixStage:
        return MatrixStage(form, hw.SharedTile(self.tile.storage, form.layout))

    def element(self, coordinates: Sequence[Any], width: int = 1) -> Any:
        row, k = (0, *coordinates)[-2:][:: -1 if self.form.operand else 1]
        return self.tile.at((row, k), width=width * (width > 1))

    def publish(self) -> None:
        if self.form.layout.swizzle_bytes:  # for group MMA
            hw.fence_async()


def rounded_up(number: int, multiple: int) -> int:
    return number + -number % multiple


def plane_grid(rows: int, columns: int, block: Sequence[int], planes: int) -> tuple[int, int]:
    """How many planes go down and across, so that each has the fewest products and loads."""

    def cost(down: int) -> tuple[int, int]:
        height = rounded_up(-(-rows // down), block[0])
        width = rounded_up(-(-columns // (planes // down)), block[1])
        return height * width, height + width

    down = min((n for n in range(planes, 0, -1) if planes % n == 0), key=cost)
    return down, planes // down


def over_planes(axis: Axis, extent: int, planes: int, unit_step: int) -> Axis:
    """Each plane has a run of whole copies of an instruction's axis."""
    return Axis.of(*axis.covering(-(-extent // planes)).digits, Digit(planes, unit_step))


def registers_of(operand: OperandLayout, down: Any, along: Any) -> list[tuple[Any, Any]]:
    """Those of a share that make up one of an instruction's operands, in its order."""
    rows, columns = operand.rows, operand.columns
    return [
        (
            down * rows.registers + rows.steps.index(i),
            along * columns.registers + columns.steps.index(j),
        )
        for i, j in operand.cells
    ]


def held_operand(
    share: Share, unit: Any, operand: OperandLayout, down: Any, along: Any
) -> list[Any]:
    """Its elements, with zeros past the end of K."""
    depth, axis = share.shape[1], share.layout[1]
    places = registers_of(operand, down, along)
    if axis.size == depth:
        return [share[place] for place in places]
    return [
        maths.select(axis.start(unit) + axis.step(place[1]) < depth, share[place], share.dtype(0))
        for place in places
    ]
