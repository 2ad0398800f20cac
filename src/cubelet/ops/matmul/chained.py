"""`ops.chained_matmul`: two products back to back, with an activation between."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul import repacking
from cubelet.ops.matmul.algorithms import choice, launching
from cubelet.ops.matmul.algorithms.settings import Algorithm, algorithm_of
from cubelet.ops.matmul.epilogue import output_count
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.statement import Product, disjoint, known_as

_LEAST_BAND_ROWS = 128


@cl.replayed
def chained_matmul(
    a: Any,
    b: Any,
    second: Any,
    *,
    activation: Callable[[Any], Any] | None = None,
    hidden_bias: Any = None,
    bias: Any = None,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    out: Any = None,
    out_dtype: Any = None,
    algorithm: Algorithm | str | None = None,
) -> Any:
    """`matmul(hidden, second, ...)`, for `hidden = activation(a @ b + hidden_bias)` in `a`'s type.

    If a tile can span the rows of `hidden`, it never leaves the cube that computes it.
    """
    for name, operand in ("a", a), ("b", b), ("second", second):
        if (viewed := operands.array(name, operand)).ndim < 2:
            raise cl.ArgumentError(f"argument `{name}` has shape {viewed.shape}; expected matrices")
    if (dtype := cl.view(a).dtype).bits < 8 or dtype.lanes > 1:
        raise cl.ArgumentError(f"argument `a` is {dtype.name}; a chain takes 8 bits or more")
    with known_as(bias="hidden_bias", epilogue="activation"):
        first = Product(a, b, bias=hidden_bias, epilogue=activation)
    hidden = first.placeholder(dtype)
    if output_count(first.problem([hidden])) is not None:
        raise cl.ArgumentError("argument `activation` must return one number")
    with known_as(a="a @ b", b="second"):
        last = Product(hidden, second, bias=bias, epilogue=epilogue, epilogue_args=epilogue_args)
    last.like = a
    if last.shape[:-2] != first.shape[:-2]:
        raise cl.ArgumentError(f"argument `second` must broadcast to the batch {first.shape[:-2]}")
    count, wanted = last.output_count(out, out_dtype), algorithm_of(algorithm)
    results = last.results(out, out_dtype, count)
    then = last.problem(results)

    if then.outs[0].size:
        problem = replace(
            disjoint(first.problem([hidden]), then.overwrites), then=disjoint(then, then.overwrites)
        )
        if (hidden.size or wanted) and (fused := choice.choose(problem, wanted, None)):
            launching.run(fused)
        else:
            _run_in_bands(problem)
    return results[0] if count is None else tuple(results)


def _run_in_bands(problem: Problem) -> None:
    """Two launches for each band of rows, whose hidden values are no larger than the operands."""
    assert problem.then is not None
    (m, n, _), dtype = problem.sizes, problem.a.dtype
    room = sum(map(repacking.stored_bytes, (problem.a, problem.b, problem.then.b)))
    rows = min(max(room // max(problem.batch_size * n * dtype.itemsize, 1), 1), m)
    rows -= rows % _LEAST_BAND_ROWS * (_LEAST_BAND_ROWS < rows < m)
    scratch = cl.empty((*problem.batch_shape, rows, n), dtype, like=problem.a)
    for top in range(0, m, rows):
        first, then = _band(problem, top, rows), _band(problem.then, top, rows)
        hidden = scratch[..., : m - top, :]
        for product in replace(first, outs=(hidden,)), replace(then, a=hidden):
            if product.outs[0].size and (chosen := choice.choose(product, None, None)):
                launching.run(chosen)


def _band(problem: Problem, top: int, rows: int) -> Problem:
    def cut(matrices: cl.Array) -> cl.Array:
        return matrices[..., top : top + rows, :]

    outs = tuple(map(cut, problem.outs))
    return replace(problem.with_terms(cut), a=cut(problem.a), outs=outs, then=None)
