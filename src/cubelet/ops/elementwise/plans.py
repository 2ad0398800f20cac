"""The kernel of `ops.map`, and the choice of its tiles."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.bands import BandTiling
from cubelet.ops.copies.views import unaliased
from cubelet.ops.interning import interned

_TILE_SIZE = 4096
_LEAST_RUN_BYTES = 128
_SQUARE_SIDE = 64


@cl.kernel(checked=False, dependent_launch=True)
def map_tiles(
    f: cl.Const[Any],
    inputs: tuple[Any, ...],
    results: tuple[Any, ...],
    tiling: cl.Const[BandTiling],
    own_tilings: cl.Const[tuple[BandTiling, ...]],
) -> None:
    """An input's own tiles have one row or one column, if it only repeats along that axis."""
    tensors = [x for x in inputs if isinstance(x, cl.Tensor)]
    tiling.promise_lengths(*tensors, *results)
    number, step = divmod(cl.CUBE_POS, tiling.steps(results[0]))
    band = tiling.band(results[0], number)

    def of_elements(_: Any, *elements: Any) -> Any:
        rest = list(elements)
        found = f(*[rest.pop(0) if isinstance(x, cl.Tensor) else x for x in inputs])
        return found if isinstance(found, tuple) else (found,)

    tiles = [own.repeating_tile(x, band, step) for x, own in zip(tensors, own_tilings, strict=True)]
    for out, tile in zip(
        results, cl.tile(tiling.shape, cl.i32).map(of_elements, *tiles), strict=True
    ):
        tiling.tiles(out, band)[step] = tile


def apply(f: Callable[..., Any], inputs: Sequence[Any], results: Sequence[cl.Array]) -> None:
    """Each input is a number, or an array of the results' shape that may overlap them."""
    if not results[0].size:
        return
    sources = [unaliased(x, *results) for x in inputs if isinstance(x, cl.Array)]
    arrays, is_transposed = _arranged([*results, *sources])
    first, rest = arrays[0], arrays[len(results) :]
    if is_transposed:
        width = axes.next_power_of_two(first.shape[-1], _SQUARE_SIDE)
        rows = axes.next_power_of_two(first.shape[-2], _TILE_SIZE // width)
        tiling = BandTiling.with_shape(first, rows, width)
    else:
        tiling = BandTiling.of(first, size=_TILE_SIZE)
    own_tilings = tuple([_without_repeats(tiling, x) for x in rest])
    placed = tuple([rest.pop(0) if isinstance(x, cl.Array) else x for x in inputs])
    launch = map_tiles.cubes(tiling.bands(first) * tiling.steps(first), planes=tiling.planes)
    launch(f, placed, tuple(arrays[: len(results)]), tiling, own_tilings)


def _without_repeats(tiling: BandTiling, x: cl.Array) -> BandTiling:
    """Copies of an element would take a register each, and leave room for fewer cubes."""
    rows = tiling.rows if x.strides[-2] else 1
    width = tiling.width if x.strides[-1] else 1
    return interned(replace(tiling, rows=rows, width=width))


def fill(out: cl.Array, value: Any) -> None:
    apply(_same, [value], [out])


def _same(value: Any) -> Any:
    return value


def _arranged(arrays: list[cl.Array]) -> tuple[list[cl.Array], bool]:
    """With few axes. The last is the first array's nearest, and the one before it another's."""
    order = axes.in_memory_order(arrays[0], range(arrays[0].ndim))
    arrays = axes.with_positive_strides(arrays, order)
    shape = axes.merged_shape(arrays, order)
    shape = shape if shape[1:] else [1, *shape]
    arrays = [axes.rearranged(x, order, shape) for x in arrays]
    last = len(shape) - 1
    for x in arrays:
        nearest = axes.in_memory_order(
            x, (n for n in range(last + 1) if shape[n] > 1 or n == last)
        )[-1]
        if nearest != last and x.strides[last]:
            return _with_rows_along(nearest, arrays), True
    if last > 1 and shape[last] * arrays[0].dtype.itemsize >= _LEAST_RUN_BYTES:
        # Rows that share an input's elements read them once.
        repeats = [sum(x.strides[n] == 0 for x in arrays) for n in range(last)]
        if max(repeats) > repeats[-1]:
            return _with_rows_along(last - 1 - repeats[::-1].index(max(repeats)), arrays), False
    return arrays, False


def _with_rows_along(axis: int, arrays: list[cl.Array]) -> list[cl.Array]:
    last = arrays[0].ndim - 1
    return [x.transpose(*(n for n in range(last) if n != axis), axis, last) for x in arrays]
