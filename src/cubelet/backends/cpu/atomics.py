"""Atomic operations, a lane at a time. Shared memory is one thread's, so it needs no lock."""

from cubelet import ir
from cubelet.backends.cpu.assembly import Operand, Type, zero
from cubelet.backends.cpu.gang import Gang, emits
from cubelet.backends.cpu.memory import Access
from cubelet.ir import opcodes

# For floats, signed integers and unsigned ones.
_UPDATES = {
    "add": ("fadd", "add", "add"),
    "min": ("", "min", "umin"),
    "max": ("", "max", "umax"),
    "exchange": ("xchg",) * 3,
    **{kind: ("", kind, kind) for kind in ("and", "or", "xor")},
}


@emits(opcodes.ATOMIC, opcodes.ATOMIC_LOAD)
def _atomic(gang: Gang, op: ir.Op) -> None:
    access = Access(gang, op)
    results = gang.slot(access.column)
    gang.store(zero(access.column), results)
    with gang.each_lane(access.mask or gang.active()) as lane:
        pointer = access.address(gang.in_lane(access.offset, lane))
        old = _on_one_lane(gang, op, pointer, [gang.in_lane(x, lane) for x in op.operands[2:]])
        gang.store(old, gang.advance(results, access.element, lane))
    gang.define(op.result, gang.load(access.column, results))


def _on_one_lane(gang: Gang, op: ir.Op, pointer: Operand, values: list[Operand]) -> Operand:
    element, order = op.buffer.element, op.attributes["order"].replace("relaxed", "monotonic")
    type, word = Type(gang.type_of(op.result).element), Type(f"i{element.bits}")
    aligned = f"align {element.bytes}"
    if op.opcode is opcodes.ATOMIC_LOAD:
        return gang.compute(type, f"load atomic {type}, {pointer} {order}, {aligned}")
    kind = op.attributes["kind"]
    if kind == "cas":
        expected, value = (gang.convert("bitcast", value, word) for value in values)
        on_failure = "acquire" if order.startswith("acq") else "monotonic"
        text = f"cmpxchg {pointer}, {expected}, {value} {order} {on_failure}, {aligned}"
        pair = gang.compute(Type(f"{{{word}, i1}}"), text)
        return gang.convert("bitcast", gang.compute(word, f"extractvalue {pair}, 0"), type)
    update = _UPDATES[kind][0 if element.is_float else 1 if element.is_signed else 2]
    if op.buffer.space is ir.Space.SHARED and update in ("fadd", "add", "and", "or", "xor"):
        old = gang.load(type, pointer)
        gang.store(gang.binary(update, old, values[0]), pointer)
        return old
    return gang.compute(type, f"atomicrmw {update} {pointer}, {values[0]} {order}, {aligned}")
