"""Fragments whose elements are ordinary registers, in a layout that is known.

They use the target's matrix instruction for their types, if it has one. Otherwise each lane keeps
whole rows of A and whole columns of B, for those sums that it has, and multiplies alone.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir.layouts import Axis, Digit
from cubelet.ir.matrix_units import MatrixInstruction, OperandLayout
from cubelet.lang import dtypes, tracing
from cubelet.lang.fragments.padding import PaddedFragment, Sides, store_if
from cubelet.lang.functions import func
from cubelet.lang.hardware.mma import mma
from cubelet.lang.memory import local
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import UNIT_POS_PLANE
from cubelet.lang.values import DType


def _instructions(operand: DType) -> list[MatrixInstruction]:
    available = tracing.in_kernel().target.matrix_instructions
    return [x for x in available if x.a.element is operand.element and x.combine != "xor"]


def _sum_axes(target: ir.Target) -> tuple[Axis, Axis]:
    """Whatever a target's instructions multiply, they spread their sums alike."""
    if not target.matrix_instructions:
        across = min(target.plane_dim, 8)
        return Axis.of(Digit(target.plane_dim // across, across)), Axis.of(Digit(across, 1))
    sums = target.matrix_instructions[0].c
    return sums.rows, sums.columns


class RegisterFragment(PaddedFragment):
    def __init__(self, role: str, sizes: Sides, dtype: DType) -> None:
        self.dtype, self._sizes = dtype, sizes
        rows, columns = _sum_axes(tracing.current().target)
        depth = Axis()
        axes = {"a": (rows, depth), "b": (depth, columns), "accumulator": (rows, columns)}[role]
        if role != "accumulator" and (instructions := _instructions(self.dtype)):
            layout = getattr(instructions[0], role)
            axes = layout.rows, layout.columns
        self._repeated, self._axes = axes, tuple(map(Axis.covering, axes, self._sizes))
        self._registers = local([axis.registers for axis in self._axes], self.dtype)

    def part(self, corner: Sides, sizes: Sides) -> RegisterFragment:
        """A view, which starts where the layout repeats."""
        part = copy.copy(self)
        part._sizes, part._axes = sizes, tuple(map(Axis.covering, self._repeated, sizes))
        top, left = (axis.steps.index(at) for axis, at in zip(self._axes, corner, strict=True))
        part._registers = self._registers[top:, left:]
        return part

    def fill(self, value: Any) -> None:
        self._assign(lambda register, row, column: value)

    def load(self, source: Tensor, pad: bool) -> None:
        self._assign(lambda _, *at: self._load_element(source, pad, at))

    def store(self, destination: Tensor, clip: bool) -> None:
        for register, row, column in self._cells():
            is_wanted = self._is_stored(destination, clip, row, column)
            store_if(is_wanted, destination, (row, column), self._registers[register])

    def apply(self, function: Callable[[Any, Any, Any], Any]) -> None:
        self._assign(lambda register, *at: function(self._registers[register], *at))

    def elements(self) -> list[tuple[Any, Any, Any]]:
        return [(row, column, self._registers[register]) for register, row, column in self._cells()]

    def take(self, other: object) -> bool:
        """Copies another matrix, if each lane has the same share of both."""
        if not isinstance(other, RegisterFragment) or other._axes != self._axes:
            return False
        self._assign(lambda register, row, column: other._registers[register])
        return True

    def multiply(self, a: RegisterFragment, b: RegisterFragment) -> None:
        instructions = [x for x in _instructions(a.dtype) if x.b.element is b.dtype.element]
        is_kept_whole = not _instructions(a.dtype) and not _instructions(b.dtype)
        if is_kept_whole and (a.dtype is b.dtype or a.dtype.bits == b.dtype.bits <= 8):
            _multiply_alone(self._registers, a._registers, b._registers)
        elif instructions:
            alike = [x for x in instructions if x.shape == instructions[0].shape]
            exact = (x for x in alike if x.c.element is self.dtype.element)
            self._multiply_by(next(exact, alike[0]), a, b)
        else:
            raise CompileError(f"fragments of {a.dtype.name} and {b.dtype.name} do not multiply")

    def _multiply_by(
        self, instruction: MatrixInstruction, a: RegisterFragment, b: RegisterFragment
    ) -> None:
        (m, n, k), (rows, columns) = instruction.shape, self._sizes
        is_direct = instruction.c.element is self.dtype.element
        for row, column in itertools.product(range(0, rows, m), range(0, columns, n)):
            places = self._places(instruction.c, row, column)
            sums = [self._registers[place] if is_direct else 0 for place in places]
            for first in range(0, a._sizes[1], k):
                left = [a._registers[place] for place in a._places(instruction.a, row, first)]
                right = [b._registers[place] for place in b._places(instruction.b, first, column)]
                sums = mma(instruction, left, right, sums)
            for place, total in zip(places, sums, strict=True):
                self._registers[place] = total if is_direct else self._registers[place] + total

    def _places(self, layout: OperandLayout, row: int, column: int) -> list[tuple[int, int]]:
        """The registers of the block that starts there, in an instruction's order."""
        rows, columns = (axis.steps for axis in self._axes)
        return [(rows.index(row + i), columns.index(column + j)) for i, j in layout.cells]

    def _cells(self) -> Iterator[tuple[tuple[int, int], Any, Any]]:
        """Each of this lane's registers, with its row and column."""
        rows, columns = ([x.start(UNIT_POS_PLANE) + step for step in x.steps] for x in self._axes)
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            yield (i, j), row, column

    def _is_padded(self, axis: int) -> bool:
        return self._sizes[axis] != self._axes[axis].size

    def _assign(self, value_of: Callable[[tuple[int, int], Any, Any], Any]) -> None:
        for register, row, column in self._cells():
            value = self.dtype(value_of(register, row, column))
            self._registers[register] = self._unless_padding((row, column), value)


@func
def _multiply_alone(sums: Tensor, a: Tensor, b: Tensor) -> None:
    rows, columns = ([*range(extent)] for extent in sums.shape)
    is_narrow = sums.dtype.is_float and sums.dtype.bits < 32
    wide = dtypes.f32 if is_narrow else sums.dtype
    totals = [[wide(sums[i, j]) for j in columns] for i in rows]
    for k in range(len(b)):
        for i in rows:
            totals[i] = [total + wide(a[i, k]) * wide(b[k, j]) for j, total in enumerate(totals[i])]
    for i in rows:
        for j in columns:
            sums[i, j] = totals[i][j]
