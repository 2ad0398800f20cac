"""Python's builtins, extended to run-time values."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from cubelet.errors import CompileError
from cubelet.frontend import libraries, type_tests
from cubelet.lang import arithmetic, dtypes, maths, messages, sequences, tracing
from cubelet.lang.functions import func
from cubelet.lang.sequences import DeviceSequence, SingleUse, as_device_sequence, is_device_sequence
from cubelet.lang.tensors import Tensor
from cubelet.lang.tiles.tile import Tile
from cubelet.lang.values import (
    DType,
    Operand,
    as_accumulator,
    is_numeric,
    is_run_time,
    resolved,
    unwrap,
)

_Function = Callable[..., Any]


def _has_run_time_length(items: Any) -> bool:
    items = items.items if isinstance(items, SingleUse) else items
    return isinstance(items, DeviceSequence) and is_run_time(items.length())


@func
def _fold(combine: _Function, items: Any, total: Any) -> Any:
    for item in items:
        total = combine(total, item)
    return total


def _vector(tile: Tile, name: str) -> Tile:
    """Python's own function would compare the rows of a matrix, which NumPy refuses too."""
    if tile.ndim > 1:
        raise CompileError(
            f"{name}() of a tile of shape {tile.shape} is ambiguous; use its own .{name}(), which "
            "also takes an axis"
        )
    return tile


def _extreme(builtin: _Function, on_numbers: _Function) -> _Function:
    def extreme(*args: Any, **options: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Tile) and not options:
            return getattr(_vector(args[0], builtin.__name__), builtin.__name__)()
        if len(args) == 1 and _has_run_time_length(args[0]) and not options:
            sequence: Any = as_device_sequence(args[0])
            is_empty = arithmetic.truth(unwrap(sequence.length() == 0))
            arithmetic.fault_if(is_empty, f"{builtin.__name__}() of an empty sequence")
            return _fold(on_numbers, sequence, sequence.item(0))
        items = list(args[0]) if len(args) == 1 else args
        if items and "key" not in options and all(map(is_numeric, items)):
            return on_numbers(*items)
        return builtin(items, **options)

    return extreme


def _sum(items: Any, /, start: Any = 0) -> Any:
    """As a loop that adds to a variable would: in at least 32 bits."""

    def add(total: Any, item: Any) -> Any:
        return as_accumulator(total, item) + item

    if isinstance(items, Tile):
        return start + items.sum(axis=0)
    if _has_run_time_length(items):
        return _fold(add, items, start)
    values = list(items)
    is_ours = any(isinstance(value, Operand) for value in values)
    return reduce(add, values, start) if is_ours else sum(values, start)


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
        if isinstance(items, Tile):
            return _vector(items, "all").all() if identity else _vector(items, "any").any()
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


def _len(value: Any) -> Any:
    value = value.items if isinstance(value, SingleUse) else value
    if isinstance(value, DeviceSequence) and is_run_time(length := value.length()):
        return length
    return len(value)


def _zip(*iterables: Any, strict: bool = False) -> Any:
    if not iterables or not all(map(is_device_sequence, iterables)):
        return zip(*iterables, strict=strict)
    parts = tuple(part for part in map(as_device_sequence, iterables) if part is not None)
    for part in parts[1:] if strict else ():
        differs = arithmetic.truth(unwrap(part.length() != parts[0].length()))
        arithmetic.fault_if(differs, "zip() arguments differ in length")
    return SingleUse(sequences.Zipped(parts), zip)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    items = as_device_sequence(iterable)
    if items is None:
        return ((start + position, item) for position, item in enumerate(iterable))
    return SingleUse(sequences.Enumerated(items, start), enumerate)


def _reversed(iterable: Any) -> Any:
    if isinstance(iterable, range):
        return SingleUse(iterable[::-1], reversed)
    if isinstance(iterable, SingleUse):
        iterable = as_device_sequence(iterable)
    if isinstance(iterable, DeviceSequence):
        return SingleUse(sequences.Reversed(iterable), reversed)
    return reversed(iterable)


def _text(builtin: _Function, conversion: str) -> _Function:
    def text(*args: Any, **options: Any) -> Any:
        is_plain = len(args) == 1 and not options
        return (
            messages.formatted(args[0], "", conversion) if is_plain else builtin(*args, **options)
        )

    return text


def _print_in_helper(*values: Any, **options: Any) -> None:
    """What Python can print, and would print once, it prints at compile time."""
    is_known = not any(
        isinstance(messages.formatted(x), messages.Message)
        for x in values
        if not isinstance(x, Tensor)
    )
    is_once = tracing.current().is_unconditional() or "file" in options
    (print if is_known and is_once else messages.device_print)(*values, **options)


def _next(iterator: Any, *default: Any) -> Any:
    if isinstance(iterator, SingleUse):
        raise CompileError(
            "this iterator is for a loop on the device; to use next(), call iter() on it"
        )
    return next(iterator, *default)


def _join(separator: str, pieces: Iterable[Any]) -> Any:
    pieces = list(pieces)
    is_plain = not any(isinstance(piece, messages.Message) for piece in pieces)
    return separator.join(pieces) if is_plain else messages.concatenate(pieces, separator)


# What also works in a function that Python runs.
_EVERYWHERE: dict[Any, _Function] = {
    min: _extreme(min, maths.minimum),
    max: _extreme(max, maths.maximum),
    int: _conversion(int, math.trunc),
    float: _conversion(float, lambda value: DType.of(tracing.current().float_type)(value)),
    bool: _conversion(bool, dtypes.bool_),
    any: _logical(lambda a, b: a | b, False),
    all: _logical(lambda a, b: a & b, True),
    complex: libraries.make_complex,
    len: _len,
    sum: _sum,
    isinstance: type_tests.is_instance,
    hasattr: type_tests.has_attribute,
    print: _print_in_helper,
}
_REPLACEMENTS: dict[Any, _Function] = {
    **libraries.REPLACEMENTS,
    **_EVERYWHERE,
    range: sequences.make_range,
    zip: _zip,
    enumerate: _enumerate,
    reversed: _reversed,
    print: messages.device_print,
    str: _text(str, "s"),
    repr: _text(repr, "r"),
    format: lambda value, spec="": messages.formatted(value, spec),
    next: _next,
    type: type_tests.type_of,
    np.asarray: _conversion(np.asarray, lambda value: value),
    np.isscalar: type_tests.is_scalar,
}
BY_IDENTITY = {id(original): replacement for original, replacement in _REPLACEMENTS.items()}
IN_HELPERS = {original.__name__: replacement for original, replacement in _EVERYWHERE.items()}
TEXT_METHODS: dict[str, _Function] = {"format": messages.format_template, "join": _join}


def numpy_cast(kind: type[np.generic]) -> _Function:
    return _conversion(kind, lambda value: dtypes.dtype(kind)(value))
