"""`cubelet.torch.attention`, and the same under PyTorch's own signature."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import cubelet as cl
from cubelet import ops
from cubelet.torch import attention_operators, autocast, functions
from cubelet.torch.attention_operators import RareArguments
from cubelet.torch.eager import is_watched

_Paged = ops.Paged


def attention(
    q: torch.Tensor,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Any = None,
    mask_args: Sequence[Any] = (),
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    score: Callable[..., Any] | None = None,
    score_args: Sequence[Any] = (),
    key_lengths: torch.Tensor | None = None,
    offsets: tuple[torch.Tensor, torch.Tensor | None] | None = None,
    dropout: float = 0,
    seed: int | torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`ops.attention`, with gradients for `q`, `k`, `v`, `sinks` and an additive `mask`.

    Without a `seed`, dropout draws one from PyTorch's generator.
    """
    rare: dict[str, Any] = {}
    if isinstance(k, _Paged):
        k, rare["key_table"] = k.pages, k.table
    if isinstance(v, _Paged):
        v, rare["value_table"] = v.pages, v.table
    if softcap is not None:
        rare["softcap"] = softcap
    if key_lengths is not None:
        rare["key_lengths"] = key_lengths
    if offsets is not None:
        rare["query_starts"], rare["key_starts"] = _pair("offsets", offsets)
    if dropout:
        rare["dropout"], rare["seed"] = dropout, _seed(seed, q)
    function = mask if callable(mask) else None
    if score is not None or function is not None or len(score_args) or len(mask_args):
        rare.update(_functions(score, score_args, function, mask_args))
    before, after = (None, None) if window is None else _pair("window", window)
    operands = q, k, v, mask if function is None else None, sinks
    last = RareArguments(**rare) if rare else ()
    out, lse = _attend(*operands, scale, causal, before, after, return_lse, *last)
    return (out, lse) if return_lse else out


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention`, for depths up to 256."""
    q, k, v, mask, leading = query, key, value, attn_mask, None
    of_q, of_k, of_v = q.shape, k.shape, v.shape
    is_usual = len(of_q) == len(of_k) == len(of_v) == 4 and of_q[0] == of_k[0] == of_v[0]
    if not is_usual or of_k[1] != of_v[1] or not (enable_gqa or of_q[1] == of_k[1]):
        q, k, v, mask, leading = _with_four_axes(q, k, v, mask, enable_gqa)
    queries, keys, after = of_q[-2], of_k[-2], None
    # PyTorch aligns the first query with the first key, and `causal` the last with the last.
    if is_causal and queries > keys:
        is_causal, after = False, queries - keys
    elif is_causal and queries < keys == of_v[-2]:
        k, v = k[:, :, :queries], v[:, :, :queries]
        mask = mask[..., :queries] if mask is not None and mask.shape[-1:] == (keys,) else mask
    rare = RareArguments(dropout=dropout_p, seed=_seed(None, q)) if dropout_p else ()
    out, _ = _attend(q, k, v, mask, None, scale, is_causal, None, after, False, *rare)
    return out if leading is None else out.reshape(*leading, *out.shape[2:])


def _attend(
    q: Any, k: Any, v: Any, mask: Any, sinks: Any,
    scale: Any, causal: bool, before: Any, after: Any, has_lse: bool, *rare: Any,
) -> Any:  # fmt: skip
    """Autocast is applied here, since it must leave the sinks and a function's tensors alone."""
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast.narrowed(q), autocast.narrowed(k), autocast.narrowed(v)
    if not (has_lse or rare or is_watched()) and mask is sinks is None:
        out = attention_operators.attend_usually(q, k, v, scale, causal, before, after)
        if out is not None:
            return out, None
    if not has_lse and torch.is_grad_enabled():
        has_lse = any([getattr(x, "requires_grad", False) for x in (q, k, v, mask, sinks)])  # noqa: C419
    return attention_operators.attention(
        q, k, v, mask, sinks, scale, causal, before, after, has_lse, *rare
    )


def _pair(name: str, value: Any) -> Any:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise cl.ArgumentError(f"argument `{name}` is a {type(value).__name__}; expected a pair")
    return value


def _seed(seed: Any, q: Any) -> Any:
    """On the device, where a CUDA graph draws a new one at each replay."""
    if seed is None:
        return torch.randint(2**63 - 1, (), device=q.device)
    if isinstance(seed, torch.Tensor):
        return seed
    if not isinstance(seed, int) or not 0 <= seed < 2**64:
        raise cl.ArgumentError(f"argument `seed` is {seed!r}; expected an integer of 64 bits")
    return torch.full((), seed - (seed >> 63 << 64), dtype=torch.int64, device=q.device)


def _functions(score: Any, score_args: Any, mask: Any, mask_args: Any) -> dict[str, Any]:
    for name, given in ("score_args", score_args), ("mask_args", mask_args):
        if not isinstance(given, (tuple, list)):
            raise cl.ArgumentError(f"argument `{name}` is no tuple of tensors and numbers")
    if score is not None and not callable(score):
        raise cl.ArgumentError(f"argument `score` is a {type(score).__name__}; expected a function")
    tensors, numbers, kinds = functions.split_arguments([*score_args, *mask_args])
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise cl.UnsupportedError(
            "`score_args` and `mask_args` get no gradient. Detach them, or pass a learned bias as "
            "an additive `mask`"
        )
    return {
        "score": None if score is None else functions.name_of(score),
        "mask_function": None if mask is None else functions.name_of(mask),
        "tensors": tensors or None,
        "numbers": numbers or None,
        "kinds": kinds,
        "score_arity": len(score_args),
    }


def _with_four_axes(q: Any, k: Any, v: Any, mask: Any, has_groups: bool) -> tuple[Any, ...]:
    """PyTorch takes any leading axes, which broadcast. The last item is the result's."""
    shapes = [tuple(x.shape) for x in (q, k, v)]
    refusal = "`query`, `key` and `value` have the shapes {}, {} and {}, which do not fit together"
    if min(map(len, shapes)) < 2 + has_groups:
        raise cl.ArgumentError(refusal.format(*shapes))
    heads = [x[-3] if len(x) > 2 else 1 for x in shapes]
    key_heads = heads[1] if heads[1] == heads[2] and (has_groups or heads[1] == 1) else None
    if has_groups and key_heads is None:
        k, v = (x.repeat_interleave(heads[0] // x.shape[-3], -3) for x in (k, v))
    outer = [q.shape[:-2]]
    outer += [(*x.shape[:-3], 1) if key_heads and x.ndim > 2 else x.shape[:-2] for x in (k, v)]
    try:
        leading: Any = torch.broadcast_shapes(*outer)
    except RuntimeError:
        advice = "; for fewer heads of keys, pass `enable_gqa=True`" * (not has_groups)
        raise cl.ArgumentError(refusal.format(*shapes) + advice) from None
    batch, all_heads = (1, *leading[:-1]), leading[-1] if leading else 1

    def flat(x: Any, heads: int, matrix: Sequence[int]) -> Any:
        return x.expand(*batch, heads, *matrix).flatten(0, -4)

    if mask is not None and mask.ndim > 3 and len(leading) > 2:
        mask = flat(mask, mask.shape[-3], mask.shape[-2:])
    k, v = (flat(x, key_heads or all_heads, x.shape[-2:]) for x in (k, v))
    return flat(q, all_heads, q.shape[-2:]), k, v, mask, leading
