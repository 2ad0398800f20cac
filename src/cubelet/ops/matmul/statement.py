"""Checks a call, allocates its results, and states it as a `Problem`."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import NoneType
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul import types
from cubelet.ops.matmul.algorithms import repacking
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.epilogue import output_count
from cubelet.ops.matmul.problem import Problem, is_k_major
from cubelet.ops.operands import transposed


class Statement:
    """One product."""

    def __init__(
        self,
        a: Any,
        b: Any,
        *,
        bias: Any = None,
        c: Any = None,
        alpha: Any = 1,
        beta: Any = 0,
        epilogue: Callable[..., Any] | None = None,
        epilogue_args: Sequence[Any] = (),
        acc_dtype: Any = None,
    ) -> None:
        _require_epilogue(epilogue, epilogue_args)
        argument_names = [f"epilogue_args[{n}]" for n in range(len(epilogue_args))]
        arrays = {"a": a, "b": b} | {k: x for k, x in (("bias", bias), ("c", c)) if x is not None}
        arrays |= {
            name: value
            for name, value in zip(argument_names, epilogue_args, strict=True)
            if not np.isscalar(value) and hasattr(value, "shape")
        }
        arrays = {name: operands.array(name, value) for name, value in arrays.items()}
        operands.require_one_device(arrays)

        left, right = arrays.pop("a"), arrays.pop("b")
        self.dtype, accumulator = types.result_and_accumulator(left.dtype, right.dtype, acc_dtype)
        scales = types.scale("alpha", alpha, accumulator), types.scale("beta", beta, accumulator)
        if beta != 0 and c is None:
            raise cl.ArgumentError(
                f"argument `beta` is {beta}, but there is no `c` for it to scale"
            )
        self.shape = _result_shape(left.shape, right.shape)
        for name, term in arrays.items():
            operands.require_broadcasts(name, term, self.shape)

        # A vector is a matrix whose other axis the result leaves out.
        self._as_matrices = (..., *[slice(None) if x.ndim > 1 else None for x in (left, right)])
        terms = {name: x.broadcast_to(self.shape)[self._as_matrices] for name, x in arrays.items()}
        left, right = (
            left if left.ndim > 1 else left[None],
            transposed(right) if right.ndim > 1 else right[None],
        )
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        scalars = [
            cl.f64(x) if type(x) is float and accumulator is cl.f64 else x for x in epilogue_args
        ]
        self._problem = Problem(
            a=left.broadcast_to((*batch, *left.shape[-2:])),
            b=right.broadcast_to((*batch, *right.shape[-2:])),
            outs=(),
            accumulator=accumulator,
            alpha=None if alpha == 1 else scales[0],
            beta=None if beta == 0 else scales[1],
            c=None if beta == 0 else terms["c"],
            bias=terms.get("bias"),
            function=epilogue,
            arguments=tuple(map(terms.get, argument_names, scalars)),
        )

    def output_count(self, out: Any, out_dtype: Any) -> int | None:
        """None if the result is one array, and not a tuple."""
        lengths = [len(x) for x in (out, out_dtype) if isinstance(x, tuple)]
        if 0 in lengths or len(set(lengths)) > 1:
            raise cl.ArgumentError("argument `out` and `out_dtype` need an entry for each output")
        if lengths or out is not None:
            return lengths[0] if isinstance(out, (tuple, NoneType)) else None
        return output_count(self._problem)

    def results(self, out: Any, out_dtype: Any, like: Any, count: int | None) -> list[Any]:
        """The arrays that were given, checked, and new ones for the others."""
        outs, dtypes = (
            x if isinstance(x, tuple) else (x,) * (count or 1) for x in (out, out_dtype)
        )
        if len(outs) != len(dtypes):
            raise cl.ArgumentError(
                f"argument `out` is one array, but `out_dtype` has {len(dtypes)}"
            )
        results = [self._result(*pair, like) for pair in zip(outs, dtypes, strict=True)]
        if any(cl.view(x).overlaps(cl.view(y)) for x, y in itertools.combinations(results, 2)):
            raise cl.ArgumentError("argument `out` has two outputs that overlap")
        return results

    def _result(self, out: Any, out_dtype: Any, like: Any) -> Any:
        dtype = self.dtype if out_dtype is None else operands.dtype("out_dtype", out_dtype)
        if out is None:
            return cl.empty(self.shape, dtype, like=like)
        viewed = operands.array("out", out)
        operands.require_one_device({"a": self._problem.a, "out": viewed})
        if out_dtype is not None and viewed.dtype is not dtype:
            raise cl.ArgumentError(
                f"argument `out` is {viewed.dtype.name}, but `out_dtype` is {dtype.name}"
            )
        operands.require_result(viewed, self.shape)
        return out

    def problem(self, results: Sequence[Any]) -> Problem:
        return replace(self._problem, outs=tuple(cl.view(x)[self._as_matrices] for x in results))

    def placeholder(self, dtype: cl.DType) -> cl.Array:
        """Describes a row-major result that is never stored."""
        one: cl.Array = cl.empty((), dtype, like=self._problem.a)
        return one.broadcast_to(self.shape)


def row_major(problem: Problem) -> Problem:
    """Tiles store neighbours along their rows, so a column-major result is computed transposed."""
    out = problem.outs[0]
    return problem if is_k_major(out) or 1 in out.shape[-2:] else problem.transposed()


def disjoint(problem: Problem, overlaps: Callable[[cl.Array], bool]) -> Problem:
    """Copies the inputs that a result overlaps.

    A term that is an output itself is safe, since an element is read before it is written.
    """

    def operand(array: cl.Array) -> cl.Array:
        return repacking.copied(array) if overlaps(array) else array

    def term(array: cl.Array) -> cl.Array:
        return array if any(operands.coincide(array, x) for x in problem.outs) else operand(array)

    return replace(problem.with_terms(term), a=operand(problem.a), b=operand(problem.b))


@contextmanager
def known_as(**names: str) -> Iterator[None]:
    """Errors name a statement's arguments as the caller knows them."""
    try:
        yield
    except cl.ArgumentError as error:
        message = re.sub(r"`(\w+)`", lambda x: f"`{names.get(x[1], x[1])}`", error.message)
        raise cl.ArgumentError(message) from None


def algorithm_of(value: Any) -> Algorithm | None:
    if isinstance(value, str):
        return Algorithm.parse(value)
    if value is not None and not isinstance(value, Algorithm):
        raise cl.ArgumentError(
            f"argument `algorithm` is {value!r}; expected a name or an Algorithm"
        )
    return value


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    for name, shape in (("a", a), ("b", b)):
        if not shape:
            raise cl.ArgumentError(f"argument `{name}` has no axes; expected a vector or matrices")
    shapes = f"argument `b` has shape {b}, and `a` has {a}"
    if a[-1] != b[-2:][0]:
        raise cl.ArgumentError(f"{shapes}: expected `b` to have {a[-1]} rows")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise cl.ArgumentError(f"{shapes}: their batch axes do not broadcast") from None
    return *batch, *a[-2:-1], *b[1:][-1:]


def _require_epilogue(function: Any, arguments: Any) -> None:
    if function is not None and not callable(function):
        raise cl.ArgumentError(f"argument `epilogue` must be a function, not {function!r}")
    if not isinstance(arguments, (tuple, list)):
        kind = type(arguments).__name__
        raise cl.ArgumentError(f"argument `epilogue_args` must be a tuple, not a {kind}")
    if arguments and function is None:
        raise cl.ArgumentError("argument `epilogue_args` is given, but no `epilogue` takes it")
    if function is not None and inspect.isfunction(inspect.unwrap(function)):
        try:
            inspect.signature(function).bind(None, *arguments)
        except TypeError as error:
            given = f"the sum and {len(arguments)} `epilogue_args`"
            raise cl.ArgumentError(f"argument `epilogue` cannot take {given}: {error}") from None
