"""The CUDA driver. It works in each GPU's primary context, which PyTorch uses too."""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.backends.cuda import compiler, tensor_maps
from cubelet.backends.cuda.bindings import checked, driver
from cubelet.errors import ArgumentError, OutOfMemoryError, UnsupportedError
from cubelet.runtime import packing, records
from cubelet.runtime.device import Converter, Device, Dim3, Program
from cubelet.runtime.lowering import lower
from cubelet.runtime.memory import Allocation, host_bytes

_DLPACK_CUDA = 2
_FIRST_PRINT = records.LOGS["print"].start
_CURSOR_BYTES = 8 * len(records.LOGS)


def device_names() -> list[str]:
    return [f"cuda:{ordinal}" for ordinal in range(checked(driver().cuDeviceGetCount()))]


def open_device(ordinal: str) -> Device:
    name = f"cuda:{ordinal or 0}"
    if name not in device_names():
        raise ArgumentError(f"there is no device {name!r}; the GPUs are {device_names()}")
    return _open(int(ordinal or 0))


class CudaDevice(Device):
    uses_host_memory = False

    def __init__(self, ordinal: int) -> None:
        self.cu = cu = driver()
        handle = checked(cu.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(cu.cuDeviceGetAttribute(key, handle)))

        version = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        try:
            self.target = ir.targets.cuda(f"sm_{version}{'a' * (version >= 90)}")
        except ArgumentError as error:
            raise UnsupportedError(f"cuda:{ordinal}: {error}") from None
        self.name = f"cuda:{ordinal}"
        self.description = checked(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.dlpack_device = _DLPACK_CUDA, ordinal
        self._context = checked(cu.cuDevicePrimaryCtxRetain(handle))
        # The logs are host memory, so that looking for a fault needs no call to the driver.
        log_bytes, flags = 8 * records.TOTAL_WORDS, cu.CU_MEMHOSTALLOC_DEVICEMAP
        self.logs_address = int(self.call(cu.cuMemHostAlloc, log_bytes, flags))
        self._logs = host_bytes(self.logs_address, log_bytes).view(np.uint64)
        self._logs[:] = 0
        self._first_words = self._logs.data
        self._origins: list[records.Origin] = []
        self._logs_lock = threading.Lock()
        self.cursors = self.allocate(_CURSOR_BYTES)
        self._reset_cursors()
        records.report_at_exit(self)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls the driver in this device's context, and leaves the thread's own as it was."""
        checked(self.cu.cuCtxPushCurrent(self._context))
        try:
            return checked(function(*args))
        finally:
            self.cu.cuCtxPopCurrent()

    def load(self, kernel: ir.Kernel) -> Program:
        lower(kernel)
        return _CudaProgram(self, kernel)

    def allocate(self, byte_count: int) -> Allocation:
        try:
            address = int(self.call(self.cu.cuMemAlloc, min(max(byte_count, 1), 2**63)))
        except OutOfMemoryError:
            raise OutOfMemoryError(f"{self.name} cannot allocate {byte_count:,} bytes") from None
        allocation = Allocation(address)
        weakref.finalize(allocation, self._free, address).atexit = False
        return allocation

    def _free(self, address: int) -> None:
        self.wait()
        self.call(self.cu.cuMemFree, address)

    def copy(self, destination: int, source: int, byte_count: int, stream: int = 0) -> None:
        if byte_count:
            self.call(self.cu.cuMemcpyAsync, destination, source, byte_count, stream)
        self.wait(stream)

    def order(self, earlier: int, later: int) -> None:
        self.call(self.cu.cuStreamWaitEvent, later, _Event(self, earlier).handle, 0)

    def wait(self, stream: int | None = None) -> None:
        if stream is None:
            self.call(self.cu.cuCtxSynchronize)
        else:
            self.call(self.cu.cuStreamSynchronize, stream)

    def raise_faults(self) -> None:
        if not (self._first_words[0] or self._first_words[_FIRST_PRINT]):
            return
        with self._logs_lock:
            self.wait()
            cursors = np.empty(len(records.LOGS), np.uint64)
            self.copy(cursors.ctypes.data, self.cursors.address, _CURSOR_BYTES)
            self._reset_cursors()
            fault = records.drain(self._logs, cursors.tolist(), self._origins)
        if fault:
            raise fault

    def register(self, kernel: ir.Kernel) -> int:
        """Numbers a kernel's sites, and returns the first number."""
        with self._logs_lock:
            first = len(self._origins) + 1
            self._origins += records.origins(kernel)
        return first

    def _reset_cursors(self) -> None:
        self.call(self.cu.cuMemsetD8, self.cursors.address, 0, _CURSOR_BYTES)
        self.wait(0)

    def start_timer(self, stream: int = 0) -> Callable[[], Callable[[], float]]:
        start = _Event(self, stream)
        return lambda: functools.partial(_Event(self, stream).seconds_since, start)


_open = functools.cache(CudaDevice)


class _Event:
    def __init__(self, device: CudaDevice, stream: int) -> None:
        self._device, cu = device, device.cu
        self.handle = device.call(cu.cuEventCreate, 0)
        device.call(cu.cuEventRecord, self.handle, stream)

    def seconds_since(self, start: _Event) -> float:
        self._device.call(self._device.cu.cuEventSynchronize, self.handle)
        return (
            float(self._device.call(self._device.cu.cuEventElapsedTime, start.handle, self.handle))
            / 1000
        )

    def __del__(self) -> None:
        self._device.cu.cuEventDestroy(self.handle)


class _CudaProgram(Program):
    def __init__(self, device: CudaDevice, kernel: ir.Kernel) -> None:
        module, cu = compiler.build(kernel), device.cu
        self._device, self._cube_dim, self._shared_bytes = (
            device,
            kernel.cube_dim,
            module.shared_bytes,
        )
        loaded = device.call(cu.cuModuleLoadData, module.cubin)
        self._function = device.call(cu.cuModuleGetFunction, loaded, module.entry.encode())
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        device.call(cu.cuFuncSetAttribute, self._function, limit, module.shared_bytes)

        self._params = kernel.params
        codes = [
            f"{tensor_maps.MAP_BYTES}s" if isinstance(param, ir.TensorMap) else packing.code(param)
            for param in kernel.params
        ]
        for_records = []
        if records.reports(kernel):
            for_records = [device.cursors.address, device.logs_address, device.register(kernel)]
        whole, offsets = packing.layout([*codes, *"QQI"[: len(for_records)]])
        self._arguments = ctypes.create_string_buffer(whole.size)
        whole.pack_into(
            self._arguments, 0, *[b"" if "s" in code else 0 for code in codes], *for_records
        )
        self._pack_into = packing.layout(codes)[0].pack_into
        pointers = [ctypes.addressof(self._arguments) + offset for offset in offsets]
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self._address, self._launch = ctypes.addressof(self._pointers), cu.cuLaunchKernel
        self._lock = threading.Lock()

    def converter(self, position: int, argument: Any) -> Converter | None:
        param = self._params[position]
        if not isinstance(param, ir.TensorMap):
            return packing.converter(param)
        layout = param.box, param.swizzle_bytes, *argument[1:]
        return functools.partial(tensor_maps.encode, self._device.call, *layout)

    def launch(self, cube_count: Dim3, values: list[Any], stream: int) -> None:
        x, y, z = cube_count
        call = (
            self._function,
            x,
            y,
            z,
            self._cube_dim,
            1,
            1,
            self._shared_bytes,
            stream,
            self._address,
            0,
        )
        with self._lock:
            self._pack_into(self._arguments, 0, *values)
            if self._launch(*call)[0]:  # most often, this thread is in another context, or none
                self._device.call(self._launch, *call)
