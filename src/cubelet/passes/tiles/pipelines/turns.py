"""Groups take turns at the matrix unit (ping-pong), so that one multiplies while others compute."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import hardware as hw
from cubelet.lang import maths
from cubelet.passes.simplify import CHEAP
from cubelet.passes.tiles.control import when
from cubelet.passes.tiles.lowering import Lowering
from cubelet.passes.tiles.pipelines.overlap import group_products, is_straight
from cubelet.passes.tiles.pipelines.rings import ProducerLoad

_FIRST_TURN_BARRIER = 3  # and one more for each further group
_DEAR = 4  # times an addition's cost


class Turns:
    """A group gives its turn up for the longest stretch between two products, and for stores."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._group = lowering, lowering.team.group
        self._loops: list[ir.Op] = []
        self._count = lowering.team.units // hw.GROUP_DIM
        with when(self._group == self._count - 1):
            self._pass_on()

    def _barrier(self, group: Any) -> hw.NamedBarrier:
        return hw.NamedBarrier(_FIRST_TURN_BARRIER + group, 2 * hw.GROUP_DIM)

    def _take(self) -> None:
        self._barrier(self._group).sync()

    def _pass_on(self) -> None:
        self._barrier(maths.select(self._group == self._count - 1, 0, self._group + 1)).arrive()

    @staticmethod
    def suit(lowering: Lowering, loop: ir.Op, feeds: list[ProducerLoad]) -> bool:
        products = group_products(lowering, loop)
        return (
            lowering.team.units > hw.GROUP_DIM
            and len(products) > 1
            and min(feed.stages for feed in feeds) > 1
            and is_straight(loop, products[0], products[-1])
            and not any(op.opcode is opcodes.LOOP for op in ir.walk(loop.regions[0]))
        )

    def add(self, loop: ir.Op, handed_over: Container[ir.Op | None]) -> None:
        """No group may wait for its turn before it has made a tile that is `handed_over`."""
        lowering, (body,) = self._lowering, loop.regions
        products, stretches = group_products(lowering, loop), {}
        for pair in zip(products, products[1:] + products[:1], strict=True):
            start, end = map(body.index, pair)
            stretches[pair] = (
                body[start + 1 : end] if start < end else body[start + 1 :] + body[:end]
            )
        longest = max(stretches, key=lambda pair: sum(map(_work_of, stretches[pair])))
        breaks = [
            pair
            for pair, ops in stretches.items()
            if pair is longest
            or any(op in handed_over or op.opcode is opcodes.TILE_STORE for op in ops)
        ]
        self._loops.append(loop)
        for last, first in breaks:
            lowering.after[last].insert(0, self._pass_on)
            lowering.before[first].insert(0, self._take)
        if breaks[-1][1] is not products[0]:  # then a turn goes on from one step to the next
            lowering.at_entry[loop] = self._take
            lowering.after[loop].insert(0, self._pass_on)

    def finish(self, body: ir.Region) -> None:
        with when(self._group == 0):
            self._take()
        # A group that met a barrier during its own turn would wait there for ever.
        if any(op.opcode.convergence is ir.Scope.CUBE for op in ir.walk(self._loops)):
            note = "groups cannot take turns at the matrix unit, since a loop makes them meet"
            self._lowering.team.notes.add(self._loops[0].location, note)
            for region in ir.regions(body):
                region[:] = [
                    x for x in region if x.opcode not in (opcodes.NAMED_SYNC, opcodes.NAMED_ARRIVE)
                ]


def _work_of(op: ir.Op) -> int:
    """Roughly, of a map or a reduction. A branch in a loop is taken to be rare."""
    if not (function := op.attributes.get("function")):
        return 0
    steps = (1 if x.opcode in CHEAP else _DEAR for x in ir.walk(function.body))
    return sum(steps) * max(math.prod(tile.shape) for tile in op.operands + op.results)
