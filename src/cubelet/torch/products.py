"""The operators `cubelet::matmul` and `cubelet::linear`."""

from typing import Any

import torch

import cubelet as cl
from cubelet import ops
from cubelet.torch.registry import (
    Rule,
    precision,
    register,
    register_composite,
    require_dense,
    require_one_float_type,
)


def matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`torch.matmul(a, b) + bias`, rounded once."""
    require_dense("matmul", a, b, bias)
    return _matmul(a, b, bias)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`torch.nn.functional.linear`."""
    require_dense("linear", x, weight, bias)
    return _linear(x, weight, bias)


def _run(a: Any, b: Any, bias: Any = None) -> Any:
    require_one_float_type(["a", "b", "bias"], a, b, bias)
    return ops.matmul(a, b, bias=bias, precision=precision(a, torch.backends.cuda.matmul))


def _fake(a: Any, b: Any, bias: Any = None) -> Any:
    require_one_float_type(["a", "b", "bias"], a, b, bias)
    return a.new_empty(torch.matmul(a, b).shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    (a, b, bias), needs = inputs, ctx.needs_input_grad
    ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None)
    ctx.shapes = a.shape, b.shape, None if bias is None else bias.shape
    ctx.is_b_column_major = b.ndim > 1 and b.stride(-2) == 1


def _backward(ctx: Any, given: Any) -> tuple[Any, ...]:
    (a, b), (a_shape, b_shape, bias_shape) = ctx.saved_tensors, ctx.shapes
    needs = *ctx.needs_input_grad, False  # the dispatcher leaves out a bias of None
    # A vector is a matrix whose other axis the result leaves out.
    left = (1, *a_shape) if len(a_shape) == 1 else a_shape
    right = (*b_shape, 1) if len(b_shape) == 1 else b_shape
    grad = given.unsqueeze(-1) if len(b_shape) == 1 else given
    grad = grad.unsqueeze(-2) if len(a_shape) == 1 else grad
    of_a = of_b = None
    if needs[0]:
        of_a = _matmul(grad, b.reshape(right).mH).sum_to_size(left).reshape(a_shape)
    if needs[1]:
        a = a.reshape(left)
        if len(right) == 2:  # the sum over the batch is then part of the product
            a, grad = a.flatten(0, -2), grad.flatten(0, -2)
        # In the order of `b`, or PyTorch would copy it.
        of_b = _matmul(grad.mT, a.conj()).mT if ctx.is_b_column_major else _matmul(a.mH, grad)
        of_b = of_b.sum_to_size(right).reshape(b_shape)
    return of_a, of_b, given.sum_to_size(bias_shape) if needs[2] else None


def _as_one_product(x: Any, weight: Any, bias: Any = None) -> Any:
    if not x.ndim or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        shapes = f"`x` has shape {tuple(x.shape)}, and `weight` {tuple(weight.shape)}"
        raise cl.ArgumentError(f"argument {shapes}; expected (..., K) and (N, K)")
    if x.ndim <= 2 or (bias is not None and bias.ndim > 1):
        return _matmul(x, weight.t(), bias)
    return _matmul(x.flatten(0, -2), weight.t(), bias).view(*x.shape[:-1], weight.shape[0])


_matmul = register(
    "matmul(Tensor a, Tensor b, Tensor? bias=None) -> Tensor", _run, _fake, Rule(_save, _backward)
)
_linear = register_composite(
    "linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor", _as_one_product
)
