"""The system's Vulkan loader: its functions, the one instance, and statuses turned into errors."""

from __future__ import annotations

import atexit
import ctypes
import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from cubelet.backends.vulkan import structures
from cubelet.errors import Error, KernelError, OutOfMemoryError, UnsupportedError

VERSION_1_3 = 1 << 22 | 3 << 12
DEVICE_LOST, OUT_OF_MEMORY = -4, (-1, -2, -10)
HOW_TO_GET_A_DRIVER = (
    "Install a current driver for the GPU, or Mesa's lavapipe to run on the CPU "
    "(`mesa-vulkan-drivers` on Debian and Ubuntu)"
)
AFTER_FORK = (
    "Vulkan was started before this process forked, and its drivers do not survive that. "
    "Start processes with multiprocessing's 'spawn' method, or first use Vulkan after the fork"
)

_LIBRARY = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(
    sys.platform, "libvulkan.so.1"
)
_STATUSES = {
    -1: "OUT_OF_HOST_MEMORY", -2: "OUT_OF_DEVICE_MEMORY", -3: "INITIALIZATION_FAILED",
    -4: "DEVICE_LOST", -5: "MEMORY_MAP_FAILED", -6: "LAYER_NOT_PRESENT",
    -7: "EXTENSION_NOT_PRESENT", -8: "FEATURE_NOT_PRESENT", -9: "INCOMPATIBLE_DRIVER",
    -10: "TOO_MANY_OBJECTS", -13: "UNKNOWN", -1000011001: "VALIDATION_FAILED",
    -1000012000: "INVALID_SHADER_NV",
}  # fmt: skip

# The result, then the parameters: void, int, u32, a u64 or handle, and a pointer.
_CODES: dict[str, Any] = {
    "v": None, "i": ctypes.c_int32, "u": ctypes.c_uint32, "q": ctypes.c_uint64,
    "p": ctypes.c_void_p,
}  # fmt: skip
_GLOBAL_FUNCTIONS = {
    "EnumerateInstanceExtensionProperties": "i ppp",
    "CreateInstance": "i ppp",
}
_INSTANCE_FUNCTIONS = {
    "CreateDebugUtilsMessengerEXT": "i qppp",
    "DestroyDebugUtilsMessengerEXT": "v qqp",
    "EnumeratePhysicalDevices": "i qpp",
    "EnumerateDeviceExtensionProperties": "i qppp",
    "GetPhysicalDeviceProperties2": "v qp",
    "GetPhysicalDeviceFeatures2": "v qp",
    "GetPhysicalDeviceMemoryProperties": "v qp",
    "GetPhysicalDeviceQueueFamilyProperties": "v qpp",
    "GetPhysicalDeviceCooperativeMatrixPropertiesKHR": "i qpp",
    "CreateDevice": "i qppp",
    "GetDeviceProcAddr": "p qp",
}
_DEVICE_FUNCTIONS = {
    "GetDeviceQueue": "v quup",
    "CreateBuffer": "i qppp",
    "DestroyBuffer": "v qqp",
    "GetBufferMemoryRequirements": "v qqp",
    "GetBufferDeviceAddress": "q qp",
    "AllocateMemory": "i qppp",
    "FreeMemory": "v qqp",
    "BindBufferMemory": "i qqqq",
    "MapMemory": "i qqqqup",
    "CreateShaderModule": "i qppp",
    "DestroyShaderModule": "v qqp",
    "CreatePipelineLayout": "i qppp",
    "CreateComputePipelines": "i qquppp",
    "DestroyPipeline": "v qqp",
    "CreateQueryPool": "i qppp",
    "GetQueryPoolResults": "i qquuqpqu",
    "CreateFence": "i qppp",
    "GetFenceStatus": "i qq",
    "WaitForFences": "i qupuq",
    "ResetFences": "i qup",
    "CreateCommandPool": "i qppp",
    "AllocateCommandBuffers": "i qpp",
    "BeginCommandBuffer": "i qp",
    "EndCommandBuffer": "i q",
    "QueueSubmit": "i qupq",
    "CmdPipelineBarrier2": "v qp",
    "CmdBindPipeline": "v quq",
    "CmdPushConstants": "v qquuup",
    "CmdDispatch": "v quuu",
    "CmdDispatchIndirect": "v qqq",
    "CmdCopyBuffer": "v qqqup",
    "CmdUpdateBuffer": "v qqqqp",
    "CmdResetQueryPool": "v qquu",
    "CmdWriteTimestamp": "v ququ",
}

_DEBUG_UTILS, _PORTABILITY = "VK_EXT_debug_utils", "VK_KHR_portability_enumeration"
_ENUMERATE_PORTABILITY = 1  # or the loader hides MoltenVK
_WARNING, _ERROR, _VALIDATION, _PERFORMANCE = 0x100, 0x1000, 2, 4

_log = logging.getLogger("cubelet.vulkan")


def status_name(status: int) -> str:
    return f"VK_ERROR_{_STATUSES[status]}" if status in _STATUSES else f"status {status}"


class FunctionTable:
    """The functions of an instance or a device, as attributes named without their `vk`."""

    def __init__(
        self, look_up: Callable[[int, bytes], int | None], handle: int, functions: dict[str, str]
    ) -> None:
        self.handle = handle
        self.failure: tuple[type[Error], str] | None = None  # why it can never be used again
        for name, signature in functions.items():
            if address := look_up(handle, f"vk{name}".encode()):
                result, *parameters = (_CODES[code] for code in signature.replace(" ", ""))
                setattr(self, name, ctypes.CFUNCTYPE(result, *parameters)(address))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def check(self, status: int | None = 0) -> None:
        """Raises if a call failed, or if no call can work any more."""
        if status == DEVICE_LOST:
            message = (
                "the Vulkan device was lost, and cannot be used again in this process. A kernel "
                "crashed or ran past the system's time limit; to look for a stray access, run "
                "with CUBELET_DEVICE=sim"
            )
            self.failure = KernelError, message
        if self.failure:
            raise self.failure[0](self.failure[1])
        if status in OUT_OF_MEMORY:
            raise OutOfMemoryError(f"Vulkan is out of memory: {status_name(status)}")
        if status and status < 0:
            raise Error(f"Vulkan failed with {status_name(status)}")

    def create(self, function: Callable[..., int], description: Any) -> int:
        """Calls a function of the usual shape, and gives the new handle."""
        self.check()
        made = ctypes.c_uint64()
        self.check(function(self.handle, ctypes.byref(description), None, ctypes.byref(made)))
        return made.value

    def listed(self, function: Callable[..., int | None], element: Any, *args: Any) -> list[Any]:
        """Calls a function that fills an array, first for the count."""
        count = ctypes.c_uint32()
        self.check(function(*args, ctypes.byref(count), None))
        items = (element * count.value)(*(element() for _ in range(count.value)))
        self.check(function(*args, ctypes.byref(count), items))
        return list(items[: count.value])

    def extensions(self, function: Callable[..., int], *args: Any) -> set[str]:
        found = self.listed(function, structures.ExtensionProperties, *args, None)
        return {extension.extensionName.decode() for extension in found}


def device_calls(handle: int) -> FunctionTable:
    """These go straight to the driver, where the instance's go through the loader."""
    return FunctionTable(instance().GetDeviceProcAddr, handle, _DEVICE_FUNCTIONS)


@functools.cache
def instance() -> FunctionTable:
    try:
        look_up = ctypes.CDLL(_LIBRARY).vkGetInstanceProcAddr
    except OSError:
        raise UnsupportedError(
            f"Vulkan's loader, {_LIBRARY}, is missing. It comes with a GPU's driver, as "
            "`libvulkan1` on Debian and Ubuntu, and with the Vulkan SDK on macOS"
        ) from None
    look_up.restype, look_up.argtypes = ctypes.c_void_p, (ctypes.c_uint64, ctypes.c_char_p)
    loader = FunctionTable(look_up, 0, _GLOBAL_FUNCTIONS)
    offered = loader.extensions(loader.EnumerateInstanceExtensionProperties)
    extensions = [name for name in (_DEBUG_UTILS, _PORTABILITY) if name in offered]
    description = structures.InstanceCreateInfo(
        flags=_ENUMERATE_PORTABILITY * (_PORTABILITY in extensions),
        pApplicationInfo=structures.ApplicationInfo(pEngineName=b"Cubelet", apiVersion=VERSION_1_3),
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=structures.texts(extensions),
    )
    handle = ctypes.c_uint64()
    if status := loader.CreateInstance(ctypes.byref(description), None, ctypes.byref(handle)):
        raise UnsupportedError(
            f"Vulkan found no driver that starts ({status_name(status)}). {HOW_TO_GET_A_DRIVER}"
        )
    vk = FunctionTable(look_up, handle.value, _INSTANCE_FUNCTIONS)
    if _DEBUG_UTILS in extensions:
        _log_messages(vk)
    after_fork(lambda: setattr(vk, "failure", (UnsupportedError, AFTER_FORK)))
    return vk


def after_fork(action: Callable[[], None]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


def _log_messages(vk: FunctionTable) -> None:
    def stop() -> None:  # a driver must not call back into a Python that has shut down
        if not vk.failure:
            vk.DestroyDebugUtilsMessengerEXT(vk.handle, messenger, None)

    description = structures.DebugUtilsMessengerCreateInfoEXT(
        messageSeverity=_WARNING | _ERROR,
        messageType=_VALIDATION | _PERFORMANCE,
        pfnUserCallback=ctypes.cast(_CALLBACK, ctypes.c_void_p).value,
    )
    messenger = vk.create(vk.CreateDebugUtilsMessengerEXT, description)
    atexit.register(stop)


def _on_message(severity: int, kinds: int, address: int, unused: int) -> bool:
    message = structures.DebugUtilsMessengerCallbackDataEXT.from_address(address)
    name, text = (
        (part or b"").decode(errors="replace")
        for part in (message.pMessageIdName, message.pMessage)
    )
    _log.log(logging.ERROR if severity & _ERROR else logging.WARNING, "%s: %s", name, text)
    return False  # the call goes on


_CALLBACK = ctypes.CFUNCTYPE(*(_CODES[code] for code in "uuupp"))(_on_message)
