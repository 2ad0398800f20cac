"""Barriers that count units, and transaction barriers, which count arrivals and bytes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.backends.sim.happens_before import LockstepOrdering
from cubelet.backends.sim.state import Cubes, Rendezvous, Steps, Strand, Wait, handles
from cubelet.ir import opcodes
from cubelet.ir.semantics import Array


@handles(opcodes.FENCE_BARRIER_INIT)
@handles(opcodes.PREFETCH, opcodes.PREFETCH_MAP, opcodes.SET_REGISTERS, opcodes.MMA_FENCE)
def _nothing(strand: Strand, op: ir.Op, mask: Array) -> None:
    pass


@handles(opcodes.FENCE_ASYNC)
def _fence_async(strand: Strand, op: ir.Op, mask: Array) -> None:
    strand.launch.checker.fence(strand.numbers[mask])


@handles(opcodes.SYNC_PLANE)
def _sync_plane(strand: Strand, op: ir.Op, mask: Array) -> None:
    strand.ordering.sync_plane(mask, strand.launch.checker.now)


def _arrive_at(strand: Strand, key: object, needed: int) -> Rendezvous:
    meeting = strand.cubes.rendezvous.setdefault(key, Rendezvous())
    meeting.arrived += len(strand.lanes)
    meeting.clock = np.maximum(meeting.clock, strand.ordering.published(strand.launch.checker.now))
    if meeting.arrived >= needed:
        meeting.is_open = True
        del strand.cubes.rendezvous[key]
    return meeting


def _meet(strand: Strand, op: ir.Op, key: object, needed: int) -> Steps:
    meeting = _arrive_at(strand, key, needed)
    yield Wait(op, lambda: meeting.is_open)
    if op.opcode is not opcodes.MEET_CLUSTER:
        strand.ordering.learn(meeting.clock)


@handles(opcodes.SYNC_CUBE, opcodes.SYNC_STORAGE)
def _sync_cube(strand: Strand, op: ir.Op, mask: Array) -> Steps:
    if isinstance(strand.ordering, LockstepOrdering):
        strand.ordering.sync_cube(
            mask, strand.launch.checker.now, op.opcode is opcodes.SYNC_STORAGE
        )
    else:
        yield from _meet(strand, op, (int(strand.cube[0]), 0), strand.launch.kernel.cube_dim)


@handles(opcodes.SYNC_CLUSTER, opcodes.MEET_CLUSTER)
def _sync_cluster(strand: Strand, op: ir.Op, mask: Array) -> Steps:
    kernel = strand.launch.kernel
    yield from _meet(
        strand,
        op,
        ("cluster", int(strand.cube[0]) // kernel.cluster_dim),
        kernel.cube_dim * kernel.cluster_dim,
    )


@handles(opcodes.NAMED_SYNC, opcodes.NAMED_ARRIVE)
def _named_barrier(strand: Strand, op: ir.Op, mask: Array) -> Steps:
    numbers = set(strand.operands(op)[0].tolist())
    if len(numbers) > 1 or not 1 <= min(numbers) <= 15:
        message = f"a plane must name one barrier from 1 to 15, not {sorted(numbers)}"
        raise strand.launch.error(message, op)
    key = int(strand.cube[0]), *numbers
    if op.opcode is opcodes.NAMED_SYNC:
        yield from _meet(strand, op, key, op.attributes["units"])
    else:
        _arrive_at(strand, key, op.attributes["units"])


@dataclass
class TransactionBarrier:
    arrivals: int
    pending_arrivals: int
    pending_bytes: int = 0
    phase: int = 0
    gathered: Any = 0  # what arrivals pass on
    passed_on: Any = 0  # that, as of the last phase to end

    def update(self, arrivals: int, byte_count: int) -> None:
        self.pending_arrivals -= arrivals
        self.pending_bytes += byte_count
        if self.pending_arrivals == self.pending_bytes == 0:
            self.pending_arrivals, self.phase = self.arrivals, self.phase + 1
            self.passed_on = self.gathered


def barrier_at(cubes: Cubes, cube: int, address: int, op: ir.Op) -> TransactionBarrier:
    if not 0 <= cube < len(cubes.positions):
        raise cubes.launch.error(f"the cluster has no cube {cube}", op)
    if cube in cubes.finished:
        message = f"cube {cubes.positions[cube]} has ended, yet one of its barriers is signalled"
        raise cubes.launch.error(message, op)
    if (cube, address) not in cubes.barriers:
        raise cubes.launch.error("this barrier is used before its init()", op)
    barrier: TransactionBarrier = cubes.barriers[cube, address]
    return barrier


@handles(opcodes.BARRIER_INIT)
def _init(strand: Strand, op: ir.Op, mask: Array) -> None:
    for lane, (address, arrivals) in strand.active_operands(op, mask):
        if not 0 < arrivals < 2**20:
            raise strand.launch.error(f"a barrier cannot count {arrivals} arrivals", op)
        strand.cubes.barriers[int(strand.cube[lane]), address] = TransactionBarrier(
            arrivals, arrivals
        )


@handles(opcodes.BARRIER_ARRIVE, opcodes.BARRIER_EXPECT, opcodes.BARRIER_ARRIVE_AT)
def _arrive(strand: Strand, op: ir.Op, mask: Array) -> None:
    for lane, (address, *extra) in strand.active_operands(op, mask):
        cube = extra[0] if op.opcode is opcodes.BARRIER_ARRIVE_AT else int(strand.cube[lane])
        barrier = barrier_at(strand.cubes, cube, address, op)
        if barrier.pending_arrivals == 0:
            raise strand.launch.error("this barrier gets more arrivals than a phase counts", op)
        published = strand.ordering.published(strand.launch.checker.now)
        barrier.gathered = np.maximum(barrier.gathered, published)
        barrier.update(1, extra[0] if op.opcode is opcodes.BARRIER_EXPECT else 0)


@handles(opcodes.BARRIER_WAIT)
def _wait(strand: Strand, op: ir.Op, mask: Array) -> Steps:
    addresses, parities = (strand.per_lane(values)[mask].tolist() for values in strand.operands(op))
    awaited = [
        (barrier_at(strand.cubes, int(strand.cube[0]), address, op), parity % 2)
        for address, parity in set(zip(addresses, parities, strict=True))
    ]
    wait = Wait(op, lambda: all(barrier.phase % 2 != parity for barrier, parity in awaited))
    if not wait.is_over():
        yield wait
    for barrier, _ in awaited:
        strand.ordering.learn(barrier.passed_on)
