"""Any GPU that `wgpu` reaches, and browsers: WGSL."""

from cubelet import ir
from cubelet.backends.webgpu.compiler import compile_kernel, generate_source
from cubelet.backends.webgpu.device import device_names, open_device

describe_target = ir.targets.WEBGPU.with_no_architecture

__all__ = ["compile_kernel", "describe_target", "device_names", "generate_source", "open_device"]
