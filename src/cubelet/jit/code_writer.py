"""Writes the straight-line functions of the warm path."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType
from typing import Any

from cubelet.frontend import Guards
from cubelet.frontend.origins import MISSING
from cubelet.jit.inputs import Formula, Input

MISS = object()  # what a function returns for a call that is not its own


class CodeWriter:
    """A function's checks change nothing, and return `MISS` at any doubt. Its actions follow them.

    No value becomes source text. Each is given a name instead, so that the text is compiled once
    for all sizes.
    """

    folds = True  # whether an input that is fixed becomes its number

    def __init__(self, *parameters: str) -> None:
        self._parameters = parameters
        self._namespace: dict[str, Any] = {"__builtins__": builtins, "MISS": MISS}
        self._names: dict[Any, str] = {}  # of formulas, their texts, and the integers in them
        self._constants: dict[Formula, bool] = {}
        self._checks: list[str] = []
        self.actions: list[str] = []

    def known(self, value: Any) -> str:
        name = f"known{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def named(self, value: Any) -> str:
        """A name for it. What several formulas share is computed once."""
        if type(value) is Input:
            value = value.number if self.is_constant(value) else value.formula
        if type(value) is tuple and not {*map(type, value)} <= {int}:
            return as_tuple([*map(self.named, value)])
        if type(value) not in (Formula, int):
            return self.known(value)
        if value not in self._names:
            text = self.spelled(value) if type(value) is Formula else None
            if text and text not in self._names:
                self._names[text] = self.let(text)
            self._names[value] = self._names[text] if text else self.known(value)
        return self._names[value]

    def is_constant(self, value: Any) -> bool:
        """Whether it follows from inputs that are fixed. A formula without operands is a name."""
        if type(value) is Input:
            return self.folds and (value.is_fixed or self.is_constant(value.formula))
        if type(value) is not Formula:
            return type(value) is not tuple or all(map(self.is_constant, value))
        if value not in self._constants:
            self._constants[value] = bool(value.operands) and self.is_constant(value.operands)
        return self._constants[value]

    def spelled(self, formula: Formula) -> str:
        return formula.template.format(*map(self.named, formula.operands))

    def let(self, expression: str) -> str:
        name = f"v{len(self._checks)}"
        self._checks.append(f"{name} = {expression}")
        return name

    def unpack(self, expression: str, count: int) -> list[str]:
        """Names each item, and checks that there are that many."""
        names = [f"v{len(self._checks)}_{n}" for n in range(count)]
        self._checks.append(f"{as_tuple(names)} = {expression}")
        return names

    def require(self, *conditions: str) -> None:
        check = f"if not ({' and '.join(conditions)}): return MISS"
        if conditions and check not in self._checks:
            self._checks.append(check)

    def require_guards(self, guards: Guards) -> None:
        """Identity is quick, and nearly always enough."""
        known = self.known
        same = [
            f"{known(namespace.get)}({known(name)}, {known(MISSING)}) is {known(value)}"
            for namespace, name, value in guards.names
        ]
        same += [f"{known(cell)}.cell_contents is {known(value)}" for cell, value in guards.cells]
        if same:
            self.require(f"{' and '.join(same)} or {known(guards.hold)}()")
        self.require(*(f"{known(check)}()" for check in guards.checks))

    @property
    def identity(self) -> Hashable:
        """The same for writers of the same function, if all that they know is integers."""
        values = (value for name, value in self._namespace.items() if name.startswith("known"))
        return *self._checks, *self.actions, *values

    def function(self) -> Callable[..., Any]:
        lines = [
            f"def warm({', '.join(self._parameters)}):",
            " try:",
            *(f"  {check}" for check in self._checks or ["pass"]),
            # Another length, a tensor without data, or arithmetic that another number breaks.
            " except (ValueError, RuntimeError, ArithmeticError): return MISS",
            *(f" {action}" for action in self.actions),
        ]
        # The interpreter adapts code to one namespace, so each function gets a copy of its own.
        return FunctionType(_compiled("\n".join(lines)).replace(), self._namespace)


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    module = compile(source, "<cubelet warm path>", "exec")
    return next(code for code in module.co_consts if isinstance(code, CodeType))


def as_tuple(items: list[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
