"""Units read lines, as wide as the operand's strides allow."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.implicit import Implicit, Indexed
from cubelet.ops.matmul.lists import is_k_major
from cubelet.ops.matmul.loaders.stages import Sharing
from cubelet.ops.records import record

hw = cl.hardware


class UnitLines(NamedTuple):
    """A unit's lines in the operand's own order: from `start`, each pairing of the `steps`."""

    start: tuple[Any, Any]  # the second counts lines
    steps: tuple[range, range]
    seat: Any  # among the units that have the same rows
    seats: int

    @property
    def outers(self) -> list[Any]:
        return [self.start[0] + step for step in self.steps[0]]

    @property
    def inners(self) -> list[Any]:
        return [self.start[1] + step for step in self.steps[1]]

    def places(self, stage: hw.SharedTile, width: int) -> list[Any]:
        """Views of its lines in a stage that keeps the operand's order."""
        return [stage.line(width, self.start, steps) for steps in itertools.product(*self.steps)]


def _as_words(matrices: cl.Array) -> cl.Array:
    return matrices.view(cl.u32)


def _split(position: Any, count: int, size: int) -> Any:
    """`divmod` of a position below `count`. If that is one team, it stays plain neighbours."""
    return (0, position) if count == size else divmod(position, size)


@record
class LineLoader:
    operand: Any  # with the axis of nearer neighbours last
    dtype: cl.DType
    is_k_major: cl.Const[bool]
    width: cl.Const[int]
    layout: cl.Const[hw.SharedLayout]
    sharing: cl.Const[Sharing]
    is_masked: cl.Const[bool]  # in every stage, and not just the last
    lanes: cl.Const[int] = 1  # how much of K an element holds

    @classmethod
    def of(
        cls,
        operand: Any,
        layout: hw.SharedLayout,
        sharing: Sharing,
        most: int,
        as_words: bool = True,
    ) -> LineLoader:
        """`most` limits a line's width. A unit would have to wait for a word to take it apart."""
        k_major, dtype, arrays = is_k_major(operand), operand.dtype, lists.members(operand)
        stored, target = operand if k_major else lists.transposed(operand), arrays[0].device.target
        band = layout.rows // sharing.teams(target.plane_dim)
        share = layout.rows * layout.depth // sharing.units
        width = lists.line_width(stored, min(most, share, layout.depth if k_major else band))
        has_words = dtype.itemsize < 4 <= width * dtype.itemsize and dtype is not cl.bool_
        if as_words and has_words and all(x.size for x in arrays):
            stored = lists.map_members(stored, _as_words)
        # Where planes are vector registers, clamped rows would make each load a gather.
        is_short = min([x.shape[-1] for x in arrays]) < layout.depth
        is_masked = is_short or target.vector_bytes > 0 or isinstance(operand, Implicit)
        return cls(lists.as_argument(stored), dtype, k_major, width, layout, sharing, is_masked)

    def share(self) -> UnitLines:
        (rows, depth, *_), (kind, units) = self.layout, self.sharing
        teams = self.sharing.teams(int(cl.PLANE_DIM))
        rows, units = rows // teams, units // teams
        _, unit = _split(cl.UNIT_POS, int(cl.CUBE_DIM), self.sharing.units)
        team, unit = _split(unit, self.sharing.units, units)
        top = team * rows
        if self.is_k_major:
            first_outer, outer, first_inner, inner = top, rows, 0, depth // self.width
        else:
            first_outer, outer, first_inner, inner = 0, depth, top // self.width, rows // self.width
        across = min(inner, units)
        down, (level, along) = units // across, _split(unit, units, across)
        start, step = (level * (outer // down), 1) if kind == "strided" else (level, down)
        return UnitLines(
            (first_outer + start, first_inner + along),
            (range(0, outer // down * step, step), range(0, inner, across)),
            *((along, across) if self.is_k_major else (level, down)),
        )

    def reader(self, batch: tuple[Any, ...], first_row: Any) -> LineReader:
        count = self.width * self.dtype.itemsize // self.operand.dtype.itemsize
        return LineReader(self, self.operand[(*batch, ...)].lines(count), first_row)

    def unpacked(self, lines: list[list[Any]]) -> list[list[Any]]:
        if self.operand.dtype is self.dtype:
            return lines
        return [[cl.bitcast(words, self.dtype) for words in row] for row in lines]

    def write(self, stage: hw.SharedTile, lines: list[list[Any]]) -> None:
        share, lines = self.share(), self.unpacked(lines)
        if self.layout.is_k_major == self.is_k_major:
            places = share.places(stage, self.width)
            for place, line in zip(places, itertools.chain(*lines), strict=True):
                place[()] = line
            return
        # To turn the operand over, a unit makes lines from its neighbouring rows.
        count = min(len(lines), 4) if self.sharing.kind == "strided" else 1
        for first in range(0, len(lines), count):
            for n, inner in enumerate(share.inners):
                for lane in range(self.width):
                    place = inner * self.width + lane, share.outers[first] // count
                    stage.line(count, place)[()] = cl.line(
                        row[n][lane] for row in lines[first : first + count]
                    )


@record
class LineReader:
    """A unit's share of each stage of one tile.

    Reads past the edge repeat the last row, so only the last stage of K needs any test.
    """

    loader: LineLoader
    lines: Any
    first_row: Any

    def read(self, k: Any, is_last: bool = False) -> list[list[Any]]:
        if is_last or self.loader.is_masked:
            return [list(map(self.lines.get, row)) for row in self._indices(k, clamps=False)]
        return [[self.lines[index] for index in row] for row in self._indices(k, clamps=True)]

    def copy(self, stage: hw.SharedTile, k: Any, where: Any = None) -> None:
        """Starts to copy a whole stage if `where` holds, or with None any stage."""
        places, source = self.loader.share().places(stage, self.loader.width), self.lines
        where = None if isinstance(source, Indexed) else where  # any of its stages may need zeros
        indices = [index for row in self._indices(k, clamps=False) for index in row]
        if isinstance(source, Indexed):
            source, indices = source.tensor, list(map(source.locate, indices))
        axis = 0 if self.loader.is_k_major else 1
        for place, index in zip(places, indices, strict=True):
            # Copies that repeat the last row would wait for each other.
            is_wanted = None if where is None else where & (index[axis] < source.shape[axis])
            hw.copy_async(place, (), source, index, where=is_wanted)

    def _indices(self, k: Any, clamps: bool) -> list[list[tuple[Any, Any]]]:
        share, width = self.loader.share(), self.loader.width
        is_k_major, k = self.loader.is_k_major, k // self.loader.lanes
        first_outer, first_inner = (self.first_row, k) if is_k_major else (k, self.first_row)
        outers = [first_outer + outer for outer in share.outers]
        inners = [first_inner // width + inner for inner in share.inners]
        if clamps and is_k_major:
            outers = [cl.minimum(outer, self.lines.shape[0] - 1) for outer in outers]
        elif clamps:
            inners = [cl.minimum(inner, self.lines.shape[1] - 1) for inner in inners]
        return [[(outer, inner) for inner in inners] for outer in outers]
