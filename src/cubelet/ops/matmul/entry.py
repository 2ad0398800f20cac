"""`ops.matmul`: checks a call, and states it as a `Problem`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.copies.plans import copy
from cubelet.ops.matmul import algorithms, types
from cubelet.ops.matmul.problem import Problem, is_k_major
from cubelet.ops.operands import require_choice, transposed


@cl.replayed
def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    c: Any = None,
    alpha: float = 1,
    beta: float = 0,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "exact",
    acc_dtype: Any = None,
    split_k: int | None = None,
    algorithm: str | None = None,
) -> Any:
    """`epilogue(alpha * a @ b + beta * c + bias, *epilogue_args)`, rounded once.

    Shapes follow `np.matmul`. `bias`, `c` and the arrays among `epilogue_args` broadcast to the
    result, which is `out` if that is given, and else an array of the same kind as `a`.
    """
    require_choice("precision", precision, ["exact"])
    require_choice("split_k", split_k, [None, 1])
    require_choice("algorithm", algorithm, [None, *algorithms.ALGORITHMS])
    _require_epilogue(epilogue, epilogue_args)
    argument_names = [f"epilogue_args[{n}]" for n in range(len(epilogue_args))]
    given = {"a": a, "b": b, "bias": bias, "c": c, "out": out}
    arrays = {name: value for name, value in given.items() if value is not None or name in "ab"}
    arrays |= {
        name: value
        for name, value in zip(argument_names, epilogue_args, strict=True)
        if not np.isscalar(value) and hasattr(value, "shape")
    }
    arrays = {name: operands.array(name, value) for name, value in arrays.items()}
    operands.require_one_device(arrays)

    left, right = arrays.pop("a"), arrays.pop("b")
    result_dtype, accumulator = types.result_and_accumulator(left.dtype, right.dtype, acc_dtype)
    scales = types.scale("alpha", alpha, accumulator), types.scale("beta", beta, accumulator)
    if beta != 0 and c is None:
        raise cl.ArgumentError(f"argument `beta` is {beta}, but there is no `c` for it to scale")
    shape = _result_shape(left.shape, right.shape)
    result = arrays.pop("out", None)
    for name, term in arrays.items():
        operands.require_broadcasts(name, term, shape)
    if out_dtype is not None:
        result_dtype = operands.dtype("out_dtype", out_dtype)
    if result is None:
        result = cl.view(out := cl.empty(shape, result_dtype, like=a))
    elif out_dtype is not None and result.dtype is not result_dtype:
        raise cl.ArgumentError(
            f"argument `out` is {result.dtype.name}, but `out_dtype` is {result_dtype.name}"
        )
    operands.require_result(result, shape)
    if not result.size:
        return out

    # A vector is a matrix whose other axis the result leaves out.
    as_matrices = (..., *[slice(None) if x.ndim > 1 else None for x in (left, right)])
    terms = {name: term.broadcast_to(shape)[as_matrices] for name, term in arrays.items()}
    result = result[as_matrices]
    left, right = (
        left if left.ndim > 1 else left[None],
        transposed(right) if right.ndim > 1 else right[None],
    )
    scalars = [
        cl.f64(x) if type(x) is float and accumulator is cl.f64 else x for x in epilogue_args
    ]
    problem = Problem(
        a=left.broadcast_to((*result.shape[:-2], *left.shape[-2:])),
        b=right.broadcast_to((*result.shape[:-2], *right.shape[-2:])),
        out=result,
        accumulator=accumulator,
        alpha=None if alpha == 1 else scales[0],
        beta=None if beta == 0 else scales[1],
        c=None if beta == 0 else terms["c"],
        bias=terms.get("bias"),
        function=epilogue,
        arguments=tuple(map(terms.get, argument_names, scalars)),
    )
    _solve(
        problem if is_k_major(result) or 1 in result.shape[-2:] else problem.transposed(), algorithm
    )
    return out


def _solve(problem: Problem, algorithm: str | None) -> None:
    out = problem.out
    terms = [x for x in (problem.c, problem.bias, *problem.arguments) if isinstance(x, cl.Array)]
    # A term that is `out` itself is safe, since each element is read just before it is written.
    others = [term for term in terms if not operands.coincide(term, out)]
    if not any(map(out.overlaps, [problem.a, problem.b, *others])):
        algorithms.choose(problem, algorithm).run()
        return
    scratch = cl.empty(out.shape, out.dtype, like=out)
    algorithms.choose(replace(problem, out=scratch), algorithm).run()
    copy(scratch, out)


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
