"""AMD GPUs: header-free HIP C++, compiled by hiprtc."""

from cubelet import ir
from cubelet.backends.hip.compiler import compile_kernel, generate_source
from cubelet.backends.hip.device import device_names, open_device, require_one_runtime

describe_target = ir.targets.hip

__all__ = [
    "compile_kernel",
    "describe_target",
    "device_names",
    "generate_source",
    "open_device",
    "require_one_runtime",
]
