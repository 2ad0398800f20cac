"""`cl.Tile`, and the two ways to make one from nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from cubelet.errors import CompileError
from cubelet.lang import dtypes, maths
from cubelet.lang.sequences import DeviceSequence
from cubelet.lang.tiles import (
    numpy_functions,
    products,
    recording,
    reductions,
    shaping,
    sorting,
    unit_elements,
)
from cubelet.lang.values import TileOperand, describe, guarded_repr, is_numeric, widened

_Axes = int | Sequence[int] | None


class Tile(TileOperand):
    """An array with a compile-time shape, which a whole cube holds. It reads like NumPy's.

    A tile is a value: nothing changes one, and `t += 1` gives the name a new tile.
    """

    __slots__ = ()

    def __init__(self, *args: Any, **options: Any) -> None:
        raise CompileError("make a tile with cl.tile(shape, dtype), or load one with .tiles(shape)")

    def __copy__(self) -> Tile:
        return self

    @classmethod
    def elementwise(cls, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        results = tuple(map(cls.of, recording.mapped(function, operands)))
        return results[0] if len(results) == 1 else results or None

    def map(self, function: Callable[..., Any], *others: Any) -> Any:
        """`function` of each element, and of those of `others`. It may give a tuple."""
        call, outcome = recording.per_element_function(function), None

        def noting_its_form(*elements: Any) -> Any:
            nonlocal outcome
            return (outcome := call(*elements))

        results = map(self.of, recording.mapped(noting_its_form, [self, *others]))
        if isinstance(outcome, tuple):
            return tuple.__new__(type(outcome), results)
        return next(results, None)

    def astype(self, kind: Any) -> Any:
        return self.elementwise(lambda element: element.astype(kind), [self])

    def __matmul__(self, other: Any) -> Any:
        return products.product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return products.product(other, self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Tile:  # noqa: N802
        return self.transpose()

    def transpose(self, *axes: Any) -> Tile:
        return shaping.transposed(self, axes)

    def reshape(self, *shape: Any) -> Tile:
        """The same elements in row-major order. One extent may be -1."""
        return shaping.reshaped(self, shape)

    def __getitem__(self, key: Any) -> Any:
        return shaping.indexed(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise CompileError(
            "a tile cannot be changed; make a new one, as in `cl.select(rows == 0, value, t)`"
        )

    def __contains__(self, value: Any) -> Any:
        return (self == value).any()

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return numpy_functions.call(function, args, options)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise CompileError(f"NumPy cannot hold {self!r}; use its methods and the functions of `cl`")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def sum(self, axis: _Axes = None, *, keepdims: bool = False) -> Any:
        """In at least 32 bits."""
        return reductions.folded(widened(self), operator.add, axis, keepdims)

    def prod(self, axis: _Axes = None, *, keepdims: bool = False) -> Any:
        return reductions.folded(widened(self), operator.mul, axis, keepdims)

    def mean(self, axis: _Axes = None, *, keepdims: bool = False) -> Any:
        return reductions.mean(self, axis, keepdims)

    def min(self, axis: _Axes = None, *, keepdims: bool = False) -> Any:
        return reductions.folded(self, maths.minimum, axis, keepdims)

    def max(self, axis: _Axes = None, *, keepdims: bool = False) -> Any:
        return reductions.folded(self, maths.maximum, axis, keepdims)

    def any(self, axis: _Axes = None, *, keepdims: bool = False) -> Any:
        return reductions.folded(self != 0, operator.or_, axis, keepdims)

    def all(self, axis: _Axes = None, *, keepdims: bool = False) -> Any:
        return reductions.folded(self != 0, operator.and_, axis, keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        """The first position of the least element, or of a NaN."""
        return reductions.position_of(self, operator.lt, axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Any:
        return reductions.position_of(self, operator.gt, axis, keepdims)

    def reduce(
        self,
        function: Callable[[Any, Any], Any],
        axis: _Axes = None,
        *,
        keepdims: bool = False,
        others: Sequence[Tile] = (),
    ) -> Any:
        """Combines elements in order. With `others`, the function takes and gives tuples."""
        return reductions.reduced(
            self, others, recording.per_element_function(function), axis, keepdims
        )

    def scan(
        self,
        function: Callable[[Any, Any], Any],
        axis: int | None = None,
        *,
        others: Sequence[Tile] = (),
    ) -> Any:
        """Each element combined with those before it."""
        return reductions.scanned(self, others, recording.per_element_function(function), axis)

    def cumsum(self, axis: int | None = None) -> Any:
        return reductions.scanned(widened(self), (), operator.add, axis)

    def sort(self, axis: int | None = -1, *, descending: bool = False) -> Tile:
        """A sorted tile. Equal elements keep their order, and NaN counts as the greatest."""
        return sorting.sorted_along(self, axis, descending)[0]

    def argsort(self, axis: int | None = -1, *, descending: bool = False) -> Tile:
        return sorting.sorted_along(self, axis, descending)[1]

    def elements(self) -> DeviceSequence:
        """This unit's share, as (*coordinates, value). Each element goes to exactly one unit."""
        return unit_elements.elements(self)

    def __bool__(self) -> bool:
        raise CompileError("a tile is neither true nor false; use .any(), .all() or cl.select")

    def known(self, advice: str) -> NoReturn:
        raise CompileError(
            f"Python needs one number here, not {self!r}; reduce it, as with .sum(), or use the "
            "functions of `cl` on it"
        )

    def __repr__(self) -> str:
        return guarded_repr(f"a {self.shape} tile of {self.dtype.name}")


def tile(shape: Any, dtype: Any, *, fill: Any = 0) -> Tile:
    """A tile whose elements are all `fill`. A smaller tile is broadcast to the shape."""
    shape, kind = shaping.checked_shape(shape), dtypes.dtype(dtype)
    if not is_numeric(fill):
        raise CompileError(f"a tile is filled with a number or a tile, not {describe(fill)}")
    if isinstance(fill, Tile):
        return shaping.broadcast(kind(fill), shape)
    return Tile.of(*recording.tabulated(shape, lambda *_: kind(fill)))


class _Indices(tuple[Tile, ...]):
    """Whoever takes it for an array gets an error, where a tuple would repeat or be unequal."""

    __slots__ = ()

    def _refuse(self, other: Any) -> NoReturn:
        raise CompileError(
            "cl.indices gives a tuple, with a tile for each axis; unpack it, as in "
            "`(i,) = cl.indices(n)`"
        )

    def __add__(self, other: Any) -> Any:
        return (*self, *other) if isinstance(other, tuple) else self._refuse(other)

    def __radd__(self, other: Any) -> Any:
        return (*other, *self) if isinstance(other, tuple) else self._refuse(other)

    __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def indices(shape: Any) -> tuple[Tile, ...]:
    """For each axis, a tile of the positions along it."""
    shape = shaping.checked_shape(shape)
    return _Indices(Tile.of(shaping.positions(shape, axis)) for axis in range(len(shape)))
