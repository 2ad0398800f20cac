"""The operators `cubelet::cross_entropy` and `cubelet::linear_cross_entropy`, and their gradients.

For each row they give a loss, the weight of its label, and statistics for the backward pass.
`cubelet::linear_cross_entropy_both_ways` gives one loss and its gradients, which the backward pass
only scales.
"""

import operator
from typing import Any

import torch

import cubelet as cl
from cubelet import ops
from cubelet.ops.losses import plans
from cubelet.ops.losses.kernels import STATISTICS, Targets
from cubelet.ops.reductions.rules import widened
from cubelet.torch import autocast, eager, formulas, operands
from cubelet.torch.eager import Rule
from cubelet.torch.registry import precision, register, require_one_float_type

_LABELS = torch.int64, torch.int32, torch.uint8


def cross_entropy(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    """`torch.nn.functional.cross_entropy`, for a target of class indices."""
    operands.require_floats(input=input, weight=weight)
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    logits = input.movedim(1, -1) if input.ndim > 2 else input
    _require_options("target", target, logits, logits.shape[-1:], reduction, label_smoothing)
    operands.require_shape("weight", weight, logits.shape[-1:])
    if weight is not None and weight.requires_grad and torch.is_grad_enabled():
        raise cl.ArgumentError("argument `weight` requires grad, but class weights get no gradient")
    found = _cross_entropy(logits, target, weight, ignore_index, float(label_smoothing))
    return _reduced(found, reduction, input)


def linear_cross_entropy(
    x: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    """The cross-entropy of `linear(x, weight, bias)`, which never holds all those logits."""
    operands.require_floats(x=x, weight=weight, bias=bias)
    if not x.ndim or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        shapes = f"`x` has shape {tuple(x.shape)}, and `weight` {tuple(weight.shape)}"
        raise cl.ArgumentError(f"argument {shapes}; expected (..., K) and (classes, K)")
    operands.require_shape("bias", bias, weight.shape[:1])
    _require_options("labels", labels, x, weight.shape[:1], reduction, label_smoothing)
    rows = x.reshape(labels.numel(), x.shape[-1])
    given, options = (rows, weight, bias, labels.flatten()), (ignore_index, float(label_smoothing))
    if reduction == "none":
        return _reduced(linear_losses(*given, *options), reduction, x).view(labels.shape)
    count = (labels.long() != ignore_index).sum() if reduction == "mean" else 1
    return _in_type_of(x, shared_loss(*given, count, *options))


def shared_loss(x: Any, weight: Any, bias: Any, labels: Any, count: Any, *options: Any) -> Any:
    """The sum of the rows' losses over `count`, in f32 or wider."""
    inputs = x, weight, bias
    needs = [y is not None and y.requires_grad and torch.is_grad_enabled() for y in inputs]
    # The slopes of f16 logits would underflow, without the scale that the backward pass brings.
    if not any(needs) or autocast.target_type(x) is torch.float16:
        return linear_losses(*inputs, labels, *options)[0].sum() / count
    scale = x.new_ones((), dtype=operands.wide_type(x)) / count
    narrowed = [autocast.narrowed(y) for y in inputs]  # and not the scale
    return _linear_both_ways(*narrowed, labels, scale, *options, *needs)[0]


def _require_options(
    name: str, labels: Any, rows: Any, classes: Any, reduction: str, smoothing: float
) -> None:
    if not isinstance(labels, torch.Tensor) or labels.dtype not in _LABELS:
        found = labels.dtype if isinstance(labels, torch.Tensor) else type(labels).__name__
        raise cl.ArgumentError(f"argument `{name}` is {found}; expected a tensor of class indices")
    if not classes or not classes[0]:
        raise cl.ArgumentError("the logits have no classes; expected at least one")
    operands.require_shape(name, labels, rows.shape[:-1])
    operands.require_one_device(**{"input": rows, name: labels})
    if reduction not in ("mean", "sum", "none"):
        raise cl.ArgumentError(
            f"argument `reduction` is {reduction!r}; expected 'mean' or 'sum' or 'none'"
        )
    if not 0 <= smoothing <= 1:
        raise cl.ArgumentError(f"argument `label_smoothing` is {smoothing}; expected 0 to 1")


def _reduced(found: tuple[Any, ...], reduction: str, x: Any) -> torch.Tensor:
    losses, label_weights, _ = found
    loss: torch.Tensor = losses if reduction == "none" else losses.sum()
    return _in_type_of(x, loss / label_weights.sum() if reduction == "mean" else loss)


def _in_type_of(x: Any, loss: torch.Tensor) -> torch.Tensor:
    """Under autocast, a loss stays in f32."""
    return loss if autocast.is_active(x) else loss.to(x.dtype)


def _targets(labels: Any, weights: Any, classes: int, ignored: int, smoothing: float) -> Targets:
    labels, weights = operands.views(labels, weights)
    return Targets(labels, weights, classes, ignored, smoothing or None)


def _results(x: Any, labels: Any) -> tuple[Any, ...]:
    shapes = labels.shape, labels.shape, (*labels.shape, STATISTICS)
    return tuple(cl.empty(shape, widened(cl.view(x).dtype), like=x) for shape in shapes)


def _fake_results(x: Any, labels: Any) -> tuple[Any, ...]:
    shapes = labels.shape, labels.shape, (*labels.shape, STATISTICS)
    return tuple(x.new_empty(shape, dtype=operands.wide_type(x)) for shape in shapes)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.save_for_backward(*inputs[:-2], output[2])
    ctx.options = inputs[-2:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


@cl.replayed(any_length=True)
def _run(logits: Any, labels: Any, weights: Any, ignored: int, smoothing: float) -> Any:
    targets = _targets(labels, weights, logits.shape[-1], ignored, smoothing)
    results = _results(logits, labels)
    plans.forward(cl.view(logits), targets, *operands.views(*results))
    return results


def _backward(ctx: Any, grad: Any, *_: Any) -> tuple[Any, ...]:
    found = (
        None if grad is None else _cross_entropy_backward(grad, *ctx.saved_tensors, *ctx.options)
    )
    return found, None, None, None, None


@cl.replayed(any_length=True)
def _run_backward(
    grad: Any,
    logits: Any,
    labels: Any,
    weights: Any,
    statistics: Any,
    ignored: int,
    smoothing: float,
) -> Any:
    targets = _targets(labels, weights, logits.shape[-1], ignored, smoothing)
    out = cl.empty(logits.shape, logits.dtype, like=logits)
    plans.backward(cl.view(grad), cl.view(logits), targets, cl.view(statistics), cl.view(out))
    return out


def _run_linear(x: Any, weight: Any, bias: Any, labels: Any, ignored: int, smoothing: float) -> Any:
    require_one_float_type(["x", "weight", "bias"], x, weight, bias)
    return _losses_of_rows(x, weight, bias, labels, ignored, smoothing, precision(x, "matmul"))


@cl.replayed
def _losses_of_rows(
    x: Any, weight: Any, bias: Any, labels: Any, ignored: int, smoothing: float, precision: str
) -> Any:
    targets = _targets(labels, None, weight.shape[0], ignored, smoothing)
    results = _results(x, labels)
    x, weight, bias = operands.views(x, weight, bias)
    plans.linear_forward(x, weight, bias, targets, operands.views(*results), precision)
    return results


def _fake_linear(x: Any, weight: Any, bias: Any, labels: Any, *_: Any) -> Any:
    require_one_float_type(["x", "weight", "bias"], x, weight, bias)
    return _fake_results(x, labels)


def _backward_of_linear(ctx: Any, grad: Any, *_: Any) -> tuple[Any, ...]:
    if grad is None:
        return (None,) * 6
    saved = ctx.saved_tensors
    needs = [x is not None and ctx.needs_input_grad[n] for n, x in enumerate(saved[:3])]
    found = _linear_backward(grad, *saved, *ctx.options, *needs)
    return *(x if is_needed else None for x, is_needed in zip(found, needs, strict=True)), *[
        None
    ] * 3


def _run_linear_backward(grad: Any, x: Any, *others: Any) -> Any:
    arguments, needs = (grad, x, *others[:-3]), others[-3:]
    found = _linear_gradients(*arguments, needs, precision(x, "matmul"))  # type: ignore[call-arg]
    return operands.with_placeholders(found, needs, x)


@cl.replayed
def _linear_gradients(
    grad: Any,
    x: Any,
    weight: Any,
    bias: Any,
    labels: Any,
    statistics: Any,
    ignored: int,
    smoothing: float,
    needs: tuple[bool, ...],
    precision: str,
) -> Any:
    targets = _targets(labels, None, weight.shape[0], ignored, smoothing)
    dtypes = statistics.dtype, x.dtype, x.dtype
    found = [
        cl.empty(model.shape, dtype, like=x) if is_needed else None
        for model, dtype, is_needed in zip((x, weight, bias), dtypes, needs, strict=True)
    ]
    slope, rows, weight, bias, saved = operands.views(grad, x, weight, bias, statistics)
    plans.linear_backward(
        slope, rows, weight, bias, targets, saved, operands.views(*found), precision
    )
    if needs[0] and dtypes[0] != x.dtype:
        found[0] = ops.cast(found[0], x.dtype)
    return tuple(y for y in found if y is not None)


def _fake_linear_backward(grad: Any, x: Any, weight: Any, bias: Any, *others: Any) -> Any:
    pairs = zip((x, weight, bias), others[-3:], strict=True)
    return tuple(x.new_empty(y.shape if is_needed else 0) for y, is_needed in pairs)


def _run_both_ways(x: Any, weight: Any, bias: Any, labels: Any, scale: Any, *others: Any) -> Any:
    """`scale` times the sum of the losses, and those gradients of that which are needed."""
    require_one_float_type(["x", "weight", "bias"], x, weight, bias)
    options, needs = others[:2], others[2:]
    losses, *found = _losses_and_gradients(
        x, weight, bias, labels, scale, options, needs, precision(x, "matmul")
    )
    return losses.sum() * scale, *[
        y.to(x.dtype) for y in operands.with_placeholders(found, needs, x)
    ]


@cl.replayed
def _losses_and_gradients(
    x: Any,
    weight: Any,
    bias: Any,
    labels: Any,
    scale: Any,
    options: tuple[Any, ...],
    needs: tuple[bool, ...],
    precision: str,
) -> Any:
    targets, results = _targets(labels, None, weight.shape[0], *options), _results(x, labels)
    rows, weight, bias, scale = operands.views(x, weight, bias, scale)
    dtypes = rows.dtype, plans.type_of_weight_sums(rows, weight), scale.dtype
    found = [
        cl.empty(model.shape, dtype, like=x) if is_needed else None
        for model, dtype, is_needed in zip((x, weight, bias), dtypes, needs, strict=True)
    ]
    grad, outs = scale.broadcast_to(labels.shape), operands.views(*results, *found)
    plans.linear_both_ways(grad, rows, weight, bias, targets, outs[:3], outs[3:], precision)
    return results[0], *[y for y in found if y is not None]


def _fake_both_ways(x: Any, weight: Any, bias: Any, labels: Any, scale: Any, *others: Any) -> Any:
    require_one_float_type(["x", "weight", "bias"], x, weight, bias)
    return scale.new_empty(()), *_fake_linear_backward(None, x, weight, bias, *others)


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.were_made = inputs[-3:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward_of_both_ways(ctx: Any, grad: Any, *_: Any) -> tuple[Any, ...]:
    found, saved = [None] * 10, ctx.saved_tensors
    for n, name in enumerate(("x", "weight", "bias")):
        if grad is None or saved[n] is None or not ctx.needs_input_grad[n]:
            continue
        if not ctx.were_made[n]:
            raise cl.UnsupportedError(
                f"`linear_cross_entropy` was traced while `{name}` did not require grad; "
                "trace it again"
            )
        if _is_last_use(saved[3 + n], grad):
            found[n] = _scale_in_place(saved[3 + n].detach(), grad)
        else:
            found[n] = _scaled_gradient(saved[3 + n], grad, saved[n])
    return tuple(found)


def _is_last_use(*tensors: Any) -> bool:
    """Whether nothing will read what this backward pass has saved, nor watches or repeats it."""
    if (
        eager.is_watched()
        or formulas.is_needed(tensors[-1])
        or not {*map(type, tensors)} <= eager.PLAIN
    ):
        return False
    return not torch._C._autograd._get_current_graph_task_keep_graph()


@cl.replayed(any_length=True)
def _scale_in_place(gradient: Any, factor: Any) -> Any:
    plans.scale(*operands.views(gradient, factor))
    return gradient


@cl.replayed(any_length=True)
def _run_scaled_gradient(gradient: Any, factor: Any, source: Any) -> Any:
    """`source` is there so that autograd asks for a second derivative, and is refused."""
    out = cl.empty(gradient.shape, gradient.dtype, like=gradient)
    return ops.map(operator.mul, gradient, factor, out=out)


_OPTIONS, _TRIPLE = "int ignored, float smoothing", "(Tensor, Tensor, Tensor)"
_NEEDS = "bool needs_x, bool needs_weight, bool needs_bias"
_cross_entropy = register(
    f"cross_entropy(Tensor logits, Tensor labels, Tensor? weights, {_OPTIONS}) -> {_TRIPLE}",
    _run, lambda logits, labels, *_: _fake_results(logits, labels), Rule(_save, _backward),
    autocast=False,
)  # fmt: skip
_cross_entropy_backward = register(
    "cross_entropy_backward(Tensor grad, Tensor logits, Tensor labels, Tensor? weights, "
    f"Tensor statistics, {_OPTIONS}) -> Tensor",
    _run_backward, lambda grad, logits, *_: logits.new_empty(logits.shape), None, autocast=False,
)  # fmt: skip
linear_losses = register(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor labels, "
    f"{_OPTIONS}) -> {_TRIPLE}",
    _run_linear, _fake_linear, Rule(_save, _backward_of_linear),
)  # fmt: skip
_linear_backward = register(
    "linear_cross_entropy_backward(Tensor grad, Tensor x, Tensor weight, Tensor? bias, "
    f"Tensor labels, Tensor statistics, {_OPTIONS}, {_NEEDS}) -> {_TRIPLE}",
    _run_linear_backward, _fake_linear_backward, None, autocast=False,
)  # fmt: skip
_linear_both_ways = register(
    "linear_cross_entropy_both_ways(Tensor x, Tensor weight, Tensor? bias, Tensor labels, "
    f"Tensor scale, {_OPTIONS}, {_NEEDS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_both_ways, _fake_both_ways, Rule(_save_gradients, _backward_of_both_ways), autocast=False,
)  # fmt: skip
_scaled_gradient = register(
    "scaled_gradient(Tensor gradient, Tensor factor, Tensor source) -> Tensor",
    _run_scaled_gradient, lambda gradient, *_: gradient.new_empty(gradient.shape), None,
    autocast=False,
)  # fmt: skip
