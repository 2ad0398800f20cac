"""A linear layer whose weights are an `ops.Quantised`. They get no gradient, but its input does."""

from typing import Any

import torch

import cubelet as cl
from cubelet import ops
from cubelet.torch import autocast, operands, products


@cl.graph_break
def linear(x: Any, weight: ops.Quantised, bias: Any, epilogue: Any, arguments: Any) -> Any:
    """None if the epilogue needs a gradient, which takes `dequantised` weights."""
    x, bias = autocast.narrowed(x), autocast.narrowed(bias)
    operands.require_floats(x=x, bias=bias)
    products.require_linear_shapes(x, weight)
    if not (torch.is_grad_enabled() and any(map(_requires_grad, (x, bias, *arguments)))):
        return _product(x, weight, bias, epilogue, tuple(arguments))
    return _Linear.apply(x, weight, bias) if epilogue is None else None


def _requires_grad(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


@cl.graph_break
def dequantised(weight: ops.Quantised, like: torch.Tensor) -> Any:
    return ops.dequantise(weight, out=like.new_empty(weight.shape))


@cl.replayed(any_length=True)
def _product(x: Any, weight: ops.Quantised, bias: Any, epilogue: Any, arguments: Any) -> Any:
    """All of a batch's rows share one pass over the weights."""
    out = cl.empty((*x.shape[:-1], weight.shape[0]), x.dtype, like=x)

    def by_rows(term: Any) -> Any:
        if not getattr(term, "ndim", 0) > 1:
            return term
        return products.as_rows(cl.view(term).broadcast_to(out.shape))

    terms = {"bias": by_rows(bias), "epilogue_args": tuple(map(by_rows, arguments))}
    ops.matmul(products.as_rows(x), weight.T, epilogue=epilogue, out=products.as_rows(out), **terms)
    return out


class _Linear(torch.autograd.Function):
    """Wide weights exist only during this layer's backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: ops.Quantised, bias: Any) -> Any:
        ctx.weight, ctx.bias_shape = weight, None if bias is None else bias.shape
        return _product(x, weight, bias, None, ())

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, None, Any]:
        needs_x, _, needs_bias = ctx.needs_input_grad
        of_x = products.matmul(grad, dequantised(ctx.weight, grad)) if needs_x else None
        return of_x, None, grad.sum_to_size(ctx.bias_shape) if needs_bias else None
