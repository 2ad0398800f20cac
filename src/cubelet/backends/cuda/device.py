"""The CUDA driver. It works in each GPU's primary context, which PyTorch uses too."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from cubelet import ir
from cubelet.backends.cuda import compiler, tensor_maps
from cubelet.backends.cuda.bindings import (
    checked,
    driver,
    function_address,
    require_driver_as_new_as_nvrtc,
)
from cubelet.backends.cuda.graphs import GraphProgram
from cubelet.backends.cuda.launcher import Entry, launcher
from cubelet.errors import ArgumentError, Error, UnsupportedError
from cubelet.runtime import packing
from cubelet.runtime.device import Converter, Device, Dim3, Event, Program
from cubelet.runtime.executable import Executable
from cubelet.runtime.lowering import lower
from cubelet.runtime.memory import View
from cubelet.runtime.streamed import StreamedDevice

_DLPACK_CUDA, _NON_BLOCKING, _RELAXED_CAPTURE = 2, 1, 2
# CUlaunchAttribute: programmatic stream serialisation (6), allowed. Its value takes 64 bytes.
_DEPENDENT_LAUNCH = (ctypes.c_uint64 * 9)(6, 1)
_GRAPHS_TAKE_DEPENDENT_LAUNCH_SINCE = 12030  # the driver's version


def device_names() -> list[str]:
    return [f"cuda:{ordinal}" for ordinal in range(checked(driver().cuDeviceGetCount()))]


def open_device(ordinal: str) -> Device:
    name = f"cuda:{ordinal or 0}"
    if name not in device_names():
        raise ArgumentError(f"there is no device {name!r}; the GPUs are {device_names()}")
    return _open(int(ordinal or 0))


class CudaDevice(StreamedDevice):
    def __init__(self, ordinal: int) -> None:
        self.cu = cu = driver()
        handle = checked(cu.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(cu.cuDeviceGetAttribute(key, handle)))

        version = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        try:
            self.target = ir.targets.cuda(f"sm_{version}{'a' * (version >= 90)}", shared_bytes)
        except ArgumentError as error:
            raise UnsupportedError(f"cuda:{ordinal}: {error}") from None
        self.name = f"cuda:{ordinal}"
        self.description = checked(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.dlpack_device = _DLPACK_CUDA, ordinal
        self._context = checked(cu.cuDevicePrimaryCtxRetain(handle))
        super().__init__()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the driver in this device's context, and leaves the thread's own as it was.

        The relaxed mode lets it allocate and load while some stream is being captured.
        """
        cu = self.cu
        checked(cu.cuCtxPushCurrent(self._context))
        _, mode = cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode(_RELAXED_CAPTURE))
        try:
            return checked(function(*args))
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def retry(self, call: Callable[[], int]) -> None:
        """A direct call has failed. Most often, this thread is in another context, or none."""
        self.call(lambda: (self.cu.CUresult(call()),))

    def adopt_thread(self) -> None:
        """A thread without a context gets the first GPU's, as from CUDA's runtime.

        Otherwise each of its launches fails once, which is slow, and which sanitizers report.
        """
        if self.dlpack_device[1] == 0 and not int(checked(self.cu.cuCtxGetCurrent()) or 0):
            checked(self.cu.cuCtxSetCurrent(self._context))

    def build(self, kernel: ir.Kernel) -> Executable:
        lower(kernel)
        return compiler.build(kernel)

    def compiler_version(self) -> str:
        return compiler.version()

    def open(self, executable: Executable) -> Program:
        return _CudaProgram(self, executable)

    def graph(self, launches: Sequence[tuple[Program, Dim3, list[Any]]]) -> Program:
        return GraphProgram(self, launches)

    def allocate_on_device(self, byte_count: int) -> int:
        return int(self.call(self.cu.cuMemAlloc, byte_count))

    def free(self, address: int) -> None:
        self.call(self.cu.cuMemFree, address)

    def allocate_on_host(self, byte_count: int) -> int:
        flags = self.cu.CU_MEMHOSTALLOC_PORTABLE | self.cu.CU_MEMHOSTALLOC_DEVICEMAP
        return int(self.call(self.cu.cuMemHostAlloc, byte_count, flags))

    def free_on_host(self, address: int) -> None:
        self.call(self.cu.cuMemFreeHost, address)

    def start_copy(self, destination: int, source: int, byte_count: int, stream: int) -> None:
        if byte_count:
            self.call(self.cu.cuMemcpyAsync, destination, source, byte_count, stream)

    def new_stream(self) -> int:
        return int(self.call(self.cu.cuStreamCreate, _NON_BLOCKING))

    def record(self, stream: int) -> Event:
        return _Event(self, stream)

    def wait_for(self, event: Event, stream: int) -> None:
        if isinstance(event, _Event):
            self.call(self.cu.cuStreamWaitEvent, stream, event.handle, 0)
        else:
            event.synchronize()

    def is_stream_capturing(self, stream: int) -> bool:
        return bool(self.call(self.cu.cuStreamIsCapturing, stream))

    def wait(self, stream: int | None = None) -> None:
        if stream is None:
            self.call(self.cu.cuCtxSynchronize)
        else:
            self.call(self.cu.cuStreamSynchronize, stream)


_open = functools.cache(CudaDevice)


class _Event(Event):
    handle = None

    def __init__(self, device: CudaDevice, stream: int) -> None:
        self._call, self._cu = device.call, device.cu
        self.handle = device.call(device.cu.cuEventCreate, 0)
        device.call(device.cu.cuEventRecord, self.handle, stream)

    def is_done(self) -> bool:
        (status,) = self._cu.cuEventQuery(self.handle)
        return status.name != "CUDA_ERROR_NOT_READY" and not checked((status,))

    def synchronize(self) -> None:
        self._call(self._cu.cuEventSynchronize, self.handle)

    def seconds_since(self, earlier: _Event) -> float:
        earlier.synchronize()
        self.synchronize()
        return float(self._call(self._cu.cuEventElapsedTime, earlier.handle, self.handle)) / 1000

    def __del__(self) -> None:
        if self.handle is not None and not sys.is_finalizing():
            self._cu.cuEventDestroy(self.handle)


class _CudaProgram(Program):
    def __init__(self, device: CudaDevice, kernel: Executable) -> None:
        cu = device.cu
        device.adopt_thread()
        try:
            loaded = device.call(cu.cuModuleLoadData, kernel.binary)
        except Error as error:
            if type(error) is Error:  # which names no cause
                require_driver_as_new_as_nvrtc()
            raise
        function = device.call(cu.cuModuleGetFunction, loaded, kernel.facts["entry"].encode())
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        device.call(cu.cuFuncSetAttribute, function, limit, kernel.shared_bytes)

        self._converters = [
            tensor_maps.encoder(param, device.retry)
            if isinstance(param, ir.TensorMap)
            else packing.converter(param)
            for param in kernel.params
        ]
        sizes = kernel.cubes_at_once, kernel.cube_dim, kernel.shared_bytes
        arguments = list(map(packing.code, kernel.params)), device.own_arguments(kernel)
        entry = Entry(int(function), *sizes, _launch_attributes(kernel), *arguments)
        self._launch = launcher(function_address("cuLaunchKernelEx"), entry, device.retry)
        vars(self)["launch"] = self._launch  # which saves a call

    def converter(self, position: int, argument: Any) -> Converter | None:
        convert: Any = self._converters[position]
        is_map = convert and isinstance(argument, View)
        return convert(argument.shape, argument.strides) if is_map else convert  # type: ignore[no-any-return]

    def launch(self, cube_count: Dim3, values: list[Any], stream: int) -> None:
        self._launch(cube_count, values, stream)


def _launch_attributes(kernel: Executable) -> tuple[int, int]:
    """Their address and count. Only code that waits for the kernel before it may start early."""
    if not kernel.facts.get("dependent_launch"):
        return 0, 0
    is_known = checked(driver().cuDriverGetVersion()) >= _GRAPHS_TAKE_DEPENDENT_LAUNCH_SINCE
    return (ctypes.addressof(_DEPENDENT_LAUNCH), 1) if is_known else (0, 0)
