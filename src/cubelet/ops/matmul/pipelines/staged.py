"""Pipelines whose operands pass through registers, and which need only a cube's barrier."""

from __future__ import annotations

from typing import Any

import cubelet as cl
from cubelet.ops.matmul.loaders.lines import LineLoader
from cubelet.ops.matmul.parts import Scheduler, Tiling
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.fragments import FragmentTiling, Operands
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.records import record

hw = cl.hardware


class _Feed:
    """One operand's way into its stages, for one tile. The next stage waits in registers."""

    def __init__(
        self, loader: LineLoader, stages: hw.SharedTile, place: TilePlace, first_row: Any
    ) -> None:
        self.loader, self.stages = loader, stages
        self.reader = loader.reader(place.batch, first_row)
        self.last_k = place.last_k(loader.layout.depth)
        self.waiting = self.reader.read(self.last_k, is_last=True)

    def stage(self, turn: Any) -> hw.SharedTile:
        return self.stages[turn if len(self.stages) > 1 else 0]

    def write(self, turn: Any) -> None:
        self.loader.write(self.stage(turn), self.waiting)

    def read(self, k: Any) -> None:
        """Past the last whole stage it reads that again, which costs less than a branch."""
        whole_k = cl.maximum(cl.minimum(k, self.last_k - self.loader.layout.depth), 0)
        self.waiting = self.reader.read(whole_k)

    def clear(self, where: Any) -> None:
        self.waiting = [[cl.select(where, x.dtype(0), x) for x in row] for row in self.waiting]


@record
class StagedPipeline:
    """Every unit both loads and multiplies. An operand's second stage saves a barrier.

    With one stage of A and two of B it is *ordered*: each plane loads just the rows of A that it
    multiplies, so it waits for no other plane to use them.
    """

    a: LineLoader
    b: LineLoader
    tiling: cl.Const[Tiling]
    stages: cl.Const[tuple[int, int]]

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        depth = self.tiling.shape[2]
        a_stages = self.a.layout.allocate(self.stages[0])
        b_stages = self.b.layout.allocate(self.stages[1])
        for number in schedule.numbers():
            place, tile, turn = schedule.place(number), self.tiling.tile(), 0
            a, b = (
                _Feed(self.a, a_stages, place, place.row),
                _Feed(self.b, b_stages, place, place.column),
            )
            if self.stages[1] > 1:
                for feed in (a, b)[2 - self.stages[0] :]:
                    feed.write(0)
                    feed.read(place.first_k)
                cl.sync_cube()
            # A barrier lies between a read and its use, so no compiler moves the two together.
            for k in range(place.first_k, a.last_k + 1, depth):
                a.write(turn ^ 1)
                b.write(turn ^ 1)
                if self.stages == (1, 1):
                    cl.sync_cube()
                elif self.stages == (1, 2):
                    cl.sync_plane()
                for feed in a, b:
                    feed.read(k + (len(feed.stages) - 1) * depth)
                tile.multiply(a.stage(turn), b.stage(turn))
                turn ^= 1
                cl.sync_cube()
            writer.write(tile, place)


@record
class AheadPipeline:
    """For matrix units with no asynchronous copies, and with room for just one stage.

    Two more stages are on their way to registers. Each plane loads a stage's last fragments early,
    and multiplies them while that stage is being replaced.
    """

    a: LineLoader
    b: LineLoader
    tiling: cl.Const[FragmentTiling]

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        depth = self.tiling.shape[2]
        a_stages, b_stages = self.a.layout.allocate(1), self.b.layout.allocate(1)
        for number in schedule.numbers():
            place, tile = schedule.place(number), self.tiling.tile()
            even, odd = (
                (
                    _Feed(self.a, a_stages, place, place.row),
                    _Feed(self.b, b_stages, place, place.column),
                )
                for _ in cl.unroll(range(2))
            )
            # Steps go in twos, so a stage of zeros makes up an odd count.
            last_k = place.last_k(depth)
            is_padded = (last_k - place.first_k) // depth % 2 == 0
            first_k = cl.select(is_padded, place.first_k - depth, place.first_k)
            for feed in odd:
                feed.read(first_k)
                feed.clear(is_padded)
            for feed in even:
                feed.write(0)
            cl.sync_cube()
            for feed in even:
                feed.read(first_k + depth)
            operands = Operands(tile), Operands(tile)
            operands[0].load(a_stages[0], b_stages[0], 0)
            for k in range(first_k, last_k, 2 * depth):
                self._step(operands, odd, k + 2 * depth)
                self._step(operands, even, k + 3 * depth)
            cl.sync_cube()
            writer.write(tile, place)

    def _step(self, operands: tuple[Operands, ...], feeds: tuple[_Feed, ...], next_k: Any) -> None:
        """Multiplies the stage, and replaces it by what the feeds hold."""
        (_, _, depth), (m, _, k) = self.tiling.shape, self.tiling.product
        stages, half = [feed.stage(0) for feed in feeds], self.tiling.block[0] // m // 2
        for n in range(1, depth // k):
            operands[n % 2].load(stages[0], stages[1], n * k)
            operands[1 - n % 2].multiply()
        cl.sync_cube()
        for feed in feeds:
            feed.write(0)
        operands[1].multiply(slice(half))
        cl.sync_cube()
        for feed in feeds:
            feed.read(next_k)
        operands[0].load(stages[0], stages[1], 0)
        operands[1].multiply(slice(half, None))


@record
class LoadingPlanesPipeline:
    """The last planes of the cube fill one stage while the others multiply the other."""

    a: LineLoader
    b: LineLoader
    tiling: cl.Const[Tiling]

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        depth, stages = self.tiling.shape[2], (self.a.layout.allocate(2), self.b.layout.allocate(2))
        is_loading = self.tiling.cube_dim(1) <= cl.PLANE_POS
        for number in schedule.numbers():
            place, tile, turn = schedule.place(number), self.tiling.tile(), 0
            a = _Feed(self.a, stages[0], place, place.row)
            b = _Feed(self.b, stages[1], place, place.column)
            for k in range(place.first_k, a.last_k + depth + 1, depth):
                if is_loading:
                    for feed in a, b:
                        feed.write(turn)
                        feed.read(k)
                elif k > place.first_k:
                    tile.multiply(a.stage(turn ^ 1), b.stage(turn ^ 1))
                turn ^= 1
                cl.sync_cube()
            if not is_loading:
                writer.write(tile, place)
