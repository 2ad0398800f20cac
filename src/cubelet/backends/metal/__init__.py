"""Apple GPUs: the Metal Shading Language, compiled by the system."""

from cubelet.backends.metal.compiler import compile_kernel, describe_target
from cubelet.backends.metal.device import device_names, open_device

__all__ = ["compile_kernel", "describe_target", "device_names", "open_device"]
