"""A matrix product in normal form."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import cubelet as cl
from cubelet.ops.operands import transposed


@dataclass(frozen=True)
class Problem:
    """All arrays have the same batch axes, and all but `a` and `b` have the shape of `out`."""

    a: cl.Array  # (..., M, K)
    b: cl.Array  # (..., N, K), so that the two operands load alike
    out: cl.Array
    accumulator: cl.DType
    alpha: Any  # None stands for 1
    beta: Any
    c: cl.Array | None
    bias: cl.Array | None
    function: Any
    arguments: tuple[Any, ...]

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.out.shape[:-2]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.a.shape[-2], self.b.shape[-2], self.a.shape[-1]

    def transposed(self) -> Problem:
        """The same product, stated for the transpose of `out`."""

        def flip(term: Any) -> Any:
            return transposed(term) if isinstance(term, cl.Array) else term

        terms = {name: flip(getattr(self, name)) for name in ("out", "c", "bias")}
        return replace(
            self, a=self.b, b=self.a, arguments=tuple(map(flip, self.arguments)), **terms
        )


def is_k_major(operand: cl.Array) -> bool:
    """Whether neighbours along K are the nearer ones in memory."""
    (rows, depth), (row_stride, k_stride) = operand.shape[-2:], map(abs, operand.strides[-2:])
    return k_stride == 1 if 1 in (rows, depth) else k_stride <= row_stride
