"""What a compilation may read from outside the kernel.

A function's bytecode says which globals it uses, and which of their attributes and items, also
through the functions that it passes them to. Those become guards. An object that is used in any
other way is guarded whole.
"""

from __future__ import annotations

import operator
import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from cubelet.errors import CompileError
from cubelet.frontend import bytecode, objects, purity, sealed, source
from cubelet.frontend.bytecode import Called, Item, Passed, Step, Use
from cubelet.frontend.guards import Guards, GuardWriter
from cubelet.frontend.keys import constant_key
from cubelet.frontend.objects import ObjectKind
from cubelet.frontend.origins import (
    MISSING,
    cell_value,
    is_foreign,
    is_never_rebound,
    module_of,
    package_of,
    real_globals,
)
from cubelet.frontend.reach import Reach
from cubelet.lang.functions import DeviceFunction, is_generated

_CODE = (FunctionType, DeviceFunction, type)
_REFLECTION = {"__dict__", "asdict", "astuple", "attrgetter", "parameters", "state_dict"}
_LOGGING = ("append", "extend", "add")
_BODY = operator.attrgetter("__code__", "__defaults__")  # which reloading tools replace


class Dependencies(Reach):
    def __init__(self, skips_logs: bool = False) -> None:
        """With `skips_logs`, adding to a list, a deque or a set does not count as reading it."""
        super().__init__()
        self._skips_logs = skips_logs
        self.draws = purity.RandomDraws()
        self._guards = GuardWriter()
        self._followed: dict[tuple[int, Any], Any] = {}
        self._read: dict[int, Any] = {}
        self._arguments: dict[int, Any] = {}
        # Sealed objects that are guarded only once some code names the field that leads to them.
        self._in_fields: dict[str, list[Any]] = {}

    def guards(self) -> Guards:
        self._complete()
        for value in self._guards.added():
            self.read(value)
        for cache in [x for x in self._read.values() if hasattr(type(x), "cache_info")]:
            for result in objects.cached_results(cache):
                self.read(result)
        self._is_complete = False
        self._complete()
        for value in self._read.values():
            is_compared = self.tests_identity or objects.is_compared_by_identity(value)
            if is_compared and objects.parts(value) is not None and type(value) is not tuple:
                self._guards.identity(value, is_in_key=id(value) in self._arguments)
        return self._guards.finish()

    def users_names(self) -> set[str]:
        """The globals, and after a dot the attributes, in the user's functions that were read."""
        functions = (x for x in self._read.values() if isinstance(x, FunctionType))
        codes = (x.__code__ for x in functions if not is_never_rebound(module_of(x)))
        uses = list(map(bytecode.names_used, codes))
        return {
            name for used in uses for name in (*used.loaded, *(f".{x}" for x in used.attributes))
        }

    def take_arguments(self, arguments: list[Any]) -> None:
        """Their parts and NumPy arrays are in the call's key, so only the rest needs guards."""
        found = list(objects.reachable(arguments, self._arguments))
        self._guard_sealed(found, lambda value: not isinstance(value, np.ndarray))
        for argument in arguments:
            self.watch(argument)

    def enter(self, marked: DeviceFunction) -> None:
        """Notes a function that is about to be interpreted."""
        function = marked.function
        if not is_never_rebound(module_of(function)) and self._is_new(marked, None):
            self._note_texts(function)
            self.read(function.__defaults__)
            self.read(function.__kwdefaults__)
            self._read_gradient(marked)
            self._complete()

    def _read_gradient(self, marked: DeviceFunction) -> None:
        """Also the lack of one, since it may be given after a kernel has been compiled."""
        if not is_never_rebound(module_of(marked.function)):
            self._guards.name(vars(marked), "hand_gradient")
            self.read(marked.hand_gradient)

    def anticipate(self, marked: DeviceFunction) -> None:
        """Notes all that interpreting a function might read, in place of interpreting it."""
        function = marked.function
        self.enter(marked)
        self._note_names(function)
        for code in source.annotation_code(source.definition(marked)):
            for name in code.co_names:
                self.load(function, name)
        for name in function.__code__.co_freevars:
            self.load(function, name)
        self._complete()

    def load(self, function: FunctionType, name: str) -> Any:
        """A global or a closure cell of `function`, or MISSING."""
        code, is_ours = function.__code__, is_never_rebound(module_of(function))
        if name in code.co_freevars:
            cell = (function.__closure__ or ())[code.co_freevars.index(name)]
            value = cell_value(cell)
            if is_ours or id(cell) in self._arguments:
                self._capture(value)
            else:
                self._read_cell(function, name, cell)
        else:
            namespace = real_globals(function.__globals__)
            value = namespace.get(name, MISSING)
            if not is_ours:
                self._guards.name(namespace, name)
                self._follow_uses(value, function, name, is_global=True)
        self._complete()
        return value

    def ask_again(self, setting: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """Guards the answer of a function that reports a setting."""
        if self._is_new(setting, tuple(map(repr, arguments))):
            self._guards.fact(lambda function: constant_key(function(*arguments)), setting)

    def _is_new(self, value: Any, use: Any) -> bool:
        is_new = (id(value), use) not in self._followed
        self._followed[id(value), use] = value
        return is_new

    # The parts of a value that code takes

    def _read_cell(self, function: FunctionType, name: str, cell: CellType) -> None:
        self._guards.cell(cell)
        self._follow_uses(cell_value(cell), function, name, is_global=False)

    def _follow_uses(self, value: Any, function: FunctionType, root: str, is_global: bool) -> None:
        if self._is_new(value, (id(function), root)):
            self._followed[id(function), None] = function
            paths = bytecode.paths_by_root(function.__code__)
            for steps in paths.get((root, is_global), [()] * is_global):
                self._follow(value, steps, function)

    def _follow(self, value: Any, steps: tuple[Step, ...], user: FunctionType) -> None:
        step, rest = (steps[0], steps[1:]) if steps else (None, ())
        if self._skips_logs and type(value) in (list, deque, set) and step in _LOGGING:
            return
        is_array = sealed.is_sealed(value) and hasattr(value, "shape")
        if is_array and step in bytecode.ARRAY_FACTS:
            self._guards.fact(operator.attrgetter(str(step)), value)
        elif step is Use.LENGTH and (type(value) in (list, dict) or (is_array and value.shape)):
            self._guards.fact(len, value)
        elif isinstance(step, Item) and (part := self._item(value, step.key)) is not MISSING:
            self._follow(part, rest, user)
        elif isinstance(step, Called) and purity.is_setting(value):
            if step.literals is not None:
                self.ask_again(value, step.literals)
        elif not (
            (isinstance(step, str) and self._follow_attribute(value, step, rest, user))
            or (isinstance(step, Passed) and self._follow_argument(value, step, user))
            or (isinstance(step, Called) and self._follow_call(value))
        ):
            self.read(value)

    def _item(self, value: Any, key: Any) -> Any:
        if type(value) is dict:
            self._guards.name(value, key)
            return value.get(key, MISSING)
        if type(value) in (list, tuple) and type(key) is int and 0 <= key < len(value):
            self._guards.parts(value, {key: value[key]}, is_whole=False)
            return value[key]
        return MISSING

    def _follow_attribute(
        self, owner: Any, name: str, rest: tuple[Step, ...], user: FunctionType
    ) -> bool:
        """Says whether it could, as do the other ways of following."""
        if isinstance(owner, ModuleType):
            if package_of(owner.__name__) != "cubelet":
                self._follow_member(owner, name, rest, user)
            return True
        is_class = isinstance(owner, type)
        cls = owner if is_class else type(owner)
        if isinstance(type(owner).__getattribute__, FunctionType):
            return self._follow_computed(owner, name, rest, user)
        if not isinstance(owner, _CODE) and not objects.has_fields(owner):
            return False
        member = self._class_member(cls, name)
        if not is_class and cls.__dictoffset__ and not hasattr(type(member), "__set__"):
            self._guards.name(vars(owner), name)
            if name in vars(owner):
                self._follow(vars(owner)[name], rest, user)
                return True
        if member is MISSING or (not is_class and name in getattr(cls, "__slots__", ())):
            return self._follow_computed(owner, name, rest, user)
        if not hasattr(type(member), "__get__"):
            self._follow(member, rest, user)
            return True
        is_property = type(member) is property
        return not is_class and self._follow_parameter(
            owner, member.fget if is_property else member, 0
        )

    def _follow_member(
        self, module: ModuleType, name: str, rest: tuple[Step, ...], user: FunctionType
    ) -> None:
        value = getattr(module, name, MISSING)
        if not is_never_rebound(module.__name__):
            self._guards.name(vars(module), name)
        elif not purity.is_pure_module(module.__name__) and type(value) in (bool, int, str):
            self._guards.fact(operator.attrgetter(name), module)  # as `cudnn.allow_tf32` is
        self._follow(value, rest, user)

    def _follow_computed(
        self, owner: Any, name: str, rest: tuple[Step, ...], user: FunctionType
    ) -> bool:
        """An attribute that the owner finds in its own way, as a `Module` does its children."""
        try:
            value = getattr(owner, name)
            if value is not getattr(owner, name):
                return False
        except Exception:  # which the kernel will meet for itself, if it gets there
            return False
        self._guards.fact(lambda x: sealed.Identity.of(getattr(x, name)), owner)
        self._capture(owner)
        self._follow(value, rest, user)
        return True

    def _follow_call(self, value: Any) -> bool:
        is_object = objects.has_fields(value) and not is_never_rebound(type(value).__module__)
        return is_object and self._follow_parameter(
            value, self._class_member(type(value), "__call__"), 0
        )

    def _follow_argument(self, value: Any, step: Passed, user: FunctionType) -> bool:
        if objects.kind_of(type(value)) is ObjectKind.ATOM and not isinstance(
            value, (type, ModuleType)
        ):
            return False
        cells = dict(zip(user.__code__.co_freevars, user.__closure__ or (), strict=True))
        callee = MISSING
        if step.is_global:
            callee = real_globals(user.__globals__).get(step.callee, MISSING)
        elif step.callee in cells and not bytecode.is_shadowed(user.__code__, step.callee):
            callee = cell_value(cells[step.callee])
        return self._follow_parameter(value, callee, step.position)

    def _follow_parameter(self, value: Any, callee: Any, position: int) -> bool:
        function = callee.function if isinstance(callee, DeviceFunction) else callee
        if not isinstance(function, FunctionType) or is_never_rebound(module_of(function)):
            return False
        code = function.__code__
        takes_it_unseen = "__class__" in code.co_freevars or "locals" in code.co_names  # `super()`
        if position >= code.co_argcount or takes_it_unseen:
            return False
        self.read(callee)
        self._follow_uses(value, function, code.co_varnames[position], is_global=False)
        return True

    def _class_member(self, cls: type, name: str) -> Any:
        for base in cls.__mro__:
            if not is_never_rebound(base.__module__):
                self._guards.name(vars(base), name, owner=base)
            if name in vars(base):
                return vars(base)[name]
        return MISSING

    def read_member(self, owner: type | ModuleType, name: str) -> None:
        if isinstance(owner, type):
            self.read(self._class_member(owner, name), is_strict=False)
            return
        if not is_never_rebound(owner.__name__):
            self._guards.name(vars(owner), name)
        self.read(vars(owner).get(name))

    # Values as a whole

    def _capture(self, value: Any) -> None:
        if objects.kind_of(type(value)) is not ObjectKind.ATOM:
            self.on_capture(value)
        self._watch(value)

    def read(self, root: Any, is_strict: bool = True) -> None:
        """Notes a value from outside, any part of which may be read or changed.

        If `is_strict`, it refuses one whose state cannot be known.
        """
        if root is sys.modules:  # which leads to everything, and changes at each import
            return
        self._capture(root)
        found = list(objects.reachable([root], self._read, stop=lambda x: isinstance(x, _CODE)))
        for value, contents in found:
            if isinstance(value, (FunctionType, DeviceFunction)):
                self._waiting.append(partial(self._read_function, value))
            elif contents is not None:
                self._guards.parts(value, contents, is_whole=True)
        self._guard_sealed(found, lambda value: is_strict or not sealed.is_unknowable(value))

    def _read_function(self, function: FunctionType | DeviceFunction) -> None:
        is_library = isinstance(function, FunctionType) and is_foreign(module_of(function))
        for name, value in () if is_library else objects.attributes(function).items():
            self._guards.name(vars(function), name)
            self.read(value)
        if isinstance(function, DeviceFunction):
            self._read_gradient(function)
            return
        if is_never_rebound(module_of(function)):
            for part in objects.referents(function):
                self.read(part)
            if hasattr(function, "registry"):  # of a function under `singledispatch`
                self._guards.fact(objects.referents, function)
            return
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._read_cell(function, name, cell)
        self.read(function.__defaults__)
        self.read(function.__kwdefaults__)
        if not is_generated(function):
            self._guards.fact(_BODY, function)

    def _guard_sealed(
        self, found: list[tuple[Any, objects.Parts | None]], is_wanted: Callable[[Any], bool]
    ) -> None:
        for value, _ in found:
            self.draws.note(value)
        wanted = [value for value, _ in found if sealed.is_sealed(value) and is_wanted(value)]
        names = _field_names(found) if wanted else {}
        for value in wanted:
            for name in names.get(id(value), ()):
                self._in_fields.setdefault(name, []).append(value)
                self._is_complete = False
            if id(value) not in names:
                self._guard_state(value, "")

    def read_fields(self, names: set[str]) -> None:
        is_reflective = self._computes_names or not names.isdisjoint(_REFLECTION)
        for name in list(self._in_fields if is_reflective else names & self._in_fields.keys()):
            for value in self._in_fields.pop(name):
                if name in names or not sealed.is_unknowable(value):
                    self._guard_state(value, f" through `{name}`")

    def _guard_state(self, value: Any, route: str) -> None:
        if sealed.is_unknowable(value):
            raise CompileError(
                f"the kernel reaches a {type(value).__qualname__}{route}. Cubelet cannot read its "
                "state, so could not tell when to compile again; take the values out of it on the "
                "host, and pass them"
            )
        if self._is_new(value, sealed.state_of):
            self._guards.fact(sealed.state_of, value)


def _field_names(found: list[tuple[Any, objects.Parts | None]]) -> dict[int, set[str]]:
    """By id, for what can be reached only through a field: the names on the last steps to it."""
    names: dict[int, set[str]] = {}
    is_bare: set[int] = set()
    for value, contents in found:
        mine = names.get(id(value))
        has_fields = objects.has_fields(value) and not isinstance(value, CellType)
        steps = (
            contents.items()
            if contents is not None
            else ((None, x) for x in objects.referents(value))
        )
        for key, part in steps:
            if has_fields or mine:
                own = {key} if isinstance(key, str) else set()
                names.setdefault(id(part), set()).update(
                    own if has_fields else own | (mine or set())
                )
            else:
                is_bare.add(id(part))
    return {number: found for number, found in names.items() if number not in is_bare}
