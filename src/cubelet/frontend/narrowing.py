"""Which cases each variant may still be on the current path, given the tests that led here.

A variant's *tag* is the run-time number of its case. What is known is a list of *possibilities*,
one of which holds. Each gives some tags the numbers that they may have. With several, a `match` on
two variants at once can be seen to leave nothing out.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from cubelet import ir
from cubelet.frontend.objects import FrontEndObject
from cubelet.ir import opcodes
from cubelet.lang.values import Value

Possibility: TypeAlias = dict[ir.Value, frozenset[int]]
Knowledge: TypeAlias = tuple[Possibility, ...]  # empty on a path that is never taken

NOTHING_KNOWN: Knowledge = ({},)

# Past these, less is known, so a kernel may be refused but never does the wrong thing.
_MOST_POSSIBILITIES = 64
_MOST_STEPS, _MOST_DEPTH = 500, 40  # in following one condition


class Narrowing(FrontEndObject):
    def __init__(self) -> None:
        self.known = NOTHING_KNOWN
        self._tests: dict[ir.Value, dict[bool, Possibility]] = {}  # what each outcome shows
        self._tags: dict[type, int] = {}
        self._steps_left = 0

    def tag_for(self, kind: type) -> int:
        """A class has one number in a whole kernel, so that variants merge without renumbering."""
        return self._tags.setdefault(kind, len(self._tags))

    def test(self, tag: Value, number: int, numbers: Iterable[int]) -> Any:
        """Whether a tag that has one of `numbers` is `number`."""
        holds, one = tag == number, frozenset([number])
        self._tests[holds.ir] = {True: {tag.ir: one}, False: {tag.ir: frozenset(numbers) - one}}
        return holds

    def given(self, condition: ir.Value, outcome: bool) -> Knowledge:
        """What is known once the condition has come out that way."""
        if not self._tests:
            return self.known
        self._steps_left = _MOST_STEPS
        return self._refined(self.known, condition, outcome, _MOST_DEPTH)

    def _refined(self, known: Knowledge, value: ir.Value, outcome: bool, depth: int) -> Knowledge:
        def refined(known: Knowledge, operand: ir.Value, outcome: bool) -> Knowledge:
            return self._refined(known, operand, outcome, depth - 1)

        self._steps_left -= 1
        if isinstance(value, ir.Constant):
            return known if bool(value.number) == outcome else ()
        if value in self._tests:
            return _given(known, self._tests[value][outcome])
        op = value.op
        if op is None or not known or not depth or self._steps_left < 0:
            return known
        if op.opcode is opcodes.NOT:
            return refined(known, op.operands[0], not outcome)
        if op.opcode in (opcodes.AND, opcodes.OR):
            first, second = op.operands
            decisive = op.opcode is opcodes.OR  # the outcome of `first` that settles the matter
            by_second = refined(refined(known, first, not decisive), second, outcome)
            by_first = refined(known, first, decisive) if outcome == decisive else ()
            return _either(by_first, by_second)
        if op.opcode is opcodes.IF:  # as `and`, `or` and guards become
            position = op.results.index(value)
            sides = (
                refined(
                    refined(known, op.operands[0], side), region[-1].operands[position], outcome
                )
                for side, region in zip((True, False), op.regions, strict=True)
                if region and region[-1].target is op
            )
            return _either(*sides)
        return known


def may_be(known: Knowledge, tag: ir.Value, number: int) -> bool:
    return any(tag not in x or number in x[tag] for x in known)


def joined(before: Knowledge, paths: Iterable[Knowledge]) -> Knowledge:
    """Where paths meet again. It has no more possibilities than there were before they parted."""
    return _given(before, _summary([possibility for known in paths for possibility in known]))


def _summary(known: Sequence[Possibility]) -> Possibility:
    """What all of them allow, taking each tag alone."""
    tags = (tag for tag in known[0] if all(tag in x for x in known))
    return {tag: frozenset().union(*(x[tag] for x in known)) for tag in tags}


def _given(known: Knowledge, fact: Possibility) -> Knowledge:
    narrowed = (x | {tag: x.get(tag, n) & n for tag, n in fact.items()} for x in known)
    return _either(tuple(x for x in narrowed if all(x.values())))


def _either(*alternatives: Knowledge) -> Knowledge:
    distinct = tuple({frozenset(x.items()): x for known in alternatives for x in known}.values())
    return distinct if len(distinct) <= _MOST_POSSIBILITIES else (_summary(distinct),)
