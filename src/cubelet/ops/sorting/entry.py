"""`ops.sort`, `ops.argsort` and `ops.topk`: they check a call, and make its axis the last."""

from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.copies.views import flattened, unaliased
from cubelet.ops.interning import interned
from cubelet.ops.sorting import plans, selection
from cubelet.ops.sorting.orders import SORTABLE, SortOrder


@cl.replayed(any_length=True)
def sort(x: Any, axis: int | None = -1, descending: bool = False, *, out: Any = None) -> Any:
    """Equal elements keep their order, and NaN comes last. With no axis, `x` is flattened first."""
    return _sort(x, axis, descending, out, gives_positions=False)


@cl.replayed(any_length=True)
def argsort(x: Any, axis: int | None = -1, descending: bool = False, *, out: Any = None) -> Any:
    """The position that each element of `sort` came from."""
    return _sort(x, axis, descending, out, gives_positions=True)


@cl.replayed(any_length=True)
def topk(x: Any, k: int, axis: int = -1, *, out: Any = None) -> tuple[Any, Any]:
    """The `k` greatest, from the greatest down, and their positions. As for `argmax`, NaN beats
    any number, and the first wins a tie.
    """
    source = _sortable(x)
    along = operands.axis(axis, source.ndim)
    if not operands.is_integer(k, 0) or k > source.shape[along]:
        raise cl.ArgumentError(
            f"argument `k` is {k!r}; expected an integer from 0 to {source.shape[along]}"
        )
    shape = *source.shape[:along], int(k), *source.shape[along + 1 :]
    given = operands.pair(out, "the values and the positions")
    of_values, values = operands.result(given[0], x, shape, source.dtype)
    of_positions, positions = operands.result(given[1], x, shape, operands.position_type(source))
    operands.require_apart(values, positions)
    if values.size:
        source = unaliased(source, values, positions, may_coincide=False)
        selection.greatest(*(_moved_last(y, along) for y in (source, values, positions)))
    return of_values, of_positions


def _sort(x: Any, axis: int | None, descending: bool, out: Any, gives_positions: bool) -> Any:
    source = _sortable(x) if axis is not None else flattened(_sortable(x))
    along = 0 if axis is None else operands.axis(axis, source.ndim)
    operands.require_choice("descending", descending, [False, True])
    dtype = operands.position_type(source) if gives_positions else source.dtype
    out, result = operands.result(out, x, source.shape, dtype)
    source, result = (
        _moved_last(y, along) for y in (unaliased(source, result, may_coincide=False), result)
    )
    values, origins = (None, result) if gives_positions else (result, None)
    plans.sort(source, values, origins, interned(SortOrder(source.dtype, bool(descending))))
    return out


def _sortable(x: Any) -> cl.Array:
    source = operands.array("x", x)
    operands.dtype("x", source.dtype, SORTABLE)
    return source


def _moved_last(x: cl.Array, axis: int) -> cl.Array:
    return x.transpose(*(n for n in range(x.ndim) if n != axis), axis)
