"""Moves tiles to and from memory: as the cells of a grid, or by tiles of indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import arithmetic, tracing
from cubelet.lang.dtypes import bool_, index
from cubelet.lang.functions import Const, func
from cubelet.lang.sequences import DeviceSequence
from cubelet.lang.tensors import Tensor, coordinate_tensor
from cubelet.lang.tiles import recording, shaping
from cubelet.lang.tiles.tile import Tile, tile
from cubelet.lang.values import DType, describe, guarded_repr, is_numeric, unwrap


@dataclass(frozen=True, eq=False, repr=False)
class Grid(DeviceSequence):
    """A tensor as a grid of tiles. Indexing loads one, and assigning stores one."""

    tensor: Tensor
    tile_shape: Const[tuple[int, ...]]
    pad: Any
    cells: Tensor  # never read: the offset of an element is that tile's place in the whole grid

    @classmethod
    def of(cls, tensor: Tensor, shape: Any, pad: Any) -> Grid:
        recording.require_cubes()
        shape = shaping.checked_shape(shape)
        if tensor.line_width or tensor.buffer.space is ir.Space.LOCAL:
            raise CompileError(
                f"tiles come from scalars in global or shared memory, not {tensor!r}"
            )
        if len(shape) != tensor.ndim:
            advice = "; give an extent for each axis, or index the others, as in `x[i].tiles(n)`"
            raise CompileError(
                f"{tensor!r} cannot be cut into tiles of shape {shape}"
                + advice * (tensor.ndim > len(shape))
            )
        if isinstance(pad, Tile) or not is_numeric(pad):
            raise CompileError(f"pad is one number, not {describe(pad)}")
        counts = tuple(
            (n + (side - 1)) // side for n, side in zip(tensor.shape, shape, strict=True)
        )
        return cls(tensor, shape, tensor.dtype(pad), coordinate_tensor(tensor.buffer, counts))

    @property
    def _name(self) -> str:
        return f"{self.tensor.buffer.name or 'tensor'}.tiles({self.tile_shape})"

    @property
    def shape(self) -> tuple[Any, ...]:
        """It counts tiles, rounded up."""
        return self.cells.shape

    @property
    def ndim(self) -> int:
        return self.cells.ndim

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    def length(self) -> Any:
        return self.cells.length()

    def item(self, position: Any) -> Any:
        return self[position]

    def __getitem__(self, key: Any) -> Any:
        cell = self._cell(key)
        if cell.shape:
            return replace(self, cells=cell)
        if self.tensor.base is not None:
            return Tile.of(*self._each(cell, lambda view, at: view.get(at, self.pad)))
        return Tile.of(*self._move(op.TILE_LOAD, cell, self.pad.ir, [self.pad.ir.type]))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor._require_writable()
        cell, stored = self._one_cell(key), self._as_tile(value)
        if self.tensor.base is None:
            self._move(op.TILE_STORE, cell, stored.ir, [])
        else:
            self._each(cell, partial(_if_inside, Tensor.__setitem__, None), stored.ir)

    def _at_cell(self, update: Callable[..., Any], key: Any, *values: Any, is_sum: bool) -> Tile:
        """`update(tensor, index, *values)` for each element. Past the edges, it gives `pad`."""
        tiles, cell = [self._as_tile(value).ir for value in values], self._one_cell(key)
        has_window = is_sum and self.tensor.base is None
        window = self._window(cell) if has_window else []
        (result,) = self._each(cell, partial(_if_inside, update, self.pad), *tiles)
        if has_window and result.op:  # for `passes/tiles/adding_stores.py`
            result.op.operands += window
            result.op.attributes["function"].params += [ir.Value(x.type) for x in window]
            result.op.attributes["sums_into"] = self.tensor.buffer, len(window)
        return Tile.of(result)

    def _as_tile(self, value: Any) -> Tile:
        if not is_numeric(value):
            raise CompileError(f"{self!r} takes a tile or a number, not {describe(value)}")
        return tile(self.tile_shape, self.dtype, fill=value)

    def _one_cell(self, key: Any) -> Tensor:
        if (cell := self._cell(key)).shape:
            raise CompileError(f"a store takes an integer index for each axis of {self!r}")
        return cell

    def _cell(self, key: Any) -> Tensor:
        if any(isinstance(x, Tile) for x in (key if isinstance(key, tuple) else [key])):
            raise CompileError(f"{self!r} takes integers; to gather, index the tensor itself")
        named = replace(self.cells, buffer=replace(self.cells.buffer, name=self._name))
        return replace(named._view(key, is_checked=True), buffer=self.cells.buffer)

    def _corner(self, cell: Tensor) -> list[Any]:
        with tracing.may_wrap():  # a cell that makes it do so is out of bounds
            pairs = zip(cell.offset.coordinates, self.tile_shape, strict=True)
            return [index(position) * side for position, side in pairs]

    def _window(self, cell: Tensor) -> list[ir.Value]:
        tensor = self.tensor
        is_valid = arithmetic.truth(unwrap(tensor.is_valid & cell.is_valid))
        numbers = tensor.offset, *self._corner(cell), *tensor.shape, *tensor.strides
        return [is_valid, *(index(number).ir for number in numbers)]

    def _move(
        self, opcode: ir.Opcode, cell: Tensor, value: ir.Value, results: list[ir.ScalarType]
    ) -> list[ir.Value]:
        return recording.emit(
            opcode,
            value,
            *self._window(cell),
            shape=self.tile_shape,
            results=results,
            buffers=[self.tensor.buffer],
        )

    def _each(self, cell: Tensor, access: Callable[..., Any], *tiles: ir.Value) -> list[ir.Value]:
        """For a view whose elements no strides describe."""
        view = replace(self.tensor, is_valid=self.tensor.is_valid & cell.is_valid)
        corner, axes = self._corner(cell), [range(len(self.tile_shape))] * len(tiles)

        def build(at: Sequence[Any], elements: Sequence[Any]) -> Any:
            return access(view, tuple(x + y for x, y in zip(corner, at, strict=True)), *elements)

        return recording.tabulated(self.tile_shape, build, tiles, axes)

    def _refuse_arithmetic(self, *_: object) -> NoReturn:
        raise CompileError(
            f"{self!r} has no arithmetic; load a tile, with an index for each of its axes"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse_arithmetic
    __truediv__ = __rtruediv__ = __matmul__ = __eq__ = __lt__ = __gt__ = _refuse_arithmetic
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return guarded_repr(f"the grid `{self._name}`")


@func
def _if_inside(access: Any, otherwise: Any, view: Tensor, at: tuple[Any, ...], *values: Any) -> Any:
    is_inside = view.is_valid & view._contains(list(at), list(view.shape), is_checked=False)
    return access(view, at, *values) if bool_(is_inside) else otherwise


def at_tiles(access: Callable[..., Any], tensor: Tensor, key: Any, *values: Any) -> Any:
    """`access(index, *values)` for each element, where the index or the values have tiles."""
    entries: Sequence[Any] = key if isinstance(key, tuple) else (key,)
    if not any(isinstance(entry, Tile) for entry in entries):
        raise CompileError(
            f"a tile goes into {tensor!r} through a grid, as in `x.tiles(shape)[i, j] = t`, or at "
            "tiles of indices"
        )
    entries = shaping.one_index_for_each_axis(tensor, entries)
    shape = recording.broadcast_shape(entries)
    values = tuple(shaping.broadcast(x, shape) if isinstance(x, Tile) else x for x in values)
    rank = len(entries)
    return Tile.elementwise(lambda *x: access(x[:rank], *x[rank:]), [*entries, *values])
