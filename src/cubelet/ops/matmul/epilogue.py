"""Level 4, the epilogue: from a finished sum to the value that is stored."""

from __future__ import annotations

import operator
from typing import Any

import cubelet as cl
from cubelet.ops.matmul import lists
from cubelet.ops.matmul.codings import Scales, scaled
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.sums import SumRun
from cubelet.ops.operands import Broadcast, line_width
from cubelet.ops.records import record


@record
class Epilogue:
    """`function(alpha * total + beta * c + bias, *arguments)`. Terms may be None."""

    alpha: Any
    beta: Any
    c: Any
    bias: Any
    function: cl.Const[Any]
    arguments: tuple[Any, ...]
    out_dtypes: tuple[cl.DType, ...]
    scales: tuple[Scales | None, ...]  # of A and B, where they hold for all of K
    is_planar: cl.Const[bool]
    returns_tuple: cl.Const[bool | None]  # None if either will do
    mender: Any = None

    @classmethod
    def of(cls, task: Task) -> Epilogue:
        terms = task.terms.changed(lambda term: _as_argument(term, task))
        alpha, beta, c, bias, function, arguments, is_tuple = terms
        dtypes, scales = tuple([out.dtype for out in task.outs]), task.scales(in_loop=False)
        return cls(
            alpha,
            beta,
            c,
            bias,
            function,
            arguments,
            dtypes,
            scales,
            task.is_planar,
            is_tuple,
            task.mender,
        )

    def terms(self, place: TilePlace, run: SumRun) -> list[Any]:
        """For each sum of a run: its two scales, and its `c`, `bias` and arguments."""

        row, first, count = place.row + run.row, place.column + run.column, len(run.values)
        positions = [(row, first + n) for n in range(count)]

        def read(term: Any) -> list[Any]:
            if isinstance(term, _Paired) and count % 2 == 0:
                return [x for at in positions[::2] for x in term.pair((*place.batch, *at))]
            return [term.get((*place.batch, *at)) if _is_array(term) else term for at in positions]

        scales = [
            [x and x.get(place.batch, at[axis], 0) for at in positions]
            for axis, x in enumerate(self.scales)
        ]
        others = map(read, (self.c, self.bias, *self.arguments))
        return [list(terms) for terms in zip(*scales, *others, strict=True)]

    @cl.func
    def of_runs(self, place: TilePlace, runs: list[SumRun]) -> list[list[SumRun]]:
        """The runs of each output. Terms are read first, so the reads need not wait in turn."""
        return self.finished(place, runs, [self.terms(place, run) for run in runs])

    @cl.func
    def finished(
        self, place: TilePlace, runs: list[SumRun], terms: list[Any]
    ) -> list[list[SumRun]]:
        """`of_runs`, with `terms` that were read earlier."""
        if self.mender is not None:
            runs = self.mender.mended(place, runs)
        outputs: list[list[SumRun]] = [[] for _ in self.out_dtypes]
        for run, read in zip(runs, terms, strict=True):
            results = [self._rounded(self.value(*x)) for x in zip(run.values, read, strict=True)]
            for output, values in zip(outputs, zip(*results, strict=True), strict=True):
                output.append(SumRun(run.row, run.column, list(values)))
        return outputs

    @cl.func
    def value(self, total: Any, terms: list[Any]) -> Any:
        total = scaled(scaled(total, terms[0]), terms[1])  # their own product might underflow
        c, bias, *arguments = [
            _widened(x, total.dtype) if _is_array(source) else x
            for x, source in zip(terms[2:], (self.c, self.bias, *self.arguments), strict=True)
        ]
        value = total if self.alpha is None else operator.mul(*_in_common(self.alpha, total))
        if c is not None:
            scale, term = _in_common(self.beta, c)
            value = operator.add(*_in_common(value, scale * term))
        if bias is not None:
            value = operator.add(*_in_common(value, bias))
        return value if self.function is None else self.function(value, *arguments)

    def _rounded(self, value: Any) -> list[Any]:
        is_tuple = isinstance(value, (tuple, list)) and len(value) > 0
        if self.returns_tuple not in (None, is_tuple):
            expected = "a tuple" if self.returns_tuple else "one number"
            raise cl.ArgumentError(f"an epilogue or activation must return {expected} here")
        values = value if isinstance(value, (tuple, list)) else [value]
        if self.is_planar:
            values = [part for value in values for part in (value.real, value.imag)]
        if len(values) != len(self.out_dtypes):
            counts = f"{len(self.out_dtypes)} outputs, but the epilogue gives {len(values)} values"
            raise cl.ArgumentError(f"argument `out` stands for {counts}")
        return [_rounded(*pair) for pair in zip(values, self.out_dtypes, strict=True)]


@record
class _Paired(Broadcast):
    """A matrix of 16-bit terms. A plane's load touches many rows, so fewer loads take less time."""

    def pair(self, coordinates: tuple[Any, ...]) -> Any:
        *others, column = (coordinates[axis] for axis in self.axes)
        return self.tensor.lines(2).get((*others, column // 2))


def _as_argument(term: Any, task: Task) -> Any:
    if not isinstance(term, cl.Array):
        return lists.as_argument(term)
    # A unit past the edge would read a repeated row or column, while its owner writes it in place.
    arrays = (out for out in task.outs if isinstance(out, cl.Array))
    if 1 in term.shape[-2:] and any(out.address == term.address for out in arrays):
        return Broadcast(term, tuple(range(term.ndim)))
    viewed = Broadcast.of(term)
    is_matrix = viewed.axes[-2:] == (term.ndim - 2, term.ndim - 1)
    if is_matrix and term.dtype.itemsize == 2 and line_width(viewed.tensor, 2) == 2:
        return _Paired(viewed.tensor, viewed.axes)
    return viewed


def _widened(term: Any, sums: cl.DType) -> Any:
    """A float term takes the precision of float sums, though never that of 16-bit ones."""
    if not (sums.part.is_float and term.dtype.part.is_float) or sums is cl.f16:
        return term
    return sums.part(term) if not term.dtype.is_complex else sums(term) if sums.is_complex else term


def _is_array(term: Any) -> bool:
    return hasattr(term, "get")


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
        raise cl.CompileError(f"an epilogue must return a number or a tuple of them, not {value!r}")
    if dtype.is_integer:
        value = cl.line(value)[0]  # gives a literal its type
        if value.dtype.is_float:
            value = cl.rint(value)
        elif value.dtype.is_integer:
            value = cl.clip(value, max(dtype.min, value.dtype.min), min(dtype.max, value.dtype.max))
    return dtype(value)
