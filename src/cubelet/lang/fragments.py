"""Portable matrices that a plane holds between its units.

They use the target's matrix instruction for their types, if it has one. Otherwise each lane keeps
whole rows of A and whole columns of B, for those sums that it has, and multiplies alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import matrix_units
from cubelet.ir.matrix_units import Axis, MatrixInstruction
from cubelet.lang import dtypes, tracing
from cubelet.lang.functions import compile_time_int, func
from cubelet.lang.hardware.mma import mma, require_whole_planes
from cubelet.lang.maths import select
from cubelet.lang.memory import local, shared, sync_plane
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import CUBE_DIM, PLANE_DIM, PLANE_POS, UNIT_POS_PLANE
from cubelet.lang.values import DType

Shape = tuple[int, int, int]
Role = Literal["a", "b", "accumulator"]

_ROLES = {"a": (0, 2), "b": (2, 1), "accumulator": (0, 1)}  # their axes, among M, N and K
_LARGEST_SIDE = 256


def _instructions(operand: DType) -> list[MatrixInstruction]:
    available = tracing.in_kernel().target.matrix_instructions
    return [x for x in available if x.a.element is operand.element and x.combine != "xor"]


@cache
def _plain_axes(plane_dim: int) -> tuple[Axis, Axis]:
    columns = min(plane_dim, 8)
    rows = Axis(plane_dim // columns, lambda lane: lane // columns, (0,))
    return rows, Axis(columns, lambda lane: lane % columns, (0,))


def _sum_axes(target: ir.Target) -> tuple[Axis, Axis]:
    """Whatever a target's instructions multiply, they spread their sums alike."""
    if not target.matrix_instructions:
        return _plain_axes(target.plane_dim)
    sums = target.matrix_instructions[0].c
    return sums.rows, sums.columns


def _repeated(axis: Axis, size: int) -> Axis:
    """As many copies of `axis` as cover `size`."""
    steps = [first + step for first in range(0, size, axis.size) for step in axis.steps]
    return Axis(size + -size % axis.size, axis.start, tuple(steps))


class Fragment:
    """One operand of `accumulator += a @ b`, where `shape` is that product's (M, N, K).

    The whole plane must take part in every call.
    """

    def __init__(self, role: Role, shape: Shape, dtype: Any, *, fill: Any = None) -> None:
        require_whole_planes("a fragment")
        if role not in _ROLES or len(shape) != 3:
            raise CompileError(f"a fragment takes a role among {list(_ROLES)}, then (M, N, K)")
        self.role, self.dtype = role, dtypes.dtype(dtype)
        self.shape = tuple(
            compile_time_int(n, "a fragment's side", 1, _LARGEST_SIDE) for n in shape
        )
        self._sizes = [self.shape[axis] for axis in _ROLES[role]]
        rows, columns = _sum_axes(tracing.current().target)
        depth = Axis(1, matrix_units.origin, (0,))
        axes = {"a": (rows, depth), "b": (depth, columns), "accumulator": (rows, columns)}[role]
        if role != "accumulator" and (instructions := _instructions(self.dtype)):
            layout = getattr(instructions[0], role)
            axes = layout.rows, layout.columns
        self._axes = tuple(map(_repeated, axes, self._sizes))
        self._registers = local([len(axis.steps) for axis in self._axes], self.dtype)
        if fill is not None:
            self.fill(fill)

    def fill(self, value: Any) -> None:
        self._assign(lambda register, row, column: value)

    def load(self, source: Tensor, *, pad: bool = False) -> None:
        """From the corner of a matrix. With `pad`, what is past its edges is 0."""
        self._require_matrix(source)
        self._assign(lambda _, *at: source.get(at) if pad else _load_if(self._has(*at), source, at))

    def store(self, destination: Tensor, *, clip: bool = False) -> None:
        """To the corner of a matrix. With `clip`, what is past its edges is dropped."""
        self._require_matrix(destination)
        for register, row, column in self._cells():
            is_wanted = self._has(row, column)
            if clip:
                is_wanted &= (row < destination.shape[0]) & (column < destination.shape[1])
            _store_if(is_wanted, destination, (row, column), self._registers[register])

    def apply(self, function: Callable[[Any, Any, Any], Any]) -> None:
        """Replaces each element by `function(element, row, column)`."""
        self._assign(lambda register, *at: function(self._registers[register], *at))

    def cast(self, dtype: Any, role: Role | None = None, shape: Shape | None = None) -> Fragment:
        """The same matrix in another type, or as another operand of another product."""
        m, n, k = shape or self.shape
        result = Fragment(role or self.role, (m, n, k), dtype)
        if result._sizes != self._sizes:
            raise CompileError(f"{self!r} has other sides than {result!r}")
        if result._axes == self._axes:
            result._assign(lambda register, row, column: self._registers[register])
        else:
            scratch = shared((CUBE_DIM // PLANE_DIM, *self._sizes), result.dtype)[PLANE_POS]
            sync_plane()
            self.store(scratch)
            sync_plane()
            result.load(scratch)
        return result

    def multiply(self, a: Fragment, b: Fragment) -> None:
        """Adds `a @ b` to this accumulator."""
        if (self.role, a.role, b.role) != ("accumulator", "a", "b"):
            raise CompileError("a product is accumulator.multiply(a, b), in those roles")
        if (a._sizes, b._sizes) != ([self.shape[0], a.shape[2]], [a.shape[2], self.shape[1]]):
            raise CompileError(f"{self!r} cannot take the product of {a!r} and {b!r}")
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

    def _multiply_by(self, instruction: MatrixInstruction, a: Fragment, b: Fragment) -> None:
        (m, n, k), (rows, columns) = instruction.shape, self._sizes
        is_direct = instruction.c.element is self.dtype.element
        for row, column in itertools.product(range(0, rows, m), range(0, columns, n)):
            places = self._places(instruction.c, row, column)
            sums = [self._registers[place] if is_direct else 0 for place in places]
            for first in range(0, a.shape[2], k):
                left = [a._registers[place] for place in a._places(instruction.a, row, first)]
                right = [b._registers[place] for place in b._places(instruction.b, first, column)]
                sums = mma(instruction, left, right, sums)
            for place, total in zip(places, sums, strict=True):
                self._registers[place] = total if is_direct else self._registers[place] + total

    def _places(self, layout: matrix_units.Operand, row: int, column: int) -> list[tuple[int, int]]:
        """The registers of the block that starts there, in an instruction's order."""
        rows, columns = (axis.steps for axis in self._axes)
        return [(rows.index(row + i), columns.index(column + j)) for i, j in layout.cells]

    def _cells(self) -> Iterator[tuple[tuple[int, int], Any, Any]]:
        """Each of this lane's registers, with its row and column."""
        rows, columns = ([x.start(UNIT_POS_PLANE) + step for step in x.steps] for x in self._axes)
        for (i, row), (j, column) in itertools.product(enumerate(rows), enumerate(columns)):
            yield (i, j), row, column

    def _has(self, row: Any, column: Any) -> Any:
        """False in the padding up to whole instructions."""
        is_inside = True
        for position, size, axis in zip((row, column), self._sizes, self._axes, strict=True):
            is_inside &= size == axis.size or position < size
        return is_inside

    def _assign(self, value_of: Callable[[tuple[int, int], Any, Any], Any]) -> None:
        """The padding stays 0, so that it adds nothing to a product."""
        for register, row, column in self._cells():
            value = self.dtype(value_of(register, row, column))
            self._registers[register] = select(self._has(row, column), value, self.dtype(0))

    def _require_matrix(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or tensor.ndim != 2 or tensor.line_width:
            raise CompileError(f"{self!r} moves to and from a matrix of scalars, not {tensor!r}")

    def __repr__(self) -> str:
        return f"the {self._sizes[0]}x{self._sizes[1]} {self.dtype.name} fragment `{self.role}`"


@func
def _load_if(condition: Any, tensor: Tensor, index: Any) -> Any:
    return tensor[index] if condition else tensor.dtype(0)


@func
def _store_if(condition: Any, tensor: Tensor, index: Any, value: Any) -> None:
    if condition:
        tensor[index] = value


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
