"""Each plane of a group finishes its results, and gives them to `hw.BoxWriter` a box at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.loaders.boxes import (
    BLOCK_ROWS,
    Boxes,
    array_obstacle,
    result_order,
)
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.parts import GroupWriting
from cubelet.ops.matmul.schedule import Place
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.groups import GroupTile
from cubelet.ops.matmul.tiles.sums import Run
from cubelet.ops.records import record

hw = cl.hardware

PLANE_ROWS = 16


@record
class GroupBoxWriter:
    """The copy engine stores the boxes. If an output's strides bar that, the plane stores rows.

    If neighbours lie down the columns, as the pixels of a channel do, the group stores those.
    """

    outs: tuple[Any, ...]
    epilogue: Epilogue
    row_bytes: cl.Const[int]

    @classmethod
    def of(cls, task: Task, row_bytes: int) -> GroupBoxWriter | None:
        """If it can take the results."""
        if not (row_bytes and (order := result_order(task.outs))):
            return None
        outs = (_boxed(out, row_bytes) if order == "rows" else _Columns(out) for out in task.outs)
        return cls(tuple(outs), Epilogue.of(task), row_bytes)

    @cl.func
    def start(self, groups: int) -> GroupWriting:
        for boxes in [getattr(out, "boxes", out) for out in self.outs]:
            if isinstance(boxes, Boxes) and cl.UNIT_POS == 2 * cl.PLANE_DIM:
                boxes.map.prefetch()
        dtype, planes = self.epilogue.out_dtypes[0], groups * BLOCK_ROWS // PLANE_ROWS
        return _BoxWriting(self, hw.BoxWriter(dtype, planes, self.row_bytes))


@record
class _BoxWriting:
    """A box's terms are read while the box before it is being finished."""

    writer: GroupBoxWriter
    passage: hw.BoxWriter
    first_terms: Any = None

    def primed(self, tile: GroupTile, place: Place) -> GroupWriting:
        return replace(self, first_terms=self._terms(tile, place, self._boxes(tile)[0]))

    @cl.func
    def write(self, tile: GroupTile, place: Place) -> None:
        boxes, plane = self._boxes(tile), plane_in_group()
        seat = tile.group * (BLOCK_ROWS // PLANE_ROWS) + plane
        upcoming = self.first_terms or self._terms(tile, place, boxes[0])
        for n, (block, columns) in enumerate(boxes):
            terms = upcoming
            if n + 1 < len(boxes):
                upcoming = self._terms(tile, place, boxes[n + 1])
            outputs = self.writer.epilogue.finished(place, tile.runs_of(block, columns), terms)
            top = place.row + tile.top + block * BLOCK_ROWS + plane * PLANE_ROWS
            for out, results in zip(self.writer.outs, outputs, strict=True):
                box, left = (
                    self.passage.fill(seat, values_of(results)),
                    place.column + columns.start,
                )
                if isinstance(out, _Columns):
                    corner = top - plane * PLANE_ROWS, left
                    out.store_boxes(self.passage, tile.group, place.batch, corner)
                elif hasattr(out, "store_box"):
                    out.store_box(self.passage, box, place.batch, top, left)
                else:
                    self.passage.store(box, *_destination(out, place.batch, top, left))

    def _boxes(self, tile: GroupTile) -> list[tuple[int, range]]:
        side, blocks = self.passage.boxes.layout.depth, range(len(tile.blocks))
        return [
            (n, range(left, left + side)) for n in blocks for left in range(0, tile.columns, side)
        ]

    def _terms(self, tile: GroupTile, place: Place, box: tuple[int, range]) -> list[Any]:
        return [self.writer.epilogue.terms(place, run) for run in tile.places_of(*box)]

    def finish(self) -> None:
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


def values_of(runs: list[Run]) -> list[Any]:
    return [value for run in runs for value in run.values]


def _destination(out: Any, batch: tuple[Any, ...], top: Any, left: Any) -> tuple[Any, Any]:
    """What `hw.BoxWriter` stores to, and the box's corner there."""
    if isinstance(out, Boxes):
        return out.map, out.corner(batch, top, left)
    if isinstance(out, Folded):
        out = out.lines(LINE_BYTES // out.dtype.itemsize).store
    return out, (*batch, top, left)
