"""From the front end's IR to a cubin."""

import re
import warnings

from cubelet import ir
from cubelet.backends.cuda.bindings import checked, nvrtc
from cubelet.errors import ArgumentError, CompileError, UnsupportedError
from cubelet.runtime import cache, records
from cubelet.runtime.device import Compiled
from cubelet.runtime.executable import Executable
from cubelet.runtime.lowering import lower

_LEAST_SHARED_BYTES = 48 * 1024  # which every GPU has
_OWN_CACHE_SINCE = 12, 9  # NVRTC's, from which a cubin comes without the log of ptxas
_SPILLS = re.compile(r"(\d+) bytes spill stores")
_SERIALISED = re.compile(r"instructions are serialized (.*?)(?: in (?:the )?function .*)?$", re.M)
# The parameters of a map that the launch makes for a tile kernel, as the dialect spells them.
_HAS_MAP = re.compile(r"(TensorMap \w+_map_\d+, bool) (\w+_has_map_\d+)")


def describe_target(architecture: str) -> ir.Target:
    """An architecture that only NVRTC knows gets the least limits, with no driver to ask."""
    try:
        return ir.targets.cuda(architecture)
    except ArgumentError:
        if not _can_compile_for(architecture):
            raise
    return ir.targets.cuda(architecture, _LEAST_SHARED_BYTES)


def _can_compile_for(architecture: str) -> bool:
    version = ir.targets.cuda_version(architecture)
    return bool(version) and version in checked(nvrtc().nvrtcGetSupportedArchs())


def version() -> str:
    _, major, minor = nvrtc().nvrtcVersion()
    return f"NVRTC {major}.{minor}"


def build(kernel: ir.Kernel) -> Executable:
    """Takes a kernel that the passes have lowered."""
    from cubelet.backends.cuda.hardware import HardwareDialect  # unused with a warm disk cache

    dialect = HardwareDialect(kernel)
    source = dialect.source()
    cubin, log = _cubin_and_log(kernel.name, source, kernel.target.architecture, kernel.fast_math)
    if serialised := _SERIALISED.search(log):  # the only sign of a several-fold slowdown
        message = f"the group MMAs of kernel `{kernel.name}` cannot overlap, {serialised[1]}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    facts: dict[str, str | bool] = {"entry": dialect.entry}
    if kernel.fast_math:
        facts["fast_math"] = True
    if ir.opcodes.WAIT_FOR_EARLIER_KERNEL in ir.opcodes_in(kernel.body):
        facts["dependent_launch"] = True
    return Executable.of(kernel, records.origins(kernel), source, cubin, **facts)


def compile_kernel(kernel: ir.Kernel) -> Compiled:
    lower(kernel)
    return Compiled.of(kernel, build(kernel))


def generate_source(kernel: ir.Kernel) -> str:
    from cubelet.backends.cuda.hardware import HardwareDialect

    lower(kernel)
    return HardwareDialect(kernel).source()


def compiler_notes(executable: Executable) -> list[str]:
    """What ptxas says that it has made slow."""

    def log_of(source: str) -> str:
        is_fast = executable.facts.get("fast_math", False)
        return _cubin_and_log(executable.name, source, executable.target.architecture, is_fast)[1]

    log = log_of(executable.source)
    notes = [f"ptxas runs group MMAs one at a time, {why}" for why in _SERIALISED.findall(log)]
    if spilled := _spilled_bytes(log):
        # A producer has few registers, and its path for tensors without a map nearly always spills.
        spilled = _spilled_bytes(log_of(_with_valid_maps(executable.source)))
    if spilled:
        notes.append(f"registers spill to local memory: ptxas counts {spilled:,} bytes of stores")
    return notes


def _spilled_bytes(log: str) -> int:
    return sum(map(int, _SPILLS.findall(log)))


def _with_valid_maps(source: str) -> str:
    constants = [f"constexpr bool {name} = true;\n" for _, name in _HAS_MAP.findall(source)]
    return "".join(constants) + _HAS_MAP.sub(r"\1", source)


def _cubin_and_log(name: str, source: str, architecture: str, fast_math: bool) -> tuple[bytes, str]:
    options = [f"-arch={architecture}", "-std=c++17", "-lineinfo", "--ptxas-options=-v"]
    options += ["-use_fast_math"] * fast_math
    options += ["--no-cache"] * (nvrtc().nvrtcVersion()[1:] >= _OWN_CACHE_SINCE)
    key = version(), *options, source
    entry = cache.cached(key, lambda: _compile(name, source, architecture, options))
    log, _, cubin = entry.partition(b"\0")
    return cubin, log.decode()


def _compile(name: str, source: str, architecture: str, options: list[str]) -> bytes:
    """What ptxas said, a zero, and the cubin."""
    api = nvrtc()
    if not _can_compile_for(architecture):
        raise UnsupportedError(
            f"this NVRTC cannot compile for {architecture}; try that of another CUDA version"
        )
    program = checked(api.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (failed,) = api.nvrtcCompileProgram(program, len(options), [*map(str.encode, options)])
        log = bytearray(checked(api.nvrtcGetProgramLogSize(program)))
        checked(api.nvrtcGetProgramLog(program, log))
        text = log.decode(errors="replace").rstrip("\0\n")
        if failed:
            raise CompileError(f"NVRTC refused kernel `{name}`:\n{text}")
        said = [line for line in text.splitlines() if "ptxas" in line or _SPILLS.search(line)]
        cubin = bytearray(checked(api.nvrtcGetCUBINSize(program)))
        checked(api.nvrtcGetCUBIN(program, cubin))
        return "\n".join(said).encode() + b"\0" + cubin
    finally:
        api.nvrtcDestroyProgram(program)
