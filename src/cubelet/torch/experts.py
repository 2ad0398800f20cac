"""The operator `cubelet::grouped_matmul`, for layers of experts (MoE)."""

import math
from collections.abc import Sequence
from typing import Any

import torch

import cubelet as cl
from cubelet import ops
from cubelet.torch import operands
from cubelet.torch.eager import Rule
from cubelet.torch.registry import precision, register, require_one_float_type


def grouped_matmul(
    x: torch.Tensor, w: torch.Tensor, ends: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`x[ends[e - 1] : ends[e]] @ w[e] + bias[e]` for each expert, and zeros past the last end.

    As in `torch._grouped_mm`, a `w` of two axes gives `x[:, start:end] @ w[start:end]` for each.
    """
    return _grouped_matmul(x, w, ends, bias)


def _run(x: Any, w: Any, ends: Any, bias: Any = None) -> Any:
    _require_operands(x, w, ends, bias)
    return ops.grouped_matmul(x, w, offsets=ends, bias=bias, precision=precision(x, "matmul"))


def _fake(x: Any, w: Any, ends: Any, bias: Any = None) -> Any:
    _require_operands(x, w, ends, bias)
    return x.new_empty((*ends.shape[: 3 - w.ndim], x.shape[0], w.shape[-1]))


def _require_operands(x: Any, w: Any, ends: Any, bias: Any) -> None:
    require_one_float_type(["x", "w", "bias"], x, w, bias)
    operands.require_one_device(x=x, w=w, ends=ends, bias=bias)
    if ends.ndim != 1 or ends.dtype not in (torch.int32, torch.int64):
        found = f"{ends.dtype} of shape {tuple(ends.shape)}"
        raise cl.ArgumentError(f"argument `ends` is {found}; expected a vector of int32 or int64")
    is_fit = x.ndim == 2 and w.ndim in (2, 3) and x.shape[1] == w.shape[-2]
    if not is_fit or (w.ndim == 3 and w.shape[0] != ends.shape[0]):
        raise cl.ArgumentError(
            f"argument `x` has shape {tuple(x.shape)}, and `w` {tuple(w.shape)}; "
            f"expected (tokens, K) and ({ends.shape[0]}, K, N)"
        )
    if bias is not None and w.ndim == 2:
        raise cl.ArgumentError("argument `bias` is for experts, but `w` has two axes")
    operands.require_shape("bias", bias, (ends.shape[0], w.shape[-1]))


def _flops(x_shape: Sequence[int], w_shape: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * math.prod(x_shape) * w_shape[-1]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    (x, w, ends, _), needs = inputs, ctx.needs_input_grad
    ctx.save_for_backward(x if needs[1] else None, w if needs[0] else None, ends)
    ctx.has_experts, ctx.is_column_major = w.ndim == 3, w.stride(-2) == 1


def _backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    """Each form's gradients are products of the two forms, so they have gradients too."""
    (x, w, ends), needs = ctx.saved_tensors, ctx.needs_input_grad
    of_x = of_w = of_bias = None
    if not ctx.has_experts:
        of_x = None if w is None else _grouped_matmul(w, grad.mT, ends).mT
        return of_x, None if x is None else _grouped_matmul(x.mT, grad, ends), None, None
    if w is not None:
        of_x = _grouped_matmul(grad, w.mT, ends)
    if x is not None and ctx.is_column_major:  # as `w` is, or PyTorch would copy it
        of_w = _grouped_matmul(grad.mT, x, ends).mT
    elif x is not None:
        of_w = _grouped_matmul(x.mT, grad, ends)
    if len(needs) > 3 and needs[3]:
        of_bias = _grouped_matmul(grad.new_ones(1, grad.shape[0]), grad, ends)[:, 0]
    return of_x, of_w, None, of_bias


_grouped_matmul = register(
    "grouped_matmul(Tensor x, Tensor w, Tensor ends, Tensor? bias=None) -> Tensor",
    _run, _fake, Rule(_save, _backward), flops=_flops,
)  # fmt: skip
