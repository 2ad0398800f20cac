"""How a tile hands its finished sums to a writer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import cubelet as cl

_SUMS_AT_ONCE = 32  # the epilogue's loads for these are in flight together


class SumRun(NamedTuple):
    """Neighbours along a row, counted from the corner of the cube's tile."""

    row: Any
    column: Any
    values: list[Any]


Visitor: TypeAlias = Callable[[list[SumRun]], None]


class Tile(Protocol):
    def visit(self, visitor: Visitor, width: int) -> None:
        """Gives all this unit's sums, in aligned runs of one length that divides `width`."""


class TileInRegisters(ABC):
    @abstractmethod
    def runs(self) -> list[SumRun]: ...

    @cl.func
    def visit(self, visitor: Visitor, width: int) -> None:
        runs = [
            SumRun(row, column + first, values[first : first + width])
            for row, column, values in self.runs()
            for first in range(0, len(values), width)
        ]
        count = _SUMS_AT_ONCE // len(runs[0].values)
        for first in cl.unroll(range(0, len(runs), count)):
            visitor(runs[first : first + count])


class SplitKTile:
    """For units that split K between them. They fill `partial`, which is then added up in order."""

    def __init__(self, parts: int, shape: tuple[int, int], dtype: cl.DType) -> None:
        self.partial = cl.shared((*shape, parts | 1), dtype)[..., :parts]  # odd, for the banks

    @staticmethod
    def shared_bytes(parts: int, shape: tuple[int, int], dtype: cl.DType) -> int:
        return shape[0] * shape[1] * (parts | 1) * dtype.itemsize

    def only_run(self) -> SumRun | None:
        """Where this unit's sum will be, unless it has several."""
        rows, columns, _ = self.partial.shape
        if rows * columns > int(cl.CUBE_DIM):
            return None
        row, column = divmod(cl.UNIT_POS % (rows * columns), columns)
        return SumRun(row, column, [None])

    @cl.func
    def visit(self, visitor: Visitor, width: int) -> None:
        rows, columns, parts = self.partial.shape
        cl.sync_cube()
        for position in range(cl.UNIT_POS, rows * columns, cl.CUBE_DIM):
            row, column = divmod(position, columns)
            total = self.partial[row, column, 0]
            for part in range(1, parts):
                total += self.partial[row, column, part]
            visitor([SumRun(row, column, [total])])
        cl.sync_cube()
