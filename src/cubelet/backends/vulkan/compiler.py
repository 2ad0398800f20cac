"""From the front end's IR to SPIR-V."""

from cubelet import ir
from cubelet.backends.vulkan.assembler import assemble
from cubelet.backends.vulkan.generator import Generator
from cubelet.runtime.device import Compiled
from cubelet.runtime.executable import Executable
from cubelet.runtime.shader_lowering import lower_shader


def compile_kernel(kernel: ir.Kernel) -> Compiled:
    return Compiled.of(kernel, build(kernel))


def generate_source(kernel: ir.Kernel) -> str:
    return build(kernel).source


def build(kernel: ir.Kernel) -> Executable:
    origins, facts = lower_shader(kernel, has_pointers=True, has_exact_mode=True)
    listing = Generator(kernel).listing()
    return Executable.of(kernel, origins, listing, assemble(listing), **facts)
