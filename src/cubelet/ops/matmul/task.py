"""The arrays and numbers of one matrix product, in normal form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.codings import Coding, Scales
from cubelet.ops.matmul.implicit import Implicit
from cubelet.ops.matmul.lists import MatrixList, members, transposed


class Terms(NamedTuple):
    """Of `function(alpha * total + beta * c + bias, *arguments)`. Any may be None."""

    alpha: Any = None
    beta: Any = None
    c: Any = None
    bias: Any = None
    function: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    returns_tuple: bool | None = None  # what the caller takes for granted of `function`

    @property
    def are_read(self) -> bool:
        return self.c is not None or self.bias is not None or bool(self.arguments)

    def changed(self, change: Callable[[Any], Any]) -> Terms:
        """With each array changed."""
        if not self.are_read:
            return self
        c, bias, *arguments = [
            change(term) if term is not None and isinstance(term, _MATRICES) else term
            for term in (self.c, self.bias, *self.arguments)
        ]
        return Terms(*self[:2], c, bias, self.function, tuple(arguments), self.returns_tuple)


_MATRICES = cl.Array, MatrixList, Implicit


class Task(NamedTuple):
    """All arrays have the same batch axes, and all but `a` and `b` have the shape of the result.

    In a product of lists each array is a `MatrixList`, whose sizes are its members' largest.
    In a convolution, any may be `Implicit`.
    """

    a: Any  # (..., M, K)
    b: Any  # (..., N, K), so that the two operands load alike
    outs: tuple[Any, ...]
    arithmetic: Arithmetic
    terms: Terms
    codings: tuple[Coding | None, ...] = (None, None)  # of `a` and `b`, if they are quantised
    is_planar: bool = False  # each result goes to two outputs
    then: Task | None = None  # takes the result as its `a`, so `outs` only describes that
    mender: Any = None  # whose `mended(place, runs)` puts right some sums, before the epilogue

    @property
    def device(self) -> cl.Device:
        return members(self.outs[0])[0].device

    @property
    def target(self) -> cl.Target:
        return self.device.target

    @property
    def accumulator(self) -> cl.DType:
        return self.arithmetic.accumulator

    @property
    def is_listed(self) -> bool:
        return isinstance(self.a, MatrixList)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.a.shape[:-2])

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        m, n = self.outs[0].shape[-2:]
        if any(self.codings):
            return m, n, min(coding.sizes[1] for coding in self.codings if coding)
        return m, n, min(self.a.shape[-1], self.b.shape[-1])  # one may be padded

    def scales(self, in_loop: bool) -> tuple[Scales | None, ...]:
        """Of A and B, where they are applied in the loop over K; or else in the epilogue."""
        a, b = self.codings
        return a and Scales.of(a, in_loop), b and Scales.of(b, in_loop)

    def overwrites(self, array: cl.Array) -> bool:
        return any(map(array.overlaps, self.outs))

    def with_terms(self, change: Callable[[Any], Any]) -> Task:
        """Changes each array that the epilogue reads."""
        return self._replace(terms=self.terms.changed(change))

    def with_results(self, change: Callable[[Any], Any]) -> Task:
        """Changes each array that has the shape of the result."""
        return self._replace(terms=self.terms.changed(change), outs=tuple(map(change, self.outs)))

    def transposed(self) -> Task:
        """The same product, stated for the transpose of the result."""
        outs, terms = tuple(map(transposed, self.outs)), self.terms.changed(transposed)
        arithmetic, codings = self.arithmetic.transposed(), self.codings[::-1]
        rest = self.is_planar, self.then, self.mender and self.mender.T
        return Task(self.b, self.a, outs, arithmetic, terms, codings, *rest)
