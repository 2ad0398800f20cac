"""Atomic sums whose results nobody uses go to a thread's own table, which it adds in at its end.

A locked instruction costs tens of cycles, and far more where threads contend for its element.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from cubelet import ir
from cubelet.backends.cpu.assembly import I8, I64, LIKELY, POINTER, Operand, Type, constant
from cubelet.backends.cpu.cubes import END, FIRST
from cubelet.backends.cpu.gang import Gang, element
from cubelet.backends.cpu.memory import Access
from cubelet.ir import opcodes

_MOST_ELEMENTS = 1 << 16  # of a table, which stands for a tensor's first ones
_UNITS_FOR_AN_ELEMENT = 4  # so that clearing and reading the table cost little


class PrivateSums:
    def __init__(self, gang: Gang, units_of_a_cube: int) -> None:
        self._gang, self._tables = gang, dict[ir.Buffer, Operand]()
        self.end = gang.kernel.shared_bytes  # the tables follow the kernel's own shared memory
        self.ops = _find(gang.kernel)
        if not self.ops:
            return
        units = gang.binary("mul", gang.binary("sub", END, FIRST), units_of_a_cube)
        wanted = gang.binary("udiv", units, _UNITS_FOR_AN_ELEMENT)
        self._count = gang.intrinsic("umin", wanted, constant(I64, _MOST_ELEMENTS))
        for buffer in dict.fromkeys(op.buffer for op in self.ops):
            self.end += -self.end % gang.cache_line_bytes
            self._tables[buffer] = gang.advance(Operand(POINTER, "%shared"), I8, self.end)
            self.end += _MOST_ELEMENTS * buffer.element.bytes
            with self._each_element(buffer) as (_, pointer):
                gang.store(_nothing(buffer), pointer)

    def emit(self, op: ir.Op) -> None:
        gang, access, type = self._gang, Access(self._gang, op), Type(element(op.buffer.element))
        offsets, addends = gang.lanes(access.offset), gang.lanes(op.operands[2])
        offsets = gang.binary("add", offsets, access.displacement)
        count = gang.convert("trunc", self._count, Type(offsets.type.element))
        is_near = gang.binary("icmp ult", offsets, gang.splat(count, gang.width))
        mask = access.mask or gang.active()

        def add(offset: Operand, lane: Operand | int) -> None:
            pointer = gang.advance(self._tables[op.buffer], type, gang.convert("zext", offset, I64))
            total = gang.binary(
                _adding(op.buffer), gang.load(type, pointer), gang.extract(addends, lane)
            )
            gang.store(total, pointer)

        whole, partial, end = map(gang.label, ("whole", "partial", "end"))
        gang.branch(gang.all(gang.binary("and", mask, is_near)), whole, partial, LIKELY)
        gang.begin(whole)
        for lane, offset in enumerate(self._apart(offsets)):
            add(offset, lane)
        gang.jump(end)
        gang.begin(partial)
        with gang.each_lane(gang.binary("and", mask, is_near)) as position:
            add(gang.extract(offsets, position), position)
        with gang.each_lane(gang.binary("and", mask, gang.binary("xor", is_near, -1))) as position:
            offset = gang.convert("sext", gang.extract(offsets, position), I64)
            self._add_atomically(op.buffer, offset, gang.extract(addends, position))
        gang.enter(end)

    def finish(self) -> None:
        gang = self._gang
        for buffer in self._tables:
            with self._each_element(buffer) as (offset, pointer):
                bits = gang.load(_nothing(buffer).type, pointer)
                with gang.when(gang.binary("icmp ne", bits, _nothing(buffer))):
                    total = gang.convert("bitcast", bits, Type(element(buffer.element)))
                    self._add_atomically(buffer, offset, total)

    def _apart(self, vector: Operand) -> Iterator[Operand]:
        """Its lanes, through memory, which is quicker than shuffling each out."""
        gang, type = self._gang, Type(vector.type.element)
        gang.store(vector, slot := gang.slot(vector.type))
        for lane in range(gang.width):
            yield gang.compute(type, f"load volatile {type}, {gang.advance(slot, type, lane)}")

    def _add_atomically(self, buffer: ir.Buffer, offset: Operand, value: Operand) -> None:
        pointer = self._gang.advance(self._gang.buffers[buffer], value.type, offset)
        update = f"atomicrmw {_adding(buffer)} {pointer}, {value} monotonic"
        self._gang.compute(value.type, f"{update}, align {buffer.element.bytes}")

    @contextmanager
    def _each_element(self, buffer: ir.Buffer) -> Iterator[tuple[Operand, Operand]]:
        gang, head, end = self._gang, self._gang.label("table"), self._gang.label("end")
        gang.store(constant(I64, 0), counter := gang.slot(I64))
        gang.enter(head)
        offset = gang.load(I64, counter)
        gang.proceed_if(gang.binary("icmp ult", offset, self._count), end)
        yield offset, gang.advance(self._tables[buffer], element(buffer.element), offset)
        gang.store(gang.binary("add", offset, 1), counter)
        gang.jump(head)
        gang.begin(end)


def _adding(buffer: ir.Buffer) -> str:
    return "fadd" if buffer.element.is_float else "add"


def _nothing(buffer: ir.Buffer) -> Operand:
    """The bits of what changes nothing when it is added, which for a float is -0.0."""
    bits = buffer.element.bits
    return constant(Type(f"i{bits}"), buffer.element.is_float << bits - 1)


def _find(kernel: ir.Kernel) -> list[ir.Op]:
    """The sums that no later access of their cube could notice the lack of."""
    ops = list(ir.walk(kernel.body))
    used = {value for op in ops for value in op.operands}
    sums = [op for op in ops if _is_sum(op) and op.result not in used]
    # By any other atomic, a cube may be waiting for a sum, or publishing one.
    others = (op for op in ops if "order" in op.attributes and op not in sums)
    if not sums or any(op.buffer.space is ir.Space.GLOBAL for op in others):
        return []
    followers: dict[ir.Op, set[ir.Buffer]] = {}

    def visit(region: ir.Region, later: set[ir.Buffer]) -> None:
        for op in reversed(region):
            followers[op] = later
            inside = (x for x in ir.walk([op]) if x not in sums)
            touched = later | {b for x in inside for b in x.buffers if b.space is ir.Space.GLOBAL}
            for inner in op.regions:
                visit(inner, touched if op.opcode is opcodes.LOOP else later)
            later = touched

    visit(kernel.body, set())
    return [
        op
        for op in sums
        if not followers[op] or (kernel.restrict and op.buffer not in followers[op])
    ]


def _is_sum(op: ir.Op) -> bool:
    is_sum = op.opcode is opcodes.ATOMIC and op.attributes["kind"] == "add"
    return is_sum and op.attributes["order"] == "relaxed" and op.buffer.space is ir.Space.GLOBAL
