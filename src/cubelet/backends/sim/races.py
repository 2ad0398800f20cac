"""Finds data races, and reads of shared memory that is unset or still being written.

Beside each element are records of its last write and of two of its readers. A record is a unit's
number in the launch, and the time of the access. Each operation that touches memory is one tick.
"""

from __future__ import annotations

import enum
from typing import NamedTuple, Protocol

import numpy as np

from cubelet import ir
from cubelet.backends.sim.faults import Faults
from cubelet.backends.sim.happens_before import LockstepOrdering, PlaneOrdering
from cubelet.ir import opcodes
from cubelet.ir.semantics import Array

_PAGE_BITS = 10
_WRITE, _READ, _OTHER_READ = range(3)
_TIME_MASK = (1 << 32) - 1
# These reach shared memory by a path of their own (the async proxy), which barriers do not order.
_BEYOND_BARRIERS = opcodes.BOX_LOAD, opcodes.BOX_STORE, opcodes.GROUP_MMA


class AccessKind(enum.IntEnum):
    PLAIN = 0
    ATOMIC = 1
    IN_FLIGHT = 2  # asynchronous, and not yet waited for
    SETTLED = 3  # a write that every unit may rely on


class Accessor(Protocol):
    """What the checker needs of the strand that makes an access."""

    numbers: Array  # of each lane's unit, in the launch
    ordering: LockstepOrdering | PlaneOrdering


class Access(NamedTuple):
    """Elements of one memory, and the lane of the strand that touches each."""

    shadow: Shadow
    cells: Array
    lanes: Array
    buffer: ir.Buffer | None = None


class Shadow:
    """The records of one memory. Only the pages that are touched take space."""

    def __init__(self, cell_count: int, space: ir.Space) -> None:
        self.space = space
        self._pages = np.zeros((cell_count >> _PAGE_BITS) + 1, np.int64)
        self._used = 1
        self.records = np.zeros((3, 2 << _PAGE_BITS), np.int64)

    def places(self, cells: Array) -> Array:
        pages = cells >> _PAGE_BITS
        if not (slots := self._pages[pages]).all():
            new = np.unique(pages[slots == 0])
            self._pages[new] = np.arange(self._used, self._used + len(new))
            self._used += len(new)
            if self._used << _PAGE_BITS > self.records.shape[1]:
                self.records = np.pad(self.records, ((0, 0), (0, self._used << _PAGE_BITS)))
            slots = self._pages[pages]
        return np.asarray(slots << _PAGE_BITS | cells & (1 << _PAGE_BITS) - 1)


class Checker:
    def __init__(self, kernel: ir.Kernel, faults: Faults) -> None:
        self._cube_dim, self._faults = kernel.cube_dim, faults
        sizes = [buffer.bytes for buffer in kernel.shared_offsets]
        self._reuses_shared_memory = sum(sizes) > kernel.shared_bytes
        self._history: list[tuple[ir.Op, ir.Buffer | None, bool]] = []  # with whether it wrote
        self._kinds = np.zeros(1024, np.int8)
        # Between cubes, an access is ordered if its cube then released and the other acquired.
        self._released: dict[int, int] = {}
        self._acquired: dict[int, int] = {}
        self._fenced: dict[int, int] = {}  # when each unit last called `fence_async`

    @property
    def now(self) -> int:
        """Later than every access so far, and no later than the next."""
        return len(self._history) + 1

    def release(self, cubes: Array) -> None:
        self._released |= dict.fromkeys(np.unique(cubes).tolist(), self.now)

    def acquire(self, cubes: Array) -> None:
        self._acquired |= dict.fromkeys(np.unique(cubes).tolist(), self.now)

    def fence(self, units: Array) -> None:
        self._fenced |= dict.fromkeys(units.tolist(), self.now)

    def read(
        self, strand: Accessor, op: ir.Op, access: Access, kind: AccessKind = AccessKind.PLAIN
    ) -> Array:
        """Returns the new records."""
        places, mine = self._begin(strand, op, access, kind, writes=False)
        records = access.shadow.records
        self._require_set(strand, op, access, records[_WRITE, places])
        self._require_ordered(strand, op, access, records[_WRITE, places], mine)
        previous = records[_READ, places]
        is_kept = (previous != 0) & (previous >> 32 != mine >> 32)
        records[_OTHER_READ, places[is_kept]] = previous[is_kept]
        records[_READ, places] = mine
        is_displaced = records[_READ, places] != mine
        records[_OTHER_READ, places[is_displaced]] = mine[is_displaced]
        return mine

    def write(
        self,
        strand: Accessor,
        op: ir.Op,
        access: Access,
        kind: AccessKind = AccessKind.PLAIN,
        bits: tuple[Array, Array, Array] | None = None,
    ) -> Array:
        """`bits` is what each element held, was given, and holds. Equal writes do not race."""
        places, mine = self._begin(strand, op, access, kind, writes=True)
        records = access.shadow.records
        earlier = records[_WRITE, places]
        if kind is AccessKind.ATOMIC and op.attributes["kind"] != "exchange":
            self._require_set(strand, op, access, earlier)
        if bits:
            is_in_flight = self._kinds[earlier & _TIME_MASK] == AccessKind.IN_FLIGHT
            earlier = np.where((bits[0] == bits[1]) & ~is_in_flight, 0, earlier)
        for rivals in (earlier, records[_READ, places], records[_OTHER_READ, places]):
            self._require_ordered(strand, op, access, rivals, mine)
        records[_WRITE, places] = mine
        if bits:
            winners = np.where(bits[1] == bits[2], 0, records[_WRITE, places])
            self._require_ordered(strand, op, access, winners, mine)
        return mine

    def settle(
        self, op: ir.Op, access: Access, started: Array, kind: AccessKind = AccessKind.PLAIN
    ) -> None:
        """An asynchronous access has been waited for, so it counts as having happened now."""
        _, buffer, writes = self._history[int(started[0] & _TIME_MASK) - 1]
        finished = started & ~_TIME_MASK | self._tick(op, buffer, kind, writes)
        places, records = access.shadow.places(access.cells), access.shadow.records
        for row in [_WRITE] if writes else [_READ, _OTHER_READ]:
            is_mine = records[row, places] == started
            records[row, places[is_mine]] = finished[is_mine]

    def _tick(self, op: ir.Op, buffer: ir.Buffer | None, kind: AccessKind, writes: bool) -> int:
        self._history.append((op, buffer, writes))
        if len(self._history) == len(self._kinds):
            self._kinds = np.pad(self._kinds, (0, len(self._kinds)))
        self._kinds[len(self._history)] = kind
        return len(self._history)

    def _begin(
        self, strand: Accessor, op: ir.Op, access: Access, kind: AccessKind, writes: bool
    ) -> tuple[Array, Array]:
        time = self._tick(op, access.buffer, kind, writes)
        return access.shadow.places(access.cells), strand.numbers[access.lanes] << 32 | time

    def _require_set(self, strand: Accessor, op: ir.Op, access: Access, written: Array) -> None:
        if access.shadow.space is not ir.Space.SHARED:
            return
        is_unset = written == 0
        if self._reuses_shared_memory:  # another buffer's contents do not count
            for time in np.unique(written[~is_unset] & _TIME_MASK).tolist():
                owner = self._history[time - 1][1]
                if access.buffer and owner not in (None, access.buffer):
                    is_unset |= written & _TIME_MASK == time
        if is_unset.any():
            unit = self._unit(strand.numbers[access.lanes[is_unset.argmax()]])
            self._faults.note(
                f"{unit} reads an unset element of {_name(access)}; write it first, with a barrier "
                "after another unit's write, or allocate it with fill=",
                op,
            )

    def _require_ordered(
        self, strand: Accessor, op: ir.Op, access: Access, theirs: Array, mine: Array
    ) -> None:
        if self._faults.first or not theirs.any():
            return
        units, times = theirs >> 32, theirs & _TIME_MASK
        kinds = self._kinds[times]
        is_safe = (times == 0) | (units == mine >> 32) | (kinds == AccessKind.SETTLED)
        if self._kinds[len(self._history)] == AccessKind.ATOMIC:
            is_safe |= kinds == AccessKind.ATOMIC
        if not is_safe.all():
            is_safe |= times < strand.ordering.horizon(access.shadow.space, access.lanes, units)
        cube_dim = self._cube_dim
        for n in np.flatnonzero(~is_safe | (kinds == AccessKind.IN_FLIGHT)).tolist():
            released = self._released.get(int(units[n]) // cube_dim, 0)
            acquired = self._acquired.get(int(mine[n] >> 32) // cube_dim, 0)
            if kinds[n] == AccessKind.IN_FLIGHT or times[n] >= min(released, acquired):
                self._report(op, access, int(theirs[n]), int(mine[n]))
                return
        if op.opcode in _BEYOND_BARRIERS:
            self._require_fenced(
                op, access, theirs[(times > 0) & (kinds != AccessKind.SETTLED)], mine
            )

    def _require_fenced(self, op: ir.Op, access: Access, theirs: Array, mine: Array) -> None:
        """The fence may be that of the unit that made the earlier access, or that of this one."""
        own_fence = self._fenced.get(int(mine[0] >> 32), 0)
        for record in np.unique(theirs).tolist():
            unit, time = record >> 32, record & _TIME_MASK
            other, _, they_wrote = self._history[time - 1]
            is_fenced = time < max(own_fence, self._fenced.get(unit, 0))
            if not is_fenced and other.opcode not in _BEYOND_BARRIERS:
                line = f" at line {other.location.line}" if other.location else ""
                self._faults.note(
                    f"this `{op.opcode.name}` may overtake what {self._unit(unit)} "
                    f"{'writes to' if they_wrote else 'reads from'} {_name(access)}{line}. "
                    "Call fence_async() after that access, and before the barrier",
                    op,
                )
                return

    def _report(self, op: ir.Op, access: Access, theirs: int, mine: int) -> None:
        other, _, they_wrote = self._history[(theirs & _TIME_MASK) - 1]
        where = f"\n{other.location.traceback()}\nand here:" if other.location else ""
        lines = [f"at line {x.location.line}" if x.location else "" for x in (op, other)]
        this = f"{self._unit(mine >> 32)} {'writes' if self._history[-1][2] else 'reads'}"
        this += f" an element of {_name(access)} {lines[0]}"
        cube_dim = self._cube_dim
        if self._kinds[theirs & _TIME_MASK] == AccessKind.IN_FLIGHT:
            that = f"the asynchronous `{other.opcode.name}` {lines[1]}"
            self._faults.note(f"{this} before the wait for {that}. It starts here:{where}", op)
            return
        barrier = (
            "cl.sync_cube()" if access.shadow.space is ir.Space.SHARED else "cl.sync_storage()"
        )
        is_one_cube = (mine >> 32) // cube_dim == (theirs >> 32) // cube_dim
        advice = f"Put {barrier} between them" if is_one_cube else "No barrier spans two cubes"
        that = f"{self._unit(theirs >> 32)} {'writes' if they_wrote else 'reads'} {lines[1]}"
        self._faults.note(
            f"data race: {this}, which {that}. {advice}; or use atomics. It is here:{where}", op
        )

    def _unit(self, number: int) -> str:
        cube, unit = divmod(int(number), self._cube_dim)
        return f"unit {unit} of cube {cube}"


def _name(access: Access) -> str:
    name = f" `{access.buffer.name}`" if access.buffer and access.buffer.name else ""
    return f"{access.shadow.space.value} memory{name}"
