"""What a reduction does with its terms. Its state is a tuple of scalars."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cubelet as cl
from cubelet.ops.interning import interned
from cubelet.ops.reductions.sweeps import State


def pairwise(combine: Callable[[Any, Any], Any], terms: Sequence[Any]) -> Any:
    half = len(terms) // 2
    return (
        combine(pairwise(combine, terms[:half]), pairwise(combine, terms[half:]))
        if half
        else terms[0]
    )


@dataclass(frozen=True)
class Fold:
    combine: Callable[[Any, Any], Any]
    accumulator: cl.DType
    identity: float

    def start(self) -> State:
        return (self.accumulator(self.identity),)

    def add(self, state: State, terms: list[Any], positions: list[Any]) -> State:
        return self.merge(state, (pairwise(self.combine, terms),))

    def merge(self, a: State, b: State) -> State:
        return (self.combine(a[0], b[0]),)

    def finish(self, state: State) -> State:
        return state


@dataclass(frozen=True)
class Exponentials:
    """Keeps the greatest term, or *peak*, and the sum of `exp(term - peak)`."""

    accumulator: cl.DType
    identity: float = -math.inf

    def start(self) -> State:
        """A finite peak keeps masked terms from giving inf - inf."""
        return self.accumulator(self.accumulator.min), self.accumulator(0)

    def add(self, state: State, terms: list[Any], positions: object = None) -> State:
        peak = cl.maximum(state[0], pairwise(cl.maximum, terms))
        weights = [cl.exp(term - peak) for term in terms]
        return peak, state[1] * cl.exp(state[0] - peak) + pairwise(operator.add, weights)

    def merge(self, a: State, b: State) -> State:
        peak = cl.maximum(a[0], b[0])
        return peak, a[1] * cl.exp(a[0] - peak) + b[1] * cl.exp(b[0] - peak)

    def finish(self, state: State) -> State:
        """The logarithm of the whole sum."""
        return (cl.select(cl.isinf(state[0]), state[0], state[0] + cl.log(state[1])),)


@dataclass(frozen=True)
class Search:
    """Keeps the best term and its position. NaN beats any number, and the first wins a tie."""

    is_better: Callable[[Any, Any], Any]
    accumulator: cl.DType
    identity: float

    def start(self) -> State:
        """If no term beats the identity then all are equal to it, and 0 is right."""
        return self.accumulator(self.identity), cl.index(0)

    def add(self, state: State, terms: list[Any], positions: list[Any]) -> State:
        for later in zip(terms, positions, strict=True):
            state = _either(self._beats(later[0], state[0]), later, state)
        return state

    def merge(self, a: State, b: State) -> State:
        first, second = _either(a[1] < b[1], a, b), _either(a[1] < b[1], b, a)
        return _either(self._beats(second[0], first[0]), second, first)

    def finish(self, state: State) -> State:
        return state

    def _beats(self, value: Any, best: Any) -> Any:
        is_better = self.is_better(value, best)
        return (
            (is_better | cl.isnan(value)) & ~cl.isnan(best) if value.dtype.is_float else is_better
        )


@dataclass(frozen=True)
class Ordered:
    """For a function that need not commute or have an identity. A state says if it has any term."""

    function: Callable[[Any, Any], Any]
    accumulator: cl.DType
    identity: float = 0  # which the function never meets

    @property
    def is_sum(self) -> bool:
        """Then it may take its terms in any order, which is quicker."""
        return self.function is operator.add and self.accumulator.bits >= 32

    @property
    def quickest(self) -> Rule:
        return interned(Fold(operator.add, self.accumulator, 0)) if self.is_sum else self

    def start(self) -> State:
        return self.accumulator(0), cl.bool_(False)

    def join(self, earlier: Any, later: Any) -> Any:
        return self.accumulator(self.function(earlier, later))

    @cl.func
    def merge(self, a: State, b: State) -> State:
        value = self.join(a[0], b[0]) if a[1] & b[1] else cl.select(a[1], a[0], b[0])
        return value, a[1] | b[1]

    def finish(self, state: State) -> State:
        return state


def _either(condition: Any, a: State, b: State) -> State:
    return tuple(cl.select(condition, x, y) for x, y in zip(a, b, strict=True))


Rule: TypeAlias = Fold | Exponentials | Search | Ordered


def padding(rule: Rule) -> Any:
    """A term that changes no result."""
    return rule.accumulator(rule.identity)


def widened(dtype: cl.DType) -> cl.DType:
    """The type of at least 32 bits that holds every value."""
    return dtype if dtype.bits >= 32 else cl.f32 if dtype.is_float else cl.i32


@functools.cache
def rule_and_result(
    name: str, dtype: cl.DType, asked: cl.DType | None = None
) -> tuple[Rule, cl.DType]:
    """For terms of `dtype`. The result has the type that is `asked` for, if one is."""
    wide = widened(asked or dtype)
    result = asked or (dtype if dtype in (cl.f16, cl.bf16) else wide)
    if name == "logsumexp":
        return Exponentials(cl.f64 if dtype is cl.f64 else wide), result
    if name in ("sum", "prod", "mean"):
        if wide.is_integer and not asked:
            is_unsigned = dtype.is_integer and not dtype.is_signed and dtype is not cl.b1
            result = wide = cl.f64 if name == "mean" else cl.u64 if is_unsigned else cl.i64
        fold = Fold(operator.mul, wide, 1) if name == "prod" else Fold(operator.add, wide, 0)
        return fold, result
    if dtype.is_complex:
        raise cl.ArgumentError(f"argument `x` is {dtype.name}, but complex numbers have no order")
    least, greatest = (-math.inf, math.inf) if wide.is_float else (wide.min, wide.max)
    choices: dict[str, tuple[Rule, cl.DType]] = {
        "min": (Fold(cl.minimum, wide, greatest), dtype),
        "max": (Fold(cl.maximum, wide, least), dtype),
        "argmin": (Search(operator.lt, wide, greatest), cl.i64),
        "argmax": (Search(operator.gt, wide, least), cl.i64),
    }
    return choices[name]
