"""The operators `cubelet::matmul` and `cubelet::linear`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import cubelet as cl
from cubelet import ops
from cubelet.torch import eager
from cubelet.torch.eager import Rule
from cubelet.torch.registry import precision, register, register_composite, require_one_float_type


def matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`torch.matmul(a, b) + bias`, rounded once."""
    return _matmul(a, b, bias)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`torch.nn.functional.linear`."""
    return _linear(x, weight, bias)


def _run_matmul(a: Any, b: Any, bias: Any = None) -> Any:
    return product(a, b, bias, False, precision(a, "matmul"))


def _run_linear(x: Any, weight: Any, bias: Any) -> Any:
    return product(x, weight, bias, True, precision(x, "matmul"))


@cl.replayed(any_length=True)
def product(a: Any, b: Any, bias: Any, is_linear: bool, precision: str) -> Any:
    """A linear layer's weight is `b` transposed."""
    require_one_float_type(["a", "b", "bias"], a, b, bias)
    if is_linear:
        require_linear_shapes(a, b)
        b = cl.view(b).T
    is_batch_of_rows = a.ndim > 2 and b.ndim == 2 and (bias is None or bias.ndim < 2)
    if not is_batch_of_rows or a.shape[-1] != b.shape[0]:
        return ops.matmul(a, b, bias=bias, precision=precision)
    out = cl.empty((*a.shape[:-1], b.shape[1]), a.dtype, like=a)
    ops.matmul(as_rows(a), b, bias=bias, precision=precision, out=as_rows(out))
    return out


def as_rows(x: Any) -> cl.Array:
    """One matrix, which is a copy only if the strides allow no view."""
    viewed = cl.view(x)
    if viewed.ndim == 2:
        return viewed
    shape = math.prod(viewed.shape[:-1]), viewed.shape[-1]
    try:
        return viewed.reshape(shape)
    except cl.ArgumentError:
        return cl.view(ops.contiguous(x)).reshape(shape)


@cl.replayed(any_length=True)
def _gradients(
    grad: Any, a: Any, b: Any, needs_bias: bool, is_linear: bool, b_order: Any, precision: str
) -> tuple[Any, ...]:
    """Of `product`, for a `b` of two axes. That of `a` needs `b`, and that of `b` needs `a`."""
    rows, found = as_rows(grad), []
    if b is not None:
        right = cl.view(b) if is_linear else cl.view(b).T
        found.append(of_a := cl.empty((*grad.shape[:-1], right.shape[1]), grad.dtype, like=grad))
        ops.matmul(rows, right, conjugate=(False, True), precision=precision, out=as_rows(of_a))
    if a is not None:
        left, right = (rows, as_rows(a)) if is_linear else (as_rows(a), rows)
        shape, conjugate = (left.shape[1], right.shape[1]), (not is_linear, is_linear)
        found.append(of_b := cl.empty(shape, grad.dtype, like=grad, order=b_order))
        ops.matmul(left.T, right, conjugate=conjugate, precision=precision, out=of_b)
    if needs_bias:
        found.append(ops.sum(rows, 0, out=cl.empty(rows.shape[1], grad.dtype, like=grad)))
    return tuple(found)


def _fake(a: Any, b: Any, bias: Any = None) -> Any:
    require_one_float_type(["a", "b", "bias"], a, b, bias)
    return a.new_empty(torch.matmul(a, b).shape)


def flops(a_shape: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return 2 * math.prod(out_shape) * a_shape[-1]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """In the order of PyTorch's `addmm`, or without a bias of its `mm`, for a checkpoint's sake."""
    (a, b, bias), needs = inputs, ctx.needs_input_grad
    saved = a if needs[1] else None, b if needs[0] else None
    ctx.save_for_backward(*(saved[::-1] if bias is None else saved))
    ctx.outline = outline_of(a, b, bias)


def outline_of(a: Any, b: Any, bias: Any) -> tuple[Any, ...]:
    """What the gradients need to know of operands that may not have been saved."""
    b_shape = b.shape
    is_b_column_major = len(b_shape) > 1 and b.stride()[-2] == 1
    return a.shape, b_shape, None if bias is None else bias.shape, is_b_column_major


def _saved(ctx: Any) -> Any:
    return ctx.saved_tensors[::-1] if ctx.outline[2] is None else ctx.saved_tensors


def _matmul_backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    (a, b), outline = _saved(ctx), ctx.outline
    needs_bias = outline[2] is not None and ctx.needs_input_grad[2]
    found = _in_one_call(grad, a, b, needs_bias, False, outline)
    return found or _by_operators(grad, a, b, needs_bias, *outline)


def _linear_backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    x, weight = _saved(ctx)
    return linear_gradients(grad, x, weight, ctx.needs_input_grad[2], ctx.outline)


def linear_gradients(
    grad: Any, x: Any, weight: Any, needs_bias: bool, outline: Any
) -> tuple[Any, ...]:
    """`x` is given only if the weight's is needed, and `weight` only if that of `x` is."""
    if found := _in_one_call(grad, x, weight, needs_bias, True, outline):
        return found
    x_shape, weight_shape, bias_shape, is_column_major = outline
    outline = x_shape, weight_shape[::-1], bias_shape, not is_column_major
    b = None if weight is None else weight.t()
    of_x, of_b, of_bias = _by_operators(grad, x, b, needs_bias, *outline)
    return of_x, None if of_b is None else of_b.t(), of_bias


def _in_one_call(
    grad: Any, a: Any, b: Any, needs_bias: bool, is_linear: bool, outline: Any
) -> tuple[Any, ...] | None:
    """The usual backward pass, which nothing watches or differentiates. None for any other."""
    if not eager.is_usual_backward(grad, a, b):
        return None
    _, b_shape, bias_shape, is_b_column_major = outline
    if len(b_shape) != 2 or (needs_bias and bias_shape != (b_shape[0 if is_linear else 1],)):
        return None
    name = "cubelet::linear_backward" if is_linear else "cubelet::matmul_backward"
    order = (1, 0) if is_b_column_major else None  # that of `b`, or PyTorch would copy it
    arguments = grad, a, b, needs_bias, is_linear, order, precision(grad, "matmul")
    if (found := eager.attempt(name, _gradients, arguments)) is None:
        return None
    of_a, of_b = None if b is None else found[0], None if a is None else found[b is not None]
    return of_a, of_b, found[-1] if needs_bias else None


def _by_operators(
    given: Any,
    a: Any,
    b: Any,
    needs_bias: bool,
    a_shape: Sequence[int],
    b_shape: Sequence[int],
    bias_shape: Sequence[int] | None,
    is_b_column_major: bool,
) -> tuple[Any, ...]:
    multiply: Callable[..., Any] = torch.matmul if eager.is_transformed(given) else _matmul
    # A vector is a matrix whose other axis the result leaves out.
    left = (1, *a_shape) if len(a_shape) == 1 else a_shape
    right = (*b_shape, 1) if len(b_shape) == 1 else b_shape
    grad = given.unsqueeze(-1) if len(b_shape) == 1 else given
    grad = grad.unsqueeze(-2) if len(a_shape) == 1 else grad
    of_a = of_b = None
    if b is not None:
        of_a = multiply(grad, b.reshape(right).mH).sum_to_size(left).reshape(a_shape)
    if a is not None:
        a = a.reshape(left)
        if len(right) == 2:  # the sum over the batch is then part of the product
            a = a.flatten(0, -2)
            grad = grad.reshape(a.shape[0], right[1])
        of_b = multiply(grad.mT, a.conj()).mT if is_b_column_major else multiply(a.mH, grad)
        of_b = of_b.sum_to_size(right).reshape(b_shape)
    return of_a, of_b, given.sum_to_size(bias_shape) if needs_bias else None


def require_linear_shapes(x: Any, weight: Any) -> None:
    if not x.ndim or len(weight.shape) != 2 or x.shape[-1] != weight.shape[1]:
        shapes = f"`x` has shape {tuple(x.shape)}, and `weight` {tuple(weight.shape)}"
        raise cl.ArgumentError(f"argument {shapes}; expected (..., K) and (N, K)")


def _as_matmul(x: Any, weight: Any, bias: Any = None) -> Any:
    require_linear_shapes(x, weight)
    return _matmul(x, weight.t(), bias)


_matmul = register(
    "matmul(Tensor a, Tensor b, Tensor? bias=None) -> Tensor",
    _run_matmul, _fake, Rule(_save, _matmul_backward), flops=flops,
)  # fmt: skip
_linear = register_composite(
    "linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor", _as_matmul
)
eager.skip_dispatcher(
    _linear, _run_linear, Rule(_save, _linear_backward), narrows=True, composite=_as_matmul
)
