"""Any GPU with Vulkan 1.3: SPIR-V of our own making, and the system's loader."""

from cubelet import ir
from cubelet.backends.vulkan.compiler import compile_kernel, generate_source
from cubelet.backends.vulkan.device import device_names, open_device

describe_target = ir.targets.VULKAN.with_no_architecture

__all__ = ["compile_kernel", "describe_target", "device_names", "generate_source", "open_device"]
