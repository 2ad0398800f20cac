"""Has the driver compile SPIR-V, and releases the results once nothing can run them."""

from __future__ import annotations

import ctypes
from collections import deque

from cubelet.backends.vulkan import structures
from cubelet.backends.vulkan.adapters import COMPUTE_STAGE, Adapter
from cubelet.backends.vulkan.loader import DEVICE_LOST, FunctionTable, status_name
from cubelet.errors import CompileError
from cubelet.runtime.executable import Executable

_FULL_SUBGROUPS = 2


class Pipelines:
    """Its caller holds the device's lock."""

    def __init__(self, vk: FunctionTable, adapter: Adapter) -> None:
        self._vk, self._adapter = vk, adapter
        self._layouts: dict[int, int] = {}
        self.discarded: deque[int] = deque()  # a finaliser may add to it at any time

    def layout(self, pushed_bytes: int) -> int:
        if pushed_bytes not in self._layouts:
            pushed = structures.PushConstantRange(stageFlags=COMPUTE_STAGE, size=pushed_bytes)
            description = structures.PipelineLayoutCreateInfo(
                pushConstantRangeCount=1, pPushConstantRanges=pushed
            )
            self._layouts[pushed_bytes] = self._vk.create(
                self._vk.CreatePipelineLayout, description
            )
        return self._layouts[pushed_bytes]

    def create(self, executable: Executable, layout: int) -> int:
        vk, module, pipeline = self._vk, ctypes.c_uint64(), ctypes.c_uint64()
        vk.check()
        code = structures.ShaderModuleCreateInfo(
            codeSize=len(executable.binary), pCode=executable.binary
        )
        status = vk.CreateShaderModule(vk.handle, ctypes.byref(code), None, ctypes.byref(module))
        if not status:
            stage = self._stage(executable, module.value)
            wanted = ctypes.byref(structures.ComputePipelineCreateInfo(stage=stage, layout=layout))
            status = vk.CreateComputePipelines(
                vk.handle, 0, 1, wanted, None, ctypes.byref(pipeline)
            )
            vk.DestroyShaderModule(vk.handle, module.value, None)
        if status == DEVICE_LOST:
            vk.check(status)
        if status:
            raise CompileError(
                f"the Vulkan driver of {self._adapter.name} refused kernel `{executable.name}` "
                f"with {status_name(status)}. The validation layer may say why: run with "
                "VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation"
            )
        return pipeline.value

    def release_discarded(self) -> None:
        """For when the queue is empty."""
        while self.discarded:
            self._vk.DestroyPipeline(self._vk.handle, self.discarded.popleft(), None)

    def _stage(self, executable: Executable, module: int) -> structures.Structure:
        plane_dim, size, flags = executable.target.plane_dim, None, 0
        if "planes" in executable.facts["needs"] and plane_dim > 1:
            flags = _FULL_SUBGROUPS * (executable.cube_dim % plane_dim == 0)
            if self._adapter.can_require_plane_dim:
                size = structures.PipelineShaderStageRequiredSubgroupSizeCreateInfo(
                    requiredSubgroupSize=plane_dim
                )
        stage: structures.Structure = structures.PipelineShaderStageCreateInfo(
            pNext=size, flags=flags, stage=COMPUTE_STAGE, module=module, pName=b"main"
        )
        return stage
