"""A member of an enum that is chosen at run time."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from cubelet.errors import CompileError
from cubelet.lang.dtypes import i32
from cubelet.lang.functions import Const
from cubelet.lang.maths import select
from cubelet.lang.values import is_numeric


@dataclass(frozen=True, eq=False)
class Choice:
    kind: Const[type[enum.Enum]]
    number: Any  # of the member, in order of definition

    @staticmethod
    def of(value: Any) -> Choice | None:
        if isinstance(value, enum.Enum) and value in list(type(value)):
            return Choice(type(value), i32(list(type(value)).index(value)))
        return value if isinstance(value, Choice) else None

    @property
    def members(self) -> list[Any]:
        return list(self.kind)

    @property
    def value(self) -> Any:
        result, *others = (member.value for member in self.members)
        if not all(map(is_numeric, [result, *others])):
            raise CompileError(f"the values of {self.kind.__name__} are not numbers; use `match`")
        for number, other in enumerate(others, 1):
            result = select(self.number == number, other, result)
        return result

    def __eq__(self, other: object) -> Any:
        choice = Choice.of(other)
        return choice is not None and choice.kind is self.kind and self.number == choice.number

    def __hash__(self) -> int:
        raise CompileError(f"{self!r} cannot be a key; use `match`")

    def __bool__(self) -> bool:
        raise CompileError(f"{self!r} is neither true nor false; compare it with a member")

    def __repr__(self) -> str:
        return f"a run-time {self.kind.__name__}"
