"""Reduces several rows across the lanes of one plane, all at once."""

from collections.abc import Callable
from typing import Any

import cubelet as cl

_State = tuple[Any, ...]


def merged_by_lane(states: list[_State], merge: Callable[[_State, _State], _State]) -> _State:
    """Lane n gets the merger of all lanes' `states[n]`.

    Each round halves the list, so a row costs one merge and not one for each bit.
    """
    while half := len(states) // 2:
        is_upper, merged = cl.UNIT_POS & half != 0, []
        for lower, upper in zip(states[:half], states[half:], strict=True):
            pairs = list(zip(lower, upper, strict=True))
            kept = tuple(cl.select(is_upper, b, a) for a, b in pairs)
            given = tuple(cl.plane_shuffle_xor(cl.select(is_upper, a, b), half) for a, b in pairs)
            merged.append(merge(kept, given))
        states = merged
    return states[0]
