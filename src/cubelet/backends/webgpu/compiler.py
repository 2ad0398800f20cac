"""From the front end's IR to WGSL."""

from cubelet import ir
from cubelet.errors import ArgumentError
from cubelet.runtime.device import Compiled
from cubelet.runtime.executable import Executable


def describe_target(architecture: str) -> ir.Target:
    if architecture:
        raise ArgumentError(f"the target 'webgpu' has no architectures, such as {architecture!r}")
    return ir.targets.WEBGPU


def compile_kernel(kernel: ir.Kernel) -> Compiled:
    return Compiled.of(kernel, build(kernel))


def build(kernel: ir.Kernel) -> Executable:
    raise NotImplementedError
