"""Level 4, the epilogue: from a finished sum to the value that is stored."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.schedule import Place
from cubelet.ops.operands import Broadcast


@dataclass(frozen=True)
class Epilogue:
    """`function(alpha * total + beta * c + bias, *arguments)`. Terms may be None."""

    alpha: Any
    beta: Any
    c: Broadcast | None
    bias: Broadcast | None
    function: cl.Const[Any]
    arguments: tuple[Any, ...]
    out_dtype: cl.DType

    @classmethod
    def of(cls, problem: Problem) -> Epilogue:
        c, bias, *arguments = (
            Broadcast.of(term) if isinstance(term, cl.Array) else term
            for term in (problem.c, problem.bias, *problem.arguments)
        )
        function, out_dtype = problem.function, problem.out.dtype
        return cls(problem.alpha, problem.beta, c, bias, function, tuple(arguments), out_dtype)

    @cl.func
    def __call__(self, place: Place, row: Any, column: Any, total: Any) -> Any:
        def read(term: Any) -> Any:
            if not isinstance(term, Broadcast):
                return term
            element = term.get((*place.batch, place.row + row, place.column + column))
            return (
                total.dtype(element) if total.dtype.is_float and element.dtype.is_float else element
            )

        value = total if self.alpha is None else self.alpha * total
        if self.c is not None:
            scale, term = _in_common(self.beta, read(self.c))
            value = operator.add(*_in_common(value, scale * term))
        if self.bias is not None:
            value = operator.add(*_in_common(value, read(self.bias)))
        if self.function is not None:
            value = self.function(value, *[read(argument) for argument in self.arguments])
        return _rounded(value, self.out_dtype)


def _in_common(a: Any, b: Any) -> tuple[Any, Any]:
    """Integers of which neither type holds the other meet in 64 bits."""
    if a.dtype.is_integer and b.dtype.is_integer and a.dtype.is_signed != b.dtype.is_signed:
        is_held = a.dtype.min <= b.dtype.min and b.dtype.max <= a.dtype.max
        dtype = a.dtype if is_held or a.dtype.bits == 64 else cl.i64
        return dtype(a), dtype(b)
    return a, b


def _rounded(value: Any, dtype: cl.DType) -> Any:
    """To an integer type: to nearest even, saturating, where a plain cast truncates or wraps."""
    if value is None or isinstance(value, (tuple, list)):
        raise cl.CompileError(f"an epilogue must return one number, not {value!r}")
    if dtype.is_integer:
        value = cl.line(value)[0]  # gives a literal its type
        if value.dtype.is_float:
            value = cl.rint(value)
        elif value.dtype.is_integer:
            value = cl.clip(value, max(dtype.min, value.dtype.min), min(dtype.max, value.dtype.max))
    return dtype(value)
