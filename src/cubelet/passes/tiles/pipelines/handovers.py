"""An operand that the groups compute goes through a ring, so no barrier keeps them in step."""

from __future__ import annotations

from dataclasses import dataclass

from cubelet import ir
from cubelet.lang.memory import sync_plane
from cubelet.passes.tiles import staging
from cubelet.passes.tiles.control import when
from cubelet.passes.tiles.lowering import Lowering
from cubelet.passes.tiles.pipelines.rings import RingOperand
from cubelet.passes.tiles.planning import TilePlan
from cubelet.passes.tiles.shares import Share
from cubelet.passes.tiles.slots import Staged


@dataclass(eq=False)
class Handover(RingOperand):
    """Every plane is both a producer and a consumer."""

    first_use: ir.Op

    @classmethod
    def find_all(cls, plan: TilePlan) -> list[Handover]:
        return [found for staged in plan.staged if (found := cls._of(staged, plan))]

    @classmethod
    def _of(cls, staged: Staged, plan: TilePlan) -> Handover | None:
        (tile, _), graph = staged, plan.graph
        is_alone = [*plan.slots.values()].count(plan.slots[staged]) == 1
        if tile in plan.never_held or not (is_alone and plan.is_made_between_products(tile)):
            return None
        assert tile.op is not None
        region, uses = graph.region[tile.op], [x for x in plan.multipliers if plan.reads(x, staged)]
        if any(graph.region[op] is not region or not plan.is_of_groups(op) for op in uses):
            return None
        if ir.leaves(region[region.index(tile.op) : region.index(uses[-1])]):
            return None
        return cls(staged, uses[-1], uses[0])

    def attach(self, lowering: Lowering) -> None:
        lowering.instead_of_staging[self.staged] = lambda share: self._fill(lowering, share)
        lowering.before[self.first_use].append(self.wait_until_full)

    def _fill(self, lowering: Lowering, share: Share) -> None:
        team = lowering.team
        with self.cursor.step() as stage:
            full = self.ring.acquire()
            staging.from_share(team, share, stage)
            stage.publish()
            sync_plane()
            with when(team.unit % team.target.plane_dim == 0):
                full.arrive()
            self._take_current()
        lowering.use_stage(self.staged, stage)
