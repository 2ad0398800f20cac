"""The one type that a product's operands take."""

from typing import Any

import jax.numpy as jnp

import cubelet as cl
from cubelet.jax.calls import is_array


def promoted(kind: Any, **operands: Any) -> list[Any]:
    """As JAX promotes them, which must give that `kind` of type. A `bias` may be None."""
    given = {name: x for name, x in operands.items() if x is not None or name != "bias"}
    for name, x in given.items():
        if not is_array(x):
            raise cl.ArgumentError(f"argument `{name}` is {type(x).__name__}; expected an array")
    dtype = jnp.result_type(*given.values())
    if not jnp.issubdtype(dtype, kind) or dtype.itemsize < 2:
        types = ", ".join(f"`{name}` is {x.dtype}" for name, x in given.items())
        expected = "floats" if kind is jnp.floating else "floats or complex numbers"
        raise cl.ArgumentError(f"{types}; expected {expected} of 16 bits or more")
    return [None if x is None else jnp.asarray(x, dtype) for x in operands.values()]
