"""Writers that leave a tile in shared memory, as the A of a second product, and compute that.

The tile spans whole rows of the first result. Past their end it is zero.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.loaders.boxes import BLOCK_ROWS, BoxLoader
from cubelet.ops.matmul.loaders.lines import LineLoader
from cubelet.ops.matmul.parts import GroupWriter, GroupWriting, Tiling
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.groups import GroupTile
from cubelet.ops.matmul.tiles.sums import SumRun, Tile
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.matmul.writers.boxes import PLANE_ROWS, plane_in_group, values_of
from cubelet.ops.records import record

hw = cl.hardware


@record
class _Chain:
    epilogue: Epilogue
    sizes: tuple[int, int]  # the K and the N of the second product

    @cl.func
    def hidden(self, place: TilePlace, runs: list[SumRun]) -> list[SumRun]:
        def inside(column: Any, value: Any) -> Any:
            return cl.select(column < self.sizes[0], value, value.dtype(0))

        return [
            SumRun(row, column, [inside(column + n, value) for n, value in enumerate(values)])
            for row, column, values in self.epilogue.of_runs(place, runs)[0]
        ]


@record
class StagedChain(_Chain, Writer):
    """The second product has the first one's tiling, and its B passes through one stage."""

    writer: Writer
    b: LineLoader
    layout: cl.Const[hw.SharedLayout]
    tiling: cl.Const[Tiling]

    @cl.func
    def write(self, tile: Tile, place: TilePlace) -> None:
        _, columns, depth = self.tiling.shape
        hidden, stage = self.layout.allocate(columns // depth), self.b.layout.allocate(1)[0]
        tile.visit(partial(self._keep, hidden, place), 1)
        for column in range(0, self.sizes[1], columns):
            second, reader = self.tiling.tile(), self.b.reader(place.batch, column)
            for n in cl.unroll(range(columns // depth)):
                self.b.write(stage, reader.read(n * depth, is_last=True))
                cl.sync_cube()
                second.multiply(hidden[n], stage)
                cl.sync_cube()
            self.writer.write(second, TilePlace(place.batch, place.row, column))

    @cl.func
    def _keep(self, hidden: hw.SharedTile, place: TilePlace, runs: list[SumRun]) -> None:
        for row, column, (value,) in self.hidden(place, runs):
            number, k = divmod(column, self.layout.depth)
            hidden[number].at((row, k))[()] = value


@record
class GroupChain(_Chain):
    """The second B is loaded once, and stays in shared memory."""

    writer: GroupWriter
    b: BoxLoader
    boxes: cl.Const[tuple[int, int]]  # that there is room for, along its N and its K
    rows: cl.Const[int]  # of one group

    @cl.func
    def start(self, groups: int) -> GroupWriting:
        b, (across, deep), loaded = self.b, self.boxes, hw.transaction_barriers()
        stages = b.layout.allocate(across * deep)
        if cl.UNIT_POS == 0:
            loaded.init(1)
            hw.fence_barrier_init()
            count = pieces(self.sizes[1], b.rows) * deep
            loaded.arrive(expect_bytes=count * b.layout.bytes)
            for n in range(count):
                b.load(stages[n], (), n // deep * b.rows, n % deep * b.depth, loaded)
        hidden = b.layout._replace(rows=self.rows, is_k_major=True).allocate(groups, deep)
        return _GroupChaining(self, self.writer.start(groups), stages, loaded, hidden)


@dataclass
class _GroupChaining:
    chain: GroupChain
    writing: GroupWriting
    stages: hw.SharedTile
    loaded: hw.TransactionBarrier
    hidden: hw.SharedTile

    def with_first_terms(self, tile: GroupTile, place: TilePlace) -> GroupWriting:
        return self

    @cl.func
    def write(self, tile: GroupTile, place: TilePlace) -> None:
        chain, b, hidden = self.chain, self.chain.b, self.hidden[tile.group]
        barrier = hw.NamedBarrier(1 + tile.group, hw.GROUP_DIM)
        barrier.sync()  # the group has finished with the last tile's
        for block in cl.unroll(range(len(tile.blocks))):
            top = block * BLOCK_ROWS + plane_in_group() * PLANE_ROWS
            for box in cl.unroll(range(len(hidden))):
                runs = tile.runs_of(block, range(box * b.depth, (box + 1) * b.depth))
                hidden[box].store_sums(values_of(chain.hidden(place, runs)), top)
        hw.fence_async()
        barrier.sync()
        self.loaded.wait(0)
        second = GroupTile(tile.group, 0, chain.rows, b.rows, tile.blocks[0].registers.dtype)
        for n in range(pieces(chain.sizes[1], b.rows)):
            for box in cl.unroll(range(len(hidden))):
                stage = self.stages[n * len(hidden) + box]
                second.multiply(hidden[box], stage, is_first=box == 0)
            hw.mma_wait(0)
            self.writing.write(second, TilePlace(place.batch, place.row + tile.top, n * b.rows))

    def resume(self) -> None:
        return

    @cl.func
    def finish(self) -> None:
        self.writing.finish()
