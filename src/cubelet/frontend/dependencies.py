"""The globals, closure cells and attributes that a compilation read, to see a rebinding."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from cubelet.frontend import objects

MISSING = object()


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def is_settled(module: str | None) -> bool:
    """Whether a module is one whose names nobody rebinds: Python's, NumPy's, or ours."""
    return objects.is_foreign(module) or (module or "").partition(".")[0] == "cubelet"


@dataclass(frozen=True)
class Guards:
    names: tuple[tuple[Mapping[str, Any], str, Any], ...]
    cells: tuple[tuple[CellType, Any], ...]

    def hold(self) -> bool:
        for namespace, name, value in self.names:
            if namespace.get(name, MISSING) is not value:
                return False
        return not self.cells or all(cell_value(cell) is value for cell, value in self.cells)


class NamesUsed(NamedTuple):
    loaded: frozenset[str]  # globals and builtins
    only_called: frozenset[str]
    attributes: frozenset[str]
    stores_globals: bool


@functools.lru_cache(maxsize=4096)
def names_used(code: CodeType) -> NamesUsed:
    def instructions(code: CodeType) -> Iterator[dis.Instruction]:
        yield from dis.get_instructions(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from instructions(constant)

    steps = list(instructions(code))
    loads = [step for step in steps if step.opname == "LOAD_GLOBAL"]
    loaded = frozenset(load.argval for load in loads)
    not_called = {load.argval for load in loads if not (load.arg or 0) & 1}  # set for a callee
    attributes = frozenset(s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD"))
    stores_globals = any(step.opname == "STORE_GLOBAL" for step in steps)
    return NamesUsed(loaded, loaded - not_called, attributes, stores_globals)


class Dependencies:
    def __init__(self) -> None:
        self.on_capture: Callable[[Any], None] = lambda value: None
        self._names: dict[tuple[int, str], Mapping[str, Any]] = {}
        self._cells: dict[int, CellType] = {}
        self._watched: dict[int, Any] = {}

    def guards(self) -> Guards:
        names = (
            (space, name, space.get(name, MISSING)) for (_, name), space in self._names.items()
        )
        return Guards(tuple(names), tuple((c, cell_value(c)) for c in self._cells.values()))

    def read_global(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace.get(name, MISSING)
        if not is_settled(namespace.get("__name__")):
            self._names[id(namespace), name] = namespace
            self._capture(value)
        return value

    def read_cell(self, cell: CellType) -> Any:
        self._cells[id(cell)] = cell
        self._capture(cell_value(cell))
        return cell_value(cell)

    def read_attribute(self, owner: Any, name: str) -> None:
        """Notes `owner.name` where it lives in a module or a class."""
        if isinstance(owner, ModuleType):
            self.read_global(vars(owner), name)
            return
        for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if name in vars(base):
                if not is_settled(base.__module__):
                    self._names[id(base), name] = vars(base)
                    self._capture(vars(base)[name])
                return

    def _capture(self, value: Any) -> None:
        self.on_capture(value)
        self.watch(value)

    def watch(self, value: Any) -> None:
        """Notes what Python may read when it runs `value`, or its methods, out of our sight."""
        if id(value) in self._watched or isinstance(value, (int, float, str, ModuleType)):
            return
        if isinstance(value, FunctionType):
            self._watched[id(value)] = value
            self._watch_function(value)
        elif isinstance(value, type):
            self._watched[id(value)] = value
            for base in value.__mro__:
                if not is_settled(base.__module__):
                    for member in list(vars(base).values()):
                        self.watch(member)
        elif isinstance(value, (MethodType, staticmethod, classmethod)):
            self.watch(value.__func__)
        elif isinstance(value, property):
            self.watch(value.fget)
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self.watch(part)
        elif (contents := objects.parts(value)) is not None:
            self._watched[id(value)] = value
            for part in (type(value), *contents.values()):
                self.watch(part)
        elif objects.is_foreign(type(value).__module__) and hasattr(type(value), "cache_info"):
            self.watch(value.__wrapped__)

    def _watch_function(self, function: FunctionType) -> None:
        if is_settled(function.__globals__.get("__name__")):
            self.watch(getattr(function, "__wrapped__", None))
            return
        used = names_used(function.__code__)
        owners = [self.read_global(function.__globals__, name) for name in used.loaded]
        owners += map(self.read_cell, function.__closure__ or ())
        owners += function.__defaults__ or ()
        seen: set[int] = set()
        for owner in owners:
            self.watch(owner)
            if isinstance(owner, (ModuleType, type)) and id(owner) not in seen:
                seen.add(id(owner))
                module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
                for name in () if is_settled(module) else used.attributes & set(dir(owner)):
                    self.read_attribute(owner, name)
                    owners.append(getattr(owner, name, None))
