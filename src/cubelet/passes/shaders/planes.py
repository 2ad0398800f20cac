"""Plane operations on words, and a check that the driver formed the planes that were asked for."""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import U32
from cubelet.passes.rewriting import rewrite
from cubelet.passes.shaders.bits import apply, from_words, to_words
from cubelet.passes.uniformity import Uniformity


def uses_planes(kernel: ir.Kernel) -> bool:
    return any(op.opcode.convergence is ir.Scope.PLANE for op in ir.walk(kernel.body))


def lower_planes(kernel: ir.Kernel) -> None:
    is_alone = kernel.target.plane_dim == 1
    parts = Uniformity(kernel) if kernel.target.confuses_barriers and uses_planes(kernel) else None

    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode is opcodes.SYNC_PLANE and is_alone:
            return []
        if op.opcode is opcodes.SYNC_PLANE and parts and parts.control(op)[0] < ir.Scope.CUBE:
            return builder.emit(opcodes.FENCE_PLANE).results
        if op.opcode is opcodes.PLANE_BALLOT and is_alone:
            return [builder.cast(op.operands[0], U32)]
        if op.opcode not in (opcodes.PLANE_BROADCAST, opcodes.PLANE_SHUFFLE):
            return None
        value, lane = op.operands
        if is_alone:
            return [value]
        if value.type is U32 and op.opcode is opcodes.PLANE_SHUFFLE:
            return None
        words = [
            builder.emit(opcodes.PLANE_SHUFFLE, word, lane, results=[U32]).result
            for word in to_words(builder, value)
        ]
        return [from_words(builder, words, value.type)]

    rewrite(kernel, rule)
    if uses_planes(kernel):
        kernel.body[:0] = _guard(kernel)


def _guard(kernel: ir.Kernel) -> ir.Region:
    """Neither language promises that neighbouring units share a subgroup."""
    builder, plane_dim = ir.Builder([]), kernel.target.plane_dim
    unit = builder.cast(builder.emit(opcodes.UNIT_POS, results=[kernel.index_type]).result, U32)
    lane = builder.emit(opcodes.LANE, results=[U32]).result
    expected = apply(builder, opcodes.AND, unit, plane_dim - 1)
    with builder.when(apply(builder, opcodes.NE, lane, expected)):
        message = f"the driver did not run it in planes of {plane_dim} neighbouring units"
        builder.emit(opcodes.REPORT, site=ir.Site("fault", (message,)))
    return builder.region
