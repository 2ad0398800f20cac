"""Whose code a function or class is, and where a function's names live."""

import functools
import os
import sys
from types import CellType, FunctionType, ModuleType
from typing import Any

MISSING = object()

_ARRAY_LIBRARIES = frozenset({"numpy", "torch", "jax", "jaxlib", "cupy", "ml_dtypes", "scipy"})
_MODULE_FACTS = {"__name__", "__builtins__", "__package__", "__spec__", "__loader__"}


def package_of(module: object) -> str:
    """Some classes that are written in C have no text for their `__module__`."""
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_foreign(module: str | None) -> bool:
    """Whether a module is Python's own or an array library."""
    return _is_foreign_package(package_of(module))


@functools.cache
def _is_foreign_package(package: str) -> bool:
    if package not in sys.stdlib_module_names:
        return package in _ARRAY_LIBRARIES
    # A program's own module may have the name of one of Python's.
    path = getattr(sys.modules.get(package), "__file__", None)
    return not path or not path.endswith(".py") or path.startswith(os.path.dirname(os.__file__))


@functools.cache
def is_never_rebound(module: str | None) -> bool:
    """Whether a module is one whose names nobody rebinds: Python's, NumPy's, or ours."""
    return is_foreign(module) or package_of(module) == "cubelet"


@functools.cache
def is_installed_library(module: str) -> bool:
    """Whether a module is an installed package's, and has nothing to do with kernels."""
    names = getattr(sys.modules.get(module), "__dict__", {})
    homes = (
        getattr(x, "__name__", "") if isinstance(x, ModuleType) else type(x).__module__
        for x in names.values()
    )
    return "-packages" in (names.get("__file__") or "") and "cubelet" not in map(package_of, homes)


def module_of(function: FunctionType) -> str | None:
    """Where its code is from, which `functools.wraps` hides from `__module__`."""
    return function.__globals__.get("__name__")


class Overlay(dict[str, Any]):
    """Globals with some names replaced. The rest are read from the module as they are needed."""

    def __init__(self, module: dict[str, Any], replaced: dict[str, Any]) -> None:
        super().__init__({name: module[name] for name in _MODULE_FACTS & module.keys()}, **replaced)
        self.module = module

    def __missing__(self, name: str) -> Any:
        return self.module[name]


def real_globals(namespace: dict[str, Any]) -> dict[str, Any]:
    return namespace.module if isinstance(namespace, Overlay) else namespace


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
