"""Each plane of a group finishes its results, and gives them to `hw.BoxWriter` a box at a time."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.loaders.boxes import BLOCK_ROWS, Boxes, array_obstacle
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.parts import GroupWriting
from cubelet.ops.matmul.result_boxes import result_box_starts, result_order
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.groups import GroupTile
from cubelet.ops.matmul.tiles.sums import SumRun
from cubelet.ops.records import record

hw = cl.hardware

PLANE_ROWS = 16


class HeldBoxes(NamedTuple):
    """A tile's last boxes wait in registers, and are stored under the next tile's MMAs."""

    first: int  # of those boxes. Box n is stored in step n, when the one before it has long gone.
    corners: tuple[tuple[int, int], ...]  # of each, from that of the plane's first box
    batch_rank: int


class _HeldResults:
    """What a unit holds of the last tile."""

    def __init__(self, holding: HeldBoxes, passage: hw.BoxWriter) -> None:
        words = passage.boxes.layout.bytes // (4 * int(cl.PLANE_DIM))
        self.boxes = [[cl.u32(0)] * words for _ in holding.corners]
        self.batch = tuple(cl.index(0) for _ in range(holding.batch_rank))
        self.top, self.left, self.seat = cl.index(0), cl.index(0), cl.index(0)
        self.end = holding.first + len(holding.corners)
        self.step = cl.i32(self.end)


@record
class GroupBoxWriter:
    """The copy engine stores the boxes. If an output's strides bar that, the plane stores rows.

    If neighbours lie down the columns, as the pixels of a channel do, the group stores those.
    """

    outs: tuple[Any, ...]
    epilogue: Epilogue
    row_bytes: cl.Const[int]
    holding: cl.Const[HeldBoxes | None]

    @classmethod
    def of(
        cls, task: Task, row_bytes: int, holding: HeldBoxes | None = None
    ) -> GroupBoxWriter | None:
        """If it can take the results."""
        if not (row_bytes and (order := result_order(task.outs))):
            return None
        outs = (_boxed(out, row_bytes) if order == "rows" else _Columns(out) for out in task.outs)
        return cls(tuple(outs), Epilogue.of(task), row_bytes, holding)

    @cl.func
    def start(self, groups: int) -> GroupWriting:
        for boxes in [getattr(out, "boxes", out) for out in self.outs]:
            if isinstance(boxes, Boxes) and cl.UNIT_POS == 2 * cl.PLANE_DIM:
                boxes.map.prefetch()
        dtype, planes = self.epilogue.out_dtypes[0], groups * BLOCK_ROWS // PLANE_ROWS
        passage = hw.BoxWriter(dtype, planes, self.row_bytes)
        return _BoxWriting(self, passage, self.holding and _HeldResults(self.holding, passage))


@record
class _BoxWriting:
    """A box's terms are read while the box before it is being finished."""

    writer: GroupBoxWriter
    passage: hw.BoxWriter
    held: _HeldResults | None
    first_terms: Any = None

    def with_first_terms(self, tile: GroupTile, place: TilePlace) -> GroupWriting:
        return replace(self, first_terms=self._terms(tile, place, self._boxes(tile)[0]))

    @cl.func
    def write(self, tile: GroupTile, place: TilePlace) -> None:
        boxes, plane = self._boxes(tile), plane_in_group()
        seat = tile.group * (BLOCK_ROWS // PLANE_ROWS) + plane
        first_top, held = place.row + tile.top + plane * PLANE_ROWS, self.held
        side, outputs = self.passage.boxes.layout.depth, [list[Any]() for _ in self.writer.outs]
        self._flush()
        upcoming = self.first_terms or self._terms(tile, place, boxes[0])
        for n, (block, columns) in enumerate(boxes):
            terms = upcoming
            if n + 1 < len(boxes):
                upcoming = self._terms(tile, place, boxes[n + 1])
            fresh = self.writer.epilogue.finished(place, tile.runs_of(block, columns), terms)
            outputs = [
                (x + values_of(y))[-side // 2 :] for x, y in zip(outputs, fresh, strict=True)
            ]
            top, left = first_top + block * BLOCK_ROWS, place.column + (columns.stop - side)
            if held and n >= len(boxes) - len(held.boxes):
                held.boxes[n - len(boxes)] = [*cl.bitcast(cl.line(outputs[0]), cl.u32)]
                continue
            for out, results in zip(self.writer.outs, outputs, strict=True):
                self._store(out, seat, results, (place.batch, top, left))
        if held:
            held.batch = tuple(map(cl.index, place.batch))
            held.top, held.left, held.seat, held.step = first_top, place.column, seat, cl.i32(0)

    @cl.func
    def resume(self) -> None:
        if self.held and self.held.step < self.held.end:
            self._store_held(self.held, operator.eq)
            self.held.step += 1

    @cl.func
    def _flush(self) -> None:
        if self.held and self.held.step < self.held.end:
            self._store_held(self.held, operator.le)

    @cl.func
    def _store_held(self, held: _HeldResults, is_due: Callable[[Any, int], Any]) -> None:
        """`is_due` compares the step with that of a box."""
        assert self.writer.holding
        first, corners, _ = self.writer.holding
        for n, (row, column) in enumerate(corners):
            if is_due(held.step, first + n):
                values = cl.bitcast(cl.line(held.boxes[n]), self.passage.boxes.layout.dtype)
                at = held.batch, held.top + row, held.left + column
                self._store(self.writer.outs[0], held.seat, [*values], at)

    @cl.func
    def _store(self, out: Any, seat: Any, values: list[Any], at: tuple[Any, Any, Any]) -> None:
        """`at` has the batch, and the box's top and left."""
        box, (batch, top, left) = self.passage.fill(seat, values), at
        if isinstance(out, _Columns):
            group, plane = divmod(seat, BLOCK_ROWS // PLANE_ROWS)
            out.store_boxes(self.passage, group, batch, (top - plane * PLANE_ROWS, left))
        elif hasattr(out, "store_box"):
            out.store_box(self.passage, box, *at)
        else:
            self.passage.store(box, *_destination(out, *at))

    def _boxes(self, tile: GroupTile) -> list[tuple[int, range]]:
        """Each one's block, and those of its columns that the box before it lacks."""
        side, blocks = self.passage.boxes.layout.depth, range(len(tile.blocks))
        ends = [left + side for left in result_box_starts(tile.columns, side)]
        return [(n, range(*pair)) for n in blocks for pair in itertools.pairwise([0, *ends])]

    def _terms(self, tile: GroupTile, place: TilePlace, box: tuple[int, range]) -> list[Any]:
        return [self.writer.epilogue.terms(place, run) for run in tile.places_of(*box)]

    @cl.func
    def finish(self) -> None:
        self._flush()
        self.passage.finish()


@record
class _Columns:
    out: Any

    @cl.func
    def store_boxes(self, passage: hw.BoxWriter, group: Any, batch: Any, corner: Any) -> None:
        """Those that the group has just filled. A plane's lanes take neighbouring rows."""
        layout, planes = passage.boxes.layout, BLOCK_ROWS // PLANE_ROWS
        share = layout.depth // planes
        width = min(share, LINE_BYTES // layout.dtype.itemsize)
        hw.NamedBarrier(1 + group, hw.GROUP_DIM).sync()
        matrix, left = self.out[(*batch, ...)], plane_in_group() * share
        for row in range(
            cl.UNIT_POS_PLANE, min(matrix.shape[0] - corner[0], BLOCK_ROWS), cl.PLANE_DIM
        ):
            box = passage.boxes[group * planes + row // PLANE_ROWS][passage.next_box ^ 1]
            lines = [
                box.at((row % PLANE_ROWS, left + n), width=width)[()]
                for n in range(0, share, width)
            ]
            elements = _row_of(matrix, corner[0] + row)[corner[1] + left :]
            for n, value in enumerate([x for line in lines for x in line]):
                if n < len(elements):
                    elements[n] = value


def _row_of(matrix: Any, row: Any) -> Any:
    return (
        matrix.tensor[(*matrix.outer.digits(row), ...)]
        if isinstance(matrix, Folded)
        else matrix[row]
    )


def _boxed(out: Any, row_bytes: int) -> Any:
    if hasattr(out, "stored_in_boxes"):
        return out.stored_in_boxes(PLANE_ROWS, row_bytes)
    is_barred = not isinstance(out, cl.Array) or array_obstacle(out)
    # The copy engine would write on to the end of a row's last line.
    is_barred = is_barred or out.shape[-1] * out.dtype.itemsize % LINE_BYTES
    return out if is_barred else Boxes.of(out, PLANE_ROWS, row_bytes)


def plane_in_group() -> Any:
    return cl.PLANE_POS % (BLOCK_ROWS // PLANE_ROWS)


def values_of(runs: list[SumRun]) -> list[Any]:
    return [value for run in runs for value in run.values]


def _destination(out: Any, batch: tuple[Any, ...], top: Any, left: Any) -> tuple[Any, Any]:
    """What `hw.BoxWriter` stores to, and the box's corner there."""
    if isinstance(out, Boxes):
        return out.map, out.corner(batch, top, left)
    if isinstance(out, Folded):
        out = out.lines(LINE_BYTES // out.dtype.itemsize).store
    return out, (*batch, top, left)
