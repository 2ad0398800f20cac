"""`cubelet.jax.matmul`. Its gradients are such products too, so it has those of any order."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import cubelet as cl
from cubelet import ops
from cubelet.jax import batching
from cubelet.jax.calls import foreign_call
from cubelet.jax.gradients import summed_to
from cubelet.jax.operands import promoted


def matmul(a: Any, b: Any, bias: Any = None, *, precision: str = "exact") -> Any:
    """`jnp.matmul(a, b) + bias`, rounded once. With "tf32", a GPU may multiply f32 in that type."""
    a, b, bias = promoted(jnp.inexact, a=a, b=b, bias=bias)
    shape = _result_shape(a, b, bias)
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if bias is not None:
        bias = bias.reshape((1,) * (len(shape) - bias.ndim) + bias.shape)
        bias = bias[..., None] if b.ndim == 1 else bias
        bias = jnp.expand_dims(bias, -2) if a.ndim == 1 else bias
    if right.ndim == 2 and (bias is None or math.prod(bias.shape[:-1]) == 1):
        # The sum over the batch in the gradient of `b` is then part of its product.
        left = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        bias = None if bias is None else bias.reshape(1, bias.shape[-1])
    rank = max(left.ndim, right.ndim)
    left, right = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (left, right))
    return _product(left, right, bias, (False, False), precision).reshape(shape)


def _result_shape(a: Any, b: Any, bias: Any) -> tuple[int, ...]:
    try:
        shape: tuple[int, ...] = jax.eval_shape(jnp.matmul, a, b).shape
    except (TypeError, ValueError):
        shapes = f"`a` has shape {a.shape}, and `b` {b.shape}"
        raise cl.ArgumentError(f"argument {shapes}; expected (..., M, K) and (..., K, N)") from None
    extents = zip(() if bias is None else bias.shape[::-1], shape[::-1], strict=False)
    if bias is not None and (bias.ndim > len(shape) or any(x not in (1, y) for x, y in extents)):
        raise cl.ArgumentError(f"argument `bias` has shape {bias.shape}, and the result {shape}")
    return shape


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _product(a: Any, b: Any, bias: Any, transposes: tuple[bool, bool], precision: str) -> Any:
    """The three have one rank."""
    rows, columns = a.shape[-1 if transposes[0] else -2], b.shape[-2 if transposes[1] else -1]
    shape = *jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns
    arguments, result = (a, b, bias, transposes, precision), jax.ShapeDtypeStruct(shape, a.dtype)
    return foreign_call(_multiply, arguments, result, batching.broadcast)


def _multiply(arguments: Any, out: cl.Array) -> None:
    *factors, bias, transposes, precision = arguments
    a, b = (
        x.transpose(*range(x.ndim - 2), -1, -2) if is_transposed else x
        for x, is_transposed in zip(factors, transposes, strict=True)
    )
    if bias is not None:  # under `vmap`, it alone may have a batch
        a = a.broadcast_to((*out.shape[:-2], *a.shape[-2:]))
    ops.matmul(a, b, bias=bias, precision=precision, out=out)


def _forward(a: Any, b: Any, bias: Any, *options: Any) -> tuple[Any, Any]:
    return _product(a, b, bias, *options), (a, b, bias)


def _backward(transposes: tuple[bool, bool], precision: str, operands: Any, grad: Any) -> Any:
    (a, b, bias), (is_a_transposed, is_b_transposed) = operands, transposes
    if is_a_transposed:
        of_a = _product(b, grad, None, (is_b_transposed, True), precision)
    else:
        of_a = _product(grad, b, None, (False, not is_b_transposed), precision)
    if is_b_transposed:
        of_b = _product(grad, a, None, (True, is_a_transposed), precision)
    else:
        of_b = _product(a, grad, None, (not is_a_transposed, False), precision)
    return summed_to(of_a, a), summed_to(of_b, b), None if bias is None else summed_to(grad, bias)


_product.defvjp(_forward, _backward)
