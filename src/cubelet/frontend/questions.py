"""Judges a question that a running function is about to ask, from its frame and its bytecode."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from inspect import getattr_static
from types import FrameType, MemberDescriptorType, ModuleType, UnionType
from typing import Any, get_args

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.frontend import bytecode, comparisons, objects, purity
from cubelet.frontend.bytecode import (
    COMPARED,
    Asks,
    Item,
    Literal,
    Path,
    Question,
    Several,
    Term,
    TypeOf,
)
from cubelet.frontend.origins import MISSING, real_globals
from cubelet.frontend.state import is_chosen
from cubelet.frontend.type_tests import is_instance, python_types
from cubelet.frontend.variants import Variant, unresolved_error
from cubelet.lang.choices import Choice
from cubelet.lang.dtypes import bool_
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import DType, Line, Operand, TileOperand, Value, resolved

_MARK = "mark the function that asks with @cl.func"


def has_unreliable_equality(value: Any) -> bool:
    """Whether a search for `value`, or among its like, could go wrong without our hearing."""
    return is_chosen(value) or comparisons.is_library_type(value)


def variant_error(question: Question, frame: FrameType, recent: Any) -> CompileError | None:
    """The refusal, if it may be about a variant. `recent` was made while the frame ran, if any."""
    asks, subject, other = question
    if asks is Asks.CALL:
        return None
    for term in (subject, other) if asks in (Asks.IDENTITY, Asks.EQUALITY) else [subject]:
        if isinstance(term, TypeOf):
            term = term.subject
        elif asks is Asks.EQUALITY or term is COMPARED:  # a variant refuses `==` by itself
            continue
        if (values := _values(term, frame)) is None:
            values = [recent, *(x for x, _ in objects.reachable(frame.f_locals.values(), {}))]
        for value in values:
            if type(value) is Variant:
                return unresolved_error(value)
    return None


def wrong_answer(
    question: Question, frame: FrameType, is_users: bool, is_unconditional: Callable[[], bool]
) -> CompileError | None:
    """The refusal, if Python's answer might not be the one that it would give on the host."""
    asks, subject, other = question
    if asks is Asks.CASE:
        return None
    if asks is Asks.CALL:
        callees, has_arguments = _values(subject, frame) or (), other is not None
        errors = (purity.call_error(x, has_arguments, is_unconditional()) for x in callees)
        return next(filter(None, errors), None)
    if TypeOf in (type(subject), type(other)) and asks in (Asks.IDENTITY, Asks.EQUALITY):
        return _wrong_class(_classes(subject, frame), _classes(other, frame))
    subjects, others = _values(subject, frame), _values(other, frame)
    if subjects is None:
        subjects = _within_reach(frame) if is_users else []
    if asks in (Asks.INSTANCE, Asks.PATTERN):
        is_extended = asks is Asks.INSTANCE and "isinstance" in frame.f_globals
        return None if is_extended else _wrong_instance(subjects, others, is_users)
    if asks is Asks.TYPE:
        return _type_error(subjects)
    if asks is Asks.ADDRESS:
        return next(map(comparisons.chosen_error, filter(is_chosen, subjects)), None)
    sides = subjects, _within_reach(frame) if others is None else others
    if asks is Asks.EQUALITY:
        return _wrong_equality(*sides)
    is_exact = _values(subject, frame) is not None and others is not None
    if not is_exact and COMPARED not in (subject, other):  # so no number but a bool is in doubt
        sides = _not_samples(subject, frame), _not_samples(other, frame)
    return _wrong_identity(*sides, is_exact)


def _not_samples(term: Term, frame: FrameType) -> list[Any]:
    values = _values(term, frame)
    in_reach = (x for x in _within_reach(frame) if not isinstance(x, Value) or x.dtype is bool_)
    return list(in_reach) if values is None else values


def _wrong_instance(
    subjects: list[Any], kinds: list[Any] | None, is_users: bool
) -> CompileError | None:
    if kinds is None:
        return _type_error(subjects) if is_users else None
    classes = tuple(kind for kind in _flattened(kinds) if isinstance(kind, type))
    try:
        return _type_error(x for x in subjects if isinstance(x, classes) != is_instance(x, classes))
    except CompileError as error:
        return error


def _wrong_class(*sides: tuple[list[Any], list[Any] | None]) -> CompileError | None:
    """Each side is the stand-ins whose type is taken, and the classes that it may be."""
    for (disguised, _), (_, classes) in (sides, sides[::-1]):
        for value in disguised:
            mine = (*python_types(value), type(value))
            if classes is None or any(kind is other for kind in mine for other in classes):
                return _type_error([value])
    return None


def _classes(term: Term, frame: FrameType) -> tuple[list[Any], list[Any] | None]:
    if not isinstance(term, TypeOf):
        values = _values(term, frame)
        return [], values and list(_flattened(values))
    values = _values(term.subject, frame)
    if values is None:
        return _within_reach(frame), None
    return values, [kind for value in values for kind in python_types(value) or [type(value)]]


def _wrong_identity(left: list[Any], right: list[Any], is_exact: bool) -> CompileError | None:
    for x, y in itertools.chain(itertools.product(left, right), itertools.product(right, left)):
        if isinstance(x, Choice) and isinstance(y, (type(x), *python_types(x))) and x is not y:
            return CompileError(
                f"Python cannot tell which member this is by `is`; {_MARK}, or use =="
            )
        if isinstance(x, DType) and comparisons.is_library_type(y) and x == y:
            return CompileError(f"{x!r} equals {y}, but is another object; use ==, or {_MARK}")
        is_guess = not is_exact and isinstance(y, (Operand, Tensor))
        if not is_guess and (error := comparisons.identity_error(x, y)):
            return error
    return None


def _wrong_equality(left: list[Any], right: list[Any]) -> CompileError | None:
    for kind, table in itertools.product(left, right):
        if isinstance(kind, DType) and comparisons.as_key(kind, table) is not kind:
            return CompileError(f"{kind!r} is not hashed as PyTorch's type is; use ==, or {_MARK}")
    sides = [list(_flattened(side)) for side in (left, right)]
    for mine, theirs in sides, sides[::-1]:
        for value in filter(is_chosen, mine):
            if any(type(other) is type(value) for other in theirs):
                return comparisons.chosen_error(value)
    return None


def _type_error(values: Iterable[Any]) -> CompileError | None:
    for value in values:
        if kinds := python_types(value):
            return CompileError(
                f"Python is asked for the class of a run-time {kinds[0].__name__}, and would name "
                f"one of Cubelet's; {_MARK}, or test `.dtype`"
            )
    return None


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (tuple, list, set, frozenset, dict, UnionType)):
            yield from _flattened(get_args(value) if isinstance(value, UnionType) else value)
        else:
            yield value


def _values(term: Term, frame: FrameType) -> list[Any] | None:
    """What a term may be, found without running any code, or None if that cannot be said."""
    if isinstance(term, Literal) and term is not COMPARED:
        return [term.value]
    if isinstance(term, Several):
        items = [_values(item, frame) for item in term.items]
        return None if None in items else [term.kind(itertools.chain(*filter(None, items)))]
    if isinstance(term, TypeOf):
        return _classes(term, frame)[1]
    if not isinstance(term, Path):
        return None
    if term.is_global:
        namespace = real_globals(frame.f_globals)
        root = namespace.get(term.root, frame.f_builtins.get(term.root, MISSING))
    else:
        root = frame.f_locals.get(term.root, MISSING)
    found = followed([root], term.steps)
    return found and list(map(resolved, found))


def followed(values: list[Any], steps: tuple[bytecode.Step, ...]) -> list[Any] | None:
    for step in steps:
        taken = [_taken(value, step) for value in values]
        if None in taken:
            return None
        values = [value for found in taken for value in found or ()]
    return values


def _taken(owner: Any, step: bytecode.Step) -> list[Any] | None:
    if isinstance(step, str):
        if isinstance(owner, ModuleType):
            return [getattr(owner, step, MISSING)]
        if step == "dtype" and isinstance(owner, (Value, Line, Tensor, TileOperand)):
            return [owner.dtype]
        found = getattr_static(owner, step, None)
        if isinstance(found, MemberDescriptorType) and not isinstance(owner, type):
            return [getattr(owner, step, MISSING)]
        if isinstance(owner, type) and isinstance(
            found, (classmethod, type(vars(dict)["fromkeys"]))
        ):
            return [getattr(owner, step)]
        is_computed = found is None or hasattr(type(found), "__get__")
        return None if is_computed else [found]
    if type(owner) not in (tuple, list, dict):
        return None
    contents = objects.parts(owner) or {}
    is_named = isinstance(step, Item) and step.key in contents
    return [contents[step.key]] if is_named else list(contents.values())  # type: ignore[union-attr]


def _within_reach(frame: FrameType) -> list[Any]:
    """The stand-ins among a function's variables, and a sample of the numbers that it can make."""
    found: dict[Any, Any] = {}
    roots = list(frame.f_locals.values())
    for value, contents in [(None, dict(enumerate(roots))), *objects.reachable(roots, {})]:
        for part in (contents or {}).values():
            if isinstance(part, (Tensor, Line, Value, TileOperand)):
                found[part.dtype.name] = Value.of(ir.Value(part.dtype.element))
        if python_types(value) or is_chosen(value):
            found[id(value)] = value
    return list(found.values())
