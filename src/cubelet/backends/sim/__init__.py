"""The simulator: runs the IR with NumPy, under any target's description."""

from cubelet.backends.sim.device import (
    compile_kernel,
    describe_target,
    device_names,
    generate_source,
    open_device,
)

__all__ = ["compile_kernel", "describe_target", "device_names", "generate_source", "open_device"]
