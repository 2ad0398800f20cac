"""From the front end's IR to a cubin."""

import warnings
from typing import NamedTuple

from cubelet import ir
from cubelet.backends.cuda.bindings import checked, nvrtc
from cubelet.backends.cuda.hardware import HardwareDialect
from cubelet.errors import CompileError, UnsupportedError
from cubelet.runtime import cache
from cubelet.runtime.device import Compiled
from cubelet.runtime.lowering import lower


class Module(NamedTuple):
    entry: str
    source: str
    cubin: bytes
    shared_bytes: int


def build(kernel: ir.Kernel) -> Module:
    """Takes a kernel that the passes have lowered."""
    dialect = HardwareDialect(kernel)
    source = dialect.source()
    _, major, minor = nvrtc().nvrtcVersion()
    key = f"NVRTC {major}.{minor}", *_options(kernel), source
    cubin = cache.cached(key, lambda: _compile(kernel, source))
    return Module(dialect.entry, source, cubin, kernel.shared_bytes)


def compile_kernel(kernel: ir.Kernel) -> Compiled:
    lower(kernel)
    module = build(kernel)
    return Compiled.of(kernel, module.source, module.cubin)


def _options(kernel: ir.Kernel) -> list[str]:
    options = [f"-arch={kernel.target.architecture}", "-std=c++17", "-lineinfo"]
    return options + ["-use_fast_math"] * kernel.fast_math


def _compile(kernel: ir.Kernel, source: str) -> bytes:
    api, architecture = nvrtc(), kernel.target.architecture
    if int(architecture[3:].rstrip("a")) not in checked(api.nvrtcGetSupportedArchs()):
        raise UnsupportedError(
            f"this NVRTC cannot compile for {architecture}; try that of another CUDA version"
        )
    options = [option.encode() for option in _options(kernel)]
    program = checked(api.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (failed,) = api.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(checked(api.nvrtcGetProgramLogSize(program)))
        checked(api.nvrtcGetProgramLog(program, log))
        text = log.decode(errors="replace").rstrip("\0\n")
        if failed:
            raise CompileError(f"NVRTC refused kernel `{kernel.name}`:\n{text}")
        if "instructions are serialized" in text:  # the only sign of a several-fold slowdown
            reason = next(line for line in text.splitlines() if "serialized" in line)
            message = f"the group MMAs of kernel `{kernel.name}` cannot overlap:\n{reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        cubin = bytearray(checked(api.nvrtcGetCUBINSize(program)))
        checked(api.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        api.nvrtcDestroyProgram(program)
