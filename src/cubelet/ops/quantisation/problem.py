"""A call's arrays, with as few axes as their strides and blocks allow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops.quantisation.quantised import Shape


@dataclass(frozen=True)
class Problem:
    floats: cl.Array  # what is quantised, or what dequantising writes
    values: cl.Array
    scales: Any  # None for values that are only widened
    zeros: Any  # or None
    block: Shape

    @classmethod
    def of(cls, floats: Any, values: cl.Array, scales: Any, zeros: Any, block: Shape) -> Problem:
        floats = cl.view(floats)
        if not block:
            zeros = None if zeros is None else zeros[None]
            return cls(floats[None], values[None], scales[None], zeros, (1,))
        problem = cls(floats, values, scales, zeros, tuple(map(min, block, floats.shape)))
        for axis in reversed(range(len(block) - 1)):
            problem = problem._merged(axis) or problem
        return problem

    @property
    def arrays(self) -> tuple[Any, Any, Any, Any]:
        return self.floats, self.values, self.scales, self.zeros

    @property
    def splits_bytes(self) -> bool:
        """Whether a row or a block ends in the middle of a byte."""
        return any(n % self.values.dtype.lanes for n in (self.floats.shape[-1], self.block[-1]))

    def _merged(self, axis: int) -> Problem | None:
        """With `axis` and the next as one, if that leaves every block as it is."""
        (outer, inner), (tall, wide) = (x[axis : axis + 2] for x in (self.floats.shape, self.block))
        keeps_blocks = outer == 1 or wide == inner or (tall == 1 and inner % wide == 0)
        is_padded = axis + 2 == len(self.block) and inner % self.values.dtype.lanes
        if not keeps_blocks or is_padded:
            return None
        try:
            floats, values, scales, zeros = (
                x if x is None else x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])
                for x in self.arrays
            )
        except cl.ArgumentError:  # the strides forbid it
            return None
        block = *self.block[:axis], tall * wide, *self.block[axis + 2 :]
        return Problem(cl.view(floats), cl.view(values), scales, zeros, block)
