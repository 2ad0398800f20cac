"""One plane reads along a K-major matrix's rows, and decodes quantised values in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.codings import Coding, Scales, block_of
from cubelet.ops.matmul.implicit import Implicit
from cubelet.ops.quantisation.elements import decode
from cubelet.ops.records import record

_NIBBLE_GAINS = 2.0**28, 2.0**4


@record
class RowLoader:
    """In a step along K each unit reads so many `loads`, and neighbouring units read neighbours."""

    operand: Any
    loads: cl.Const[int]
    scales: Scales | None
    zeros: Scales | None
    is_raised: cl.Const[bool] = False  # each value is too large by its `gain`, which saves a shift
    batch: tuple[Any, ...] = ()

    @classmethod
    def of(cls, operand: Any, coding: Coding | None, loads: int) -> RowLoader:
        blocks = Scales.of(coding, in_loop=True), Scales.zeros_of(coding)
        return cls(lists.as_argument(operand), loads, *blocks)

    def raised(self, span: int) -> RowLoader:
        """If its values are signed nibbles, and those that a plane loads together share a scale."""
        is_shared = not self.scales or self.scales.block[1] % (2 * span) == 0
        is_apt = self.operand.dtype is cl.i4x2 and not self.zeros and is_shared
        return replace(self, is_raised=is_apt)

    def gain(self, n: int) -> float:
        """Of this unit's value n."""
        return _NIBBLE_GAINS[n % 2]

    def at(self, batch: tuple[Any, ...]) -> RowLoader:
        """For one matrix, which is what the methods that load take."""
        return replace(self, operand=self.operand[(*batch, ...)], batch=batch)

    @property
    def lanes(self) -> int:
        return int(self.operand.dtype.lanes)

    @property
    def count(self) -> int:
        """Of a unit's values in a step."""
        return self.loads * self.lanes

    @property
    def step(self) -> int:
        return self.count * int(cl.CUBE_DIM)

    @property
    def sharers(self) -> int:
        """How many of those values, one after another, have the same scale."""
        depth = self.scales.block[1] if self.scales else 0
        return max(math.gcd(depth, self.step) // self.span * self.lanes, 1)

    @property
    def span(self) -> int:
        """Along K, of one load by all units."""
        return self.lanes * int(cl.CUBE_DIM)

    def element(self, first_k: Any, step: Any, load: int) -> Any:
        return first_k // self.lanes + (step * self.loads + load) * cl.CUBE_DIM + cl.UNIT_POS

    def k(self, first_k: Any, step: Any, n: int) -> Any:
        """Of this unit's value n."""
        return self.element(first_k, step, n // self.lanes) * self.lanes + n % self.lanes

    def prefetch(self, first_k: Any, row: Any, step: Any, steps: int) -> None:
        first = first_k // self.lanes + step * (self.step // self.lanes)
        self.operand.prefetch((row, first + cl.UNIT_POS * (steps * self.loads)))


class RowReader:
    """Of one row, from `first_k` on. Past the last row, it reads that one again."""

    def __init__(self, loader: RowLoader, row: Any, first_k: Any) -> None:
        self._loader, self._first_k = loader, first_k
        self._row = cl.minimum(row, loader.operand.shape[0] - 1)

    def values(self, step: Any, is_whole: bool) -> Iterator[Any]:
        """Not yet scaled, and finite past K. Each is made when asked for, to spare registers."""
        loader = self._loader
        get = run_along(loader.operand, 1, self._row, is_whole)
        for load in range(loader.loads):
            element = get(loader.element(self._first_k, step, load))
            is_coded = loader.scales or loader.zeros or loader.lanes > 1
            for n, value in enumerate(_decoded(element, loader) if is_coded else [element]):
                zero = self._of_block(loader.zeros, step, load * loader.lanes + n)
                yield value if zero is None else value - zero

    def scale(self, step: Any, n: int) -> Any:
        """Of value n, or None."""
        return self._of_block(self._loader.scales, step, n)

    def _of_block(self, blocks: Scales | None, step: Any, n: int) -> Any:
        if blocks is None:
            return None
        loader, (rows, depth) = self._loader, blocks.block
        if depth % loader.span:
            block = loader.k(self._first_k, step, n) // depth
        else:  # one number serves all units
            step_k, offset = self._first_k + step * loader.step, n // loader.lanes * loader.span
            block = block_of(step_k, loader.step, offset, depth)
        return blocks.value(blocks.grid.nearest((*loader.batch, self._row // rows, block)))


def run_along(matrix: Any, axis: int, place: Any, is_inside: bool = False) -> Callable[[Any], Any]:
    """`get` along that axis. The `place` on the other axis is in bounds, so it is not tested."""
    if isinstance(matrix, Implicit):
        return lambda n: matrix.get((place, n) if axis else (n, place))
    run = matrix[place] if axis else matrix[:, place]
    return run.__getitem__ if is_inside else run.get  # type: ignore[no-any-return]


def _decoded(element: Any, loader: RowLoader) -> Any:
    """A CPU converts integers as fast as it adds, and shifts take no registers for constants."""
    part = element.dtype.part
    if not part.is_integer:
        return decode(cl.line(element))
    byte = cl.i32(cl.bitcast(element, cl.i8 if part.is_signed else cl.u8))
    if part.bits == 8:
        return [cl.f32(byte)]
    if loader.is_raised:
        return [cl.f32(byte << 28), cl.f32(byte & -16)]
    return [cl.f32(byte << 28 >> 28 if part.is_signed else byte & 15), cl.f32(byte >> 4)]
