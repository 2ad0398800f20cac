"""The operator `cubelet::conv` and its two gradients. Each is differentiated by the other two.

A transposed convolution is the gradient for the input, with a bias.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.compiler import is_compiling
from torch.fx import Proxy

import cubelet as cl
from cubelet import ops
from cubelet.torch import eager
from cubelet.torch.eager import Rule, is_transformed, saving_hooks
from cubelet.torch.registry import precision, register, require_one_float_type

GEOMETRY = "int[] stride, int[] before, int[] after, int[] dilation, int groups"


def conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> torch.Tensor:
    """`torch.nn.functional.conv1d`, `conv2d` or `conv3d`, and the same on more axes."""
    if isinstance(x, Proxy) or isinstance(weight, Proxy) or not 2 < weight.ndim == x.ndim:
        return _unusual(conv, "K, C", x, weight, bias, stride, padding, dilation, groups)
    return unfused(x, weight, bias, *geometry_of(weight, stride, padding, dilation), groups)


def geometry_of(weight: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Any, ...]:
    taps = weight.shape[2:] if padding == "same" else ()
    given = weight.ndim - 2, stride, padding, dilation, taps
    try:
        return _along_axes(*given) if is_compiling() else _remembered_along_axes(*given)
    except TypeError:  # a list is no key
        return _along_axes(*given)


def conv_transpose(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> torch.Tensor:
    """`torch.nn.functional.conv_transpose1d`, `2d` or `3d`, and the same on more axes."""
    if isinstance(x, Proxy) or isinstance(weight, Proxy) or not 2 < weight.ndim == x.ndim:
        options = stride, padding, output_padding, groups, dilation
        return _unusual(conv_transpose, "C, K", x, weight, bias, *options)
    rank = weight.ndim - 2
    strides, steps = _per_axis("stride", stride, rank, 1), _per_axis("dilation", dilation, rank, 1)
    margins = _per_axis("padding", padding, rank, 0)
    extras = _per_axis("output_padding", output_padding, rank, 0)
    sizes: list[int] = []
    missing: list[int] = []
    for size, taps, by, margin, step, extra in zip(
        x.shape[2:], weight.shape[2:], strides, margins, steps, extras, strict=True
    ):
        if extra >= max(by, step):
            expected = "less than the stride or the dilation"
            raise cl.ArgumentError(f"argument `output_padding` is {extra}; expected {expected}")
        sizes.append((size - 1) * by + step * (taps - 1) + 1 + extra - 2 * margin)
        missing = [0, extra // by, *missing]
    if x.shape[1] != weight.shape[0] or any(size < 1 for size in sizes):
        shapes = f"`x` has shape {tuple(x.shape)}, and `weight` {tuple(weight.shape)}"
        raise cl.ArgumentError(f"argument {shapes}; expected C channels in both, and an output")
    if any(missing):  # a convolution of so large a result has more places than `x`
        x = torch.nn.functional.pad(x, missing)
    shape = x.shape[0], weight.shape[1] * groups, *sizes
    return _transposed(x, weight.conj(), bias, shape, strides, margins, margins, steps, groups)


def _unusual(function: Any, channels: str, x: Any, weight: Any, *rest: Any) -> torch.Tensor:
    """A call that is being traced, or has a single image, or is wrong."""
    for operand in x, weight:
        if isinstance(operand, Proxy):  # it has no shape to read, so record the whole call
            return operand.tracer.create_proxy("call_function", function, (x, weight, *rest), {})
    require_images(x, weight, channels)
    return function(x[None], weight, *rest)[0]


def require_images(x: Any, weight: Any, channels: str) -> None:
    if weight.ndim < 3 or weight.ndim - x.ndim not in (0, 1):
        shapes = f"`x` has shape {tuple(x.shape)}, and `weight` {tuple(weight.shape)}"
        raise cl.ArgumentError(
            f"argument {shapes}; expected (N, C, *sizes) and ({channels}, *taps)"
        )


def _along_axes(
    rank: int, stride: Any, padding: Any, dilation: Any, taps: Sequence[int]
) -> tuple[tuple[int, ...], ...]:
    """The stride, the padding before and after, and the dilation."""
    strides, steps = _per_axis("stride", stride, rank, 1), _per_axis("dilation", dilation, rank, 1)
    if padding == "same" and set(strides) == {1}:
        totals = [step * (count - 1) for step, count in zip(steps, taps, strict=True)]
        return strides, tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals), steps
    if isinstance(padding, str) and padding != "valid":
        expected = "numbers, 'valid', or 'same' with a stride of 1"
        raise cl.ArgumentError(f"argument `padding` is {padding!r}; expected {expected}")
    margins = _per_axis("padding", 0 if padding == "valid" else padding, rank, 0)
    return strides, margins, margins, steps


_remembered_along_axes = functools.lru_cache(maxsize=256, typed=True)(_along_axes)


def _per_axis(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    entries = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    are_fit = all(not isinstance(n, (float, str)) and n >= least for n in entries)
    if len(entries) not in (1, rank) or not are_fit:
        expected = f"one integer of at least {least}, or one for each of {rank} axes"
        raise cl.ArgumentError(f"argument `{name}` is {value!r}; expected {expected}")
    return tuple(map(int, entries)) * (rank // len(entries))


def _memory_format(*operands: Any) -> Any:
    """Channels-last if an operand is, as from PyTorch. Otherwise None."""
    formats = {suggest_memory_format(x) for x in operands} - {torch.contiguous_format}
    return next(iter(formats), None)


def _fake_result(shape: Sequence[int], first: Any, second: Any) -> Any:
    order = _memory_format(first, second)
    return torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=order)


def _new_result(shape: Sequence[int], first: Any, second: Any) -> Any:
    """The same, as a replay can make it."""
    for operand in first, second:
        cl.view(operand)  # which refuses those that have no strides
    order = (0, *range(2, len(shape)), 1) if _memory_format(first, second) else None
    return cl.empty(shape, first.dtype, like=first, order=order)


def options_of(
    precision: str, stride: Any, before: Any, after: Any, dilation: Any, groups: int
) -> dict[str, Any]:
    return {
        "stride": stride,
        "padding": list(zip(before, after, strict=True)),
        "dilation": dilation,
        "groups": groups,
        "precision": precision,
    }


def _result_shape(x: Any, weight: Any, bias: Any, *geometry: Any) -> list[int]:
    require_one_float_type(["x", "weight", "bias"], x, weight, bias)
    axes = zip(x.shape[2:], weight.shape[2:], *geometry[:-1], strict=True)
    sizes = [
        torch.sym_max((size + before + after - step * (taps - 1) - 1) // stride + 1, 0)
        for size, taps, stride, before, after, step in axes
    ]
    return [x.shape[0], weight.shape[0], *sizes]


def fake(x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    return _fake_result(_result_shape(x, weight, bias, *geometry), x, weight)


@cl.replayed
def _convolve(precision: str, x: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    out = _new_result(_result_shape(x, weight, bias, *geometry), x, weight)
    require_bias(bias, weight.shape[0])
    return ops.conv(x, weight, bias=bias, out=out, **options_of(precision, *geometry))


def require_bias(bias: Any, channels: int) -> None:
    if bias is not None and bias.shape != (channels,):
        shape = tuple(bias.shape)
        raise cl.ArgumentError(f"argument `bias` has shape {shape}; expected ({channels},)")


def _fake_transposed(x: Any, weight: Any, bias: Any, shape: Sequence[int], *geometry: Any) -> Any:
    require_one_float_type(["x", "weight", "bias"], x, weight, bias)
    return _fake_result(shape, x, weight)


@cl.replayed
def _transpose(
    precision: str, x: Any, weight: Any, bias: Any, shape: Sequence[int], *geometry: Any
) -> Any:
    require_one_float_type(["x", "weight", "bias"], x, weight, bias)
    require_bias(bias, shape[1])
    out = _new_result(shape, x, weight)
    return ops.conv_dgrad(x, weight, shape, bias=bias, out=out, **options_of(precision, *geometry))


def _fake_gradient(grad: Any, operand: Any, shape: Sequence[int], *geometry: Any) -> Any:
    require_one_float_type(["grad", "operand"], grad, operand)
    return _fake_result(shape, grad, operand)


@cl.replayed
def _data_gradient(*args: Any) -> Any:
    return _gradient(ops.conv_dgrad, *args)


@cl.replayed
def _weight_gradient(*args: Any) -> Any:
    return _gradient(ops.conv_wgrad, *args)


@cl.replayed
def _both_gradients(precision: str, grad: Any, x: Any, weight: Any, *geometry: Any) -> Any:
    return (
        _gradient(ops.conv_dgrad, precision, grad, weight, x.shape, *geometry),
        _gradient(ops.conv_wgrad, precision, grad, x, weight.shape, *geometry),
    )


def _gradient(
    op: Any, precision: str, grad: Any, operand: Any, shape: Sequence[int], *geometry: Any
) -> Any:
    require_one_float_type(["grad", "operand"], grad, operand)
    out = _new_result(shape, grad, operand)
    return op(grad, operand, shape, out=out, **options_of(precision, *geometry))


def _with_precision(function: Any) -> Any:
    """A replay would not see the switch change, unless it is an argument."""
    return lambda *args: function(precision(args[0], "conv"), *args)


def flops(result_shape: Sequence[int], weight_shape: Sequence[int]) -> int:
    return 2 * math.prod(result_shape) * math.prod(weight_shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    (first, second, _, *ctx.geometry), needs = inputs, ctx.needs_input_grad
    if (needs[0] and needs[1]) or saving_hooks():  # a checkpoint may swap them for PyTorch's two
        ctx.save_for_backward(first, second)
    else:
        ctx.save_for_backward(first if needs[1] else None, second if needs[0] else None)
    ctx.shapes = tuple(first.shape), tuple(second.shape)


def _conv_backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    x, weight = ctx.saved_tensors
    return gradients(grad, x, weight, ctx.shapes, ctx.needs_input_grad, ctx.geometry)


def gradients(
    grad: Any, x: Any, weight: Any, shapes: Any, needs: Any, geometry: Any
) -> tuple[Any, ...]:
    """One for each argument of `cubelet::conv`. `shapes` are those of `x` and `weight`."""
    rest = grad.sum([0, *range(2, grad.ndim)]) if needs[2] else None, *[None] * len(geometry)
    if needs[0] and needs[1] and eager.is_usual_backward(grad, x, weight):
        arguments = precision(grad, "conv"), grad, x, weight, *geometry
        if found := eager.attempt("cubelet::conv_backward", _both_gradients, arguments):
            return *found, *rest
    dgrad, wgrad = _dgrad, _wgrad
    if is_transformed(grad) and geometry[1] == geometry[2] and grad.ndim <= 5:
        dgrad, wgrad = _dgrad_by_pytorch, _wgrad_by_pytorch
    return (
        dgrad(grad, weight, shapes[0], *geometry) if needs[0] else None,
        wgrad(grad, x, shapes[1], *geometry) if needs[1] else None,
        *rest,
    )


def _dgrad_by_pytorch(grad: Any, weight: Any, shape: Sequence[int], *geometry: Any) -> Any:
    return _gradient_by_pytorch(0, grad, weight.new_zeros(()).expand(shape), weight, geometry)


def _wgrad_by_pytorch(grad: Any, x: Any, shape: Sequence[int], *geometry: Any) -> Any:
    return _gradient_by_pytorch(1, grad, x, x.new_zeros(()).expand(shape), geometry)


def _gradient_by_pytorch(wanted: int, grad: Any, x: Any, weight: Any, geometry: Any) -> Any:
    (stride, padding, _, dilation, groups), mask = geometry, [n == wanted for n in range(3)]
    options = stride, padding, dilation, False, [0] * len(stride), groups
    return torch.ops.aten.convolution_backward(grad, x, weight, None, *options, mask)[wanted]


def _dgrad_backward(ctx: Any, like_x: Any) -> tuple[Any, ...]:
    (grad, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        unfused(like_x, weight, None, *ctx.geometry) if needs[0] else None,
        _wgrad(grad, like_x, ctx.shapes[1], *ctx.geometry) if needs[1] else None,
        *[None] * (1 + len(ctx.geometry)),
    )


def _save_transposed(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save(ctx, (*inputs[:2], *inputs[3:]), output)


def _transposed_backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    of_x, of_weight, *rest = _dgrad_backward(ctx, grad)
    of_bias = grad.sum([0, *range(2, grad.ndim)]) if ctx.needs_input_grad[2] else None
    return of_x, of_weight, of_bias, *rest


def _wgrad_backward(ctx: Any, like_weight: Any) -> tuple[Any, ...]:
    (grad, x), needs = ctx.saved_tensors, ctx.needs_input_grad
    return (
        unfused(x, like_weight, None, *ctx.geometry) if needs[0] else None,
        _dgrad(grad, like_weight, ctx.shapes[1], *ctx.geometry) if needs[1] else None,
        *[None] * (1 + len(ctx.geometry)),
    )


unfused = register(
    f"conv(Tensor x, Tensor weight, Tensor? bias, {GEOMETRY}) -> Tensor",
    _with_precision(_convolve), fake, Rule(_save, _conv_backward),
    flops=lambda x, weight, *_, out_shape: flops(out_shape, weight),
)  # fmt: skip
_dgrad = register(
    f"conv_dgrad(Tensor grad, Tensor weight, SymInt[] input_shape, {GEOMETRY}) -> Tensor",
    _with_precision(_data_gradient), _fake_gradient,
    Rule(_save, _dgrad_backward), flops=lambda grad, weight, *_, out_shape: flops(grad, weight),
)  # fmt: skip
_wgrad = register(
    f"conv_wgrad(Tensor grad, Tensor x, SymInt[] weight_shape, {GEOMETRY}) -> Tensor",
    _with_precision(_weight_gradient), _fake_gradient,
    Rule(_save, _wgrad_backward), flops=lambda grad, *_, out_shape: flops(grad, out_shape),
)  # fmt: skip
_transposed = register(
    f"conv_transpose(Tensor x, Tensor weight, Tensor? bias, SymInt[] shape, {GEOMETRY}) -> Tensor",
    _with_precision(_transpose), _fake_transposed, Rule(_save_transposed, _transposed_backward),
    flops=lambda x, weight, *_, out_shape: flops(x, weight),
)  # fmt: skip
