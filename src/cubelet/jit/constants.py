"""Keys for compile-time values. Two values share a key only if they compile alike."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from cubelet.frontend import objects
from cubelet.frontend.dependencies import cell_value
from cubelet.lang.functions import DeviceFunction
from cubelet.lang.values import Line, Value


@dataclass(frozen=True)
class _Identity:
    number: int
    value: Any = field(compare=False)  # kept, so that the number is not used again


def constant_key(value: Any, enclosing: tuple[int, ...] = ()) -> object:
    kind = type(value)
    if value is None or kind in (bool, int, str, bytes):
        return kind, value
    if kind in (float, complex, range, slice):
        return kind, repr(value)  # tells 0.0 from -0.0, and lets NaN equal itself
    if isinstance(value, (np.ndarray, np.generic)):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, Value):
        return value.ir
    if id(value) in enclosing:
        return enclosing.index(id(value))
    parts = _parts(value)
    if parts is not None:
        return kind, *(constant_key(part, (*enclosing, id(value))) for part in parts)
    # An array library's `==` gives an array, so such objects can only be told apart by identity.
    compares = isinstance(value, Hashable) and not hasattr(value, "shape")
    return (kind, value) if compares else _Identity(id(value), value)


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, DeviceFunction):
        return [value.function, value.annotations]
    if isinstance(value, FunctionType):
        captured = map(cell_value, value.__closure__ or ())
        module = id(value.__globals__)
        return [value.__code__, module, value.__defaults__, value.__kwdefaults__, *captured]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Line):
        return list(value)
    contents = objects.parts(value)
    return None if contents is None else [*contents, *contents.values()]
