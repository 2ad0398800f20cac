"""Checks a call, allocates its results, and states it as a `Task`."""

from __future__ import annotations

import inspect
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, NoneType
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul import outputs, repacking, types
from cubelet.ops.matmul.factors import Factor, Planar, factor, in_one_order, planar_parts, term
from cubelet.ops.matmul.lists import is_k_major
from cubelet.ops.matmul.task import Task, Terms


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
        arrays = _term_arrays(bias, c, epilogue_args)
        operands.require_one_device({"a": left.matrices, "b": right.matrices, **arrays})
        self.dtype, self._arithmetic = types.arithmetic(
            left, right, acc_dtype, precision, combine, complex_form
        )
        self.shape, self.like, self._is_planar = shape, left.like, left.is_planar
        self._a, self._b = in_one_order(left, right)
        self._codings = left.coding, right.coding

        # Quantised sums are f32 once they are scaled.
        sums = cl.f32 if left.coding or right.coding else self._arithmetic.accumulator
        for name in "bias", "c":
            if name in arrays:
                types.require_addable(name, arrays[name].dtype, sums)
        alpha = types.scale("alpha", alpha, 1, sums, self._a)
        scale = types.scale("beta", beta, 0, sums, self._a)
        if scale is not None and c is None:
            raise cl.ArgumentError(
                f"argument `beta` is {beta}, but there is no `c` for it to scale"
            )
        for name, array in arrays.items():
            operands.require_broadcasts(name, array, shape)
            arrays[name] = array if array.shape == shape else array.broadcast_to(shape)
        arguments = [
            arrays.get(f"epilogue_args[{n}]", cl.f64(x) if _is_double(x, sums) else x)
            for n, x in enumerate(epilogue_args)
        ]
        c = None if scale is None else arrays["c"]
        self._terms = Terms(alpha, scale, c, arrays.get("bias"), epilogue, tuple(arguments))

    def solved(self, solve: Callable[[Task], None], out: Any, out_dtype: Any) -> Any:
        """What the call returns, once `solve` has computed it."""
        is_open = out is None and not isinstance(out_dtype, tuple)
        if not is_open or self._terms.function is None or 0 in self.shape:
            return self._solved(solve, out, out_dtype, self.output_count(out, out_dtype))
        bare = self._task(())
        count = outputs.likely_count(bare)
        try:
            self._terms = self._terms._replace(returns_tuple=count is not None)
            return self._solved(solve, out, out_dtype, count)
        except cl.Error:
            if (true_count := outputs.traced_count(bare)) == count:
                raise
        self._terms = bare.terms
        return self._solved(solve, out, out_dtype, true_count)

    def _solved(
        self, solve: Callable[[Task], None], out: Any, out_dtype: Any, count: int | None
    ) -> Any:
        results, task = self.task(out, out_dtype, count)
        if 0 not in self.shape:
            solve(task)
        return results[0] if count is None else tuple(results)

    def output_count(self, out: Any, out_dtype: Any) -> int | None:
        """None if the result is one array, and not a tuple."""
        if isinstance(out, tuple) or isinstance(out_dtype, tuple):
            lengths = [len(x) for x in (out, out_dtype) if isinstance(x, tuple)]
            if 0 in lengths or len(set(lengths)) > 1:
                raise cl.ArgumentError(
                    "argument `out` and `out_dtype` need an entry for each output"
                )
            return lengths[0] if isinstance(out, (tuple, NoneType)) else None
        if out is not None or self._terms.function is None:
            return None
        return outputs.traced_count(self._task(()))

    def task(self, out: Any, out_dtype: Any, count: int | None) -> tuple[list[Any], Task]:
        """The results that were given, checked, and new ones for the others; and their task."""
        if count is None:
            if isinstance(out_dtype, tuple):
                raise cl.ArgumentError("argument `out_dtype` is a tuple, but there is one `out`")
            result, views = self._result(out, out_dtype)
            results = [result]
        else:
            outs, dtypes = (x if isinstance(x, tuple) else (x,) * count for x in (out, out_dtype))
            made = [self._result(*pair) for pair in zip(outs, dtypes, strict=True)]
            results, views = [x for x, _ in made], tuple(x for _, parts in made for x in parts)
            if len({isinstance(result, Planar) for result in results}) > 1:
                raise cl.ArgumentError("argument `out` mixes Planar outputs with others")
        if out is not None and any(x.overlaps(y) for x, y in itertools.combinations(views, 2)):
            raise cl.ArgumentError("argument `out` has two outputs that overlap")
        return results, self._task(views, isinstance(results[0], Planar))

    def _result(self, out: Any, out_dtype: Any) -> tuple[Any, tuple[cl.Array, ...]]:
        """One result, and a view of each of its parts."""
        dtype = self.dtype if out_dtype is None else operands.dtype("out_dtype", out_dtype)
        name = "out_dtype" if out is None else "out"
        views: tuple[cl.Array, ...]
        if out is None and not self._is_planar:
            out = cl.empty(self.shape, dtype, like=self.like, order=self.order)
            views = (cl.view(out),)
        else:
            if out is None:
                out = Planar(*(cl.empty(self.shape, dtype.part, like=self.like) for _ in range(2)))
            views = self._checked(out, None if out_dtype is None else dtype)
        stored, is_complex = views[0].dtype, self._arithmetic.accumulator.is_complex
        if stored.lanes > 1:
            advice = f"take {stored.part.name}, and pack that with ops.cast"
            raise cl.ArgumentError(f"argument `{name}` is {stored.name}; {advice}")
        if is_complex and not (len(views) > 1 or stored.is_complex or self._terms.function):
            raise cl.ArgumentError(f"argument `{name}` is {stored.name}, but the result is complex")
        return out, views

    def _checked(self, out: Any, dtype: cl.DType | None) -> tuple[cl.Array, ...]:
        is_planar = isinstance(out, Planar)
        views = planar_parts("out", out) if is_planar else (operands.array("out", out),)
        for viewed in views:
            operands.require_one_device({"a": self._a, "out": viewed})
            if dtype is not None and viewed.dtype is not (dtype.part if is_planar else dtype):
                raise cl.ArgumentError(
                    f"argument `out` is {viewed.dtype.name}, but `out_dtype` is {dtype.name}"
                )
            operands.require_result(viewed, self.shape)
        return views

    def _task(self, outs: tuple[cl.Array, ...], is_planar: bool = False) -> Task:
        return Task(self._a, self._b, outs, self._arithmetic, self._terms, self._codings, is_planar)


class Product(Statement):
    """Of matrices, batches of them, or vectors."""

    def __init__(
        self, a: Any, b: Any, *, conjugate: Sequence[bool] = (False, False), **terms: Any
    ) -> None:
        require_conjugates(conjugate)
        left, right = factor("a", a, False, conjugate[0]), factor("b", b, True, conjugate[1])
        batch = _batch_shape(left.shape, right.shape)
        super().__init__(left, right, (*batch, *left.shape[-2:-1], *right.shape[1:][-1:]), **terms)
        self._are_matrices = len(left.shape) > 1, len(right.shape) > 1
        self._a, self._b = _batched(self._a, batch), _batched(self._b, batch)
        if any(self._codings):
            a, b = (x and x.changed(lambda y: _batched(y, batch)) for x in self._codings)
            self._codings = a, b

    def _task(self, outs: tuple[cl.Array, ...], is_planar: bool = False) -> Task:
        task = super()._task(outs, is_planar)
        if all(self._are_matrices):
            return task
        # A vector is a matrix whose other axis the result leaves out.
        axes = [slice(None) if is_matrix else None for is_matrix in self._are_matrices]
        return task.with_results(operator.itemgetter((..., *axes)))

    def unstored(self, dtype: cl.DType) -> Task:
        """The task for a row-major result that is never stored."""
        one: cl.Array = cl.empty((), dtype, like=self._a)
        return self._task((one.broadcast_to(self.shape),))


def _term_arrays(bias: Any, c: Any, arguments: Sequence[Any]) -> dict[str, cl.Array]:
    """By their arguments' names."""
    arrays = {}
    for name, value in ("bias", bias), ("c", c):
        if value is not None:
            arrays[name] = term(name, value)
    for n, value in enumerate(arguments):
        if isinstance(value, Planar) or (not np.isscalar(value) and hasattr(value, "shape")):
            arrays[f"epilogue_args[{n}]"] = term(f"epilogue_args[{n}]", value)
    return arrays


def _is_double(argument: Any, sums: cl.DType) -> bool:
    return type(argument) is float and sums.part is cl.f64


def _batched(matrices: cl.Array, batch: tuple[int, ...]) -> cl.Array:
    """A broadcast also clears the stride of a single row or column, which means nothing."""
    shape = matrices.shape
    is_ready = shape[:-2] == batch and 1 not in shape[-2:]
    return matrices if is_ready else matrices.broadcast_to((*batch, *shape[-2:]))


def row_major(task: Task) -> Task:
    """Tiles store neighbours along their rows, so a column-major result is computed transposed."""
    out = task.outs[0]
    return task if is_k_major(out) or 1 in out.shape[-2:] else task.transposed()


def disjoint(task: Task, overlaps: Callable[[cl.Array], bool]) -> Task:
    """Copies the inputs that a result overlaps."""

    def aligned(array: cl.Array) -> cl.Array:
        """The copy is one that the copy engine can read, so it need not be copied again."""
        return (
            repacking.repacked(array)[..., : array.shape[-2], : array.shape[-1]]
            if overlaps(array)
            else array
        )

    codings = tuple(
        x and x.changed(lambda y: repacking.copied(y) if overlaps(y) else y) for x in task.codings
    )
    a, b = aligned(task.a), aligned(task.b)
    return with_disjoint_terms(task, overlaps)._replace(a=a, b=b, codings=codings)


def with_disjoint_terms(task: Task, overlaps: Callable[[cl.Array], bool]) -> Task:
    """A term that is an output itself is safe, since an element is read before it is written."""

    def safe(term: cl.Array) -> cl.Array:
        is_output = any(operands.coincide(term, out) for out in task.outs)
        return repacking.copied(term) if not is_output and overlaps(term) else term

    return task.with_terms(safe)


@contextmanager
def renaming_arguments(**names: str) -> Iterator[None]:
    """Errors name a statement's arguments as the caller knows them."""
    try:
        yield
    except cl.ArgumentError as error:
        message = re.sub(r"`(\w+)`", lambda x: f"`{names.get(x[1], x[1])}`", error.message)
        raise cl.ArgumentError(message) from None


def _batch_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    complaint = f"expected `b` to have {a[-1]} rows" if a[-1] != b[-2:][0] else None
    if not complaint:
        if len(b) <= 2 or a[:-2] == b[:-2]:
            return a[:-2]
        try:
            return np.broadcast_shapes(a[:-2], b[:-2])
        except ValueError:
            complaint = "their batch axes do not broadcast"
    raise cl.ArgumentError(f"argument `b` has shape {b}, and `a` has {a}: {complaint}")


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
    if function is None or _plainly_takes(function, 1 + len(arguments)):
        return
    if inspect.isfunction(inspect.unwrap(function)):
        try:
            inspect.signature(function).bind(None, *arguments)
        except TypeError as error:
            given = f"the sum and {len(arguments)} `epilogue_args`"
            raise cl.ArgumentError(f"argument `epilogue` cannot take {given}: {error}") from None


def _plainly_takes(function: Any, count: int) -> bool:
    """The common case, for which binding a signature would take longer than the launch."""
    function = getattr(function, "__wrapped__", function)
    if type(function) is not FunctionType or vars(function):
        return False
    return function.__code__.co_argcount == count and not function.__code__.co_kwonlyargcount
