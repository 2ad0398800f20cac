"""What is called in place of a function, so that `max(x, 0)` and the like take run-time values."""

from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from cubelet.frontend import builtins
from cubelet.frontend.bytecode import Called, Passed, names_used, paths_by_root
from cubelet.frontend.objects import FrontEndObject
from cubelet.frontend.origins import Overlay, cell_value, is_never_rebound, module_of, real_globals
from cubelet.lang.memory import TableArray
from cubelet.lang.values import Operand


def extended(callee: Any) -> Any:
    if isinstance(callee, MethodType):
        return MethodType(extended(callee.__func__), callee.__self__)
    if isinstance(callee, FunctionType) and not is_never_rebound(module_of(callee)):
        return _copied(callee, ())
    if method := users_method(callee, "__call__"):
        return MethodType(extended(method), callee)
    if isinstance(callee, type) and issubclass(callee, (np.number, np.bool_)):
        return builtins.numpy_cast(callee)
    if type(callee) is BuiltinFunctionType and type(callee.__self__) is str:
        on_text = builtins.TEXT_METHODS.get(callee.__name__)
        return partial(on_text, callee.__self__) if on_text else callee
    return builtins.BY_IDENTITY.get(id(callee), callee)


def users_method(owner: Any, name: str) -> FunctionType | None:
    if isinstance(owner, (type, int, float, Operand)):
        return None
    method = getattr(type(owner), name, None)
    return (
        method
        if isinstance(method, FunctionType) and not is_never_rebound(module_of(method))
        else None
    )


def _copied(function: FunctionType, callers: tuple[FunctionType, ...]) -> FunctionType:
    """A user's function that sees our builtins, and copies of its own helpers and tables."""
    code, namespace = function.__code__, real_globals(function.__globals__)
    used = names_used(code)
    if used.stores_globals or function in callers or is_never_rebound(module_of(function)):
        return function

    def seen_as(value: Any, name: str, is_global: bool) -> Any:
        """A copy will do only where the code cannot tell it from the original."""
        if type(value) not in (np.ndarray, FunctionType):
            return value
        uses = [type(x[0]) if x else None for x in paths_by_root(code).get((name, is_global), [])]
        if isinstance(value, np.ndarray):
            may_tell = used.tests_identity and (None in uses or Passed in uses)
            return value if may_tell else value.view(TableArray)
        is_called = name in used.only_called if is_global else set(uses) == {Called}
        return _copied(value, (*callers, function)) if is_called else value

    def cell_seen_as(cell: CellType, name: str) -> CellType:
        value = cell_value(cell)
        seen = value if used.stores_cells else seen_as(value, name, is_global=False)
        return cell if seen is value else CellType(seen)

    ours = (used.only_called & builtins.IN_HELPERS.keys()) - namespace.keys()
    replaced = {name: builtins.IN_HELPERS[name] for name in ours}
    for name in used.loaded & namespace.keys():
        if (seen := seen_as(namespace[name], name, is_global=True)) is not namespace[name]:
            replaced[name] = seen
    closure = function.__closure__ or ()
    cells = tuple(map(cell_seen_as, closure, code.co_freevars))
    if not replaced and all(mine is theirs for mine, theirs in zip(cells, closure, strict=True)):
        return function
    copy = FunctionType(code, Overlay(namespace, replaced), None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _PassedOn(FrontEndObject):
    """`max` or `min`, for code that Python runs. It is found wherever the builtin would be."""

    def __init__(self, builtin: Any) -> None:
        self.builtin, self.__name__ = builtin, builtin.__name__

    def __call__(self, *args: Any, **options: Any) -> Any:
        return extended(self.builtin)(*args, **options)

    def __eq__(self, other: object) -> bool:
        return original(other) is self.builtin

    def __hash__(self) -> int:
        return hash(self.builtin)


_PASSED_ON = {id(builtin): _PassedOn(builtin) for builtin in (min, max)}


def as_argument(value: Any) -> Any:
    return _PASSED_ON.get(id(value), value)


def original(value: Any) -> Any:
    return value.builtin if type(value) is _PassedOn else value
