"""Reductions and scans along a tile's axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import maths, promotion, tracing
from cubelet.lang.tiles import recording, shaping
from cubelet.lang.values import DType, TileOperand, describe

if TYPE_CHECKING:
    from cubelet.lang.tiles.tile import Tile

_Combine = Callable[[Any, Any], Any]


def folded(tile: Tile, combine: _Combine, axis: Any, keepdims: bool) -> Any:
    """For a function that commutes, and whose result the tile's own type holds."""
    return reduced(tile, (), lambda a, b: tile.dtype(combine(a, b)), axis, keepdims, True)


def mean(tile: Tile, axis: Any, keepdims: bool) -> Any:
    count = math.prod(tile.shape[n] for n in _axes(tile, axis))
    floats = DType.of(tracing.current().float_type)(tile) if tile.ir.type.is_whole else tile
    return floats.sum(axis, keepdims=keepdims) / count


def position_of(tile: Tile, is_better: _Combine, axis: Any, keepdims: bool) -> Any:
    def better(a: Any, b: Any) -> Any:
        is_tie = (a[0] == b[0]) | maths.isnan(a[0]) & maths.isnan(b[0])
        wins = maths.select(is_tie, a[1] < b[1], is_better(a[0], b[0]) | maths.isnan(a[0]))
        return tuple(maths.select(wins, x, y) for x, y in zip(a, b, strict=True))

    if axis is None:
        shape = tile.shape
        (places,) = recording.tabulated(shape, lambda at, _: shaping.row_major_position(at, shape))
    else:
        places = shaping.positions(tile.shape, shaping.checked_axis(tile, axis))
    return reduced(tile, [tile.of(places)], better, axis, keepdims, True)[1]


def reduced(
    tile: Tile,
    others: Sequence[Tile],
    combine: _Combine,
    axis: Any,
    keepdims: bool,
    commutes: bool = False,
) -> Any:
    axes, tiles = _axes(tile, axis), _together(tile, others)
    for each in reversed(axes):  # which keeps the row-major order
        shape = tuple(1 if n == each else extent for n, extent in enumerate(tiles[0].shape))
        facts = {"axis": each, "commutes": commutes, "continues": each != axes[-1]}
        tiles = _combined(op.TILE_REDUCE, tiles, combine, shape, **facts)
    kept = tuple(extent for n, extent in enumerate(tiles[0].shape) if keepdims or n not in axes)
    results = [x.reshape(kept) if kept else shaping.items(x)[0] for x in tiles]
    return tuple(results) if others else results[0]


def scanned(tile: Tile, others: Sequence[Tile], combine: _Combine, axis: Any) -> Any:
    tiles = _together(tile, others)
    if axis is None:
        tiles, axis = [x.reshape(-1) for x in tiles], 0
    axis = shaping.checked_axis(tiles[0], axis)
    results = _combined(op.TILE_SCAN, tiles, combine, tiles[0].shape, axis=axis, commutes=False)
    return tuple(results) if others else results[0]


def _axes(tile: Tile, axis: Any) -> list[int]:
    asked = range(tile.ndim) if axis is None else axis if type(axis) in (tuple, list) else [axis]
    axes = sorted(shaping.checked_axis(tile, each) for each in asked)
    if len(set(axes)) < len(axes):
        raise CompileError(f"axis={axis} names an axis twice")
    return axes


def _together(tile: Tile, others: Sequence[Tile]) -> list[Tile]:
    if not isinstance(others, (tuple, list)) or not all(isinstance(x, TileOperand) for x in others):
        raise CompileError(f"`others` is a list of tiles, not {describe(others)}")
    return [tile, *(shaping.broadcast(other, tile.shape) for other in others)]


def _combined(
    opcode: ir.Opcode, tiles: list[Tile], combine: _Combine, shape: Any, **attributes: Any
) -> list[Tile]:
    count = len(tiles)

    def of_elements(*elements: Any) -> Any:
        return combine(elements[:count], elements[count:]) if count > 1 else combine(*elements)

    for _ in range(2):  # a function that widens its operands gets them wide
        types = [tile.ir.type for tile in tiles]
        function, captured = recording.function_of(of_elements, types * 2)
        given = [result.type for result in function.results]
        if len(given) != count:
            raise CompileError(
                f"a function that combines {count} tile{'s' * (count > 1)} gives "
                f"{'a tuple with a number for each' if count > 1 else 'one number'}, but this one "
                f"gives {len(given)}"
            )
        if function.written() or function.prints:
            raise CompileError("a function that combines elements cannot store or print")
        if given == types:
            operands = *(tile.ir for tile in tiles), *captured
            results = recording.emit(
                opcode, *operands, shape=shape, results=types, function=function, **attributes
            )
            return list(map(tiles[0].of, results))
        wider = map(promotion.promote, types, given)
        tiles = [DType.of(type)(tile) for type, tile in zip(wider, tiles, strict=True)]
    names = [", ".join(map(promotion.type_name, kinds)) for kinds in (types, given)]
    raise CompileError("the function takes {} and gives {}; cast its result".format(*names))
