"""A name for what a function does, which is the same in every process and changes with its code."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from cubelet.frontend import objects
from cubelet.frontend.dependencies import cell_value, names_used
from cubelet.jit.kernel import Kernel
from cubelet.lang.functions import DeviceFunction

_PLAIN = (bool, int, float, complex, str, bytes, range, enum.Enum, type(None))
_MACHINERY = ("cubelet.ir", "cubelet.lang", "cubelet.jit", "cubelet.runtime", "cubelet.errors")


def digest(value: Any) -> str:
    return hashlib.sha256("\0".join(_words(value, {}, frozenset())).encode()).hexdigest()


def _is_fixed(module: str | None) -> bool:
    return objects.is_foreign(module) or (module or "").startswith(_MACHINERY)


def _words(value: Any, seen: dict[Any, Any], attributes: frozenset[str]) -> Iterator[str]:
    """`attributes` are those that the function which holds `value` may read from it."""
    if isinstance(value, _PLAIN):
        yield repr(value)
        return
    key = id(value), attributes if isinstance(value, ModuleType) else None
    if key in seen:
        return
    seen[key] = value
    if isinstance(value, FunctionType):
        attributes = names_used(value.__code__).attributes
    yield getattr(value, "__qualname__", None) or type(value).__name__
    for part in _parts(value, attributes):
        yield from _words(part, seen, attributes)


def _parts(value: Any, attributes: frozenset[str]) -> list[Any]:
    match value:
        case Kernel():
            return [value._function, *value._options]
        case DeviceFunction():
            return [value.function, repr(value.annotations)]
        case FunctionType() if not _is_fixed(value.__globals__.get("__name__")):
            named = map(value.__globals__.get, sorted(names_used(value.__code__).loaded))
            defaults = value.__defaults__, *(value.__kwdefaults__ or {}).values()
            return [value.__code__, *defaults, *named, *map(cell_value, value.__closure__ or ())]
        case CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case MethodType():
            return [value.__func__, value.__self__]
        case functools.partial():
            return [value.func, value.args, *value.keywords.items()]
        case ModuleType() if not _is_fixed(value.__name__):
            return [vars(value).get(name) for name in sorted(attributes)]
        case type() if not _is_fixed(value.__module__):
            return [*value.__bases__, *filter(callable, vars(value).values())]
        case tuple():
            return list(value)
        case frozenset():
            return sorted(map(repr, value))
        case list() | dict():  # their other contents may be no more than counts of calls
            return list(filter(callable, value.values() if isinstance(value, dict) else value))
    if dataclasses.is_dataclass(value) and not objects.is_mutable(value):
        return [type(value), *(objects.parts(value) or {}).values()]
    return [getattr(value, "__wrapped__", None), *[type(value)] * (not isinstance(value, type))]
