"""Records tile operations, and the functions of scalars that they apply to their elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import arithmetic, tracing
from cubelet.lang.functions import func
from cubelet.lang.values import Line, TileOperand, Value, describe, is_numeric, resolved, unwrap

Shape: TypeAlias = tuple[int, ...]


def require_cubes() -> None:
    tracing.require_cubes("a tile", "kernel.cubes(count)")


def emit(
    opcode: ir.Opcode,
    *operands: ir.Value,
    shape: Shape = (),
    results: Sequence[ir.ScalarType] = (),
    **options: Any,
) -> list[ir.Value]:
    """The results are tiles of that shape, or else scalars."""
    require_cubes()
    emitted = tracing.emit(opcode, *operands, results=results, **options)
    for result in emitted.results:
        result.shape = shape
    return emitted.results


def function_of(
    build: Callable[..., Any], types: Sequence[ir.ScalarType]
) -> tuple[ir.Function, list[ir.Value]]:
    """`build`, which gives None, a scalar or a tuple of them, and the values that it closes over.

    Those become the function's last parameters.
    """
    trace = tracing.in_kernel()
    function = ir.Function([ir.Value(type) for type in types])
    older_locals = set(trace.locals)
    with trace.builder.inside(function.body), _in_element(trace):
        outcome = build(*map(Value.of, function.params))
        results = outcome if isinstance(outcome, tuple) else () if outcome is None else (outcome,)
        function.results = [arithmetic.typed(_element(result)) for result in results]
    _move_out_positions(function.body, trace.builder.region)
    for inner in ir.walk(function.body):
        _require_elementwise(inner, older_locals, trace)
    return function, function.close()


@contextmanager
def _in_element(trace: tracing.Trace) -> Iterator[None]:
    before, trace.in_element = trace.in_element, True
    try:
        yield
    finally:
        trace.in_element = before


def _move_out_positions(inner: ir.Region, outer: ir.Region) -> None:
    """Passes that renumber cubes look for these only in the kernel's own body."""
    for each in list(inner):
        if each.opcode in (op.CUBE_POS, op.CUBE_COUNT):
            inner.remove(each)
            outer.append(each)
        for region in each.regions:
            _move_out_positions(region, outer)


def _element(result: Any) -> Any:
    if isinstance(result, (Line, TileOperand)) or not is_numeric(result):
        raise CompileError(f"an element of a tile is one number, not {describe(result)}")
    return unwrap(result)


def _require_elementwise(inner: ir.Op, older_locals: set[ir.Buffer], trace: tracing.Trace) -> None:
    """No result may depend on which unit holds an element."""
    if inner.opcode in op.ON_TILES or any(operand.shape for operand in inner.operands):
        what = "use a tile; pass it to `map` as a further argument"
    elif inner.opcode.convergence is not ir.Scope.UNIT or inner.opcode.feature:
        what = "work together with other units; index, reduce or scan the tile instead"
    elif inner.opcode is op.UNIT_POS:
        what = "ask which unit runs it; pass it tiles from cl.indices"
    elif older_locals.isdisjoint(inner.buffers):
        return
    elif inner.opcode is op.LOAD and (trace.runs_cubes or trace.may_run_cubes):
        trace.needs_cubes = True  # where every unit's local memory holds the same
        return
    else:
        what = "use a unit's own cl.local memory; use cl.shared"
    raise CompileError(f"what is applied to a tile's elements cannot {what}", inner.location)


@func
def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def per_element_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's function, which is compiled once and runs for many elements."""
    if not callable(function):
        raise CompileError(f"expected a function, got {describe(function)}")
    return lambda *arguments: tracing.in_kernel().repeatedly(lambda: _call(function, *arguments))


def broadcast_shape(operands: Sequence[Any]) -> Shape:
    shapes = [operand.shape for operand in operands if isinstance(operand, TileOperand)]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, dict.fromkeys(shapes)))
        raise CompileError(f"tiles of shapes {listed} do not broadcast together") from None


def mapped(build: Callable[..., Any], operands: Sequence[Any]) -> list[ir.Value]:
    """`build` of each element, with NumPy's broadcasting. Other operands stand for all."""
    operands = list(map(resolved, operands))
    for operand in operands:
        if isinstance(operand, Line):
            raise CompileError(f"{operand!r} cannot meet a tile; take one of its lanes")
    shape = broadcast_shape(operands)
    tiles = [operand.ir for operand in operands if isinstance(operand, TileOperand)]
    axes = [range(len(shape) - len(tile.shape), len(shape)) for tile in tiles]

    def of_elements(_: Any, elements: Sequence[Value]) -> Any:
        remaining = iter(elements)
        return build(*(next(remaining) if isinstance(x, TileOperand) else x for x in operands))

    return tabulated(shape, of_elements, tiles, axes)


def tabulated(
    shape: Shape,
    build: Callable[[Sequence[Value], Sequence[Value]], Any],
    tiles: Sequence[ir.Value] = (),
    axes: Sequence[Sequence[int | None]] = (),
) -> list[ir.Value]:
    """Tiles of `build(coordinates, elements)`. Each axis of a tile runs along one of the result."""
    rank, index = len(shape), tracing.in_kernel().index_type
    function, captured = function_of(
        lambda *params: build(params[:rank], params[rank:]),
        [*[index] * rank, *(tile.type for tile in tiles)],
    )
    followed = tuple(
        tuple(axis if extent > 1 else None for axis, extent in zip(along, tile.shape, strict=True))
        for tile, along in zip(tiles, axes, strict=True)
    )
    return emit(
        op.TILE_MAP if function.is_pure else op.TILE_VISIT,
        *tiles,
        *captured,
        shape=shape,
        results=[result.type for result in function.results],
        function=function,
        axes=followed,
        extents=shape,
    )
