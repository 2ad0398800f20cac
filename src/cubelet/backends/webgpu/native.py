"""Every call into wgpu-native, the `webgpu.h` library that the `wgpu` package carries.

The package's classes cannot skip a shader's run-time checks, read the clock's period or see that a
device is lost. They also share one instance with the rest of the process, and wait in a thread.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from cubelet.backends.webgpu.gpu import Adapter, Buffer, BufferRange, Gpu, Handle, Pipeline
from cubelet.errors import CompileError, KernelError, UnsupportedError
from cubelet.runtime import libraries

# Flags that the header writes as shifts, which cffi cannot evaluate.
_VULKAN_METAL_AND_D3D12 = 1 << 0 | 1 << 2 | 1 << 3
_VALIDATE_INDIRECT_CALLS = 1 << 5

_BACKENDS = "Vulkan", "Metal", "D3D12"
_KINDS = "DiscreteGPU", "IntegratedGPU", "Unknown", "CPU"  # the fastest first
_FEATURES = {
    "f16": "WGPUFeatureName_ShaderF16",
    "f64": "WGPUNativeFeature_ShaderF64",
    "i64": "WGPUNativeFeature_ShaderInt64",
    "subgroups": "WGPUNativeFeature_Subgroup",
    "subgroup barriers": "WGPUNativeFeature_SubgroupBarrier",
    "timestamps": "WGPUFeatureName_TimestampQuery",
    "timestamps between passes": "WGPUNativeFeature_TimestampQueryInsideEncoders",
}


class Library:
    """An instance of our own, which never starts OpenGL."""

    def __init__(self) -> None:
        try:
            module = importlib.import_module("wgpu.backends.wgpu_native")
        except (ImportError, OSError, RuntimeError) as error:
            raise UnsupportedError(
                f"WebGPU needs the `wgpu` package: pip install 'cubelet[webgpu]' ({error})"
            ) from None
        self.ffi, self.lib = ffi, lib = module.ffi, module.lib
        if not hasattr(lib, "wgpuDeviceCreateShaderModuleTrusted"):
            raise UnsupportedError("`wgpu` is too old: pip install --upgrade 'cubelet[webgpu]'")
        self.is_inherited = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "is_inherited", True))
        extras = self.new("InstanceExtras", backends=_VULKAN_METAL_AND_D3D12)
        extras.chain.sType = lib.WGPUSType_InstanceExtras
        if sys.platform == "win32":  # D3D12 learns an indirect dispatch's cube count only this way
            extras.flags = _VALIDATE_INDIRECT_CALLS
        descriptor = self.new("InstanceDescriptor", nextInChain=ffi.addressof(extras, "chain"))
        self.instance = lib.wgpuCreateInstance(descriptor)
        count = lib.wgpuInstanceEnumerateAdapters(self.instance, ffi.NULL, ffi.NULL)
        handles = ffi.new("WGPUAdapter[]", count)
        lib.wgpuInstanceEnumerateAdapters(self.instance, ffi.NULL, handles)
        found = sorted(
            filter(None, map(self._describe, handles)),
            key=lambda adapter: (_KINDS.index(adapter.kind), _BACKENDS.index(adapter.backend)),
        )
        # Two back ends may reach the same GPU, while one may reach two GPUs of the same name.
        first_backend = {adapter.name: adapter.backend for adapter in reversed(found)}
        self.adapters = [each for each in found if each.backend == first_backend[each.name]]

    def new(self, struct: str, **members: Any) -> Any:
        """It does not keep alive what its members point to."""
        return self.ffi.new(f"WGPU{struct} *", members)

    def text(self, view: Any) -> str:
        return str(self.ffi.string(view.data, view.length), errors="replace") if view.data else ""

    def refuse_if_inherited(self) -> None:
        if self.is_inherited:  # the driver's threads did not come along, so a wait would never end
            raise UnsupportedError(
                "WebGPU cannot be used after `fork` by a process that had already started it; "
                "start workers with multiprocessing's 'spawn' or 'forkserver' method"
            )

    def _describe(self, handle: Handle) -> Adapter | None:
        lib, info, limits = self.lib, self.new("AdapterInfo"), self.new("Limits")
        lib.wgpuAdapterGetInfo(handle, info)
        lib.wgpuAdapterGetLimits(handle, limits)
        name = self.text(info.device)
        lib.wgpuAdapterInfoFreeMembers(info[0])
        backends = {getattr(lib, f"WGPUBackendType_{each}"): each for each in _BACKENDS}
        kinds = {getattr(lib, f"WGPUAdapterType_{each}"): each for each in _KINDS}
        if info.backendType not in backends:
            return None
        has_feature = functools.partial(lib.wgpuAdapterHasFeature, handle)
        return Adapter(
            handle,
            name,
            backends[info.backendType],
            kinds.get(info.adapterType, "Unknown"),
            info.vendorID,
            (info.subgroupMinSize, info.subgroupMaxSize),
            frozenset(each for each, code in _FEATURES.items() if has_feature(getattr(lib, code))),
            {each: getattr(limits, each) for each in dir(limits) if each != "nextInChain"},
        )


library = functools.cache(Library)


def adapters() -> list[Adapter]:
    library().refuse_if_inherited()
    if not library().adapters:
        raise UnsupportedError(
            "`wgpu` found no Vulkan, Metal or D3D12 adapter. On Linux it needs a Vulkan loader "
            "(libvulkan.so.1) and a driver: the GPU's own, or Mesa's lavapipe for the CPU"
        )
    return library().adapters


class NativeGpu(Gpu):
    """The library aborts the process if a submission or a poll fails. So errors are collected from
    the calls that report them, and neither of those two is made after one.
    """

    def __init__(self, adapter: Adapter, name: str) -> None:
        super().__init__(adapter, name)
        if adapter.name.startswith("llvmpipe"):
            libraries.require_own_llvm(libraries.MESA_SOFTWARE_DRIVER, name)
        self.library = library()
        self._ffi, self._lib = ffi, lib = self.library.ffi, self.library.lib
        self._new = self.library.new
        self._dropped: deque[tuple[str, Handle]] = deque()
        self._replies: list[tuple[int, Handle, str]] = []
        self._offset = ffi.new("uint32_t *")
        text = self.library.text

        def on_loss(_device: Handle, _reason: int, message: Any, *_: Any) -> None:
            self._loss = text(message) or "no reason given"

        def on_error(_device: Handle, kind: int, message: Any, *_: Any) -> None:
            detail = text(message).removeprefix("Validation Error\n\nCaused by:\n")
            # Some errors of the device arrive as errors of validation.
            if "device is lost" in detail:
                self._loss = self._loss or "the driver reset or removed it"
            is_out_of_memory = kind == lib.WGPUErrorType_OutOfMemory
            self._errors.append((is_out_of_memory or "Not enough memory" in detail, detail))

        def on_device(status: int, device: Handle, message: Any, *_: Any) -> None:
            self._replies.append((status, device, text(message)))

        def on_mapped(status: int, message: Any, *_: Any) -> None:
            self._replies.append((status, None, text(message)))

        self._callbacks = {
            kind: {"callback": ffi.callback(f"WGPU{kind}Callback", function)}
            for kind, function in {
                "DeviceLost": on_loss,
                "UncapturedError": on_error,
                "RequestDevice": on_device,
                "BufferMap": on_mapped,
            }.items()
        }
        for kind in "DeviceLost", "RequestDevice", "BufferMap":
            self._callbacks[kind]["mode"] = lib.WGPUCallbackMode_AllowSpontaneous
        codes = [getattr(lib, _FEATURES[feature]) for feature in adapter.features]
        features, limits = ffi.new("WGPUFeatureName[]", codes), self._new("Limits")
        lib.wgpuAdapterGetLimits(adapter.handle, limits)
        descriptor = self._new(
            "DeviceDescriptor",
            requiredFeatureCount=len(codes),
            requiredFeatures=features,
            requiredLimits=limits,
            deviceLostCallbackInfo=self._callbacks["DeviceLost"],
            uncapturedErrorCallbackInfo=self._callbacks["UncapturedError"],
        )
        reply = self._new("RequestDeviceCallbackInfo", **self._callbacks["RequestDevice"])
        lib.wgpuAdapterRequestDevice(adapter.handle, descriptor, reply[0])
        if not self._replies:
            lib.wgpuInstanceProcessEvents(self.library.instance)
        status, self._device, message = self._replies.pop()
        if status != lib.WGPURequestDeviceStatus_Success:
            raise UnsupportedError(f"{name} ({adapter.name}) cannot be opened: {message}")
        self._queue = lib.wgpuDeviceGetQueue(self._device)

    @property
    def is_inherited(self) -> bool:  # type: ignore[override]
        return self.library.is_inherited

    def _require_usable(self) -> None:
        self.library.refuse_if_inherited()

    def destroy(self) -> None:
        self._lib.wgpuDeviceDestroy(self._device)

    def _create(self, kind: str, **members: Any) -> Handle:
        self.check()
        create = getattr(self._lib, f"wgpuDeviceCreate{kind}")
        return self._owned(kind, create(self._device, self._new(f"{kind}Descriptor", **members)))

    def _owned(self, kind: str, handle: Handle) -> Handle:
        # The collector may run in any thread, or inside a callback, so it only leaves a note.
        return self._ffi.gc(handle, lambda dropped: self._dropped.append((kind, dropped)))

    def _release_dropped(self) -> None:
        while self._dropped:
            kind, handle = self._dropped.popleft()
            getattr(self._lib, f"wgpu{kind}Release")(handle)

    def _string(self, text: str) -> dict[str, Any]:
        encoded = text.encode()
        return {"data": self._ffi.new("char[]", encoded), "length": len(encoded)}

    # Resources

    def buffer(self, size: int, *usages: str) -> Buffer:
        usage = sum(getattr(self._lib, f"WGPUBufferUsage_{each}") for each in usages)
        handle = self._create("Buffer", size=size, usage=usage)
        self.check(subject=f"a buffer of {size:,} bytes")
        return Buffer(handle, size)

    def destroy_buffer(self, buffer: Buffer) -> None:
        self._lib.wgpuBufferDestroy(buffer.handle)

    def pipeline(
        self, name: str, source: str, entry: str, argument_bytes: int, is_written: Sequence[bool]
    ) -> Pipeline:
        ffi, lib, subject = self._ffi, self._lib, f"the WGSL of kernel `{name}`"
        self.check()
        code, entry_point = self._string(source), self._string(entry)
        wgsl = self._new("ShaderSourceWGSL", code=code)
        wgsl.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        descriptor = self._new("ShaderModuleDescriptor", nextInChain=ffi.addressof(wgsl, "chain"))
        # Cubelet checks bounds itself, and a counter in every loop would only slow it.
        checks = lib.WGPUShaderRuntimeChecks_None
        module = lib.wgpuDeviceCreateShaderModuleTrusted(self._device, descriptor, checks)
        module = self._owned("ShaderModule", module)
        self.check(CompileError, subject)

        storage = lib.WGPUBufferBindingType_ReadOnlyStorage, lib.WGPUBufferBindingType_Storage
        types = [lib.WGPUBufferBindingType_Uniform, *(storage[each] for each in is_written)]
        entries = ffi.new("WGPUBindGroupLayoutEntry[]", len(types))
        for binding, (slot, type) in enumerate(zip(entries, types, strict=True)):
            slot.binding, slot.visibility = binding, lib.WGPUShaderStage_Compute
            slot.buffer.type, slot.buffer.hasDynamicOffset = type, binding == 0
        layout = self._create("BindGroupLayout", entryCount=len(types), entries=entries)
        self.check(CompileError, subject)
        layouts = ffi.new("WGPUBindGroupLayout[]", [layout])
        whole = self._create("PipelineLayout", bindGroupLayoutCount=1, bindGroupLayouts=layouts)
        self.check(CompileError, subject)
        stage = {"module": module, "entryPoint": entry_point}
        handle = self._create("ComputePipeline", layout=whole, compute=stage)
        self.check(CompileError, subject)
        return Pipeline(handle, layout, argument_bytes)

    def bind_group(self, pipeline: Pipeline, windows: Sequence[BufferRange]) -> Handle:
        members = [
            {"binding": binding, "buffer": buffer.handle, "offset": start, "size": size}
            for binding, (buffer, start, size) in enumerate(windows)
        ]
        entries = self._ffi.new("WGPUBindGroupEntry[]", members)
        group = self._create(
            "BindGroup", layout=pipeline.layout, entryCount=len(members), entries=entries
        )
        self.check()
        return group

    def timestamps(self, count: int) -> Handle:
        handle = self._create("QuerySet", type=self._lib.WGPUQueryType_Timestamp, count=count)
        self.check()
        return handle

    def seconds_per_tick(self) -> float:
        return float(self._lib.wgpuQueueGetTimestampPeriod(self._queue)) * 1e-9

    # Commands

    def encoder(self) -> Handle:
        self.check()
        return self._lib.wgpuDeviceCreateCommandEncoder(self._device, self._ffi.NULL)

    def begin_pass(self, encoder: Handle) -> Handle:
        return self._lib.wgpuCommandEncoderBeginComputePass(encoder, self._ffi.NULL)

    def end_pass(self, compute_pass: Handle) -> None:
        self._lib.wgpuComputePassEncoderEnd(compute_pass)
        self._lib.wgpuComputePassEncoderRelease(compute_pass)

    def dispatch(
        self,
        compute_pass: Handle,
        pipeline: Pipeline,
        bind_group: Handle,
        argument_offset: int,
        count: tuple[int, int, int] | Buffer,
    ) -> None:
        lib, self._offset[0] = self._lib, argument_offset
        lib.wgpuComputePassEncoderSetPipeline(compute_pass, pipeline.handle)
        lib.wgpuComputePassEncoderSetBindGroup(compute_pass, 0, bind_group, 1, self._offset)
        if isinstance(count, Buffer):
            lib.wgpuComputePassEncoderDispatchWorkgroupsIndirect(compute_pass, count.handle, 0)
        else:
            lib.wgpuComputePassEncoderDispatchWorkgroups(compute_pass, *count)

    def copy(
        self, encoder: Handle, destination: Buffer, to: int, source: Buffer, start: int, size: int
    ) -> None:
        self._lib.wgpuCommandEncoderCopyBufferToBuffer(
            encoder, source.handle, start, destination.handle, to, size
        )

    def write_timestamp(self, encoder: Handle, timestamps: Handle, index: int) -> None:
        self._lib.wgpuCommandEncoderWriteTimestamp(encoder, timestamps, index)

    def resolve(self, encoder: Handle, destination: Buffer, timestamps: Handle, count: int) -> None:
        self._lib.wgpuCommandEncoderResolveQuerySet(
            encoder, timestamps, 0, count, destination.handle, 0
        )

    # The queue

    def write(self, buffer: Buffer, offset: int, source: int, size: int) -> None:
        self.check()
        data = self._ffi.cast("void *", source)
        self._lib.wgpuQueueWriteBuffer(self._queue, buffer.handle, offset, data, size)
        self.check()

    def submit(self, encoder: Handle) -> int:
        ffi, lib = self._ffi, self._lib
        commands = lib.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        try:
            self.check()
            listed = ffi.new("WGPUCommandBuffer[]", [commands])
            return int(lib.wgpuQueueSubmitForIndex(self._queue, 1, listed))
        finally:
            lib.wgpuCommandBufferRelease(commands)
            lib.wgpuCommandEncoderRelease(encoder)
            self._release_dropped()

    def wait(self, submission: int) -> None:
        self.check()
        self._lib.wgpuDevicePoll(self._device, True, self._ffi.new("uint64_t *", submission))
        self.check()

    def is_idle(self) -> bool:
        self.check()
        return bool(self._lib.wgpuDevicePoll(self._device, False, self._ffi.NULL))

    def read(self, destination: int, buffer: Buffer, offset: int, size: int) -> None:
        lib, mapped_bytes = self._lib, offset + size + -(offset + size) % 4
        reply = self._new("BufferMapCallbackInfo", **self._callbacks["BufferMap"])
        self.check()
        self._replies.clear()
        try:
            lib.wgpuBufferMapAsync(buffer.handle, lib.WGPUMapMode_Read, 0, mapped_bytes, reply[0])
            self.check()
            lib.wgpuDevicePoll(self._device, True, self._ffi.NULL)
            status, _, message = self._replies.pop() if self._replies else (0, None, "no reply")
            if status != lib.WGPUMapAsyncStatus_Success:
                self.check()
                raise KernelError(f"{self.name} could not be read: {message}")
            mapped = lib.wgpuBufferGetConstMappedRange(buffer.handle, 0, mapped_bytes)
            ctypes.memmove(destination, int(self._ffi.cast("uintptr_t", mapped)) + offset, size)
        finally:
            lib.wgpuBufferUnmap(buffer.handle)  # submitting a copy into a mapped buffer is fatal
