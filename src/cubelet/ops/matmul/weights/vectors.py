"""Narrow weights by a few vectors, straight from memory to a plane's instruction (`mma.sync`).

A unit reads a line of neighbours along K. An instruction would give it other places in K, but a sum
does not mind their order, so the unit reads the same neighbours of the vectors.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.codings import Blocks
from cubelet.ops.matmul.parts import Scheduler
from cubelet.ops.matmul.pipelines.direct import each_place, prefetch_rows
from cubelet.ops.matmul.schedule import Place
from cubelet.ops.matmul.tiles.ahead import QUAD
from cubelet.ops.matmul.tiles.sums import FoldedTile
from cubelet.ops.matmul.weights.widening import Widening
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.records import record

hw = cl.hardware

MOST_PLANE_ROWS = 64
_QUADS = 8  # of a plane, each of which reads its own row
_LINE_WORDS = 4


@record
class FewVectorsPipeline:
    """Planes split K between them, and add up their sums at the end."""

    weights: Any  # in words, as are the vectors
    vectors: Any
    blocks: Blocks
    types: tuple[cl.DType, cl.DType]  # of their elements
    shape: cl.Const[tuple[int, ...]]  # of a stage

    @property
    def _in_a_word(self) -> int:
        return 4 * self.types[0].lanes // self.types[0].itemsize

    @property
    def _span(self) -> int:
        """Along K, of a line for each unit of a quad."""
        return QUAD * _LINE_WORDS * self._in_a_word

    @property
    def _plane_rows(self) -> int:
        return min(self.shape[0], MOST_PLANE_ROWS)

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        parts = int(cl.CUBE_DIM // cl.PLANE_DIM) * self._plane_rows // self.shape[0]
        tile = FoldedTile(parts, (self.shape[0], self.shape[1]), cl.f32)
        compute = partial(self._compute, Widening(*self.types), tile, writer)
        each_place(schedule, self._prefetch, compute)

    def _prefetch(self, place: Place) -> None:
        prefetch_rows(self.weights, place, self.shape[0], 4 / self._in_a_word)
        self.blocks.prefetch(place, place.row, self.shape[0], cl.UNIT_POS, int(cl.CUBE_DIM))

    @cl.func
    def _compute(self, widening: Widening, tile: FoldedTile, writer: Writer, place: Place) -> None:
        (_, columns, depth), rows, parts = self.shape, self._plane_rows, tile.partial.shape[2]
        band, part = divmod(cl.PLANE_POS, parts) if rows < self.shape[0] else (0, cl.PLANE_POS)
        own, share = place._replace(row=place.row + band * rows), depth // parts
        totals = [
            [[cl.f32(0)] * 4 for _ in range(0, columns, _QUADS)] for _ in range(0, rows, 2 * _QUADS)
        ]
        primed = writer.primed(tile, place)
        for first in range(place.first_k + part * share, place.end_k, depth):
            lines = [self._lines(own, first + k) for k in range(0, share, self._span)]
            others = [self._others(own, first + k) for k in range(0, share, self._span)]
            cl.sync_plane()  # or ptxas would put each load just before its use
            for step, other in zip(lines, others, strict=True):
                self._add(widening, totals, step, *other)
        quad, seat = divmod(cl.UNIT_POS_PLANE, QUAD)
        for i, row in enumerate(totals):
            for j, sums in enumerate(row):
                for n, total in enumerate(sums):
                    at = (
                        band * rows + (2 * i + n // 2) * _QUADS + quad,
                        j * _QUADS + 2 * seat + n % 2,
                    )
                    if columns > 1 or (n % 2 == 0 and seat == 0):
                        tile.partial[(*at, part)] = total
        primed.write(tile, place)

    def _line(self, k: Any) -> Any:
        """This unit's, in a step."""
        return cl.maximum(k, 0) // (self._span // QUAD) + cl.UNIT_POS_PLANE % QUAD

    def _own(self, first: Any, count: int) -> list[Any]:
        """This unit's, among so many rows."""
        return [first + row + cl.UNIT_POS_PLANE // QUAD for row in range(0, count, _QUADS)]

    def _lines(self, place: Place, k: Any) -> list[Any]:
        weights, rows = self.weights[(*place.batch, ...)], self._own(place.row, self._plane_rows)
        lines, last = weights.lines(_LINE_WORDS), weights.shape[0] - 1
        return [lines[cl.minimum(row, last)].get(self._line(k)) for row in rows]

    def _others(self, place: Place, k: Any) -> tuple[list[Any], list[Any]]:
        """The zero point and scale of each of those lines, and the words of each vector."""
        line, count = self._line(k), self._in_a_word // 2
        vectors = self.vectors[(*place.batch, ...)].lines(_LINE_WORDS)
        at = k if self._scales_sums else line * (self._span // QUAD)
        return (
            [
                self.blocks.read(place.batch, row, at)
                for row in self._own(place.row, self._plane_rows)
            ],
            [
                [x for n in range(count) for x in vectors.get((row, line * count + n))]
                for row in self._own(place.column, self.shape[1])
            ],
        )

    @property
    def _scales_sums(self) -> bool:
        """If a quad's lines lie in several blocks, each weight is scaled instead."""
        return self.blocks.scales is not None and self.blocks.depth % self._span == 0

    def _add(
        self,
        widening: Widening,
        totals: Any,
        lines: list[Any],
        terms: list[Any],
        vectors: list[Any],
    ) -> None:
        wide, scales = widening.wide, [self.blocks.scale(x) for x in terms]
        instruction: Any = hw.find_instruction(cl.target(), wide, wide, cl.f32, (16, 8, 16))
        rights = list(map(widening.paired_alike, vectors))
        lefts = [
            widening.pairs(line, widening.block(zero, None if self._scales_sums else scale))
            for line, (zero, _), scale in zip(lines, terms, scales, strict=True)
        ]
        for i, row in enumerate(totals):
            upper, lower = lefts[2 * i : 2 * i + 2]
            for j, right in enumerate(rights):
                sums = [0] * 4 if self._scales_sums else row[j]
                for n in range(0, len(right), 2):
                    left = upper[n], lower[n], upper[n + 1], lower[n + 1]
                    sums = hw.mma(instruction, left, right[n : n + 2], sums)
                if self._scales_sums:
                    sums = [row[j][n] + x * scales[2 * i + n // 2] for n, x in enumerate(sums)]
                row[j] = sums
