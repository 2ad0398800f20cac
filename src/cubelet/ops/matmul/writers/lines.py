"""Each unit stores its own results, so this takes any tile, type and strides."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.folded import Folded
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.sums import SplitKTile, SumRun, Tile, TileInRegisters
from cubelet.ops.matmul.writers import Writer
from cubelet.ops.records import record


@record
class LineWriter(Writer):
    outs: tuple[Any, ...]
    epilogue: Epilogue
    width: cl.Const[int]
    terms: Any = None  # of this unit's only run, if they were read early

    @classmethod
    def of(cls, task: Task, widest_run: int = 4) -> LineWriter:
        most = 1 if task.target.vector_bytes else widest_run
        width = min([lists.line_width(out, most) for out in task.outs])
        return cls(tuple(map(lists.as_argument, task.outs)), Epilogue.of(task), width)

    def prefetch(self, tile: TileInRegisters, place: TilePlace) -> None:
        for out in self.outs:
            matrix = out[(*place.batch, ...)]
            for row, column, _ in tile.runs():
                matrix.prefetch((place.row + row, place.column + column))

    def with_first_terms(self, tile: Tile, place: TilePlace) -> Writer:
        run = tile.only_run() if isinstance(tile, SplitKTile) else None
        return self if run is None else replace(self, terms=[self.epilogue.terms(place, run)])

    @cl.func
    def write(self, tile: Tile, place: TilePlace) -> None:
        terms = self.epilogue.c, self.epilogue.bias, *self.epilogue.arguments
        if self.terms and any(term is not None for term in terms):
            cl.sync_storage()  # spare units have read terms too, which may be written in place
        tile.visit(partial(self.write_runs, place), self.width)

    @cl.func
    def write_runs(self, place: TilePlace, runs: list[SumRun]) -> None:
        terms = self.terms or [self.epilogue.terms(place, run) for run in runs]
        for out, results in zip(self.outs, self.epilogue.finished(place, runs, terms), strict=True):
            store_runs(out[(*place.batch, ...)], place, results)


@cl.func
def store_runs(matrix: Any, place: TilePlace, runs: list[SumRun]) -> None:
    width = len(runs[0].values)
    if isinstance(matrix, Folded):
        for row, column, values in runs:
            at = place.row + row, (place.column + column) // width
            matrix.lines(width).store(at, cl.line(values))
        return
    corner = matrix.lines(width)[place.row :, place.column // width :]
    for row, column, values in runs:
        if (row < corner.shape[0]) & (column // width < corner.shape[1]):
            corner[row, column // width] = cl.line(values)
