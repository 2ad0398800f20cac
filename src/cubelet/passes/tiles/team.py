"""The units that hold a kernel's tiles, and what every tile operation needs of them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.layouts import Layout, first_holder, holders
from cubelet.lang import tracing
from cubelet.lang.hardware import GROUP_DIM
from cubelet.lang.memory import shared
from cubelet.lang.planes import plane_broadcast
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import UNIT_POS
from cubelet.lang.values import DType, Value, resolved
from cubelet.passes.tiles import barriers, shares
from cubelet.passes.tiles.control import when
from cubelet.passes.tiles.notes import Notes
from cubelet.passes.tiles.shares import Cell, Share

SCRATCH = "scratch"  # all memory that is borrowed for one operation


class Team:
    """It is the cube's first `units`."""

    def __init__(self, units: int, scratch_bytes: int, has_groups: bool, notes: Notes) -> None:
        self.units, self.scratch_bytes, self.notes = units, scratch_bytes, notes
        self.target = tracing.current().target
        self.unit: Any = resolved(UNIT_POS)
        self._interleaves = has_groups
        self._is_short_of_registers = self._spells_out = False
        if has_groups:  # the broadcast shows the assembler that planes do not diverge
            self.group = plane_broadcast(self.unit // GROUP_DIM)
        self._loans = itertools.count(1)

    def next_group(self) -> Team:
        """The group that follows these units, and has given them most of its registers."""
        other = copy.copy(self)
        other.unit, other.units, other._is_short_of_registers = (
            self.unit - self.units,
            GROUP_DIM,
            True,
        )
        return other

    def spelling_out(self) -> Team:
        """The same units, whose `cells` builds no loops."""
        other = copy.copy(self)
        other._spells_out = True
        return other

    def note(self, text: str) -> None:
        self.notes.add(tracing.current().builder.locate(), text)

    def share(
        self, shape: tuple[int, ...], layout: Layout, type: ir.ScalarType, name: str = ""
    ) -> Share:
        return Share.allocate(shape, layout, type, self._interleaves, name)

    def unrolls(self, layout: Layout) -> bool:
        """Vector registers are too few to hold a share."""
        fits = shares.register_count(layout) <= shares.MOST_UNROLLED_REGISTERS
        return fits and not (self.target.vector_bytes or self._is_short_of_registers)

    def cells(self, layout: Layout, along: int = -1, width: int = 1) -> Iterator[Cell]:
        return shares.cells(layout, self.unit, self.unrolls(layout), along, width, self._spells_out)

    def is_first_holder(self, layout: Layout) -> Any:
        return holders(layout) == self.units or self.unit == first_holder(layout, self.unit)

    def call(self, function: ir.Function, *arguments: Value) -> list[Value]:
        region = tracing.current().builder.region
        return list(map(Value.of, function.inline(region, [x.ir for x in arguments])))

    def touch(self, reads: Iterable[Hashable] = (), writes: Iterable[Hashable] = ()) -> None:
        """Says what the code that follows does to memory. It gets a barrier if it needs one."""
        barriers.mark(reads, writes)

    def scratch(self, *arrays: tuple[Any, ir.ScalarType]) -> list[Tensor]:
        """For each (shape, type), shared memory that the next operation will use again."""
        tensors = [shared(shape, DType.of(type)) for shape, type in arrays]
        self.borrow([tensor.buffer for tensor in tensors])
        return tensors

    def borrow(self, buffers: Sequence[ir.Buffer]) -> None:
        loan = next(self._loans)
        for buffer in buffers:
            buffer.loan, buffer.name = loan, SCRATCH

    def uniform(self, value: Value) -> Value:
        """Unit 0's value, which drivers can see is the same for all."""
        (slot,) = self.scratch(((), value.ir.type))
        self.touch(writes=[SCRATCH])
        with when(self.unit == 0):
            slot[()] = value
        self.touch(reads=[SCRATCH])
        loaded: Value = slot[()]
        assert loaded.ir.op is not None
        assert loaded.ir.op.opcode is opcodes.LOAD
        loaded.ir.op.attributes["is_uniform"] = True
        return loaded
