"""A name for what a function does, which is the same in every process and changes with its code."""

import enum
import functools
import hashlib
from collections.abc import Iterator, Mapping
from inspect import getattr_static
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from cubelet.frontend import objects
from cubelet.frontend.bytecode import names_used
from cubelet.frontend.origins import cell_value, is_foreign, is_never_rebound
from cubelet.jit.kernel import Kernel
from cubelet.jit.tuning import results
from cubelet.lang.functions import DeviceFunction
from cubelet.lang.values import DType

_PLAIN = (Number, str, bytes, range, slice, enum.Enum, type(None), PurePath, np.generic, np.dtype)
_LARGEST_TABLE_BYTES = 1 << 16  # a larger array is taken for data, not configuration


def digest(value: Any) -> str:
    return hashlib.sha256("\0".join(_words(value)).encode()).hexdigest()


def _is_fixed(module: str | None) -> bool:
    return is_foreign(module) or (module or "").startswith(results.MACHINERY)


def _words(root: Any) -> Iterator[str]:
    seen: dict[Any, tuple[int, Any]] = {}
    # With each value go the attributes that the function which holds it may read from it.
    pending = [(root, frozenset[str]())]
    while pending:
        value, attributes = pending.pop()
        key = id(value), attributes if isinstance(value, ModuleType) else None
        if isinstance(value, (*_PLAIN, DType)) or type(value).__name__ == "dtype":
            yield repr(value)
        elif key in seen:
            yield f"#{seen[key][0]}"
        else:
            seen[key] = len(seen), value
            if isinstance(value, FunctionType):
                attributes = names_used(value.__code__).attributes
            parts = _parts(value, attributes)
            named = type(value) if objects.has_fields(value) else value
            yield f"{getattr(named, '__name__', type(value).__name__)} {len(parts)}"
            pending += ((part, attributes) for part in parts)


def _parts(value: Any, attributes: frozenset[str]) -> list[Any]:
    match value:
        case Kernel():  # a trial runs alone, so dependent launch does not change its time
            return [value._function, value._options.checked, value._options.fast_math]
        case DeviceFunction():
            return [value.function, repr(value.annotations), *filter(None, [value.hand_gradient])]
        case FunctionType() if not _is_fixed(value.__globals__.get("__name__")):
            # What pytest adds to an assert has a name that is no identifier, and leads far.
            loaded = filter(str.isidentifier, names_used(value.__code__).loaded)
            named = map(value.__globals__.get, sorted(loaded))
            if is_never_rebound(value.__module__):  # the library's dicts may be caches
                named = map(_without_data, named)
            defaults = value.__defaults__, *(value.__kwdefaults__ or {}).values()
            return [value.__code__, *defaults, *named, *map(cell_value, value.__closure__ or ())]
        case CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, *value.keywords.items()]
        case ModuleType() if value.__name__ == "cubelet.ops":  # which loads a name on first use
            return [getattr(value, x) if x in dir(value) else None for x in sorted(attributes)]
        case ModuleType() if not _is_fixed(value.__name__):
            return [vars(value).get(name) for name in sorted(attributes)]
        case type() if not _is_fixed(value.__module__):
            members = vars(value).items()
            return [*value.__bases__, *(x for x in members if callable(x[1]) or x[0][:2] != "__")]
        case property():
            return [value.fget]
        case classmethod() | staticmethod():
            return [value.__func__]
        case set() | frozenset():
            return sorted(map(repr, value))
        case Mapping():
            return [*value.items()]
        case np.ndarray():
            is_table = value.nbytes <= _LARGEST_TABLE_BYTES
            return [value.dtype, value.shape, value.tobytes() if is_table else None]
    contents = {} if results.is_stateless(value) else objects.parts(value) or {}
    kind = None if isinstance(value, type) else type(value)
    return [getattr_static(value, "__wrapped__", None), kind, *contents, *contents.values()]


def _without_data(value: Any) -> Any:
    return [*filter(callable, value.values())] if isinstance(value, dict) else value
