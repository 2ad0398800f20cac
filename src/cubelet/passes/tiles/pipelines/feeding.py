"""Decides which loads a producer makes, and how many stages each gets."""

from __future__ import annotations

import math
from collections.abc import Mapping

from cubelet import ir
from cubelet.lang import hardware as hw
from cubelet.lang.tensors import Tensor
from cubelet.passes.tiles import slots
from cubelet.passes.tiles.multipliers.matrices import MatrixForm
from cubelet.passes.tiles.notes import Notes
from cubelet.passes.tiles.pipelines import boxes, slices
from cubelet.passes.tiles.pipelines.box_stores import BoxStore
from cubelet.passes.tiles.pipelines.rings import ProducerLoad
from cubelet.passes.tiles.planning import TilePlan
from cubelet.passes.tiles.windows import Window

_USUAL_STAGES, _MOST_STAGES = 6, 16
_ROW_PIECE_BYTES = 128


class Feeding:
    """If it finds any `feeds`, it takes their shared memory from the plan."""

    def __init__(
        self, kernel: ir.Kernel, plan: TilePlan, arguments: Mapping[ir.Buffer, Tensor], notes: Notes
    ) -> None:
        self._kernel, self._plan, self._arguments, self._notes = kernel, plan, arguments, notes
        self.feeds: list[ProducerLoad] = []
        self.stores: list[BoxStore] = []
        if self._feed_operands():
            self._feed_registers()
        if self.feeds:
            self._share_out_memory()

    def _feed_operands(self) -> bool:
        """Says whether a producer is of any use."""
        plan, feeds = self._plan, []
        for op in plan.direct_loads:
            if isinstance(feed := self._of_operand(op), ProducerLoad):
                feeds.append(feed)
                continue
            self._note_no_map(op, feed)
            if plan.graph.loops_around(op):  # then all units had better load
                return False
        apart = slots.assign(plan.graph, plan.staged, {feed.staged for feed in feeds})
        more_bytes = slots.total_bytes(apart.values()) - slots.total_bytes(plan.slots.values())
        if more_bytes > plan.spare_bytes:
            for feed in feeds:
                self._note_no_map(feed.load, "shared memory is short")
            return False
        plan.slots, self.feeds = apart, feeds
        return True

    def _note_no_map(self, load: ir.Op, reason: str) -> None:
        self._notes.add(load.location, f"no tensor map serves this load: {reason}")

    def _feed_registers(self) -> None:
        plan = self._plan
        for op in plan.loads_for_products():
            feed, second_stages = self._of_held(op), slots.total_bytes(self._in_loops())
            if (
                isinstance(feed, ProducerLoad)
                and 2 * feed.form.bytes + second_stages <= plan.spare_bytes
            ):
                self.feeds.append(feed)
                plan.slots[feed.staged] = slots.SharedSlot(feed.form)
            elif math.prod(op.result.shape) > plan.units:
                reason = feed if isinstance(feed, str) else "shared memory is short"
                self._notes.add(op.location, f"this load is not pipelined: {reason}")

    def _in_loops(self) -> list[slots.SharedSlot]:
        plan = self._plan
        return [plan.slots[x.staged] for x in self.feeds if plan.graph.loops_around(x.load)]

    def _share_out_memory(self) -> None:
        plan, hints = self._plan, self._kernel.hints or ir.Hints()
        # With no loop of its own, a cube's loads overlap the cube before it.
        deep = self._in_loops() or [plan.slots[feed.staged] for feed in self.feeds]
        for store in BoxStore.find_all(plan, self._arguments):
            more_bytes = 0 if store.layout in (x.layout for x in self.stores) else store.bytes
            if more_bytes + slots.total_bytes(deep) <= plan.spare_bytes:
                self.stores.append(store)
                plan.room -= more_bytes
        wanted = min(hints.stages, _MOST_STAGES) or _USUAL_STAGES
        # The next cube's first loads can then start before this cube is done with its own.
        for some in deep, [plan.slots[feed.staged] for feed in self.feeds]:
            slots.add_stages(some, min(wanted, 2), plan.spare_bytes)
        if slots.add_stages(deep, wanted, plan.spare_bytes) == 1 < wanted and self._in_loops():
            in_a_loop = next(x for x in self.feeds if plan.graph.loops_around(x.load))
            self._notes.add(in_a_loop.load.location, slots.ONE_STAGE_NOTE)

    def _of_operand(self, op: ir.Op) -> ProducerLoad | str:
        graph, ((tile, form), *others) = self._plan.graph, self._plan.stages_of(op)
        if others or not isinstance(form, MatrixForm) or not form.layout.swizzle_bytes:
            return "it is not an operand of group MMAs alone"
        if form.shape != tile.shape:
            return f"the matrix unit takes the shape {form.shape}, not {tile.shape}"
        region, last_use = graph.region[op], graph.beside(graph.uses[tile][-1], op)
        if ir.leaves(region[region.index(op) : region.index(last_use) + 1]):
            return "a jump may come between it and its last use"
        return self._feed(op, form, last_use)

    def _of_held(self, op: ir.Op) -> ProducerLoad | str:
        """The consumers will read it from its stage into their registers."""
        window = Window.of(op)
        if len(window.shape) > 2 or window.buffer.element.is_complex:
            return "a tensor map serves tiles of real numbers, with one or two axes"
        if self._plan.stages_of(op):
            return "it is needed both in registers and in shared memory"
        depth, is_vector = window.shape[window.fastest], len(window.shape) == 1
        rows, dtype = math.prod(window.shape) // depth, window.pad.dtype
        layout = hw.SharedLayout(rows, depth, dtype, piece_bytes=_ROW_PIECE_BYTES)
        if not layout.is_one_row:
            layout = hw.SharedLayout.in_panels(rows, depth, dtype)
        form = MatrixForm(layout, len(window.shape) - 1 - window.fastest, is_vector)
        return layout.obstacle or self._feed(op, form, op)

    def _feed(self, op: ir.Op, form: MatrixForm, last_use: ir.Op) -> ProducerLoad | str:
        window = Window.of(op)
        if not window.pads_with_zeros:
            return "a tensor map pads with zeros"
        described = slices.obstacle(self._plan, self._kernel.body, op) or boxes.describe(
            window, form.contiguous_axis, form.layout, self._arguments
        )
        if isinstance(described, str):
            return described
        return ProducerLoad(slots.Staged(op.result, form), last_use, op, described)
