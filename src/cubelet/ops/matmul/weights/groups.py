"""Group MMA (`wgmma`) on narrow weights, which are widened into its register operand.

That operand is the instruction's A, so an accumulator holds the transpose of the tile.
"""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.codings import Blocks
from cubelet.ops.matmul.loaders.boxes import BLOCK_ROWS, Boxes
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.parts import GroupWriting, Scheduler
from cubelet.ops.matmul.pipelines.specialised import SpecialisedPipeline
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.ahead import QUAD, ReadAhead
from cubelet.ops.matmul.tiles.groups import GroupTile
from cubelet.ops.matmul.tiles.sums import SumRun
from cubelet.ops.matmul.weights.widening import BlockTerms, Widening
from cubelet.ops.records import record

hw = cl.hardware

STEP = 16  # along K, of one instruction
_BATCH_STEPS = 8


@record
class PanelBoxLoader:
    """A K-major stage, in as many panels as its rows need."""

    boxes: Boxes
    layout: cl.Const[hw.SharedLayout]
    lanes: cl.Const[int]  # how much of K an element holds
    fences: cl.Const[bool]  # it is the first to load into a stage that units have read from

    @classmethod
    def of(
        cls, matrices: cl.Array, rows: int, depth: int, fences: bool, lanes: int = 1
    ) -> PanelBoxLoader:
        layout = hw.SharedLayout.in_panels(rows, depth // lanes, matrices.dtype)
        return cls(Boxes.of(matrices, layout.box[0], layout.swizzle_bytes), layout, lanes, fences)

    @property
    def rows(self) -> int:
        return self.layout.rows

    @property
    def depth(self) -> int:
        return self.layout.depth * self.lanes

    @property
    def bytes(self) -> int:
        return self.layout.bytes

    def at(self, batch: tuple[Any, ...]) -> PanelBoxLoader:
        return self

    def load(
        self, stage: hw.SharedTile, batch: tuple[Any, ...], first_row: Any, k: Any, full: Any
    ) -> None:
        if self.fences:
            hw.fence_async()
        for place, (row, within) in stage.boxes():
            self.boxes.load(place, (batch, first_row + row, k // self.lanes + within), full, False)


@record
class WeightPipeline(SpecialisedPipeline):
    """B is narrow weights, whose rows the consumers share out."""

    narrow: cl.DType
    blocks: Blocks

    @property
    def _needs_registers(self) -> bool:
        return True

    @cl.func
    def _share_tiles(
        self, ring: hw.Ring, schedule: Scheduler, tile: GroupTile, writing: GroupWriting
    ) -> None:
        """It does not look ahead, since holding the next tile's place slows the widening loop."""
        for number in schedule.numbers():
            place = schedule.place(number)
            self._finish(ring, self._multiply(ring, tile, place, writing), tile, place, writing)

    def _tile(self, group: Any, top: Any, rows: int) -> GroupTile:
        shape, rows = (self.a.rows, self.b.rows, self.a.depth), self.b.rows // self.consumers
        widening = Widening(self.narrow, self.a.layout.dtype)
        return GroupWeightTile(group, rows, shape, widening, self.blocks)


class GroupWeightTile(GroupTile):
    """A unit takes neighbouring rows of weights, so that it has neighbours of the result to store.

    One batch of MMAs runs while the next one's weights are widened.
    """

    def __init__(
        self, group: Any, rows: int, shape: tuple[int, ...], widening: Widening, blocks: Blocks
    ) -> None:
        super().__init__(group, group * rows, rows, shape[0], cl.f32)
        self.widening, self.coding, self.depth = widening, blocks, shape[2]
        self.count = 2 * len(self.blocks)  # of this unit's rows
        self.first = self.top + cl.UNIT_POS % hw.GROUP_DIM // QUAD * self.count
        self.block_depth = blocks.depth_within(self.depth)

    def begin(self, place: TilePlace) -> ReadAhead:
        unit, rows = cl.UNIT_POS % hw.GROUP_DIM, len(self.blocks) * BLOCK_ROWS
        self.coding.prefetch(place, place.column + self.top, rows, unit, hw.GROUP_DIM)
        return ReadAhead(place, self.depth, partial(self._read, place), self._terms)

    def _read(self, place: TilePlace, k: Any) -> list[Any]:
        """For each block of a stage, the zero point and the scale of each of this unit's rows."""
        return [
            self.coding.read(place.batch, place.column + self.first + row, k + within)
            for within in range(0, self.depth, self.block_depth)
            for row in range(self.count)
        ]

    def _terms(self, loads: list[Any]) -> list[Any]:
        blocks = (self.widening.block(x[0], self.coding.scale(x)) for x in loads)
        return [term for block in blocks for term in block]

    def multiply(self, a: hw.SharedTile, b: hw.SharedTile, is_first: Any, at: Any = None) -> None:
        blocks, steps = next_blocks(at[2]), self.depth // STEP
        length = min(_BATCH_STEPS // len(self.blocks), steps // 2)
        for first in range(0, steps, length):
            batch = range(first, first + length)
            lefts = self._widened(b, batch, blocks)
            hw.mma_fence()
            for step, (n, sums) in itertools.product(batch, enumerate(self.blocks)):
                adds = step > 0 or is_first == 0
                hw.group_mma(sums, lefts[step, n], a.descriptor(0, step), accumulate=adds)
            hw.mma_commit()
            if batch.stop < steps:
                hw.mma_wait(1)

    def _widened(self, stage: hw.SharedTile, steps: range, blocks: list[BlockTerms]) -> Any:
        """This unit's share of the register operand, by step and accumulator."""
        pair_bytes = self.widening.field_bits  # that hold a pair for each unit of a quad
        words = [self._words(stage, row, steps) for row in range(self.count)]
        shares = {}
        for step, n in itertools.product(steps, range(len(self.blocks))):
            terms, pairs = blocks[step * STEP // self.block_depth * self.count :], []
            for half, row in itertools.product(range(2), (2 * n, 2 * n + 1)):
                first = (2 * (step - steps.start) + half) * pair_bytes // 4
                fields = self._own_fields(words[row][first : first + pair_bytes // 4])
                pairs.append(self.widening.pair(fields, terms[row]))
            shares[step, n] = list(cl.bitcast(cl.line(pairs), self.widening.wide))
        return shares

    def _words(self, stage: hw.SharedTile, row: int, steps: range) -> list[Any]:
        """All units of a quad read the same lines, which takes no longer than one would."""
        step_bytes = STEP * self.widening.field_bits // 8
        lines = range(steps.start * step_bytes // LINE_BYTES, steps.stop * step_bytes // LINE_BYTES)
        places = [stage.line(LINE_BYTES, (self.first + row, 0), (0, n)) for n in lines]
        return [word for place in places for word in cl.bitcast(place[()], cl.u32)]

    def _own_fields(self, words: list[Any]) -> Any:
        """Of eight weights, this unit's two, one at the bottom of each half of a word."""
        seat = cl.u32(cl.UNIT_POS % QUAD)
        if len(words) == 2:
            return hw.permute_bytes(words[0], words[1], seat * 0x0202 + 0x0100)
        return hw.permute_bytes(words[0], 0, seat + 0x4440) * 0x1001

    def runs(self) -> list[SumRun]:
        row = cl.UNIT_POS % QUAD * 2
        return [
            SumRun(
                row + first * 2 + n,
                self.first,
                [sums[first + half + n] for sums in self.blocks for half in (0, 2)],
            )
            for first in range(0, len(self.blocks[0]), 4)
            for n in range(2)
        ]


def next_blocks(ahead: ReadAhead) -> list[BlockTerms]:
    """Of the next stage, in the order of `GroupWeightTile._read`."""
    terms, size = ahead.take(), len(BlockTerms._fields)
    return [BlockTerms(*terms[first : first + size]) for first in range(0, len(terms), size)]
