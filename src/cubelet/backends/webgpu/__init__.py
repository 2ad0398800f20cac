"""Any GPU that `wgpu` reaches, and browsers: WGSL."""

from cubelet.backends.webgpu.compiler import compile_kernel, describe_target
from cubelet.backends.webgpu.device import device_names, open_device

__all__ = ["compile_kernel", "describe_target", "device_names", "open_device"]
