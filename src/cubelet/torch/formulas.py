"""What each fused operator means, in PyTorch's own operators.

`accelerate` compares a layer with its formula. A backward pass that is itself differentiated,
batched or in forward mode goes through the formula too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from cubelet.torch import eager, operands


def norm(x: Any, weight: Any, bias: Any, eps: float, centres: bool) -> Any:
    y = x.to(operands.wide_type(x))
    y = y - y.mean(-1, keepdim=True) if centres else y
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def swiglu(gate: Any, up: Any) -> Any:
    return functional.silu(gate) * up


def geglu(gate: Any, up: Any) -> Any:
    return functional.gelu(gate, approximate="tanh") * up


def half_rotated(x: Any) -> Any:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def attention(
    q: Any, k: Any, v: Any, mask: Any, sinks: Any, scale: float | None, causal: bool = False,
    before: int | None = None, after: int | None = None, softcap: float | None = None,
) -> Any:  # fmt: skip
    wide, queries, keys = operands.wide_type(q), q.shape[2], k.shape[2]
    k, v = (x.to(wide).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.to(wide) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    is_seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    is_seen = is_seen.tril(keys - queries) if causal else is_seen
    is_seen = is_seen if after is None else is_seen.tril(keys - queries + after)
    is_seen = is_seen if before is None else is_seen.triu(keys - queries - before)
    if mask is not None and mask.dtype is torch.bool:
        is_seen = is_seen & mask
    elif mask is not None:
        scores = scores + mask
    scores = scores.masked_fill(~is_seen, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(wide).view(-1, 1, 1).expand(*q.shape[:3], 1)], -1)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    return (weights[..., :keys] @ v).to(q.dtype)


def experts(
    x: Any, chosen: Any, shares: Any, gated: Callable[[Any], Any],
    up: Any, down: Any, up_bias: Any, down_bias: Any,
) -> Any:  # fmt: skip
    """It copies an expert for each choice, so it suits only a probe."""

    def project(rows: Any, weight: Any, bias: Any) -> Any:
        product = (rows[..., None, :] @ weight[chosen])[..., 0, :]
        return product if bias is None else product + bias[chosen]

    inner = gated(project(x[:, None], up, up_bias))
    return (project(inner, down, down_bias) * shares[..., None]).sum(1)


def is_needed(grad: Any) -> bool:
    """Whether this backward pass is one that a kernel cannot serve."""
    return torch.is_grad_enabled() or eager.is_transformed(grad)


def gradients(
    formula: Callable[..., Any], inputs: Sequence[Any], needs: Sequence[bool], grad: Any
) -> tuple[Any, ...]:
    """One for each input, which is None where it is not needed."""
    is_recorded, needs = torch.is_grad_enabled(), needs[: len(inputs)]
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Views, since one input may be another, or come from it.
        own = [x.view_as(x) if is_needed else x for x, is_needed in zip(inputs, needs, strict=True)]
        wanted = [x for x, is_needed in zip(own, needs, strict=True) if is_needed]
        found = iter(torch.autograd.grad(formula(*own), wanted, grad, create_graph=is_recorded))
    return tuple(next(found) if is_needed else None for is_needed in needs)
