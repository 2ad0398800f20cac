"""The CPU's pipeline."""

from __future__ import annotations

from typing import Any

import cubelet as cl
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.loaders.panels import PanelLoader
from cubelet.ops.matmul.parts import Scheduler
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.rows import PlaneTile
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.records import record


@record
class PackedPipeline:
    """One plane works through a block of the result, from panels that stay in its core's caches.

    For each stretch of K it packs the block's share of B, then takes A a panel at a time.
    """

    a: PanelLoader
    b: PanelLoader
    largest_block: cl.Const[tuple[int, int, int]]  # panels of A, panels of B, and depth
    arithmetic: cl.Const[Arithmetic]
    packs_a: cl.Const[bool]  # else it has a tile's rows at least, and is read where it lies

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        a_count, b_count, depth = self.largest_block
        dtype, tile_shape = self.arithmetic.staged, (self.a.rows, self.b.rows)
        room = self.a.allocate(depth, dtype) if self.packs_a else None
        # The padding keeps the panels' rows in different sets of the cache.
        b_panels = cl.shared((b_count, depth + 1, self.b.rows), dtype, align=64)
        unfinished = cl.shared(
            (a_count * b_count, *tile_shape), self.arithmetic.accumulator, align=64
        )
        for number in schedule.numbers():
            batch, top, left, first_k, end_k, slice_, _ = schedule.place(number)
            a, b = self.a.at(batch), self.b.at(batch)
            rows = range(top, min(top + schedule.tile_shape[0], a.operand.shape[0]), a.rows)
            columns = range(left, min(left + schedule.tile_shape[1], b.operand.shape[0]), b.rows)
            for k in range(first_k, max(end_k, 1), depth):
                used = min(end_k - k + -end_k % PlaneTile.STEP, depth)
                later = min(end_k - k - depth, depth)  # of the next stretch
                cl.sync_plane()
                b.pack_block(b_panels[: len(columns), :used], left, k)
                for i, row in enumerate(rows):
                    cl.sync_plane()
                    if room is None:  # the last tile moves up, so that its rows all exist
                        overlap = max(row + a.rows - len(a.operand), 0)
                        a_panel = a.operand[row - overlap :, k : k + min(end_k - k, depth)].T
                    else:
                        overlap, a_panel = 0, room[:used]
                        a.pack(a_panel, row, k)
                        cl.sync_plane()
                    for j, column in enumerate(columns):
                        a.prefetch(row + a.rows, k, used, (j, len(columns)))
                        if later > 0:
                            b.prefetch(column, k + depth, later, (i, len(rows)))
                        place = TilePlace(batch, row, column, first_k, end_k, slice_)
                        kept = unfinished[i * len(columns) + j]
                        tile = PlaneTile(a.rows, self.arithmetic, overlap)
                        self._advance(tile, (a_panel, b_panels[j]), kept, k, writer, place)

    @cl.func
    def _advance(
        self,
        tile: PlaneTile,
        panels: Any,
        kept: cl.Tensor,
        k: Any,
        writer: Writer,
        place: TilePlace,
    ) -> None:
        """Takes one tile through a stretch of K. Until the last, its sums are `kept`."""
        column = cl.UNIT_POS
        is_last = k + self.largest_block[2] >= place.end_k
        if k > place.first_k or not is_last:
            for row in cl.unroll(range(self.a.rows)):
                kept.prefetch((row, column))
        if is_last:
            writer.prefetch(tile, place)
        tile.multiply(panels[0], panels[1], is_padded=self.packs_a)
        if k > place.first_k:
            tile.totals = [total + kept[row, column] for row, total in enumerate(tile.totals)]
        if is_last:
            writer.write(tile, place)
        else:
            for row, total in enumerate(tile.totals):
                kept[row, column] = total
