"""Moves pure operations out of loops, and out of branches that make them partly redundant."""

from collections.abc import Callable, Hashable

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL
from cubelet.passes.simplify import value_key


def can_speculate(op: ir.Op) -> bool:
    """Whether it is harmless to run `op` where the program did not."""
    is_division = op.opcode in (opcodes.QUOTIENT, opcodes.REMAINDER)
    return op.opcode.is_pure and not (is_division and not isinstance(op.operands[1], ir.Constant))


def hoist_invariants(kernel: ir.Kernel) -> None:
    """Comparisons stay: making one again is cheaper than keeping it."""

    def visit(region: ir.Region) -> None:
        output: ir.Region = []
        for op in region:
            for inner in op.regions:
                visit(inner)
            if op.opcode is opcodes.LOOP:
                output += _take(op.regions[0], set(op.params), lambda x: x.result.type is not BOOL)
            output.append(op)
        region[:] = output

    visit(kernel.body)


def hoist_redundancies(kernel: ir.Kernel) -> None:
    """What a branch computes moves before it, if the other branch or later code computes it too.

    Value numbering then removes the second.
    """

    def visit(region: ir.Region) -> None:
        output: ir.Region = []  # backwards
        later: set[Hashable] = set()
        for op in reversed(region):
            output.append(op)
            for inner in op.regions:
                visit(inner)
            if op.opcode is opcodes.IF:
                sides = [{key(x) for x in inner if x.opcode.is_pure} for inner in op.regions]
                both = sides[0] & sides[1]
                for inner in op.regions:
                    moved = _take(inner, set(), lambda x: key(x) in later or key(x) in both)  # noqa: B023
                    output += reversed(moved)
            elif op.opcode.is_pure:
                later.add(key(op))
        region[:] = reversed(output)

    # Equal expressions get one number, also where neither is available to the other.
    numbers: dict[ir.Value, Hashable] = {}
    known: dict[Hashable, int] = {}
    for op in ir.walk(kernel.body):
        if op.opcode.is_pure:
            expression = value_key(op, [numbers.get(x, x) for x in op.operands])
            numbers[op.result] = known.setdefault(expression, len(known))

    def key(op: ir.Op) -> Hashable:
        return numbers[op.result]

    visit(kernel.body)


def _take(
    region: ir.Region, inside: set[ir.Value], is_wanted: Callable[[ir.Op], bool]
) -> ir.Region:
    """Removes and returns the wanted operations that need nothing from `inside` the region."""
    taken: ir.Region = []
    kept: ir.Region = []
    for op in region:
        if can_speculate(op) and inside.isdisjoint(op.operands) and is_wanted(op):
            taken.append(op)
        else:
            kept.append(op)
            inside.update(op.results)
    region[:] = kept
    return taken
