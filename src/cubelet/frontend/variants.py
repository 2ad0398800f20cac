"""An object whose class is chosen at run time: a tagged union, or an enum with payloads.

It holds one object for each class that it may have, its *cases*. The fields of all but the chosen
one are meaningless. Code that uses it is compiled once for each case, under a test of the tag.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol

from cubelet.errors import CompileError
from cubelet.frontend.narrowing import Knowledge, Narrowing, may_be
from cubelet.frontend.objects import FrontEndObject, Frozen
from cubelet.lang.choices import Choice
from cubelet.lang.values import NoTextError, Value, guarded_repr, is_numeric

MAX_COMBINATIONS = 256
_OF_A_CASE = AttributeError, TypeError, CompileError  # what the wrong class of object leads to
ADVICE = "tell which by `match`, isinstance() or `is None` first"

# What a path brings to a merge for a value that is never used when that path was taken.
ABSENT = FrontEndObject()


class Brancher(Protocol):
    """What a variant needs of the front end's control flow."""

    narrowing: Narrowing

    def branch(
        self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any: ...

    @contextmanager
    def holding(self, *values: Any) -> Iterator[None]: ...


class Variant(Frozen):
    """The interpreter takes it apart. To code that Python runs, it refuses everything."""

    __slots__ = ("_cases", "_flow", "_numbers", "_tag")

    def __init__(self, flow: Brancher, tag: Value, cases: dict[int, Any]) -> None:
        self._flow, self._tag = flow, tag
        self._numbers, self._cases = tuple(cases), tuple(cases.values())

    def _refuse(self, *_: Any) -> NoReturn:
        raise unresolved_error(self)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name in self.__slots__:
            raise AttributeError(name)
        self._refuse()

    def __repr__(self) -> str:
        try:
            return guarded_repr(f"either {_names(self)}")
        except NoTextError:
            advice = "give it to `print` as an argument of its own, or use `match`"
            raise CompileError(f"what may be {_names(self)} has no text; {advice}") from None


_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift divmod"
_PROTOCOLS = (
    "eq ne lt le gt ge hash bool neg pos abs invert int float complex index round trunc len iter "
    "reversed contains getitem setitem reduce_ex"
)
for _method in *_PROTOCOLS.split(), *(side + x for x in _OPERATORS.split() for side in ("", "r")):
    setattr(Variant, f"__{_method}__", Variant._refuse)


def cases_of(variant: Variant, known: Knowledge | None = None) -> dict[int, Any]:
    """By their tags, those that it may be on the current path, or on one with that knowledge."""
    known = variant._flow.narrowing.known if known is None else known
    cases = zip(variant._numbers, variant._cases, strict=True)
    return {number: case for number, case in cases if may_be(known, variant._tag.ir, number)}


def tag_of(variant: Variant) -> Value:
    return variant._tag


def narrowed(value: Any, known: Knowledge | None = None) -> Any:
    """A variant that can be only one of its cases is that case."""
    if type(value) is Variant and len(cases := cases_of(value, known)) == 1:
        return cases.popitem()[1]
    return value


def tested_cases(variant: Variant) -> list[tuple[Any, Any]]:
    """Each case that it may be, after the condition that it is."""
    cases, test = cases_of(variant), variant._flow.narrowing.test
    if len(cases) == 1:
        return [(True, *cases.values())]
    return [(test(variant._tag, number, variant._numbers), x) for number, x in cases.items()]


def any_case(variant: Variant, test: Callable[[Any], Any]) -> Any:
    """Whether a test that has no effects holds for the chosen case."""
    outcomes = [(is_chosen, test(case)) for is_chosen, case in tested_cases(variant)]
    if all(holds is True for _, holds in outcomes):
        return True
    result: Any = False
    for is_chosen, holds in outcomes:
        if holds is not False:
            result = result | is_chosen & holds
    return result


def per_case(action: Callable[..., Any], *operands: Any) -> Any:
    """`action(*operands)`, in a branch for each case of each variant among the operands."""
    variants = {id(x): x for x in operands if type(x) is Variant}
    if not variants:
        return action(*operands)
    if (count := math.prod(len(cases_of(x)) for x in variants.values())) > MAX_COMBINATIONS:
        raise CompileError(
            f"this would be compiled for {count:,} combinations of its variants' cases, and the "
            f"limit is {MAX_COMBINATIONS}; if it is a call, mark the function with @cl.func"
        )
    variant = next(iter(variants.values()))
    cases, names = tested_cases(variant), _names(variant)

    def run(case: Any) -> Any:
        try:
            return per_case(action, *(case if x is variant else x for x in operands))
        except _OF_A_CASE as error:
            is_about_case = type(error) in _OF_A_CASE and not getattr(error, "location", None)
            if len(cases) == 1 or not is_about_case or ADVICE in str(error):
                raise
            cause = f"this may be {names} here, and for {_name(case)}: {error}; {ADVICE}"
            raise CompileError(cause).with_traceback(error.__traceback__) from None

    def choose(position: int) -> Any:
        is_chosen, case = cases[position]
        if position + 1 == len(cases):
            return run(case)
        return variant._flow.branch(is_chosen, lambda: run(case), lambda: choose(position + 1))

    with variant._flow.holding(*operands):
        return choose(0)


def unresolved_error(variant: Variant) -> CompileError:
    return CompileError(
        f"this may be {_names(variant)}, as the path taken at run time decides; {ADVICE}, in a "
        "kernel or a function that is marked @cl.func"
    )


def _names(variant: Variant) -> str:
    return " or ".join(map(_name, cases_of(variant).values()))


def _name(case: Any) -> str:
    if case is None or is_numeric(case):
        return "None" if case is None else "a number"
    return type(case.enum_members[0] if isinstance(case, Choice) else case).__name__
