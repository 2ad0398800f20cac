"""Tensors and their views. A view is arithmetic on an offset; only its elements touch memory."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, NoReturn

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.ir.types import BOOL, I64, U32
from cubelet.lang import arithmetic, maths, promotion, tracing
from cubelet.lang.functions import Const, compile_time_int
from cubelet.lang.rows import MAX_LINE_WIDTH, Rows
from cubelet.lang.values import (
    DType,
    Line,
    Value,
    describe,
    guarded_repr,
    has_tiles,
    is_numeric,
    is_run_time,
    resolved,
    unwrap,
)


@dataclass(frozen=True, eq=False)
class _Point:
    """Coordinates that add and scale as an offset does."""

    coordinates: tuple[Any, ...]

    def __add__(self, other: Any) -> _Point:
        if not isinstance(other, _Point):  # a step along a new axis, whose stride is 0
            return self
        return _Point(tuple(map(operator.add, self.coordinates, other.coordinates)))

    def __mul__(self, factor: Any) -> _Point:
        return _Point(tuple(coordinate * factor for coordinate in self.coordinates))

    __rmul__ = __mul__


class ContiguousAccess(NamedTuple):
    """Neighbours in a buffer."""

    offset: ir.Value
    mask: ir.Value
    length: int


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(Rows):
    """An array in global, shared or local memory. It indexes like a NumPy array."""

    buffer: ir.Buffer
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]  # in elements
    offset: Any = 0
    is_valid: Any = True  # false in a view that a stray index made
    line_width: Const[int] = 0  # 0 if the elements are scalars
    lane_stride: Any = 1
    # If set, an offset is a row-major position in this tensor, not a place in the buffer.
    base: Tensor | None = None
    # If set too, an offset is a `_Point`, which this turns into an index of `base`.
    layout: Const[Callable[..., Any] | None] = None

    @property
    def dtype(self) -> DType:
        return DType.of(self.buffer.element)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> Tensor:  # noqa: N802
        return self.transpose(*reversed(range(self.ndim)))

    def transpose(self, *axes: int) -> Tensor:
        if sorted(axes) != list(range(self.ndim)):
            raise CompileError(f"{axes} is not an order of the axes of {self!r}")
        shape, strides = (tuple(sizes[n] for n in axes) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def reshape(self, *shape: Any) -> Tensor:
        """The same elements in row-major order, whatever the strides. One extent may be -1."""
        asked = tuple(
            map(_integer, map(resolved, _as_tuple(shape[0]) if len(shape) == 1 else shape))
        )
        shape = _inferred(asked, self.size)
        flat, differs = self.flat, math.prod(shape) != self.size
        if any(not is_run_time(flaw) and flaw for flaw in (differs, *(n < 0 for n in shape))):
            count = "" if is_run_time(self.size) else f", which has {self.size} elements,"
            raise CompileError(f"{self!r}{count} cannot take shape {asked}")
        is_wrong = reduce(operator.or_, (extent < 0 for extent in shape), differs)
        arithmetic.fault_if(arithmetic.truth(unwrap(is_wrong)), "reshape() changes the size")
        strides = tuple(flat.strides[0] * step for step in row_major_strides(shape))
        return replace(flat, shape=shape, strides=strides, is_valid=flat.is_valid & (is_wrong == 0))

    def view(self, shape: Any, layout: Callable[..., Any]) -> Tensor:
        """A tensor of that shape, whose elements are wherever `layout(*coordinates)` says.

        That is a row-major position in this tensor, or a tuple that indexes it.
        """
        shape = tuple(_integer(resolved(extent)) for extent in _as_tuple(shape))
        points = coordinate_tensor(self.buffer, shape)
        return replace(
            points, line_width=self.line_width, lane_stride=None, base=self, layout=layout
        )

    def strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = 0) -> Tensor:
        """A view of a one-axis tensor, with any shape and strides. It must lie inside this one."""
        if self.ndim != 1 or self.line_width or self.layout or len(shape) != len(strides):
            raise CompileError("strided() takes one axis of scalars, and a stride for each extent")
        shape, strides = (tuple(_integer(resolved(n)) for n in x) for x in (shape, strides))
        offset, is_valid = _integer(resolved(offset)), self.is_valid
        if tracing.current().is_checked:
            reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
            low = offset + sum(maths.minimum(reach, 0) for reach in reaches)
            high = offset + sum(maths.maximum(reach, 0) for reach in reaches)
            is_stray = reduce(
                operator.and_, (n > 0 for n in shape), (low < 0) | (high >= self.size)
            )
            arithmetic.fault_if(arithmetic.truth(unwrap(is_stray)), f"strided() leaves {self!r}")
            is_valid = is_valid & (is_stray == 0)
        (step,) = self.strides
        steps, start = tuple(stride * step for stride in strides), self.offset + offset * step
        return replace(self, shape=shape, strides=steps, offset=start, is_valid=is_valid)

    @property
    def flat(self) -> Tensor:
        """All elements along one axis, in row-major order."""
        if self.ndim == 1:
            return self
        if self._is_known_contiguous():
            return replace(self, shape=(self.size,), strides=(self.line_width or 1,))
        if self.lane_stride is None:  # a layout of lines
            return self.view(self.size, lambda position: unravelled(position, self.shape))
        scalars = self._scalars()
        flat = Tensor(self.buffer, (scalars.size,), (1,), is_valid=self.is_valid, base=scalars)
        return flat._grouped(self.line_width) if self.line_width else flat

    @property
    def address(self) -> Value:
        """Where a view of shared memory starts, in bytes, as `cl.hardware` takes it."""
        if self.buffer.space is not ir.Space.SHARED or self.base is not None:
            raise CompileError(f"{self!r} is not a strided view of shared memory")
        offset = _as_index(self.offset)
        address = tracing.emit(op.SHARED_ADDRESS, offset, results=[U32], buffers=[self.buffer])
        return Value.of(address.result)

    def lines(self, width: int) -> Tensor:
        """A view whose elements are lines of `width` neighbours on the last axis."""
        width = compile_time_int(width, "a line's width", 1, MAX_LINE_WIDTH)
        if self.line_width or not self.shape:
            raise CompileError(f"{self!r} has no last axis of scalars to cut into lines")
        _require_divisible(self.shape[-1], width)
        return self._grouped(width)

    def windows(self, width: int) -> Tensor:
        """A view whose element n on the last axis is the line of `width` that starts at n."""
        lines = replace(self, shape=(*self.shape[:-1], 0)[: self.ndim]).lines(width)
        extent = maths.maximum(self.shape[-1] - (width - 1), 0)
        return replace(lines, shape=(*self.shape[:-1], extent), strides=self.strides)

    def tiles(self, shape: Any, pad: Any = 0) -> Any:
        """A grid of tiles of that shape. Indexing it loads one, with `pad` past the edges."""
        return _grids().Grid.of(self, shape, pad)

    def _at_tiles(self, access: Callable[..., Any], index: Any, *values: Any) -> Any:
        """`access(index, *values)` for each element of the tiles among them."""
        return _grids().at_tiles(access, self, index, *values)

    def get(self, index: Any, default: Any = 0) -> Any:
        """The element at `index`, or `default` if that is past an edge, as any negative one is."""
        if has_tiles(index):
            return self._at_tiles(self.get, index, default)
        element = self._element(index, is_checked=False)
        return maths.select(element.is_valid, element._load(), self.dtype(default))

    def prefetch(self, index: Any) -> None:
        """A hint that this element will soon be needed. It may be past an edge."""
        offset = self._element(index, is_checked=False)._runs()[0].offset
        tracing.emit(op.PREFETCH, offset, buffers=[self.buffer])

    def __getitem__(self, key: Any) -> Any:
        if has_tiles(key):
            return self._at_tiles(self.__getitem__, key)
        view = self._view(key, is_checked=True)
        return view if view.shape or Ellipsis in map(_if_plain, _as_tuple(key)) else view._load()

    def _require_writable(self) -> None:
        if self.buffer.space is ir.Space.CONSTANT:
            raise CompileError(
                f"{self!r} is a constant table; pass an array to write as an argument"
            )

    def __setitem__(self, key: Any, value: Any) -> None:
        self._require_writable()
        if has_tiles(key, value):
            self._at_tiles(self.__setitem__, key, value)
            return
        element = self._view(key, is_checked=True)
        if element.shape:
            if not element._store_whole(value):
                if is_numeric(value) and all(map(is_position, _as_tuple(key))):
                    raise self._needs_element()  # an index was more likely forgotten
                element._fill(value)
            return
        value = self.dtype(value)
        if isinstance(value, Line) and len(value) != self.line_width:
            advice = f"store it through .lines({len(value)})"
            raise CompileError(f"{value!r} does not fit an element of {self!r}; {advice}")
        lanes = value.lanes if isinstance(value, Line) else [value] * (self.line_width or 1)
        remaining = iter(lanes)
        for offset, mask, count in element._runs():
            values = [next(remaining).ir for _ in range(count)]
            tracing.emit(op.STORE, offset, mask, *values, buffers=[self.buffer])

    def _with_shape(self, shape: tuple[int, ...]) -> Tensor:
        differences = [a is not b and a != b for a, b in zip(self.shape, shape, strict=False)]
        if len(shape) != self.ndim or any(not is_run_time(x) and x for x in differences):
            known = "" if any(map(is_run_time, self.shape)) else f" of shape {self.shape}"
            raise CompileError(f"expected a slice of shape {shape}, got {self!r}{known}")
        if not tracing.current().is_checked:
            return replace(self, shape=shape)
        is_wrong = reduce(operator.or_, differences)
        message = (
            "expected a slice of shape ",
            *_shape_text(shape),
            f", but `{self.buffer.name}` gave ",
        )
        arithmetic.fault_if(arithmetic.truth(unwrap(is_wrong)), *message, *_shape_text(self.shape))
        return replace(self, shape=shape, is_valid=self.is_valid & (is_wrong == 0))

    def _load_row(self) -> Line:
        return self._as_one_line()[0]  # type: ignore[no-any-return]

    def _store_row(self, value: Line) -> None:
        self._as_one_line()[0] = value

    def _as_one_line(self) -> Tensor:
        if self.line_width:
            raise CompileError(
                f"{self!r} has lines for elements; index each of its axes to get one"
            )
        return self._grouped(len(self))

    def sum(self, *args: object, **options: object) -> NoReturn:
        raise CompileError(
            "a tensor has no reductions; use the builtins, as in `sum(x[i])` for a row and "
            "`sum(x.flat)` for all of it, or load a tile"
        )

    min = max = sum

    def __bool__(self) -> bool:
        raise CompileError("a tensor is neither true nor false; index it, or test `is not None`")

    def __eq__(self, other: object) -> bool:
        if other is None or isinstance(other, str):
            return False
        raise CompileError("tensors do not compare; index them first")

    def _refuse_copy(self, *_: object) -> NoReturn:
        raise CompileError("a kernel cannot copy a whole tensor; loop over it into a cl.local")

    __copy__ = __deepcopy__ = _refuse_copy

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        name = f" `{self.buffer.name}`" if self.buffer.name else ""
        lines = f" in lines of {self.line_width}" if self.line_width else ""
        return guarded_repr(f"the {self.ndim}-axis {self.dtype.name} tensor{name}{lines}")

    def _grouped(self, width: int) -> Tensor:
        return replace(
            self,
            shape=(*self.shape[:-1], self.shape[-1] // width),
            strides=(*self.strides[:-1], self.strides[-1] * width),
            line_width=width,
            lane_stride=self.strides[-1],
        )

    def _scalars(self) -> Tensor:
        """The same elements, with the lanes of a line as one more axis."""
        if not self.line_width:
            return self
        shape, strides = (*self.shape, self.line_width), (*self.strides, self.lane_stride)
        return replace(self, shape=shape, strides=strides, line_width=0)

    def _is_known_contiguous(self) -> bool:
        scalars = self._scalars()
        if self.layout:
            return False
        if any(map(is_run_time, scalars.shape + scalars.strides)):
            return scalars._sizes() in tracing.current().row_major_layouts
        return scalars.strides == row_major_strides(scalars.shape)

    def _sizes(self) -> tuple[Any, ...]:
        return tuple(x.ir if isinstance(x, Value) else x for x in self.shape + self.strides)

    def _element(self, key: Any, is_checked: bool) -> Tensor:
        element = self._view(key, is_checked)
        if element.shape:
            raise self._needs_element()
        return element

    def _needs_element(self) -> CompileError:
        return CompileError(
            f"this needs one element of {self!r}, so an integer index for each axis; to fill a row "
            "write `x[i, :] = value`, and to do more with a slice, loop over it"
        )

    def _view(self, key: Any, is_checked: bool) -> Tensor:
        axes = iter(zip(self.shape, self.strides, strict=True))
        offset, shape, strides, indices, extents = self.offset, [], [], [], []
        for entry in as_entries(key, self):
            extent, stride = (1, 0) if entry is None else next(axes)
            if entry is None or isinstance(entry, slice):
                start, count, step = _clamp(entry or slice(None), extent)
                shape.append(count)
                strides.append(stride * step)
            else:
                position = _integer(entry)
                indices.append(_from_end(position, extent) if is_checked else position)
                extents.append(extent)
                start = indices[-1]
                if isinstance(start, Value):
                    start = Value.of(_as_index(start))
            with tracing.may_wrap():  # an index that makes it do so is out of bounds
                offset = offset + start * stride
        is_inside = self._contains(indices, extents, is_checked)
        is_valid = self.is_valid & is_inside
        return replace(
            self, shape=tuple(shape), strides=tuple(strides), offset=offset, is_valid=is_valid
        )

    def _contains(self, indices: list[Any], extents: list[Any], is_checked: bool) -> Any:
        is_known = not any(map(is_run_time, indices + extents))
        if is_known and all(0 <= i < n for i, n in zip(indices, extents, strict=True)):
            return True
        if not is_checked:
            is_inside = True
            for position, extent in zip(indices, extents, strict=True):
                is_inside = is_inside & (position >= 0) & (position < extent)
            return is_inside
        if tracing.current().trusts_indices:
            return True
        # Compare in 64 bits where narrowing could bring a stray index back inside.
        type = tracing.current().index_type
        scalars = [unwrap(number) for number in indices + extents]
        if not all(type.holds(promotion.common_type([x]).highest) for x in scalars):
            type = I64
        fields: list[str | ir.Field] = [ir.Field(), ", "] * len(indices)
        index = ("(", *fields[:-1], ")") if len(indices) > 1 else fields[:1]
        shape = ("(", *fields[:-1], ")" if len(indices) > 1 else ",)")
        whose = "shape" if len(indices) == self.ndim else "indexed axes of shape"
        name = f"`{self.buffer.name}`" if self.buffer.name else "a tensor"
        parts = ("index ", *index, f" is out of bounds for {name} with {whose} ", *shape)
        operands = [arithmetic.cast(scalar, type) for scalar in scalars]
        check = tracing.emit(
            op.CHECK_BOUNDS, *operands, results=[BOOL], site=ir.Site("fault", parts)
        )
        return Value.of(check.result)

    def _load(self) -> Any:
        lanes: list[Value] = []
        for offset, mask, count in self._runs():
            results = [self.buffer.element] * count
            load = tracing.emit(op.LOAD, offset, mask, results=results, buffers=[self.buffer])
            lanes += map(Value.of, load.results)
        return Line(tuple(lanes)) if self.line_width else lanes[0]

    def _runs(self) -> list[ContiguousAccess]:
        """Where this element's lanes lie."""
        width, stride = self.line_width or 1, self.lane_stride
        if self.base is None and not is_run_time(stride) and stride == 1:
            return [
                ContiguousAccess(
                    _as_index(self.offset), arithmetic.truth(unwrap(self.is_valid)), width
                )
            ]
        if self.base is not None and (width == 1 or stride is None):
            return self._in_base(self.base)._runs()
        with tracing.may_wrap():
            offsets = [self.offset + lane * stride for lane in range(width)]
        lanes = (replace(self, offset=at, line_width=0, lane_stride=1) for at in offsets)
        return [run for lane in lanes for run in lane._runs()]

    def _in_base(self, base: Tensor) -> Tensor:
        if self.layout is None:
            pairs = zip(unravelled(self.offset, base.shape), base.strides, strict=True)
            with tracing.may_wrap():
                offset = sum((position * stride for position, stride in pairs), base.offset)
            return replace(base, offset=offset, is_valid=self.is_valid)
        with tracing.may_wrap():
            index = self.layout(*self.offset.coordinates)
        element = (base if isinstance(index, tuple) else base.flat)._element(
            index, is_checked=False
        )
        is_stray = self.is_valid & base.is_valid & (element.is_valid == 0)
        if tracing.current().is_checked:
            message = f"the layout of a view gives an index that is out of bounds for {base!r}"
            arithmetic.fault_if(arithmetic.truth(unwrap(is_stray)), message)
        return replace(element, is_valid=self.is_valid & element.is_valid)


def coordinate_tensor(buffer: ir.Buffer, shape: tuple[Any, ...]) -> Tensor:
    """A tensor whose elements' offsets are their own coordinates."""
    axes = range(len(shape))
    strides = tuple(_Point(tuple(int(n == axis) for n in axes)) for axis in axes)
    return Tensor(buffer, shape, strides, _Point((0,) * len(shape)))


def _grids() -> Any:
    """Tiles are built on tensors."""
    return importlib.import_module("cubelet.lang.tiles.grids")


def _inferred(shape: tuple[Any, ...], size: Any) -> tuple[Any, ...]:
    """Fills in the first -1. It stays, as an error, where any extent would do."""
    axis = next((axis for axis, n in enumerate(shape) if not is_run_time(n) and n == -1), None)
    if axis is None:
        return shape
    rest = math.prod(shape[:axis] + shape[axis + 1 :])
    extent = maths.select(rest > 0, size // maths.maximum(rest, 1), -1)
    return (*shape[:axis], extent, *shape[axis + 1 :])


def unravelled(position: Any, shape: tuple[Any, ...]) -> tuple[Any, ...]:
    coordinates = []
    for extent in reversed(shape[1:]):
        position, coordinate = divmod(position, maths.maximum(extent, 1))
        coordinates.append(coordinate)
    return (position, *reversed(coordinates))[: len(shape)]


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= extent
    return tuple(strides[::-1])


def _as_tuple(key: Any) -> tuple[Any, ...]:
    key = resolved(key)
    return key if isinstance(key, tuple) else (key,)


def as_entries(key: Any, owner: Any) -> list[Any]:
    """An entry for each axis of `owner`, and None for each new one."""
    entries = [resolved(entry) for entry in _as_tuple(key)]
    plain = [_if_plain(entry) for entry in entries]
    missing = owner.ndim - len(entries) + plain.count(None) + plain.count(Ellipsis)
    if missing < 0 or plain.count(Ellipsis) > 1:
        raise CompileError(f"too many indices for {owner!r}")
    gap = plain.index(Ellipsis) if Ellipsis in plain else len(entries)
    return [*entries[:gap], *[slice(None)] * missing, *entries[gap + 1 :]]


def is_position(entry: Any) -> bool:
    return not (entry is None or entry is Ellipsis or isinstance(entry, slice))


def _if_plain(entry: Any) -> Any:
    """`None` and `...` as they are, and 0 for the rest, whose `==` would emit code."""
    return entry if entry is None or entry is Ellipsis else 0


def _as_index(value: Any) -> ir.Value:
    return arithmetic.cast(unwrap(value), tracing.current().index_type)


def _shape_text(shape: tuple[Any, ...]) -> list[Any]:
    parts = [part for extent in shape for part in (_as_index(extent), ", ")]
    return ["(", *parts[:-1], ",)" if len(shape) == 1 else ")"]


def _integer(entry: Any) -> Any:
    if isinstance(entry, Value):
        if entry.dtype.is_integer:
            return DType.of(promotion.computed(entry.ir.type))(entry)
    elif hasattr(entry, "__index__") and not isinstance(entry, (bool, Line)):
        return entry.__index__()
    advice = "; int() makes one of a float" * isinstance(entry, (Value, float))
    raise CompileError(f"a tensor index is an integer or a slice, not {describe(entry)}{advice}")


def _from_end(index: Any, extent: Any) -> Any:
    return index + extent if isinstance(index, int) and index < 0 else index


def _clamp(span: slice, extent: Any) -> tuple[Any, Any, Any]:
    """The start, length and step of a slice."""
    start, stop, step = (
        None if bound is None else _integer(resolved(bound))
        for bound in (span.start, span.stop, span.step)
    )
    if step is None and start is None and stop is None:
        return 0, extent, 1
    if not any(isinstance(number, Value) for number in (start, stop, step, extent)):
        positions = range(extent)[start:stop:step]
        return positions.start, len(positions), positions.step
    index = DType.of(tracing.current().index_type)
    step = 1 if step is None else step
    if is_run_time(step):
        arithmetic.fault_if(arithmetic.truth(unwrap(step == 0)), "slice step cannot be zero")
        step = index(step)
    elif (step := int(step)) == 0:
        raise CompileError("slice step cannot be zero")
    is_forward = step > 0
    low = maths.select(is_forward, 0, -1)
    high = extent + low

    def clamped(bound: Any, if_absent: Any) -> Any:
        if bound is None:
            return if_absent
        if isinstance(bound, int):
            limit = index.element.highest
            bound = _from_end(max(min(bound, limit), -limit), extent)
        return maths.select(bound < low, low, maths.select(bound > high, high, index(bound)))

    start = clamped(start, maths.select(is_forward, low, high))
    stop = clamped(stop, maths.select(is_forward, high, low))
    count = stop - start if isinstance(step, int) and step == 1 else -((start - stop) // step)
    return start, maths.maximum(count, 0), step


def _require_divisible(extent: Any, width: int) -> None:
    trace = tracing.current()
    message = f"lines of {width} do not divide a last axis of length "
    if not is_run_time(extent):
        if extent % width:
            raise CompileError(f"{message}{int(extent)}")
    elif isinstance(extent.ir, ir.Param) and trace.is_unconditional():
        trace.divisibilities.append(tracing.Divisibility(extent.ir, width, trace.builder.locate()))
        extent.ir.multiple_of = max(extent.ir.multiple_of, width & -width)  # each launch checks it
    elif trace.is_checked:
        arithmetic.fault_if((extent % width != 0).ir, message, extent.ir)
