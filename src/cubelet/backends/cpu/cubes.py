"""The loops over the range of cubes that a thread has taken."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple

from cubelet.backends.cpu.assembly import I64, Operand, constant
from cubelet.backends.cpu.gang import Gang
from cubelet.ir import opcodes

FIRST, END = Operand(I64, "%first"), Operand(I64, "%end")


class Row(NamedTuple):
    """The cubes along x that are left for this thread."""

    cube: Operand  # the slot of the present one
    stop: Operand


@contextmanager
def each_cube(gang: Gang, counts: list[Operand]) -> Iterator[Row]:
    """A row has a loop of its own, out of which LLVM lifts all that follows only y and z."""
    first, end = FIRST, END
    if gang.kernel.row_extents:
        counts, first, end = _counted_in_rows(gang, counts)
    next_row, next_cube, done = map(gang.label, ("row", "cube", "done"))
    gang.proceed_if(gang.binary("icmp ult", first, end), done)

    # Positions step like an odometer, which is cheaper than dividing for each row.
    remaining, slots = gang.slot(I64), [gang.slot(I64) for _ in counts]
    gang.store(gang.binary("sub", end, first), remaining)
    for slot, count in zip(slots, counts, strict=True):
        gang.store(gang.binary("urem", first, count), slot)
        first = gang.binary("udiv", first, count)
    gang.enter(next_row)
    start, y, z = (gang.load(I64, slot) for slot in slots)
    reach = gang.binary("add", start, gang.load(I64, remaining))
    stop = gang.intrinsic("umin", reach, counts[0])

    gang.enter(next_cube)
    x = gang.load(I64, slots[0])
    for axis, position in enumerate((x, y, z)):
        gang.positions[opcodes.CUBE_POS, axis] = position
        gang.positions[opcodes.CUBE_COUNT, axis] = counts[axis]
    yield Row(slots[0], stop)
    gang.store(following := gang.binary("add", gang.load(I64, slots[0]), 1), slots[0])
    gang.proceed_if(gang.binary("icmp eq", following, stop), next_cube)

    below, zero = gang.binary("add", y, 1), constant(I64, 0)
    wraps = gang.binary("icmp eq", below, counts[1])
    stepped = (
        zero,
        gang.select(wraps, zero, below),
        gang.binary("add", z, gang.convert("zext", wraps, I64)),
    )
    for position, slot in zip(stepped, slots, strict=True):
        gang.store(position, slot)
    gang.store(left := gang.binary("sub", reach, stop), remaining)
    gang.branch(gang.binary("icmp eq", left, 0), done, next_row)
    gang.begin(done)


def _counted_in_rows(gang: Gang, launched: list[Operand]) -> tuple[list[Operand], Operand, Operand]:
    """The counts of cubes that are parts of rows, and the range that stands for this thread's."""
    side, *others = (gang.convert("zext", gang.held(x), I64) for x in gang.kernel.row_extents)

    def pieces(whole: Operand, size: Operand) -> Operand:
        return gang.binary("add", gang.binary("udiv", gang.binary("sub", whole, 1), size), 1)

    counts = [pieces(side, constant(I64, gang.kernel.cube_dim)), *others, constant(I64, 1)][:3]
    total, before = (reduce(partial(gang.binary, "mul"), x) for x in (counts, launched))
    first, end = (gang.binary("mul", x, pieces(total, before)) for x in (FIRST, END))
    return counts, first, gang.intrinsic("umin", end, total)
