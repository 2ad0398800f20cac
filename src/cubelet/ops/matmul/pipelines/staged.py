"""Pipelines whose operands pass through registers, and which need only a cube's barrier."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.loaders.lines import LineLoader
from cubelet.ops.matmul.schedule import Place


class _Feed:
    """One operand's way into its stages, for one tile. The next stage waits in registers."""

    def __init__(self, loader: LineLoader, stages: cl.Tensor, place: Place, first_row: Any) -> None:
        self.loader, self.stages = loader, stages
        self.reader = loader.reader(place.batch, first_row)
        self.last_k = place.last_k(loader.stage.depth)
        self.waiting = self.reader.read(self.last_k, is_last=True)

    def stage(self, turn: Any) -> Any:
        return self.stages[turn if len(self.stages) > 1 else 0]

    def write(self, turn: Any) -> None:
        self.loader.write(self.stage(turn), self.waiting)

    @cl.func
    def read(self, k: Any) -> None:
        if k < self.last_k:
            self.waiting = self.reader.read(k)


@dataclass(frozen=True)
class StagedPipeline:
    """Every unit both loads and multiplies. An operand's second stage saves a barrier.

    With one stage of A and two of B it is *ordered*: each plane loads just the rows of A that it
    multiplies, so it waits for no other plane to use them.
    """

    a: LineLoader
    b: LineLoader
    tiling: cl.Const[Any]
    stages: cl.Const[tuple[int, int]]

    @cl.func
    def run(self, schedule: Any, writer: Any) -> None:
        depth = self.tiling.shape[2]
        a_stages = self.a.stage.allocate(self.stages[0])
        b_stages = self.b.stage.allocate(self.stages[1])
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


@dataclass(frozen=True)
class DividedPipeline:
    """The last planes of the cube fill one stage while the others multiply the other."""

    a: LineLoader
    b: LineLoader
    tiling: cl.Const[Any]

    @cl.func
    def run(self, schedule: Any, writer: Any) -> None:
        depth, stages = self.tiling.shape[2], (self.a.stage.allocate(2), self.b.stage.allocate(2))
        is_loading = self.tiling.cube_dim(1) <= cl.PLANE_POS
        for number in schedule.numbers():
            place, tile, turn = schedule.place(number), self.tiling.tile(), 0
            last_k = place.last_k(depth)
            if is_loading:
                self._load(stages, 0, place, last_k, is_last=True)
            cl.sync_cube()
            for k in range(place.first_k, last_k + 1, depth):
                if not is_loading:
                    tile.multiply(stages[0][turn], stages[1][turn])
                elif k < last_k:
                    self._load(stages, turn ^ 1, place, k)
                turn ^= 1
                cl.sync_cube()
            if not is_loading:
                writer.write(tile, place)

    def _load(self, stages: Any, turn: Any, place: Place, k: Any, is_last: bool = False) -> None:
        a = self.a.reader(place.batch, place.row).read(k, is_last)
        b = self.b.reader(place.batch, place.column).read(k, is_last)
        self.a.write(stages[0][turn], a)
        self.b.write(stages[1][turn], b)
