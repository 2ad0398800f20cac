"""The operators `cubelet::attention` and `cubelet::attention_backward`."""

import math
from collections.abc import Sequence
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch._C import _any_requires_grad, is_grad_enabled

import cubelet as cl
from cubelet import ops
from cubelet.torch import functions
from cubelet.torch.eager import PLAIN, Rule, attempt, autograd_node, is_usual_backward
from cubelet.torch.registry import register, require_one_float_type

_TENSORS = PLAIN - {NoneType}
_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks"  # which have gradients
_COMMON = "float? scale, bool causal, SymInt? before, SymInt? after"
_RARE = (
    "float? softcap=None, Tensor? key_lengths=None, Tensor? query_starts=None, "
    "Tensor? key_starts=None, Tensor? key_table=None, Tensor? value_table=None, "
    "float? dropout=None, Tensor? seed=None, str? score=None, str? mask_function=None, "
    "Tensor[]? tensors=None, Scalar[]? numbers=None, str? kinds=None, int? score_arity=None"
)


class RareArguments(NamedTuple):
    """The last arguments of both operators. A usual call leaves them out, and so costs less."""

    softcap: Any = None
    key_lengths: Any = None
    query_starts: Any = None
    key_starts: Any = None
    key_table: Any = None  # with which `k` is the pages of a cache
    value_table: Any = None
    dropout: Any = None
    seed: Any = None
    score: Any = None  # see `functions`
    mask_function: Any = None
    tensors: Any = None
    numbers: Any = None
    kinds: Any = None
    score_arity: Any = None  # how many of those arguments are the score's, before the mask's


def _options(mask: Any, rare: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
    """The mask, and the rare ones as `ops` takes them."""
    x = RareArguments(*rare)
    arguments = functions.join_arguments(x.tensors or (), x.numbers or (), x.kinds or "")
    return mask if x.mask_function is None else functions.named(x.mask_function), {
        "softcap": x.softcap,
        "key_lengths": x.key_lengths,
        "offsets": None if x.query_starts is None else (x.query_starts, x.key_starts),
        "dropout": x.dropout or 0,
        "seed": x.seed,
        "score": functions.named(x.score),
        "score_args": arguments[: x.score_arity or 0],
        "mask_args": arguments[x.score_arity or 0 :],
    }


def _order(strides: Sequence[Any]) -> tuple[int, ...]:
    """Heads and length stay as a model had them, so that it can join the heads with no copy."""
    return (0, 2, 1, 3) if strides[1] < strides[2] else (0, 1, 2, 3)


def _like(x: Any, depth: int) -> Any:
    return cl.empty((*x.shape[:3], depth), x.dtype, like=x, order=_order(cl.view(x).strides))


def _fake_like(x: Any, depth: int) -> Any:
    order, shape = _order(x.stride()), (*x.shape[:3], depth)
    return x.new_empty([shape[n] for n in order]).permute(order)


def _require_operands(q: Any, k: Any, v: Any) -> None:
    require_one_float_type("qkv", q, k, v)
    for name, x in ("q", q), ("k", k), ("v", v):
        if x.ndim != 4:
            raise cl.ArgumentError(
                f"argument `{name}` has shape {tuple(x.shape)}; "
                "expected (batch, heads, length, depth)"
            )


def _run(
    q: Any, k: Any, v: Any, mask: Any, sinks: Any,
    scale: Any, causal: bool, before: Any, after: Any, has_lse: bool, *rare: Any,
) -> Any:  # fmt: skip
    if {*map(type, rare)} <= {NoneType}:
        found = _forward(q, k, v, mask, sinks, scale, causal, before, after, has_lse)
    else:
        (mask, options), tables = _options(mask, rare), RareArguments(*rare)[4:6]
        common = scale, causal, before, after, has_lse
        found = _forward(q, k, v, mask, sinks, *common, *tables, **options)
    # An operator cannot return None, so a result that is not wanted is empty.
    return found if has_lse else (found, q.new_empty(0, dtype=torch.float32))


def attend_usually(q: Any, k: Any, v: Any, scale: Any, *band: Any) -> Any:
    """With none of the operator's own cost. None if that must take the call."""
    if not ({type(q), type(k), type(v)} <= _TENSORS and type(scale) in (float, NoneType)):
        return None
    if is_grad_enabled() and _any_requires_grad(q, k, v):
        return attempt("cubelet::attention", _record_usual, (q, k, v, (scale, *band)))
    return attempt("cubelet::attention", _forward, (q, k, v, None, None, scale, *band, False))


def _run_usual(ctx: Any, q: Any, k: Any, v: Any, options: tuple[Any, ...]) -> Any:
    """It saves what the operator does, since a checkpoint's two passes may each go either way."""
    scale, causal, before, after = options
    out, lse = _forward(q, k, v, None, None, scale, causal, before, after, True)
    ctx.save_for_backward(out, lse, q, k, v)
    ctx.options = options
    return out


@cl.replayed(inputs=["scale"], any_length=True)
def _forward(
    q: Any, k: Any, v: Any, mask: Any, sinks: Any,
    scale: Any, causal: bool, before: Any, after: Any, has_lse: bool,
    key_table: Any = None, value_table: Any = None, **options: Any,
) -> Any:  # fmt: skip
    _require_operands(q, k, v)
    return ops.attention(
        q,
        k if key_table is None else ops.Paged(k, key_table),
        v if value_table is None else ops.Paged(v, value_table),
        mask=mask, sinks=sinks, scale=scale, causal=causal, window=(before, after),
        return_lse=has_lse, out=_like(q, v.shape[3]), **options,
    )  # fmt: skip


def _fake(q: Any, k: Any, v: Any, *rest: Any) -> Any:
    _require_operands(q, k, v)
    return _fake_like(q, v.shape[3]), q.new_empty(
        q.shape[:3] if rest[6] else 0, dtype=torch.float32
    )


def _run_backward(
    grad: Any, grad_lse: Any, out: Any, lse: Any, of_mask: bool,
    q: Any, k: Any, v: Any, mask: Any, sinks: Any,
    scale: Any, causal: bool, before: Any, after: Any, *rare: Any,
) -> Any:  # fmt: skip
    mask, options = _options(mask, rare)
    options |= {"sinks": sinks, "causal": causal, "window": (before, after)}
    grad_mask, grad_sinks = _rare_gradients(of_mask, q, k, mask, sinks)
    if of_mask:
        options["grad_mask"] = grad_mask
    if sinks is not None:
        options["grad_sinks"] = grad_sinks
    options["deterministic"] = torch.are_deterministic_algorithms_enabled()
    found = _gradients(grad, grad_lse, out, lse, q, k, v, mask, scale, **options)
    return *found, grad_mask, grad_sinks


@cl.replayed(inputs=["scale"], any_length=True)
def _gradients(
    grad: Any, grad_lse: Any, out: Any, lse: Any,
    q: Any, k: Any, v: Any, mask: Any, scale: Any, **options: Any,
) -> Any:  # fmt: skip
    grad_q, grad_k, grad_v = (_like(x, x.shape[3]) for x in (q, k, v))
    return ops.attention_backward(
        grad, q, k, v, out, lse, mask=mask, scale=scale, **options,
        grad_lse=grad_lse, grad_q=grad_q, grad_k=grad_k, grad_v=grad_v,
    )  # fmt: skip


@cl.replayed(inputs=["scale"], any_length=True)
def _usual_gradients(
    grad: Any, grad_lse: Any, out: Any, lse: Any, q: Any, k: Any, v: Any,
    scale: Any, causal: bool, before: Any, after: Any, deterministic: bool,
) -> Any:  # fmt: skip
    options = {"causal": causal, "window": (before, after), "deterministic": deterministic}
    return _gradients(grad, grad_lse, out, lse, q, k, v, None, scale, **options)


def _rare_gradients(of_mask: bool, q: Any, k: Any, mask: Any, sinks: Any) -> tuple[Any, Any]:
    """Those of the mask and the sinks, with nothing written yet."""
    wide = torch.float64 if of_mask and mask.dtype is torch.float64 else torch.float32
    grad_mask = q.new_empty((*q.shape[:3], k.shape[2]) if of_mask else 0, dtype=wide)
    return grad_mask, q.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)


def _fake_backward(*arguments: Any) -> Any:
    of_mask, q, k, v, mask, sinks = arguments[4:10]
    usual = (_fake_like(x, x.shape[3]) for x in (q, k, v))
    return *usual, *_rare_gradients(of_mask, q, k, mask, sinks)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.is_usual = inputs[9] and {*map(type, (*inputs[3:5], *inputs[10:]))} == {NoneType}
    if ctx.is_usual:
        ctx.save_for_backward(*output, *inputs[:3])
        ctx.options = inputs[5:9]
        return
    rare = RareArguments(*inputs[10:])
    ctx.others = given = [*inputs[:9], *rare]
    ctx.places = [n for n, x in enumerate(given) if x is not None and isinstance(x, torch.Tensor)]
    ctx.save_for_backward(*output, *[given[n] for n in ctx.places], *rare.tensors or ())
    for place in *ctx.places, 9 + RareArguments._fields.index("tensors"):
        given[place] = None
    ctx.has_lse = inputs[9]
    ctx.kept_alive = functions.named(rare.score), functions.named(rare.mask_function)


def _differentiate_usual(ctx: Any, grad: Any, grad_lse: Any = None) -> tuple[Any, ...]:
    out, lse, q, k, v = ctx.saved_tensors
    grad, found = torch.zeros_like(out) if grad is None else grad, None
    if is_usual_backward(grad, q, k) and {type(v), type(grad_lse)} <= PLAIN:
        is_ordered = torch.are_deterministic_algorithms_enabled()
        arguments = grad, grad_lse, out, lse, q, k, v, *ctx.options, is_ordered
        found = attempt("cubelet::attention_backward", _usual_gradients, arguments)
    found = (
        found or _backward(grad, grad_lse, out, lse, False, q, k, v, None, None, *ctx.options)[:3]
    )
    return *found, *[None] * (len(ctx.needs_input_grad) - 3)


def _differentiate(ctx: Any, grad: Any, grad_lse: Any) -> tuple[Any, ...]:
    if ctx.is_usual:
        return _differentiate_usual(ctx, grad, grad_lse)
    (out, lse, *saved), given, needs = ctx.saved_tensors, [*ctx.others], ctx.needs_input_grad
    for place, x in zip(ctx.places, saved, strict=False):
        given[place] = x
    common = given[:9]
    rare = RareArguments(*given[9:])._replace(tensors=saved[len(ctx.places) :] or None)
    if rare.key_table is not None or rare.value_table is not None:
        raise cl.UnsupportedError("attention to Paged keys and values has no gradient")
    if not ctx.has_lse:
        lse, grad_lse = attention(*common, True, *rare)[1], None
    grad = torch.zeros_like(out) if grad is None else grad
    *found, of_mask, of_sinks = _backward(grad, grad_lse, out, lse, needs[3], *common, *rare)
    mask = common[3]
    found.append(of_mask.sum_to_size(mask.shape).to(mask.dtype) if needs[3] else None)
    found.append(of_sinks if needs[4] else None)
    # The dispatcher wants a list for each list of tensors.
    return *found, *([None] * len(x) if isinstance(x, list) else None for x in needs[5:])


def _flops(q: Sequence[int], k: Sequence[int], v: Sequence[int], *_: Any, **__: Any) -> int:
    """As PyTorch counts its own, with no allowance for what is hidden."""
    return 2 * math.prod(q[:3]) * k[2] * (q[3] + v[3])


def _backward_flops(*arguments: Any, **_: Any) -> int:
    q, k, v = arguments[5:8]
    return 2 * math.prod(q[:3]) * int(k[2] * (3 * q[3] + 2 * v[3]))


_record_usual = autograd_node("cubelet::attention", _run_usual, _differentiate_usual)
attention = register(
    f"attention({_OPERANDS}, {_COMMON}, bool has_lse, {_RARE}) -> (Tensor, Tensor)",
    _run, _fake, Rule(_save, _differentiate), autocast=False, flops=_flops,
)  # fmt: skip
_backward = register(
    "attention_backward(Tensor grad, Tensor? grad_lse, Tensor out, Tensor lse, bool of_mask, "
    f"{_OPERANDS}, {_COMMON}, {_RARE}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward, _fake_backward, None, autocast=False, flops=_backward_flops,
)  # fmt: skip
