"""A matrix by a few vectors. Each element is used where it is read, so nothing is staged."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import cubelet as cl
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.loaders.lines import LineLoader, LineReader
from cubelet.ops.matmul.parts import Scheduler
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.sums import SplitKTile
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.records import record

_Action: TypeAlias = Callable[[TilePlace], None]

_PREFETCHES, _PREFETCH_BYTES = 2, 64  # by each unit. More would delay the loads that follow.


@cl.func
def each_place(schedule: Scheduler, prefetch: _Action, compute: _Action) -> None:
    """With dependent launch, the first tile is found and fetched while the last kernel runs."""
    numbers: Any = schedule.numbers()
    if not cl.target().supports(cl.hardware.Feature.DEPENDENT_LAUNCH):
        for number in numbers:
            compute(schedule.place(number))
    elif numbers.start < numbers.stop:
        prefetch(place := schedule.place(numbers.start))
        for number in numbers:
            compute(place)
            if number < numbers.stop - numbers.step:
                place = schedule.place(number + numbers.step)


@cl.func
def prefetch_rows(matrices: Any, place: TilePlace, rows: int, element_bytes: float) -> None:
    """The start of a tile's K-major rows. The elements of `matrices` may be words."""
    matrix, depth = matrices[(*place.batch, ...)], int(_PREFETCH_BYTES / element_bytes)
    across = max(int(cl.CUBE_DIM) // rows, 1)
    row, along = divmod(cl.UNIT_POS, across)
    for n in cl.unroll(range(_PREFETCHES)):
        if (k := cl.maximum(place.first_k, 0) + (n * across + along) * depth) < place.end_k:
            matrix.prefetch((place.row + row, k // int(matrix.dtype.itemsize / element_bytes)))


@record
class DirectPipeline:
    """Units split K between them, and add up their sums at the end."""

    a: LineLoader
    vectors: Any
    columns: cl.Const[int]
    arithmetic: cl.Const[Arithmetic]

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        share, tile_rows = self.a.share(), self.a.layout.rows
        rows = share.outers
        if not self.a.is_k_major:
            rows = [n * self.a.width + lane for n in share.inners for lane in range(self.a.width)]
        tile = SplitKTile(share.seats, (tile_rows, self.columns), self.arithmetic.accumulator)

        def compute(place: TilePlace) -> None:
            reader = self.a.reader(place.batch, place.row)
            matrix = self.vectors[(*place.batch, ...)]
            vectors = [matrix[min(place.column + n, len(matrix) - 1)] for n in range(self.columns)]
            totals = [[self.arithmetic.accumulator(0)] * len(vectors) for _ in rows]
            ready = writer.with_first_terms(tile, place)
            self._sum(totals, partial(self._read, reader, vectors), place)
            for row, sums in zip(rows, totals, strict=True):
                for column, total in enumerate(sums):
                    tile.partial[row, column, share.seat] = total
            ready.write(tile, place)

        each_place(schedule, self._prefetch, compute)

    def _prefetch(self, place: TilePlace) -> None:
        if self.a.is_k_major:
            prefetch_rows(self.a.operand, place, self.a.layout.rows, self.a.dtype.itemsize)

    @cl.func
    def _sum(self, totals: Any, read: Callable[..., Any], place: TilePlace) -> None:
        last_k = place.last_k(depth := self.a.layout.depth)
        stage = read(last_k, is_last=True)
        # The loop's edge lies between a read and its use, so a stage's loads are in flight at once.
        for k in range(place.first_k, last_k + 1, depth):
            self._add(totals, *stage)
            if k < last_k:
                stage = read(k)

    def _read(self, reader: LineReader, vectors: list[Any], k: Any, is_last: bool = False) -> Any:
        """This unit's lines of the matrix, and what it needs of each vector."""
        share, width = self.a.share(), self.a.width
        if self.a.is_k_major:
            vectors = [x.lines(width) for x in vectors]
            places = [k // width + n for n in share.inners]
        else:
            places = [k + n for n in share.outers]
        right = [[x.get(n) if is_last else x[n] for n in places] for x in vectors]
        return reader.read(k, is_last), right

    def _add(self, totals: Any, lines: list[list[Any]], vectors: list[list[Any]]) -> None:
        wide = self.arithmetic.staged
        left = [[x for line in row for x in wide(line)] for row in self.a.unpacked(lines)]
        if self.a.is_k_major:
            right = [[x for line in vector for x in wide(line)] for vector in vectors]
        else:
            left = list(map(list, zip(*left, strict=True)))  # by row, then along K
            right = [list(map(wide, vector)) for vector in vectors]
        for sums, row in zip(totals, left, strict=True):
            for column, vector in enumerate(right):
                for x, y in zip(row, vector, strict=True):
                    sums[column] = self.arithmetic.add_product(sums[column], x, y)
