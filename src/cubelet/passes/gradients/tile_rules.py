"""The gradients of tile operations. What they do to an element comes from the scalars' rules."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import compress
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import BF16, F16, TF32
from cubelet.lang import atomics, tracing
from cubelet.lang.gradients.rules import working_type
from cubelet.lang.maths import isnan, maximum, minimum, select
from cubelet.lang.tensors import Tensor, row_major_strides
from cubelet.lang.tiles import recording, reductions, shaping
from cubelet.lang.tiles.tile import Tile, indices
from cubelet.lang.values import DType, Value
from cubelet.passes.gradients import pruning
from cubelet.passes.gradients.building import ALWAYS
from cubelet.passes.gradients.reverse import (
    Reversal,
    Rule,
    gradient_or_zeros,
    in_working_type,
    is_finite_constant,
)
from cubelet.passes.tiles.graph import scalars_of, tiles_of


def only_moves(op: ir.Op | None) -> bool:
    """Whether it is a view of one tile, perhaps cast to another float type."""
    if op is None or op.opcode is not opcodes.TILE_MAP or len(op.operands) != 1:
        return False
    function, (source,) = op.attributes["function"], op.operands
    steps = [(x.opcode, x.operands, x.results) for x in function.body]
    is_view = not steps and function.results == function.params[-1:]
    is_cast = steps == [(opcodes.CAST, function.params[-1:], function.results)]
    return bool(source.shape) and (is_view or (is_cast and op.result.type.is_float))


def _map(reversal: Reversal, op: ir.Op) -> None:
    shape, axes = op.attributes["extents"], [*op.attributes["axes"], *[()] * len(op.operands)]
    are_aligned = [
        operand.shape == shape and all(x in (n, None) for n, x in enumerate(followed))
        for operand, followed in zip(op.operands, axes, strict=False)
    ]
    if only_moves(op):
        reversal.settle([] if are_aligned[0] else op.results)
        found = {0: (reversal.gradients[op.result], reversal.sources.get(op.result))}
    else:
        found = _of_elements(reversal, op, are_aligned)
    for place, (gradient, source) in found.items():
        operand, followed = op.operands[place], axes[place]
        total: Any = Tile.of(gradient)
        if repeated := [n for n, extent in enumerate(shape) if extent > 1 and n not in followed]:
            total = in_working_type(gradient, operand).sum(repeated, keepdims=True)
        if not operand.shape:
            (total,) = shaping.items(total)
        elif not are_aligned[place]:
            places = [followed.index(n) if n in followed else None for n in range(len(shape))]
            total = shaping.viewed(total, operand.shape, places)
        reversal.add(operand, total.ir, reversal.is_steady(gradient), source)


def _of_elements(
    reversal: Reversal, op: ir.Op, are_aligned: list[bool]
) -> dict[int, tuple[ir.Value, ir.Value | None]]:
    """By an operand's place: a gradient of the map's whole shape, and any source of that."""
    function, shape = op.attributes["function"], op.attributes["extents"]
    operands, params = list(map(reversal.value, op.operands)), function.params[len(shape) :]
    tables, tiles = (reversal.gradients, reversal.sources), tiles_of(operands)
    given = list(dict.fromkeys(table[x] for table in tables for x in op.results if x in table))
    found: dict[int, tuple[ir.Value, ir.Value | None]] = {}

    def build(at: Sequence[Value], elements: Sequence[Value]) -> tuple[Value, ...]:
        element_of: dict[Any, ir.Value] = dict(
            zip(given, (x.ir for x in elements[len(tiles) :]), strict=True)
        )
        tile_of: dict[Any, ir.Value] = {element: tile for tile, element in element_of.items()}
        reversal.context.steady.update(y for x, y in element_of.items() if reversal.is_steady(x))
        arguments = [*(x.ir for x in (*at, *elements[: len(tiles)])), *scalars_of(operands)]
        inner = reversal.of_call(function, arguments)
        for own, outer in zip(function.results, op.results, strict=True):
            gradient, source = (element_of.get(table.get(outer)) for table in tables)
            inner.add(own, gradient, source=source)
        inner.run(function.body, unsettled=list(compress(params, are_aligned)))
        inner.settle([x for x, source in inner.sources.items() if source not in tile_of])
        for place, param in enumerate(params):
            if param in inner.gradients:
                found[place] = inner.gradients[param], tile_of.get(inner.sources.get(param))
        return tuple(Value.of(gradient) for gradient, _ in found.values())

    axes = [*op.attributes["axes"], *[range(len(shape))] * len(given)]
    results = recording.tabulated(shape, build, [*tiles, *given], axes)
    made = tracing.current().builder.region[-1]
    pruning.prune_function(made, results, reversal.context.arguments)
    # Where a gradient only passes through, as in a sum, no new tile stands for it.
    pulled = made.attributes["function"]
    pairs = zip(pulled.params[len(shape) :], made.operands, strict=True)
    passed = {param: tile for param, tile in pairs if tile in given}
    results = [passed.get(x, y) for x, y in zip(pulled.results, results, strict=True)]
    for (place, (element, source)), tile in zip(found.items(), results, strict=True):
        found[place] = tile, source
        if reversal.is_steady(element):
            reversal.context.steady.add(tile)
    return found


def _items(reversal: Reversal, op: ir.Op) -> None:
    (tile,) = op.operands
    gradients = [Value.of(gradient_or_zeros(reversal.gradients.get(x), x)) for x in op.results]

    def build(at: Sequence[Value], _: Any) -> Any:
        place, chosen = shaping.row_major_position(at, tile.shape), gradients[0]
        for n, gradient in enumerate(gradients[1:], 1):
            chosen = select(place == n, gradient, chosen)
        return chosen

    is_steady = all(reversal.is_steady(reversal.gradients.get(x)) for x in op.results)
    reversal.add(tile, recording.tabulated(tile.shape, build)[0], is_steady)


def _product(reversal: Reversal, op: ir.Op) -> None:
    (a, b), given = op.operands, reversal.gradients[op.result]
    kind = DType.of(_factor_type(a.type, given.type))
    gradient, left, right = (kind(Tile.of(x)) for x in (given, *map(reversal.value, op.operands)))
    if reversal.varies(a):
        right = right if _is_data(b) else _where_used(right, gradient, -2)
        reversal.add(a, (gradient @ _transposed(right)).ir)
    if reversal.varies(b):
        left = left if _is_data(a) else _where_used(left, gradient, -1)
        reversal.add(b, (_transposed(left) @ gradient).ir)


def _factor_type(operand: ir.ScalarType, gradient: ir.ScalarType) -> ir.ScalarType:
    """Of the backward products' operands, which must have the gradient's range."""
    if operand is F16 and gradient is not F16:
        return TF32  # which holds any f16
    return operand if operand.bits >= 16 else BF16


def _transposed(tile: Tile) -> Tile:
    return tile.transpose(*range(tile.ndim - 2), -1, -2)


def _is_data(tile: ir.Value) -> bool:
    """Whether it was loaded, with finite padding."""
    while only_moves(tile.op):
        tile = tile.op.operands[0]  # type: ignore[union-attr]
    pad = tile.op.operands[0] if tile.op and tile.op.opcode is opcodes.TILE_LOAD else None
    return is_finite_constant(pad)


def _where_used(operand: Tile, gradient: Any, axis: int) -> Any:
    """A row that is computed from padding may be NaN, and 0 times that would spoil a sum."""
    return select(gradient.any(axis, keepdims=True), operand, operand.dtype(0))


class _Takes:
    """An element may be taken many times, so its gradients meet in shared memory."""

    def __init__(self) -> None:
        self._buffers: dict[ir.ScalarType, ir.Buffer] = {}

    def __call__(self, reversal: Reversal, op: ir.Op) -> None:
        (source, places), given = op.operands, reversal.gradients[op.result]
        if op.attributes.get("keeps_order"):
            reversal.add(source, Tile.of(given).reshape(source.shape).ir)
            return
        type, size = working_type(source.type), Tile.of(source).size
        buffer = self._buffers.setdefault(type, ir.Buffer(ir.Space.SHARED, type, "gradients"))
        buffer.count = max(buffer.count, size)
        sums = Tensor(buffer, source.shape, row_major_strides(source.shape)).tiles(source.shape)
        sums[(0,) * len(source.shape)] = 0

        def add(place: Value, gradient: Value) -> None:
            atomics.access(buffer, place, Value.of(ALWAYS), "add", "relaxed", gradient)

        Tile.elementwise(add, [Tile.of(reversal.value(places)), Tile.of(given)])
        reversal.add(source, sums[(0,) * len(source.shape)].ir)


def _combining_opcode(op: ir.Op) -> ir.Opcode | None:
    function = op.attributes["function"]
    if len(function.body) != 1 or len(op.operands) != 1:
        return None
    (only,) = function.body
    is_plain = {*only.operands} == {*function.params} and only.results == function.results
    return only.opcode if is_plain else None


def _reduce(reversal: Reversal, op: ir.Op) -> None:
    opcode, source, axis = _combining_opcode(op), op.operands[0], op.attributes["axis"]
    if opcode is opcodes.ADD:
        given = reversal.gradients[op.result]
        spread = shaping.broadcast(Tile.of(given), source.shape)
        reversal.add(source, spread.ir, reversal.is_steady(given))
    elif opcode in (opcodes.MIN, opcodes.MAX):  # ties share alike, as in `torch.amax`
        axes, first = [axis], op
        while first.attributes["continues"] and source.op:
            first, (source,) = source.op, source.op.operands
            axes.append(first.attributes["axis"])
        elements, extreme = (Tile.of(reversal.value(x)) for x in (source, op.result))
        wins = (elements == extreme) | isnan(elements)
        gradient = in_working_type(reversal.gradients[op.result], source)
        reversal.add(source, select(wins, gradient / wins.sum(axes, keepdims=True), 0).ir)
    else:
        _Recurrence(reversal, op).differentiate()


def _scan(reversal: Reversal, op: ir.Op) -> None:
    if _combining_opcode(op) is not opcodes.ADD:
        _Recurrence(reversal, op).differentiate()
        return
    source, axis = op.operands[0], op.attributes["axis"]
    gradient = _flipped(in_working_type(reversal.gradients[op.result], source), axis)
    reversal.add(source, _flipped(gradient.cumsum(axis), axis).ir)


def _moved(tile: Tile, axis: int, source_of: Callable[[Any], Any]) -> Any:
    def place(at: Sequence[Any]) -> Any:
        moved = [source_of(x) if n == axis else x for n, x in enumerate(at)]
        return shaping.row_major_position(moved, tile.shape)

    return shaping.taken(tile, tile.shape, place)


def _flipped(tile: Tile, axis: int) -> Any:
    return _moved(tile, axis, lambda n: tile.shape[axis] - 1 - n)


class _Recurrence:
    """Any scan is `y[i] = f(y[i - 1], x[i])`, and a reduction is its last element.

    The whole gradient of `y[i]` is its own, plus that of `y[i + 1]` times the slopes of `f`. Such
    affine steps compose, so a second scan, from the far end, finds them all.
    """

    def __init__(self, reversal: Reversal, op: ir.Op) -> None:
        self._reversal, self._op, self._axis = reversal, op, op.attributes["axis"]
        operands = list(map(reversal.value, op.operands))
        self._inputs, self._scalars = list(map(Tile.of, tiles_of(operands))), scalars_of(operands)
        self._shape = self._inputs[0].shape
        self._last = self._shape[self._axis] - 1
        self._floats = [n for n, result in enumerate(op.results) if reversal.varies(result)]
        options: Any = op.attributes | {"commutes": False, "results": [x.type for x in op.results]}
        scanned = recording.emit(opcodes.TILE_SCAN, *operands, shape=self._shape, **options)
        self._outputs = list(map(Tile.of, scanned))

    def differentiate(self) -> None:
        op, axis, count = self._op, self._axis, len(self._inputs)
        totals, positions = self._totals(), indices(self._shape)[axis]
        earlier = [_moved(x, axis, lambda n: maximum(n - 1, 0)) for x in self._outputs]
        places = [n for n, x in enumerate(op.operands) if self._reversal.varies(x)]

        def of_elements(position: Any, *elements: Any) -> tuple[Any, ...]:
            own = dict(zip(self._floats, elements[2 * count :], strict=True))
            found = self._pulled_back(elements[: 2 * count], own)[count:]
            return tuple(select(position == 0, own.get(n, 0), found[n]) for n in places)

        gradients = recording.mapped(of_elements, [positions, *earlier, *self._inputs, *totals])
        for n, gradient in zip(places, map(Tile.of, gradients), strict=True):
            self._reversal.add(op.operands[n], (gradient if n < count else gradient.sum()).ir)

    def _totals(self) -> list[Tile]:
        op, axis, last, floats = self._op, self._axis, self._last, self._floats
        results = [op.results[n] for n in floats]
        seeds = [Tile.of(gradient_or_zeros(self._reversal.gradients.get(x), x)) for x in results]
        if op.opcode is opcodes.TILE_REDUCE:
            seeds = [select(indices(self._shape)[axis] == 0, seed, 0) for seed in seeds]
        else:
            seeds = [_flipped(seed, axis) for seed in seeds]
        outputs = [_flipped(x, axis) for x in self._outputs]
        later = [_moved(x, axis, lambda n: minimum(last - n + 1, last)) for x in self._inputs]

        def slopes(*elements: Any) -> tuple[Any, ...]:
            ones = [{n: DType.of(working_type(op.results[n].type))(1)} for n in floats]
            columns = [self._pulled_back(elements, one) for one in ones]
            return tuple(seeds[0].dtype(column[row]) for row in floats for column in columns)

        matrix = list(map(Tile.of, recording.mapped(slopes, [*outputs, *later])))
        tiles = [*map(seeds[0].dtype, seeds), *matrix]
        totals = reductions.scanned(tiles[0], tiles[1:], _composed(len(floats)), axis)
        return [_flipped(total, axis) for total in totals[: len(floats)]]

    def _pulled_back(self, elements: Sequence[Any], seeds: dict[int, Any]) -> list[Any]:
        function = self._op.attributes["function"]
        arguments = [*(x.ir for x in elements), *self._scalars]
        given = [seeds[n].ir if n in seeds else None for n in range(len(self._inputs))]
        found = self._reversal.pulled_back(function, arguments, given)
        return [Value.of(x) if x else 0 for x in found]


def _composed(size: int) -> Callable[[Any, Any], tuple[Any, ...]]:
    """For steps that are a vector and then a matrix's rows."""

    def applied(matrix: Sequence[Any], row: int, column: Sequence[Any]) -> Any:
        pairs = zip(matrix[row * size :], column, strict=False)
        return reduce(operator.add, (select((a == 0) | (b == 0), 0, a * b) for a, b in pairs))

    def compose(first: Any, second: Any) -> tuple[Any, ...]:
        rows, earlier, later = range(size), first[size:], second[size:]
        vector = [second[row] + applied(later, row, first[:size]) for row in rows]
        return *vector, *(applied(later, row, earlier[n::size]) for row in rows for n in rows)

    return compose


def rules() -> dict[ir.Opcode, Rule]:
    """For one kernel."""
    return {
        opcodes.TILE_MAP: _map,
        opcodes.TILE_VISIT: _map,
        opcodes.TILE_ITEMS: _items,
        opcodes.TILE_PRODUCT: _product,
        opcodes.TILE_TAKE: _Takes(),
        opcodes.TILE_REDUCE: _reduce,
        opcodes.TILE_SCAN: _scan,
    }
