"""Scales are read from global memory several stages before a group MMA's consumer needs them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.schedule import TilePlace

QUAD = 4  # neighbouring units, which have the same rows of an instruction


class ReadAhead:
    """Each unit of a quad reads for one of the next four stages, and shares that in its turn.

    `read` gives a list of loads for the stage at some K, which may be past the end. `convert`
    makes a list of numbers and Nones, once they have had time to arrive.
    """

    def __init__(
        self,
        place: TilePlace,
        depth: int,
        read: Callable[[Any], Any],
        convert: Callable[[Any], Any],
    ) -> None:
        self._read, self._convert, self._depth = read, convert, depth
        self._k, self._turn = cl.index(place.first_k) + cl.UNIT_POS % QUAD * depth, cl.i32(0)
        self._loads = read(self._k)
        self._numbers = [x if x is None else x.dtype(0) for x in convert(self._loads)]

    @cl.func
    def take(self) -> list[Any]:
        """The next stage's numbers."""
        if self._turn == 0:
            self._numbers, self._k = self._convert(self._loads), self._k + QUAD * self._depth
            self._loads = self._read(self._k)
        lane, self._turn = cl.UNIT_POS_PLANE // QUAD * QUAD + self._turn, (self._turn + 1) % QUAD
        return shuffled(self._numbers, lane)


def shuffled(numbers: Any, lane: Any) -> list[Any]:
    return [x if x is None else cl.plane_shuffle(x, lane) for x in numbers]
