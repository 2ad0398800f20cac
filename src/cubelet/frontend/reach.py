"""Finds the code that Python may run during a compilation, without our seeing the call."""

from __future__ import annotations

import dataclasses
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from cubelet.frontend import bytecode, objects, purity, sealed
from cubelet.frontend.objects import ObjectKind
from cubelet.frontend.origins import is_installed_library, is_never_rebound, module_of, real_globals
from cubelet.frontend.state import LexicalScope
from cubelet.lang.functions import DeviceFunction, is_generated, per_class
from cubelet.lang.tensors import Tensor

_MOST_ABSENT_NAMES = 64  # each is a guard on each class, and a large library has thousands
_BY_NAME = frozenset({"getattr", "hasattr", "vars", "attrgetter", "methodcaller"})
# They run only where code has the class itself, or makes another object like one that it has.
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})


class Reach(ABC):
    """Any object's special methods may run, and any method whose name such code mentions."""

    def __init__(self) -> None:
        self.on_capture: Callable[[Any], None] = lambda value: None
        self.on_reach: Callable[[Any], None] = lambda value: None  # a function, or a library's type
        self.tests_identity = False
        self._watched: dict[int, Any] = {}
        self._attributes: set[str] = set()
        self._texts: set[str] = set()  # which are attributes too, if any code calls `getattr`
        self._computes_names = False
        self._imports: set[str] = set()
        self._owners: dict[int, tuple[Any, set[str]]] = {}  # with the members already read
        self._is_complete = True
        # Libraries call one another too deeply for recursion, so each function waits its turn.
        self._waiting: list[Callable[[], None]] = []
        self._is_working = False

    @abstractmethod
    def load(self, function: FunctionType, name: str) -> Any: ...

    @abstractmethod
    def read_member(self, owner: type | ModuleType, name: str) -> None: ...

    @abstractmethod
    def read_fields(self, names: set[str]) -> None:
        """Code may now take fields of these names from any object."""

    def watch(self, value: Any) -> None:
        """Notes what Python may read when it runs `value`, or its methods."""
        if id(value) not in self._watched:
            self._watch(value)
            self._complete()

    def _watch(self, root: Any) -> None:
        pending = [root]
        while pending:
            value = pending.pop()
            if type(value) in objects.COMMON_ATOMS or type(value) is Tensor:
                continue
            if (
                id(value) in self._watched
                or isinstance(value, (DeviceFunction, LexicalScope))
                or value is sys.modules
            ):
                continue
            if isinstance(value, (type, ModuleType)):
                self._watched[id(value)] = value
                self._watch_owner(value)
                for name in (
                    _CONSTRUCTORS if id(value) in self._owners and isinstance(value, type) else ()
                ):
                    self._read_once(value, name)
            elif objects.kind_of(type(value)) is not ObjectKind.ATOM:
                self._watched[id(value)] = value
                if isinstance(value, FunctionType):
                    self._watch_function(value)
                contents = objects.parts(value)
                pending += (
                    objects.referents(value)
                    if contents is None
                    else (*contents, *contents.values())
                )
                self._watch_owner(type(value))
            elif type(value).__module__ == "torch":
                self.on_reach(value)

    def _watch_owner(self, owner: type | ModuleType) -> None:
        if id(owner) in self._owners:
            return
        if isinstance(owner, ModuleType):
            if not purity.is_pure_module(owner.__name__):
                self._add_owner(owner, is_users=not is_never_rebound(owner.__name__))
            return
        if objects.is_fixed_class(owner) or _is_librarys(owner):
            return
        self._add_owner(owner, is_users=True)
        # A library's base class may call any method, as `Module.__call__` does `forward`.
        is_open = any(_is_librarys(x) and _has_methods(x) for x in owner.__mro__)
        for name, member in list(vars(owner).items()):
            if (
                hasattr(type(member), "__get__")
                and (is_open or name.startswith("__"))
                and name not in _CONSTRUCTORS
            ):
                self._read_once(owner, name)
        for base in *owner.__bases__, type(owner):
            self._watch_owner(base)

    def _add_owner(self, owner: type | ModuleType, is_users: bool) -> None:
        self._owners[id(owner)], self._is_complete = (owner, set()), False
        if is_users:
            self.on_capture(sealed.Namespace.of(owner))

    def _read_once(self, owner: type | ModuleType, name: str) -> None:
        if name not in (done := self._owners[id(owner)][1]):
            done.add(name)
            self._waiting.append(partial(self.read_member, owner, name))

    def _watch_function(self, function: FunctionType) -> None:
        self.on_reach(function)
        if not is_never_rebound(module_of(function)):
            self._waiting.append(partial(self._note_names, function))
        elif function is dataclasses.replace:
            self._attributes, self._is_complete = self._attributes | _CONSTRUCTORS, False

    def _note_names(self, function: FunctionType) -> None:
        used, namespace = bytecode.names_used(function.__code__), real_globals(function.__globals__)
        self._note_texts(function)
        self._attributes |= used.attributes
        self._imports |= used.imports
        if ("type" in used.loaded or "__class__" in used.attributes) and not is_generated(function):
            self._attributes |= _CONSTRUCTORS
        if used.stores_globals:
            self.on_capture(sealed.Namespace(module_of(function) or "", namespace))
        for name in used.loaded | (
            namespace.keys() & used.texts if "globals" in used.loaded else set()
        ):
            self.load(function, name)

    def _note_texts(self, function: FunctionType) -> None:
        """What holds for marked functions too, whose own attributes we see as they are read."""
        used = bytecode.names_used(function.__code__)
        self.tests_identity |= used.tests_identity and not is_generated(function)
        self._texts |= used.texts
        self._computes_names |= not _BY_NAME.isdisjoint(used.loaded | used.attributes)
        self._is_complete = False

    def read_attribute(self, owner: Any, name: str) -> None:
        """Notes `owner.name`, where no path from a global may have led to the owner."""
        self.read_fields({name})
        for holder in owner, type(owner):
            if id(holder) in self._owners:
                self._read_once(holder, name)
        self._complete()

    def _complete(self) -> None:
        if self._is_working:
            return
        self._is_working = True
        try:
            while self._waiting or not self._is_complete:
                (self._waiting.pop() if self._waiting else self._cross_names)()
        finally:
            self._is_working = False

    def _cross_names(self) -> None:
        """Reads every attribute that watched code names, from every watched module and class."""
        self._is_complete = True
        may_be_absent = self._texts if self._computes_names else set()
        self.read_fields(names := self._attributes | may_be_absent)
        for name in self._imports & sys.modules.keys():
            self._watch(sys.modules[name])
        for owner, done in list(self._owners.values()):
            absent = may_be_absent if len(may_be_absent) <= _MOST_ABSENT_NAMES else set()
            for name in (names.intersection(dir(owner)) | absent) - done:
                self._read_once(owner, name)


@per_class
def _is_librarys(cls: type) -> bool:
    """Its methods are taken to work on their objects, whose state we see, and on nothing else."""
    return is_never_rebound(cls.__module__) or is_installed_library(str(cls.__module__))


def _has_methods(cls: type) -> bool:
    return any(
        isinstance(x, FunctionType) and not name.startswith("_") for name, x in vars(cls).items()
    )
