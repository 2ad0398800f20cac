"""Any GPU with Vulkan 1.3: SPIR-V of our own making, and the system's loader."""

from cubelet.backends.vulkan.compiler import compile_kernel, describe_target
from cubelet.backends.vulkan.device import device_names, open_device

__all__ = ["compile_kernel", "describe_target", "device_names", "open_device"]
