"""`ops.attention` and `ops.attention_backward`."""

from collections.abc import Callable, Sequence
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.attention import running
from cubelet.ops.attention.filling import fill
from cubelet.ops.attention.forward import sums_of
from cubelet.ops.attention.paged import Paged
from cubelet.ops.attention.statement import Statement
from cubelet.ops.copies.plans import copy

_NUMBERS = "scale", "softcap", "dropout", "seed"


@cl.replayed(inputs=_NUMBERS, any_length=True)
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Any = None,
    mask_args: Sequence[Any] = (),
    softcap: float | None = None,
    sinks: Any = None,
    score: Callable[..., Any] | None = None,
    score_args: Sequence[Any] = (),
    key_lengths: Any = None,
    offsets: tuple[Any, Any] | None = None,
    dropout: float = 0,
    seed: Any = None,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v`, for arrays of (batch, heads, length, depth).

    `causal` and `window` align the last query with the last key. A query that sees no key gives
    zeros. With `return_lse`, each row's log-sum-exp comes too, in f32.
    """
    stated = Statement(
        q, k, v, scale=scale, causal=causal, window=window, mask=mask, mask_args=mask_args,
        softcap=softcap, sinks=sinks, score=score, score_args=score_args, key_lengths=key_lengths,
        offsets=offsets, dropout=dropout, seed=seed,
    )  # fmt: skip
    operands.require_choice("return_lse", return_lse, [False, True])
    results = _Results(stated)
    out, result = results.add("out", out, q, stated.result_shape)
    lse = cl.empty(stated.result_shape[:3], cl.f32, like=q) if return_lse else None
    if result.size:
        running.attend(stated, result, cl.view(lse) if return_lse else None)
        results.finish()
    return (out, lse) if return_lse else out


@cl.replayed(inputs=_NUMBERS, any_length=True)
def attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    deterministic: bool = False,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Any = None,
    mask_args: Sequence[Any] = (),
    softcap: float | None = None,
    sinks: Any = None,
    score: Callable[..., Any] | None = None,
    score_args: Sequence[Any] = (),
    key_lengths: Any = None,
    offsets: tuple[Any, Any] | None = None,
    dropout: float = 0,
    seed: Any = None,
    grad_lse: Any = None,
    grad_q: Any = None,
    grad_k: Any = None,
    grad_v: Any = None,
    grad_sinks: Any = None,
    grad_mask: Any = None,
) -> tuple[Any, Any, Any]:
    """The gradients of `q`, `k` and `v`, given that of `out` and the options of the forward call.

    `grad_lse` is read. The other `grad_` arrays are written, and the last two only if they are
    given. With `deterministic`, the gradient of `q` too repeats bit for bit, at some cost in speed.
    """
    if isinstance(k, Paged) or isinstance(v, Paged):
        raise cl.ArgumentError("Paged keys and values have no gradient; pass plain arrays")
    stated = Statement(
        q, k, v, scale=scale, causal=causal, window=window, mask=mask, mask_args=mask_args,
        softcap=softcap, sinks=sinks, score=score, score_args=score_args, key_lengths=key_lengths,
        offsets=offsets, dropout=dropout, seed=seed,
    )  # fmt: skip
    operands.require_choice("deterministic", deterministic, [False, True])
    dtype, shape = stated.q.dtype, stated.result_shape
    grad = stated.array("grad", grad, [dtype], shape)
    out = stated.array("out", out, dict.fromkeys([dtype, sums_of(dtype)]), shape)
    lse = stated.array("lse", lse, [cl.f32, cl.f64], shape[:3])
    if grad_lse is not None:
        grad_lse = stated.array("grad_lse", grad_lse, operands.FLOATS, shape[:3])
    results = _Results(stated)
    grad_q, _ = results.add("grad_q", grad_q, q, stated.q.shape)
    grad_k, _ = results.add("grad_k", grad_k, k, stated.k.shape)
    grad_v, _ = results.add("grad_v", grad_v, v, stated.v.shape)
    if grad_sinks is not None:
        if sinks is None:
            raise cl.ArgumentError("argument `grad_sinks` needs `sinks`")
        results.add("grad_sinks", grad_sinks, sinks, shape[1:2])
    if grad_mask is not None:
        if "mask" not in stated.arrays or not stated.arrays["mask"].dtype.is_float:
            raise cl.ArgumentError("argument `grad_mask` needs an array of floats as `mask`")
        results.add("grad_mask", grad_mask, mask, stated.scores_shape)
    if out.size:
        running.differentiate(stated, grad, out, lse, grad_lse, results.arrays, deterministic)
    else:
        for result in results.arrays.values():
            fill(result, 0.0)
    results.finish()
    return grad_q, grad_k, grad_v


class _Results:
    """Where kernels write. An array that overlaps an input is written last, from a copy."""

    def __init__(self, stated: Statement) -> None:
        self._stated = stated
        self._given: dict[str, cl.Array] = {}
        self.arrays: dict[str, cl.Array] = {}

    def add(self, name: str, given: Any, like: Any, shape: tuple[int, ...]) -> tuple[Any, cl.Array]:
        """What the op returns, and what a kernel writes."""
        dtype = cl.view(like).dtype
        if given is None:
            given = cl.empty(shape, dtype, like=like)
            return given, self.arrays.setdefault(name, cl.view(given))
        array = operands.array(name, given)
        operands.require_one_device({"q": self._stated.q, name: array})
        operands.require_result(array, shape, name)
        operands.dtype(name, array.dtype, dict.fromkeys([dtype, sums_of(dtype)]))
        for other, earlier in self._given.items():
            if array.overlaps(earlier):
                raise cl.ArgumentError(f"arguments `{other}` and `{name}` overlap")
        self._given[name] = array
        if any(array.overlaps(x) for x in self._stated.arrays.values()):
            array = cl.empty(shape, array.dtype, like=array)
        return given, self.arrays.setdefault(name, array)

    def finish(self) -> None:
        for name, array in self._given.items():
            if self.arrays[name] is not array:
                copy(self.arrays[name], array)
