"""`ops.chained_matmul`: two products back to back, with an activation between."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul import outputs, repacking, running
from cubelet.ops.matmul.algorithms.choice import choose
from cubelet.ops.matmul.algorithms.settings import Algorithm, algorithm_of
from cubelet.ops.matmul.describing import described
from cubelet.ops.matmul.statement import Product, disjoint, renaming_arguments
from cubelet.ops.matmul.task import Task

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
    with renaming_arguments(bias="hidden_bias", epilogue="activation"):
        first = Product(a, b, bias=hidden_bias, epilogue=activation)
    head = first.unstored(dtype)
    (hidden,) = head.outs
    if activation is not None:
        if outputs.likely_count(head) is not None and outputs.traced_count(head) is not None:
            raise cl.ArgumentError("argument `activation` must return one number")
        head = head._replace(terms=head.terms._replace(returns_tuple=False))
    with renaming_arguments(a="a @ b", b="second"):
        last = Product(hidden, second, bias=bias, epilogue=epilogue, epilogue_args=epilogue_args)
    last.like = a
    if last.shape[:-2] != first.shape[:-2]:
        raise cl.ArgumentError(f"argument `second` must broadcast to the batch {first.shape[:-2]}")
    wanted = algorithm_of(algorithm)

    def solve(then: Task) -> None:
        task = head._replace(then=then)
        if out is not None:
            task = disjoint(head, then.overwrites)._replace(then=disjoint(then, then.overwrites))
        if (hidden.size or wanted) and (fused := choose(described(task), wanted)):
            running.run(fused, task)
        else:
            _run_in_bands(task)

    return last.solved(solve, out, out_dtype)


def _run_in_bands(task: Task) -> None:
    """Two launches for each band of rows, whose hidden values are no larger than the operands."""
    assert task.then is not None
    (m, n, _), dtype = task.sizes, task.a.dtype
    room = sum(map(repacking.stored_bytes, (task.a, task.b, task.then.b)))
    rows = min(max(room // max(math.prod(task.batch_shape) * n * dtype.itemsize, 1), 1), m)
    rows -= rows % _LEAST_BAND_ROWS * (_LEAST_BAND_ROWS < rows < m)
    scratch = cl.empty((*task.batch_shape, rows, n), dtype, like=task.a)
    for top in range(0, m, rows):
        first, then = _band(task, top, rows), _band(task.then, top, rows)
        hidden = scratch[..., : m - top, :]
        for product in first._replace(outs=(hidden,)), then._replace(a=hidden):
            if product.outs[0].size:
                running.Tactics().solve(product)


def _band(task: Task, top: int, rows: int) -> Task:
    def cut(matrices: cl.Array) -> cl.Array:
        return matrices[..., top : top + rows, :]

    outs = tuple(map(cut, task.outs))
    return task.with_terms(cut)._replace(a=cut(task.a), outs=outs, then=None)
