"""A matrix product in normal form."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import cubelet as cl
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.codings import Coding, Scales
from cubelet.ops.matmul.implicit import Implicit
from cubelet.ops.matmul.lists import MatrixList, members, turned

_T = TypeVar("_T")


@dataclass(frozen=True)
class Problem:
    """All arrays have the same batch axes, and all but `a` and `b` have the shape of the result.

    In a product of lists each array is a `MatrixList`, whose sizes are its members' largest.
    In a convolution, any may be `Implicit`.
    """

    a: Any  # (..., M, K)
    b: Any  # (..., N, K), so that the two operands load alike
    outs: tuple[Any, ...]
    arithmetic: Arithmetic
    codings: tuple[Coding | None, ...] = (None, None)  # of `a` and `b`, if they are quantised
    is_planar: bool = False  # each result goes to two outputs
    alpha: Any = None  # None stands for 1
    beta: Any = None
    c: Any = None
    bias: Any = None
    function: Any = None
    arguments: tuple[Any, ...] = ()
    then: Problem | None = None  # takes the result as its `a`, so `outs` only describes that
    may_repack: bool = True  # else the scratch for that is spent, or an operand is implicit
    in_boxes: Problem | None = None  # the same, with the padding that the copy engine needs

    @cached_property
    def device(self) -> cl.Device:
        return members(self.outs[0])[0].device

    @property
    def target(self) -> cl.Target:
        return self.device.target

    @property
    def accumulator(self) -> cl.DType:
        return self.arithmetic.accumulator

    @cached_property
    def scaled_depths(self) -> list[int]:
        """Along K, of the blocks whose scales are applied in the loop."""
        return [coding.block[1] for coding in self.codings if coding and coding.varies_along_k]

    @property
    def is_listed(self) -> bool:
        return isinstance(self.a, MatrixList)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.a.shape[:-2])

    @cached_property
    def batch_size(self) -> int:
        return math.prod(self.batch_shape)

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        m, n = self.outs[0].shape[-2:]
        depths = [coding.sizes[1] for coding in self.codings if coding]
        return m, n, min(depths or (self.a.shape[-1], self.b.shape[-1]))  # one may be padded

    def loop_scales(self) -> tuple[Scales | None, ...]:
        """Of A and B, where they vary along K."""
        return tuple(Scales.of(coding, in_loop=True) for coding in self.codings)

    def overwrites(self, array: cl.Array) -> bool:
        return any(map(array.overlaps, self.outs))

    def with_terms(self, change: Callable[[Any], Any]) -> Problem:
        """Changes each array that the epilogue reads."""
        c, bias, *arguments = (
            change(term) if isinstance(term, (cl.Array, MatrixList, Implicit)) else term
            for term in (self.c, self.bias, *self.arguments)
        )
        return replace(self, c=c, bias=bias, arguments=tuple(arguments))

    def with_results(self, change: Callable[[Any], Any]) -> Problem:
        """Changes each array that has the shape of the result."""
        return replace(self.with_terms(change), outs=tuple(map(change, self.outs)))

    def transposed(self) -> Problem:
        """The same product, stated for the transpose of the result."""
        fields: dict[str, Any] = {"a": self.b, "b": self.a, "in_boxes": None}
        fields |= {"arithmetic": self.arithmetic.transposed(), "codings": self.codings[::-1]}
        return replace(self.with_results(turned), **fields)


def remembered(fact: Callable[[Problem], _T]) -> Callable[[Problem], _T]:
    """Works a fact out once for a problem, however many variants ask for it."""

    def look_up(problem: Problem) -> _T:
        known: dict[Any, _T] = vars(problem).setdefault("_facts", {})
        return known[fact] if fact in known else known.setdefault(fact, fact(problem))

    return look_up


def is_k_major(operand: Any) -> bool:
    """Whether neighbours along K are the nearer ones in memory."""
    if isinstance(operand, Implicit):
        return operand.is_k_major
    if isinstance(operand, MatrixList):
        return 2 * sum(map(is_k_major, members(operand))) >= len(members(operand))
    (rows, depth), (row_stride, k_stride) = operand.shape[-2:], map(abs, operand.strides[-2:])
    return bool(k_stride == 1 if 1 in (rows, depth) else k_stride <= row_stride)
