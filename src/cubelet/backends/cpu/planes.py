"""Plane operations. A kernel that has any runs each plane as one gang."""

from cubelet import ir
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


@emits(opcodes.SYNC_PLANE)
def _sync(gang: Gang, op: ir.Op) -> None:
    pass
