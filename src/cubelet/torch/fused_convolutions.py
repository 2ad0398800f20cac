"""`cubelet::fused_conv`: a convolution whose product ends with a user's function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import cubelet as cl
from cubelet import ops
from cubelet.torch import convolutions, epilogues, functions
from cubelet.torch.eager import Rule
from cubelet.torch.registry import precision, register


def conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    epilogue: Callable[..., Any] | None = None,
    epilogue_args: Sequence[Any] = (),
) -> torch.Tensor:
    """`torch.nn.functional.conv1d`, `2d` or `3d`, or the same on more axes, and then an epilogue.

    That is `epilogue(element, *epilogue_args)`, before it rounds. Those arguments are numbers, or
    tensors that broadcast to the result.
    """
    if epilogue is None and not len(epilogue_args):
        return convolutions.conv(x, weight, bias, stride, padding, dilation, groups)
    last = epilogues.for_operator(epilogue, epilogue_args, x, weight, bias)
    convolutions.require_images(x, weight, "K, C")
    images = x if x.ndim == weight.ndim else x[None]
    geometry = convolutions.geometry_of(weight, stride, padding, dilation)
    result = _fused(images, weight, bias, *geometry, groups, *last)[0]
    return result if images is x else result[0]


def _fake(*arguments: Any) -> tuple[Any, Any]:
    result, keeps_sums = convolutions.fake(*arguments[:-5]), arguments[-1]
    return result, torch.empty_like(result) if keeps_sums else result.new_empty(0)


def _run(x: Any, weight: Any, bias: Any, *others: Any) -> tuple[Any, Any]:
    """The result, and the sums that the epilogue was given if it keeps those."""
    *geometry, tensors, numbers, kinds, name, keeps_sums = others
    convolutions.require_bias(bias, weight.shape[0])
    outs = _fake(x, weight, bias, *others)
    arguments = functions.join_arguments(tensors, numbers, kinds)
    options = precision(x, "conv"), *geometry
    _convolve(x, weight, bias, functions.named(name), arguments, outs[: 1 + keeps_sums], *options)
    return outs


@cl.replayed
def _convolve(
    x: Any, weight: Any, bias: Any, epilogue: Any, arguments: Any, outs: Any, *options: Any
) -> None:
    count, named = len(outs), convolutions.options_of(*options)
    ops.conv(
        x, weight, bias=bias, out=outs, **named, epilogue_args=arguments,
        epilogue=lambda total, *rest: (epilogue(total, *rest), total)[:count],
    )  # fmt: skip


def _backward(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
    x, weight, _, of_sums, others = epilogues.differentiate(ctx, grad, convolutions.unfused)
    shapes, needs = (x.shape, weight.shape), ctx.needs_input_grad
    return *convolutions.gradients(of_sums, x, weight, shapes, needs, ctx.geometry), *others


_fused = register(
    f"fused_conv(Tensor x, Tensor weight, Tensor? bias, {convolutions.GEOMETRY}, "
    f"{epilogues.PARAMETERS}) -> (Tensor, Tensor)",
    _run, _fake, Rule(epilogues.save, _backward),
    flops=lambda x, weight, *_, out_shape: convolutions.flops(out_shape[0], weight),
)  # fmt: skip
