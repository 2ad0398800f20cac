"""Finds the stretches of a region in which the same operations come round and round."""

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.passes.rerolling.scratch import equivalence_key
from cubelet.passes.rerolling.storage import Storage

# These may need an operand to be a constant, or to be aligned in a way that only constants show.
_NEVER_ROLLED = frozenset({opcodes.INTRINSIC, opcodes.COPY, opcodes.BREAKPOINT})
_SHORTEST_WINDOW = 16


class Repeat(NamedTuple):
    start: int
    end: int
    period: int


def repeats(ops: ir.Region, storage: Storage) -> Iterator[Repeat]:
    """Spells the operations as letters, and looks for ever longer windows of that text to recur."""
    letters: dict[Hashable, str] = {}
    text = "".join(letters.setdefault(_shape(op, storage, []), chr(len(letters))) for op in ops)
    window = _SHORTEST_WINDOW
    while 2 * window <= len(text):
        reached = 0
        for anchor in range(0, len(text) - window, window):
            if anchor < reached:
                continue
            again = text.find(text[anchor : anchor + window], anchor + 1, anchor + 2 * window)
            if again < 0:
                continue
            period = again - anchor
            start = anchor - _agreeing(text, range(anchor - 1, -1, -1), period)
            end = again + _agreeing(text, range(anchor, len(text) - period), period)
            reached = end - window
            if 2 * period > window or window == _SHORTEST_WINDOW:  # or a shorter one has found it
                yield Repeat(start, end, period)
        window *= 2


def _agreeing(text: str, positions: range, period: int) -> int:
    return sum(1 for _ in itertools.takewhile(lambda n: text[n] == text[n + period], positions))


def _shape(op: ir.Op, storage: Storage, enclosing: list[ir.Op]) -> Hashable:
    """All of an operation but which values it takes."""
    is_pinned = not storage.accumulators.isdisjoint(op.buffers)
    if is_pinned or op.opcode.feature or op.opcode in _NEVER_ROLLED:
        return op
    return (
        op.opcode,
        op.location,
        enclosing.index(op.target) if op.target in enclosing else op.target,
        len(op.results),
        *[value.type for value in op.operands + op.results],
        *op.attributes.items(),
        *[equivalence_key(buffer, storage.kernel) for buffer in op.buffers],
        *[tuple(_shape(x, storage, [*enclosing, op]) for x in part) for part in op.regions],
    )
