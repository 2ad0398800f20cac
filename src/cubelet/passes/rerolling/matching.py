"""Checks that the steps of a repeat also pass their values alike, so that one can stand for all.

A *row* is the operations of one iteration of the loop to be, and a *column* is one operand of a
row, through all rows.
"""

import enum
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.passes.rerolling.repeats import Repeat, repeats
from cubelet.passes.rerolling.scratch import are_interchangeable
from cubelet.passes.rerolling.storage import Storage, can_store

_REGISTERS = 256  # more values than this are in memory, however they are written
_LEAST_ROWS = 3
_ROWS_AT_LEAST_WEIGHT = 32  # so a row holds several light steps

_Slot: TypeAlias = tuple[int, int]  # an operation's position, and which of its values


class Source(enum.Enum):
    """Where a column's values come from."""

    BEFORE = enum.auto()  # one value, from before the loop
    THIS_ROW = enum.auto()
    LAST_ROW = enum.auto()
    CONSTANTS = enum.auto()
    SPILLS = enum.auto()  # of an earlier loop


class Match(NamedTuple):
    start: int
    end: int
    first_row: ir.Region
    columns: list[tuple[Source, list[ir.Value]]]
    spilled: list[list[ir.Value]]  # results that are needed long after, through all rows
    surviving: dict[ir.Value, ir.Value]  # results of the last row, and their like in the first


class RepeatMatcher:
    def __init__(self, ops: ir.Region, weights: dict[ir.Op, int], storage: Storage) -> None:
        self._ops, self._storage = ops, storage
        self._weights = [0, *itertools.accumulate(weights[op] for op in ops)]
        self._least_weight = 0
        self._repeats = sorted(
            repeats(ops, storage), key=lambda x: (x.end, x.period)
        )  # inner first
        self._operands: list[ir.Value] = []
        self._first_operands = [0]  # of each operation, with those inside it
        self._may_vary: list[bool] = []
        self._places: dict[ir.Value, _Slot] = {}
        self._last_uses: dict[ir.Value, int] = {}
        for position, outer in enumerate(ops):
            numbers = itertools.count()
            for op in ir.walk([outer]):
                self._places |= {x: (position, next(numbers)) for x in op.results + op.params}
                self._last_uses |= dict.fromkeys(op.operands, position)
                self._operands += op.operands
                self._may_vary += (_may_vary(op, n) for n in range(len(op.operands)))
            self._first_operands.append(len(self._operands))

    def matches(self, least_weight: int) -> Iterator[Match]:
        """In order. The caller builds each before the next is sought, which may use its spills."""
        done, self._least_weight = 0, least_weight
        for repeat in self._repeats:
            start, skip = max(repeat.start, done), repeat.period
            while self._is_heavy(start, repeat.end):
                if match := self._match(repeat._replace(start=start)):
                    yield match
                    start, skip, done = match.end, repeat.period, match.end
                else:  # the first steps are often unlike the rest
                    start, skip = start + skip, min(2 * skip, _REGISTERS * repeat.period)

    def _is_heavy(self, start: int, end: int) -> bool:
        return start < end and self._weights[end] - self._weights[start] > self._least_weight

    def _match(self, repeat: Repeat) -> Match | None:
        """A row has as many steps as the values take to come round, as in `sums[i % 4]`."""
        start, end, period = repeat
        step_weight = self._weights[min(start + period, end)] - self._weights[start]
        least = max(self._least_weight // (_ROWS_AT_LEAST_WEIGHT * step_weight), 1)
        for length in range(least * period, max(_REGISTERS, 2 * least) * period + 1, period):
            most, tried, rows = (end - start) // length, 0, 0
            if most < _LEAST_ROWS:
                break
            while rows == tried < most:  # a few rows at first, so that a failure is cheap
                tried = min(max(4 * tried, _LEAST_ROWS), most)
                agreeing, sources = self._sources(start, length, tried)
                rows, lasting = self._lasting_results(start, length, agreeing)
                rows = self._rows_with_like_buffers(start, length, rows)
            fits_registers = 0 < rows * len(lasting) <= _REGISTERS
            is_heavy = self._is_heavy(start, start + rows * length)
            if rows >= _LEAST_ROWS and is_heavy and not fits_registers:
                return self._describe(start, length, rows, sources, lasting)
            if rows < agreeing or lasting:  # longer rows would not help with that
                break
        return None

    def _sources(self, start: int, length: int, rows: int) -> tuple[int, list[Source]]:
        """How many of so many rows agree, and on what."""
        first, following = self._first_operands[start], self._first_operands[start + length]
        sources = []
        for slot in range(first, following):
            column = self._operands[slot : first + rows * (following - first) : following - first]
            rows, source = self._source(column, self._may_vary[slot], start, length)
            if rows < _LEAST_ROWS:
                return 0, []
            sources.append(source)
        return rows, sources

    def _source(
        self, column: list[ir.Value], may_vary: bool, start: int, length: int
    ) -> tuple[int, Source]:
        homes, first = self._storage.homes, column[0]

        def place(row: int) -> _Slot | None:
            found = None if column[row] in homes else self._places.get(column[row])
            return found and (found[0] - start - row * length, found[1])

        is_outside, usual = (place(0) or (-1,))[0] < 0, place(1)
        tests: dict[Source, Callable[[int], bool]] = {}
        if is_outside:
            tests[Source.BEFORE] = lambda row: column[row] == first
        if usual and usual[0] >= 0:
            tests[Source.THIS_ROW] = lambda row: place(row) == usual
        elif usual and usual[0] >= -length and is_outside:
            tests[Source.LAST_ROW] = lambda row: not row or place(row) == usual
        if isinstance(first, ir.Constant) and may_vary and can_store(first.type):
            tests[Source.CONSTANTS] = lambda row: isinstance(column[row], ir.Constant)
        if first in homes:
            tests[Source.SPILLS] = lambda row: column[row] in homes
        best = 0, Source.BEFORE
        for source, holds in tests.items():
            rows = next(itertools.filterfalse(holds, range(len(column))), len(column))
            best = (rows, source) if rows > best[0] else best
        return best

    def _lasting_results(self, start: int, length: int, rows: int) -> tuple[int, list[_Slot]]:
        """Those that are used after the next row, and for how many rows they can all be spilled."""

        def is_lasting(position: int, number: int, row: int) -> bool:
            value = self._ops[position + row * length].results[number]
            return self._last_uses.get(value, 0) >= start + (row + 2) * length

        lasting = []
        for position in range(start, start + length) if rows else ():
            for number, _ in self._results(position):
                first = next((n for n in range(rows) if is_lasting(position, number, n)), rows)
                if first == 0:
                    lasting.append((position, number))
                else:
                    rows = min(rows, first + 1)
        types = [self._ops[position].results[number].type for position, number in lasting]
        return min(rows, self._storage.room_for(types)) if lasting else rows, lasting

    def _rows_with_like_buffers(self, start: int, length: int, rows: int) -> int:
        def row(number: int) -> ir.Region:
            return self._ops[start + number * length : start + (number + 1) * length]

        uses = self._storage.buffer_uses
        unlike = (n for n in range(1, rows) if not are_interchangeable(row(0), row(n), uses))
        return next(unlike, rows)

    def _describe(
        self, start: int, length: int, rows: int, sources: list[Source], lasting: list[_Slot]
    ) -> Match:
        end, row = start + rows * length, self._ops[start : start + length]
        first, following, last = (self._first_operands[n] for n in (start, start + length, end))
        columns = (self._operands[n : last : following - first] for n in range(first, following))
        spilled = [[op.results[k] for op in self._ops[n:end:length]] for n, k in lasting]
        surviving = {
            value: self._ops[position - (rows - 1) * length].results[number]
            for position in range(end - length, end)
            for number, value in self._results(position)
            if self._last_uses.get(value, 0) >= end
        }
        for column in spilled:
            surviving.pop(column[-1], None)
        return Match(start, end, row, list(zip(sources, columns, strict=True)), spilled, surviving)

    def _results(self, position: int) -> Iterator[tuple[int, ir.Value]]:
        return enumerate(self._ops[position].results)


def _may_vary(op: ir.Op, operand: int) -> bool:
    """A short local array stays in registers only while its indices are constants."""
    is_index = op.opcode in (opcodes.LOAD, opcodes.STORE) and operand == 0
    return not (is_index and op.buffer.space is ir.Space.LOCAL and op.buffer.count <= _REGISTERS)
