"""Range analysis: decides comparisons from the intervals of integers and the branches taken.

That removes bounds checks, and the sign and zero cases of division and shifts. An operation that
may overflow gets its type's whole range, so no check is ever removed on trust.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.nodes import INDEX32_LIMIT
from cubelet.ir.types import BOOL
from cubelet.passes.rewriting import rewrite


class Interval(NamedTuple):
    low: int
    high: int

    def union(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def contains(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high


_FALSE, _TRUE, _EITHER = Interval(0, 0), Interval(1, 1), Interval(0, 1)


def decide_comparisons(kernel: ir.Kernel) -> None:
    intervals = analyse(kernel)

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode.is_pure and op.result.type is BOOL:
            low, high = intervals.get(op.result, _EITHER)
            if low == high:
                return [ir.Constant(BOOL, low)]
        return None

    rewrite(kernel, rule)


def analyse(kernel: ir.Kernel) -> dict[ir.Value, Interval]:
    """The interval of each integer and bool, where it is defined."""
    analysis = _Analysis(kernel)
    analysis.region(kernel.body, _Facts())
    return analysis.intervals


def _whole(type: ir.ScalarType) -> Interval:
    return Interval(type.lowest, type.highest)


class _Facts:
    """What the branches taken so far imply. A copy for each branch would take quadratic time."""

    def __init__(self) -> None:
        self.narrowed: dict[ir.Value, Interval] = {}
        self.less: dict[tuple[ir.Value, ir.Value], None] = {}  # in order of discovery
        self._replaced: list[tuple[ir.Value, Interval | None]] = []

    def narrow(self, value: ir.Value, interval: Interval) -> None:
        self._replaced.append((value, self.narrowed.get(value)))
        self.narrowed[value] = interval

    @contextmanager
    def forgotten_after(self) -> Iterator[None]:
        replaced_count, less_count = len(self._replaced), len(self.less)
        yield
        while len(self.less) > less_count:
            self.less.popitem()
        while len(self._replaced) > replaced_count:
            value, interval = self._replaced.pop()
            if interval is None:
                del self.narrowed[value]
            else:
                self.narrowed[value] = interval


class _Analysis:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.intervals: dict[ir.Value, Interval] = {}
        self.same_as: dict[ir.Value, ir.Value] = {}  # casts that keep the value
        self.arriving: dict[ir.Value, Interval] = {}  # what jumps bring to results and params
        self.exited_from: dict[ir.Op, set[int]] = {}  # which regions of a construct exit it
        self.current_region: dict[ir.Op, int] = {}
        self.limit = INDEX32_LIMIT if kernel.index_type.bits == 32 else 2**62

    def of(self, value: ir.Value, facts: _Facts) -> Interval:
        if not value.type.is_whole:
            return _EITHER  # never looked at
        if isinstance(value, ir.Constant):
            return Interval(int(value.number), int(value.number))
        if isinstance(value, ir.Param) and value.type.is_index and value not in facts.narrowed:
            low = 0 if value.is_extent else 1 - self.limit
            if value.is_extent or value.type.bits == 32:
                return Interval(low, self.limit - 1)
        return facts.narrowed.get(value) or self.intervals.get(value) or _whole(value.type)

    def region(self, region: ir.Region, facts: _Facts) -> None:
        for op in region:
            if op.target:
                self.jump(op, op.target, facts)
            elif op.regions:
                self.construct(op, facts)
            elif op.opcode.is_pure and op.result.type.is_whole:
                whole = _whole(op.result.type)
                interval = self.transfer(op, facts)
                fits = interval is not None and whole.contains(interval)
                self.intervals[op.result] = interval if interval and fits else whole
                self.same_as.pop(op.result, None)
                if fits and op.opcode is opcodes.CAST and op.result.type is not BOOL:
                    self.same_as[op.result] = self.source(op.operands[0])

    def source(self, value: ir.Value) -> ir.Value:
        return self.same_as.get(value, value)

    def jump(self, op: ir.Op, target: ir.Op, facts: _Facts) -> None:
        if op.opcode is opcodes.EXIT:
            self.exited_from[target].add(self.current_region[target])
        for receiver, operand in zip(op.receivers, op.operands, strict=True):
            interval = self.of(operand, facts)
            self.arriving[receiver] = interval.union(self.arriving.get(receiver, interval))

    def construct(self, op: ir.Op, facts: _Facts) -> None:
        for param, start in zip(op.params, op.operands, strict=False):
            self.intervals[param] = self.guess(op, param, self.of(start, facts), facts)
        while True:
            self.exited_from[op] = set()
            for value in op.params + op.results:
                self.arriving.pop(value, None)
            for number, region in enumerate(op.regions):
                self.current_region[op] = number
                with facts.forgotten_after():
                    if op.opcode is opcodes.IF:
                        self.assume(op.operands[0], number == 0, facts)
                    self.region(region, facts)
            wrong = [
                p
                for p in op.params
                if not self.intervals[p].contains(self.arriving.get(p, self.intervals[p]))
            ]
            if not wrong:
                break
            self.intervals.update({param: _whole(param.type) for param in wrong})
        for result in op.results:
            self.intervals[result] = self.arriving.get(result, _whole(result.type))
        if op.opcode is opcodes.IF and len(self.exited_from[op]) == 1:
            self.assume(op.operands[0], 0 in self.exited_from[op], facts)

    def guess(self, loop: ir.Op, param: ir.Value, start: Interval, facts: _Facts) -> Interval:
        """The range of a counter that steps towards a bound. One walk of the body confirms it."""
        if not param.type.is_whole:
            return _EITHER
        (body,) = loop.regions
        steps = (op for op in body if op.opcode is opcodes.ADD and op.operands[0] is param)
        for addition in steps:
            step = self.of(addition.operands[1], facts)
            for test in body:
                if test.opcode is not opcodes.LT:
                    continue
                for side, counter in enumerate(test.operands):
                    if counter is param or counter is addition.result:
                        bound = self.of(test.operands[1 - side], facts)
                        overshoot = step if counter is param else _FALSE
                        end = (
                            bound.low + 1 + overshoot.low
                            if side
                            else bound.high - 1 + overshoot.high
                        )
                        interval = start.union(Interval(end, end))
                        if _whole(param.type).contains(interval):
                            return interval
        return _whole(param.type)

    def assume(self, condition: ir.Value, holds: bool, facts: _Facts) -> None:
        facts.narrow(condition, _TRUE if holds else _FALSE)
        op = condition.op
        if op is None or not op.opcode.is_pure or not op.operands[-1].type.is_whole:
            return
        if op.opcode is opcodes.NOT:
            self.assume(op.operands[0], not holds, facts)
        elif op.opcode is (opcodes.AND if holds else opcodes.OR):
            for operand in op.operands:
                self.assume(operand, holds, facts)
        elif op.opcode in (opcodes.LT, opcodes.LE):
            a, b = op.operands if holds else reversed(op.operands)
            gap = int((op.opcode is opcodes.LT) == holds)
            left, right = self.of(a, facts), self.of(b, facts)
            if left.low + gap <= right.high:  # else this path is never taken
                facts.narrow(a, Interval(left.low, min(left.high, right.high - gap)))
                facts.narrow(b, Interval(max(right.low, left.low + gap), right.high))
            if gap:
                facts.less |= {(self.source(a), bound): None for bound in self.upper_bounds(b)}

    def upper_bounds(self, value: ir.Value) -> Iterator[ir.Value]:
        value = self.source(value)
        yield value
        if value.op and value.op.opcode is opcodes.MIN:
            for operand in value.op.operands:
                yield from self.upper_bounds(operand)

    def transfer(self, op: ir.Op, facts: _Facts) -> Interval | None:
        """The result's interval, had it unlimited width."""
        if op.opcode is opcodes.UNIT_POS:
            return Interval(0, self.kernel.cube_dim - 1)
        if op.opcode in (opcodes.CUBE_POS, opcodes.CUBE_COUNT):
            most = min((self.limit - 1) // self.kernel.cube_dim, 2**31 - 1)
            return Interval(0, most - 1) if op.opcode is opcodes.CUBE_POS else Interval(1, most)
        if not all(operand.type.is_whole for operand in op.operands):
            return None
        operands = [self.of(operand, facts) for operand in op.operands]
        if op.opcode is opcodes.CAST:
            return None if op.result.type is BOOL else operands[0]
        if op.opcode is opcodes.LT and tuple(map(self.source, op.operands)) in facts.less:
            return _TRUE
        if op.opcode is opcodes.NOT and op.result.type is BOOL:
            return Interval(1 - operands[0].high, 1 - operands[0].low)
        if op.opcode is opcodes.SELECT:
            condition, a, b = operands
            return a if condition == _TRUE else b if condition == _FALSE else a.union(b)
        return _binary(op.opcode, *operands) if len(operands) == 2 else None


def _verdict(always: bool, never: bool) -> Interval:
    return _TRUE if always else _FALSE if never else _EITHER


def _binary(opcode: ir.Opcode, a: Interval, b: Interval) -> Interval | None:
    are_apart, are_one = a.high < b.low or b.high < a.low, a.low == a.high == b.low == b.high
    is_natural = a.low >= 0 and b.low >= 0
    match opcode:
        case opcodes.LT:
            return _verdict(a.high < b.low, a.low >= b.high)
        case opcodes.LE:
            return _verdict(a.high <= b.low, a.low > b.high)
        case opcodes.EQ:
            return _verdict(are_one, are_apart)
        case opcodes.NE:
            return _verdict(are_apart, are_one)
        case opcodes.ADD:
            return Interval(a.low + b.low, a.high + b.high)
        case opcodes.SUB:
            return Interval(a.low - b.high, a.high - b.low)
        case opcodes.MUL:
            products = [x * y for x in a for y in b]
            return Interval(min(products), max(products))
        case opcodes.MIN:
            return Interval(min(a.low, b.low), min(a.high, b.high))
        case opcodes.MAX:
            return Interval(max(a.low, b.low), max(a.high, b.high))
        case opcodes.QUOTIENT if is_natural:
            return Interval(a.low // max(b.high, 1), a.high // max(b.low, 1))
        case opcodes.REMAINDER if is_natural:
            return Interval(0, min(a.high, max(b.high - 1, 0)))
        case opcodes.MACHINE_SHR if b.low >= 0 and b.high < 64:
            return Interval(min(a.low >> n for n in b), max(a.high >> n for n in b))
        case opcodes.MACHINE_SHL if is_natural and b.high < 64:
            return Interval(a.low << b.low, a.high << b.high)
        case opcodes.AND if a == b == _TRUE:
            return _TRUE
        case opcodes.AND if a.low >= 0 or b.low >= 0:
            return Interval(0, min(side.high for side in (a, b) if side.low >= 0))
        case opcodes.OR | opcodes.XOR if is_natural:
            low = max(a.low, b.low) if opcode is opcodes.OR else 0
            return Interval(low, (1 << max(a.high, b.high).bit_length()) - 1)
    return None
