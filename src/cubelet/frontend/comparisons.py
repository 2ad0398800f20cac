"""`==`, `in` and `is`.

Python's own `==` on a container asks each comparison of items for its truth, which a run-time one
cannot give. So the few methods that are known to do only that are restated here. A class with a
method of its own is left to it.
"""

from __future__ import annotations

import ast
import dataclasses
import operator
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.frontend import callees, objects
from cubelet.frontend.state import is_chosen, stand_ins
from cubelet.frontend.type_tests import NumberType
from cubelet.frontend.variants import Variant, any_case, per_case
from cubelet.lang import dtypes
from cubelet.lang.choices import Choice, holds_for
from cubelet.lang.functions import is_generated
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import DType, Line, TileOperand, Value, is_run_time

_SEQUENCES = (tuple, list, deque)
_SEARCHED: tuple[Any, ...] = (
    *_SEQUENCES,
    dict,
    set,
    frozenset,
    range,
    type({}.keys()),
    UserList,
    UserDict,
)

_all, _any = callees.extended(all), callees.extended(any)


def truth(value: Any) -> Any:
    """A Python bool, or a run-time one."""
    if type(value) is Variant:
        return per_case(truth, value)
    return dtypes.bool_(value) if isinstance(value, Value) and is_run_time(value) else bool(value)


def negation(value: Any) -> Any:
    return ~truth(value) if is_run_time(value) else not value


def equality(a: Any, b: Any) -> Any:
    if type(a) is Variant or type(b) is Variant:
        return per_case(equality, a, b)
    method: Any = type(a).__eq__
    if method is type(b).__eq__:
        if method is object.__eq__:
            return identity(a, b)
        if (pairs := _compared_parts(a, b, method, "__eq__")) is not None:
            return pairs is not False and _all([_same_item(*pair) for pair in pairs])
    return a == b


def inequality(a: Any, b: Any) -> Any:
    if type(a) is Variant or type(b) is Variant:
        return per_case(inequality, a, b)
    method: Any = type(a).__ne__
    if method is type(b).__ne__:
        if method is object.__ne__:
            return negation(equality(a, b))
        if (pairs := _compared_parts(a, b, method, "__ne__")) is not None:
            return pairs is False or negation(_all([_same_item(*pair) for pair in pairs]))
    return a != b


def _compared_parts(a: Any, b: Any, method: Any, name: str) -> Any:
    """The pairs that `method` compares, False if they do not pair up, or None if it is unknown."""
    for kind in _SEQUENCES:
        if method is vars(kind)[name]:
            left, right = list(kind.__iter__(a)), list(kind.__iter__(b))
            return len(left) == len(right) and list(zip(left, right, strict=True))
    if method is vars(SimpleNamespace)[name]:
        a, b, method = vars(a), vars(b), vars(dict)[name]
    if method is vars(dict)[name]:
        is_alike = dict.keys(a) == dict.keys(b)
        return is_alike and [(x, dict.__getitem__(b, key)) for key, x in dict.items(a)]
    if isinstance(method, FunctionType) and is_generated(method) and type(a) is type(b):
        owner = next(base for base in type(a).__mro__ if name in vars(base))
        names = [field.name for field in dataclasses.fields(owner) if field.compare]
        return [(getattr(a, name), getattr(b, name)) for name in names]
    return None


def _same_item(a: Any, b: Any) -> Any:
    return a is b or equality(a, b)


def membership(item: Any, container: Any) -> Any:
    if type(item) is Variant or type(container) is Variant:
        return per_case(membership, item, container)
    method = getattr(type(container), "__contains__", None)
    if isinstance(container, TileOperand) and method:
        return method(container, item)
    is_searched = method is None or any(method is kind.__contains__ for kind in _SEARCHED)
    is_hashed = not isinstance(container, (*_SEQUENCES, UserList)) and method is not None
    if not is_searched or (is_hashed and not _defies_hashing(item)):
        return as_key(item, container) in container
    if isinstance(item, NumberType):
        candidates = list(container)
        if all(any(kind is other for other in candidates) for kind in item.kinds):
            return True
    if isinstance(container, Iterator):  # which is left just past the match
        return _any(_same_item(item, candidate) for candidate in container)
    return _any(_until_found(item, container))


def _until_found(item: Any, candidates: Iterable[Any]) -> list[Any]:
    outcomes = []
    for candidate in candidates:
        outcomes.append(_same_item(item, candidate))
        if outcomes[-1] is True:
            break
    return outcomes


def _defies_hashing(item: Any) -> bool:
    if isinstance(item, (Choice, NumberType)) or is_run_time(item):
        return True
    return id(item) in stand_ins.get() and type(item).__hash__ is not None


def is_library_type(value: Any) -> bool:
    """Whether it is one of PyTorch's, which ours equal but cannot be hashed as."""
    return type(value).__name__ == "dtype" and type(value).__module__ == "torch"


def as_key(key: Any, table: Any) -> Any:
    """The key of a dict or a set that a type equals, whatever the hashes say."""
    if isinstance(key, DType) and type(table) in (dict, set, frozenset) and key not in table:
        return next((other for other in table if is_library_type(other) and key == other), key)
    return key


def identity(a: Any, b: Any) -> Any:
    a, b = callees.original(a), callees.original(b)
    for x, y in (a, b), (b, a):
        if type(x) is Variant:
            return any_case(x, partial(identity, y))
    for x, y in (a, b), (b, a):
        if isinstance(x, Choice):
            return x == y if type(x) is type(y) else holds_for(x, partial(operator.is_, y))
        if isinstance(x, NumberType):
            return x == y
        if isinstance(x, DType) and (isinstance(y, np.dtype) or is_library_type(y)):
            return x == y  # a library has one object for each type
        if (error := identity_error(x, y)) is not None:
            raise error
    return a is b


def identity_error(x: Any, y: Any) -> CompileError | None:
    """Why `x is y` has no answer, if that is because of `x`."""
    if is_run_time(x) and isinstance(y, (Value, Line, TileOperand, int, float, np.generic)):
        return CompileError("`is` cannot compare run-time numbers; use ==")
    if type(x) is type(y) and id(x) in stand_ins.get():
        return chosen_error(x)
    if type(x) is Tensor and type(y) is Tensor and _may_be_one_array(x, y):
        return CompileError(
            "a kernel cannot tell whether two arguments are one array; test that on the host, "
            "and pass the answer"
        )
    return None


def _may_be_one_array(x: Tensor, y: Tensor) -> bool:
    are_arguments = x.buffer is not y.buffer and x.buffer.space is y.buffer.space is ir.Space.GLOBAL
    return are_arguments and x.dtype is y.dtype and x.ndim == y.ndim


def chosen_error(value: Any) -> CompileError:
    return CompileError(
        f"run-time control flow chose this {type(value).__name__}, so it cannot be compared "
        "by identity; keep the condition that chose it in a variable"
    )


def require_no_lookup_by_identity(values: Iterable[Any]) -> None:
    """For a set or a search among `values`, which Python does by itself."""
    if stand_ins.get():
        for value, _ in objects.reachable(values, {}, stop=is_chosen):
            if is_chosen(value):
                raise chosen_error(value)


COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: partial(per_case, operator.lt),
    ast.LtE: partial(per_case, operator.le),
    ast.Gt: partial(per_case, operator.gt),
    ast.GtE: partial(per_case, operator.ge),
    ast.Eq: equality,
    ast.NotEq: inequality,
    ast.Is: identity,
    ast.IsNot: lambda a, b: negation(identity(a, b)),
    ast.In: membership,
    ast.NotIn: lambda a, b: negation(membership(a, b)),
}
