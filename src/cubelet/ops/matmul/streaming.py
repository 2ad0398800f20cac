"""Stream-K: a last wave with too few tiles has their K shared out among all the workers.

A worker is a cube, or a cluster. Every tile of that wave is cut at the same places, so workers that
run side by side read the same stretch of K, and share it in the cache. Cutting the wave's steps
into equal runs instead would put each worker at a different K.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.matmul.schedule import Schedule, TilePlace, unsigned_divmod
from cubelet.ops.records import record


class LastWaveCut(NamedTuple):
    """Of the last wave. Each slice of a tile has a worker, except that a few take all the first."""

    workers: int
    tiles: int
    slices: int  # of each
    helpers: int  # the workers that take the first slices, one after another
    first_steps: int
    middle_steps: int

    @property
    def busy_workers(self) -> int:
        return self.helpers + (self.slices - 1) * self.tiles

    def last_steps(self, steps: int) -> int:
        return steps - self.first_steps - (self.slices - 2) * self.middle_steps


class Streaming(NamedTuple):
    """What a plan fixes of the cut."""

    most_slices: int
    workers: int
    handing_steps: int  # that take as long as handing on a slice's sums

    def cut(self, all_tiles: int, steps: int) -> LastWaveCut | None:
        """Such that all workers finish together. None if there is nothing to share."""
        workers, handing, tiles = self.workers, self.handing_steps, all_tiles % self.workers
        for slices in range(min(self.most_slices, workers), 1, -1):
            helpers = min(workers - (slices - 1) * tiles, tiles)
            if helpers > 0:
                turns = pieces(tiles, helpers)
                last = pieces((steps + (slices - 1) * handing) * turns, (slices - 1) * turns + 1)
                first = steps - last - (slices - 2) * (last - handing)
                if first > 0 and last > handing:
                    return LastWaveCut(workers, tiles, slices, helpers, first, last - handing)
        return None


@record
class StreamSchedule:
    """Whole tiles come first, and then the slices in the order of K.

    So the cube with a tile's last slice waits only for cubes that started before it, and those
    have waited for nothing. A place's `tile` counts from the last wave's first.
    """

    whole: Schedule  # its `count` ends before the last wave
    cut: LastWaveCut
    depth: cl.Const[int]  # of a step
    is_persistent: cl.Const[bool]  # else each whole tile has a cube of its own
    first = 0

    @property
    def count(self) -> int:
        """The clusters to launch."""
        if self.is_persistent and self.whole.count > 0:
            return self.cut.workers
        return self.whole.count + self.cut.busy_workers

    @property
    def tile_shape(self) -> tuple[int, int]:
        return self.whole.tile_shape

    @cl.func
    def numbers(self) -> Any:
        cut, cluster, start = self.cut, cl.CUBE_POS_X // cl.CLUSTER_DIM, self.whole.count
        worker = cluster if self.is_persistent else cluster - start
        turns = unsigned_divmod(cut.tiles - worker + cut.helpers - 1, cut.helpers)[0]
        turns = cl.select(worker < cut.helpers, turns, cl.index(worker < cut.busy_workers))
        end = cl.select(worker < 0, cluster + 1, start + turns * cut.workers)
        return range(cluster, end, cl.maximum(cut.workers, 1))

    @cl.func
    def place(self, number: Any) -> TilePlace:
        cut, start = self.cut, self.whole.count
        tile, slice_, first_k, end_k = number - start, cl.index(0), cl.index(0), self.whole.k
        if tile >= 0:
            turn, worker = unsigned_divmod(tile, cut.workers)
            if worker < cut.helpers:
                tile = turn * cut.helpers + worker
            else:
                middles, tile = unsigned_divmod(worker - cut.helpers, cut.tiles)
                slice_ = middles + 1
                first_k = (cut.first_steps + middles * cut.middle_steps) * self.depth
            if slice_ < cut.slices - 1:
                end_k = (cut.first_steps + slice_ * cut.middle_steps) * self.depth
        batch, row, column, *_ = self.whole.place(start + tile)
        tile = tile * cl.CLUSTER_DIM + cl.CUBE_POS_CLUSTER
        return TilePlace(batch, row, column, first_k, end_k, slice_, tile)
