"""The part of a tensor that a tile is loaded from or stored to."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.layouts import Layout
from cubelet.lang import atomics, maths, tracing
from cubelet.lang.dtypes import u32
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import Line, Value, is_run_time, line
from cubelet.passes.alignment import Factors
from cubelet.passes.tiles import shares
from cubelet.passes.tiles.control import all_of, both_branches, when
from cubelet.passes.tiles.shares import LINE_BYTES, Cell, Share
from cubelet.passes.tiles.team import Team


def lanes(value: Any) -> list[Value]:
    return list(value.lanes) if isinstance(value, Line) else [value]


def as_element(values: Sequence[Any]) -> Any:
    return line(*values) if len(values) > 1 else values[0]


@dataclass(frozen=True, eq=False)
class Window:
    buffer: ir.Buffer
    shape: tuple[int, ...]
    pad: Value  # of a load
    is_valid: Value
    offset: Value  # of the tensor's first element
    corner: list[Value]
    extents: list[Value]  # of the tensor
    strides: list[Value]

    @classmethod
    def of(cls, op: ir.Op, operands: Sequence[ir.Value] = ()) -> Window:
        shape = (op.result if op.opcode is opcodes.TILE_LOAD else op.operands[0]).shape
        pad, is_valid, offset, *rest = map(Value.of, operands or op.operands)
        parts = (rest[n : n + len(shape)] for n in range(0, len(rest), len(shape)))
        return cls(op.buffer, shape, pad, is_valid, offset, *parts)

    @property
    def pads_with_zeros(self) -> bool:
        return isinstance(self.pad.ir, ir.Constant) and not self.pad.ir.bits

    def is_contiguous(self, axis: int) -> bool:
        return not is_run_time(self.strides[axis]) and int(self.strides[axis]) == 1

    @property
    def fastest(self) -> int:
        """The axis along which neighbours are likeliest to be near."""
        axes = range(len(self.shape))
        return max(axes, key=lambda n: (self.shape[n] > 1, self.is_contiguous(n), n))

    def widest(self, factors: Factors, target: ir.Target) -> int:
        """How many elements one aligned access can move. Lanes of a vector need no lines."""
        axis, size = self.fastest, self.buffer.element.bytes
        if target.vector_bytes or not self.is_contiguous(axis):
            return 1
        others = [self.offset, *(x for n, x in enumerate(self.strides) if n != axis)]
        most = max(min(LINE_BYTES, self.buffer.alignment) // size, 1)
        return math.gcd(most, self.shape[axis], *(factors.of(x.ir) for x in others))

    def width_in(self, layout: Layout) -> int:
        axis, most = self.fastest, max(LINE_BYTES // self.buffer.element.bytes, 1)
        most = math.gcd(most, layout[axis].neighbours, self.shape[axis])
        return most if self.is_contiguous(axis) else 1

    def element(self, coordinates: Sequence[Any], is_wanted: Any, width: int = 1) -> Tensor:
        with tracing.may_wrap():  # where it is not wanted
            offset = sum(map(lambda x, n: x * n, self.corner, self.strides), self.offset)
            offset = sum(map(lambda x, n: x * n, coordinates, self.strides), offset)
        return Tensor(self.buffer, (), (), offset, is_wanted, width * (width > 1))

    def room(self) -> list[Any]:
        """Along each axis, how far the tensor goes from the corner."""
        with tracing.may_wrap():  # where it is not valid
            return [extent - x for extent, x in zip(self.extents, self.corner, strict=True)]

    def lines(
        self,
        layout: Layout,
        width: int,
        cells: Callable[..., Iterator[Cell]],
        has_fast_path: bool,
        cut_cells: Callable[..., Iterator[Cell]] | None = None,
    ) -> Iterator[tuple[Cell, list[Tensor], Any]]:
        """Builds loops over a unit's lines. Each comes with the accesses that cover it.

        A line that the tensor's edge cuts comes twice: whole but masked, and then lane by lane. The
        third item is true on that first visit. `cut_cells` builds the loop of the second.
        """
        axis, room = self.fastest, self.room()
        fits = all_of(self.is_valid, *(x >= n for x, n in zip(room, self.shape, strict=True)))

        def is_inside(cell: Cell, lane: int) -> Any:
            at = cell.moved(axis, lane).coordinates
            in_tile = shares.is_within(layout, self.shape, at)
            return all_of(in_tile, self.is_valid, *(x < n for x, n in zip(at, room, strict=True)))

        extent = self.extents[axis].ir
        may_cut = (extent.multiple_of if isinstance(extent, ir.Param) else 1) % width != 0

        def is_cut(cell: Cell) -> Any:
            return may_cut and is_inside(cell, 0) & ~is_inside(cell, width - 1)

        for is_whole in both_branches(has_fast_path and fits):
            for cell in cells(layout, axis, width):
                in_tile = shares.is_within(layout, self.shape, cell.coordinates)
                is_wanted = in_tile if is_whole else is_inside(cell, width - 1)
                access = self.element(cell.coordinates, is_wanted, width)
                yield cell, [access], not is_whole and is_cut(cell)
            if is_whole or not may_cut:
                continue
            with when((room[axis] < self.shape[axis]) & (room[axis] % width != 0)):
                for cell in (cut_cells or cells)(layout, axis, width):
                    with when(is_cut(cell)):
                        places = [cell.moved(axis, lane).coordinates for lane in range(width)]
                        masks = [is_inside(cell, lane) for lane in range(width)]
                        yield cell, list(map(self.element, places, masks)), False

    def read(self, accesses: list[Tensor]) -> list[Value]:
        return [x for at in accesses for x in lanes(maths.select(at.is_valid, at[()], self.pad))]


class PendingLoad:
    """A load in two steps. Between them, narrow elements stay packed in words.

    Apart, each would take a register, and taking them apart waits for the load.
    """

    def __init__(self, team: Team, window: Window, share: Share) -> None:
        self._team, self._share, self._axis = team, share, window.fastest
        self._width, element = window.width_in(share.layout), share.dtype.element
        is_narrow = element.width in (8, 16) and element is not ir.types.BOOL
        packs = is_narrow and team.unrolls(share.layout)
        self._words = self._width * element.bytes // u32.itemsize if packs else 0  # of a line
        self._held = team.share(share.shape, share.layout, u32.element) if self._words else share

    def start(self, window: Window) -> None:
        team, layout = self._team, self._share.layout
        has_fast_path = bool(team.target.vector_bytes)
        for cell, accesses, _ in window.lines(layout, self._width, team.cells, has_fast_path):
            values = window.read(accesses)
            values = lanes(maths.bitcast(line(*values), u32)) if self._words else values
            self._held.set_line(cell, self._axis, values)

    def finish(self) -> Share:
        share, axis = self._share, self._axis
        for cell in self._team.cells(share.layout, axis, self._width) if self._words else ():
            words = line(*self._held.line(cell, axis, self._words))
            share.set_line(cell, axis, lanes(maths.bitcast(words, share.dtype)))
        return share


def load(team: Team, window: Window, share: Share) -> None:
    arrival = PendingLoad(team, window, share)
    arrival.start(window)
    arrival.finish()


def store(team: Team, window: Window, share: Share, adds: bool = False) -> None:
    width = 1 if adds else window.width_in(share.layout)
    has_fast_path = bool(team.target.vector_bytes)
    with when(team.is_first_holder(share.layout)):
        for cell, accesses, _ in window.lines(share.layout, width, team.cells, has_fast_path):
            values, count = share.line(cell, window.fastest, width), width // len(accesses)
            for n, access in enumerate(accesses):
                value = as_element(values[n * count : (n + 1) * count])
                if adds:
                    atomics.atomic_add(access, (), value)
                else:
                    access[()] = value
