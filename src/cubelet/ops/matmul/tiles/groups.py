"""Group MMA, which four planes start together on operands in shared memory."""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.codings import TileScales, scaled
from cubelet.ops.matmul.loaders.boxes import BLOCK_ROWS, descriptors
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.ahead import ReadAhead
from cubelet.ops.matmul.tiles.sums import SumRun, TileInRegisters

hw = cl.hardware

_LEAST_SHARED_COLUMNS = 32  # with fewer, a unit has too many scales to hold the next ones too


class GroupTile(TileInRegisters):
    """Consumer group `group` has the `rows` from `top` of the cube's tile, in blocks of 64."""

    leaves_mmas_running = True  # its MMAs are still running when `multiply` returns

    def __init__(self, group: Any, top: Any, rows: int, columns: int, dtype: cl.DType) -> None:
        self.group, self.top, self.columns = group, top, columns
        self.blocks = [hw.Accumulator(columns, dtype) for _ in range(rows // BLOCK_ROWS)]

    def begin(self, place: TilePlace) -> ReadAhead | None:
        """Starts a new tile. Here the first MMA clears it."""
        return None

    def multiply(self, a: hw.SharedTile, b: hw.SharedTile, is_first: Any, at: Any = None) -> None:
        """Starts a batch of MMAs on a stage of each operand, and leaves it running.

        `at` has the place, the stage's K, and what `begin` gave.
        """
        tops = [self.top + n * BLOCK_ROWS for n in range(len(self.blocks))]
        lefts = [descriptors(a, top) for top in tops]
        hw.mma_fence()
        for step, right in enumerate(descriptors(b)):
            for block, left in zip(self.blocks, lefts, strict=True):
                hw.group_mma(block, left[step], right, accumulate=step > 0 or is_first == 0)
        hw.mma_commit()

    def runs(self) -> list[SumRun]:
        return [x for n in range(len(self.blocks)) for x in self.runs_of(n, range(self.columns))]

    def places_of(self, block: int, columns: range) -> list[SumRun]:
        """Runs whose values are registers' numbers, in the order of the registers."""
        top, layout = self.top + block * BLOCK_ROWS, self.blocks[block].layout
        row, column = layout.rows.start(cl.UNIT_POS), layout.columns.start(cl.UNIT_POS)
        length = layout.columns.neighbours
        return [
            SumRun(top + (row + i), column + j, [*range(n, n + length)])
            for n, (i, j) in [*enumerate(layout.cells)][::length]
            if j in columns
        ]

    def runs_of(self, block: int, columns: range) -> list[SumRun]:
        sums, places = self.blocks[block], self.places_of(block, columns)
        return [SumRun(row, column, [sums[n] for n in numbers]) for row, column, numbers in places]


class PromotingTile(GroupTile):
    """Each block's MMAs start a new sum, which ordinary instructions then scale and add."""

    leaves_mmas_running = False

    def __init__(
        self,
        group: Any,
        top: Any,
        rows: int,
        shape: tuple[int, ...],
        arithmetic: Arithmetic,
        scales: Any,
    ) -> None:
        super().__init__(group, top, rows, shape[1], arithmetic.accumulator)
        self.partial = hw.Accumulator(shape[1], arithmetic.unit_types[2])
        self.shape, self.products, self.scales = shape, arithmetic.products, scales
        self.depth = math.gcd(shape[2], *[x.block[1] for x in scales if x])  # of one sum
        self.grain = math.gcd(shape[1], scales[1].block[0] if scales[1] else 0)  # of columns

    def begin(self, place: TilePlace) -> ReadAhead | None:
        for block in self.blocks:
            for n in range(len(block)):
                block[n] = 0
        if not any(self.scales) or (self.scales[1] and self.grain < _LEAST_SHARED_COLUMNS):
            return None
        return ReadAhead(place, self.shape[2], partial(self._read, place), self._factors)

    def _cells(self) -> list[tuple[int, ...]]:
        """The sums that share a factor: by block, part of the stage, row, and run of columns."""
        counts = len(self.blocks), self.shape[2] // self.depth, 2, self.shape[1] // self.grain
        return list(itertools.product(*map(range, counts)))

    def _read(self, place: TilePlace, k: Any) -> list[Any]:
        (a, b), top = self.scales, place.row + self.top + self.blocks[0].coordinates(0)[0]
        return [
            (
                a
                and a.stored(
                    place.batch, top + block * BLOCK_ROWS + 8 * row, k + part * self.depth
                ),
                b and b.stored(place.batch, place.column + run * self.grain, k + part * self.depth),
            )
            for block, part, row, run in self._cells()
        ]

    def _factors(self, loads: list[Any]) -> list[Any]:
        return [
            math.prod(x.value(load) for x, load in zip(self.scales, pair, strict=True) if x)
            for pair in loads
        ]

    def multiply(self, a: hw.SharedTile, b: hw.SharedTile, is_first: Any, at: Any = None) -> None:
        rights = [descriptors(b, first) for first in range(0, b.layout.rows, self.shape[1])]
        (place, k, ahead), steps = at, len(rights[0]) * self.depth // self.shape[2]
        scale, factors = TileScales(self.scales, place, self.shape).get, dict[Any, Any]()
        for number, block in enumerate(self.blocks):
            top = self.top + number * BLOCK_ROWS
            lefts = [
                descriptors(a, top + first) for first in range(0, a.layout.rows, self.shape[0])
            ]
            for part in range(self.shape[2] // self.depth):
                work = itertools.product(self.products, range(part * steps, (part + 1) * steps))
                hw.mma_fence()
                for n, ((_, i, j), step) in enumerate(work):
                    hw.group_mma(self.partial, lefts[i][step], rights[j][step], accumulate=n > 0)
                hw.mma_commit()
                if ahead is None:
                    scales: list[tuple[Any, ...]] = [
                        (scale(0, top + i, k, part * self.depth), scale(1, j, k, part * self.depth))
                        for i, j in map(block.coordinates, range(len(block)))
                    ]
                else:
                    factors = factors or dict(zip(self._cells(), ahead.take(), strict=True))
                    cells = block.layout.cells
                    scales = [(factors[number, part, i // 8, j // self.grain],) for i, j in cells]
                hw.mma_wait(0)
                for n, terms in enumerate(scales):
                    block[n] += scaled(self.partial[n], *terms)
