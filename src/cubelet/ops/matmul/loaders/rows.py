"""One plane reads along a K-major matrix's rows, and decodes quantised values in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.codings import Coding, Scales, block_of
from cubelet.ops.matmul.implicit import Implicit
from cubelet.ops.quantisation.elements import decode
from cubelet.ops.records import record


@record
class RowLoader:
    """In a step each unit reads so many `loads`, and neighbouring units read neighbours."""

    operand: Any
    loads: cl.Const[int]
    scales: Scales | None
    zeros: Scales | None
    k: int | None  # if the values are quantised
    batch: tuple[Any, ...] = ()

    @classmethod
    def of(cls, operand: Any, coding: Coding | None, loads: int) -> RowLoader:
        scales, zeros = Scales.of(coding, in_loop=True), Scales.zeros_of(coding)
        is_decoded = coding and (scales or zeros or operand.dtype.lanes > 1)
        k = coding.sizes[1] if coding and is_decoded else None
        return cls(lists.as_argument(operand), loads, scales, zeros, k)

    def at(self, batch: tuple[Any, ...]) -> RowLoader:
        """For one matrix, which is what the methods that load take."""
        return replace(self, operand=self.operand[(*batch, ...)], batch=batch)

    @property
    def step(self) -> int:
        """Along K."""
        return self.loads * int(cl.CUBE_DIM) * self._lanes

    @property
    def _lanes(self) -> int:
        return int(self.operand.dtype.lanes)

    def places(self, first_k: Any, step: Any) -> list[Any]:
        """Along K, of the values that a `reader` gives."""
        lanes = range(self._lanes)
        return [at * len(lanes) + n for at in self._elements(first_k, step) for n in lanes]

    def prefetch(self, first_k: Any, row: Any, step: Any) -> None:
        self.operand.prefetch((row, first_k // self._lanes + step * (self.step // self._lanes)))

    def reader(self, row: Any) -> Callable[[Any, Any], Iterator[Any]]:
        """Gives this unit's values in a step. Past K they are 0, and past the last row its own."""
        row = cl.minimum(row, self.operand.shape[0] - 1)
        return partial(self._values, run_along(self.operand, 1, row), row)

    def _values(self, get: Any, row: Any, first_k: Any, step: Any) -> Iterator[Any]:
        """Each is made when it is asked for, which keeps few in registers."""
        places = iter(self.places(first_k, step))
        for load, element in enumerate(map(get, self._elements(first_k, step))):
            if self.k is None:
                yield element
                continue
            for value, k in zip(decode(cl.line(element)), places, strict=False):
                where = row, first_k + step * self.step, load, k
                if self.zeros is not None:
                    value -= self._of_block(self.zeros, *where)
                if self.scales is not None:
                    value *= self._of_block(self.scales, *where)
                yield cl.select(k < self.k, value, 0)

    def _elements(self, first_k: Any, step: Any) -> list[Any]:
        first = first_k // self._lanes + step * (self.step // self._lanes) + cl.UNIT_POS
        return [first + load * int(cl.CUBE_DIM) for load in range(self.loads)]

    def _of_block(self, grid: Scales, row: Any, step_k: Any, load: int, k: Any) -> Any:
        """One number serves all units if no block ends within a load."""
        (rows, depth), span = grid.block, self.step // self.loads
        block = k // depth if depth % span else block_of(step_k, self.step, load * span, depth)
        return grid.value(grid.grid.nearest((*self.batch, row // rows, block)))


def run_along(matrix: Any, axis: int, place: Any) -> Callable[[Any], Any]:
    """`get` along that axis. The `place` on the other axis is in bounds, so it is not tested."""
    if isinstance(matrix, Implicit):
        return lambda n: matrix.get((place, n) if axis else (n, place))
    return (matrix[place] if axis else matrix[:, place]).get  # type: ignore[no-any-return]
