"""Gives a function a backward pass that knows which gradients are wanted, and which have come."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from cubelet.jax.calls import Outline, is_array


def differentiable(
    forward: Callable[[Any, bool], tuple[Any, Any]], backward: Callable[..., Any], arguments: Any
) -> Any:
    """`forward(arguments, is_differentiated)` gives the result, and what `backward` also needs.

    `backward(arguments, kept, given, wanted)` gets the result's gradient, with None where there is
    none. `wanted` is like the arguments, with a `ShapeDtypeStruct` for each gradient to find and
    None elsewhere. It returns that, filled in.
    """
    outline, operands = Outline.of(arguments)

    def start(*primals: Any) -> tuple[Any, Any]:
        arrays = [x.value for x in primals]
        places = tuple(n for n, x in enumerate(primals) if x.perturbed and _is_inexact(x.value))
        result, kept = forward(outline.filled(arrays), True)
        return result, {places: (arrays, kept)}  # JAX leaves a key as it is

    def finish(residuals: Any, gradients: Any) -> tuple[Any, ...]:
        ((places, (arrays, kept)),) = residuals.items()
        given = jax.tree.map(_unless_absent, gradients)
        if not places or not jax.tree.leaves(given):
            return (None,) * len(arrays)
        marked = outline.filled(
            [shape_and_type(x) if n in places else None for n, x in enumerate(arrays)]
        )
        wanted = jax.tree.map(lambda x: x if is_array(x) else None, marked)
        found = jax.tree.leaves(backward(outline.filled(arrays), kept, given, wanted))
        return tuple(map(dict(zip(places, found, strict=True)).get, range(len(arrays))))

    call = jax.custom_vjp(lambda *arrays: forward(outline.filled(arrays), False)[0])
    call.defvjp(start, finish, symbolic_zeros=True)
    return call(*map(jax.numpy.asarray, operands))


def shape_and_type(array: Any) -> Any:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def summed_to(gradient: Any, model: Any) -> Any:
    """That of an array which was broadcast."""
    shape = (1,) * (gradient.ndim - model.ndim) + tuple(model.shape)
    axes = [n for n, extent in enumerate(shape) if extent != gradient.shape[n]]
    return gradient.sum(axes).reshape(model.shape).astype(model.dtype)


def _is_inexact(array: Any) -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, jax.numpy.inexact))


def _unless_absent(gradient: Any) -> Any:
    return None if isinstance(gradient, SymbolicZero) or not _is_inexact(gradient) else gradient
