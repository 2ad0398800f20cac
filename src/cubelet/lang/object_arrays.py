"""The functions of NumPy that depend on an array's type, for arrays of run-time numbers.

NumPy holds those as objects. It takes any object for a real number, and never widens one.
"""

from collections.abc import Callable
from operator import attrgetter
from types import MethodType
from typing import Any

import numpy as np

from cubelet.lang.values import ARRAY_FUNCTIONS, NumberSequence, Value, widened

_Function = Callable[..., Any]
_SUMS = "sum", "prod", "cumsum", "cumprod", "trace"
_PARTS = "real", "imag"


def holds_values(given: Any) -> bool:
    """Whether it is a list, a tuple or an array with a kernel's numbers in it."""
    if isinstance(given, np.ndarray):
        given = [*given.flat] if given.dtype == object else []
    return isinstance(given, list | tuple) and any(
        isinstance(x, Value | NumberSequence) or holds_values(x) for x in given
    )


def attribute(owner: Any, name: str) -> Any:
    """`getattr`, which knows of those that stand for such functions."""
    if name in _PARTS + _SUMS and isinstance(owner, np.ndarray) and holds_values(owner):
        meaning = MEANINGS[getattr(np, name)]
        return meaning(owner) if name in _PARTS else MethodType(meaning, owner)
    return getattr(owner, name)


def as_floats(number: Any) -> Any:
    """In at least 32 bits."""
    wide = widened(number)
    return wide / 1 if wide.dtype.is_integer else wide


def _magnitude(number: Value) -> Any:
    return abs(number) if number.dtype.is_complex else as_floats(number)


def _each(function: _Function, given: Any) -> Any:
    return np.frompyfunc(function, 1, 1)(np.array(given, object))


def _preparing(function: _Function, prepare: _Function) -> _Function:
    def call(*args: Any, **options: Any) -> Any:
        if args and (isinstance(args[0], NumberSequence) or holds_values(args[0])):
            args = _each(lambda x: prepare(x) if type(x) is Value else x, args[0]), *args[1:]
        return function(*args, **options)

    return call


def _part(name: str) -> _Function:
    return lambda val: _each(attrgetter(name), val) if holds_values(val) else getattr(np, name)(val)


_NORMS = np.linalg.norm, np.linalg.vector_norm, np.linalg.matrix_norm
ARRAY_FUNCTIONS.update({x: _preparing(x, _magnitude) for x in _NORMS})
ARRAY_FUNCTIONS.update({x: _preparing(x, widened) for x in (getattr(np, name) for name in _SUMS)})
MEANINGS = ARRAY_FUNCTIONS | {getattr(np, name): _part(name) for name in _PARTS}
