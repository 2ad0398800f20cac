"""Lines as the small vectors of geometry, and the making of small matrices."""

from typing import Any

import numpy as np

from cubelet.errors import CompileError
from cubelet.lang import maths
from cubelet.lang.functions import compile_time_int
from cubelet.lang.matrices import Matrix
from cubelet.lang.object_arrays import as_floats
from cubelet.lang.rows import MAX_LINE_WIDTH, Rows, shape_of
from cubelet.lang.values import Line, TileOperand, describe, is_run_time, line, widened


def vector(row: Any, length: int | None = None) -> Line:
    """A row of a tensor, or a sequence of numbers, as a line.

    A tensor argument's shape is not known at compile time, so its row needs the `length`.
    """
    if isinstance(row, Rows):
        return row._load_whole(_known_shape(row, length, "cl.vector(x[i], 3)", 1))  # type: ignore[no-any-return]
    if not isinstance(row, (Line, tuple, list, range, np.ndarray)):
        raise CompileError(
            f"cl.vector takes a row, not {describe(row)}; make a line of numbers with "
            "`cl.line(x, y, z)`"
        )
    made = line(*row)
    _require_shape(made, length)
    return made


def matrix(*rows: Any, shape: tuple[int, int] | None = None) -> Matrix:
    """A small matrix, from its rows, from one sequence of them, or from a tensor with two axes.

    A slice of a tensor argument needs its shape, as in `cl.matrix(x[i], (3, 3))`.
    """
    if rows and isinstance(rows[0], Rows) and len(rows[0].shape) != 1:
        given = rows[1] if len(rows) == 2 else rows[1:] or shape
        return rows[0]._load_whole(_known_shape(rows[0], given, "cl.matrix(x[i], (3, 3))", 2))  # type: ignore[no-any-return]
    if len(rows) == 1 and isinstance(rows[0], (Matrix, tuple, list, np.ndarray)):
        rows = tuple(rows[0])
    if not rows or not all(isinstance(x, (Line, Rows, tuple, list, np.ndarray)) for x in rows):
        raise CompileError("cl.matrix takes rows of numbers, as in `cl.matrix([[a, b], [c, d]])`")
    width = shape[1] if shape else None
    made = Matrix.of(vector(x, width) if isinstance(x, Rows) else x for x in rows)
    _require_shape(made, shape)
    return made


def _known_shape(view: Rows, given: Any, example: str, rank: int) -> tuple[int, ...]:
    if given is None and len(view.shape) == rank and any(map(is_run_time, view.shape)):
        raise CompileError(
            f"the shape of {view!r} is known only at run time; give it, as in `{example}`"
        )
    extents = view.shape if given is None else given if isinstance(given, tuple | list) else [given]
    if rank != len(extents) or rank != len(view.shape):
        axes = "one axis" if rank == 1 else "two axes"
        raise CompileError(f"this takes a slice and a shape with {axes}, as in `{example}`")
    return tuple(compile_time_int(n, "a vector's length", 1, MAX_LINE_WIDTH) for n in extents)


def _require_shape(made: Any, given: Any) -> None:
    wanted = tuple(given) if isinstance(given, tuple | list) else (given,)
    if given is not None and shape_of(made) != wanted:
        raise CompileError(f"expected shape {wanted}, got {made!r}")


def dot(a: Any, b: Any) -> Any:
    """In at least 32 bits."""
    if any(isinstance(x, TileOperand) for x in (a, b)):
        if any(isinstance(x, TileOperand) and len(x.shape) > 1 for x in (a, b)):
            raise CompileError("cl.dot takes two vectors; multiply matrices with `a @ b`")
    elif isinstance(a, Matrix | Rows) or isinstance(b, Matrix | Rows):
        return a @ b
    return (widened(a) * widened(b)).sum()


def norm(value: Any) -> Any:
    """The Euclidean length of a line."""
    value = vector(value) if isinstance(value, Rows) else value
    value = as_floats(value)  # the squares of integers would wrap
    total = dot(value, value.conjugate()).real
    return maths.sqrt(maths.select(total == 0, 0, total) if maths.is_differentiated() else total)


def cross(a: Any, b: Any) -> Line:
    """The cross product of two vectors of three, in at least 32 bits."""
    (ax, ay, az), (bx, by, bz) = (widened(vector(x, 3)) for x in (a, b))
    return line(ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx)
