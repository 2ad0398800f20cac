"""The reductions and `ops.softmax`: they check a call, and pass it to `plans`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.copies.plans import copy
from cubelet.ops.copies.views import unaliased
from cubelet.ops.elementwise.plans import fill
from cubelet.ops.reductions import plans, rules

Axes: TypeAlias = int | Sequence[int] | None

_INTEGERS = cl.i8, cl.i16, cl.i32, cl.i64, cl.u8, cl.u16, cl.u32, cl.u64


@cl.replayed(any_length=True)
def sum(
    x: Any, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None, out: Any = None
) -> Any:
    """Integers are summed in 64 bits, and narrow floats in f32."""
    return _reduce("sum", x, axis, keepdims, out, dtype)


@cl.replayed(any_length=True)
def prod(
    x: Any, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None, out: Any = None
) -> Any:
    """In the types of `sum`."""
    return _reduce("prod", x, axis, keepdims, out, dtype)


@cl.replayed(any_length=True)
def mean(
    x: Any, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None, out: Any = None
) -> Any:
    """That of integers is an f64, and that of nothing is NaN."""
    return _reduce("mean", x, axis, keepdims, out, dtype)


@cl.replayed(any_length=True)
def min(x: Any, axis: Axes = None, keepdims: bool = False, *, out: Any = None) -> Any:
    """NaN if there is one."""
    return _reduce("min", x, axis, keepdims, out)


@cl.replayed(any_length=True)
def max(x: Any, axis: Axes = None, keepdims: bool = False, *, out: Any = None) -> Any:
    """NaN if there is one."""
    return _reduce("max", x, axis, keepdims, out)


@cl.replayed(any_length=True)
def argmin(x: Any, axis: Axes = None, keepdims: bool = False, *, out: Any = None) -> Any:
    """The first position of the least, or of NaN. Over several axes it is row-major."""
    return _reduce("argmin", x, axis, keepdims, out)


@cl.replayed(any_length=True)
def argmax(x: Any, axis: Axes = None, keepdims: bool = False, *, out: Any = None) -> Any:
    """The first position of the greatest, or of NaN. Over several axes it is row-major."""
    return _reduce("argmax", x, axis, keepdims, out)


@cl.replayed(any_length=True)
def logsumexp(
    x: Any, axis: Axes = None, keepdims: bool = False, *, dtype: Any = None, out: Any = None
) -> Any:
    """`log(sum(exp(x)))`, without overflow. That of nothing is -inf."""
    operands.floats("x", x)
    return _reduce("logsumexp", x, axis, keepdims, out, dtype)


@cl.replayed(any_length=True)
def reduce(
    f: Callable[[Any, Any], Any],
    x: Any,
    axis: Axes = None,
    keepdims: bool = False,
    *,
    initial: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """The last value that `scan` would give. `initial` comes before the first element."""
    rule, source = rule_of_function(f, x, dtype), operands.numbers("x", x)
    reduced = checked_axes(axis, source.ndim)
    first = None if initial is None else operands.scalar("initial", initial, rule.accumulator)
    is_empty = not math.prod(source.shape[n] for n in reduced)
    if is_empty and first is None:
        raise cl.ArgumentError(
            f"argument `x` has shape {source.shape}, so `axis` {axis} needs `initial`"
        )
    is_new, shape = out is None, _shape_of_result(source, reduced, keepdims)
    out, result = operands.result(out, x, shape, rule.accumulator)
    if is_empty:
        fill(result, first)
    else:
        _reduce_into(result, is_new, source, reduced, rule.quickest, initial=first)
    return out


def rule_of_function(f: Any, x: Any, dtype: Any) -> rules.Ordered:
    given = operands.numbers("x", x).dtype
    chosen = given if dtype is None else operands.dtype("dtype", dtype)
    if chosen.lanes > 1 or given.is_complex > chosen.is_complex:
        raise cl.ArgumentError(f"argument `dtype` is {chosen.name}, which cannot hold {given.name}")
    return rules.Ordered(operands.function("f", f), chosen)


@cl.replayed(any_length=True)
def softmax(x: Any, axis: int = -1, *, dtype: Any = None, out: Any = None) -> Any:
    """`exp(x)`, scaled so that it sums to 1 along `axis`. Narrow floats are computed in f32."""
    return _softmax(x, axis, dtype, out, is_log=False)


@cl.replayed(any_length=True)
def log_softmax(x: Any, axis: int = -1, *, dtype: Any = None, out: Any = None) -> Any:
    """The logarithm of `softmax`, also where that would round to 0."""
    return _softmax(x, axis, dtype, out, is_log=True)


def _softmax(x: Any, axis: int, asked: Any, out: Any, is_log: bool) -> Any:
    source = operands.floats("x", x)
    along = operands.axis(axis, source.ndim)
    asked = result_type("logsumexp", source, asked)
    rule, dtype = rules.rule_and_result("logsumexp", source.dtype, asked)
    assert isinstance(rule, rules.Exponentials)
    out, result = operands.result(out, x, source.shape, dtype, asked or rule.accumulator)
    if result.size:
        plans.softmax(unaliased(source, result), result, along, rule, is_log)
    return out


def result_type(name: str, source: cl.Array, given: Any) -> cl.DType | None:
    """The checked argument `dtype`."""
    if given is None:
        return None
    if name == "logsumexp":
        return operands.dtype("dtype", given, operands.FLOATS)
    inexact = (cl.c64, cl.c128) if source.dtype.is_complex else (*operands.FLOATS, cl.c64, cl.c128)
    takes_integers = name != "mean" and not source.dtype.is_complex
    return operands.dtype("dtype", given, (*_INTEGERS, *inexact) if takes_integers else inexact)


def _reduce(name: str, x: Any, axis: Axes, keepdims: bool, out: Any, asked: Any = None) -> Any:
    source = operands.numbers("x", x)
    reduced, asked = checked_axes(axis, source.ndim), result_type(name, source, asked)
    shape = _shape_of_result(source, reduced, keepdims)
    rule, dtype = rules.rule_and_result(name, source.dtype, asked)
    if isinstance(rule, rules.Search):
        dtype = operands.position_type(source)
    if name == "mean" and dtype is cl.f64 and not source.device.target.has_native(cl.f64):
        raise cl.UnsupportedError(
            f"this mean is an f64, which {source.device} lacks; give `dtype=cl.f32`"
        )
    count = math.prod(source.shape[n] for n in reduced)
    if not count and name not in ("sum", "prod", "mean", "logsumexp"):
        raise cl.ArgumentError(
            f"argument `x` has shape {source.shape}, so there is no {name} along `axis` {axis}"
        )
    wider = [rule.accumulator] if dtype.is_float and not asked else []
    is_new = out is None
    out, result = operands.result(out, x, shape, dtype, *wider)
    _reduce_into(result, is_new, source, reduced, rule, divisor=count if name == "mean" else None)
    return out


def _shape_of_result(source: cl.Array, reduced: list[int], keepdims: bool) -> tuple[int, ...]:
    operands.require_choice("keepdims", keepdims, [False, True])
    kept = [1 if n in reduced else extent for n, extent in enumerate(source.shape)]
    return tuple(extent for n, extent in enumerate(kept) if keepdims or n not in reduced)


def _reduce_into(
    result: cl.Array,
    is_new: bool,
    source: cl.Array,
    reduced: list[int],
    rule: rules.Rule,
    **ends: Any,
) -> None:
    if not result.size:
        return
    is_apart = is_new or not result.overlaps(source)
    target = result if is_apart else cl.empty(result.shape, result.dtype, like=result)
    kept = _shape_of_result(source, reduced, keepdims=True)
    plans.reduce(source, target.reshape(kept), reduced, rule, **ends)
    if not is_apart:
        copy(target, result)


def checked_axes(given: Axes, rank: int) -> list[int]:
    if given is None:
        return list(range(rank))
    found = [
        operands.axis(axis, rank)
        for axis in (given if isinstance(given, (tuple, list)) else [given])
    ]
    if len(set(found)) < len(found):
        raise cl.ArgumentError(f"argument `axis` is {given!r}, which names an axis twice")
    return sorted(found)
