"""Level 2, the pipeline: the loop over K that joins loaders to a tile."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.loaders import BOX_SIDE, BoxLoader, LineLoader, PanelLoader
from cubelet.ops.matmul.schedule import Place, Schedule
from cubelet.ops.matmul.tiles import GroupTile, PlaneTile, Tiling

hw = cl.hardware


@dataclass(frozen=True)
class StagedPipeline:
    """Every unit both loads and multiplies. The next stage waits in registers meanwhile."""

    a: LineLoader
    b: LineLoader
    k: int
    tiling: cl.Const[Tiling]
    stages: cl.Const[int]  # a second one saves a barrier

    @cl.func
    def run(self, schedule: Schedule, writer: Any) -> None:
        depth, dtype = self.tiling.depth, self.tiling.stage_dtype
        a_stages, b_stages = (x.allocate(self.stages, depth, dtype) for x in (self.a, self.b))
        last = self.stages - 1
        for number in schedule.numbers():
            place, tile, turn = schedule.place(number), self.tiling.tile(), 0
            waiting = self._read(place, 0)
            if self.stages > 1:
                self._write(a_stages[0], b_stages[0], waiting)
                waiting = self._read(place, depth)
                cl.sync_cube()
            # A barrier lies between a read and its use, so no compiler moves the two together.
            for k in range(0, self.k, depth):
                self._write(a_stages[turn ^ last], b_stages[turn ^ last], waiting)
                if self.stages == 1:
                    cl.sync_cube()
                waiting = self._read(place, k + self.stages * depth)
                tile.multiply(a_stages[turn], b_stages[turn])
                turn ^= last
                cl.sync_cube()
            writer.write(tile, place)

    def _read(self, place: Place, k: Any) -> tuple[Any, Any]:
        (batch, row, column), depth = place, self.tiling.depth
        return self.a.read(batch, row, k, depth), self.b.read(batch, column, k, depth)

    def _write(self, a_stage: cl.Tensor, b_stage: cl.Tensor, lines: tuple[Any, Any]) -> None:
        self.a.write(a_stage, lines[0])
        self.b.write(b_stage, lines[1])


@dataclass(frozen=True)
class PackedPipeline:
    """One plane works through a block of the result, from panels that stay in its core's caches.

    For each stretch of K it packs the block's share of B, then takes A a panel at a time.
    """

    a: PanelLoader
    b: PanelLoader
    sizes: tuple[int, int, int]
    largest_block: cl.Const[tuple[int, int, int]]  # panels of A, panels of B, and depth
    accumulator: cl.DType

    @cl.func
    def run(self, schedule: Schedule, writer: Any) -> None:
        (m, n, k), (a_count, b_count, depth) = self.sizes, self.largest_block
        a, b, dtype = self.a, self.b, self.accumulator
        a_panel = a.allocate(depth, dtype)
        # The padding keeps the panels' rows in different sets of the cache.
        b_panels = cl.shared((b_count, depth + 1, b.rows), dtype, align=64)
        unfinished = cl.shared((a_count * b_count, a.rows, b.rows), dtype, align=64)
        for number in schedule.numbers():
            batch, top, left = schedule.place(number)
            rows = range(top, min(top + schedule.tile_shape[0], m), a.rows)
            columns = range(left, min(left + schedule.tile_shape[1], n), b.rows)
            for first_k in range(0, max(k, 1), depth):
                used = min(k - first_k + -k % PlaneTile.STEP, depth)
                cl.sync_plane()
                b.pack_block(b_panels[: len(columns), :used], batch, left, first_k)
                for i, row in enumerate(rows):
                    cl.sync_plane()
                    a.pack(a_panel[:used], batch, row, first_k)
                    cl.sync_plane()
                    for j, column in enumerate(columns):
                        a.prefetch(batch, row + a.rows, first_k, depth, (j, len(columns)))
                        panels, kept = (
                            (a_panel[:used], b_panels[j]),
                            unfinished[i * len(columns) + j],
                        )
                        self._advance(panels, kept, first_k, writer, Place(batch, row, column))

    @cl.func
    def _advance(
        self, panels: Any, kept: cl.Tensor, first_k: Any, writer: Any, place: Place
    ) -> None:
        """Takes one tile through a stretch of K. Until the last, its sums are `kept`."""
        tile = PlaneTile(self.a.rows, self.accumulator)
        is_last = first_k + self.largest_block[2] >= self.sizes[2]
        for row, column, _ in tile.sums():
            kept.prefetch((row, column))
        if is_last:
            writer.prefetch(tile, place)
        tile.multiply(*panels)
        if first_k > 0:
            tile.totals = [total + kept[row, column] for row, column, total in tile.sums()]
        if is_last:
            writer.write(tile, place)
        else:
            for row, column, total in tile.sums():
                kept[row, column] = total


class _Ring:
    """Stages in shared memory, and one plane's position among them.

    A stage's `full` barrier counts the bytes loaded, and its `empty` one the planes that are done.
    """

    def __init__(self, pipeline: SpecialisedPipeline) -> None:
        self.a = pipeline.a.allocate(pipeline.stages)
        self.b = pipeline.b.allocate(pipeline.stages)
        self.full = hw.transaction_barriers(pipeline.stages)
        self.empty = hw.transaction_barriers(pipeline.stages)
        self.stage: Any = 0
        self.parity: Any = 0

    @cl.func
    def open(self, consumer_planes: int) -> None:
        if cl.UNIT_POS == 0:
            for stage in cl.unroll(range(len(self.full))):
                self.full[stage].init(1)
                self.empty[stage].init(consumer_planes * cl.CLUSTER_DIM)
            hw.fence_barrier_init()
        hw.sync_cluster()

    @cl.func
    def advance(self) -> None:
        self.stage += 1
        if self.stage == len(self.full):
            self.stage, self.parity = 0, self.parity ^ 1

    @cl.func
    def release(self, stage: Any) -> None:
        """Tells every producer that writes here that this plane has finished with `stage`."""
        if cl.UNIT_POS_PLANE < cl.CLUSTER_DIM:
            if cl.CLUSTER_DIM == 1:
                self.empty[stage].arrive()
            else:
                self.empty[stage].arrive_at(cl.UNIT_POS_PLANE)


@dataclass(frozen=True)
class SpecialisedPipeline:
    """A producer group keeps a ring of stages full, and consumer groups multiply them.

    The ring runs on from tile to tile, so the next tile loads while this one is being written.
    """

    a: BoxLoader
    b: BoxLoader
    k: int
    stages: cl.Const[int]

    @property
    def consumers(self) -> int:
        return self.a.rows // GroupTile.ROWS

    @cl.func
    def run(self, schedule: Schedule, writer: Any) -> None:
        ring = _Ring(self)
        ring.open(self.consumers * hw.GROUP_DIM // cl.PLANE_DIM)
        # The broadcast shows the assembler that planes do not diverge, so that MMAs can overlap.
        group = cl.plane_broadcast(cl.UNIT_POS // hw.GROUP_DIM)
        if group == 0:
            hw.set_registers(shrink_to=40)
            if cl.UNIT_POS == 0:
                self._produce(ring, schedule)
        else:
            hw.set_registers(grow_to=232)
            self._consume(ring, schedule, GroupTile(group - 1, self.b.rows), writer)
        if cl.CLUSTER_DIM > 1:
            hw.sync_cluster()  # a cube must outlive the arrivals that others send it

    @cl.func
    def _produce(self, ring: _Ring, schedule: Schedule) -> None:
        for number in schedule.numbers():
            place = schedule.place(number)
            for k in range(0, self.k, BOX_SIDE):
                full = ring.full[ring.stage]
                ring.empty[ring.stage].wait(ring.parity ^ 1)
                full.arrive(expect_bytes=self.a.stage_bytes + self.b.stage_bytes)
                self.a.load(ring.a[ring.stage], place.batch, place.row, k, full)
                self.b.load(ring.b[ring.stage], place.batch, place.column, k, full)
                ring.advance()

    @cl.func
    def _consume(self, ring: _Ring, schedule: Schedule, tile: GroupTile, writer: Any) -> None:
        writing = writer.start(self.consumers)
        for number in schedule.numbers():
            previous = 0
            for k in range(0, self.k, BOX_SIDE):
                ring.full[ring.stage].wait(ring.parity)
                a = self.a.descriptors(ring.a[ring.stage], tile.group)
                tile.multiply(a, self.b.descriptors(ring.b[ring.stage]), is_first=k == 0)
                hw.mma_wait(1)  # this stage runs on, and the one before it is finished
                if k > 0:
                    ring.release(previous)
                previous = ring.stage
                ring.advance()
            hw.mma_wait(0)
            ring.release(previous)
            writing.write(tile, schedule.place(number))
        writing.finish()


@cl.kernel(checked=False)
def matmul(schedule: Schedule, pipeline: Any, writer: Any) -> None:
    pipeline.run(schedule, writer)
