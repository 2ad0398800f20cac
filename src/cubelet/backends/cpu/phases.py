"""Splits a cube's work at its barriers. Each gang in turn runs a phase, from one to the next.

All gangs reach the same barrier, so where the last one stops says which phase comes next.
"""

from bisect import bisect

from cubelet import ir
from cubelet.backends.cpu.assembly import I8, I32, I64, POINTER, Operand, Type, constant
from cubelet.backends.cpu.gang import Gang
from cubelet.ir import opcodes

CONTEXT_BYTES = "@context_bytes"  # of one gang; known once the body has been written
_ENDED = -1


class Phases:
    def __init__(self, gang: Gang) -> None:
        self._gang = gang
        self.finished, self._next_gang = gang.label("finished"), gang.label("next_gang")
        self._head, self._dispatch = gang.label("gang"), gang.label("dispatch")
        self._starts = [gang.label("phase")]
        self.number, self._phase, self._reached = gang.slot(I64), gang.slot(I32), gang.slot(I32)
        self.whole_gang: Operand | None = None
        self.holders: set[ir.Op] = set()  # the constructs that have a barrier inside
        self.is_split = False
        if gang.count > 1:
            self._find_outlasting()

    def _find_outlasting(self) -> None:
        gang, ops = self._gang, list(ir.walk(self._gang.kernel.body))
        times = {op: time for time, op in enumerate(ops)}
        barriers = [times[op] for op in ops if op.opcode.convergence is ir.Scope.CUBE]
        self.is_split = bool(barriers)
        born: dict[ir.Value, int] = {}

        def end_of(op: ir.Op) -> int:
            return end_of(op.regions[-1][-1]) if op.regions else times[op]

        def is_barrier_between(first: int, last: int) -> bool:
            return bisect(barriers, first) < bisect(barriers, last)

        def visit(region: ir.Region, loops: list[tuple[int, int]]) -> None:
            for op in region:
                for value in filter(born.__contains__, op.operands):
                    # A value from before a loop is needed until that loop ends.
                    ends = (end for start, end in loops if start > born[value])
                    if is_barrier_between(born[value], next(ends, times[op])):
                        gang.outlasting.add(value)
                span = times[op], end_of(op)
                born.update(dict.fromkeys(op.params, span[0]) | dict.fromkeys(op.results, span[1]))
                if is_barrier_between(*span):
                    self.holders.add(op)
                for inner in op.regions:
                    visit(inner, [*loops, span] if op.opcode is opcodes.LOOP else loops)

        if barriers:
            visit(gang.kernel.body, [])

    def open(self) -> None:
        """Starts the loop over a cube's gangs. What is written next is seen by every phase."""
        gang = self._gang
        gang.store(constant(I64, 0), self.number)
        gang.store(constant(I32, 0), self._phase)
        gang.enter(self._head)
        number = gang.load(I64, self.number) if gang.count > 1 else constant(I64, 0)
        first_unit = gang.binary("mul", number, gang.width)
        gang.positions[opcodes.UNIT_POS, 0] = first_unit
        gang.context = Operand(POINTER, "%contexts")
        if self.is_split:
            offset = gang.binary("mul", number, gang.load(I64, Operand(POINTER, CONTEXT_BYTES)))
            gang.context = gang.advance(gang.context, I8, offset)
        if gang.kernel.cube_dim % gang.width:
            left = gang.binary("sub", constant(I64, gang.kernel.cube_dim), first_unit)
            lanes = constant(Type("i32", gang.width), range(gang.width))
            limit = gang.splat(gang.convert("trunc", left, I32), gang.width)
            self.whole_gang = gang.binary("icmp slt", lanes, limit)

    def begin(self) -> None:
        self._gang.jump(self._dispatch)
        self._gang.begin(self._starts[0])
        self._gang.mask = self.whole_gang

    def barrier(self) -> None:
        gang = self._gang
        if self.is_split:
            gang.store(constant(I32, len(self._starts)), self._reached)
            gang.jump(self._next_gang)
            self._starts.append(gang.label("phase"))
            gang.begin(self._starts[-1])
        gang.mask = self.whole_gang

    def close(self) -> None:
        gang = self._gang
        gang.begin(self._dispatch)
        cases = " ".join(f"i32 {n}, label %{start}" for n, start in enumerate(self._starts))
        gang.do(f"switch {gang.load(I32, self._phase)}, label %{self._starts[0]} [{cases}]")

        gang.begin(self.finished)
        gang.store(constant(I32, _ENDED), self._reached)
        gang.enter(self._next_gang)
        following = gang.binary("add", gang.load(I64, self.number), 1)
        gang.store(following, self.number)
        gang.proceed_if(gang.binary("icmp eq", following, gang.count), self._head)
        reached = gang.load(I32, self._reached)
        gang.store(constant(I64, 0), self.number)
        gang.store(reached, self._phase)
        gang.proceed_if(gang.binary("icmp eq", reached, _ENDED), self._head)
