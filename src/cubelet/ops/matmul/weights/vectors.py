"""Narrow weights by a few vectors, straight from memory to a plane's instruction (`mma.sync`).

A unit reads a line of neighbours along K. An instruction would give it other places in K, but a sum
does not mind their order, so the unit reads the same neighbours of the vectors.

With fewer vectors than an instruction has columns, K is *folded*: neighbouring quads read on along
one row of weights, and neighbouring columns along one vector. Only the sums where the two have the
same stretch of K are kept. A plane then reads long runs of memory, at no more instructions.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.codings import Blocks
from cubelet.ops.matmul.parts import Scheduler
from cubelet.ops.matmul.pipelines.direct import each_place, prefetch_rows
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.ahead import QUAD, shuffled
from cubelet.ops.matmul.tiles.sums import SplitKTile
from cubelet.ops.matmul.weights.widening import Widening
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.records import record

hw = cl.hardware

_QUADS = 8  # of a plane
_LINE_WORDS = 4


@record
class FewVectorsPipeline:
    """Planes split a tile's rows into bands, and its K into parts whose sums they then add."""

    weights: Any  # in words, as are the vectors
    vectors: Any
    blocks: Blocks
    types: tuple[cl.DType, cl.DType]  # of their elements
    shape: cl.Const[tuple[int, ...]]  # of a stage
    planes: cl.Const[tuple[int, int]]  # bands and parts
    folds: cl.Const[int]

    @property
    def _line_depth(self) -> int:
        return 4 * _LINE_WORDS * self.types[0].lanes

    @property
    def _scales_sums(self) -> bool:
        """If a quad's lines lie in several blocks, each weight is scaled instead."""
        return self.blocks.scales is not None and self.blocks.depth % (QUAD * self._line_depth) == 0

    @cl.func
    def run(self, schedule: Scheduler, writer: Writer) -> None:
        tile = SplitKTile(self.planes[1] * self.folds, (self.shape[0], self.shape[1]), cl.f32)
        compute = partial(self._compute, Widening(*self.types), tile, writer)
        each_place(schedule, self._prefetch, compute)

    def _prefetch(self, place: TilePlace) -> None:
        prefetch_rows(self.weights, place, self.shape[0], 1 / self.types[0].lanes)
        self.blocks.prefetch(place, place.row, self.shape[0], cl.UNIT_POS, int(cl.CUBE_DIM))

    @cl.func
    def _compute(
        self, widening: Widening, tile: SplitKTile, writer: Writer, place: TilePlace
    ) -> None:
        (rows, columns, depth), (bands, parts) = self.shape, self.planes
        band, part = divmod(cl.PLANE_POS, parts)
        top, share = band * (rows // bands), depth // parts
        own_rows, own_vectors = self._own(top, rows // bands), self._own(place.column, columns)
        totals = [[[cl.f32(0)] * 4 for _ in own_vectors] for _ in own_rows[::2]]
        ready = writer.with_first_terms(tile, place)
        weight_rows = [place.row + row for row in own_rows]
        steps = range(0, share, self.folds * QUAD * self._line_depth)

        def read(first: Any) -> list[Any]:
            lines = [self._lines(place, weight_rows, first + k) for k in steps]
            others = [self._others(place, weight_rows, own_vectors, first + k) for k in steps]
            return [(step, *other) for step, other in zip(lines, others, strict=True)]

        # Without the loop's edge between them, ptxas would put each load just before its use.
        stage = read(start := place.first_k + part * share)
        for following in range(start + depth, place.end_k + depth, depth):
            for step in stage:
                self._add(widening, totals, *step)
            if following < place.end_k:
                stage = read(following)
        self._keep(tile, totals, own_rows, part)
        ready.write(tile, place)

    def _own(self, first: Any, count: int) -> list[Any]:
        """This unit's, among so many rows or vectors."""
        own = cl.UNIT_POS_PLANE // (QUAD * self.folds)
        return [first + row + own for row in range(0, count, _QUADS // self.folds)]

    def _line(self, k: Any) -> Any:
        """This unit's, in the step at `k`."""
        return cl.maximum(k, 0) // self._line_depth + cl.UNIT_POS_PLANE % (QUAD * self.folds)

    def _lines(self, place: TilePlace, rows: list[Any], k: Any) -> list[Any]:
        lines = self.weights[(*place.batch, ...)].lines(_LINE_WORDS)
        return [lines[cl.minimum(row, lines.shape[0] - 1)].get(self._line(k)) for row in rows]

    def _others(self, place: TilePlace, rows: list[Any], own: list[Any], k: Any) -> tuple[Any, Any]:
        """The zero point and scale of each of those lines, and the words of each vector."""
        line, count = self._line(k), 2 * self.types[0].lanes
        vectors = self.vectors[(*place.batch, ...)].lines(_LINE_WORDS)
        if self._scales_sums and len(rows) >= QUAD:  # a quad's units share the reading
            rows = [row + cl.UNIT_POS % QUAD * (_QUADS // self.folds) for row in rows[::QUAD]]
        return (
            [self.blocks.read(place.batch, row, line * self._line_depth) for row in rows],
            [[x for n in range(count) for x in vectors.get((j, line * count + n))] for j in own],
        )

    def _add(
        self, widening: Widening, totals: Any, lines: list[Any], terms: Any, vectors: Any
    ) -> None:
        if len(terms) < len(lines):
            lanes = [cl.UNIT_POS_PLANE // QUAD * QUAD + seat for seat in range(QUAD)]
            terms = [shuffled(pair, lane) for pair in terms for lane in lanes]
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

    @cl.func
    def _keep(self, tile: SplitKTile, totals: Any, rows: list[Any], part: Any) -> None:
        quad, seat = divmod(cl.UNIT_POS_PLANE, QUAD)
        for side in cl.unroll(range(2)):
            vector, fold = divmod(2 * seat + side, self.folds)
            if fold == quad % self.folds:
                for n, row in enumerate(rows):
                    for j, sums in enumerate(totals[n // 2]):
                        at = row, j * _QUADS + vector, part * self.folds + fold
                        tile.partial[at] = sums[n % 2 * 2 + side]
