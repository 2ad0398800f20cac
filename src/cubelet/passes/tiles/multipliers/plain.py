"""Plain multiply-adds, on blocks of sums that stay in registers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.ir.layouts import Axis, Digit, Layout
from cubelet.lang.memory import shared
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import DType
from cubelet.passes.tiles import shares
from cubelet.passes.tiles.control import counted_loop
from cubelet.passes.tiles.multipliers.parts import Multiplier, Product
from cubelet.passes.tiles.shares import LINE_BYTES, Share
from cubelet.passes.tiles.team import Team
from cubelet.passes.tiles.windows import lanes

_BLOCK = 8, 16  # of a unit's registers
_DEPTH_UNROLLED = 4
_WIDEST_LINE = 4
_MOST_LANES_FOR_A_COLUMN = 8  # of a vector. Idle ones cost less than gathering from several rows.


class PaddedForm(NamedTuple):
    """Its rows are an odd number of `pitch_unit` bytes apart, so that a column has no conflicts."""

    shape: tuple[int, ...]
    contiguous_axis: int
    element: ir.ScalarType
    pitch_unit: int

    @property
    def stored_shape(self) -> tuple[int, ...]:
        others = (n for axis, n in enumerate(self.shape) if axis != self.contiguous_axis)
        length, unit = self.shape[self.contiguous_axis], self.pitch_unit // self.element.bytes
        return *others, (-(-length // unit) | 1) * unit if length > unit else length

    @property
    def bytes(self) -> int:
        return math.prod(self.stored_shape) * self.element.bytes

    def stored(self, is_transposed: bool) -> PaddedForm:
        turned = self._replace(shape=self.shape[::-1], contiguous_axis=1 - self.contiguous_axis)
        return turned if is_transposed else self

    def allocate(self, stages: int) -> PaddedStage:
        memory = shared((stages, *self.stored_shape), DType.of(self.element), align=self.pitch_unit)
        return PaddedStage(self, memory)


@dataclass(frozen=True, eq=False)
class PaddedStage:
    form: PaddedForm
    memory: Tensor

    @property
    def buffer(self) -> ir.Buffer:
        return self.memory.buffer

    def __getitem__(self, number: Any) -> PaddedStage:
        return PaddedStage(self.form, self.memory[number])

    def viewed(self, form: PaddedForm) -> PaddedStage:
        return PaddedStage(form, self.memory)

    def element(self, coordinates: Sequence[Any], width: int = 1) -> Any:
        others = list(coordinates)
        position = others.pop(self.form.contiguous_axis)
        row = self.memory[(*others, ...)]
        return (row.windows(width) if width > 1 else row)[position, ...]

    def matrix(self, top: Any, left: Any) -> Tensor:
        """A view with that corner, whose far edges are not kept track of."""
        matrix = self.memory if self.form.contiguous_axis else self.memory.T
        return replace(matrix, offset=matrix[top, left, ...].offset)

    def publish(self) -> None:
        pass


class PlainMultiplier(Multiplier):
    def __init__(self, product: Product, units: int, target: ir.Target) -> None:
        self.product, self._target = product, target
        self._is_vector = bool(target.vector_bytes)
        narrow = product.operands[0]
        is_kept = narrow.is_float and not (narrow.is_storage or target.is_shader or self._is_vector)
        self._staged = narrow if is_kept or narrow is ir.types.TF32 else product.sums
        self._line = 1 if self._is_vector else min(LINE_BYTES // self._staged.bytes, _WIDEST_LINE)
        self.layout = self._layout(1 << units.bit_length() - 1)

    def _layout(self, units: int) -> Layout:
        """Square blocks read the least. On vector registers, lanes are neighbours in a row."""
        batch, rows, columns = self.product[:3]
        run = math.gcd(self._line, columns, _ceiling(max(rows * columns // units, 1)))
        square = _ceiling(max(math.isqrt(units * columns // rows), 1))
        wanted = self._target.plane_dim if self._is_vector else square
        widest = _ceiling(columns // run)
        if self._is_vector and _MOST_LANES_FOR_A_COLUMN * widest >= wanted:
            widest = max(widest, wanted)
        down = min(units // min(wanted, units, widest), _ceiling(rows))
        across = min(units // down, widest)
        row_run = 1 if self.product.are_k_major[0] else math.gcd(self._line, -(-rows // down))
        batches = (Digit(min(units // (down * across), _ceiling(n)), down * across) for n in batch)
        return (
            *(Axis.of(digit).covering(n) for digit, n in zip(batches, batch, strict=True)),
            Axis.of(Digit(row_run), Digit(down, across)).covering(rows),
            Axis.of(Digit(run), Digit(across, 1)).covering(columns),
        )

    def form(self, operand: int, depth: int) -> PaddedForm:
        *batch, rows, columns = (axis.size for axis in self.layout)
        shape = (*batch, depth, columns) if operand else (*batch, rows, depth)
        is_turned = operand == 0 and not self.product.are_k_major[0]
        unit = self._target.cache_line_bytes if self._is_vector else LINE_BYTES
        return PaddedForm(shape, len(shape) - 1 - is_turned, self._staged, unit)

    @property
    def _block(self) -> tuple[int, int]:
        if not self._is_vector:
            return _BLOCK
        target = self._target
        per_row = -(-target.plane_dim * self.product.sums.bytes // target.vector_bytes)
        return max((target.vector_registers - 2) // per_row - 1, 1), 1

    def multiply(
        self, team: Team, a: PaddedStage, b: PaddedStage, sums: Share | None, result: Share
    ) -> None:
        unrolls, (height, width) = team.unrolls(self.layout), self._block
        for batch in shares.cells(self.layout[:-2], team.unit, unrolls):
            for columns in _blocks(self.layout[-1].registers, width, unrolls):
                for rows in _blocks(self.layout[-2].registers, height, unrolls):
                    places = [(*batch.registers, i, j) for i in rows for j in columns]
                    totals = [result.dtype(0) if sums is None else sums[at] for at in places]
                    self._add_products(team, a, b, batch.coordinates, rows, columns, totals)
                    for at, total in zip(places, totals, strict=True):
                        result[at] = total

    def _add_products(
        self,
        team: Team,
        a: PaddedStage,
        b: PaddedStage,
        batch: Sequence[Any],
        rows: list[Any],
        columns: list[Any],
        totals: list[Any],
    ) -> None:
        down, across = self.layout[-2:]
        ys = [down.start(team.unit) + down.step(register) for register in rows]
        xs = [across.start(team.unit) + across.step(register) for register in columns]
        depth, wide = a.form.shape[-1], DType.of(self.product.sums)
        steps = math.gcd(depth, _DEPTH_UNROLLED if self._is_vector else self._line)
        run, row_run = (math.gcd(self._line, axis.neighbours) for axis in (across, down))

        def read(stage: PaddedStage, width: int, *at: Any) -> list[Any]:
            return list(map(wide, lanes(stage.element((*batch, *at), width)[()])))

        for number in counted_loop(depth // steps, False, totals):
            first, is_along_k = number * steps, self.product.are_k_major[0] and not self._is_vector
            lines = [read(a, steps, y, first) for y in ys] if is_along_k else []
            for step in range(steps):
                right = [value for x in xs[::run] for value in read(b, run, first + step, x)]
                # Each is read as it is needed, since vector registers are few.
                left: Any = (x for y in ys[::row_run] for x in read(a, row_run, y, first + step))
                for i, x in enumerate([line[step] for line in lines] or left):
                    for j, y in enumerate(right, i * len(right)):
                        totals[j] = totals[j] + x * y


def _ceiling(number: int) -> int:
    """The least power of two that is no less."""
    return 1 << (number - 1).bit_length()


def _blocks(count: int, most: int, unrolls: bool) -> Iterator[list[Any]]:
    """Builds a loop over registers, `most` at a time. What is left comes after it."""
    for block in counted_loop(count // most, unrolls):
        yield [block * most + n for n in range(most)]
    if count % most:
        yield list(range(count - count % most, count))
