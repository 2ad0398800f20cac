"""A key for compile-time values and all the code that they reach, which holds in any process.

Within a process, a class or a function's code cannot change, and an object can be known by its
identity. Neither is so between processes, so this key spells everything out. It is made before
anything is traced, from what the bytecode names. Whatever it has no rule for has no key.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import enum
import functools
import hashlib
import re
import sys
import types
import typing
from _abc import _get_dump  # type: ignore[import-not-found]
from abc import ABCMeta
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.frontend import bytecode, objects, purity, source
from cubelet.frontend.bytecode import Step, Use
from cubelet.frontend.keys import bits_of
from cubelet.frontend.origins import MISSING, cell_value, is_never_rebound, module_of, package_of
from cubelet.frontend.state import without_cached
from cubelet.lang.functions import DeviceFunction
from cubelet.lang.values import Ambient, DType, Line, Value

# The metadata of a field of ours that is left out, as one that holds addresses is.
OF_THIS_PROCESS = {"is_lasting": False}

_MOST_OBJECTS = 20_000
_MOST_ARRAY_BYTES = 1 << 24
_LITERALS = (type(None), bool, int, complex, str, bytes, range, type(...))
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_INTROSPECTION = {"__globals__", "__subclasses__", "__annotations__", "__doc__"}
_NOTES = ("__slotnames__", "_abc_impl", "_value2member_map_")  # which Python fills in as it goes


class LastingKey(NamedTuple):
    digest: str
    marked: list[DeviceFunction]  # the user's functions that may be interpreted
    empty_caches: list[Any]  # whose results will follow from their functions


class NoKeyError(Exception):
    """Says what cannot be keyed."""


def lasting_key(*values: Any, earlier: LastingKey | None = None) -> LastingKey:
    """With `earlier`, it leaves out what has been cached since that key was made."""
    speller = _Speller(list(earlier.empty_caches) if earlier else [])
    try:
        speller.spell(values)
    except RecursionError:
        raise NoKeyError("objects that are nested too deeply") from None
    return LastingKey(speller.hash.hexdigest(), speller.marked, speller.empty_caches)


class _Speller:
    def __init__(self, empty_caches: list[Any]) -> None:
        self.empty_caches = empty_caches
        self.hash = hashlib.sha256()
        self.marked: list[DeviceFunction] = []
        self._met: dict[int, tuple[int, Any]] = {}

    def _say(self, *words: object) -> None:
        self.hash.update(ascii(words).encode())

    def _each(self, values: Iterable[Any]) -> None:
        self._say("(")
        for value in values:
            self.spell(value)
        self._say(")")

    def spell(self, value: Any) -> None:
        cls = type(value)
        if cls in _LITERALS or value is MISSING:
            self._say(value if value is not MISSING else ("missing",))
        elif cls is float:
            self._say("float", bits_of(value))
        elif cls is tuple:
            self._each(value)
        elif cls in (DType, ir.ScalarType, Ambient):
            self._say(cls.__name__, value.name)
        elif id(value) in self._met:
            self._say("again", self._met[id(value)][0])
        elif len(self._met) > _MOST_OBJECTS:
            raise NoKeyError(f"more than {_MOST_OBJECTS:,} objects")
        else:
            self._met[id(value)] = len(self._met), value
            self._object(value)

    def _object(self, value: Any) -> None:
        if isinstance(value, type):
            self._class(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, DeviceFunction):
            self._marked(value)
        elif isinstance(value, (Value, Line, np.ndarray, np.generic, np.dtype)):
            self._numbers(value)
        elif not self._library_value(value):
            self.spell(type(value))
            self._each(self._contents(value))

    def _contents(self, value: Any) -> list[Any]:
        cls = type(value)
        if (parts := objects.parts(value)) is not None:
            parts = without_cached(value, parts, {}) if is_never_rebound(cls.__module__) else parts
            return [objects.form(value)[1], *parts, *parts.values()]
        if isinstance(value, enum.Enum):
            return (
                [value._name_, value._value_] if is_never_rebound(cls.__module__) else [vars(value)]
            )
        if package_of(cls.__module__) == "cubelet" and (names := _field_names(value)):
            fields = (getattr(value, name) for name in names)
            return [sorted(map(str, x)) if type(x) is frozenset else x for x in fields]
        if isinstance(value, (functools.partial, types.MethodType, classmethod)):
            return objects.referents(value)
        if cls in (frozenset, types.MappingProxyType):
            return list(value if cls is frozenset else value.items())
        if cls in (property, staticmethod, slice):
            members = ("fget", "fset", "fdel", "__func__", "start", "stop", "step")
            return [getattr(value, name, None) for name in members]
        if hasattr(cls, "cache_info") and cls.__module__ == "functools":
            if not value.cache_info().currsize:
                self.empty_caches.append(value)
            is_ignored = any(value is cache for cache in self.empty_caches)
            return [value.__wrapped__, *(() if is_ignored else objects.cached_results(value))]
        raise NoKeyError(f"a {cls.__qualname__}")

    def _numbers(self, value: Any) -> None:
        if isinstance(value, Line):
            self._each(value)
        elif isinstance(value, Value):
            if not isinstance(value.ir, ir.Constant):
                raise NoKeyError("a run-time value of another kernel")
            self._say("constant", value.ir.type.name, value.ir.bits)
        elif isinstance(value, np.dtype):
            self._say("dtype", str(value), value.str)
        elif value.dtype.hasobject or value.nbytes > _MOST_ARRAY_BYTES:
            raise NoKeyError("a very large array, or one of objects")
        else:
            self._each(
                [type(value), value.dtype, value.shape, value.strides, *objects.referents(value)]
            )
            self.hash.update(np.asarray(value).tobytes())

    def _library_value(self, value: Any) -> bool:
        """Spells what a library makes and its name or its text says all about."""
        cls = type(value)
        if isinstance(value, ModuleType):
            raise NoKeyError(f"the whole module {value.__name__}")
        if typing.get_origin(value) is not None:
            self._each(["generic", typing.get_origin(value), typing.get_args(value)])
        elif isinstance(value, _DESCRIPTORS):
            self._say("descriptor", value.__name__)
        elif cls.__module__ == "typing" or cls.__name__ in ("_tuplegetter", "dtype", "Fraction"):
            self._say(cls.__module__, repr(value))
            self._each(getattr(value, name, None) for name in ("__supertype__", "__bound__"))
        elif isinstance(value, re.Pattern):
            self._say("pattern", value.pattern, value.flags)
        elif cls.__module__ == "_thread":  # a lock
            self._say(cls.__qualname__)
        elif callable(value) and objects.is_fixed_class(cls) and purity.is_named_function(value):
            self._builtin(value)
        else:
            return False
        return True

    def _builtin(self, function: Any) -> None:
        owner = getattr(function, "__objclass__", getattr(function, "__self__", None))
        if owner is not None and not isinstance(owner, ModuleType):
            self._each([function.__name__, owner])
            return
        module = getattr(function, "__module__", None) or "numpy"
        if getattr(sys.modules.get(module), function.__name__, None) is not function:
            raise NoKeyError(f"the compiled function {function.__name__}")
        self._by_name(function, module)

    def _by_name(self, value: Any, module: str | None) -> None:
        name = getattr(value, "__qualname__", value.__name__)
        if not purity.is_same_in_every_process(module, name):
            raise NoKeyError(f"{module}.{name}")
        self._say(module, name, getattr(sys.modules.get(package_of(module)), "__version__", ""))

    def _class(self, cls: type) -> None:
        is_named = getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls
        if is_named and package_of(cls.__module__) == "cubelet" and _field_names(cls):
            self._say(cls.__module__, cls.__qualname__)
        elif is_never_rebound(cls.__module__) and (is_named or objects.is_fixed_class(cls)):
            self._by_name(cls, cls.__module__)
        elif objects.is_fixed_class(cls):
            raise NoKeyError(f"the compiled class {cls.__qualname__}")
        elif isinstance(cls, ABCMeta) and _get_dump(cls)[0]:
            raise NoKeyError(f"the classes that are registered with {cls.__qualname__}")
        else:
            members = [item for item in vars(cls).items() if item[0] not in _NOTES]
            self._each([cls.__qualname__, type(cls), cls.__bases__, *members])

    def _marked(self, marked: DeviceFunction) -> None:
        function = marked.function
        is_ours = is_never_rebound(module_of(function))
        self._each(["marked", objects.attributes(marked)])
        self._function(function, is_marked=True)
        if not is_ours or "<locals>" in function.__code__.co_qualname:
            self.spell(marked.annotations)
        if is_ours:
            return
        self.marked.append(marked)
        try:
            node = source.definition(marked)
        except CompileError as error:
            raise NoKeyError(error.message) from None
        self._say(ast.dump(node))  # which has the annotations and the assertions' text
        for code in source.annotation_code(node):
            self._globals(function, code)

    def _function(self, function: FunctionType, is_marked: bool = False) -> None:
        code, module = function.__code__, module_of(function)
        self._say("function", function.__name__, _code_digest(code))
        self._each([function.__defaults__, function.__kwdefaults__, objects.attributes(function)])
        self.spell(getattr(function, "__wrapped__", None))
        if is_never_rebound(module):
            if is_marked:  # so it is device code, whichever layer of ours has it
                self._say(module)
            else:
                self._by_name(function, module)
            self._each(map(cell_value, function.__closure__ or ()))
            return
        used = bytecode.names_used(code)
        if used.imports or used.attributes & _INTROSPECTION:
            raise NoKeyError(f"names that `{function.__name__}` finds only as it runs")
        self._globals(function, code)
        paths = bytecode.paths_by_root(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._taken(cell_value(cell), paths.get((name, False), [()]))

    def _globals(self, function: FunctionType, code: CodeType) -> None:
        for (name, is_global), paths in sorted(bytecode.paths_by_root(code).items()):
            if is_global:
                namespace = function.__globals__
                self._say(name)
                self._taken(namespace.get(name, vars(builtins).get(name, MISSING)), paths)

    def _taken(self, root: Any, paths: list[tuple[Step, ...]]) -> None:
        """Of a module or an array, only what the code takes from it."""
        for steps in sorted(paths, key=repr):
            value = root
            while steps and isinstance(value, ModuleType) and isinstance(steps[0], str):
                value, steps = getattr(value, steps[0], MISSING), steps[1:]
            if type(value) is np.ndarray and steps[:1] in _ARRAY_FACTS:
                value = "array", value.shape, value.dtype
            self.spell(value)


_ARRAY_FACTS = [(step,) for step in (*bytecode.ARRAY_FACTS, Use.LENGTH)]


def _field_names(value: Any) -> list[str]:
    if dataclasses.is_dataclass(value):
        return [x.name for x in dataclasses.fields(value) if x.metadata != OF_THIS_PROCESS]
    return list(getattr(value, "_fields", ()))


def _code_digest(code: CodeType) -> str:
    """With its file and positions, which the kernel's messages have."""

    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _code_digest(value)
        return sorted(map(ascii, value)) if isinstance(value, frozenset) else value

    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars, code.co_qualname
    form = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    places = code.co_filename, code.co_firstlineno, code.co_linetable, code.co_exceptiontable
    words = code.co_code, list(map(constant, code.co_consts)), names, form, places
    return hashlib.sha256(ascii(words).encode()).hexdigest()
