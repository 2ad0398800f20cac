"""Puts a barrier wherever one step's use of memory could meet an earlier step's.

The lowering leaves a mark before each step, at a point that all units reach together.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeAlias

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import tracing

GLOBAL = "global"  # all of it, since arguments may overlap

_MARK = ir.Opcode("mark", "->", effects=ir.Effect.HINTS)
_NEW_CUBE = ir.Opcode("new_cube", "->", effects=ir.Effect.HINTS)
_Uses: TypeAlias = frozenset[tuple[Hashable, bool]]  # each memory, and whether it is written


def memory_of(buffers: Iterable[ir.Buffer | ir.TensorMap]) -> set[Hashable]:
    """What a mark calls them. Units do not meet in the other spaces."""
    spaces = {buffer: getattr(buffer, "space", ir.Space.GLOBAL) for buffer in buffers}
    is_global = ir.Space.GLOBAL in spaces.values()
    return {x for x, space in spaces.items() if space is ir.Space.SHARED} | {*[GLOBAL] * is_global}


def mark(reads: Iterable[Hashable], writes: Iterable[Hashable]) -> None:
    uses = frozenset({*((x, False) for x in reads), *((x, True) for x in writes)})
    if uses:
        tracing.current().builder.emit(_MARK, uses=uses)


def mark_new_cube() -> None:
    """Cubes are independent, so one need not wait for what the last did to global memory."""
    tracing.current().builder.emit(_NEW_CUBE)


def place_barriers(body: ir.Region) -> None:
    for op, opcode in _Analysis(body).barriers.items():
        op.opcode, op.attributes = opcode, {}
    for region in ir.regions(body):
        region[:] = [op for op in region if op.opcode not in (_MARK, _NEW_CUBE)]


class _Analysis:
    def __init__(self, body: ir.Region) -> None:
        self.barriers: dict[ir.Op, ir.Opcode] = {}
        self._arriving: defaultdict[tuple[ir.Op, ir.Opcode], _Uses] = defaultdict(frozenset)
        before = None
        while before != (now := (dict(self.barriers), dict(self._arriving))):
            before = now
            self._region(body, frozenset())

    def _region(self, region: ir.Region, pending: _Uses) -> None:
        """`pending` has the uses since the last barrier that covers them."""
        for op in region:
            if op.opcode is _MARK:
                uses = op.attributes["uses"]
                met = {
                    x for x, writes in uses if (x, True) in pending or (x, not writes) in pending
                }
                if met and self.barriers.get(op) is not opcodes.SYNC_STORAGE:
                    self.barriers[op] = opcodes.SYNC_STORAGE if GLOBAL in met else opcodes.SYNC_CUBE
                pending = _after(self.barriers.get(op), pending) | uses
            elif op.target:
                self._arriving[op.target, op.opcode] |= pending
            elif op.regions:
                for inner in op.regions:
                    self._region(inner, pending | self._arriving[op, opcodes.REPEAT])
                pending = self._arriving[op, opcodes.EXIT]
            else:
                pending = _after(op.opcode, pending)


def _after(opcode: ir.Opcode | None, pending: _Uses) -> _Uses:
    if opcode is opcodes.SYNC_CUBE or opcode is _NEW_CUBE:
        return frozenset(x for x in pending if (x[0] is GLOBAL) == (opcode is opcodes.SYNC_CUBE))
    return frozenset() if opcode is opcodes.SYNC_STORAGE else pending
