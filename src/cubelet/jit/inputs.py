"""Stand-ins for numbers, which only a dry run sees. A replay takes them as inputs."""

from __future__ import annotations

import ctypes
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cubelet.frontend.guards import is_same
from cubelet.ir.types import F32
from cubelet.lang.values import DType

FIXED = "({} == {})"
# Operations that change no integer: the function, its constant, and whether that comes second.
_NEUTRAL = {(operator.mul, 1, False), (operator.mul, 1, True), (operator.floordiv, 1, True)}
_NEUTRAL |= {(operator.add, 0, False), (operator.add, 0, True), (operator.sub, 0, True)}
_NEUTRAL |= {(operator.or_, 0, False), (operator.or_, 0, True)}
_MONOTONIC = {getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge")}
_PARTIAL = {operator.truediv, operator.floordiv, operator.mod, operator.lshift, operator.rshift}


@dataclass(eq=False, slots=True)
class Formula:
    """An expression of a replay. An operand is a formula, an input, a value or a tuple of them.

    Only one without operands may name what the replay is given.
    """

    template: str
    operands: tuple[Any, ...] = ()


class Input:
    """Acts as its number, and notes all that the recorded function learns of it.

    A comparison becomes a condition of the replay, and arithmetic or a cast gives another input.
    Any other use ties the replay to this very value.
    """

    __slots__ = ("bounds", "conditions", "formula", "is_fixed", "number", "value")

    def __init__(self, number: Any, formula: Formula, conditions: list[Formula]) -> None:
        self.number, self.formula, self.conditions = number, formula, conditions
        self.value = number  # or a typed scalar, once it has been cast
        self.is_fixed = False
        self.bounds: tuple[int, int] | None = None  # which the conditions so far ensure

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self.value)

    @property
    def dtype(self) -> Any:
        """Of one that has been cast. It tells nothing of the value."""
        return self.value.dtype

    def fixed(self) -> Any:
        if not self.is_fixed:
            operands, self.is_fixed = (self.formula, self.number), True
            is_exact = type(self.number) is int or abs(self.number) > 0  # not two zeros, or NaN
            same = (FIXED, operands) if is_exact else ("{}({}, {})", (is_same, *operands))
            self.conditions.insert(0, Formula(*same))  # the likeliest to fail
        return self.value

    def is_within(self, valid: range | None) -> bool:
        """Whether a parameter can take it as an input. If not, it is fixed."""
        if valid is None or (self.bounds and all(end in valid for end in self.bounds)):
            return not self.is_fixed
        if self.number in valid:
            self.conditions.append(Formula("{} <= {} < {}", (valid.start, self, valid.stop)))
            self.bounds = self.bounds or (valid.start, valid.stop - 1)
        else:
            self.fixed()
        return not self.is_fixed

    def as_float(self) -> Input:
        if type(self.number) is float:
            return self
        return Input(float(self.number), Formula("float({})", (self,)), self.conditions)

    def cast_on_host(self, dtype: DType) -> Any:
        """What `dtype(self)` gives."""
        element, number, formula = dtype.element, self.number, self.formula
        if self.value is not number or element.is_packed:
            return dtype(self.fixed())
        if type(number) is float and element.is_float:
            rounding = ("{}({}).value", (ctypes.c_float, self))
            exact = ("{}({}).ir.number", (dtype, self))
            formula = Formula(*(rounding if element is F32 else exact))
        elif not (type(number) is int and element.is_integer):
            return dtype(self.fixed())
        elif not self.is_within(range(element.lowest, element.highest + 1)):
            return dtype(number)
        value = dtype(number)
        cast = Input(value.known(""), formula, self.conditions)
        cast.value = value
        return cast

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """Or NumPy would compute with it as an object, in Python's types."""
        return np.asarray(self.fixed(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_fixed, operands), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ((self.fixed(),), 0)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # what it lacks, it lacks at any value
        return getattr(self.fixed(), name)


def value_of(number: Any) -> Any:
    """Without noting it."""
    return number.value if type(number) is Input else number


def _fixed(number: Any) -> Any:
    return number.fixed() if type(number) is Input else number


def _bounds(function: Callable[..., Any], operands: tuple[Any, ...]) -> tuple[int, int] | None:
    """Of its result, if that is an integer or a bool, and those of its operands settle it."""
    ends: list[Any] = [
        x.bounds if type(x) is Input and not x.is_fixed else (value_of(x),) * 2 for x in operands
    ]
    if not all(x and type(x[0]) is int for x in ends):
        return None
    if function in (bool, operator.eq, operator.ne):
        (low, high), (other_low, other_high), *_ = *ends, (0, 0)
        return (function is not operator.eq,) * 2 if high < other_low or other_high < low else None
    if function in _MONOTONIC or (function is operator.floordiv and ends[1][0] > 0):
        corners = [function(*corner) for corner in itertools.product(*ends)]
        return min(corners), max(corners)
    return None


def _unify(first: Input, second: Input) -> None:
    """They are equal, so a replay works out only once what follows from either."""
    first.conditions.append(Formula("{} == {}", (first.formula, second.formula)))
    if not (first.formula.operands or second.formula.operands):  # else one may follow the other
        second.formula = first.formula


def _traced(function: Callable[..., Any], template: str, is_reflected: bool = False) -> Any:
    def method(self: Input, *others: Any) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        numbers = [*map(value_of, operands)]
        free = [x for x in operands if type(x) is Input and not x.is_fixed]
        is_mixed = not free or free[0].conditions is not free[-1].conditions
        if is_mixed or not {*map(type, numbers)} <= {int, float}:
            return function(*map(_fixed, operands))
        try:
            result, first = function(*numbers), free[0]
        except (ArithmeticError, ValueError):  # which the function may catch
            return function(*map(_fixed, operands))
        if len(free) < len(operands) and {*map(type, numbers)} == {int}:  # one is a constant
            if numbers[0] == numbers[1] and function in (operator.eq, operator.ne):
                first.fixed()
                return result
            if (function, numbers[first is operands[0]], first is operands[0]) in _NEUTRAL:
                return first
        if len(free) == 2 and type(result) is bool and {*map(type, numbers)} == {int}:
            if first.formula is free[1].formula:
                return result
            if numbers[0] == numbers[1] and function in (operator.eq, operator.ne):
                _unify(first, free[1])
                return result
        bounds = _bounds(function, operands)
        if bounds and bounds[0] == bounds[1]:
            return result
        if function is operator.abs and first.bounds and first.bounds[0] >= 0:
            return first
        if type(result) is not bool:
            formula = Formula(template, operands)
            may_overflow = type(result) is float and any(type(x.number) is int for x in free)
            if may_overflow or (function in _PARTIAL and operands[-1] is free[-1]):
                first.conditions.append(Formula("{} is not None", (formula,)))  # it did not raise
            derived = Input(result, formula, first.conditions)
            derived.bounds = bounds
            return derived
        first.conditions.append(Formula(template if result else f"not {template}", operands))
        return result

    return method


def _fixing(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    if is_reflected:
        return lambda self, other: function(_fixed(other), self.fixed())
    return lambda self, *others: function(self.fixed(), *others)


_UNARY = {"neg": "-{}", "pos": "+{}", "invert": "~{}", "abs": "abs({})"}
_COMPARING = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BINARY = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
_BINARY |= {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}
_FIXING: list[Any] = [pow, divmod, int, float, complex, hash, repr, str, format, round]
_FIXING += operator.index, math.floor, math.ceil, math.trunc
_methods = {
    "__bool__": _traced(bool, "{}"),
    "bit_length": _traced(int.bit_length, "{}.bit_length()"),
}
for _name, _template in _UNARY.items():
    _methods[f"__{_name}__"] = _traced(getattr(operator, _name), _template)
for _name, _sign in (_COMPARING | _BINARY).items():
    _function = getattr(operator, f"__{_name}__")
    _methods[f"__{_name}__"] = _traced(_function, f"{{}} {_sign} {{}}")
    if _name in _BINARY:
        _methods[f"__r{_name}__"] = _traced(_function, f"{{}} {_sign} {{}}", is_reflected=True)
_methods |= {f"__{function.__name__}__": _fixing(function) for function in _FIXING}
_methods |= {"__rpow__": _fixing(pow, True), "__rdivmod__": _fixing(divmod, True)}
for _name, _method in _methods.items():
    setattr(Input, _name, _method)
