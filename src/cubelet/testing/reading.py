"""Brings any array to the host, without rounding."""

import sys
from typing import Any

import numpy as np

import cubelet as cl


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def resolved(value: Any) -> Any:
    """A PyTorch tensor without autograd or pending operations. Anything else is as it was."""
    return value.detach().resolve_conj().resolve_neg() if _is_tensor(value) else value


def on_host(name: str, value: Any) -> tuple[Any, cl.DType]:
    """The values in a type of 64-bit parts, and the type that they had. Lanes are unpacked."""
    try:
        if _is_tensor(value):
            value = resolved(value if value.is_meta else value.cpu())
        elif hasattr(value, "__cuda_array_interface__"):
            value = cl.view(value)
        elif not isinstance(value, cl.Array):
            value = np.asanyarray(value)
            value = value.astype(cl.dtype(value.dtype.name).numpy)  # aligned, in native order
        values, dtype = cl.unpack(value), cl.view(value).dtype
    except ValueError as error:
        raise cl.ArgumentError(f"argument `{name}`: {error}") from None
    dtype = dtype.part if dtype.lanes > 1 else dtype
    return values.astype(widest(dtype).numpy, copy=False), dtype


def widest(*dtypes: cl.DType) -> cl.DType:
    if any(dtype.is_complex for dtype in dtypes):
        return cl.c128
    if any(dtype.is_float for dtype in dtypes):
        return cl.f64
    return cl.u64 if cl.u64 in dtypes and not any(x.is_signed for x in dtypes) else cl.i64
