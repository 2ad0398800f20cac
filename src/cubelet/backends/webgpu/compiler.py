"""From the front end's IR to WGSL."""

from cubelet import ir
from cubelet.backends.webgpu import linking
from cubelet.backends.webgpu.printer import Printer
from cubelet.passes.shaders.parameters import argument_offsets
from cubelet.runtime.device import Compiled
from cubelet.runtime.executable import Executable
from cubelet.runtime.shader_lowering import lower_shader

_INPUTS = [
    "@builtin(local_invocation_index) unit_pos: u32",
    "@builtin(workgroup_id) cube_pos: vec3<u32>",
    "@builtin(num_workgroups) cube_count: vec3<u32>",
]


def compile_kernel(kernel: ir.Kernel) -> Compiled:
    return Compiled.of(kernel, build(kernel))


def generate_source(kernel: ir.Kernel) -> str:
    return build(kernel).source


def build(kernel: ir.Kernel) -> Executable:
    has_halves = kernel.target.has_native(ir.types.F16)
    origins, facts = lower_shader(
        kernel, has_pointers=False, has_exact_mode=False, has_halves=has_halves
    )
    printer = Printer(kernel)
    facts |= {
        "memories": printer.memories,
        "accessors": {memory: list(names) for memory, names in printer.accessors.items()},
        "of_halves": [name for name in printer.accessors if name not in printer.hold_bits],
        "argument_quads": -(-argument_offsets(kernel)[1] // 16),
        "shared_arrays": printer.shared_words,
    }
    inputs = _INPUTS + ["@builtin(subgroup_invocation_id) lane: u32"] * ("planes" in facts["needs"])
    head = f"{linking.BODY_START} @workgroup_size({kernel.cube_dim})"
    body = "\n".join([head, f"fn {linking.ENTRY}({', '.join(inputs)}) {{", *printer.lines, "}\n"])
    linked = linking.with_bindings(body, kernel.params, facts, range(len(printer.memories)))
    return Executable.of(kernel, origins, linked.source, b"", **facts)
