"""Small matrices, which one unit holds in its registers as a line for each row."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

from cubelet.errors import CompileError
from cubelet.lang import dtypes
from cubelet.lang.maths import select
from cubelet.lang.values import (
    DType,
    Line,
    NumberSequence,
    TileOperand,
    describe,
    guarded_repr,
    is_numeric,
    line,
    resolved,
    widened,
)

MOST_SOLVED_ROWS = 4


def _elementwise(operation: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    """A method and its reflection. As in NumPy, a number or a line meets every row."""

    def both(a: Any, b: Any) -> Any:
        matrices = [x for x in (a, b) if isinstance(x, Matrix)]
        if (
            len(matrices) + sum(is_numeric(x) and not isinstance(x, TileOperand) for x in (a, b))
            < 2
        ):
            return NotImplemented
        if matrices[0].shape != matrices[-1].shape:
            raise CompileError(f"{a!r} and {b!r} differ in shape")
        rows = (x.rows if isinstance(x, Matrix) else [x] * len(matrices[0]) for x in (a, b))
        return Matrix(tuple(map(operation, *rows)))

    return both, lambda self, other: both(other, self)


@dataclass(frozen=True, eq=False, repr=False)
class Matrix(NumberSequence):
    """Made by `cl.matrix`. Like a line it is a value, so `m[i, j] = x` gives `m` a new one."""

    rows: tuple[Line, ...]

    __array_ufunc__ = None  # so that NumPy's scalars leave an operator to us

    @staticmethod
    def of(rows: Iterable[Iterable[Any]]) -> Matrix:
        """In the common type of all the numbers."""
        items = [list(row) for row in rows]
        if len(lengths := {len(row) for row in items}) > 1:
            raise CompileError(f"the rows of a matrix differ in length: {sorted(lengths)}")
        lanes, width = line([x for row in items for x in row]), len(items[0])
        return Matrix(tuple(lanes[start : start + width] for start in range(0, len(lanes), width)))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.rows[0])

    @property
    def dtype(self) -> DType:
        return self.rows[0].dtype

    @property
    def T(self) -> Matrix:  # noqa: N802
        return Matrix(tuple(map(Line, zip(*self.rows, strict=True))))

    def astype(self, kind: Any) -> Matrix:
        return self._each_row(dtypes.dtype(kind))

    def trace(self) -> Any:
        return line([self[n, n] for n in range(min(self.shape))]).sum()

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Line]:
        return iter(self.rows)

    def __getitem__(self, key: Any) -> Any:
        row, column = self._pair(key)
        if isinstance(row, slice):
            rows = [x[column] for x in self.rows[row]]
            return Matrix(tuple(rows)) if rows and isinstance(column, slice) else line(rows)
        return line([lanes[row] for lanes in self.T])[column]

    def replace(self, key: Any, value: Any) -> Matrix:
        """A copy with one element, row or column changed."""
        row, column = self._pair(key)
        if isinstance(row, slice) and row == slice(None) and not isinstance(column, slice):
            return self.T.replace(column, value).T
        if isinstance(row, slice) or (isinstance(column, slice) and column != slice(None)):
            raise CompileError("assign to an element of a matrix, or to a whole row or column")
        if isinstance(column, slice):
            value = line(value) if isinstance(value, (tuple, list)) else value
            changed = select(True, self.dtype(value), self.rows[0])  # which checks its width
        else:
            changed = self[row].replace(column, value)
        return Matrix(tuple(x.replace(row, y) for x, y in zip(self.T, changed, strict=True))).T

    def _pair(self, key: Any) -> tuple[Any, Any]:
        entries = key if isinstance(key, tuple) else (key, slice(None))
        if len(entries) != 2:
            raise CompileError(f"{self!r} takes one index or two")
        return resolved(entries[0]), resolved(entries[1])

    def _each_row(self, function: Callable[[Line], Line]) -> Matrix:
        return Matrix(tuple(map(function, self.rows)))

    __add__, __radd__ = _elementwise(operator.add)
    __sub__, __rsub__ = _elementwise(operator.sub)
    __mul__, __rmul__ = _elementwise(operator.mul)
    __truediv__, __rtruediv__ = _elementwise(operator.truediv)

    def __neg__(self) -> Matrix:
        return self._each_row(operator.neg)

    def __abs__(self) -> Matrix:
        return self._each_row(abs)

    def __matmul__(self, other: Any) -> Any:
        if not isinstance(other, (Line, Matrix)):
            return NotImplemented
        _require_inner(self, self.shape[1], other)
        if isinstance(other, Line):
            return line([row @ other for row in self.rows])
        return self._each_row(other.__rmatmul__)

    def __rmatmul__(self, other: Any) -> Any:
        if not isinstance(other, Line):
            return NotImplemented
        _require_inner(other, len(other), self)
        return line([other @ column for column in self.T])

    def _refuse_truth(self, *_: object) -> NoReturn:
        raise CompileError(
            "matrices do not compare, and are neither true nor false; use their rows"
        )

    __bool__ = _refuse_truth

    def __eq__(self, other: object) -> bool:
        return other is not None and self._refuse_truth()

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return guarded_repr(f"a {self.shape[0]} x {self.shape[1]} matrix of {self.dtype.name}")


def _require_inner(left: Any, columns: int, right: Any) -> None:
    if columns != len(right):
        raise CompileError(f"`@` cannot multiply {left!r} by {right!r}")


def _square(value: Any, name: str) -> Matrix:
    """In at least 32 bits."""
    if not isinstance(value, Matrix):
        raise CompileError(f"cl.{name} takes a cl.matrix(...), not {describe(value)}")
    if len(set(value.shape)) > 1 or len(value) > MOST_SOLVED_ROWS:
        most = f"{MOST_SOLVED_ROWS} x {MOST_SOLVED_ROWS}"
        raise CompileError(f"cl.{name} takes a square matrix of up to {most}, not {value!r}")
    return value._each_row(widened)


def det(matrix: Matrix) -> Any:
    """The determinant. It divides nothing, so that of integers is exact."""
    return _expanded([list(row) for row in _square(matrix, "det")])


def _expanded(rows: list[list[Any]]) -> Any:
    """Along the first row. Minors that come twice are merged by value numbering."""
    if len(rows) == 1:
        return rows[0][0]
    terms = (
        x * _expanded([row[:n] + row[n + 1 :] for row in rows[1:]]) for n, x in enumerate(rows[0])
    )
    return reduce(lambda later, term: term - later, reversed(list(terms)))


def inverse(matrix: Matrix) -> Matrix:
    """That of a singular matrix has infinities, NaN or huge numbers.

    Elimination with pivoting costs about what cofactors would, and has no determinant to overflow.
    """
    matrix = _square(matrix, "inverse") / 1
    size = len(matrix)
    rows = [line(*row, *(int(n == k) for k in range(size))) for n, row in enumerate(matrix)]
    for column in range(size):
        for below in range(column + 1, size):
            upper, lower = rows[column], rows[below]
            swaps = abs(lower[column]) > abs(upper[column])
            rows[column], rows[below] = select(swaps, lower, upper), select(swaps, upper, lower)
        pivot = rows[column] * (1 / rows[column][column])
        rows = [pivot if n == column else row - row[column] * pivot for n, row in enumerate(rows)]
    return Matrix(tuple(row[size:] for row in rows))
