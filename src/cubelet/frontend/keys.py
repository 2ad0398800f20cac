"""Keys for compile-time values. Two values share a key only if they compile alike."""

import functools
import struct
from collections.abc import Hashable
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from cubelet.frontend import objects, sealed
from cubelet.frontend.objects import ObjectKind
from cubelet.frontend.origins import cell_value, is_foreign, module_of
from cubelet.frontend.sealed import Identity
from cubelet.lang.functions import DeviceFunction
from cubelet.lang.values import DType, Line, Value


@dataclass(eq=False)
class SingledOut:
    """Says that a kernel has reached this object by name, and may have compared it by identity."""

    value: Any


# By the object's id. Its key then differs from a twin's, which would compile differently.
singled_out: WeakValueDictionary[int, SingledOut] = WeakValueDictionary()


bits_of = struct.Struct("d").pack


def constant_key(value: Any) -> object:
    return _key(value, {})


def _key(value: Any, met: dict[int, tuple[int, Any]]) -> object:
    cls = type(value)
    if value is None or cls in (bool, int, str, bytes):
        return cls, value
    if cls is float:
        return cls, bits_of(value)  # tells 0.0 from -0.0, and lets NaN equal itself
    if cls in (complex, range):
        return cls, repr(value)
    if cls is DType:
        return cls, value.name
    if cls is tuple:
        return cls, *[_key(item, met) for item in value]
    if isinstance(value, Value):
        return value.ir
    if isinstance(value, Line):
        return cls, *[lane.ir for lane in value]
    kind = objects.kind_of(cls)
    if kind is ObjectKind.ATOM:
        return _atom_key(value)
    if id(value) in met:  # a cycle, or two names for one object
        return met[id(value)][0]
    met[id(value)] = len(met), value
    own, parts = _split(value)
    if id(value) in singled_out:
        own = own, id(value)
    return cls, own, *[_key(part, met) for part in parts]


def _atom_key(value: Any) -> object:
    if isinstance(value, np.generic):
        return type(value), value.dtype, value.tobytes()
    # An array library's `==` gives an array, so such objects can only be told apart by identity.
    if not isinstance(value, Hashable) or (
        hasattr(value, "shape") and not isinstance(value, np.dtype)
    ):
        return Identity.of(value)
    is_loosely_equal = type(value).__module__ in ("decimal", "datetime")  # as 1.0 is to 1.00
    return type(value), repr(value) if is_loosely_equal else value


def _split(value: Any) -> tuple[object, list[Any]]:
    """What is the object's own, and the objects that it leads to."""
    own: object
    if (contents := objects.parts(value)) is not None:
        own = Identity.of(value) if type(value) is object else objects.form(value)[1]
        return own, [*contents, *contents.values()]
    if isinstance(value, FunctionType):
        if is_foreign(module_of(value)):
            return Identity.of(value), objects.referents(value)
        captured = map(cell_value, value.__closure__ or ())
        own = value.__code__, id(value.__globals__), value.__name__
        return own, [value.__defaults__, value.__kwdefaults__, vars(value) or None, *captured]
    if isinstance(value, DeviceFunction):
        return None, [value.function, value.annotations, objects.attributes(value) or None]
    if isinstance(value, (MethodType, functools.partial, slice, frozenset)):
        return None, objects.referents(value)
    if hasattr(type(value), "cache_info"):  # whose results come and go
        return Identity.of(value), [value.__wrapped__]
    if isinstance(value, BuiltinFunctionType):  # each reading of a method makes another
        return value, objects.referents(value)
    if isinstance(value, (int, float, complex, str, bytes)):  # of a subclass, with fields
        return (value, repr(getattr(value, "real", ""))), objects.referents(value)
    if isinstance(value, (np.ndarray, np.void)):
        return (sealed.state_of(value), value.strides), objects.referents(value)
    return Identity.of(value), objects.referents(value)  # and its state is guarded, if it is read
