"""The calls that `accelerate` takes on the CPU: those of decoding, on PyTorch's own threads.

With few rows a product is as fast as its weight can be read. With many, PyTorch's libraries may
have matrix instructions that Cubelet does not use.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C import _any_requires_grad, is_grad_enabled

import cubelet as cl
from cubelet.jit import devices
from cubelet.runtime.device import Device, lent_threads
from cubelet.torch.eager import is_dense

_LEAST_SIDE = 128  # of a weight


class _Bounds(NamedTuple):
    most_rows: float
    small_weight: int  # up to so many elements, the call's own cost decides


_SINGLE, _NARROW = _Bounds(8, 1 << 18), _Bounds(4, 1 << 16)
_UNAIDED = _NARROW._replace(most_rows=math.inf)  # PyTorch has no fast way for these
_BOUNDS = {
    "avx2": {torch.float32: _SINGLE, torch.bfloat16: _UNAIDED, torch.float16: _UNAIDED},
    "avx512": {torch.float32: _SINGLE, torch.bfloat16: _NARROW, torch.float16: _NARROW},
}


def is_faster(x: Any, weight: Any, bias: Any) -> bool:
    """Whether Cubelet is, for a linear layer on the CPU."""
    if (size := weight.numel()) <= _NARROW.small_weight or not (x.is_cpu and is_dense(weight)):
        return False
    if is_grad_enabled() and _any_requires_grad(x, weight, bias):
        return False
    try:
        bounds = _bounds_on(devices.device()).get(weight.dtype)
    except cl.UnsupportedError:
        return False
    if not bounds or size <= bounds.small_weight or min(shape := weight.shape) < _LEAST_SIDE:
        return False
    return bool(x.numel() <= bounds.most_rows * shape[-1] and weight.is_contiguous())


def on_pytorchs_threads(function: Callable[..., Any], *args: Any) -> Any:
    torch.get_num_threads()  # which tells OpenMP of PyTorch's limit, if this thread is new
    token = lent_threads.set(_openmp())
    try:
        return function(*args)
    finally:
        lent_threads.reset(token)


@functools.cache
def _bounds_on(device: Device) -> dict[Any, _Bounds]:
    is_apt = device.target.backend == "cpu" and not device.target.is_simulated and _openmp()
    return _BOUNDS.get(device.target.architecture, {}) if is_apt else {}


@functools.cache
def _openmp() -> int:
    """0 if this build of PyTorch has no such library."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
