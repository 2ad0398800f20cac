"""Sorts Python objects by how their state can be known, and takes them apart.

An object is one of four kinds:

- An *atom* never changes, as a number or a type does not.
- One with *parts* is wholly its items and fields, so it can be compared, merged and rebuilt.
- A *holder* has no state of its own but leads to others, as a function does to its closure.
- A *sealed* one keeps state where Python code cannot set it, as an iterator or an array does.
  This is the kind of every class that is not known to be another.
"""

from __future__ import annotations

import enum
import functools
import gc
import io
import itertools
import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MappingView
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import (
    BuiltinFunctionType,
    CellType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cubelet.frontend.origins import is_foreign, is_never_rebound, module_of, package_of
from cubelet.lang.choices import Choice
from cubelet.lang.functions import DeviceFunction, per_class
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import Operand, Value

Parts: TypeAlias = dict[Any, Any]

_MACHINERY = tuple(f"cubelet.{x}." for x in ("ir", "interop", "jit", "runtime", "backends"))
# What their objects keep is either fixed or never read back.
_INERT_PACKAGES = frozenset({"typing", "logging", "_abc", "_thread", "jax", "jaxlib"})
_INERT_NAMES = frozenset(
    {"dtype", "finfo", "NoneType", "ellipsis", "Struct", "Match", "Thread", "Condition"}
)
_CONTAINERS = (tuple, list, deque, OrderedDict, dict, set)
_PLAIN_BASES = frozenset({*_CONTAINERS, defaultdict, SimpleNamespace, CellType})
_VIEWS = (frozenset, slice, MappingView, MappingProxyType, property, staticmethod, super)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # bits of `__flags__`


class FrontEndObject:
    """Marks the front end's own objects, which hold no state of the kernel's."""


class Sealed:
    """Marks the front end's own objects that stand for state."""


class Frozen:
    """Marks the front end's own objects whose parts never change."""

    __slots__ = ()


@dataclass(frozen=True, repr=False)
class FieldKey:
    """The key of a container's field, which an item's key could be mistaken for."""

    name: str

    def __repr__(self) -> str:
        return self.name


class ObjectKind(enum.Enum):
    ATOM = enum.auto()
    PARTS = enum.auto()
    HOLDER = enum.auto()
    SEALED = enum.auto()


def is_fixed_class(cls: type) -> bool:
    """Whether it is written in C, so that nobody can set its attributes."""
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def _has_native_state(cls: type) -> bool:
    """Whether a class is written in C, and its objects are more than bare ones."""
    is_native = is_fixed_class(cls) or isinstance(vars(cls).get("__new__"), BuiltinFunctionType)
    return is_native and cls.__basicsize__ > object.__basicsize__


@per_class
def kind_of(cls: type) -> ObjectKind:
    module = str(cls.__module__)
    if issubclass(cls, (Operand, FrontEndObject, type, ModuleType, FrameType)):
        return ObjectKind.ATOM
    if is_foreign(module) and (
        (package_of(module) in _INERT_PACKAGES and cls is not threading.local)
        or cls.__name__ in _INERT_NAMES
        or hasattr(cls, "n_sequence_fields")
    ):
        return ObjectKind.ATOM
    if hasattr(cls, "__dlpack__") or issubclass(cls, (Sealed, memoryview, np.void, ContextVar)):
        return ObjectKind.SEALED
    if module.startswith(_MACHINERY):
        return ObjectKind.ATOM
    if issubclass(cls, enum.Enum):
        return ObjectKind.ATOM if is_never_rebound(module) else ObjectKind.HOLDER
    if issubclass(cls, (DeviceFunction, weakref.ref, *_VIEWS)):
        return ObjectKind.HOLDER
    native = {base for base in cls.__mro__ if _has_native_state(base)}
    is_value = cls.__hash__ not in (None, object.__hash__) and not issubclass(cls, tuple)
    if native <= _PLAIN_BASES:
        is_fixed = is_value and is_foreign(module) and not hasattr(cls, "__dataclass_params__")
        return ObjectKind.ATOM if is_fixed else ObjectKind.PARTS
    if any("__call__" in vars(base) or "__get__" in vars(base) for base in native):
        return ObjectKind.HOLDER
    if is_value:
        return ObjectKind.HOLDER if cls.__dictoffset__ else ObjectKind.ATOM
    return ObjectKind.SEALED


class _Layout(NamedTuple):
    container: Any  # the builtin class that keeps the items, if there are any
    slots: dict[str, Any]
    has_dict: bool
    is_mutable: bool
    read: Callable[[Any], Parts]


@per_class
def _layout(cls: type) -> _Layout | None:
    if kind_of(cls) is not ObjectKind.PARTS:
        return None
    container: Any = next((base for base in _CONTAINERS if issubclass(cls, base)), None)
    members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    slots = {
        name: member
        for name, member in members
        if isinstance(member, MemberDescriptorType) and name != "__dict__"
    }
    if cls is CellType:
        slots = {"cell_contents": vars(CellType)["cell_contents"]}
    has_dict = bool(cls.__dictoffset__)

    def read_fields(value: Any) -> Parts:
        fields = {}
        for name, member in slots.items():
            with suppress(AttributeError, ValueError):  # it is unset
                fields[name] = member.__get__(value)
        return fields | vars(value) if has_dict else fields

    def read_items(value: Any) -> Parts:
        """Through the base class, since a subclass may show something else."""
        if container is set:
            return dict.fromkeys(set.__iter__(value))
        if container is dict or container is OrderedDict:
            return dict(container.items(value))
        return dict(enumerate(container.__iter__(value)))

    def read_both(value: Any) -> Parts:
        return read_items(value) | {FieldKey(name): x for name, x in read_fields(value).items()}

    has_both = container and (slots or has_dict)
    read = read_both if has_both else read_items if container else read_fields
    options = getattr(cls, "__dataclass_params__", None)
    is_frozen = issubclass(cls, (Choice, Frozen)) or (options.frozen if options else False)
    is_frozen = is_frozen or (container is tuple and not has_dict)
    return _Layout(container, slots, has_dict, not is_frozen, read)


def parts(value: Any) -> Parts | None:
    """A new dict of the items and fields of `value`, or None if it is of another kind."""
    layout = _layout(type(value))
    return None if layout is None else layout.read(value)


def part_names(value: Any, contents: Parts) -> list[Any]:
    """What a program calls each part: a named tuple's have names, though their keys are numbers."""
    names = getattr(value, "_fields", ()) if isinstance(value, tuple) else ()
    keys = [key.name if isinstance(key, FieldKey) else key for key in contents]
    return [*names, *keys[len(names) :]]


def has_fields(value: object) -> bool:
    """Whether `value` has parts, and no items among them."""
    layout = _layout(type(value))
    return layout is not None and layout.container is None


def is_compared_by_identity(value: object) -> bool:
    cls: Any = type(value)
    return cls.__eq__ is object.__eq__


def is_mutable(value: object) -> bool:
    return is_mutable_class(type(value))


def is_mutable_class(cls: type) -> bool:
    layout = _layout(cls)
    return layout is not None and layout.is_mutable


def overwrite(value: Any, contents: Parts) -> None:
    """Makes `contents` the parts of `value`, in place."""
    layout = _layout(type(value))
    assert layout is not None
    container, fields = layout.container, contents
    if container is list and not layout.slots and not layout.has_dict:
        list.__setitem__(value, slice(None), contents.values())
        return
    if container:
        fields = {key.name: part for key, part in contents.items() if type(key) is FieldKey}
        items = {key: part for key, part in contents.items() if type(key) is not FieldKey}
        _overwrite_items(container, value, items)
    for name, member in layout.slots.items():
        if name in fields:
            member.__set__(value, fields[name])
        else:
            with suppress(AttributeError):
                member.__delete__(value)
    if layout.has_dict:
        vars(value).clear()
        vars(value).update({name: x for name, x in fields.items() if name not in layout.slots})


def _overwrite_items(container: Any, value: Any, items: Parts) -> None:
    if container is tuple:
        return
    if container is set:
        set.intersection_update(value, items)
        set.update(value, items)
        return
    # Assigning where that is enough leaves a loop over the container undisturbed.
    is_mapping = issubclass(container, dict)
    keys = container.__iter__(value) if is_mapping else range(container.__len__(value))
    if list(keys) != list(items):
        container.clear(value)
        if not is_mapping:
            container.extend(value, items.values())
    for key, item in items.items():
        container.__setitem__(value, key, item)


def from_parts(cls: type, contents: Parts, longest: int | None = None) -> Any:
    """An object of a class that has parts, made without running the class's own code."""
    layout = _layout(cls)
    assert layout is not None
    if layout.container is tuple:
        value: Any = tuple.__new__(cls, (x for k, x in contents.items() if type(k) is not FieldKey))
    else:
        native: Any = next((base for base in cls.__mro__ if base in _PLAIN_BASES), object)
        value = native.__new__(cls)
    if layout.container is deque:
        deque.__init__(value, (), longest)
    if layout.is_mutable or layout.container is not tuple:
        overwrite(value, contents)
    return value


def rebuilt(template: Any, contents: Parts) -> Any:
    """An object like `template`, with other parts."""
    return from_parts(type(template), contents, _longest(template))


def form(value: Any) -> tuple[type, int | None]:
    """What two objects with equal parts may still differ in."""
    return type(value), _longest(value)


def _longest(value: Any) -> int | None:
    return value.maxlen if issubclass(type(value), deque) else None


def referents(value: Any) -> list[Any]:
    """What can be reached from a holder or a sealed object."""
    if isinstance(value, DeviceFunction):
        return [value.function, vars(value)]
    if isinstance(value, FunctionType):
        return _held_by_function(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords, vars(value)]
    if isinstance(value, weakref.ref):
        return [value()]
    is_users = not is_never_rebound(type(value).__module__) and not is_fixed_class(type(value))
    fields = (
        [vars(value)]
        if (is_users or isinstance(value, np.ndarray)) and type(value).__dictoffset__
        else []
    )
    if isinstance(value, np.ndarray):
        return [*fields, *(value.flat if value.dtype == object else ())]
    if isinstance(value, io.IOBase):
        return fields
    if isinstance(value, itertools.cycle):  # whose list of what it has seen is its own affair
        return [part for part in gc.get_referents(value) if type(part) is not list]
    if isinstance(value, (Iterator, *_VIEWS)):
        return gc.get_referents(value)
    if hasattr(type(value), "cache_info"):
        return [value.__wrapped__, *cached_results(value)]
    if callable(value) or isinstance(value, classmethod):
        names = ("__func__", "__self__", "__wrapped__")
        return [*fields, *(getattr(value, name, None) for name in names)]
    return fields


def cached_results(cache: Any) -> list[Any]:
    """Of a function under `functools.cache` or `lru_cache`, among some of its keys."""
    if is_never_rebound(cache.__module__):
        return []
    parts = [x for x in gc.get_referents(cache) if x is not vars(cache) and not callable(x)]
    is_bounded = cache.cache_parameters()["maxsize"] is not None
    table = next((x for x in reversed(parts) if type(x) is dict), {})
    return [x for x in parts if x is not table] if is_bounded else list(table.values())


def attributes(function: FunctionType | DeviceFunction) -> Parts:
    """Those that a program has given it."""
    return {name: value for name, value in vars(function).items() if not name.startswith("__")}


def _held_by_function(function: FunctionType) -> list[Any]:
    if is_foreign(module_of(function)):  # a decorator's, whose closure is its own business
        overloads = getattr(function, "registry", {}).values()
        return [getattr(function, "__wrapped__", None), *overloads]
    defaults = function.__defaults__, function.__kwdefaults__
    return [*(function.__closure__ or ()), *defaults, vars(function)]


_LONG = 16  # items, past which it pays to look at their classes first
COMMON_ATOMS = frozenset({int, float, bool, str, type(None), Value})


def reachable(
    roots: Iterable[Any], seen: dict[int, Any], stop: Callable[[Any], bool] | None = None
) -> Iterator[tuple[Any, Parts | None]]:
    """Each object but the atoms that `roots` lead to and `seen` lacks, with its parts if any.

    The search does not go on through an object for which `stop` holds.
    """
    pending = list(roots)
    while pending:
        value = pending.pop()
        cls = type(value)
        if cls in COMMON_ATOMS or id(value) in seen or kind_of(cls) is ObjectKind.ATOM:
            continue
        if cls is Tensor and value.base is None:  # it leads to numbers alone
            continue
        seen[id(value)] = value
        contents = parts(value)
        yield value, contents
        if stop and stop(value):
            continue
        if contents is None:
            pending += referents(value)
            continue
        for part in (contents.values(), contents)[: 1 + issubclass(cls, (dict, set))]:
            if len(part) < _LONG or any(
                kind_of(x) is not ObjectKind.ATOM for x in set(map(type, part))
            ):
                pending += part
