"""An operand's early loads, for drivers that wait for a load wherever two branches join.

So each load is made whether it is wanted or not. Edges are dealt with once it has arrived.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from cubelet import ir
from cubelet.lang import maths
from cubelet.lang.dtypes import index, u32
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import Value, line
from cubelet.passes.tiles import shares, staging
from cubelet.passes.tiles.control import Variable
from cubelet.passes.tiles.multipliers.parts import Stage, StageForm
from cubelet.passes.tiles.shares import Cell
from cubelet.passes.tiles.team import Team
from cubelet.passes.tiles.windows import Window, lanes

_MOST_LINES = 16  # of a unit
_IS_VALID = 1  # among a load's operands. It is false until a step aims the load.


class StraightLoad:
    def __init__(self, team: Team, load: ir.Op, form: StageForm, width: int) -> None:
        self._team, self._load, self._axis = team.spelling_out(), load, Window.of(load).fastest
        self._width = math.gcd(width, form.shape[self._axis])
        self._layout = staging.line_layout(team, form, self._axis, self._width)
        # The operands that may change: of the load that is on its way, and of the next.
        self._operands: dict[int, Variable] = {}
        self._next: dict[int, Variable] = {}
        self._offsets = defaultdict[Any, Variable](lambda: Variable(index))  # of the next's lines
        count = self._width * load.result.type.bytes // u32.itemsize
        self._lines = defaultdict[Any, list[Variable]](
            lambda: [Variable(u32) for _ in range(count)]
        )

    @property
    def is_possible(self) -> bool:
        element, lines = self._load.result.type, shares.register_count(self._layout) // self._width
        is_plain = element.width == 8 * element.bytes and not element.is_complex
        return is_plain and self._width * element.bytes >= u32.itemsize and lines <= _MOST_LINES

    def begin(self) -> None:
        for n, operand in enumerate(self._load.operands):
            if operand.op or n == _IS_VALID:
                self._operands[n] = Variable(Value.of(operand).dtype)
                self._next[n] = Variable(Value.of(operand).dtype)

    def aim(self, load: ir.Op) -> None:
        """At the window of that copy of the load."""
        for n, variable in self._next.items():
            variable.value = Value.of(load.operands[n])

    def locate(self) -> None:
        """Finds where each line of the next load is."""

        def none(*_: Any) -> Iterator[Cell]:
            return iter(())

        window = self._window(self._next)
        for cell, (access,), _ in window.lines(
            self._layout, self._width, self._team.cells, False, none
        ):
            # Even an empty tensor has a first line, in memory that its driver provides.
            self._offsets[cell.registers].value = maths.select(access.is_valid, access.offset, 0)

    def start(self) -> None:
        width = self._width
        for n, variable in self._operands.items():
            variable.value = self._next[n].value
        for registers, offset in self._offsets.items():
            aligned = offset.value // width * width
            values = lanes(
                Tensor(self._load.buffer, (), (), aligned, True, width * (width > 1))[()]
            )
            words = lanes(maths.bitcast(line(*values), u32))
            for variable, word in zip(self._lines[registers], words, strict=True):
                variable.value = word

    def finish(self, stage: Stage) -> None:
        window = self._window(self._operands)

        def read(cell: Cell, access: Tensor) -> list[Value]:
            pads = lanes(maths.bitcast(line([window.pad] * self._width), u32))
            pairs = zip(self._lines[cell.registers], pads, strict=True)
            words = [maths.select(access.is_valid, word.value, pad) for word, pad in pairs]
            return lanes(maths.bitcast(line(words), window.pad.dtype))

        staging.from_window(self._team, window, stage, self._width, read_whole=read)

    def _window(self, variables: dict[int, Variable]) -> Window:
        operands = [*self._load.operands]
        for n, variable in variables.items():
            operands[n] = variable.value.ir
        return Window.of(self._load, operands)
