"""A program's integers as sums of positions and counters, at the sizes of one launch."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.folding import fold
from cubelet.passes.gradients.building import Steps, only_counts
from cubelet.passes.gradients.program import ForwardProgram
from cubelet.passes.tiles.graph import MAPS


@dataclass(frozen=True)
class Affine:
    constant: int = 0
    terms: Mapping[Hashable, int] = field(default_factory=dict)  # each variable's factor

    def __add__(self, other: Affine) -> Affine:
        keys = {**self.terms, **other.terms}
        terms = {x: n for x in keys if (n := self.terms.get(x, 0) + other.terms.get(x, 0))}
        return Affine(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> Affine:
        return Affine(
            self.constant * factor, {x: n * factor for x, n in self.terms.items() if factor}
        )

    def __hash__(self) -> int:
        return hash((self.constant, frozenset(self.terms.items())))

    @property
    def known(self) -> int | None:
        return None if self.terms else self.constant


class AffineRange(NamedTuple):
    """The values that a sum takes, as its variables take all of theirs."""

    lowest: float
    highest: float
    is_distinct: bool
    is_dense: bool  # each number between comes once


class Sizes:
    """A variable with a count takes the values below that. Any other is unknown.

    One whose count is infinite is a loop's step, which takes some of those values.
    """

    def __init__(
        self, program: ForwardProgram, numbers: Mapping[ir.Value, int], launch: Iterable[int]
    ) -> None:
        self.program, self._numbers = program, numbers
        self.counts: dict[Hashable, float] = dict(zip(program.positions, launch, strict=False))
        self._steps: dict[ir.Value, ir.Value] = {}
        self._splits: dict[Hashable, int] = {}  # each into two digits, with that base
        self._found: dict[ir.Value, Affine] = {}
        for op in program.ops:
            if op.opcode is opcodes.LOOP and not only_counts(op):
                self._steps[op.params[0]] = Steps.of(op).end
            elif op.opcode in MAPS:
                self.counts |= zip(
                    op.attributes["function"].params, op.attributes["extents"], strict=False
                )
        before = None
        while before != len(self._splits):
            before = len(self._splits)
            self._found.clear()
            for op in program.ops:
                if op.opcode in (opcodes.FLOOR_DIV, opcodes.MOD):
                    self.of(op.result)

    def with_numbers(self, numbers: Mapping[ir.Value, int]) -> Sizes:
        """For other strides."""
        other = object.__new__(Sizes)
        vars(other).update(vars(self), _numbers={**self._numbers, **numbers}, _found={})
        return other

    def of(self, value: ir.Value) -> Affine:
        if value not in self._found:
            self._found[value] = self._evaluated(value)
        return self._found[value]

    def variable(self, name: Hashable, count: float) -> Affine:
        self.counts[name] = count
        if base := self._splits.get(name):
            high, low = self.variable((name, 1), count // base), self.variable((name, 0), base)
            return high * base + low
        return Affine(0, {name: 1} if count != 1 else {})

    def spread(self, total: Affine) -> AffineRange:
        if not total.terms.keys() <= self.counts.keys():
            return AffineRange(-math.inf, math.inf, False, False)
        lowest, reach, is_distinct, is_dense = float(total.constant), 0.0, True, True
        for name, factor in sorted(total.terms.items(), key=lambda term: abs(term[1])):
            is_distinct &= abs(factor) > reach
            is_dense &= abs(factor) == reach + 1 and 0 < self.counts[name] < math.inf
            reach += abs(factor) * (self.counts[name] - 1)
            lowest += factor * (self.counts[name] - 1) if factor < 0 else 0
        return AffineRange(
            lowest, math.inf if reach == math.inf else lowest + reach, is_distinct, is_dense
        )

    def always_holds(self, mask: ir.Value) -> bool:
        """In a launch that has no stray access."""
        op = self.program.captured.get(mask, mask).op
        if op and op.opcode is opcodes.AND:
            return all(map(self.always_holds, op.operands))
        return bool(op and op.opcode is opcodes.CHECK_BOUNDS) or self.of(mask).known == 1

    def is_in_bounds(self, check: ir.Op) -> bool:
        """Whether that bounds check passes wherever it is made."""
        numbers, rank = list(map(self.of, check.operands)), len(check.operands) // 2
        return all(map(self._is_within, numbers[:rank], numbers[rank:], [1] * rank))

    def is_whole(self, store: ir.Op) -> bool:
        """Whether no edge ever cuts the tile that it stores."""
        shape, numbers = store.operands[0].shape, list(map(self.of, store.operands[3:]))
        return all(map(self._is_within, numbers, numbers[len(shape) :], shape))

    def _is_within(self, start: Affine, extent: Affine, length: int) -> bool:
        lowest, highest, *_ = self.spread(start)
        return lowest >= 0 and highest + length <= (extent.known or 0)

    def _evaluated(self, value: ir.Value) -> Affine:
        unknown, op = Affine(0, {(value,): 1}), value.op
        if not value.type.is_whole or value.shape:
            return unknown
        if isinstance(value, ir.Constant) or value in self._numbers:
            return Affine(
                int(value.number if isinstance(value, ir.Constant) else self._numbers[value])
            )
        if value in self._steps:
            count = self.of(self._steps[value]).known
            return self.variable(value, math.inf if count is None else count)
        if value in self.counts:
            return self.variable(value, self.counts[value])
        if value in self.program.captured:
            return self.of(self.program.captured[value])
        if op is None or not op.opcode.evaluate or not all(x.type.is_whole for x in op.operands):
            return unknown
        operands = list(map(self.of, op.operands))
        if not any(x.terms for x in operands):
            pairs = list(zip(op.operands, operands, strict=True))
            if not all(x.type.holds(y.constant) for x, y in pairs):
                return unknown
            folded = fold(
                op.opcode, [ir.Constant(x.type, y.constant) for x, y in pairs], value.type
            )
            return self.of(folded) if folded else unknown
        found = self._combined(op.opcode, *operands) if value.type.is_signed else None
        return found if found and self._fits(found, value.type) else unknown

    def _fits(self, total: Affine, type: ir.ScalarType) -> bool:
        """A sum that may wrap is not one. An index with no known bound is taken not to."""
        lowest, highest, *_ = self.spread(total)
        is_unbounded = type.is_index and highest - lowest == math.inf
        return is_unbounded or (type.lowest <= lowest and highest <= type.highest)

    def _combined(self, opcode: ir.Opcode, a: Affine, *others: Affine) -> Affine | None:
        if opcode in (opcodes.CAST, opcodes.NEG):
            return a if opcode is opcodes.CAST else a * -1
        if len(others) != 1:
            return None
        (b,) = others
        if opcode in (opcodes.ADD, opcodes.SUB):
            return a + b * (1 if opcode is opcodes.ADD else -1)
        if opcode is opcodes.MUL and not (a.terms and b.terms):
            return a * b.constant if a.terms else b * a.constant
        if opcode in (opcodes.FLOOR_DIV, opcodes.MOD) and not b.terms and b.constant > 0:
            quotient = self._quotient(a, b.constant)
            return quotient if opcode is opcodes.FLOOR_DIV else a + quotient * -b.constant
        return None

    def _quotient(self, total: Affine, divisor: int) -> Affine:
        """An unknown one still cancels against its remainder, as in the offset of `x.flat[i]`."""
        high = {x: n // divisor for x, n in total.terms.items() if n % divisor == 0}
        low = Affine(
            total.constant % divisor, {x: n for x, n in total.terms.items() if x not in high}
        )
        lowest, highest, *_ = self.spread(low)
        if lowest >= 0 and highest < divisor:
            return Affine(total.constant // divisor, high)
        for name, factor in low.terms.items():
            base, count = divisor // factor, self.counts.get(name, math.inf)
            if (
                factor > 0
                and divisor % factor == 0
                and base < count < math.inf
                and count % base == 0
            ):
                self._splits.setdefault(name, base)
        return Affine(0, {(total, divisor): 1})
