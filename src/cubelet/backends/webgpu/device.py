"""The WebGPU driver. It runs on Vulkan, Metal or D3D12, through `wgpu` or a browser."""

from __future__ import annotations

import functools
import os
import sys
from dataclasses import replace

from cubelet import ir
from cubelet.backends.webgpu import compiler, probes, steering, timing
from cubelet.backends.webgpu.memory import BufferDevice
from cubelet.backends.webgpu.program import WebGpuProgram
from cubelet.errors import ArgumentError
from cubelet.ir.types import F16, F64, I64, U64
from cubelet.runtime.device import Device, Event, HostEvent
from cubelet.runtime.executable import Executable
from cubelet.runtime.queued import QueuedProgram

if sys.platform == "emscripten":
    from cubelet.backends.webgpu.browser import BrowserGpu as PlatformGpu
    from cubelet.backends.webgpu.browser import adapters
else:
    from cubelet.backends.webgpu.native import NativeGpu as PlatformGpu
    from cubelet.backends.webgpu.native import adapters

_DLPACK_WEBGPU = 15


def device_names() -> list[str]:
    return [f"webgpu:{ordinal}" for ordinal in range(len(adapters()))]


def open_device(ordinal: str) -> Device:
    name = f"webgpu:{ordinal or 0}"
    if name not in device_names():
        raise ArgumentError(f"there is no device {name!r}; the adapters are {device_names()}")
    return _open(int(ordinal or 0))


class WebGpuDevice(BufferDevice):
    def __init__(self, ordinal: int) -> None:
        adapter = adapters()[ordinal]
        super().__init__(PlatformGpu(adapter, f"webgpu:{ordinal}"))
        self.description = f"{adapter.name}, through {adapter.backend}"
        self.dlpack_device = _DLPACK_WEBGPU, ordinal
        # WebGPU does not report it.
        guesses = {"CPU": os.cpu_count() or 1, "DiscreteGPU": 64}
        self.multiprocessors = guesses.get(adapter.kind, 16)
        self._clock = timing.Clock(self) if timing.has_clock(adapter) else None
        self.target = self._describe_target()

    def _describe_target(self) -> ir.Target:
        limits, features = self.gpu.adapter.limits, self.gpu.adapter.features
        types = set(ir.targets.WEBGPU.native_types)
        if "i64" in features:
            types |= {I64, U64, F64} if "f64" in features else {I64, U64}
        if probes.converts_halves_exactly(self) and probes.computes_in_halves_exactly(self):
            types.add(F16)
        units = limits["maxComputeInvocationsPerWorkgroup"], limits["maxComputeWorkgroupSizeX"]
        return replace(
            ir.targets.WEBGPU,
            plane_dim=probes.plane_dim(self),
            max_cube_dim=min(*units, 1024),
            max_shared_bytes=limits["maxComputeWorkgroupStorageSize"],
            confuses_barriers=self.gpu.adapter.name.startswith("llvmpipe"),
            native_types=frozenset(types),
            features=frozenset([ir.Feature.F16_PAIRS] if F16 in types else []),
        )

    def build(self, kernel: ir.Kernel) -> Executable:
        executable = compiler.build(kernel)
        if self.gpu.checks_uniformity:
            executable.facts["steering"] = steering.steering_positions(kernel)
        return executable

    def program(self, executable: Executable) -> QueuedProgram:
        return WebGpuProgram(self, executable)

    def record(self, stream: int) -> Event:
        with self.lock:
            if self._clock:
                return self._clock.record()
            self.batches.finish()
            return HostEvent()

    def wait_for(self, event: Event, stream: int) -> None:
        if not (isinstance(event, timing.Timestamp) and event.device is self):
            event.synchronize()


_open = functools.cache(WebGpuDevice)
