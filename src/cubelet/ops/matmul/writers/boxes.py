"""Each plane of a group finishes its results, and gives them to `hw.BoxWriter` a box at a time."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.loaders.boxes import BLOCK_ROWS, Boxes, array_obstacle, box_side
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
    """The copy engine stores the boxes. If an output's strides bar that, the plane stores rows."""

    outs: tuple[Any, ...]
    epilogue: Epilogue

    @staticmethod
    def takes(task: Task, columns: int) -> bool:
        dtype = task.outs[0].dtype
        are_alike = all(out.dtype is dtype and _has_rows(out) for out in task.outs)
        return are_alike and dtype.itemsize in (2, 4) and columns % box_side(dtype) == 0

    @classmethod
    def of(cls, task: Task) -> GroupBoxWriter:
        return cls(tuple(map(_boxed, task.outs)), Epilogue.of(task))

    def start(self, groups: int) -> GroupWriting:
        dtype, planes = self.epilogue.out_dtypes[0], groups * BLOCK_ROWS // PLANE_ROWS
        return _BoxWriting(self, hw.BoxWriter(dtype, planes))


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
            outputs = self.writer.epilogue.finished(tile.runs_of(block, columns), terms)
            top = place.row + tile.top + block * BLOCK_ROWS + plane * PLANE_ROWS
            for out, results in zip(self.writer.outs, outputs, strict=True):
                box, left = (
                    self.passage.fill(seat, values_of(results)),
                    place.column + columns.start,
                )
                if hasattr(out, "store_box"):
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


def _boxed(out: Any) -> Any:
    if hasattr(out, "stored_in_boxes"):
        return out.stored_in_boxes(PLANE_ROWS)
    is_barred = not isinstance(out, cl.Array) or array_obstacle(out)
    # The copy engine would write on to the end of a row's last line.
    is_barred = is_barred or out.shape[-1] * out.dtype.itemsize % LINE_BYTES
    return out if is_barred else Boxes.of(out, PLANE_ROWS)


def _has_rows(out: Any) -> bool:
    if not isinstance(out, cl.Array):
        return bool(out.line_width(LINE_BYTES) * out.dtype.itemsize == LINE_BYTES)
    return bool(out.strides[-1] == 1)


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
