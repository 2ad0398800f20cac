"""`ops.grouped_matmul`: products of differing sizes, in one launch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.copies.plans import copy
from cubelet.ops.matmul.algorithms.settings import Algorithm, algorithm_of
from cubelet.ops.matmul.instruction_types import packed_in_words
from cubelet.ops.matmul.lists import MatrixList, is_k_major
from cubelet.ops.matmul.ragged import listed
from cubelet.ops.matmul.ragged import running as ragged
from cubelet.ops.matmul.running import Tactics
from cubelet.ops.matmul.statement import Product, disjoint, renaming_arguments
from cubelet.ops.matmul.task import Task


@cl.graph_break
def grouped_matmul(
    a: Any,
    b: Any,
    *,
    offsets: Any = None,
    gather: Any = None,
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
    algorithm: Algorithm | str | None = None,
) -> Any:
    """A product for each group. `offsets` has the end of each, on the device.

    - For `a` of (tokens, K) and `b` of (groups, K, N), a group's rows are multiplied by its matrix
      of `b`, and get its row of `bias`. With `gather`, token `i` is the row `a[gather[i]]`.
    - For `a` of (M, tokens) and `b` of (tokens, N), the result has each group's sum over tokens.
    - Without `offsets`, `a`, `b`, `bias`, `c` and `out` are lists, each of one type. The result is
      `[matmul(a[i], b[i], bias=bias[i], c=c[i], out=out[i], ...) for i in range(len(a))]`.
    """
    wanted = algorithm_of(algorithm)
    options: dict[str, Any] = {
        "alpha": alpha,
        "beta": beta,
        "epilogue": epilogue,
        "epilogue_args": epilogue_args,
        "acc_dtype": acc_dtype,
        "precision": precision,
    }
    if offsets is not None:
        options |= {"bias": bias, "c": c, "out": out, "out_dtype": out_dtype}
        return ragged.product(a, b, offsets, gather, wanted=wanted, **options)
    if gather is not None or len(epilogue_args):
        raise cl.ArgumentError("argument `gather` or `epilogue_args` is given without `offsets`")
    if c is None and out is None and wanted is None and isinstance(a, (list, tuple)):
        found = listed.products(a, b, bias, out_dtype=out_dtype, **options)
        if found is not None:
            return found
    given: dict[str, Any] = {"a": a, "b": b, "bias": bias, "c": c, "out": out}
    lists = {name: x for name, x in given.items() if x is not None or name in ("a", "b")}
    viewed = {name: _viewed(name, members, a) for name, members in lists.items()}
    results, tasks = [], []
    for n in range(len(a)):
        arrays: Any = {name: members[n] for name, members in viewed.items() if name != "out"}
        with renaming_arguments(**{name: f"{name}[{n}]" for name in lists}):
            stated = Product(**arrays, **options)
            stated.like = a[n]
            made, task = stated.task(out and out[n], out_dtype, None)
        results += made
        tasks.append(packed_in_words(task, wanted))
    if tasks := [task for task in tasks if task.outs[0].size]:
        _solve(tasks if out is None else _apart(tasks), wanted)
    return results


def _viewed(name: str, members: Any, a: Sequence[Any]) -> list[cl.Array]:
    if not isinstance(members, (list, tuple)):
        kind = type(members).__name__
        raise cl.ArgumentError(f"argument `{name}` is a {kind}; expected a list, or `offsets`")
    if len(members) != len(a):
        raise cl.ArgumentError(
            f"argument `{name}` has {len(members)} members, and `a` has {len(a)}"
        )
    arrays = {f"{name}[{n}]": operands.array(f"{name}[{n}]", x) for n, x in enumerate(members)}
    for member, array in arrays.items():
        operands.require_one_device({f"{name}[0]": arrays[f"{name}[0]"], member: array})
        if array.ndim > 2 or array.dtype is not arrays[f"{name}[0]"].dtype:
            expected = f"at most two axes, and the type of `{name}[0]`"
            raise cl.ArgumentError(f"argument `{member}` is {array!r}; expected {expected}")
    return list(arrays.values())


def _apart(tasks: list[Task]) -> list[Task]:
    """With a copy of each input that any result overlaps."""
    outs = [task.outs[0] for task in tasks]
    starts, ends = np.array([_bounds(out) for out in outs], np.uint64).T

    def overlapped(array: cl.Array) -> int:
        start, end = _bounds(array)
        return sum(outs[n].overlaps(array) for n in np.flatnonzero((starts < end) & (start < ends)))

    if any(overlapped(out) > 1 for out in outs):
        raise cl.ArgumentError("argument `out` has two members that overlap")
    return [disjoint(task, lambda x: overlapped(x) > 0) for task in tasks]


def _solve(tasks: list[Task], wanted: Algorithm | None) -> None:
    outs = [task.outs[0] for task in tasks]
    first, written = tasks[0], _spannable(outs, is_read=False)
    a, b = _spannable([task.a for task in tasks]), _spannable([task.b for task in tasks])
    terms: dict[str, Any] = {
        name: _spannable([getattr(task.terms, name) for task in tasks])
        for name in ("c", "bias")
        if getattr(first.terms, name) is not None
    }
    joined = first._replace(a=a, b=b, outs=(written,), terms=first.terms._replace(**terms))
    Tactics(wanted).solve(joined, may_repack=False)
    for result, out in zip(written.matrices, outs, strict=True):
        if result is not out:
            copy(result, out)


def _bounds(array: cl.Array) -> tuple[int, int]:
    """Its first byte, and the one past its last."""
    reaches = [max(n - 1, 0) * step for n, step in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(x, 0) for x in reaches), sum(max(x, 0) for x in reaches) + 1
    return array.address + low * array.dtype.itemsize, array.address + high * array.dtype.itemsize


def _spannable(matrices: list[cl.Array], is_read: bool = True) -> MatrixList:
    """Where a kernel cannot reach from one allocation to another, they move to a single one."""
    if (whole := MatrixList(tuple(matrices))).memory is not None:
        return whole
    are_transposed = [not is_k_major(x) for x in matrices]
    sources = [
        operands.distinct(x.T if is_transposed else x)
        for x, is_transposed in zip(matrices, are_transposed, strict=True)
    ]
    copies = cl.empty_together(*[(x.shape, x.dtype) for x in sources], device=matrices[0].device)
    for source, destination in zip(sources, copies, strict=True) if is_read else ():
        copy(source, destination)
    restored = (
        x.T if is_transposed else x for x, is_transposed in zip(copies, are_transposed, strict=True)
    )
    return MatrixList(
        tuple(x.broadcast_to(y.shape) for x, y in zip(restored, matrices, strict=True))
    )
