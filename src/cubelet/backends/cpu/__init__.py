"""The CPU, through LLVM. The units of a plane run on the lanes of vector registers."""

from cubelet.backends.cpu.device import (
    compile_kernel,
    describe_target,
    device_names,
    generate_source,
    open_device,
)

__all__ = ["compile_kernel", "describe_target", "device_names", "generate_source", "open_device"]
