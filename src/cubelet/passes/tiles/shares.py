"""A unit's share of a tile, and the layouts that suit memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.ir.layouts import Axis, Digit, Layout
from cubelet.lang.dtypes import u32
from cubelet.lang.maths import bitcast
from cubelet.lang.memory import local
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import DType, Value, line
from cubelet.passes.tiles.control import all_of, counted_loop

LINE_BYTES = 16  # of the widest access
MOST_UNROLLED_REGISTERS = 256


def register_count(layout: Layout) -> int:
    return math.prod(axis.registers for axis in layout)


def blocked_layout(
    shape: Sequence[int], units: int, fastest: int = -1, width: int = 1, across: int | None = None
) -> Layout:
    """Units hold lines of `width` along the fastest axis, and lie along that one, or `across`."""
    fastest %= len(shape)
    first = fastest if across is None else across
    axes, step, left = {}, 1, 1 << units.bit_length() - 1
    for axis in sorted(range(len(shape)), key=lambda n: (n != first, -n)):
        run = width if axis == fastest else 1
        size = min(left, 1 << (-(-shape[axis] // run) - 1).bit_length())
        axes[axis] = Axis.of(Digit(run), Digit(size, step)).covering(shape[axis])
        step, left = step * size, left // size
    return tuple(axes[axis] for axis in range(len(shape)))


def contiguous_per_plane(axis: Axis, plane_dim: int) -> int:
    """How many neighbouring positions a plane has, among its units' first few registers."""
    count = axis.neighbours
    for digit in axis.digits[count > 1 :]:
        if not 0 < digit.unit_step < plane_dim:
            break
        count *= min(digit.size, plane_dim // digit.unit_step)
    return count


def replicated(shape: Sequence[int]) -> Layout:
    return tuple(Axis().covering(extent) for extent in shape)


def projected(layout: Layout, axes: Sequence[int | None]) -> Layout:
    """That of an operand whose axes run along those of `layout`."""
    return tuple(Axis() if axis is None else layout[axis] for axis in axes)


def with_axis(layout: Layout, number: int, axis: Axis) -> Layout:
    return (*layout[:number], axis, *layout[number + 1 :])


def with_contiguous_registers(layout: Layout, number: int) -> Layout:
    """With each unit's positions along one axis side by side, so that it can take them in order."""
    axis = layout[number]
    of_units = (digit for digit in axis.digits if digit.unit_step)
    return with_axis(layout, number, Axis.of(Digit(axis.registers), *of_units))


class Cell(NamedTuple):
    """One of a unit's elements, or the first of a line of them."""

    registers: tuple[Any, ...]  # along each axis
    coordinates: tuple[Any, ...]

    def moved(self, axis: int, lane: int) -> Cell:
        return Cell(*(tuple(x + lane * (n == axis) for n, x in enumerate(xs)) for xs in self))


def cells(
    layout: Layout,
    unit: Any,
    unrolls: bool,
    along: int = -1,
    width: int = 1,
    spells_out: bool = False,
) -> Iterator[Cell]:
    """Builds a loop over a unit's share, in lines of `width` along one axis.

    With `spells_out`, it is unrolled here, and not by the target's compiler.
    """
    starts = [axis.start(unit) for axis in layout]

    def nested(registers: tuple[Any, ...], coordinates: tuple[Any, ...]) -> Iterator[Cell]:
        if (number := len(registers)) == len(layout):
            yield Cell(registers, coordinates)
            return
        axis, run = layout[number], width if number == along % len(layout) else 1
        count = axis.registers // run
        for n in range(count) if spells_out else counted_loop(count, unrolls):
            position = starts[number] + axis.step(n * run)
            yield from nested((*registers, n * run), (*coordinates, position))

    return nested((), ())


def is_within(layout: Layout, shape: Sequence[int], coordinates: Sequence[Any]) -> Any:
    """False where a layout overhangs its tile."""
    sides = zip(layout, shape, coordinates, strict=True)
    return all_of(*(x < extent for axis, extent, x in sides if axis.size > extent))


@dataclass(frozen=True, eq=False)
class Share:
    """A tile in the units' local memory. Registers past its edges hold values of no meaning."""

    shape: tuple[int, ...]
    layout: Layout
    memory: Tensor
    is_interleaved: bool  # as group MMA has its sums: pairs of columns, from two rows in turn

    @classmethod
    def allocate(
        cls,
        shape: tuple[int, ...],
        layout: Layout,
        type: ir.ScalarType,
        interleaves: bool,
        name: str,
    ) -> Share:
        count = register_count(layout)
        memory = Tensor(ir.Buffer(ir.Space.LOCAL, type, name or "tile", count), (count,), (1,))
        is_even = len(layout) == 2 and not any(axis.registers % 2 for axis in layout)
        return cls(shape, layout, memory, interleaves and is_even)

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    def place(self, registers: Sequence[Any]) -> Any:
        if self.is_interleaved:
            (pair, row), (line, lane) = (divmod(register, 2) for register in registers)
            return (pair * self.layout[1].registers + 2 * line + row) * 2 + lane
        place = 0
        for axis, register in zip(self.layout, registers, strict=True):
            place = place * axis.registers + register
        return place

    def __getitem__(self, registers: Sequence[Any]) -> Value:
        return self.memory[self.place(registers)]  # type: ignore[no-any-return]

    def __setitem__(self, registers: Sequence[Any], value: Any) -> None:
        self.memory[self.place(registers)] = value

    def line(self, cell: Cell, axis: int, width: int) -> list[Value]:
        return [self[cell.moved(axis, lane).registers] for lane in range(width)]

    def set_line(self, cell: Cell, axis: int, values: Sequence[Any]) -> None:
        for lane, value in enumerate(values):
            self[cell.moved(axis, lane).registers] = value


@dataclass(frozen=True, eq=False)
class PackedShare(Share):
    """A copy of a share of 16-bit elements, two to a word, to be read at constant registers.

    One instruction rounds and packs a pair, but not if a loop hands the two on separately.
    """

    words: Tensor

    @classmethod
    def beside(cls, share: Share) -> PackedShare:
        words = local(len(share.memory) // 2, u32)
        return cls(share.shape, share.layout, share.memory, share.is_interleaved, words)

    def refresh(self) -> None:
        for n in counted_loop(len(self.words), unrolls=True):
            self.words[n] = bitcast(line(self.memory[2 * n], self.memory[2 * n + 1]), u32)

    def __getitem__(self, registers: Sequence[Any]) -> Value:
        number, lane = divmod(self.place(registers), 4)
        return bitcast(self.words.lines(2)[number], self.dtype)[lane]  # type: ignore[no-any-return]
