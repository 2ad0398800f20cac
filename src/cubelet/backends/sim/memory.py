"""Loads, stores, atomics and a unit's asynchronous copies."""

from typing import Any, NamedTuple

import numpy as np

from cubelet import ir
from cubelet.backends.sim.races import Access, AccessKind
from cubelet.backends.sim.state import SHARED_BASE, Strand, handles
from cubelet.ir import opcodes
from cubelet.ir.semantics import Array

_UPDATES: dict[str, Any] = {
    "add": np.add, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


class ElementPositions:
    """Where the active lanes' elements lie in flat `storage`: a row for each neighbour."""

    def __init__(
        self,
        strand: Strand,
        op: ir.Op,
        buffer: ir.Buffer,
        offset: Array,
        active: Array,
        count: int = 1,
    ) -> None:
        launch, size, lanes = strand.launch, buffer.element.bytes, strand.lanes[active]
        first = strand.per_lane(offset)[active].astype(np.int64) + op.attributes.get(
            "displacement", 0
        )
        offsets = first + np.arange(count)[:, None]
        self.access: Access | None = None  # if it could race
        if buffer.contents is not None:
            self.storage, self.places, address = buffer.contents, offsets, 0
        elif buffer.space is ir.Space.LOCAL:
            self.storage, address = strand.local(buffer).ravel(), 0
            self.places = offsets * len(strand.lanes) + lanes
            for mma in strand.busy.get(buffer, ()):
                start, stop = mma.attributes["registers"]
                if mma.location and ((start <= offsets) & (offsets < stop)).any():
                    message = f"before the wait for the MMA of line {mma.location.line}"
                    launch.faults.note(f"this accumulator is used {message}", op)
                    break
        elif buffer.space is ir.Space.GLOBAL:
            (self.storage, origin), address = launch.spans[buffer], launch.views[buffer].address
            self.places = offsets + origin
            if buffer in launch.shadows:
                shadow, start, cell_bytes = launch.shadows[buffer]
                cells = (address - start + offsets.ravel() * size) // cell_bytes
                self.access = Access(shadow, cells, np.tile(lanes, count), buffer)
        else:
            self.storage = strand.cubes.shared.ravel().view(buffer.element.numpy)
            address = SHARED_BASE + launch.kernel.shared_offsets[buffer]
            self.places = (strand.cube[active] * launch.shared_bytes + address) // size + offsets
            self.access = strand.cubes.access(
                strand.cube[active], address + offsets * size, lanes, buffer
            )
        if (alignment := op.attributes.get("alignment")) is not None:
            assert not ((address + first * size) % alignment).any(), "misaligned"

    def bits(self) -> Array:
        return _bits(self.storage[self.places.ravel()])


def _bits(values: Array) -> Array:
    return np.ascontiguousarray(values).view(
        f"V{values.itemsize}" if values.itemsize > 8 else f"u{values.itemsize}"
    )


def _spread(values: Array, active: Array) -> Array:
    """Lanes that are not active get zeros."""
    result = np.zeros((*values.shape[:-1], len(active)), values.dtype)
    result[..., active] = values
    return result


@handles(opcodes.LOAD)
def _load(strand: Strand, op: ir.Op, mask: Array) -> None:
    offset, is_valid = strand.operands(op)
    active = mask & is_valid
    at = ElementPositions(strand, op, op.buffer, offset, active, len(op.results))
    if at.access:
        strand.launch.checker.read(strand, op, at.access)
    strand.values.update(zip(op.results, _spread(at.storage[at.places], active), strict=True))


@handles(opcodes.STORE)
def _store(strand: Strand, op: ir.Op, mask: Array) -> None:
    offset, is_valid, *lanes = strand.operands(op)
    active = mask & is_valid
    at = ElementPositions(strand, op, op.buffer, offset, active, len(lanes))
    values, before = np.stack([strand.per_lane(lane)[active] for lane in lanes]), at.bits()
    at.storage[at.places] = values
    strand.launch.changes += 1
    if at.access:
        bits = before, _bits(values.ravel()), at.bits()
        strand.launch.checker.write(strand, op, at.access, bits=bits)


@handles(opcodes.ATOMIC, opcodes.ATOMIC_LOAD)
def _atomic(strand: Strand, op: ir.Op, mask: Array) -> None:
    offset, is_valid, *operands = strand.operands(op)
    active, checker, order = mask & is_valid, strand.launch.checker, op.attributes["order"]
    at = ElementPositions(strand, op, op.buffer, offset, active)
    cubes = strand.numbers[active] // strand.launch.kernel.cube_dim
    if at.access:
        (checker.write if operands else checker.read)(strand, op, at.access, AccessKind.ATOMIC)
    if order in ("release", "acq_rel"):
        checker.release(cubes)
    if order in ("acquire", "acq_rel"):
        checker.acquire(cubes)
    old, before = at.storage[at.places[0]], at.bits()
    if operands and active.any():
        values = [strand.per_lane(operand)[active] for operand in operands]
        old = _update_in_turn(op.attributes["kind"], at.storage, at.places[0], values)
        strand.launch.changes += bool((before != at.bits()).any())
    strand.values[op.result] = _spread(old, active)


def _update_in_turn(kind: str, storage: Array, places: Array, values: list[Array]) -> Array:
    """Lanes that meet at an element go in order. The loop is over the fewer of places and turns."""
    order, old = np.argsort(places, kind="stable"), np.empty(len(places), storage.dtype)
    distinct, starts, counts = np.unique(places[order], return_index=True, return_counts=True)
    if kind in _UPDATES and len(distinct) < counts.max():
        for place, lanes in zip(distinct, np.split(order, starts[1:]), strict=True):
            terms = np.concatenate([storage[place : place + 1], values[0][lanes]])
            totals = _UPDATES[kind].accumulate(terms, dtype=terms.dtype)
            old[lanes], storage[place] = totals[:-1], totals[-1]
        return old
    for turn in range(counts.max()):
        lanes = order[starts[counts > turn] + turn]
        old[lanes] = held = storage[places[lanes]]
        new = values[-1][lanes]
        if kind == "cas":
            new = np.where(_bits(held) == _bits(values[0][lanes]), new, held)
        storage[places[lanes]] = _UPDATES[kind](held, new) if kind in _UPDATES else new
    return old


@handles(opcodes.SHARED_ADDRESS)
def _shared_address(strand: Strand, op: ir.Op, mask: Array) -> None:
    (offset,) = strand.operands(op)
    start = SHARED_BASE + strand.launch.kernel.shared_offsets[op.buffer]
    strand.values[op.result] = (start + offset * op.buffer.element.bytes).astype(np.uint32)


@handles(opcodes.COPY)
def _copy(strand: Strand, op: ir.Op, mask: Array) -> None:
    place, is_wanted, offset, is_inside = strand.operands(op)
    active, count, checker = mask & is_wanted, op.attributes["count"], strand.launch.checker
    if not active.any():
        return
    source = ElementPositions(strand, op, op.buffers[1], offset, active & is_inside, count)
    if source.access:
        checker.read(strand, op, source.access)
    values = _spread(source.storage[source.places], active & is_inside)[:, active]
    to = ElementPositions(strand, op, op.buffers[0], place, active, count)
    assert to.access is not None
    access, started = to.access, checker.write(strand, op, to.access, AccessKind.IN_FLIGHT)
    to.storage[to.places] = values
    strand.copies.append(_Copy(op, access, started, strand.copy_batches[access.lanes].copy()))


@handles(opcodes.COPY_COMMIT)
def _commit(strand: Strand, op: ir.Op, mask: Array) -> None:
    strand.copy_batches[mask] += 1


@handles(opcodes.COPY_WAIT)
def _wait(strand: Strand, op: ir.Op, mask: Array) -> None:
    """Each lane has batches of its own."""
    oldest_pending = np.where(mask, strand.copy_batches - op.attributes["pending"], 0)
    copies, strand.copies = strand.copies, []
    for copy in copies:
        is_done = copy.batches < oldest_pending[copy.access.lanes]
        if is_done.any():
            done = copy.part(is_done)
            strand.launch.checker.settle(copy.op, done.access, done.started)
        if not is_done.all():
            strand.copies.append(copy.part(~is_done))


class _Copy(NamedTuple):
    op: ir.Op
    access: Access
    started: Array
    batches: Array

    def part(self, chosen: Array) -> "_Copy":
        access = self.access._replace(
            cells=self.access.cells[chosen], lanes=self.access.lanes[chosen]
        )
        return _Copy(self.op, access, self.started[chosen], self.batches[chosen])
