"""Memory whose short rows load as lines, and whose small slices load as matrices."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NoReturn, Self

from cubelet.errors import CompileError
from cubelet.lang.functions import func
from cubelet.lang.matrices import Matrix
from cubelet.lang.sequences import DeviceSequence
from cubelet.lang.values import Line, NamedLanes, describe, is_numeric, is_run_time, line

MAX_LINE_WIDTH = 64
LOADING_ADVICE = "load a short row as a line with `cl.vector(x[i], 3)`"


def _operators(operation: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    """A method, and those of its reflected and in-place forms."""

    def both(a: Any, b: Any) -> Any:
        if operation is operator.matmul:  # a vector has as many lanes as the side that it meets
            return _loaded(a, shape_of(b)[:1]) @ _loaded(b, shape_of(a)[-1:])
        return operation(_loaded(a, shape_of(b)), _loaded(b, shape_of(a)))

    def in_place(self: Rows, other: Any) -> Rows:
        self[...] = both(self, other)
        return self

    return both, lambda self, other: both(other, self), in_place


class Rows(DeviceSequence, NamedLanes):
    """What tensors and the unaligned fields of records share."""

    shape: tuple[Any, ...]

    @abstractmethod
    def __getitem__(self, key: Any) -> Any: ...

    @abstractmethod
    def __setitem__(self, key: Any, value: Any) -> None: ...

    @abstractmethod
    def _with_shape(self, shape: tuple[int, ...]) -> Self:
        """The same view, whose shape is now known. It is an error if that was another."""

    @abstractmethod
    def _load_row(self) -> Line:
        """Of a view with one axis, whose length is known."""

    @abstractmethod
    def _store_row(self, value: Line) -> None: ...

    def length(self) -> Any:
        if not self.shape:
            raise CompileError("a tensor with no axes has no length")
        return self.shape[0]

    def item(self, position: Any) -> Any:
        return self[position]

    def __len__(self) -> int:
        if is_run_time(self.length()):
            raise CompileError(
                "this length is known only at run time, so Python cannot unroll or collect it; use "
                f"a plain `for` statement in a kernel or a @cl.func, or {LOADING_ADVICE}"
            )
        return int(self.length())

    def _lane_named(self, name: str) -> int:
        if len(self.shape) != 1:
            raise CompileError(
                f"`.{name}` is an item of a row, as in `x[i].{name}`, not of {self!r}"
            )
        return super()._lane_named(name)

    def _with_length(self, length: int) -> Self:
        return self._with_shape((length, *self.shape[1:])) if is_run_time(self.length()) else self

    def _load_whole(self, shape: tuple[int, ...]) -> Any:
        view = self._with_shape(shape)
        return view._load_row() if len(shape) == 1 else Matrix(tuple(x._load_row() for x in view))

    def _store_whole(self, value: Any) -> bool:
        """Says whether `value` was of a kind that fills a slice all at once."""
        if isinstance(value, (tuple, list)) and len(self.shape) in (1, 2):
            value = line(value) if len(self.shape) == 1 else Matrix.of(value)
        elif isinstance(value, Rows) and (shape := shape_of(value) or shape_of(self)):
            value = value._load_whole(shape)
        if not isinstance(value, (Line, Matrix)):
            return False
        view = self._with_shape(shape_of(value))
        if isinstance(value, Line):
            view._store_row(value)
        else:
            for row, lanes in zip(view, value, strict=True):
                row._store_row(lanes)
        return True

    def _fill(self, value: Any) -> None:
        if not is_numeric(value):
            raise CompileError(
                f"to copy {describe(value)} into a slice, loop over it, or {LOADING_ADVICE}"
            )
        _fill(self, value)

    __add__, __radd__, __iadd__ = _operators(operator.add)
    __sub__, __rsub__, __isub__ = _operators(operator.sub)
    __mul__, __rmul__, __imul__ = _operators(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv)
    __pow__, __rpow__, __ipow__ = _operators(operator.pow)
    __matmul__, __rmatmul__, __imatmul__ = _operators(operator.matmul)

    def __neg__(self) -> Any:
        return -_loaded(self, ())


@func
def _fill(view: Rows, value: Any) -> None:
    for position in range(view.length()):
        view[position, ...] = value


def shape_of(value: Any) -> tuple[int, ...]:
    """Of a line, a matrix, or a view that is known to be as small as one. Otherwise ()."""
    if isinstance(value, (Line, Matrix)):
        return value.shape if isinstance(value, Matrix) else (len(value),)
    if not isinstance(value, Rows) or len(value.shape) > 2 or any(map(is_run_time, value.shape)):
        return ()
    shape = tuple(map(int, value.shape))
    return shape if 0 < math.prod(shape) <= MAX_LINE_WIDTH else ()


def _loaded(value: Any, shape_met: tuple[int, ...]) -> Any:
    if not isinstance(value, Rows):
        return value
    shape = shape_of(value) or shape_met[-len(value.shape) :]
    if not shape or len(shape) != len(value.shape):
        _refuse_arithmetic()
    return value._load_whole(shape)


def _refuse_arithmetic() -> NoReturn:
    raise CompileError(
        f"a whole tensor has no arithmetic; index it, as in `x[i]` or `x.flat[i]`, {LOADING_ADVICE}"
        ", or load a tile of it with `x.tiles(shape)[i, j]`"
    )
