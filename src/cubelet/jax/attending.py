"""`cubelet.jax.attention`."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp

import cubelet as cl
from cubelet import ops
from cubelet.jax.batching import Batching, LongerBatch, each_item
from cubelet.jax.calls import foreign_call, is_array
from cubelet.jax.gradients import differentiable, shape_and_type, summed_to
from cubelet.jax.operands import promoted

_OPTIONS = frozenset(inspect.signature(ops.attention).parameters) - {"q", "k", "v", "out"}
_DIFFERENTIATED = "q", "k", "v", "mask", "sinks"
_ALIKE_FOR_ALL_SAMPLES = {"q", "k", "v", "scale", "causal", "window", "softcap"}


def attention(q: Any, k: Any, v: Any, *, return_lse: bool = False, **options: Any) -> Any:
    """`ops.attention`, with its options, for arrays of (batch, heads, length, depth).

    `q`, `k`, `v`, `sinks` and a `mask` of floats have gradients.
    """
    if unknown := options.keys() - _OPTIONS:
        raise cl.ArgumentError(f"argument `{min(unknown)}` is not an option of attention")
    arguments = dict(zip("qkv", promoted(jnp.floating, q=q, k=k, v=v), strict=True))
    for name, x in arguments.items():
        if x.ndim != 4:
            expected = "(batch, heads, length, depth)"
            raise cl.ArgumentError(f"argument `{name}` has shape {x.shape}; expected {expected}")
    for name in "scale", "softcap", "dropout":
        if is_array(options.get(name)):
            raise cl.ArgumentError(f"argument `{name}` must be a Python number, and not traced")
    arguments |= {name: x for name, x in options.items() if x is not None}
    out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), arguments["q"].dtype)
    lse = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)

    def forward(arguments: Any, is_differentiated: bool) -> tuple[Any, Any]:
        results = out, lse if return_lse or is_differentiated else None
        found = foreign_call(_attend, arguments, results, _batching(arguments))
        return (found[0], found[1] if return_lse else None), found

    results = differentiable(forward, _backward, arguments)
    return results if return_lse else results[0]


def _batching(arguments: dict[str, Any]) -> Batching:
    return LongerBatch() if arguments.keys() <= _ALIKE_FOR_ALL_SAMPLES else each_item


def _attend(arguments: Any, results: Any) -> None:
    out, lse = results
    found = ops.attention(**arguments, out=out, return_lse=lse is not None)
    if lse is not None:
        lse[...] = found[1]


def _backward(arguments: Any, kept: Any, given: Any, wanted: Any) -> Any:
    names = [name for name, x in wanted.items() if jax.tree.leaves(x)]
    for name in set(names).difference(_DIFFERENTIATED):
        raise cl.UnsupportedError(
            f"attention has no gradient for `{name}`; pass it through jax.lax.stop_gradient"
        )
    results = {name: shape_and_type(arguments[name]) for name in {*"qkv", *names}}
    if "mask" in results:  # which may repeat along any axis
        shape, mask = (*kept[1].shape, arguments["k"].shape[2]), arguments["mask"]
        dtype = mask.dtype if mask.shape == shape else jnp.promote_types(mask.dtype, jnp.float32)
        results["mask"] = jax.ShapeDtypeStruct(shape, dtype)
    grad = jnp.zeros_like(kept[0]) if given[0] is None else given[0]
    operands = arguments, *kept, grad, given[1]
    found = foreign_call(_differentiate, operands, results, _batching(arguments))
    return {name: summed_to(found[name], wanted[name]) for name in names}


def _differentiate(operands: Any, results: Any) -> None:
    options, out, lse, grad, grad_lse = operands
    gradients = {f"grad_{name}": x for name, x in results.items()}
    ops.attention_backward(grad, out=out, lse=lse, grad_lse=grad_lse, **options, **gradients)
