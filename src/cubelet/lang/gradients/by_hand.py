"""Calls of functions whose bodies are not differentiated: the gradient is given by hand."""

from collections.abc import Callable
from functools import partial
from inspect import BoundArguments
from typing import Any

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir.nodes import taken_from_outside
from cubelet.lang import arithmetic, tracing
from cubelet.lang.functions import DeviceFunction
from cubelet.lang.gradients import marks, rules
from cubelet.lang.gradients.recording import call_as_a_kernel_would, record
from cubelet.lang.values import (
    DType,
    Line,
    TileOperand,
    Value,
    describe,
    is_numeric,
    is_run_time,
    resolved,
    unwrap,
)


def call(marked: DeviceFunction, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`run(*args, **kwargs)`, which computes `marked`, in code that will be differentiated."""
    trace, name = tracing.in_kernel(), marked.function.__name__
    if tiles := [x for x in args if isinstance(x, TileOperand)]:
        return tiles[0].elementwise(lambda *elements: call(marked, run, elements, kwargs), args)
    bound = _bound(marked, args, kwargs)
    detached = [Value.of(marks.copy(marks.DETACH, x.ir)) if _varies(x) else x for x in bound.args]
    body: ir.Region = []
    result = record(body, 0, partial(run, *detached, **bound.kwargs))
    reason = f"{name}() like this; a gradient by hand is for positional scalars and a float result"
    if marked.hand_gradient is None:
        reason = f"the intrinsic {name}(); give it a gradient with @{name}.gradient"
    _refuse_if_varying(reason, taken_from_outside(body))
    trace.builder.region += body
    if not is_numeric(result):
        raise CompileError(f"cl.grad needs {name}() to give one float, not {describe(result)}")
    lanes = [
        arithmetic.typed(unwrap(x)) for x in (result if isinstance(result, Line) else [result])
    ]
    _refuse_if_varying(reason, lanes)
    varying = [x.ir for x in bound.args if _varies(x)]
    if varying and marked.hand_gradient and lanes[0].type.is_float and not isinstance(result, Line):
        return _with_slopes(marked, bound, Value.of(lanes[0]))
    _refuse_if_varying(reason, varying)
    return result


def _bound(marked: DeviceFunction, args: Any, kwargs: Any) -> BoundArguments:
    """The arguments as the function's body gets them."""
    try:
        bound = marked.signature.bind(*map(resolved, args), **kwargs)
    except TypeError as error:
        raise CompileError(f"{marked.function.__name__}(): {error}") from None
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        if isinstance(annotation := marked.annotations.get(name), DType):
            bound.arguments[name] = annotation(value)
    return bound


def _with_slopes(marked: DeviceFunction, bound: BoundArguments, result: Value) -> Value:
    """The gradient's code is kept aside, and copied in by each pass that needs it."""
    trace, name = tracing.in_kernel(), marked.function.__name__
    is_method = next(iter(bound.arguments), "") in ("self", "cls")
    arguments, slopes = bound.args[is_method:], ir.Function([])
    assert marked.hand_gradient is not None
    gradient = partial(call_as_a_kernel_would, marked.hand_gradient, bound.args, bound.kwargs)
    given = record(slopes.body, trace.derivative_order - 1, gradient)
    given = list(given) if isinstance(given, (tuple, list)) else [given]
    if len(given) > len(arguments):
        raise CompileError(
            f"the gradient of {name}() gives {len(given)} derivatives for {len(arguments)} "
            f"argument{'s' * (len(arguments) != 1)}"
        )
    covered = []
    for position, argument in enumerate(arguments):
        slope = given[position] if position < len(given) else None
        if not _varies(argument):
            continue
        if slope is None:
            reason = f"{name}() by its argument {position}, for which its gradient gives nothing"
            _refuse_if_varying(reason, [argument.ir])
            continue
        covered.append(argument.ir)
        with trace.builder.inside(slopes.body):
            slopes.results.append(_as_float(unwrap(slope), result))
    operands = result.ir, *covered, *slopes.close()
    options: dict[str, Any] = {"results": [result.ir.type], "slopes": slopes, "count": len(covered)}
    return Value.of(tracing.emit(marks.BY_HAND, *operands, **options).result)


def _as_float(slope: Any, result: Value) -> ir.Value:
    if isinstance(slope, ir.Value) and slope.type.is_float:
        return slope
    return arithmetic.cast(slope, rules.working_type(result.ir.type))


def _varies(value: Any) -> bool:
    return isinstance(value, Value) and is_run_time(value) and value.dtype.is_float


def _refuse_if_varying(reason: str, values: list[ir.Value]) -> None:
    tracing.emit(marks.NO_SLOPE, *values, reason=reason)
