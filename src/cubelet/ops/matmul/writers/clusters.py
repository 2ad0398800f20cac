"""Joins slices of K within a cluster, through each other's shared memory and in a fixed order.

A *piece* is 8 rows by 16 columns of a tile, of which each lane of one plane has four sums. Each
cube owns a run of the pieces, is sent every slice of those, and writes their totals.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.loaders.boxes import BLOCK_ROWS
from cubelet.ops.matmul.parts import GroupWriting
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.ahead import QUAD
from cubelet.ops.matmul.tiles.groups import GroupTile
from cubelet.ops.matmul.tiles.sums import SumRun
from cubelet.ops.matmul.writers.boxes import PLANE_ROWS, plane_in_group
from cubelet.ops.matmul.writers.lines import LineWriter
from cubelet.ops.records import record

hw = cl.hardware

_ROWS, _COLUMNS = 8, 16  # of a piece
_PIECE_BYTES = 4 * _ROWS * _COLUMNS
_REGISTERS = 0, 1, 4, 5  # of an accumulator's first piece. The piece below it starts two later.


@record
class ClusterWriter:
    """A cube has one tile, so its inbox and the barrier are used once."""

    writer: LineWriter
    tile_shape: cl.Const[tuple[int, int]]
    dtype: cl.DType  # of the sums
    inbox: Any = None  # (slice, piece, lane, sum)
    arrived: Any = None
    planes: cl.Const[int] = 0

    @property
    def _across(self) -> int:
        return self.tile_shape[1] // _COLUMNS

    @property
    def _share(self) -> int:
        return self.tile_shape[0] // _ROWS * self._across // int(cl.CLUSTER_DIM)

    @cl.func
    def start(self, groups: int) -> GroupWriting:
        inbox = cl.shared((int(cl.CLUSTER_DIM), self._share, 32, len(_REGISTERS)), self.dtype)
        arrived = hw.transaction_barriers()
        if cl.UNIT_POS == 2 * cl.PLANE_DIM:
            arrived.init(1)
            hw.fence_barrier_init()
            arrived.arrive(expect_bytes=cl.CLUSTER_DIM * self._share * _PIECE_BYTES)
        return replace(self, inbox=inbox, arrived=arrived, planes=groups * BLOCK_ROWS // PLANE_ROWS)

    def with_first_terms(self, tile: GroupTile, place: TilePlace) -> GroupWriting:
        return self

    @cl.func
    def write(self, tile: GroupTile, place: TilePlace) -> None:
        self._send(tile)
        self.arrived.wait(0)
        plane = tile.group * (BLOCK_ROWS // PLANE_ROWS) + plane_in_group()
        turns, rest = divmod(self._share, self.planes)
        if turns:
            self._write(place, [plane + turn * self.planes for turn in range(turns)])
        if plane < rest:
            self._write(place, [plane + turns * self.planes])

    def _send(self, tile: GroupTile) -> None:
        for number, block in enumerate(tile.blocks):
            top = tile.top + number * BLOCK_ROWS + plane_in_group() * PLANE_ROWS
            for half in range(PLANE_ROWS // _ROWS):
                owner, first = divmod((top // _ROWS + half) * self._across, self._share)
                for n in range(self._across):
                    slot = self.inbox[cl.CUBE_POS_CLUSTER, first + n, cl.UNIT_POS_PLANE]
                    sums = [block[8 * n + 2 * half + register] for register in _REGISTERS]
                    self.arrived.store_at(owner, slot, sums)

    @cl.func
    def _write(self, place: TilePlace, own: list[Any]) -> None:
        (quad, seat), width = divmod(cl.UNIT_POS_PLANE, QUAD), min(self.writer.width, 2)
        runs = []
        for piece in own:
            slices = self.inbox.lines(len(_REGISTERS))[:, piece, cl.UNIT_POS_PLANE, 0]
            total = [*sum([slices[n] for n in range(1, int(cl.CLUSTER_DIM))], slices[0])]
            down, along = divmod(cl.CUBE_POS_CLUSTER * self._share + piece, self._across)
            row, column = down * _ROWS + quad, along * _COLUMNS + 2 * seat
            runs += [
                SumRun(row, column + n // 2 * 8 + n % 2, total[n : n + width])
                for n in range(0, len(total), width)
            ]
        self.writer.write_runs(place, runs)

    def resume(self) -> None:
        return

    def finish(self) -> None:
        return
