"""Plane operations. A kernel that has any runs each plane as one gang."""

from cubelet import ir
from cubelet.backends.cpu.assembly import I1, Type, constant
from cubelet.backends.cpu.gang import Gang, emits
from cubelet.ir import opcodes


@emits(opcodes.PLANE_BROADCAST, opcodes.PLANE_SHUFFLE)
def _shuffle(gang: Gang, op: ir.Op) -> None:
    value, lane = op.operands
    if gang.strides.of(value) == 0:
        gang.define(op.result, gang.held(value))
        return
    values = gang.lanes(value)
    if gang.strides.of(lane) == 0:
        source = gang.binary("and", gang.held(lane), gang.width - 1)
        gang.define(op.result, gang.extract(values, source))
        return
    # LLVM makes one permutation of these.
    sources = gang.binary("and", gang.lanes(lane), gang.width - 1)
    chosen = [gang.extract(values, gang.extract(sources, n)) for n in range(gang.width)]
    gang.define(op.result, gang.vector(chosen))


@emits(opcodes.PLANE_BALLOT)
def _ballot(gang: Gang, op: ir.Op) -> None:
    bits = gang.bits(gang.active_and(gang.lanes(op.operands[0])))
    gang.define(op.result, gang.convert("zext", bits, gang.type_of(op.result)))


@emits(opcodes.ALL_BELOW)
def _all_below(gang: Gang, op: ir.Op) -> None:
    """Lanes in a progression that does not wrap lie between the first and the last."""
    type = op.operands[0].type
    wide, widening = Type("i64" if type.bits < 64 else "i128"), "sext" if type.is_signed else "zext"
    holds, ends = constant(I1, "true"), []
    for value, extreme in zip(op.operands, (max, min), strict=True):
        stride = gang.strides.of(value)
        if stride is None:
            gang.define(op.result, constant(I1, "false"))
            return
        first, span = gang.convert(widening, gang.held(value), wide), stride * (gang.width - 1)
        ends.append(gang.binary("add", first, extreme(span, 0)))
        if extreme(span, 0) != span:  # at the end that is compared, a wrap fails the comparison
            test, limit = ("sle", type.highest) if span > 0 else ("sge", type.lowest)
            holds = gang.binary("and", holds, gang.binary(f"icmp {test}", first, limit - span))
    is_below = gang.binary("icmp sle" if op.attributes["or_equal"] else "icmp slt", *ends)
    gang.define(op.result, gang.binary("and", holds, is_below))


@emits(opcodes.SYNC_PLANE)
def _sync(gang: Gang, op: ir.Op) -> None:
    pass
