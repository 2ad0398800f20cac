"""Checks a call, allocates its results, and states it with images and filters in normal form."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.conv import direct, layouts, nibbles
from cubelet.ops.conv.products import Solver
from cubelet.ops.conv.shapes import Geometry, Shapes
from cubelet.ops.conv.staging import OperandCopies
from cubelet.ops.matmul.factors import Factor, Planar, term, unconjugated
from cubelet.ops.matmul.running import Tactics
from cubelet.ops.matmul.statement import (
    Statement,
    renaming_arguments,
    require_conjugates,
    with_disjoint_terms,
)
from cubelet.ops.matmul.task import Task

_TERMS = frozenset(inspect.getfullargspec(Statement.__init__).kwonlyargs) - {"combine"}


def convolve(
    solve: Callable[[Solver, Task], None],
    given: dict[str, Any],
    shape: Any,
    geometry: Geometry,
    /,
    *,
    out: Any = None,
    out_dtype: Any = None,
    algorithm: Any = None,
    split_k: int | None = None,
    split_k_mode: str = "parallel",
    conjugate: Sequence[bool] = (False, False),
    **terms: Any,
) -> Any:
    """`given` has the two operands by name, and `shape` is that of a gradient."""
    if unknown := terms.keys() - _TERMS:
        raise cl.ArgumentError(f"argument `{min(unknown)}` is not an option of a convolution")
    if any(isinstance(x, Planar) for x in (out if isinstance(out, tuple) else [out])):
        raise cl.ArgumentError("argument `out` is Planar, which a convolution does not give")
    tactics = Tactics.of(algorithm, split_k, split_k_mode)
    factors = _factors(given, conjugate)
    arrays = {role: factor.matrices for role, factor in factors.items()}
    shapes = Shapes(arrays, shape, geometry)
    with renaming_arguments(**dict(zip("ab", given, strict=True))):
        stated = _statement(factors, shapes, terms)
        return stated.solved(
            lambda task: _run(solve, task, arrays, shapes, tactics), out, out_dtype
        )


def _factors(given: dict[str, Any], conjugate: Sequence[bool]) -> dict[str, Factor]:
    require_conjugates(conjugate)
    factors = {}
    by_default = False, "dy" in given  # a gradient is the adjoint
    for (name, value), asked, usual in zip(given.items(), conjugate, by_default, strict=True):
        value, is_conjugated = unconjugated(value, asked != usual)
        array = operands.array(name, value)
        if (dtype := layouts.widened(array.dtype)).part in (cl.b1, cl.e2m1):
            raise cl.ArgumentError(f"argument `{name}` is {dtype.name}; cast it to a wider type")
        factors[name] = Factor(array, array.shape, dtype, value, is_conjugated)
    return factors


def _statement(factors: dict[str, Factor], shapes: Shapes, terms: dict[str, Any]) -> Statement:
    layout, extents = shapes.layouts[shapes.result], shapes.extents[shapes.result]
    if terms.get("bias") is not None:
        bias = term("bias", terms["bias"])
        if bias.ndim == 1 and len(bias) not in (1, extents.channels):
            counts = f"{len(bias)} entries, and the result {extents.channels} channels"
            raise cl.ArgumentError(f"argument `bias` has {counts}")
        terms["bias"] = layout.along_channels(bias, extents.channels)
    if layout.grain and isinstance(arguments := terms.get("epilogue_args"), (tuple, list)):
        terms["epilogue_args"] = [layout.along_channels(x, extents.channels) for x in arguments]
    left, right = factors.values()
    stated = Statement(left, right, layout.shape(extents), **terms)
    are_near = (shapes.layouts[role].has_near_channels(x.matrices) for role, x in factors.items())
    if layout.name == "channels_first" and any(are_near):
        stated.order = layout.axes
    return stated


def _run(
    solve: Callable[[Solver, Task], None],
    task: Task,
    arrays: dict[str, cl.Array],
    shapes: Shapes,
    tactics: Tactics,
) -> None:
    layout, outs = shapes.layouts[shapes.result], task.outs
    task = with_disjoint_terms(task, task.overwrites).with_terms(layout.channels_last)
    results = tuple(layout.channels_last(out, is_read=False) for out in outs)
    in_words = nibbles.can_multiply_in_words(arrays, shapes, task)
    a, b = (_normal(role, array, shapes, in_words) for role, array in arrays.items())
    task = task._replace(a=a, b=b, outs=results)
    task = task.with_results(lambda x: shapes.grouped(shapes.result, x))
    if a.size and b.size:
        room = -_bytes([a, b]) if layout.grain else _bytes(outs)  # interleaved ones are copies
        task = nibbles.in_words(task, arrays, shapes) if in_words else task
        solve(Solver(shapes.windows, tactics, OperandCopies(task, room)), task)
    else:
        direct.finish_unreached(task)
    for result, out in zip(results, outs, strict=True):
        layout.restore(result, out)


def _normal(role: str, array: cl.Array, shapes: Shapes, in_words: bool) -> Any:
    """A filter that has to be copied is laid out as its product will read it."""
    is_filter = role == "w"
    is_transposed, is_flipped = is_filter and shapes.result == "x", is_filter and shapes.flip
    widens = not (in_words and nibbles.can_stay_packed(role, shapes))
    arranged = shapes.layouts[role].channels_last(
        array, is_transposed=is_transposed, is_flipped=is_flipped, widens=widens
    )
    return shapes.grouped(role, arranged)


def _bytes(arrays: Sequence[cl.Array]) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays)
