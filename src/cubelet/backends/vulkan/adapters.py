"""Vulkan's physical devices: which of them can run kernels, and what each is as a target."""

from __future__ import annotations

import ctypes
import functools
import math
import os
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from cubelet import ir
from cubelet.backends.vulkan import loader, structures
from cubelet.errors import Error, UnsupportedError
from cubelet.ir.targets import Feature, OpaqueProduct
from cubelet.ir.types import BF16, F16, F32, F64, I8, I32, U8

COMPUTE_STAGE = 0x20

# Each structure, and the extension that brings it.
_PROPERTIES = {
    structures.PhysicalDeviceProperties2: None,
    structures.PhysicalDeviceDriverProperties: None,
    structures.PhysicalDeviceSubgroupProperties: None,
    structures.PhysicalDeviceSubgroupSizeControlProperties: None,
    structures.PhysicalDeviceFloatControlsProperties: None,
    structures.PhysicalDeviceMaintenance3Properties: None,
    structures.PhysicalDeviceMaintenance4Properties: None,
    structures.PhysicalDeviceShaderSMBuiltinsPropertiesNV: "VK_NV_shader_sm_builtins",
    structures.PhysicalDeviceShaderCorePropertiesAMD: "VK_AMD_shader_core_properties",
}
_FEATURES = {
    structures.PhysicalDeviceFeatures2: None,
    structures.PhysicalDeviceVulkan11Features: None,
    structures.PhysicalDeviceVulkan12Features: None,
    structures.PhysicalDeviceVulkan13Features: None,
    structures.PhysicalDeviceShaderAtomicFloatFeaturesEXT: "VK_EXT_shader_atomic_float",
    structures.PhysicalDeviceCooperativeMatrixFeaturesKHR: "VK_KHR_cooperative_matrix",
    structures.PhysicalDeviceShaderBfloat16FeaturesKHR: "VK_KHR_shader_bfloat16",
}
_PORTABILITY_SUBSET = "VK_KHR_portability_subset"  # a device that offers it insists on it
_REQUIRED = (
    "shaderInt64", "shaderInt16", "shaderInt8", "storageBuffer8BitAccess",
    "storageBuffer16BitAccess", "bufferDeviceAddress", "vulkanMemoryModel",
    "vulkanMemoryModelDeviceScope", "synchronization2", "shaderSignedZeroInfNanPreserveFloat32",
)  # fmt: skip

_INTEGRATED, _DISCRETE, _VIRTUAL, _CPU = 1, 2, 3, 4
_RANKS = {_DISCRETE: 0, _INTEGRATED: 1, _VIRTUAL: 2}
_COMPUTE_QUEUE, _SUBGROUP_SCOPE, _ALL_INDEPENDENT, _LAVAPIPE = 2, 3, 1, 13
_PLANE_OPERATIONS = 0x01 | 0x08 | 0x10  # basic, ballot and shuffle
_COMPONENT_TYPES = {0: F16, 1: F32, 3: I8, 5: I32, 7: U8, 1000141000: BF16}
_MOST_UNITS, _MOST_PUSHED_BYTES, _GUESSED_MULTIPROCESSORS = 1024, 256, 16


def usable() -> list[Adapter]:
    """Discrete GPUs first."""
    loader.instance().check()
    return _usable()


@functools.cache
def _usable() -> list[Adapter]:
    vk = loader.instance()
    found, reasons = [], []
    try:
        handles = vk.listed(vk.EnumeratePhysicalDevices, ctypes.c_uint64, vk.handle)
    except Error:  # as when every driver that is installed is for some other GPU
        handles = []
    for handle in handles:
        try:
            found.append(Adapter(vk, handle))
        except UnsupportedError as error:
            reasons.append(str(error))
    if not found:
        why = "; ".join(reasons) or "no driver found one"
        raise UnsupportedError(f"no Vulkan device is usable: {why}. {loader.HOW_TO_GET_A_DRIVER}")
    return sorted(found, key=lambda adapter: _RANKS.get(adapter.facts.deviceType, len(_RANKS)))


class Adapter:
    """`facts` holds its properties and features by Vulkan's names, with 0 for those it lacks."""

    def __init__(self, vk: loader.FunctionTable, handle: int) -> None:
        self._vk, self._handle = vk, handle
        basics = structures.PhysicalDeviceProperties2()
        vk.GetPhysicalDeviceProperties2(handle, ctypes.byref(basics))
        self.name: str = basics.deviceName.decode(errors="replace")
        if (version := basics.apiVersion) < loader.VERSION_1_3:
            has = f"{version >> 22}.{version >> 12 & 0x3FF}"
            raise UnsupportedError(f"{self.name} has Vulkan {has}, and Cubelet needs 1.3")

        self._extensions = vk.extensions(vk.EnumerateDeviceExtensionProperties, handle)
        self.facts = SimpleNamespace(
            **self._query(vk.GetPhysicalDeviceProperties2, _PROPERTIES),
            **self._query(vk.GetPhysicalDeviceFeatures2, _FEATURES),
        )
        if lacking := [name for name in _REQUIRED if not getattr(self.facts, name)]:
            raise UnsupportedError(f"{self.name} lacks {', '.join(lacking)}")

        self.memory = structures.PhysicalDeviceMemoryProperties()
        vk.GetPhysicalDeviceMemoryProperties(handle, ctypes.byref(self.memory))
        query = vk.GetPhysicalDeviceQueueFamilyProperties
        families = vk.listed(query, structures.QueueFamilyProperties, handle)
        able = [n for n, family in enumerate(families) if family.queueFlags & _COMPUTE_QUEUE]
        if not able:
            raise UnsupportedError(f"{self.name} has no queue for compute work")
        self.queue_family = min(able, key=lambda n: not families[n].timestampValidBits)
        self.timestamp_bits: int = families[self.queue_family].timestampValidBits

    def _offered(self, table: dict[Any, str | None]) -> list[Any]:
        return [kind for kind, name in table.items() if not name or name in self._extensions]

    def _query(self, function: Any, table: dict[Any, str | None]) -> dict[str, Any]:
        parts = {kind: kind() for kind in table}
        first = structures.chain(*(parts[kind] for kind in self._offered(table)))
        function(self._handle, ctypes.byref(first))
        return {name: getattr(part, name) for part in parts.values() for name in part.members}

    def open(self) -> loader.FunctionTable:
        """Makes a device with one queue."""
        features = [
            kind(**{name: getattr(self.facts, name) for name in kind.members})
            for kind in self._offered(_FEATURES)
        ]
        extensions = sorted(self._extensions & {*_FEATURES.values(), _PORTABILITY_SUBSET})
        description = structures.DeviceCreateInfo(
            pNext=structures.chain(*features),
            queueCreateInfoCount=1,
            pQueueCreateInfos=structures.DeviceQueueCreateInfo(
                queueFamilyIndex=self.queue_family, queueCount=1, pQueuePriorities=ctypes.c_float(1)
            ),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=structures.texts(extensions),
        )
        made = ctypes.c_uint64()
        arguments = self._handle, ctypes.byref(description), None, ctypes.byref(made)
        if status := self._vk.CreateDevice(*arguments):
            raise UnsupportedError(f"Vulkan cannot open {self.name}: {loader.status_name(status)}")
        return loader.device_calls(made.value)

    @property
    def multiprocessors(self) -> int:
        facts = self.facts
        if facts.deviceType == _CPU:
            return os.cpu_count() or 1
        arrays = facts.shaderEngineCount * facts.shaderArraysPerEngineCount
        counted: int = facts.shaderSMCount or arrays * facts.computeUnitsPerShaderArray
        return counted or _GUESSED_MULTIPROCESSORS

    @property
    def can_require_plane_dim(self) -> bool:
        facts = self.facts
        can_vary = facts.minSubgroupSize != facts.maxSubgroupSize
        has_control = facts.subgroupSizeControl and facts.requiredSubgroupSizeStages & COMPUTE_STAGE
        return bool(can_vary and has_control)

    def target(self) -> ir.Target:
        facts, limits, base = self.facts, self.facts.limits, ir.targets.VULKAN
        plane_dim = self._plane_dim()
        most_units = [limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]]
        if plane_dim > 1 and self.can_require_plane_dim:
            most_units.append(plane_dim * facts.maxComputeWorkgroupSubgroups)
        native = base.native_types - {F16, F64} | self._optional_floats()
        sums = {F32: facts.shaderBufferFloat32AtomicAdd, F64: facts.shaderBufferFloat64AtomicAdd}
        has_wide_atomics = facts.shaderBufferInt64Atomics and facts.shaderSharedInt64Atomics
        return replace(
            base,
            plane_dim=plane_dim,
            max_cube_dim=min(_MOST_UNITS, *most_units),
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            max_argument_bytes=min(limits.maxPushConstantsSize, _MOST_PUSHED_BYTES),
            features=base.features | ({Feature.WIDE_ATOMICS} if has_wide_atomics else set()),
            confuses_barriers=self.name.startswith("llvmpipe"),
            native_types=native,
            atomic_sums=native & {type for type, is_offered in sums.items() if is_offered},
            opaque_products=self._products(plane_dim),
        )

    def _plane_dim(self) -> int:
        facts = self.facts
        smallest, largest = facts.minSubgroupSize, facts.maxSubgroupSize
        has_planes = (
            (self.can_require_plane_dim or smallest == largest)
            and facts.supportedStages & COMPUTE_STAGE
            and facts.supportedOperations & _PLANE_OPERATIONS == _PLANE_OPERATIONS
            and facts.computeFullSubgroups
        )
        return int(min(max(facts.subgroupSize, smallest), largest)) if has_planes else 1

    def _optional_floats(self) -> set[ir.ScalarType]:
        """Those whose arithmetic a kernel can ask to be IEEE's."""
        facts = self.facts
        conditions = {
            F64: [facts.shaderFloat64, facts.shaderSignedZeroInfNanPreserveFloat64],
            F16: [
                facts.shaderFloat16,
                facts.shaderSignedZeroInfNanPreserveFloat16,
                facts.shaderRoundingModeRTEFloat16,
                facts.shaderDenormPreserveFloat16,
                facts.roundingModeIndependence == _ALL_INDEPENDENT,
                facts.denormBehaviorIndependence == _ALL_INDEPENDENT,
            ],
        }
        return {type for type, needed in conditions.items() if all(needed)}

    def _products(self, plane_dim: int) -> tuple[OpaqueProduct, ...]:
        facts = self.facts
        would_crash = facts.driverID == _LAVAPIPE and plane_dim != 8
        if would_crash or not (facts.cooperativeMatrix and facts.shaderFloat16 and plane_dim > 1):
            return ()
        has_bf16 = facts.shaderBFloat16Type and facts.shaderBFloat16CooperativeMatrix
        types = {code: type for code, type in _COMPONENT_TYPES.items() if has_bf16 or type != BF16}
        query = self._vk.GetPhysicalDeviceCooperativeMatrixPropertiesKHR
        products = dict.fromkeys(
            OpaqueProduct((row.MSize, row.NSize, row.KSize), *(types[code] for code in codes))
            for row in self._vk.listed(
                query, structures.CooperativeMatrixPropertiesKHR, self._handle
            )
            for codes in [(row.AType, row.BType, row.CType)]
            if row.scope == _SUBGROUP_SCOPE
            and not row.saturatingAccumulation
            and row.CType == row.ResultType
            and types.keys() >= set(codes)
        )
        return tuple(sorted(products, key=lambda product: -math.prod(product.shape)))
