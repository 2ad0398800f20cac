"""`ops.matmul`, its BLAS-style form, and the list of its algorithms."""

from collections.abc import Callable, Sequence
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.algorithms import choice, launching
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.statement import Statement, algorithm_of, disjoint, known_as, row_major
from cubelet.ops.operands import require_choice, transposed

_TRANSPOSES = [False, True, "n", "t", "c", "N", "T", "C"]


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
    split_k_mode: str = "parallel",
    algorithm: Algorithm | str | None = None,
) -> Any:
    """`epilogue(alpha * a @ b + beta * c + bias, *epilogue_args)`, rounded once.

    Shapes follow `np.matmul`. `bias`, `c` and the arrays among `epilogue_args` broadcast to the
    result, which is `out` if that is given, and else an array of the same kind as `a`. If the
    epilogue returns a tuple, so does this, and `out` and `out_dtype` may be tuples.
    """
    result, problem = _stated(
        a, b, out, out_dtype, precision, split_k, split_k_mode,
        bias=bias, c=c, alpha=alpha, beta=beta, epilogue=epilogue, epilogue_args=epilogue_args,
        acc_dtype=acc_dtype,
    )  # fmt: skip
    wanted = algorithm_of(algorithm)
    if problem.outs[0].size:
        problem = disjoint(problem, lambda array: any(map(array.overlaps, problem.outs)))
        chosen = choice.choose(problem, wanted, split_k and int(split_k))
        assert chosen is not None
        launching.run(chosen, is_serial=split_k_mode == "serial")
    return result


def matmul_algorithms(a: Any, b: Any, **options: Any) -> list[choice.Offer]:
    """For `matmul(a, b, **options)`: each algorithm's `name`, and its `variants` or its `obstacle`.

    They are ranked by the heuristic, so the first variant of the first is the one that would run.
    """
    wanted, split_k = algorithm_of(options.pop("algorithm", None)), options.get("split_k")
    return choice.offers(_stated(a, b, **options)[1], wanted, split_k and int(split_k))


@cl.replayed
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    trans_a: bool | str = False,
    trans_b: bool | str = False,
    **options: Any,
) -> Any:
    """`c = alpha * op(a) @ op(b) + beta * c`, in place, or into a new array if there is no `c`.

    `op` transposes for True, "t" or "c". With `beta` 0, `c` is never read. Other options are
    `matmul`'s.
    """
    given = {"a": (a, trans_a), "b": (b, trans_b)}
    left, right = (_transposed_if(name, *pair) for name, pair in given.items())
    if "out" in options:
        raise cl.ArgumentError("argument `out` is not for gemm, whose result goes to `c`")
    stated = Statement(left, right, c=c, acc_dtype=options.get("acc_dtype"))
    with known_as(out="c"):
        (out,) = stated.results(c, options.pop("out_dtype", None), a, None)
    return matmul(left, right, c=c, alpha=alpha, beta=beta, out=out, **options)


def _transposed_if(name: str, operand: Any, choice: Any) -> cl.Array:
    require_choice(f"trans_{name}", choice, _TRANSPOSES)
    viewed = operands.array(name, operand)
    if viewed.ndim < 2:
        raise cl.ArgumentError(f"argument `{name}` has shape {viewed.shape}; expected matrices")
    return viewed if choice in (False, "n", "N") else transposed(viewed)


def _stated(
    a: Any,
    b: Any,
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "exact",
    split_k: int | None = None,
    split_k_mode: str = "parallel",
    **terms: Any,
) -> tuple[Any, Problem]:
    """What the call returns, and the problem."""
    require_choice("precision", precision, ["exact"])
    require_choice("split_k_mode", split_k_mode, ["parallel", "serial"])
    if split_k is not None:
        operands.count("split_k", 1 if split_k is True else split_k)
    stated = Statement(a, b, **terms)
    count = stated.output_count(out, out_dtype)
    results = stated.results(out, out_dtype, a, count)
    return results[0] if count is None else tuple(results), row_major(stated.problem(results))
