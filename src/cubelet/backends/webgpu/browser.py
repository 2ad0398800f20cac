"""Every call into a browser's `navigator.gpu`, through Pyodide's bridge to JavaScript.

A browser answers with promises. Python waits for one by `run_sync`, which suspends its stack and
lets the browser's event loop run. That takes JavaScript Promise Integration (JSPI).
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import js
from pyodide.ffi import JsException, can_run_sync, run_sync, to_js

from cubelet.backends.webgpu.gpu import Adapter, Buffer, BufferRange, Gpu, Handle, Pipeline
from cubelet.errors import CompileError, Error, KernelError, UnsupportedError
from cubelet.runtime.memory import host_bytes

# Subgroups are left out, since standard WGSL has no barrier for them.
_FEATURES = {
    "f16": "shader-f16",
    "timestamps": "timestamp-query",
    "timestamps between passes": "timestamp-query",  # by a pass with no work
}
# A device gets the least that the standard allows of any limit that it does not ask for.
_LIMITS = (
    "maxBufferSize", "maxComputeInvocationsPerWorkgroup", "maxComputeWorkgroupSizeX",
    "maxComputeWorkgroupStorageSize", "maxStorageBufferBindingSize",
    "maxStorageBuffersPerShaderStage", "maxUniformBufferBindingSize",
    "minStorageBufferOffsetAlignment", "minUniformBufferOffsetAlignment",
)  # fmt: skip
_ERROR_SCOPES = "internal", "validation", "out-of-memory"  # the last one's error is told first


def _object(**members: Any) -> Any:
    return to_js(members, dict_converter=js.Object.fromEntries)


def _require_waiting() -> None:
    if not can_run_sync():
        raise UnsupportedError(
            "Python cannot wait for WebGPU here. Start it with `pyodide.runPythonAsync` or "
            "`callPromising`, in a browser that has JavaScript Promise Integration (JSPI), such as "
            "Chrome 137 or later"
        )


@functools.cache
def adapters() -> list[Adapter]:
    """The one that the browser chooses."""
    if not hasattr(getattr(js, "navigator", None), "gpu"):
        raise UnsupportedError(
            "this browser has no WebGPU, or the page is not served from localhost or by HTTPS"
        )
    _require_waiting()
    handle = run_sync(js.navigator.gpu.requestAdapter(_object(powerPreference="high-performance")))
    if not handle:
        raise UnsupportedError("this browser offers no WebGPU adapter for this machine's GPU")
    info = handle.info
    is_apple = js.navigator.platform.startswith(("Mac", "iP"))
    adapter = Adapter(
        handle,
        name=info.description or f"{info.vendor} {info.architecture}".strip() or "a GPU",
        backend="Metal" if is_apple else "the browser",  # which does not say what it uses
        kind="CPU" if getattr(info, "isFallbackAdapter", False) else "Unknown",
        vendor=0,
        subgroup_sizes=(0, 0),
        features=frozenset(ours for ours, name in _FEATURES.items() if handle.features.has(name)),
        limits={name: int(getattr(handle.limits, name)) for name in _LIMITS},
    )
    return [adapter]


class BrowserGpu(Gpu):
    """Error scopes are always open. Each wait empties them, so no result outruns its error."""

    checks_uniformity = True

    def __init__(self, adapter: Adapter, name: str) -> None:
        super().__init__(adapter, name)
        self._is_waiting = False
        self._last_submission: Handle = None
        self._require_usable()
        features = sorted({_FEATURES[feature] for feature in adapter.features})
        wanted = _object(requiredFeatures=features, requiredLimits=adapter.limits)
        try:
            self._device = run_sync(adapter.handle.requestDevice(wanted))
        except JsException as error:
            raise UnsupportedError(f"{name} ({adapter.name}) cannot be opened: {error}") from None
        self._queue = self._device.queue
        self._device.lost.then(self._on_loss)
        self._open_scopes()

    def _on_loss(self, lost: Any) -> None:
        self._loss = lost.message or "no reason given"

    def _require_usable(self) -> None:
        _require_waiting()
        if self._is_waiting:  # tasks share one thread, so the device's lock lets them all in
            raise UnsupportedError(
                f"another task is waiting for {self.name}; use it from one task at a time"
            )

    def _open_scopes(self) -> None:
        for scope in _ERROR_SCOPES:
            self._device.pushErrorScope(scope)

    def _await(
        self, promise: Any = None, kind: type[Error] = KernelError, subject: str = ""
    ) -> Any:
        """Gives its value. It also waits for the errors of all earlier calls, to raise one."""
        scopes = {scope: self._device.popErrorScope() for scope in reversed(_ERROR_SCOPES)}
        self._open_scopes()
        for scope, popped in scopes.items():
            if error := self._settled(popped):
                self._errors.append((scope == "out-of-memory", error.message))
        value = None if promise is None else self._settled(promise)
        self.check(kind, subject)
        return value

    def _settled(self, promise: Any) -> Any:
        self._is_waiting = True
        try:
            return run_sync(promise)
        except JsException as error:
            self._errors.append((False, error.message))
            return None
        finally:
            self._is_waiting = False

    def destroy(self) -> None:
        self._device.destroy()
        run_sync(self._device.lost)

    # Resources

    def buffer(self, size: int, *usages: str) -> Buffer:
        self.check()
        names = (re.sub(r"\B([A-Z])", r"_\1", usage).upper() for usage in usages)
        usage = sum(getattr(js.GPUBufferUsage, name) for name in names)
        handle = self._device.createBuffer(_object(size=size, usage=usage))
        self._await(subject=f"a buffer of {size:,} bytes")
        return Buffer(handle, size)

    def destroy_buffer(self, buffer: Buffer) -> None:
        buffer.handle.destroy()

    def pipeline(
        self, name: str, source: str, entry: str, argument_bytes: int, is_written: Sequence[bool]
    ) -> Pipeline:
        self.check()
        self._await()  # or an earlier error would be blamed on this kernel
        device, visibility = self._device, js.GPUShaderStage.COMPUTE
        kinds = [{"type": "uniform", "hasDynamicOffset": True}]
        kinds += [{"type": "storage" if each else "read-only-storage"} for each in is_written]
        entries = [
            {"binding": binding, "visibility": visibility, "buffer": kind}
            for binding, kind in enumerate(kinds)
        ]
        layout = device.createBindGroupLayout(_object(entries=entries))
        whole = device.createPipelineLayout(_object(bindGroupLayouts=[layout]))
        stage = {"module": device.createShaderModule(_object(code=source)), "entryPoint": entry}
        promise = device.createComputePipelineAsync(_object(layout=whole, compute=stage))
        handle = self._await(promise, CompileError, f"the WGSL of kernel `{name}`")
        return Pipeline(handle, layout, argument_bytes)

    def bind_group(self, pipeline: Pipeline, windows: Sequence[BufferRange]) -> Handle:
        entries = [
            {"binding": n, "resource": {"buffer": buffer.handle, "offset": start, "size": size}}
            for n, (buffer, start, size) in enumerate(windows)
        ]
        return self._device.createBindGroup(_object(layout=pipeline.layout, entries=entries))

    def timestamps(self, count: int) -> Handle:
        return self._device.createQuerySet(_object(type="timestamp", count=count))

    def seconds_per_tick(self) -> float:
        return 1e-9

    # Commands

    def encoder(self) -> Handle:
        return self._device.createCommandEncoder()

    def begin_pass(self, encoder: Handle) -> Handle:
        return encoder.beginComputePass()

    def end_pass(self, compute_pass: Handle) -> None:
        compute_pass.end()

    def dispatch(
        self,
        compute_pass: Handle,
        pipeline: Pipeline,
        bind_group: Handle,
        argument_offset: int,
        count: tuple[int, int, int] | Buffer,
    ) -> None:
        compute_pass.setPipeline(pipeline.handle)
        compute_pass.setBindGroup(0, bind_group, to_js([argument_offset]))
        if isinstance(count, Buffer):
            compute_pass.dispatchWorkgroupsIndirect(count.handle, 0)
        else:
            compute_pass.dispatchWorkgroups(*count)

    def copy(
        self, encoder: Handle, destination: Buffer, to: int, source: Buffer, start: int, size: int
    ) -> None:
        encoder.copyBufferToBuffer(source.handle, start, destination.handle, to, size)

    def write_timestamp(self, encoder: Handle, timestamps: Handle, index: int) -> None:
        writes = {"querySet": timestamps, "endOfPassWriteIndex": index}
        encoder.beginComputePass(_object(timestampWrites=writes)).end()

    def resolve(self, encoder: Handle, destination: Buffer, timestamps: Handle, count: int) -> None:
        encoder.resolveQuerySet(timestamps, 0, count, destination.handle, 0)

    # The queue

    def write(self, buffer: Buffer, offset: int, source: int, size: int) -> None:
        self.check()
        self._queue.writeBuffer(buffer.handle, offset, to_js(host_bytes(source, size).data))

    def submit(self, encoder: Handle) -> Handle:
        self._queue.submit(to_js([encoder.finish()]))
        self._last_submission = self._queue.onSubmittedWorkDone()
        return self._last_submission

    def wait(self, submission: Handle) -> None:
        self.check()
        self._await(submission)

    def is_idle(self) -> bool:
        self.check()
        self._await()  # no promise settles until Python waits for something
        return self._last_submission is None or self._last_submission.done()

    def read(self, destination: int, buffer: Buffer, offset: int, size: int) -> None:
        self.check()
        mapped_bytes = offset + size + -(offset + size) % 4
        try:
            self._await(buffer.handle.mapAsync(js.GPUMapMode.READ, 0, mapped_bytes))
            mapped = js.Uint8Array.new(buffer.handle.getMappedRange(0, mapped_bytes), offset, size)
            mapped.assign_to(host_bytes(destination, size))
        finally:
            buffer.handle.unmap()
