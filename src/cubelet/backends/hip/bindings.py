"""Loads AMD's libraries, and turns their status codes into errors."""

import importlib
import re
from pathlib import Path
from typing import Any

from cubelet.errors import Error, KernelError, OutOfMemoryError, UnsupportedError

_KERNEL_CRASHES = "hipErrorIllegalAddress", "hipErrorLaunchFailure", "hipErrorLaunchTimeOut"


def _load(name: str, library: str, first_call: str, *args: int) -> Any:
    try:
        module = getattr(importlib.import_module("hip"), name)
    except (ImportError, AttributeError):
        raise UnsupportedError("HIP needs the extra `cubelet[hip]`") from None
    try:
        status, *_ = getattr(module, first_call)(*args)
    except (RuntimeError, OSError):
        advice = "install ROCm 6.3 or later, and set ROCM_PATH if it is not in /opt/rocm"
        raise UnsupportedError(f"HIP's library {library} is missing; {advice}") from None
    if status:
        raise UnsupportedError(f"HIP's library {library} cannot start: {status.name}")
    return module


def runtime() -> Any:
    return _load("hip", "amdhip64", "hipInit", 0)


def hiprtc() -> Any:
    return _load("hiprtc", "hiprtc", "hiprtcVersion")


def loaded_files(library: str) -> set[str]:
    """The paths of those in this process whose names start so."""
    return set(re.findall(rf"/.*/{library}\.so.*", Path("/proc/self/maps").read_text()))


def checked(returned: tuple[Any, ...]) -> Any:
    """The last value that a call returned."""
    status = returned[0]
    if not status:
        return returned[-1]
    if status.name == "hipErrorOutOfMemory":
        raise OutOfMemoryError("the GPU is out of memory")
    if status.name in _KERNEL_CRASHES:
        advice = "The simulator names the line: run with CUBELET_DEVICE=sim"
        raise KernelError(f"a kernel crashed with {status.name}. {advice}")
    raise Error(f"HIP failed with {status.name}")
