"""The structures of `vulkan_core.h` that the driver uses, under their own names less the `Vk`.

A member is 32 bits unless a type follows its name. `+n` skips n such members, which stay zero.
"""

import ctypes
from typing import Any

_TYPES: dict[str, Any] = {
    "": ctypes.c_uint32,
    "u64": ctypes.c_uint64,  # sizes and handles too
    "f32": ctypes.c_float,
    "pointer": ctypes.c_void_p,
    "text": ctypes.c_char_p,
    "name": ctypes.c_char * 256,
}


class Structure(ctypes.Structure):
    """A pointer member takes a structure or an array, and keeps it alive."""

    tag: int | None = None  # its `sType`
    members: tuple[str, ...] = ()  # those that are not skipped

    def __init__(self, **members: Any) -> None:
        super().__init__(*[] if self.tag is None else [self.tag])
        self._kept = members
        types = {field[0]: field[1] for field in self._fields_}
        for name, value in members.items():
            is_pointer = types[name] is ctypes.c_void_p and value is not None
            setattr(self, name, ctypes.addressof(value) if is_pointer else value)


def _structure(tag: int | None, text: str, **nested: Any) -> Any:
    fields: list[tuple[str, Any]] = []
    for word in ["sType", "pNext:pointer"] * (tag is not None) + text.split():
        name, _, kind = word.partition(":")
        if name.startswith("+"):
            fields.append((f"_{len(fields)}", ctypes.c_uint32 * int(name)))
        else:
            fields.append((name, (_TYPES | nested)[kind]))
    members = tuple(word.partition(":")[0] for word in text.split() if word[0] != "+")
    return type("Structure", (Structure,), {"_fields_": fields, "tag": tag, "members": members})


def chain(first: Any, *others: Any) -> Any:
    """Links structures by `pNext`. The caller keeps the others alive."""
    for earlier, later in zip((first, *others), others, strict=False):
        earlier.pNext = ctypes.addressof(later)
    return first


def texts(names: list[str]) -> Any:
    return (ctypes.c_char_p * len(names))(*map(str.encode, names))


# Instances and devices

ApplicationInfo = _structure(0, "pApplicationName:text +1 pEngineName:text +1 apiVersion")
_LAYERS_AND_EXTENSIONS = (
    "enabledLayerCount ppEnabledLayerNames:pointer "
    "enabledExtensionCount ppEnabledExtensionNames:pointer"
)
InstanceCreateInfo = _structure(1, f"flags pApplicationInfo:pointer {_LAYERS_AND_EXTENSIONS}")
DeviceQueueCreateInfo = _structure(2, "flags queueFamilyIndex queueCount pQueuePriorities:pointer")
DeviceCreateInfo = _structure(
    3,
    f"flags queueCreateInfoCount pQueueCreateInfos:pointer {_LAYERS_AND_EXTENSIONS} "
    "pEnabledFeatures:pointer",
)
ExtensionProperties = _structure(None, "extensionName:name specVersion")
DebugUtilsMessengerCreateInfoEXT = _structure(
    1000128004, "flags messageSeverity messageType pfnUserCallback:u64 pUserData:pointer"
)
DebugUtilsMessengerCallbackDataEXT = _structure(  # only its start, since it is only read
    1000128003, "flags pMessageIdName:text messageIdNumber pMessage:text"
)

# Properties

PhysicalDeviceLimits = _structure(
    None,
    "+8 maxPushConstantsSize maxMemoryAllocationCount +1 bufferImageGranularity:u64 +40 "
    "maxComputeSharedMemorySize +3 maxComputeWorkGroupInvocations maxComputeWorkGroupSize:three "
    "+44 timestampPeriod:f32 +19",
    three=ctypes.c_uint32 * 3,
)
PhysicalDeviceProperties2 = _structure(
    1000059001,
    "apiVersion +3 deviceType deviceName:name +4 limits:limits +5",
    limits=PhysicalDeviceLimits,
)
PhysicalDeviceSubgroupProperties = _structure(
    1000094000, "subgroupSize supportedStages supportedOperations +1"
)
PhysicalDeviceSubgroupSizeControlProperties = _structure(
    1000225000,
    "minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages",
)
PhysicalDeviceDriverProperties = _structure(
    1000196000, "driverID driverName:name driverInfo:name +1"
)
PhysicalDeviceFloatControlsProperties = _structure(
    1000197000,
    "denormBehaviorIndependence roundingModeIndependence shaderSignedZeroInfNanPreserveFloat16 "
    "shaderSignedZeroInfNanPreserveFloat32 shaderSignedZeroInfNanPreserveFloat64 "
    "shaderDenormPreserveFloat16 +5 shaderRoundingModeRTEFloat16 +5",
)
PhysicalDeviceMaintenance3Properties = _structure(1000168000, "+1 maxMemoryAllocationSize:u64")
PhysicalDeviceMaintenance4Properties = _structure(1000413001, "maxBufferSize:u64")
PhysicalDeviceShaderSMBuiltinsPropertiesNV = _structure(1000154001, "shaderSMCount +1")
PhysicalDeviceShaderCorePropertiesAMD = _structure(
    1000185000, "shaderEngineCount shaderArraysPerEngineCount computeUnitsPerShaderArray +11"
)
CooperativeMatrixPropertiesKHR = _structure(
    1000506001, "MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope"
)
QueueFamilyProperties = _structure(None, "queueFlags queueCount timestampValidBits +3")
MemoryType = _structure(None, "propertyFlags heapIndex")
MemoryHeap = _structure(None, "size:u64 flags")
PhysicalDeviceMemoryProperties = _structure(
    None,
    "memoryTypeCount memoryTypes:types memoryHeapCount memoryHeaps:heaps",
    types=MemoryType * 32,
    heaps=MemoryHeap * 16,
)

# Features. Each that is named here is enabled on a device that has it.

PhysicalDeviceFeatures2 = _structure(1000059000, "+39 shaderFloat64 shaderInt64 shaderInt16 +13")
PhysicalDeviceVulkan11Features = _structure(
    49, "storageBuffer16BitAccess +1 storagePushConstant16 +9"
)
PhysicalDeviceVulkan12Features = _structure(
    51,
    "+2 storageBuffer8BitAccess +1 storagePushConstant8 shaderBufferInt64Atomics "
    "shaderSharedInt64Atomics shaderFloat16 shaderInt8 +22 scalarBlockLayout +2 "
    "shaderSubgroupExtendedTypes +3 bufferDeviceAddress +2 vulkanMemoryModel "
    "vulkanMemoryModelDeviceScope +3 subgroupBroadcastDynamicId",
)
PhysicalDeviceVulkan13Features = _structure(
    53, "+7 subgroupSizeControl computeFullSubgroups synchronization2 +4 maintenance4"
)
PhysicalDeviceShaderAtomicFloatFeaturesEXT = _structure(
    1000260000,
    "shaderBufferFloat32Atomics shaderBufferFloat32AtomicAdd "
    "shaderBufferFloat64Atomics shaderBufferFloat64AtomicAdd +8",
)
PhysicalDeviceCooperativeMatrixFeaturesKHR = _structure(1000506000, "cooperativeMatrix +1")
PhysicalDeviceShaderBfloat16FeaturesKHR = _structure(
    1000141000, "shaderBFloat16Type +1 shaderBFloat16CooperativeMatrix"
)

# Memory

BufferCreateInfo = _structure(12, "flags size:u64 usage +2 pQueueFamilyIndices:pointer")
MemoryRequirements = _structure(None, "size:u64 alignment:u64 memoryTypeBits")
MemoryAllocateInfo = _structure(5, "allocationSize:u64 memoryTypeIndex")
MemoryAllocateFlagsInfo = _structure(1000060000, "flags +1")
BufferDeviceAddressInfo = _structure(1000244001, "buffer:u64")
BufferCopy = _structure(None, "srcOffset:u64 dstOffset:u64 size:u64")

# Pipelines

ShaderModuleCreateInfo = _structure(16, "flags codeSize:u64 pCode:text")
PushConstantRange = _structure(None, "stageFlags offset size")
PipelineLayoutCreateInfo = _structure(
    30, "+2 pSetLayouts:pointer pushConstantRangeCount pPushConstantRanges:pointer"
)
PipelineShaderStageCreateInfo = _structure(
    18, "flags stage module:u64 pName:text pSpecializationInfo:pointer"
)
PipelineShaderStageRequiredSubgroupSizeCreateInfo = _structure(1000225001, "requiredSubgroupSize")
ComputePipelineCreateInfo = _structure(
    29,
    "flags stage:stage layout:u64 basePipelineHandle:u64 +1",
    stage=PipelineShaderStageCreateInfo,
)

# Commands

CommandPoolCreateInfo = _structure(39, "flags queueFamilyIndex")
CommandBufferAllocateInfo = _structure(40, "commandPool:u64 level commandBufferCount")
CommandBufferBeginInfo = _structure(42, "flags pInheritanceInfo:pointer")
FenceCreateInfo = _structure(8, "flags")
QueryPoolCreateInfo = _structure(11, "flags queryType queryCount +1")
SubmitInfo = _structure(
    4,
    "+1 pWaitSemaphores:pointer pWaitDstStageMask:pointer commandBufferCount "
    "pCommandBuffers:pointer +1 pSignalSemaphores:pointer",
)
MemoryBarrier2 = _structure(
    1000314000, "srcStageMask:u64 srcAccessMask:u64 dstStageMask:u64 dstAccessMask:u64"
)
DependencyInfo = _structure(
    1000314003,
    "+1 memoryBarrierCount pMemoryBarriers:pointer +1 pBufferMemoryBarriers:pointer "
    "+1 pImageMemoryBarriers:pointer",
)
