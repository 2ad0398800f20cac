"""Apple GPUs: the Metal Shading Language, compiled by the system."""

from cubelet import ir
from cubelet.backends.metal.compiler import compile_kernel, generate_source
from cubelet.backends.metal.device import device_names, open_device

describe_target = ir.targets.METAL.with_no_architecture

__all__ = ["compile_kernel", "describe_target", "device_names", "generate_source", "open_device"]
