"""A producer group whose units copy lines (`cp.async`), for rows that no tensor map describes."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.implicit import Indexed
from cubelet.ops.matmul.lists import is_k_major
from cubelet.ops.matmul.loaders.lines import LineLoader
from cubelet.ops.matmul.loaders.stages import LINE_BYTES, Sharing
from cubelet.ops.matmul.parts import Scheduler
from cubelet.ops.records import record

hw = cl.hardware

_MOST_STAGES_IN_FLIGHT = 4


@record
class CopyLoader:
    """It fills the panels that a `BoxLoader` would."""

    lines: LineLoader

    @classmethod
    def of(cls, operand: Any, rows: int, depth: int) -> CopyLoader:
        layout = hw.SharedLayout.in_panels(rows, depth, operand.dtype, is_k_major(operand))
        sharing = Sharing("cyclic", hw.GROUP_DIM)
        return cls(LineLoader.of(operand, layout, sharing, LINE_BYTES, as_words=False))

    @property
    def layout(self) -> hw.SharedLayout:
        return self.lines.layout

    @property
    def rows(self) -> int:
        return self.layout.rows

    @property
    def depth(self) -> int:
        return self.layout.depth

    def copier(self, batch: tuple[Any, ...], first_row: Any) -> Callable[..., None]:
        """For one tile: the function that starts to copy a stage, given its K and a zero."""
        reader, share = self.lines.reader(batch, first_row), self.lines.share()
        if not isinstance(reader.lines, Indexed):
            return lambda stage, k, zero: replace(reader, first_row=first_row + zero).copy(stage, k)
        # A load in the loop would wait behind the copies before it.
        rows = [reader.lines.locate((first_row + outer, 0))[0] for outer in share.outers]

        def copy(stage: hw.SharedTile, k: Any, zero: Any) -> None:
            places, width = share.places(stage, self.lines.width), self.lines.width
            indices = itertools.product(rows, [k // width + inner for inner in share.inners])
            for place, index in zip(places, indices, strict=True):
                hw.copy_async(place, (), reader.lines.tensor, index)

        return copy


@cl.func
def produce_by_copies(ring: hw.Ring, schedule: Scheduler, a: Any, b: Any) -> None:
    """A stage is announced a few stages later, once this unit's copies to it have landed.

    Consumers release a stage only after they have begun the next, so two must be announced.
    """
    stages, copies_b = len(ring.full), isinstance(b, CopyLoader)
    lag, unannounced, oldest = min(stages - 2, _MOST_STAGES_IN_FLIGHT), 0, 0

    def announce(stage: Any) -> Any:
        hw.fence_async()
        cl.sync_plane()
        if cl.UNIT_POS_PLANE == 0:
            ring.full[stage].arrive()
        return cl.select(stage == stages - 1, 0, stage + 1)

    for number in schedule.numbers():
        place = schedule.place(number)
        copiers = [a.copier(place.batch, place.row)]
        copiers += [b.copier(place.batch, place.column)] if copies_b else []
        boxes = None if copies_b else b.at(place.batch)
        for k in range(place.first_k, place.end_k, a.depth):
            full = ring.acquire()
            if boxes is not None and cl.UNIT_POS == 0:
                full.arrive(expect_bytes=b.bytes)
                boxes.load(ring.tiles[1], place.batch, place.column, k, full)
            # With a zero that it cannot foresee, the compiler holds no address across stages.
            # There are more of those than the producer has registers for.
            for copy, stage in zip(copiers, ring.tiles, strict=False):
                copy(stage, k, ring.stage >> 8)
            hw.commit_copies()
            ring.advance()
            if unannounced == lag:
                hw.wait_copies(lag)
                oldest = announce(oldest)
            else:
                unannounced += 1
    hw.wait_copies()
    for _ in range(unannounced):
        oldest = announce(oldest)
