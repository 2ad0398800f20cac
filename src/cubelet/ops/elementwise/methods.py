"""What `cl.Array`'s operators and assignments do, and the ops that `kernel.backward` calls."""

import operator
from collections.abc import Callable
from numbers import Number
from typing import Any, cast

import numpy as np

import cubelet as cl
from cubelet import ops
from cubelet.ops import operands
from cubelet.ops.copies import plans as copies
from cubelet.ops.copies.views import duplicate
from cubelet.ops.elementwise import plans
from cubelet.ops.elementwise.entry import map as apply

_DEFAULTS: dict[type, cl.DType] = {bool: cl.bool_, int: cl.i32, float: cl.f32, complex: cl.c64}
_TAKING_ANY_INTEGER = operator.truediv, operator.lt, operator.le, operator.gt, operator.ge


@cl.replayed(any_length=True)
def copy(view: cl.Array) -> Any:
    return duplicate(view)


def sum(x: cl.Array, axis: int, **options: Any) -> Any:
    return ops.sum(x, axis, **options)


def matmul(a: cl.Array, b: cl.Array, **options: Any) -> Any:
    return ops.matmul(a, b, **options)


def calculate(function: Callable[..., Any], *given: Any, in_place: bool = False) -> Any:
    if not all(isinstance(x, (cl.Array, Number, np.generic)) for x in given):
        return NotImplemented  # another library's array may take it
    return _calculate(function, in_place, *given)


@cl.replayed(inputs=["given"], any_length=True)
def _calculate(function: Callable[..., Any], in_place: bool, *given: Any) -> Any:
    """As in NumPy, a Python number takes the array's type if that is of its kind."""
    model = next(x for x in given if isinstance(x, cl.Array))
    is_exact = function in _TAKING_ANY_INTEGER and not model.dtype.is_float
    typed = [_weak(x, model.dtype, is_exact) for x in given]
    if not in_place:
        return apply(function, *typed)
    if _kind(model.dtype) < _kind(cl.f32 if function is operator.truediv else typed[1].dtype):
        raise cl.ArgumentError(f"{model!r} cannot hold this result in place; make a new array")
    return apply(function, *typed, out=model)


def _kind(dtype: Any) -> int:
    """Bool, integer, float or complex, from 0 up."""
    own = cl.dtype(dtype)
    return 3 if own.is_complex else 2 if own.is_float else int(own is not cl.bool_)


def _weak(x: Any, dtype: cl.DType, keeps_integers: bool) -> Any:
    if x.__class__ not in _DEFAULTS:
        return x
    default, number = _DEFAULTS[x.__class__], cast(int, x)
    if keeps_integers and default.is_integer:
        default = cl.i32 if cl.i32.min <= number <= cl.i32.max else cl.i64 if number < 0 else cl.u64
    elif _kind(dtype) >= _kind(default) and dtype.bits >= (16 if dtype.is_float else 8):
        default = dtype  # unless it is a storage type, which arithmetic widens anyway
    elif default.is_complex and dtype is cl.f64:
        default = cl.c128
    return operands.scalar("other", x, default)


def assign(view: cl.Array, value: Any) -> None:
    """Casts and broadcasts an array, a list or a number. One on the host is uploaded first."""
    if not view.is_writable:
        raise cl.ArgumentError(f"{view!r} is read-only")
    if isinstance(value, (Number, np.generic)):
        _fill(view, value)
    else:
        is_host = isinstance(value, (list, tuple, np.ndarray))
        source = np.asarray(value, view.dtype.numpy) if isinstance(value, (list, tuple)) else value
        _copy(view, cl.asarray(source, device=view.device) if is_host else source)


@cl.replayed(inputs=["value"], any_length=True)
def _fill(view: cl.Array, value: Any) -> None:
    operands.require_result(view, view.shape)
    plans.fill(view, operands.scalar("value", value, view.dtype))


@cl.replayed(any_length=True)
def _copy(view: cl.Array, value: Any) -> None:
    source = operands.array("value", value)
    operands.require_one_device({"self": view, "value": source})
    operands.require_broadcasts("value", source, view.shape)
    operands.require_result(view, view.shape)
    if source.dtype.lanes != view.dtype.lanes or source.dtype.is_complex > view.dtype.is_complex:
        raise cl.ArgumentError(f"{view!r} cannot take elements of {source.dtype.name}")
    copies.copy(source.broadcast_to(view.shape)[None], view[None])
