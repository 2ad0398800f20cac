"""From the front end's IR to a code object."""

import functools
from pathlib import Path

from cubelet import ir
from cubelet.backends.hip import isolation
from cubelet.backends.hip.bindings import checked, hiprtc
from cubelet.backends.hip.dialect import Dialect
from cubelet.errors import CompileError
from cubelet.runtime import cache, records
from cubelet.runtime.device import Compiled
from cubelet.runtime.executable import Executable
from cubelet.runtime.libraries import loaded_files
from cubelet.runtime.lowering import lower

_FAST_MATH = "-fno-hip-fp32-correctly-rounded-divide-sqrt", "-fgpu-flush-denormals-to-zero"


def build(kernel: ir.Kernel) -> Executable:
    """Takes a kernel that the passes have lowered."""
    dialect = Dialect(kernel)
    source, options = dialect.source(), options_for(kernel.target, kernel.fast_math)
    key = version(), *options, source
    code = cache.cached(key, lambda: code_object(kernel.name, source, options))
    return Executable.of(kernel, records.origins(kernel), source, code, entry=dialect.entry)


def compile_kernel(kernel: ir.Kernel) -> Compiled:
    lower(kernel)
    return Compiled.of(kernel, build(kernel))


def generate_source(kernel: ir.Kernel) -> str:
    lower(kernel)
    return Dialect(kernel).source()


def options_for(target: ir.Target, fast_math: bool = False) -> list[str]:
    # Arguments of different types may overlap, and lines are moved as words.
    options = [f"--offload-arch={target.architecture}", "-std=c++17", "-O3", "-fno-strict-aliasing"]
    return options + [*_FAST_MATH] * fast_math


@functools.cache
def version() -> str:
    return isolation.call(_loaded_version)


def code_object(name: str, source: str, options: list[str]) -> bytes:
    return isolation.call(_compile, name, source, options)


def _loaded_version() -> str:
    """hiprtc gives one number for many releases, but the name of its file has theirs."""
    hiprtc()
    return " ".join(sorted(Path(path).name for path in loaded_files("libhiprtc")))


def _compile(name: str, source: str, options: list[str]) -> bytes:
    api = hiprtc()
    program = checked(api.hiprtcCreateProgram(source.encode(), b"kernel.hip", 0, [], []))
    try:
        (failed,) = api.hiprtcCompileProgram(program, len(options), [x.encode() for x in options])
        if failed:
            log = bytearray(checked(api.hiprtcGetProgramLogSize(program)) + 1)
            checked(api.hiprtcGetProgramLog(program, log))
            text = log.decode(errors="replace").rstrip("\0\n")
            raise CompileError(f"hiprtc refused kernel `{name}`:\n{text}")
        code = bytearray(checked(api.hiprtcGetCodeSize(program)))
        checked(api.hiprtcGetCode(program, code))
        return bytes(code)
    finally:
        api.hiprtcDestroyProgram(program.createRef())
