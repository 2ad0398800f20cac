"""The globals, closure cells and attributes that a compilation read, to see a rebinding."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

from cubelet.frontend import objects
from cubelet.lang.values import Operand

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
            if (now := namespace.get(name, MISSING)) is not value and not _is_same(now, value):
                return False
        return not self.cells or all(_is_same(cell_value(c), value) for c, value in self.cells)


def _is_same(a: Any, b: Any) -> bool:
    is_plain = type(a) is type(b) and type(a) in (int, float, str)
    return a is b or (is_plain and repr(a) == repr(b))


class NamesUsed(NamedTuple):
    loaded: frozenset[str]  # globals and builtins
    only_called: frozenset[str]
    attributes: frozenset[str]
    imports: frozenset[str]
    stores_globals: bool
    tests_identity: bool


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
    reads = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    attributes = frozenset(step.argval for step in steps if step.opname in reads)
    if "getattr" in loaded:
        attributes |= {step.argval for step in steps if isinstance(step.argval, str)}
    imports = frozenset(step.argval for step in steps if step.opname == "IMPORT_NAME")
    stores_globals = any(step.opname == "STORE_GLOBAL" for step in steps)
    tests_identity = "type" in loaded or any(step.opname == "IS_OP" for step in steps)
    only_called = loaded - not_called
    return NamesUsed(loaded, only_called, attributes, imports, stores_globals, tests_identity)


class Dependencies:
    def __init__(self) -> None:
        self.on_capture: Callable[[Any], None] = lambda value: None
        self._names: dict[tuple[int, str], Mapping[str, Any]] = {}
        self._cells: dict[int, CellType] = {}
        self._watched: dict[int, Any] = {}
        # Python may have read any of these attributes from any of these modules and classes.
        self._attributes: set[str] = set()
        self._imports: set[str] = set()

    def guards(self) -> Guards:
        count = None
        while count != (count := len(self._watched)):
            for name in self._imports & sys.modules.keys():
                self.watch(sys.modules[name])
            for owner in list(self._watched.values()):
                if isinstance(owner, (ModuleType, type)):
                    for name in self._attributes.intersection(dir(owner)):
                        self.read_attribute(owner, name)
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
        if id(value) in self._watched or isinstance(value, (int, float, str, Operand, NoneType)):
            return
        if isinstance(value, ModuleType):
            if not is_settled(value.__name__):
                self._watched[id(value)] = value
        elif isinstance(value, FunctionType):
            self._watched[id(value)] = value
            self._watch_function(value)
        elif isinstance(value, type):
            if is_settled(value.__module__):
                return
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
        self._attributes |= used.attributes
        self._imports |= used.imports
        for name in used.loaded:
            self.read_global(function.__globals__, name)
        for cell in function.__closure__ or ():
            self.read_cell(cell)
        self.watch(function.__defaults__)
