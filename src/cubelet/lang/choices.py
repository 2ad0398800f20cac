"""A member of an enum that is chosen at run time."""

from __future__ import annotations

import enum
from collections.abc import Callable
from inspect import getattr_static
from types import MethodType
from typing import Any, NoReturn

from cubelet.errors import CompileError
from cubelet.lang.dtypes import i32
from cubelet.lang.functions import DeviceFunction, func, per_class
from cubelet.lang.values import guarded_repr, is_run_time


class Choice:
    """Its own names are long ones, since they hide the members' attributes."""

    enum_members: tuple[enum.Enum, ...]

    def __init__(self, member_number: Any) -> None:
        self.member_number = member_number

    def __getattr__(self, name: str) -> Any:
        found = getattr_static(self.enum_members[0], name, self)
        if found is self or name.startswith("__"):
            raise AttributeError(f"{self!r} has no attribute {name!r}")
        if isinstance(found, DeviceFunction):
            return MethodType(found, self)
        if callable(found) or isinstance(found, (classmethod, staticmethod)):
            return lambda *args, **kwargs: _call_method(self, name, args, kwargs)
        return for_member(self, lambda member: getattr(member, name))

    def __eq__(self, other: Any) -> Any:
        if type(other) is type(self):
            return self.member_number == other.member_number
        return holds_for(self, lambda member: member == other)

    def __ne__(self, other: Any) -> Any:
        return ~equal if is_run_time(equal := self == other) else not equal

    def __hash__(self) -> int:
        raise CompileError(f"{self!r} cannot be a key; use `match`")

    def __bool__(self) -> bool:
        raise CompileError(f"{self!r} is neither true nor false; compare it with a member")

    def __str__(self) -> NoReturn:
        raise CompileError(f"{self!r} has no text; print it by itself, or use `match`")

    def __format__(self, spec: str) -> str:
        return str(self)

    def __repr__(self) -> str:
        return guarded_repr(f"a {type(self).__name__}")


@per_class
def _choice_class(kind: type[enum.Enum]) -> type[Choice]:
    """One for each enum, so that Python's own errors name that."""
    namespace = {"enum_members": tuple(kind), "__module__": __name__}
    return type(f"run-time {kind.__name__}", (Choice,), namespace)


def as_choice(value: Any) -> Choice | None:
    if isinstance(value, enum.Enum) and value in list(type(value)):
        return _choice_class(type(value))(i32(list(type(value)).index(value)))
    return value if isinstance(value, Choice) else None


def holds_for(choice: Choice, test: Callable[[Any], Any]) -> Any:
    """Whether a test that has no effects holds for the chosen member."""
    result: Any = False
    for number, member in enumerate(choice.enum_members):
        if is_run_time(holds := test(member)) or holds:
            result = result | (choice.member_number == number) & holds
    return result


@func
def for_member(choice: Any, action: Callable[[Any], Any]) -> Any:
    """`action(member)`, in one branch for each member."""
    for member in choice.enum_members[:-1]:
        if choice is member:
            return action(member)
    return action(choice.enum_members[-1])


@func
def _call_method(choice: Choice, name: str, args: Any, kwargs: Any) -> Any:
    return for_member(choice, lambda member: getattr(member, name)(*args, **kwargs))
