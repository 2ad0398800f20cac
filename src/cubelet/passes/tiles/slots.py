"""Shared memory for the operands of products. Tiles whose lifetimes do not meet use the same."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cubelet import ir
from cubelet.passes.tiles.graph import DefUseGraph
from cubelet.passes.tiles.multipliers.parts import Stage, StageForm

ONE_STAGE_NOTE = "shared memory holds just one stage of this loop's loads; use smaller tiles"


class Staged(NamedTuple):
    """A tile that is put in shared memory where it is made."""

    tile: ir.Value
    form: StageForm


@dataclass(eq=False)
class SharedSlot:
    form: StageForm
    stages: int = 1

    @cached_property
    def memory(self) -> Stage:
        return self.form.allocate(self.stages)


def assign(
    graph: DefUseGraph, staged: Iterable[Staged], apart: Container[Staged] = ()
) -> dict[Staged, SharedSlot]:
    """Those that are `apart` share only among themselves."""
    lifetimes = {each: _lifetime(graph, each.tile) for each in staged}
    slots: dict[Staged, SharedSlot] = {}
    ends: dict[tuple[SharedSlot, bool], int] = {}
    sources: dict[SharedSlot, object] = {}
    for each, (start, end) in sorted(lifetimes.items(), key=lambda item: item[1]):
        free = (
            slot
            for (slot, is_apart), last in ends.items()
            if last < start and is_apart == (each in apart) and slot.form == each.form
        )
        # Loads from one tensor stay in one ring, which is then deep enough for all of them.
        source = each.tile.op and each.tile.op.buffers
        slot = max(free, key=lambda x: sources[x] == source, default=None) or SharedSlot(each.form)
        slots[each], sources[slot] = slot, source
        ends[slots[each], each in apart] = end
    return slots


def _lifetime(graph: DefUseGraph, tile: ir.Value) -> tuple[int, int]:
    """A tile of a loop may be loaded steps ahead, so it counts as lasting for the whole loop."""
    assert tile.op is not None
    loops = graph.loops_around(tile.op)
    first = loops[0] if loops else tile.op
    last = loops[0] if loops else graph.beside(graph.uses[tile][-1], tile.op)
    return graph.time[first], max(graph.time[op] for op in ir.walk([last]))


def total_bytes(slots: Iterable[SharedSlot]) -> int:
    return sum(slot.stages * slot.form.bytes for slot in set(slots))


def add_stages(slots: Iterable[SharedSlot], wanted: int, spare_bytes: int) -> int:
    """Gives each as many stages as fit, up to `wanted`, and returns that number."""
    distinct = set(slots)
    step_bytes = sum(slot.form.bytes for slot in distinct)
    for count in range(min(wanted, (spare_bytes + total_bytes(distinct)) // step_bytes), 1, -1):
        if sum(max(count - slot.stages, 0) * slot.form.bytes for slot in distinct) <= spare_bytes:
            for slot in distinct:
                slot.stages = max(slot.stages, count)
            return count
    return 1
