"""Cubelet's library, and users' kernels, as calls that `jax.jit`, `grad` and `vmap` can take."""

from cubelet.jax.attending import attention
from cubelet.jax.convolutions import conv
from cubelet.jax.kernels import operator
from cubelet.jax.products import matmul

__all__ = ["attention", "conv", "matmul", "operator"]
