"""Safepoints: where a kernel lets the pool look for Ctrl-C, and may be told to stop.

A kernel counts its operations down in a register, and calls `should_stop` when it reaches zero. A
loop that is soon over pays for all its iterations beforehand, so its body has no such code. What
no loop pays for is bounded by the size of a chunk of cubes, since the pool looks between chunks.
"""

from collections.abc import Container

from cubelet import ir
from cubelet.backends.cpu.assembly import I1, I64, UNLIKELY, Operand, constant
from cubelet.backends.cpu.gang import Gang
from cubelet.ir import opcodes
from cubelet.passes.loop_lengths import count_loops

# All are in operations of a gang.
_BETWEEN_CALLS = 1 << 20
_MOST_PREPAID = 1 << 23
_MOST_IN_CHUNK = 1 << 24
_LOCKED_WEIGHT = 8
_MOST_UNNOTICED = 1 << 12  # a fixed loop this short is paid for with the code around it
# It touches none of the kernel's memory, so loads may still leave a loop that calls it.
_DECLARATION = (
    "declare i1 @should_stop(ptr) cold nounwind willreturn memory(inaccessiblemem: readwrite)"
)


class Safepoints:
    def __init__(self, gang: Gang, launched_units: int, private_sums: Container[ir.Op]) -> None:
        self._private_sums = private_sums
        self._gang, self._counts = gang, count_loops(gang.kernel)
        self._prepaid: dict[ir.Op, int] = {}  # each loop's work in one iteration
        self._paid_as_they_go: dict[ir.Op, int] = {}
        cube_work = self._work(gang.kernel.body) * -(-launched_units // gang.width)
        self.most_cubes_in_chunk = max(_MOST_IN_CHUNK // (cube_work + 1), 1)
        self._left, self._stopped = gang.slot(I64), gang.label("stopped")
        gang.store(constant(I64, _BETWEEN_CALLS), self._left)

    def _work(self, region: ir.Region) -> int:
        """Less what its loops pay for themselves."""
        total = sum(map(self._weight, region))
        for op in region:
            inner = sum(map(self._work, op.regions))
            total += self._plan(op, inner) if op.opcode is opcodes.LOOP else inner
        return total

    def _weight(self, op: ir.Op) -> int:
        """An access that goes lane by lane may miss the cache each time, or wait for a lock."""
        if op.opcode is opcodes.ATOMIC and op not in self._private_sums:
            return _LOCKED_WEIGHT * self._gang.width
        is_access = op.opcode in (opcodes.LOAD, opcodes.STORE)
        return self._gang.width if is_access and self._gang.is_vector(op.operands[0]) else 1

    def _plan(self, loop: ir.Op, work: int) -> int:
        """Returns what is left for the code around it to pay."""
        count = self._counts.get(loop)
        if count and not any(map(self._gang.is_vector, count[:2])):
            whole = int(count.usual_steps + 1) * work
            is_fixed = all(isinstance(x, ir.Constant) for x in count[:2])
            if is_fixed and whole <= _MOST_UNNOTICED:
                return whole
            if whole <= _MOST_PREPAID:
                self._prepaid[loop] = work
                return 0
        self._paid_as_they_go[loop] = work
        return 0

    def before_loop(self, loop: ir.Op) -> None:
        if loop in self._prepaid:
            gang, count = self._gang, self._counts[loop]
            start, stop = (gang.convert("sext", gang.held(x), I64) for x in count[:2])
            distance = gang.intrinsic("smax", gang.binary("sub", stop, start), constant(I64, 0))
            self._pay(gang.binary("mul", distance, -(-self._prepaid[loop] // count.step)))

    def before_iteration(self, loop: ir.Op) -> None:
        if loop in self._paid_as_they_go:
            self._pay(constant(I64, self._paid_as_they_go[loop]))

    def finish(self) -> None:
        self._gang.enter(self._stopped)

    def _pay(self, work: Operand) -> None:
        gang = self._gang
        gang.globals[_DECLARATION] = None
        gang.store(left := gang.binary("sub", gang.load(I64, self._left), work), self._left)
        with gang.when(gang.binary("icmp slt", left, 0), UNLIKELY):
            gang.store(constant(I64, _BETWEEN_CALLS), self._left)
            stops = gang.compute(I1, "call i1 @should_stop(ptr %job)")
            gang.proceed_if(gang.binary("xor", stops, -1), self._stopped)
