"""Checks a call, allocates its results, and states it as a `Problem`."""

from __future__ import annotations

import inspect
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import NoneType
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul import repacking, types
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.arithmetic import Words
from cubelet.ops.matmul.epilogue import output_count
from cubelet.ops.matmul.factors import Factor, Planar, factor, planar_parts, term
from cubelet.ops.matmul.problem import Problem, is_k_major


class Statement:
    """The terms and the results of one call, in the shape that the caller sees."""

    order: Sequence[int] | None = None  # of a new result's axes in memory

    def __init__(
        self,
        left: Factor,
        right: Factor,
        shape: tuple[int, ...],
        *,
        bias: Any = None,
        c: Any = None,
        alpha: Any = 1,
        beta: Any = 0,
        epilogue: Callable[..., Any] | None = None,
        epilogue_args: Sequence[Any] = (),
        acc_dtype: Any = None,
        precision: str = "exact",
        complex_form: str = "4m",
        combine: str | None = None,
    ) -> None:
        _require_epilogue(epilogue, epilogue_args)
        argument_names = [f"epilogue_args[{n}]" for n in range(len(epilogue_args))]
        arrays = {name: x for name, x in (("bias", bias), ("c", c)) if x is not None} | {
            name: value
            for name, value in zip(argument_names, epilogue_args, strict=True)
            if isinstance(value, Planar) or (not np.isscalar(value) and hasattr(value, "shape"))
        }
        arrays = {name: term(name, value) for name, value in arrays.items()}
        operands.require_one_device({"a": left.matrices, "b": right.matrices} | arrays)

        self.dtype, arithmetic = types.arithmetic(
            left, right, acc_dtype, precision, combine, complex_form
        )
        self.like, self._is_planar, accumulator = left.like, left.is_planar, arithmetic.accumulator
        if left.coding or right.coding:
            accumulator = cl.f32  # which the sums are once they are scaled
        for name in sorted(arrays.keys() & {"bias", "c"}):
            types.require_addable(name, arrays[name].dtype, accumulator)
        target = left.matrices.device.target
        scales = [types.scale(*x, accumulator, target) for x in (("alpha", alpha), ("beta", beta))]
        if beta != 0 and c is None:
            raise cl.ArgumentError(
                f"argument `beta` is {beta}, but there is no `c` for it to scale"
            )
        self.shape = shape
        for name, array in arrays.items():
            operands.require_broadcasts(name, array, shape)
        terms = {name: x.broadcast_to(shape) for name, x in arrays.items()}
        scalars = [
            cl.f64(x) if type(x) is float and accumulator.part is cl.f64 else x
            for x in epilogue_args
        ]
        self._problem = Problem(
            a=left.matrices,
            b=right.matrices,
            outs=(),
            arithmetic=arithmetic,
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

    def results(self, out: Any, out_dtype: Any, count: int | None) -> list[Any]:
        """The arrays that were given, checked, and new ones for the others."""
        outs, dtypes = (
            x if isinstance(x, tuple) else (x,) * (count or 1) for x in (out, out_dtype)
        )
        if count is None and isinstance(out_dtype, tuple):
            raise cl.ArgumentError("argument `out_dtype` is a tuple, but there is one `out`")
        results = [self._result(*pair) for pair in zip(outs, dtypes, strict=True)]
        if len({isinstance(result, Planar) for result in results}) > 1:
            raise cl.ArgumentError("argument `out` mixes Planar outputs with others")
        if any(x.overlaps(y) for x, y in itertools.combinations(_arrays(results), 2)):
            raise cl.ArgumentError("argument `out` has two outputs that overlap")
        return results

    def _result(self, out: Any, out_dtype: Any) -> Any:
        dtype = self.dtype if out_dtype is None else operands.dtype("out_dtype", out_dtype)
        name = "out_dtype" if out is None else "out"
        if out is None and self._is_planar:
            out = Planar(*(cl.empty(self.shape, dtype.part, like=self.like) for _ in range(2)))
        elif out is None:
            out = cl.empty(self.shape, dtype, like=self.like, order=self.order)
        is_planar, sums = isinstance(out, Planar), self._problem.accumulator
        for viewed in planar_parts("out", out) if is_planar else [operands.array("out", out)]:
            operands.require_one_device({"a": self._problem.a, "out": viewed})
            if out_dtype is not None and viewed.dtype is not (dtype.part if is_planar else dtype):
                raise cl.ArgumentError(
                    f"argument `out` is {viewed.dtype.name}, but `out_dtype` is {dtype.name}"
                )
            operands.require_result(viewed, self.shape)
        if viewed.dtype.lanes > 1:
            advice = f"take {viewed.dtype.part.name}, and pack that with ops.cast"
            raise cl.ArgumentError(f"argument `{name}` is {viewed.dtype.name}; {advice}")
        if sums.is_complex and not (is_planar or viewed.dtype.is_complex or self._problem.function):
            raise cl.ArgumentError(
                f"argument `{name}` is {viewed.dtype.name}, but the result is complex"
            )
        return out

    def problem(self, results: Sequence[Any]) -> Problem:
        is_planar = isinstance(results[0], Planar)
        return replace(self._problem, outs=tuple(_arrays(results)), is_planar=is_planar)


class Product(Statement):
    """Of matrices, batches of them, or vectors."""

    def __init__(
        self, a: Any, b: Any, *, conjugate: Sequence[bool] = (False, False), **terms: Any
    ) -> None:
        require_conjugates(conjugate)
        left, right = factor("a", a, False, conjugate[0]), factor("b", b, True, conjugate[1])
        super().__init__(left, right, _result_shape(left.shape, right.shape), **terms)
        # A vector is a matrix whose other axis the result leaves out.
        axes = [slice(None) if len(x.shape) > 1 else None for x in (left, right)]
        self._as_matrices = operator.itemgetter((..., *axes))
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])

        def batched(matrices: cl.Array) -> cl.Array:
            return matrices.broadcast_to((*batch, *matrices.shape[-2:]))

        codings = [x and replace(x, scales=batched(x.scales)) for x in (left.coding, right.coding)]
        self._problem = replace(
            self._problem.with_terms(self._as_matrices),
            a=batched(left.matrices),
            b=batched(right.matrices),
            codings=tuple(codings),
        )

    def problem(self, results: Sequence[Any]) -> Problem:
        problem = super().problem(results)
        return replace(problem, outs=tuple(map(self._as_matrices, problem.outs)))

    def placeholder(self, dtype: cl.DType) -> cl.Array:
        """Describes a row-major result that is never stored."""
        one: cl.Array = cl.empty((), dtype, like=self._problem.a)
        return one.broadcast_to(self.shape)


def _arrays(results: Sequence[Any]) -> list[cl.Array]:
    parts = ((x.real, x.imag) if isinstance(x, Planar) else (x,) for x in results)
    return list(map(cl.view, itertools.chain(*parts)))


def worded(problem: Problem, wanted: Algorithm | None) -> Problem:
    """Elements of under 8 bits are multiplied a word at a time, as are bytes by dot products."""
    arithmetic, target = problem.arithmetic, problem.target
    takes_dots = (
        arithmetic.unit_types[0] in (cl.i8, cl.u8)
        and arithmetic.accumulator is cl.i32
        and target.supports(cl.hardware.Feature.BYTE_DOTS)
        and ("register" in wanted.name if wanted else not target.fragment_shapes(cl.i8, cl.i32))
    )
    if not takes_dots and arithmetic.factors[0] not in (cl.i4, cl.u4, cl.e2m1, cl.b1):
        return problem
    a, b = repacking.in_words(problem.a), repacking.in_words(problem.b)
    codings = tuple(
        x and replace(x, sizes=(x.sizes[0], min(a.shape[-1], b.shape[-1]))) for x in problem.codings
    )
    return replace(problem, a=a, b=b, arithmetic=Words(**vars(arithmetic)), codings=codings)


def row_major(problem: Problem) -> Problem:
    """Tiles store neighbours along their rows, so a column-major result is computed transposed."""
    out = problem.outs[0]
    return problem if is_k_major(out) or 1 in out.shape[-2:] else problem.transposed()


def disjoint(problem: Problem, overlaps: Callable[[cl.Array], bool]) -> Problem:
    """Copies the inputs that a result overlaps."""

    def aligned(array: cl.Array) -> cl.Array:
        """The copy is one that the copy engine can read, so it need not be copied again."""
        return (
            repacking.repacked(array)[..., : array.shape[-2], : array.shape[-1]]
            if overlaps(array)
            else array
        )

    codings = tuple(
        replace(x, scales=repacking.copied(x.scales)) if x and overlaps(x.scales) else x
        for x in problem.codings
    )
    a, b = aligned(problem.a), aligned(problem.b)
    return replace(with_disjoint_terms(problem, overlaps), a=a, b=b, codings=codings)


def with_disjoint_terms(problem: Problem, overlaps: Callable[[cl.Array], bool]) -> Problem:
    """A term that is an output itself is safe, since an element is read before it is written."""

    def safe(term: cl.Array) -> cl.Array:
        is_output = any(operands.coincide(term, out) for out in problem.outs)
        return repacking.copied(term) if not is_output and overlaps(term) else term

    return problem.with_terms(safe)


@contextmanager
def known_as(**names: str) -> Iterator[None]:
    """Errors name a statement's arguments as the caller knows them."""
    try:
        yield
    except cl.ArgumentError as error:
        message = re.sub(r"`(\w+)`", lambda x: f"`{names.get(x[1], x[1])}`", error.message)
        raise cl.ArgumentError(message) from None


def _result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    shapes = f"argument `b` has shape {b}, and `a` has {a}"
    if a[-1] != b[-2:][0]:
        raise cl.ArgumentError(f"{shapes}: expected `b` to have {a[-1]} rows")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise cl.ArgumentError(f"{shapes}: their batch axes do not broadcast") from None
    return *batch, *a[-2:-1], *b[1:][-1:]


def require_conjugates(conjugate: Any) -> None:
    if not isinstance(conjugate, (tuple, list)) or list(map(type, conjugate)) != [bool, bool]:
        raise cl.ArgumentError(f"argument `conjugate` is {conjugate!r}; expected two bools")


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
