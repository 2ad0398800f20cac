"""NVIDIA GPUs: header-free CUDA C++, compiled by NVRTC."""

from cubelet.backends.cuda.compiler import (
    compile_kernel,
    compiler_notes,
    describe_target,
    generate_source,
)
from cubelet.backends.cuda.device import device_names, open_device

__all__ = [
    "compile_kernel",
    "compiler_notes",
    "describe_target",
    "device_names",
    "generate_source",
    "open_device",
]
