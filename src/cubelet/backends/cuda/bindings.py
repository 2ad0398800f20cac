"""NVIDIA's Python bindings, with their status codes turned into errors."""

import functools
import importlib
from typing import Any

from cubelet.errors import Error, KernelError, OutOfMemoryError, UnsupportedError

_KERNEL_CRASHES = range(700, 720)


@functools.cache
def _load(name: str, first_call: str, *args: int) -> Any:
    try:
        module = importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise UnsupportedError(
            "CUDA needs the extra `cubelet[cuda13]` or `cubelet[cuda12]`"
        ) from None
    try:
        status, *_ = getattr(module, first_call)(*args)
    except RuntimeError:
        raise UnsupportedError(f"CUDA's {name} library is missing") from None
    if status:
        raise UnsupportedError(f"CUDA's {name} library cannot start: {status.name}")
    return module


def driver() -> Any:
    return _load("driver", "cuInit", 0)


def nvrtc() -> Any:
    return _load("nvrtc", "nvrtcVersion")


def checked(returned: tuple[Any, ...]) -> Any:
    """The last value that a call returned."""
    status = returned[0]
    if not status:
        return returned[-1]
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OutOfMemoryError("the GPU is out of memory")
    if int(status) in _KERNEL_CRASHES:
        raise KernelError(
            f"a kernel crashed with {status.name}, and CUDA cannot be used again in this process. "
            "The simulator names the line: run with CUBELET_DEVICE=sim"
        )
    raise Error(f"CUDA failed with {status.name}")
