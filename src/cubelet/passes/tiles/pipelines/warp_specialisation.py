"""A producer group runs ahead and loads by tensor maps. The others hold the tiles, and multiply."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.lang import hardware as hw
from cubelet.lang import tracing
from cubelet.lang.memory import sync_cube
from cubelet.lang.tensors import Tensor
from cubelet.passes.tiles import barriers, shares
from cubelet.passes.tiles.control import all_of, both_branches, when
from cubelet.passes.tiles.graph import rebuilt
from cubelet.passes.tiles.lowering import Lowering
from cubelet.passes.tiles.multipliers.groups import MOST_GROUPS_WITH_PRODUCER
from cubelet.passes.tiles.notes import Notes
from cubelet.passes.tiles.pipelines import boxes, overlap, registers, slices
from cubelet.passes.tiles.pipelines.box_stores import BoxStore, attach_writers
from cubelet.passes.tiles.pipelines.feeding import Feeding
from cubelet.passes.tiles.pipelines.handovers import Handover
from cubelet.passes.tiles.pipelines.rings import Cursor, ProducerLoad
from cubelet.passes.tiles.pipelines.turns import Turns
from cubelet.passes.tiles.planning import TilePlan
from cubelet.passes.tiles.windows import Window

_CONSUMERS_BARRIER = 1


class Specialised:
    def __init__(self, plan: TilePlan, feeds: list[ProducerLoad], stores: list[BoxStore]) -> None:
        self._plan, self._feeds, self._stores = plan, feeds, stores
        self._handovers = Handover.find_all(plan)
        self.loads = [feed.load for feed in feeds]
        sums = Counter[ir.Op | None]()  # by the construct that the products are in
        for op, multiplier in plan.multipliers.items():
            sums[plan.graph.parent.get(op)] += shares.register_count(multiplier.layout)
        self._has_slices = any(feed.boxes.has_sliced_rows for feed in feeds)
        self._registers = registers.budget(plan.units, max(sums.values()), self._has_slices)
        self.is_alone = self._registers is not None  # on its multiprocessor

    @classmethod
    def find(
        cls, kernel: ir.Kernel, plan: TilePlan, arguments: Mapping[ir.Buffer, Tensor], notes: Notes
    ) -> Specialised | None:
        has_room = plan.units // hw.GROUP_DIM <= MOST_GROUPS_WITH_PRODUCER
        if not (kernel.hints and plan.has_groups and has_room):
            return None
        feeding = Feeding(kernel, plan, arguments, notes)
        return cls(plan, feeding.feeds, feeding.stores) if feeding.feeds else None

    @property
    def maps(self) -> list[boxes.MadeAtLaunch]:
        moved = [feed.boxes for feed in self._feeds] + [store.boxes for store in self._stores]
        return [each.made for each in moved]

    def build(self, kernel: ir.Kernel, lowering: Lowering) -> None:
        team, ahead = lowering.team, slices.Slice(kernel.body, self.loads)
        cursors = {}
        for passage in *self._feeds, *self._handovers:
            if (slot := self._plan.slots[passage.staged]) not in cursors:
                cursors[slot] = Cursor(passage.form, slot.stages)
            passage.cursor = cursors[slot]
        planes = team.units // team.target.plane_dim
        with when(team.unit == 0):
            for cursor in dict.fromkeys(feed.cursor for feed in self._feeds):
                cursor.ring.init(planes)
            for handover in self._handovers:
                handover.ring.init(planes, arrivals=planes)
            hw.fence_barrier_init()
        sync_cube()
        for is_producer in both_branches(team.group == team.units // hw.GROUP_DIM):
            if self._registers and is_producer:
                hw.set_registers(shrink_to=self._registers.producer)
            elif self._registers:
                hw.set_registers(grow_to=self._registers.consumer)
            if is_producer:
                self._produce(lowering, ahead)
            else:
                self._consume(kernel, lowering, ahead)

    def _produce(self, lowering: Lowering, ahead: slices.Slice) -> None:
        team = lowering.team.next_group()
        described = [feed.boxes for feed in self._feeds]

        def either_way(feed: ProducerLoad, window: Window, has_maps: bool) -> None:
            width = Window.of(feed.load).widest(self._plan.factors, team.target)
            feed.load_either_way(window, team, width if has_maps else 1, has_maps)

        for has_maps in both_branches(all_of(*(each.is_valid for each in described))):
            with when(has_maps and team.unit == 0):
                for each in described:
                    each.map.prefetch()
            if not has_maps or self._has_slices:
                self._run(ahead, partial(either_way, has_maps=has_maps))
                continue
            with when(team.unit == 0):
                self._run(ahead, ProducerLoad.load_boxes)

    def _run(self, ahead: slices.Slice, fill: Callable[[ProducerLoad, Window], None]) -> None:
        body, originals = ahead.instance(Cloner())
        feeds = {feed.load: feed for feed in self._feeds}

        def rule(op: ir.Op) -> None:
            if op.opcode is not opcodes.TILE_LOAD:
                rebuilt(op, rule)
                return
            tracing.current().builder.locate = lambda: op.location
            fill(feeds[originals[op]], Window.of(op))

        for op in body:
            rule(op)

    def _consume(self, kernel: ir.Kernel, lowering: Lowering, ahead: slices.Slice) -> None:
        graph, turns = self._plan.graph, None
        lowering.instead |= dict.fromkeys(ahead.taken_over(graph), lambda: None)
        for feed in self._feeds:
            lowering.instead[feed.load] = partial(feed.wait, lowering)
        for handover in self._handovers:
            handover.attach(lowering)
        for region in {id(region): region for region in graph.region.values()}.values():
            feeds = [feed for feed in self._feeds if graph.region[feed.last_use] is region]
            handovers = [x for x in self._handovers if graph.region[x.last_use] is region]
            loop = graph.parent.get(region[0])
            if feeds and loop and loop.opcode is opcodes.LOOP:
                if overlap.overlap_steps(lowering, loop, feeds):
                    continue
                if Turns.suit(lowering, loop, feeds):
                    turns = turns or Turns(lowering)
                    turns.add(loop, [x.staged.tile.op for x in handovers])
            overlap.finish_late(lowering, region, [*feeds, *handovers])
        writers = attach_writers(self._stores, lowering)
        lowering.run(kernel.body)
        for writer in writers:
            writer.finish()
        region = tracing.current().builder.region
        barriers.place_barriers(region)
        if turns:
            turns.finish(region)
        for op in ir.walk(region):
            if op.opcode.convergence is ir.Scope.CUBE:
                op.opcode, op.attributes = opcodes.NAMED_SYNC, {"units": self._plan.units}
                op.operands = [ir.Constant(ir.types.I32, _CONSUMERS_BARRIER)]
