"""Loads that go through an `hw.Ring`, as their producer and their consumers see them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from cubelet import ir
from cubelet.lang import hardware as hw
from cubelet.lang.dtypes import i32
from cubelet.lang.memory import sync_plane
from cubelet.lang.planes import plane_broadcast
from cubelet.passes.tiles import staging
from cubelet.passes.tiles.control import Variable, both_branches, when
from cubelet.passes.tiles.lowering import Lowering
from cubelet.passes.tiles.multipliers.matrices import MatrixForm, MatrixStage
from cubelet.passes.tiles.pipelines.boxes import Boxes
from cubelet.passes.tiles.slots import Staged
from cubelet.passes.tiles.team import Team
from cubelet.passes.tiles.windows import Window

_PRODUCERS_BARRIER = 2


class Cursor:
    """A ring, and a unit's place in it."""

    def __init__(self, form: MatrixForm, stages: int) -> None:
        self.ring, self._form = hw.Ring(stages, form.layout), form
        self._stage, self._parity = Variable(i32), Variable(i32)

    @contextmanager
    def step(self, by_whole_planes: bool = False) -> Iterator[MatrixStage]:
        ring = self.ring
        ring.stage, ring.parity = self._stage.value, self._parity.value
        if by_whole_planes:  # ptxas then keeps the stage's descriptors in uniform registers
            ring.stage = plane_broadcast(ring.stage, 0)
        yield MatrixStage(self._form, *ring.tiles)
        ring.advance()
        self._stage.value, self._parity.value = ring.stage, ring.parity


@dataclass(eq=False)
class RingOperand:
    """A tile's way through a ring."""

    staged: Staged
    last_use: ir.Op  # in the region that makes the tile
    cursor: Cursor = field(init=False)
    current: Any = field(init=False)  # the number of the stage that the consumers have
    _parity: Any = field(init=False)

    @property
    def form(self) -> MatrixForm:
        return cast(MatrixForm, self.staged.form)

    @property
    def ring(self) -> hw.Ring:
        return self.cursor.ring

    def _take_current(self) -> None:
        self.current, self._parity = self.ring.stage, self.ring.parity

    def wait_until_full(self) -> None:
        self.ring.full[self.current].wait(self._parity)

    def release(self) -> None:
        self.ring.release(self.current)


@dataclass(eq=False)
class ProducerLoad(RingOperand):
    """A load, which the producer makes."""

    load: ir.Op
    boxes: Boxes

    @property
    def stages(self) -> int:
        return len(self.ring.full)

    def load_boxes(self, window: Window) -> None:
        """One unit does this."""
        with self.cursor.step() as stage:
            self._by_map(window, stage)

    def load_either_way(self, window: Window, team: Team, width: int, has_maps: Any) -> None:
        """A whole group does this. It loads by itself a tile that no map serves."""
        with self.cursor.step() as stage:
            for by_map in both_branches(has_maps and self.boxes.is_cut(window) == 0):
                if not by_map:
                    self._by_units(window, stage, team, width)
                    continue
                with when(team.unit == 0):
                    self._by_map(window, stage)

    def _by_map(self, window: Window, stage: MatrixStage) -> None:
        full = self.ring.acquire(self.form.bytes)
        for place, steps in stage.tile.boxes():
            self.boxes.map.load(place, self.boxes.corner(window, steps), full)

    def _by_units(self, window: Window, stage: MatrixStage, team: Team, width: int) -> None:
        """Only the first unit has kept in step with the ring, so it waits for all."""
        barrier = hw.NamedBarrier(_PRODUCERS_BARRIER, team.units)
        with when(team.unit == 0):
            self.ring.acquire()
        barrier.sync()
        copies = staging.can_copy(window, self.form, width)
        staging.from_window(team, window, stage, width, copies)
        if copies:
            hw.commit_copies()
            hw.wait_copies()
        hw.fence_async()
        barrier.sync()
        with when(team.unit == 0):
            self.ring.full[self.ring.stage].arrive()

    def wait(self, lowering: Lowering) -> None:
        with self.cursor.step(by_whole_planes=True) as stage:
            self.ring.wait()
            self._take_current()
        if self.load.result in lowering.plan.never_held:
            lowering.use_stage(self.staged, stage)
        else:
            staging.to_share(lowering.team, stage, lowering.share(self.load.result))
            hw.fence_async()  # or the next box could overtake those reads
            sync_plane()  # one lane releases the stage for all
