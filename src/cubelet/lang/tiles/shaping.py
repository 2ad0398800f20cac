"""Rearranges a tile's elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import maths
from cubelet.lang.dtypes import index
from cubelet.lang.functions import compile_time_int
from cubelet.lang.tensors import Tensor, as_entries, row_major_strides
from cubelet.lang.tiles import recording
from cubelet.lang.tiles.recording import Shape
from cubelet.lang.values import TileOperand, Value, describe, is_run_time, resolved

if TYPE_CHECKING:
    from cubelet.lang.tiles.tile import Tile

MAX_RANK = 3
MAX_ELEMENTS = 1 << 20


def checked_shape(shape: Any) -> Shape:
    extents = shape if isinstance(shape, (tuple, list)) else (shape,)
    shape = tuple(compile_time_int(n, "an extent of a tile", 1) for n in extents)
    if not 1 <= len(shape) <= MAX_RANK:
        raise CompileError(f"a tile has 1 to {MAX_RANK} axes, so it cannot have the shape {shape}")
    if math.prod(shape) > MAX_ELEMENTS:
        raise CompileError(
            f"a tile has at most {MAX_ELEMENTS:,} elements, so it cannot have the shape {shape}; "
            "loop over smaller ones"
        )
    return tuple(shape)


def checked_axis(tile: Tile, axis: Any) -> int:
    return compile_time_int(axis, f"an axis of {tile!r}", -tile.ndim, tile.ndim - 1) % tile.ndim


def positions(shape: Shape, axis: int) -> ir.Value:
    return recording.tabulated(shape, lambda at, _: at[axis])[0]


def row_major_position(coordinates: Sequence[Any], shape: Shape) -> Any:
    return sum(x * step for x, step in zip(coordinates, row_major_strides(shape), strict=True))


def viewed(tile: Tile, shape: Shape, axes: Sequence[int | None]) -> Tile:
    """No element leaves its unit."""
    return tile.of(*recording.tabulated(shape, lambda _, held: held[0], [tile.ir], [axes]))


def broadcast(tile: Tile, shape: Shape) -> Tile:
    pairs = zip(tile.shape[::-1], shape[::-1], strict=False)
    if tile.ndim > len(shape) or any(extent not in (1, wanted) for extent, wanted in pairs):
        raise CompileError(f"{tile!r} cannot be broadcast to the shape {shape}")
    axes = range(len(shape) - tile.ndim, len(shape))
    return tile if tile.shape == shape else viewed(tile, shape, axes)


def transposed(tile: Tile, axes: Sequence[Any]) -> Tile:
    axes = axes[0] if len(axes) == 1 and isinstance(axes[0], (tuple, list)) else axes
    order = [checked_axis(tile, axis) for axis in axes] or list(range(tile.ndim))[::-1]
    if sorted(order) != list(range(tile.ndim)):
        raise CompileError(f"{tuple(axes)} is not an order of the axes of {tile!r}")
    shape = tuple(tile.shape[axis] for axis in order)
    return viewed(tile, shape, [order.index(axis) for axis in range(tile.ndim)])


def reshaped(tile: Tile, asked: Sequence[Any]) -> Tile:
    asked = asked[0] if len(asked) == 1 and isinstance(asked[0], (tuple, list)) else asked
    extents = [compile_time_int(n, "an extent of a tile", -1) for n in asked]
    if extents.count(-1) == 1 and 0 not in extents:
        extents[extents.index(-1)] = tile.size // -math.prod(extents)
    if math.prod(extents) != tile.size or min(extents, default=1) < 1:
        raise CompileError(f"{tile!r} cannot take the shape {tuple(asked)}")
    shape = checked_shape(extents)
    if [n for n in shape if n > 1] != [n for n in tile.shape if n > 1]:
        places = recording.tabulated(shape, lambda at, _: index(row_major_position(at, shape)))
        return taken_at(tile, *places, keeps_order=True)
    long_axes = (axis for axis, extent in enumerate(shape) if extent > 1)
    axes = [next(long_axes) if extent > 1 else None for extent in tile.shape]
    return tile if shape == tile.shape else viewed(tile, shape, axes)


def taken(tile: Tile, shape: Shape, position_of: Callable[[Sequence[Value]], Any]) -> Tile:
    """Each element is the one of `tile` at a row-major position, which lies inside it."""
    return taken_at(tile, *recording.tabulated(shape, lambda at, _: index(position_of(at))))


def taken_at(tile: Tile, places: ir.Value, **facts: Any) -> Tile:
    options = {"shape": places.shape, "results": [tile.ir.type], **facts}
    return tile.of(*recording.emit(op.TILE_TAKE, tile.ir, places, **options))


def items(tile: Tile) -> list[Value]:
    """All of a small tile's elements in every unit, in row-major order."""
    results = [tile.ir.type] * tile.size
    return list(map(Value.of, recording.emit(op.TILE_ITEMS, tile.ir, results=results)))


def indexed(tile: Tile, key: Any) -> Any:
    entries = [resolved(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    for entry in entries:
        bounds = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else ()
        if any(is_run_time(resolved(bound)) for bound in bounds):
            raise CompileError(
                "a slice of a tile needs compile-time bounds, since its shape depends on them"
            )
    if any(isinstance(entry, TileOperand) for entry in entries):
        return _gathered(tile, entries)
    view = _positions_of(tile)._view(tuple(entries), is_checked=True)
    if view.is_valid is not True and not any(map(is_run_time, entries)):
        raise CompileError(f"the index {describe(key)} is out of bounds for {tile!r}")
    shape = checked_shape(view.shape or 1)
    strides = view.strides or (0,)
    is_whole = math.prod(shape) == tile.size and min(strides) >= 0 and view.is_valid is True
    result = reshaped(tile, shape) if is_whole else _part(tile, view, shape, strides)
    return result if view.shape else items(result)[0]


def _part(tile: Tile, view: Tensor, shape: Shape, strides: Sequence[int]) -> Any:
    offset = view.offset if view.is_valid is True else maths.select(view.is_valid, view.offset, 0)
    part = taken(tile, shape, lambda at: sum(map(lambda x, n: x * n, at, strides), offset))
    return part if view.is_valid is True else maths.select(view.is_valid, part, tile.dtype(0))


def _gathered(tile: Tile, entries: Sequence[Any]) -> Any:
    table = _positions_of(tile)
    entries = one_index_for_each_axis(table, entries)

    def place(*at: Any) -> Any:
        element = table._element(at, is_checked=True)
        return maths.select(element.is_valid, element.offset, 0), element.is_valid

    places, is_valid = tile.elementwise(place, entries)
    return maths.select(is_valid, taken_at(tile, places.ir), tile.dtype(0))


def one_index_for_each_axis(array: Tensor, key: Sequence[Any]) -> list[Any]:
    """Tiles and integers that broadcast to what NumPy gives for a key with a tile in it."""
    tiles: list[Any] = [entry for entry in key if isinstance(entry, TileOperand)]
    for tile in tiles:
        if not tile.dtype.is_integer:
            advice = "; to use a mask, see cl.select" * (tile.dtype.name == "bool_")
            raise CompileError(f"a tile that indexes holds integers, and this is {tile!r}{advice}")
    entries = as_entries(tuple(key), array)
    is_span = [entry is None or isinstance(entry, slice) for entry in entries]
    if not any(is_span):
        return entries
    extents = iter(array.shape)
    spans = [_span(entry, 1 if entry is None else next(extents)) for entry in entries]
    chosen = [n for n, x in enumerate(key) if not (x is None or x is ... or isinstance(x, slice))]
    # The axes of the tiles replace those that they index, but come first if those lie apart.
    first = is_span.index(False) if chosen[-1] - chosen[0] < len(chosen) else 0
    lengths, common = [len(x) for x in spans if x is not None], recording.broadcast_shape(tiles)
    shape = checked_shape((*lengths[:first], *common, *lengths[first:]))
    axes = (axis for axis in range(len(shape)) if not first <= axis < first + len(common))

    def spread(entry: Any, span: range | None) -> Any:
        if span is not None:
            return tiles[0].of(positions(shape, next(axes))) * span.step + span.start
        if not isinstance(entry, TileOperand):
            return entry
        end = first + len(common)
        return viewed(tiles[0].of(entry.ir), shape, range(end - len(entry.shape), end))

    indices = list(map(spread, entries, spans))
    return [x for x, entry in zip(indices, entries, strict=True) if entry is not None]


def _span(entry: Any, extent: Any) -> range | None:
    if entry is not None and not isinstance(entry, slice):
        return None
    span = entry or slice(None)
    if any(is_run_time(resolved(x)) for x in (extent, span.start, span.stop, span.step)):
        raise CompileError(
            "a tile's shape is fixed at compile time, and the length of this slice or axis is not; "
            "give a tile or an integer for each axis, as in `x[rows[:, None], columns]`. "
            "cl.indices makes tiles of positions"
        )
    return range(extent)[span]


def _positions_of(tile: Tile) -> Tensor:
    """A tensor that is never read. Its views say where their elements are in the tile."""
    buffer = ir.Buffer(ir.Space.LOCAL, tile.ir.type, tile.ir.name or "tile")
    return Tensor(buffer, tile.shape, row_major_strides(tile.shape))
