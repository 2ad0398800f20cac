"""`cubelet::fused_linear`: a linear layer whose product ends with a user's function."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch

import cubelet as cl
from cubelet import ops
from cubelet.ops.reductions.rules import widened
from cubelet.torch import functions, operands, products
from cubelet.torch.eager import Rule
from cubelet.torch.registry import precision, register, require_one_float_type


def linear(
    x: torch.Tensor,
    weight: "torch.Tensor | ops.Quantised",
    bias: torch.Tensor | None = None,
    *,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
) -> torch.Tensor:
    """`torch.nn.functional.linear`, and then `epilogue(element, *epilogue_args)` before it rounds.

    Those arguments are numbers, or tensors that broadcast to the result.
    """
    if not isinstance(weight, torch.Tensor) and isinstance(weight, ops.Quantised):
        from cubelet.torch import quantised  # which few programs need

        if (result := quantised.linear(x, weight, bias, epilogue, epilogue_args)) is not None:
            return result
        weight = quantised.dequantised(weight, x)
    if epilogue is None and not len(epilogue_args):
        return products.linear(x, weight, bias)
    return _fused(x, weight, bias, *for_operator(epilogue, epilogue_args, x, weight, bias))[0]


def for_operator(epilogue: Any, arguments: Any, x: Any, weight: Any, bias: Any) -> tuple[Any, ...]:
    """The last arguments of a fused operator, as `PARAMETERS` names them."""
    if not callable(epilogue):
        raise cl.ArgumentError(f"argument `epilogue` is {epilogue!r}; expected a function")
    operands.require_floats(x=x, weight=weight, bias=bias)
    if not isinstance(arguments, (tuple, list)) or not all(
        isinstance(y, (torch.Tensor, Real)) for y in arguments
    ):
        raise cl.ArgumentError("argument `epilogue_args` must be a tuple of tensors and numbers")
    tensors, numbers, kinds = functions.split_arguments(arguments)
    inputs = [y for y in (x, weight, bias, *tensors) if y is not None]
    keeps_sums = torch.is_grad_enabled() and any(y.requires_grad for y in inputs)
    return tensors, numbers, kinds, functions.name_of(epilogue), keeps_sums


def _fake(x: Any, weight: Any, bias: Any, *others: Any) -> tuple[Any, Any]:
    require_one_float_type(["x", "weight", "bias"], x, weight, bias)
    products.require_linear_shapes(x, weight)
    shape, keeps_sums = (*x.shape[:-1], weight.shape[0]), others[-1]
    return x.new_empty(shape), x.new_empty(shape if keeps_sums else 0)


def _flops(x_shape: Sequence[int], *_: Any, out_shape: Any, **__: Any) -> int:
    return products.flops(x_shape, out_shape=out_shape[0])


def _run(
    x: Any, weight: Any, bias: Any, tensors: Any, numbers: Any, kinds: str, name: str, keeps: bool
) -> tuple[Any, Any]:
    """The result, and the sums that the epilogue was given if it `keeps` those."""
    result, sums = _fake(x, weight, bias, keeps)
    arguments, outs = functions.join_arguments(tensors, numbers, kinds), (result, sums)[: 1 + keeps]
    _multiply(x, weight, bias, functions.named(name), arguments, outs, precision(x, "matmul"))
    return result, sums


@cl.replayed(any_length=True)
def _multiply(
    x: Any, weight: Any, bias: Any, epilogue: Any, arguments: Any, outs: Any, precision: str
) -> None:
    count = len(outs)
    ops.matmul(
        x, cl.view(weight).T, bias=bias, out=outs, precision=precision, epilogue_args=arguments,
        epilogue=lambda total, *rest: (epilogue(total, *rest), total)[:count],
    )  # fmt: skip


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    (x, weight, bias, *ctx.geometry), (tensors, *ctx.options, keeps_sums) = inputs[:-5], inputs[-5:]
    ctx.save_for_backward(x, weight, bias, output[1] if keeps_sums else None, *tensors)
    ctx.kept_alive = functions.named(ctx.options[-1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, grad: Any, unfused: Callable[..., Any]) -> tuple[Any, ...]:
    """The first three operands, the gradient of the sums, and those of the last arguments."""
    x, weight, bias, sums, *tensors = ctx.saved_tensors
    if sums is None or torch.is_grad_enabled():  # a second derivative must find their source
        sums = unfused(x, weight, bias, *ctx.geometry)
    grad, of_tensors = torch.zeros_like(sums) if grad is None else grad, [None] * len(tensors)
    wanted = [n for n, is_needed in enumerate(ctx.needs_input_grad[-5]) if is_needed]
    of_sums, *others = _slopes(grad, sums, tensors, *ctx.options, wanted)
    for n, terms in zip(wanted, others, strict=True):
        of_tensors[n] = terms.sum_to_size(tensors[n].shape).to(tensors[n].dtype)
    return x, weight, bias, of_sums, (of_tensors, None if ctx.options[0] else [], None, None, None)


def _backward(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
    x, weight, bias, of_sums, others = differentiate(ctx, grad, products.linear)
    needs, outline = ctx.needs_input_grad, products.outline_of(x, weight, bias)
    factors = x if needs[1] else None, weight if needs[0] else None
    return *products.linear_gradients(of_sums, *factors, needs[2], outline), *others


def _fake_slopes(grad: Any, sums: Any, tensors: Any, *others: Any) -> list[Any]:
    """Those that have yet to be summed are wide."""
    dtypes = [
        y.dtype if y.shape == sums.shape else operands.wide_type(y)
        for y in (sums, *[tensors[n] for n in others[-1]])
    ]
    return [torch.empty_like(sums, dtype=dtype) for dtype in dtypes]


def _run_slopes(
    grad: Any, sums: Any, tensors: Any, numbers: Any, kinds: str, name: str, wanted: Any
) -> list[Any]:
    """The gradient of the sums, and at each element that of the `wanted` tensors."""
    outs = _fake_slopes(grad, sums, tensors, wanted)
    places = [n for n, kind in enumerate(kinds, 1) if kind == "t"]
    arguments = functions.join_arguments(tensors, numbers, kinds)
    varied = [places[n] for n in wanted]
    _map_slopes(functions.named(name), grad, (sums, *arguments), (0, *varied), tuple(outs))
    return outs


@cl.replayed(any_length=True)
def _map_slopes(epilogue: Any, grad: Any, arguments: Any, varied: Any, outs: Any) -> None:
    is_tensor = tuple([hasattr(y, "shape") for y in arguments])

    def slopes(grad: Any, *elements: Any) -> tuple[Any, ...]:
        wide = widened(elements[0].dtype)  # in which the product gives it each tensor of floats
        pairs = zip(elements, is_tensor, strict=True)
        given = [wide(y) if is_read and y.dtype.is_float else y for y, is_read in pairs]
        found = cl.grad(lambda *x: wide(epilogue(*x)), varied)(*given)
        return tuple([wide(grad) * slope for slope in found])

    ops.map(slopes, grad, *arguments, out=outs)


_EPILOGUE = "Tensor[] tensors, Scalar[] numbers, str kinds, str epilogue"
PARAMETERS = f"{_EPILOGUE}, bool keeps_sums"
_fused = register(
    f"fused_linear(Tensor x, Tensor weight, Tensor? bias, {PARAMETERS}) -> (Tensor, Tensor)",
    _run, _fake, Rule(save, _backward), flops=_flops,
)  # fmt: skip
_slopes = register(
    f"epilogue_backward(Tensor grad, Tensor sums, {_EPILOGUE}, int[] wanted) -> Tensor[]",
    _run_slopes, _fake_slopes, None, autocast=False,
)  # fmt: skip
