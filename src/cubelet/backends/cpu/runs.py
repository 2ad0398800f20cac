"""Runs of gangs that are all in bounds, for which one test serves.

`passes/unmasked_paths.py` leaves a kernel as a test, then a branch to an unmasked or a masked copy.
If what the test compares grows evenly from gang to gang, its margins say how many more gangs would
pass. Those run the unmasked copy in a loop that tests nothing.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

from cubelet import ir
from cubelet.backends.cpu.assembly import I1, I64, Operand, Type, constant
from cubelet.backends.cpu.control import Control
from cubelet.backends.cpu.cubes import Row
from cubelet.backends.cpu.gang import Gang, emits
from cubelet.backends.cpu.phases import Phases
from cubelet.ir import opcodes
from cubelet.passes.lane_strides import strides_along

_WIDEST_MARGIN = 1 << 62


class _Margin(NamedTuple):
    """A comparison holds in every lane while none of its margins is negative."""

    size: Operand
    loss: int  # for each unit that the gang moves on


@emits(opcodes.ALL_BELOW)
def _all_below(gang: Gang, op: ir.Op) -> None:
    if any(map(gang.is_vector, op.operands)):
        gang.define(op.result, constant(I1, "false"))
        return
    tests = [gang.binary("icmp sge", margin.size, 0) for margin in _margins(gang, op)]
    gang.define(op.result, reduce(partial(gang.binary, "and"), tests))


def _margins(gang: Gang, op: ir.Op) -> Iterator[_Margin]:
    """Lanes in a progression that does not wrap lie between the first and the last.

    A side that moves towards the other cannot wrap before the comparison fails.
    """
    type, last = op.operands[0].type, gang.width - 1
    wide, widening = Type("i64" if type.bits < 64 else "i128"), "sext" if type.is_signed else "zext"
    low, high = (gang.convert(widening, gang.held(x), wide) for x in op.operands)
    rise, high_rise = (gang.strides.of(x) or 0 for x in op.operands)
    spread = (max(rise, 0) - min(high_rise, 0)) * last + (not op.attributes["or_equal"])
    yield _Margin(gang.binary("sub", gang.binary("sub", high, low), spread), rise - high_rise)
    if rise < 0:
        yield _Margin(gang.binary("add", low, rise * last - int(type.lowest)), -rise)
    if high_rise > 0:
        highest = constant(wide, int(type.highest) - high_rise * last)
        yield _Margin(gang.binary("sub", highest, high), high_rise)


def comparisons_of_runs(gang: Gang) -> list[ir.Op]:
    """Those that choose the unmasked copy, or none if the kernel's gangs cannot form runs."""
    kernel = gang.kernel
    if not kernel.body or kernel.cube_dim % gang.width:
        return []
    *test, branch = kernel.body
    if branch.opcode is not opcodes.IF or gang.is_vector(branch.operands[0]):
        return []
    if not all(op.opcode.is_pure or op.opcode is opcodes.ALL_BELOW for op in test):
        return []
    by_unit, by_cube = (strides_along(x, test) for x in (opcodes.UNIT_POS, opcodes.CUBE_POS))

    def grows_evenly(value: ir.Value) -> bool:
        stride = gang.strides.of(value)
        steps = by_unit.get(value, 0), by_cube.get(value, 0)
        return stride is not None and steps == (stride, stride * kernel.cube_dim)

    # A condition that grows evenly is the same for all gangs, and ends no run.
    comparisons = [x.op for x in _conjuncts(branch.operands[0]) if x.op and not grows_evenly(x)]
    are_even = all(
        op.opcode is opcodes.ALL_BELOW and all(map(grows_evenly, op.operands)) for op in comparisons
    )
    return comparisons if are_even else []


def _conjuncts(condition: ir.Value) -> list[ir.Value]:
    if (op := condition.op) and op.opcode is opcodes.AND:
        return [each for operand in op.operands for each in _conjuncts(operand)]
    return [condition]


def emit_in_runs(
    gang: Gang, comparisons: list[ir.Op], control: Control, phases: Phases, row: Row
) -> None:
    """Emits the kernel's body. A run ends by moving the loops around it to its last gang.

    That needs each gang to reach the copy's end. It does, since the copy has no barrier, and a
    `return` only leaves a block inside it.
    """
    *test, branch = gang.kernel.body
    masked, step = map(gang.label, ("masked", "step"))

    def test_at(cube: Operand, number: Operand) -> None:
        gang.positions[opcodes.CUBE_POS, 0] = cube
        gang.positions[opcodes.UNIT_POS, 0] = gang.binary("mul", number, gang.width)
        control.region(test)

    start = gang.load(I64, row.cube), gang.load(I64, phases.number)
    test_at(*start)
    gang.proceed_if(gang.held(branch.operands[0]), masked)
    first = gang.binary("add", gang.binary("mul", start[0], gang.count), start[1])
    end = gang.binary("mul", row.stop, gang.count)
    for size, loss in (x for op in comparisons for x in _margins(gang, op) if x.loss > 0):
        size = gang.intrinsic("umin", size, constant(size.type, _WIDEST_MARGIN))
        more = gang.binary("udiv", gang.convert("trunc", size, I64), loss * gang.width)
        end = gang.intrinsic("umin", end, gang.binary("add", gang.binary("add", first, more), 1))
    gang.store(first, slot := gang.slot(I64))

    gang.enter(step)
    current = gang.load(I64, slot)
    cube, number = (gang.binary(part, current, gang.count) for part in ("udiv", "urem"))
    test_at(cube, number)
    control.side(branch, 0)
    gang.store(following := gang.binary("add", current, 1), slot)
    gang.proceed_if(gang.binary("icmp eq", following, end), step)
    gang.store(cube, row.cube)
    gang.store(number, phases.number)
    gang.jump(phases.finished)

    gang.begin(masked)
    test_at(*start)
    control.side(branch, 1)
