"""Lowers a kernel for a shading language, with the parameters that a `QueuedDevice` supplies."""

from typing import Any

from cubelet import ir
from cubelet.errors import UnsupportedError
from cubelet.ir import opcodes
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.shaders import floats, jumps, parameters, planes, widening, words
from cubelet.passes.simplify import simplify
from cubelet.runtime import records
from cubelet.runtime.executable import Origin
from cubelet.runtime.lowering import lower
from cubelet.runtime.queued import LOG_HEAD_BYTES


def lower_shader(
    kernel: ir.Kernel, *, has_pointers: bool, has_exact_mode: bool
) -> tuple[list[Origin], dict[str, Any]]:
    """Gives the kernel's sites, and the facts that its driver needs."""
    origins: list[Origin] = []

    def write_records(kernel: ir.Kernel) -> None:
        origins.extend(records.origins(kernel))
        parameters.write_records(kernel, records.LOGS, LOG_HEAD_BYTES)

    def access_words(kernel: ir.Kernel) -> None:
        words.access_words(kernel, has_pointers)

    def protect_floats(kernel: ir.Kernel) -> None:
        if has_exact_mode:
            floats.fuse_products(kernel)
        floats.hide_floats(kernel, has_exact_mode)

    lower(
        kernel,
        planes.lower_planes,
        parameters.pass_tables,
        write_records,
        parameters.split_dispatch,
        access_words,
        parameters.read_arguments,
        widening.widen_narrow_values,
        simplify,
        protect_floats,
        remove_dead_code,
        jumps.keep_jumps_local,
    )
    written = kernel.written()
    positions = [n for n, param in enumerate(kernel.params) if param in written]
    return origins, {"needs": sorted(_needs(kernel)), "written": positions}


def _needs(kernel: ir.Kernel) -> set[str]:
    """Named as in `queued.capabilities`. A type that the target lacks is refused here."""
    needs, target = set(), kernel.target
    for op in ir.walk(kernel.body):
        for type in (value.type for value in op.results + op.operands if value.type.bits == 64):
            if not target.has_native(type):
                message = f"{target.name} has no {type}, which kernel `{kernel.name}` needs"
                raise UnsupportedError(message, op.location)
            needs.add(type.name)
        if op.opcode.convergence is ir.Scope.PLANE:
            needs.add("planes")
        if op.opcode in (opcodes.HALF_BITS, opcodes.HALF_VALUE):
            needs.add("f16")
        if op.opcode is opcodes.ATOMIC_WORD:
            type = op.result.type
            needs.update([ir.Feature.WIDE_ATOMICS.value] * (type.bits == 64))
            needs.update([f"atomic sums of {type}"] * type.is_float)
        if op.opcode is opcodes.FRAGMENT_MULTIPLY:
            needs.add(f"fragments of {tuple(op.attributes['product'])}")
    return needs
