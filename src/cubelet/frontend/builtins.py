"""Python's builtins, extended to run-time values."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from cubelet.frontend.dependencies import cell_value, is_settled, names_used
from cubelet.lang import arithmetic, dtypes, maths, messages, sequences, tracing
from cubelet.lang.choices import Choice
from cubelet.lang.functions import func
from cubelet.lang.memory import TableArray
from cubelet.lang.sequences import DeviceSequence, as_device_sequence
from cubelet.lang.values import (
    DType,
    Operand,
    Value,
    as_accumulator,
    is_numeric,
    is_run_time,
    resolved,
    unwrap,
)

_Function = Callable[..., Any]


def _has_run_time_length(items: Any) -> bool:
    return isinstance(items, DeviceSequence) and is_run_time(items.length())


@func
def _fold(combine: _Function, items: Any, total: Any) -> Any:
    for item in items:
        total = combine(total, item)
    return total


def _extreme(builtin: _Function, on_numbers: _Function) -> _Function:
    def extreme(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and _has_run_time_length(args[0]) and not options:
            return _fold(on_numbers, args[0], args[0].item(0))
        items = list(args[0]) if len(args) == 1 else args
        if items and "key" not in options and all(map(is_numeric, items)):
            return on_numbers(*items)
        return builtin(items, **options)

    return extreme


def _sum(items: Any, /, start: Any = 0) -> Any:
    """As a loop that adds to a variable would: in at least 32 bits."""

    def add(total: Any, item: Any) -> Any:
        return as_accumulator(total, item) + item

    if _has_run_time_length(items):
        return _fold(add, items, start)
    values = list(items)
    is_ours = any(isinstance(value, Operand) for value in values)
    return reduce(add, values, start) if is_ours else sum(values, start)


def is_instance(subject: Any, kinds: Any) -> bool:
    """A run-time number is a bool, an int or a float too."""
    subject = resolved(subject)
    if isinstance(subject.enum_members[0] if isinstance(subject, Choice) else subject, kinds):
        return True
    if not isinstance(subject, Value):
        return False
    dtype = subject.dtype
    sample = 0j if dtype.is_complex else 0.0 if dtype.is_float else 0 if dtype.is_integer else False
    return isinstance(sample, kinds)


def _conversion(builtin: _Function, on_device: _Function) -> _Function:
    def convert(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and is_run_time(resolved(args[0])):
            return on_device(resolved(args[0]))
        return builtin(*args, **options)

    return convert


@func
def _search(items: Any, wanted: bool) -> Any:
    for item in items:
        if bool(item) == wanted:
            return wanted
    return not wanted


def _logical(combine: _Function, identity: bool) -> _Function:
    def test(items: Iterable[Any]) -> Any:
        if isinstance(items, Iterator) or _has_run_time_length(items):
            return _search(items, not identity)  # later items must not even be computed
        run_time = []
        for item in items:
            if is_run_time(item):
                run_time.append(dtypes.bool_(item))
            elif bool(item) is not identity:
                return not identity
        return reduce(combine, run_time, identity)

    return test


def _maths(on_host: _Function, on_device: _Function) -> _Function:
    def function(*args: Any) -> Any:
        return (on_device if any(isinstance(x, Operand) for x in args) else on_host)(*args)

    return function


def _complex(real: Any = 0, imag: Any = 0) -> Any:
    if not any(isinstance(part, Operand) for part in (real, imag)):
        return complex(real, imag) if imag else complex(real)
    return (real + imag * 1j).dtype(real, imag) if is_run_time(imag) or imag else real + 0j


def _len(value: Any) -> Any:
    if isinstance(value, DeviceSequence) and is_run_time(length := value.length()):
        return length
    return len(value)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    parts = tuple(part for part in map(as_device_sequence, iterables) if part is not None)
    if not parts or len(parts) < len(iterables):
        return zip(*iterables, strict=strict)
    for part in parts[1:] if strict else ():
        differs = arithmetic.truth(unwrap(part.length() != parts[0].length()))
        arithmetic.fault_if(differs, "zip() arguments differ in length")
    return sequences.Zipped(parts)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    items = as_device_sequence(iterable)
    if items is None:
        return ((start + position, item) for position, item in enumerate(iterable))
    return sequences.Enumerated(items, start)


def _reversed(iterable: Any) -> Any:
    if isinstance(iterable, range):
        return iterable[::-1]
    return (
        sequences.Reversed(iterable) if isinstance(iterable, DeviceSequence) else reversed(iterable)
    )


# What also works in a function that Python runs.
_EVERYWHERE: dict[Any, _Function] = {
    min: _extreme(min, maths.minimum),
    max: _extreme(max, maths.maximum),
    int: _conversion(int, math.trunc),
    float: _conversion(float, lambda value: DType.of(tracing.current().float_type)(value)),
    bool: _conversion(bool, dtypes.bool_),
    any: _logical(lambda a, b: a | b, False),
    all: _logical(lambda a, b: a & b, True),
    complex: _complex,
    len: _len,
    sum: _sum,
    isinstance: is_instance,
}
_REPLACEMENTS: dict[Any, _Function] = {
    **_EVERYWHERE,
    range: sequences.make_range,
    zip: _zip,
    enumerate: _enumerate,
    reversed: _reversed,
    print: messages.device_print,
    str: _conversion(str, messages.formatted),
    **{
        function: _maths(function, getattr(maths, ours))
        for name, function in vars(math).items()
        for ours in [f"arc{name[1:]}" if name.startswith("a") else name]
        if callable(function) and name not in ("floor", "ceil", "trunc") and hasattr(maths, ours)
    },
}
_BY_IDENTITY = {id(original): replacement for original, replacement in _REPLACEMENTS.items()}
_BY_NAME = {original.__name__: replacement for original, replacement in _EVERYWHERE.items()}


def extended(callee: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """`callee`, or a version of it in which `max(x, 0)` and the like take run-time values."""
    if isinstance(callee, MethodType):
        return MethodType(extended(callee.__func__), callee.__self__)
    if not isinstance(callee, FunctionType):
        return _BY_IDENTITY.get(id(callee), callee)
    namespace = callee.__globals__
    used = names_used(callee.__code__)
    if is_settled(namespace.get("__name__")) or used.stores_globals or callee in enclosing:
        return callee

    def extend(value: Any) -> Any:
        if type(value) is np.ndarray:
            return value.view(TableArray)
        return extended(value, (*enclosing, callee)) if isinstance(value, FunctionType) else value

    replaced = {
        name: _BY_NAME[name] for name in (used.only_called & _BY_NAME.keys()) - namespace.keys()
    }
    for name in used.loaded & namespace.keys():
        if name not in used.only_called and not isinstance(namespace[name], np.ndarray):
            continue
        if (helper := extend(namespace[name])) is not namespace[name]:
            replaced[name] = helper
    cells = tuple(
        cell if (helper := extend(cell_value(cell))) is cell_value(cell) else CellType(helper)
        for cell in callee.__closure__ or ()
    )
    if not replaced and all(map(lambda a, b: a is b, cells, callee.__closure__ or ())):
        return callee
    copy = FunctionType(callee.__code__, namespace | replaced, None, callee.__defaults__, cells)
    copy.__kwdefaults__ = callee.__kwdefaults__
    return copy
