"""Any atomic update, from compare-and-swap."""

import operator
from typing import Any

from cubelet import ir
from cubelet.ir.types import UNSIGNED
from cubelet.lang.atomics import access
from cubelet.lang.functions import func
from cubelet.lang.maths import bitcast, maximum, minimum
from cubelet.lang.values import DType

_COMBINATIONS: dict[str, Any] = {
    "add": operator.add, "min": minimum, "max": maximum, "exchange": lambda old, new: new,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
}  # fmt: skip


@func
def update(buffer: ir.Buffer, offset: Any, mask: Any, value: Any, kind: str, order: str) -> Any:
    word = DType.of(UNSIGNED[buffer.element.bits])
    seen = access(buffer, offset, mask, "load", "relaxed")
    while True:
        expected = seen
        seen = access(
            buffer, offset, mask, "cas", order, expected, _COMBINATIONS[kind](seen, value)
        )
        _note_retry(seen)
        if bitcast(seen, word) == bitcast(expected, word):
            return seen


@func
def swap_in_word(on_word: Any, field: Any, expected: Any, value: Any) -> Any:
    """Compares and swaps the bits of `field`, and gives the old word."""
    seen = on_word("load")
    while seen & field == expected:
        before, seen = seen, on_word("cas", seen, seen & ~field | value)
        if seen == before:
            break
    return seen


def _note_retry(seen: Any) -> None:
    """This loop never waits for another unit, so the simulator need not watch it."""
    seen.ir.op.attributes["is_retried"] = True
