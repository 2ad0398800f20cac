"""The operators `cubelet::norm` and `cubelet::norm_backward`, for RMS norm and layer norm."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import cubelet as cl
from cubelet.ops.norms import plans
from cubelet.ops.reductions.rules import widened
from cubelet.torch import formulas, operands
from cubelet.torch.eager import Rule
from cubelet.torch.registry import register


def rms_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    eps: float | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.rms_norm`."""
    operands.require_floats(input=input, weight=weight)
    eps = torch.finfo(operands.wide_type(input)).eps if eps is None else eps
    return _over_last_axes(input, normalized_shape, weight, None, eps, centres=False)


def layer_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    """`torch.nn.functional.layer_norm`."""
    operands.require_floats(input=input, weight=weight, bias=bias)
    return _over_last_axes(input, normalized_shape, weight, bias, eps, centres=True)


def _over_last_axes(x: Any, shape: Any, weight: Any, bias: Any, eps: float, centres: bool) -> Any:
    shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not shape or tuple(x.shape[-len(shape) :]) != shape:
        raise cl.ArgumentError(
            f"argument `normalized_shape` is {shape}; expected the last axes of {tuple(x.shape)}"
        )
    operands.require_shape("weight", weight, shape)
    operands.require_shape("bias", bias, shape)
    if len(shape) == 1:
        return norm(x, weight, bias, eps, centres)[0]
    rows, weight, bias = (y if y is None else y.flatten(-len(shape)) for y in (x, weight, bias))
    return norm(rows, weight, bias, eps, centres)[0].view(x.shape)


@cl.replayed(any_length=True)
def _run(x: Any, weight: Any, bias: Any, eps: float, centres: bool) -> tuple[Any, Any]:
    dtype = cl.view(x).dtype
    out = cl.empty(x.shape, dtype, like=x)
    statistics = cl.empty((*x.shape[:-1], 1 + centres), widened(dtype), like=x)
    source, weight, bias, result, saved = operands.views(x, weight, bias, out, statistics)
    plans.forward(source, weight, bias, result, float(eps), centres, statistics=saved)
    return out, statistics


def _fake(x: Any, weight: Any, bias: Any, eps: float, centres: bool) -> tuple[Any, Any]:
    statistics = x.new_empty((*x.shape[:-1], 1 + centres), dtype=operands.wide_type(x))
    return x.new_empty(x.shape), statistics


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.eps = inputs[3]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
    if grad is None:
        return (None,) * 5
    x, weight, bias, statistics = ctx.saved_tensors
    needs = [y is not None and ctx.needs_input_grad[n] for n, y in enumerate((x, weight, bias))]
    if formulas.is_needed(grad):
        formula = partial(formulas.norm, eps=ctx.eps, centres=statistics.shape[-1] == 2)
        return *formulas.gradients(formula, (x, weight, bias), needs, grad), None, None
    found = _norm_backward(grad, x, weight, bias if needs[2] else None, statistics, needs[1])
    return (
        *(y if is_needed else None for y, is_needed in zip(found, needs, strict=True)),
        None,
        None,
    )


def _run_backward(
    grad: Any, x: Any, weight: Any, bias: Any, statistics: Any, needs_weight: bool
) -> Any:
    """`bias` is given only if its gradient is needed."""
    found = _gradients(grad, x, weight, bias, statistics, needs_weight)
    return operands.with_placeholders(found, (True, needs_weight, bias is not None), x)


@cl.replayed(any_length=True)
def _gradients(
    grad: Any, x: Any, weight: Any, bias: Any, statistics: Any, needs_weight: bool
) -> Any:
    models = x, weight if needs_weight else None, bias
    found = [None if y is None else cl.empty(y.shape, y.dtype, like=y) for y in models]
    grad, x, weight, saved, of_x, *others = operands.views(grad, x, weight, statistics, *found)
    plans.backward(grad, x, weight, saved, of_x, others, centres=bool(saved.shape[-1] == 2))
    return tuple(y for y in found if y is not None)


def _fake_backward(
    grad: Any, x: Any, weight: Any, bias: Any, statistics: Any, needs_weight: bool
) -> Any:
    models = x, weight if needs_weight else None, bias
    return tuple(x.new_empty(0) if y is None else y.new_empty(y.shape) for y in models)


norm = register(
    "norm(Tensor x, Tensor? weight, Tensor? bias, float eps, bool centres) -> (Tensor, Tensor)",
    _run, _fake, Rule(_save, _backward), autocast=False,
)  # fmt: skip
_norm_backward = register(
    "norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor statistics, "
    "bool needs_weight) -> (Tensor, Tensor, Tensor)",
    _run_backward, _fake_backward, None, autocast=False,
)  # fmt: skip
