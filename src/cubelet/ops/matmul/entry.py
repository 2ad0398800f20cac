"""`ops.matmul`, its BLAS-style form, and the list of its algorithms."""

from collections.abc import Callable, Sequence
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.algorithms import choice
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.describing import described
from cubelet.ops.matmul.factors import Planar, by_groups, deinterleaved
from cubelet.ops.matmul.instruction_types import in_instruction_types
from cubelet.ops.matmul.running import Tactics
from cubelet.ops.matmul.sparse.weights import Sparse, SparseTransposed
from cubelet.ops.matmul.statement import Product, disjoint, renaming_arguments, row_major
from cubelet.ops.matmul.task import Task
from cubelet.ops.operands import require_choice, transposed
from cubelet.ops.quantisation.quantised import Quantised, Transposed

_SPARSE = Sparse, SparseTransposed
_TRANSPOSES = [False, True, "n", "t", "c", "N", "T", "C"]


@cl.replayed(inputs=["alpha", "beta"], any_length=True)
def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    c: Any = None,
    alpha: complex = 1,
    beta: complex = 0,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
    out: Any = None,
    out_dtype: Any = None,
    precision: str = "exact",
    acc_dtype: Any = None,
    split_k: int | None = None,
    split_k_mode: str = "parallel",
    algorithm: Algorithm | str | None = None,
    conjugate: Sequence[bool] = (False, False),
    complex_form: str = "4m",
    combine: str | None = None,
    layout: str = "strided",
) -> Any:
    """`epilogue(alpha * a @ b + beta * c + bias, *epilogue_args)`, rounded once.

    Shapes follow `np.matmul`. `bias`, `c` and the arrays among `epilogue_args` broadcast to the
    result, which is `out` if that is given, and else an array of the same kind as `a`. If the
    epilogue returns a tuple, so does this, and `out` and `out_dtype` may be tuples.
    """
    tactics = Tactics.of(algorithm, split_k, split_k_mode)
    stated, sparsity = _stated(
        a, b, layout,
        bias=bias, c=c, alpha=alpha, beta=beta, epilogue=epilogue, epilogue_args=epilogue_args,
        precision=precision, acc_dtype=acc_dtype, conjugate=conjugate, complex_form=complex_form,
        combine=combine,
    )  # fmt: skip

    def solve(task: Task) -> None:
        if sparsity:
            if sparsity.solved(task, tactics):
                return
            task = sparsity.expanded(task)
        task = in_instruction_types(row_major(task), tactics.wanted)
        tactics.solve(task if out is None else disjoint(task, task.overwrites))

    return stated.solved(solve, out, out_dtype)


@cl.graph_break
def matmul_algorithms(a: Any, b: Any, **options: Any) -> list[choice.Offer]:
    """For `matmul(a, b, **options)`: each algorithm's `name`, and its `variants` or its `obstacle`.

    They are ranked by the heuristic, so the first variant of the first is the one that would run.
    """
    fixed = options.pop("algorithm", None), options.pop("split_k", None)
    wanted, split_k, _ = tactics = Tactics.of(*fixed, options.pop("split_k_mode", "parallel"))
    out, out_dtype = options.pop("out", None), options.pop("out_dtype", None)
    stated, sparsity = _stated(a, b, **options)
    _, task = stated.task(out, out_dtype, stated.output_count(out, out_dtype))
    if sparsity and (problem := sparsity.problem(task, tactics)):
        return choice.offers(problem, task.sizes[2], wanted, split_k)
    task = in_instruction_types(row_major(sparsity.expanded(task) if sparsity else task), wanted)
    return choice.offers(described(task), task.sizes[2], wanted, split_k)


@cl.replayed(inputs=["alpha", "beta"], any_length=True)
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    trans_a: bool | str = False,
    trans_b: bool | str = False,
    **options: Any,
) -> Any:
    """`c = alpha * op(a) @ op(b) + beta * c`, in place, or into a new array if there is no `c`.

    `op` transposes for True or "t", and for "c" conjugates too.
    With `beta` 0, `c` is never read. Other options are
    `matmul`'s.
    """
    if not options.keys().isdisjoint({"out", "conjugate", "layout"}):
        raise cl.ArgumentError("argument `out`, `conjugate` or `layout` is not for gemm")
    left, right = _transposed_if("a", a, trans_a), _transposed_if("b", b, trans_b)
    options |= {"c": c, "alpha": alpha, "beta": beta, "out": c}
    with renaming_arguments(out="c"):
        return matmul(
            left, right, conjugate=(trans_a in ("c", "C"), trans_b in ("c", "C")), **options
        )


def _transposed_if(name: str, operand: Any, choice: Any) -> Any:
    """It stays an array of its own kind, which the result takes after."""
    require_choice(f"trans_{name}", choice, _TRANSPOSES)
    if isinstance(operand, Planar):
        return Planar(
            *(_transposed_if(name, part, choice) for part in (operand.real, operand.imag))
        )
    is_kept = choice in (False, "n", "N")
    if isinstance(operand, (Quantised, Transposed, *_SPARSE)):
        return operand if is_kept else operand.T
    if getattr(operand, "ndim", 0) < 2:
        shape = operands.array(name, operand).shape
        raise cl.ArgumentError(f"argument `{name}` has shape {shape}; expected matrices")
    if is_kept:
        return operand
    return transposed(operand) if isinstance(operand, cl.Array) else operand.mT


def _stated(a: Any, b: Any, layout: str = "strided", **terms: Any) -> tuple[Product, Any]:
    """With its `Sparsity`, if it has one."""
    require_choice("layout", layout, ("strided", "interleaved"))
    if layout == "strided" and not (isinstance(a, _SPARSE) or isinstance(b, _SPARSE)):
        return Product(a, b, **terms), None
    if layout == "strided":
        from cubelet.ops.matmul.sparse import stating  # which few programs need

        *plain, sparsity = stating.stand_ins(a, b)
        stated = Product(*plain, **terms)
        stated.like = stating.kind_of(a, stated.like)
        return stated, sparsity
    left, right = deinterleaved(a, b)
    terms["bias"] = by_groups(terms.get("bias"), right)
    if isinstance(arguments := terms.get("epilogue_args"), (tuple, list)):
        terms["epilogue_args"] = [by_groups(argument, right) for argument in arguments]
    stated = Product(left, right, **terms)
    stated.like = a
    return stated, None
