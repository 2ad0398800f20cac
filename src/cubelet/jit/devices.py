"""Finds devices and targets by name. A back end is imported when it is first named."""

import functools
import importlib
import warnings
from contextlib import suppress
from types import ModuleType

from cubelet import ir
from cubelet.errors import ArgumentError, UnsupportedError
from cubelet.interop.dynamo import graph_break
from cubelet.lang import tracing
from cubelet.runtime import settings
from cubelet.runtime.device import Device, entered
from cubelet.runtime.lowering import compiling
from cubelet.runtime.settings import BACKENDS

_opened: dict[str, Device] = {}
_sharing_hip: set[str] = set()  # libraries


def backend(name: str) -> tuple[ModuleType, str]:
    """The back end that a device or target names, and the rest of the name."""
    kind, _, rest = str(name).lower().partition(":")
    if kind not in BACKENDS:
        kinds = (
            f"one of {', '.join(BACKENDS)}, alone or as in 'cuda:1', 'cuda:sm_90a' or 'hip:gfx942'"
        )
        raise ArgumentError(f"unknown device or target {name!r}; expected {kinds}")
    return importlib.import_module(f"cubelet.backends.{kind}"), rest


@graph_break
def device(name: str | Device | None = None) -> Device:
    """The device of that name, such as "cuda:1" or "sim:sm_90a"; by default the current one."""
    if name is None:
        if stack := entered.get():
            return stack[-1]
        chosen = settings.current.device or _best_in_browser()
        try:
            return device(chosen)
        except ArgumentError as error:
            source = f"the `device` setting, from {settings.FILE_NAME} or CUBELET_DEVICE"
            raise ArgumentError(f"{error} ({source})") from None
    if isinstance(name, Device):
        return name
    if name not in _opened:
        with compiling:
            module, rest = backend(name)
            opened = module.open_device(rest)
            _opened[name] = _opened.setdefault(opened.name, opened)
    return _opened[name]


@functools.cache
def _best_in_browser() -> Device:
    try:
        return device("webgpu")
    except UnsupportedError as error:
        warnings.warn(f"kernels will run on the simulator: {error}", RuntimeWarning, stacklevel=1)
        return device("sim")


def host() -> Device:
    """One that works in the host's memory."""
    return device("sim" if settings.IN_BROWSER else "cpu")


def of_library(name: str, is_rocm: bool, ordinal: int) -> Device:
    """Where another library's GPU is. ROCm builds call theirs cuda too."""
    if is_rocm and name not in _sharing_hip:  # it may have been imported since HIP was opened
        backend("hip")[0].require_one_runtime()
        _sharing_hip.add(name)
    return device(f"{'hip' if is_rocm else 'cuda'}:{ordinal}")


def of_torch(torch: ModuleType, ordinal: int) -> Device:
    return of_library("torch", bool(torch.version.hip), ordinal)


@graph_break
def devices() -> list[Device]:
    """The devices that work on this machine, the fastest kind first."""
    found = []
    for name in names():
        with suppress(UnsupportedError):
            found.append(device(name))
    return found


def names() -> list[str]:
    """Of the devices that the drivers list, whether or not they can be opened."""
    found = []
    for kind in BACKENDS:
        with suppress(UnsupportedError):
            found += backend(kind)[0].device_names()
    return found


@graph_break
def target() -> ir.Target:
    """What the kernel being compiled can use. On the host, what the current device can."""
    return tracing.current().target if tracing.is_compiling() else device().target


@graph_break
def synchronize() -> None:
    """Waits for every device in use, and raises the first fault that its kernels recorded."""
    for opened in dict.fromkeys(list(_opened.values())):
        opened.synchronize()
        opened.pool.tidy()
