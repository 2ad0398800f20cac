"""A producer group keeps a ring of stages full, and consumer groups multiply them."""

from __future__ import annotations

from typing import Any

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.codings import Scales
from cubelet.ops.matmul.loaders.boxes import BoxLoader
from cubelet.ops.matmul.parts import GroupWriter, GroupWriting, Scheduler
from cubelet.ops.matmul.pipelines.copying import CopyLoader, produce_by_copies
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.groups import GroupTile, PromotingTile
from cubelet.ops.records import record

hw = cl.hardware

_GROUP_PLANES = 4
# The registers of a producer and of a consumer: by the number of consumers, and with copies.
_BUDGETS, _COPYING_BUDGETS = {1: (40, 232), 2: (40, 232), 3: (32, 160), 4: (32, 112)}, (72, 216)
_FEW_SUMS = 64  # of a unit


@record
class SpecialisedPipeline:
    """The ring runs on from tile to tile, so the next tile loads while this one is being written.

    Consumers either share each tile, or take turns at whole tiles, so that one multiplies while
    the other writes.
    """

    a: BoxLoader
    b: BoxLoader
    arithmetic: cl.Const[Arithmetic]
    scales: tuple[Scales | None, ...]  # of A and B, where they vary along K
    stages: cl.Const[int]
    consumers: cl.Const[int]
    takes_turns: cl.Const[bool]

    @property
    def _shares_stages(self) -> bool:
        """With the other cubes of its cluster. If not, those have other slices of K."""
        return any(isinstance(x, BoxLoader) and x.shares > 1 for x in (self.a, self.b))

    @property
    def _sharers(self) -> int:
        """The groups that work on one tile."""
        return 1 if self.takes_turns else self.consumers

    @property
    def _needs_registers(self) -> bool:
        """A cube that trades them holds all there are, so no later kernel starts beside it."""
        sums = self.a.rows * self.b.rows // (self._sharers * hw.GROUP_DIM)
        return sums > _FEW_SUMS or self.arithmetic.promotes or any(self.scales)

    @cl.func
    def run(self, schedule: Scheduler, writer: GroupWriter) -> None:
        ring = hw.Ring(
            self.stages, self.a.layout, self.b.layout, is_private=not self._shares_stages
        )
        turns = hw.transaction_barriers(self.consumers)
        writing = writer.start(self.consumers)
        mapped = [x for x in (self.a, self.b) if not isinstance(x, CopyLoader)]
        copies = len(mapped) < 2
        if cl.UNIT_POS == 0:
            for loader in mapped:
                loader.boxes.map.prefetch()
        elif cl.UNIT_POS == hw.GROUP_DIM:  # one unit, since ptxas would loop over several
            ring.init(self._sharers * _GROUP_PLANES, arrivals=bool(mapped) + copies * _GROUP_PLANES)
            for turn in cl.unroll(range(self.consumers * self.takes_turns)):
                turns[turn].init(_GROUP_PLANES)
            hw.fence_barrier_init()
        hw.sync_cluster(relaxed=True)
        # The broadcast shows the assembler that planes do not diverge, so that MMAs can overlap.
        group = cl.plane_broadcast(cl.UNIT_POS // hw.GROUP_DIM)
        budgets = _COPYING_BUDGETS if copies else _BUDGETS[self.consumers]
        trades = self.consumers > 1 and (copies or self._needs_registers)
        if group == 0:
            if trades:
                hw.set_registers(shrink_to=budgets[0])
            if copies:
                produce_by_copies(ring, schedule, self.a, self.b)
            elif cl.UNIT_POS == 0:
                self._produce(ring, schedule)
            if self._shares_stages and cl.UNIT_POS == 0:
                for _ in range(self.stages):  # a cube must outlive the arrivals that others send it
                    ring.acquire()
                    ring.advance()
        else:
            if trades:
                hw.set_registers(grow_to=budgets[1])
            self._consume(ring, turns, schedule, group - 1, writing)

    @cl.func
    def _produce(self, ring: hw.Ring, schedule: Scheduler) -> None:
        for number in schedule.numbers():
            place = schedule.place(number)
            a, b = self.a.at(place.batch), self.b.at(place.batch)
            for walked in range(place.first_k, place.end_k, self.a.depth):
                k = a.boxes.reordered_k(walked)
                full = ring.acquire(self.a.bytes + self.b.bytes)
                a_stage, b_stage = ring.tiles
                a.load(a_stage, place.batch, place.row, k, full)
                b.load(b_stage, place.batch, place.column, k, full)
                ring.advance()

    @cl.func
    def _consume(
        self, ring: hw.Ring, turns: Any, schedule: Scheduler, group: Any, writing: GroupWriting
    ) -> None:
        rows = self.a.rows // self._sharers
        top = group * rows if self._sharers > 1 else 0
        tile = self._tile(group, top, rows)
        if isinstance(self.a, BoxLoader) and self.a.bytes < self.a.layout.bytes:
            self.a.clear_unloaded(ring.operands[0], cl.UNIT_POS % hw.GROUP_DIM)
            hw.fence_async()
            hw.NamedBarrier(1, hw.GROUP_DIM).sync()
        if self.takes_turns:
            self._take_turns(ring, turns, schedule, tile, writing)
        else:
            self._share_tiles(ring, schedule, tile, writing)
        writing.finish()

    @cl.func
    def _share_tiles(
        self, ring: hw.Ring, schedule: Scheduler, tile: GroupTile, writing: GroupWriting
    ) -> None:
        """The next tile is found under this one's last MMAs, since its divisions are slow."""
        numbers: Any = schedule.numbers()
        if (number := numbers.start) >= numbers.stop:
            return
        following = schedule.place(number)
        while number < numbers.stop:
            place, number = following, number + numbers.step
            last = self._multiply(ring, tile, place, writing)
            if number < numbers.stop:
                following = schedule.place(number)
            self._finish(ring, last, tile, place, writing)

    @cl.func
    def _take_turns(
        self, ring: hw.Ring, turns: Any, schedule: Scheduler, tile: GroupTile, writing: GroupWriting
    ) -> None:
        is_mine, parity = tile.group == 0, cl.i32(tile.group == 0)
        for number in schedule.numbers():
            place = schedule.place(number)
            if is_mine:
                turns[tile.group].wait(parity)
                parity ^= 1
                last = self._multiply(ring, tile, place, writing)
                if cl.UNIT_POS_PLANE == 0:
                    turns[1 - tile.group].arrive()
                self._finish(ring, last, tile, place, writing)
            else:
                ring.skip(pieces(place.end_k - place.first_k, self.a.depth))
            is_mine = not is_mine

    def _tile(self, group: Any, top: Any, rows: int) -> GroupTile:
        if self.arithmetic.promotes or any(self.scales):
            shape = self.a.rows, self.b.rows, self.a.depth
            return PromotingTile(group, top, rows, shape, self.arithmetic, self.scales)
        return GroupTile(group, top, rows, self.b.rows, self.arithmetic.accumulator)

    @cl.func
    def _multiply(
        self, ring: hw.Ring, tile: GroupTile, place: TilePlace, writing: GroupWriting
    ) -> Any:
        """Returns the last stage, whose MMAs are still running."""
        previous, k = 0, cl.index(place.first_k)
        ahead = tile.begin(place)
        # A loop that might not run would copy the sums at its exit, which serialises the MMAs.
        while True:
            ring.wait()
            a_stage, b_stage = ring.tiles
            if isinstance(self.a, BoxLoader) and self.a.boxes.surplus:
                self._clear_surplus(a_stage, tile)
            tile.multiply(a_stage, b_stage, k == place.first_k, (place, k, ahead))
            if tile.leaves_mmas_running:
                hw.mma_wait(1)  # the stage before this one is finished
            if k > place.first_k or not tile.leaves_mmas_running:
                ring.release(previous if tile.leaves_mmas_running else ring.stage)
            writing.resume()
            previous, k = ring.stage, k + self.a.depth
            ring.advance()
            if k >= place.end_k:
                return previous

    @cl.func
    def _clear_surplus(self, stage: hw.SharedTile, tile: GroupTile) -> None:
        """B's zeros would not cancel an infinity there."""
        for row in range(cl.UNIT_POS % hw.GROUP_DIM, self.a.rows // self._sharers, hw.GROUP_DIM):
            self.a.clear_surplus(stage, tile.top + row)
        hw.fence_async()
        hw.NamedBarrier(1 + tile.group, hw.GROUP_DIM).sync()

    @cl.func
    def _finish(
        self, ring: hw.Ring, last: Any, tile: GroupTile, place: TilePlace, writing: GroupWriting
    ) -> None:
        ready = writing.with_first_terms(tile, place)
        if tile.leaves_mmas_running:
            hw.mma_wait(0)
            ring.release(last)
        self._write(tile, place, ready)

    @cl.func
    def _write(self, tile: GroupTile, place: TilePlace, writing: GroupWriting) -> None:
        writing.write(tile, place)
