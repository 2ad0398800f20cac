"""Every unit keeps copies in flight to a ring of stages, and multiplies the oldest."""

from __future__ import annotations

from typing import Any

import cubelet as cl
from cubelet.ops.matmul.codings import Scales, TileScales
from cubelet.ops.matmul.loaders.lines import LineLoader
from cubelet.ops.matmul.parts import Scheduler
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.instructions import InstructionTile, InstructionTiling
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.records import record

hw = cl.hardware


@record
class AsynchronousPipeline:
    a: LineLoader
    b: LineLoader
    tiling: cl.Const[InstructionTiling]
    stages: cl.Const[int]
    scales: tuple[Scales | None, ...] | None = None  # of A and B, if either varies along K

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        rings = self.a.layout.allocate(self.stages), self.b.layout.allocate(self.stages)
        for number in schedule.numbers():
            place = schedule.place(number)
            scales = TileScales(self.scales, place, self.tiling.shape) if self.scales else None
            tile = self.tiling.tile(scales)
            self._multiply(tile, rings, place)
            hw.wait_copies()
            cl.sync_cube()
            writer.write(tile, place)

    @cl.func
    def _multiply(
        self, tile: InstructionTile, rings: tuple[hw.SharedTile, hw.SharedTile], place: TilePlace
    ) -> None:
        readers = self.a.reader(place.batch, place.row), self.b.reader(place.batch, place.column)
        depth, in_flight = self.tiling.shape[2], self.stages - 2
        last_k = place.last_k(depth)

        def copy(stage: Any, k: Any, where: Any) -> None:
            for reader, ring in zip(readers, rings, strict=True):
                reader.copy(ring[stage], k, where)

        copy(0, last_k, None)
        hw.commit_copies()
        for ahead in cl.unroll(range(in_flight)):
            copy(1 + ahead, k := place.first_k + ahead * depth, k < last_k)
            hw.commit_copies()
        if tile.scales is not None:
            tile.scales.prefetch()
        hw.wait_copies(in_flight)
        cl.sync_cube()

        oldest, free, oldest_k = 0, self.stages - 1, last_k
        operands = tile.fetch(rings[0][0], rings[1][0], 0, last_k)
        for k in range(place.first_k + in_flight * depth, last_k + in_flight * depth + 1, depth):
            copy(free, k, k < last_k)
            for step in cl.unroll(range(tile.steps)):
                # The last step's operands are in registers, so its MMAs hide the barrier.
                if step == tile.steps - 1:
                    hw.commit_copies()
                    hw.wait_copies(in_flight)
                    cl.sync_cube()
                    oldest, free = cl.select(oldest == self.stages - 1, 0, oldest + 1), oldest
                    oldest_k = k - in_flight * depth
                following = tile.fetch(
                    rings[0][oldest], rings[1][oldest], (step + 1) % tile.steps, oldest_k
                )
                tile.accumulate(*operands)
                operands = following
