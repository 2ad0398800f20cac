"""NVIDIA GPUs: header-free CUDA C++, compiled by NVRTC."""

from cubelet import ir
from cubelet.backends.cuda.compiler import compile_kernel
from cubelet.backends.cuda.device import device_names, open_device

describe_target = ir.targets.cuda

__all__ = ["compile_kernel", "describe_target", "device_names", "open_device"]
