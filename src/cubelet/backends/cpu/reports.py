"""Faults and printed lines. A fault waits on the stack, so that checked loops contain no call."""

from cubelet import ir
from cubelet.backends.cpu.assembly import I64, POINTER, UNLIKELY, VOID, Operand, Type, constant
from cubelet.backends.cpu.gang import Gang
from cubelet.ir.types import BOOL
from cubelet.runtime import records


class Reports:
    def __init__(self, gang: Gang) -> None:
        self._gang = gang
        self._sites = {op: number for number, op in enumerate(records.reports(gang.kernel), 1)}
        self._words = 1 + max((len(op.operands) for op in self._sites), default=0)
        self._fault, self._line = (gang.slot(f"[{self._words} x i64]") for _ in range(2))
        gang.store(constant(I64, 0), self._fault)

    def emit(self, op: ir.Op) -> None:
        gang = self._gang
        if op.attributes["site"].kind == "print":
            with gang.each_lane(gang.active()) as lane:
                self._write(op, lane, self._line)
                self._append("print", self._line, 1 + len(op.operands))
        else:
            with gang.when(gang.binary("icmp eq", gang.load(I64, self._fault), 0)):
                self._write(op, gang.first_lane(gang.bits(gang.active())), self._fault)

    def finish(self) -> None:
        gang = self._gang
        with gang.when(gang.binary("icmp ne", gang.load(I64, self._fault), 0), UNLIKELY):
            self._append("fault", self._fault, self._words)

    def _write(self, op: ir.Op, lane: Operand, record: Operand) -> None:
        gang = self._gang
        gang.store(constant(I64, self._sites[op]), record)
        for position, value in enumerate(op.operands, 1):
            bits = gang.in_lane(value, lane)
            if value.type is not BOOL:
                bits = gang.convert("bitcast", bits, Type(f"i{value.type.bits}"))
            gang.store(gang.convert("zext", bits, I64), gang.advance(record, I64, position))

    def _append(self, kind: str, record: Operand, words: int) -> None:
        log = records.LOGS[kind]
        sizes = log.number, log.start, log.capacity, words
        job = Operand(POINTER, "%job")
        self._gang.call(VOID, "append_record", job, record, *(constant(I64, n) for n in sizes))
