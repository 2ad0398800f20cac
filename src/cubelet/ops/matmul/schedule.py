"""Level 1, the schedule: which cube computes which tile of the result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul.problem import Problem

_BAND_TILES = 16


class Place(NamedTuple):
    """Where a tile starts in the result."""

    batch: tuple[Any, ...]
    row: Any
    column: Any


@dataclass(frozen=True)
class Schedule:
    """Clusters take tiles in turn, and the cubes of one take tiles that lie above each other.

    Tiles are numbered down the columns of a band of rows, so that those in flight together share
    their operands in the cache.
    """

    batch_shape: tuple[int, ...]
    rows: int  # of clusters' tiles
    columns: int
    tile_shape: cl.Const[tuple[int, int]]

    @classmethod
    def of(cls, problem: Problem, tile_shape: tuple[int, int], cluster_dim: int = 1) -> Schedule:
        m, n, _ = problem.sizes
        rows, columns = -(-m // (tile_shape[0] * cluster_dim)), -(-n // tile_shape[1])
        return cls(problem.batch_shape, rows, columns, tile_shape)

    @property
    def count(self) -> int:
        return math.prod(self.batch_shape) * self.rows * self.columns

    @cl.func
    def numbers(self) -> Any:
        """Of this cube's tiles."""
        return range(cl.CUBE_POS_X // cl.CLUSTER_DIM, self.count, cl.CUBE_COUNT_X // cl.CLUSTER_DIM)

    def place(self, number: Any) -> Place:
        batch = []
        if self.batch_shape:
            rest, number = divmod(number, self.rows * self.columns)
            for extent in reversed(self.batch_shape):
                rest, position = divmod(rest, extent)
                batch.append(position)
        band_rows = _BAND_TILES // cl.CLUSTER_DIM
        band, within = divmod(number, band_rows * self.columns)
        column, row = divmod(within, cl.minimum(band_rows, self.rows - band * band_rows))
        row = (band * band_rows + row) * cl.CLUSTER_DIM + cl.CUBE_POS_CLUSTER
        return Place(tuple(reversed(batch)), row * self.tile_shape[0], column * self.tile_shape[1])


@dataclass(frozen=True)
class BlockSchedule(Schedule):
    """A schedule whose tiles are sized at run time, so that they can divide the work evenly."""

    tile_shape: tuple[int, int]
