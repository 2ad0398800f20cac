"""Lowers a kernel for a shading language, with the parameters that a `QueuedDevice` supplies."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from cubelet import ir
from cubelet.errors import Location, UnsupportedError
from cubelet.ir import opcodes
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.shaders import (
    floats,
    fragments,
    halves,
    jumps,
    narrow_values,
    parameters,
    planes,
    rejoining,
    words,
)
from cubelet.passes.simplify import simplify
from cubelet.runtime import records
from cubelet.runtime.executable import Origin
from cubelet.runtime.lowering import lower
from cubelet.runtime.queued import LOG_HEAD_BYTES

_Use: TypeAlias = tuple[ir.ScalarType, Location | None]


def lower_shader(
    kernel: ir.Kernel, *, has_pointers: bool, has_exact_mode: bool, has_halves: bool = False
) -> tuple[list[Origin], dict[str, Any]]:
    """Gives the kernel's sites, and the facts that its driver needs.

    With `has_halves`, the language can load, store and compute with an f16.
    """
    origins: list[Origin] = []

    def write_records(kernel: ir.Kernel) -> None:
        origins.extend(records.origins(kernel))
        parameters.write_records(kernel, records.LOGS, LOG_HEAD_BYTES)

    def access_words(kernel: ir.Kernel) -> None:
        words.access_words(kernel, has_pointers, has_halves)

    def protect_floats(kernel: ir.Kernel) -> None:
        if has_halves:
            halves.compute_in_halves(kernel)
        if has_exact_mode:
            floats.fuse_products(kernel)
        floats.hide_floats(kernel, has_exact_mode)

    as_written = list(_lacking_types(kernel))
    lower(
        kernel,
        fragments.hold_idle_fragments_plainly,
        planes.lower_planes,
        parameters.pass_tables,
        write_records,
        parameters.split_dispatch,
        access_words,
        parameters.read_arguments,
        narrow_values.widen_narrow_values,
        simplify,
        rejoining.rejoin_words,
        protect_floats,
        remove_dead_code,
        jumps.keep_jumps_local,
    )
    require_types(kernel, as_written)
    written = kernel.written()
    positions = [n for n, param in enumerate(kernel.params) if param in written]
    return origins, {"needs": sorted(_needs(kernel)), "written": positions}


def _wide_types(op: ir.Op) -> list[ir.ScalarType]:
    return [value.type for value in op.results + op.operands if value.type.bits == 64]


def _lacking_types(kernel: ir.Kernel) -> Iterator[_Use]:
    for op in ir.walk(kernel.body):
        yield from ((x, op.location) for x in _wide_types(op) if not kernel.target.has_native(x))


def require_types(kernel: ir.Kernel, as_written: Sequence[_Use] = ()) -> None:
    """Only what survives lowering is refused. But by then an f64 or an index may be a u64."""
    if not (found := next(_lacking_types(kernel), None)):
        return
    target, name = kernel.target.name, kernel.name
    if kernel.index_type.bits == 64 and not kernel.target.has_native(ir.types.I64):
        raise UnsupportedError(
            f"{target} has no 64-bit integers, which kernel `{name}` needs for 64-bit indices "
            "(--index-bits 64, or a size that reaches 2**30)"
        )
    on_that_line = [use for use in as_written if use[1] == found[1]]
    type, location = (on_that_line or as_written or [found])[0]
    raise UnsupportedError(f"{target} has no {type}, which kernel `{name}` needs", location)


def _needs(kernel: ir.Kernel) -> set[str]:
    """Named as in `queued.capabilities`."""
    needs: set[str] = set()
    for op in ir.walk(kernel.body):
        needs.update(type.name for type in _wide_types(op))
        if op.opcode.convergence is ir.Scope.PLANE:
            needs.add("planes")
        if op.opcode in (opcodes.HALF_BITS, opcodes.HALF_VALUE, opcodes.PAIR_FMAS[ir.types.F16]):
            needs.add("f16")
        if op.opcode is opcodes.ATOMIC_WORD:
            type = op.result.type
            needs.update([ir.Feature.WIDE_ATOMICS.value] * (type.bits == 64))
            needs.update([f"atomic sums of {type}"] * type.is_float)
        if op.opcode is opcodes.FRAGMENT_MULTIPLY:
            needs.add(f"fragments of {tuple(op.attributes['product'])}")
    return needs
