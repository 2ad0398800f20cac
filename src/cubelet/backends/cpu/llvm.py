"""Turns LLVM's text into machine code, for this machine or another, and loads it."""

import functools
import importlib
import itertools
import sys
from typing import Any, NamedTuple

from cubelet.errors import CompileError, UnsupportedError
from cubelet.runtime import cache
from cubelet.runtime.lowering import compiling

# What each architecture needs of the host, the best first.
_REQUIRED = {
    "avx512": ("avx512f", "avx512bw", "avx512dq", "avx512vl"),
    "avx2": ("avx2", "fma", "f16c", "bmi", "bmi2"),
    "sse2": ("sse2",),
}
_loaded: list[Any] = []  # never freed: a worker may still be in this code when Python exits
_library_numbers = itertools.count()


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str


@functools.cache
def binding() -> Any:
    try:
        return importlib.import_module("llvmlite.binding")
    except ModuleNotFoundError:
        raise UnsupportedError(
            "the CPU back end needs the `llvmlite` package, which is not installed. No browser "
            "has it, so use the device 'webgpu' or 'sim' there"
        ) from None


@functools.cache
def host_architectures() -> list[str]:
    """Those that this machine can run, the best first."""
    triple = binding().get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return ["neon"]
    if not triple.startswith("x86_64"):
        raise UnsupportedError(f"the CPU back end runs on x86-64 and arm64, not {triple}")
    present = binding().get_host_cpu_features()
    return [name for name, needs in _REQUIRED.items() if all(map(present.get, needs))]


@functools.cache
def machine(architecture: str) -> Machine:
    """The host itself for its best architecture, and else the least machine that has one."""
    triple, is_host = binding().get_process_triple(), architecture == host_architectures()[0]
    if triple.startswith("x86_64") and "windows" in triple:
        triple += "-elf"  # COFF's relocations abort the linker if sections land out of order
    if architecture == "neon":
        # A core's name switches on all that its design has, such as SVE, which guests often lack.
        has_atomics = is_host and binding().get_host_cpu_features().get("lse", "apple" in triple)
        triple = triple if is_host else "aarch64-unknown-linux-gnu"
        return Machine(triple, "generic", "+neon,+lse" if has_atomics else "+neon")
    if is_host:
        features = binding().get_host_cpu_features().flatten()
        return Machine(triple, binding().get_host_cpu_name(), features)
    cpu = {"avx512": "x86-64-v4", "avx2": "x86-64-v3", "sse2": "x86-64"}[architecture]
    return Machine(triple if triple.startswith("x86_64") else "x86_64-unknown-linux-gnu", cpu, "")


@functools.cache
def _target_machine(chosen: Machine) -> Any:
    binding().initialize_all_targets()
    binding().initialize_all_asmprinters()
    # Windows has only the older linker, which may put code and constants over 2 GiB apart.
    reloc, model = ("static", "large") if "windows" in chosen.triple else ("pic", "small")
    return (
        binding()
        .Target.from_triple(chosen.triple)
        .create_target_machine(
            chosen.cpu, chosen.features, opt=2, reloc=reloc, codemodel=model, jit=True
        )
    )


def version(architecture: str) -> tuple[str, ...]:
    chosen = machine(architecture)  # which has imported the package
    return f"llvmlite {sys.modules['llvmlite'].__version__}", *chosen


def object_code(source: str, architecture: str, optimises: bool = True) -> bytes:
    chosen = machine(architecture)
    key = *version(architecture), f"{optimises=}", source
    return cache.cached(key, lambda: _compile(source, chosen, optimises))


def _compile(source: str, chosen: Machine, optimises: bool) -> bytes:
    with compiling:
        target = _target_machine(chosen)
        head = f'target triple = "{chosen.triple}"\ntarget datalayout = "{target.target_data}"\n'
        try:
            module = binding().parse_assembly(head + source, binding().create_context())
            module.verify()
        except RuntimeError as error:
            raise CompileError(f"LLVM refused the generated code: {error}") from None
        if optimises:
            _optimise(module, target)
        return bytes(target.emit_object(module))


def _optimise(module: Any, target: Any) -> None:
    options = binding().create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    builder = binding().create_pass_builder(target, options)
    builder.getModulePassManager().run(module, builder)


@functools.cache
def _jit() -> Any:
    # The older linker maps code and constants apart, which the small code model cannot take.
    host = _target_machine(machine(host_architectures()[0]))
    return binding().create_lljit_compiler(host, use_jit_link=sys.platform != "win32")


def load(code: bytes, exports: list[str], imports: dict[str, int]) -> list[int]:
    """The addresses of `exports`."""
    with compiling:
        builder = binding().JITLibraryBuilder().add_object_img(code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        try:
            _loaded.append(builder.link(_jit(), f"library{next(_library_numbers)}"))
        except RuntimeError as error:
            raise CompileError(f"LLVM cannot link the generated code: {error}") from None
        return [_loaded[-1][name] for name in exports]
