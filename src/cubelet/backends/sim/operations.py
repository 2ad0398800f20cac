"""Positions, memory, records and plane operations."""

import math
import sys

import numpy as np

from cubelet import ir
from cubelet.backends.sim.state import SHARED_BASE, Strand, handles
from cubelet.ir import opcodes
from cubelet.ir.semantics import Array


@handles(opcodes.UNIT_POS, opcodes.CUBE_POS, opcodes.CUBE_COUNT)
def _position(strand: Strand, op: ir.Op, mask: Array) -> None:
    counts, axis = strand.launch.cube_count, op.attributes.get("axis", 0)
    if op.opcode is opcodes.UNIT_POS:
        position = strand.unit
    elif op.opcode is opcodes.CUBE_COUNT:
        position = np.array([counts[axis]])
    else:
        linear = strand.cubes.positions.start + strand.cube
        position = linear // math.prod(counts[:axis]) % counts[axis]
    strand.values[op.result] = position.astype(op.result.type.numpy)


def _locate(strand: Strand, op: ir.Op, offset: Array, active: Array) -> tuple[Array, Array, int]:
    """Flat storage, the active lanes' places in it, and the distance to a neighbour."""
    buffer, launch = op.buffer, strand.launch
    offset = strand.per_lane(offset)[active].astype(np.int64) + op.attributes.get("displacement", 0)
    if buffer.contents is not None:
        return buffer.contents, offset, 1
    if buffer.space is ir.Space.LOCAL:
        lane_count = len(strand.lanes)
        return strand.local(buffer).ravel(), offset * lane_count + strand.lanes[active], lane_count
    if buffer.space is ir.Space.GLOBAL:
        (storage, origin), address = launch.spans[buffer], launch.views[buffer].address
        places = offset + origin
    else:
        storage = strand.cubes.shared.ravel().view(buffer.element.numpy)
        address = SHARED_BASE + launch.layout.offsets[buffer]
        start = strand.cube[active] * launch.shared_bytes + address
        places = start // buffer.element.bytes + offset
    if (alignment := op.attributes.get("alignment")) is not None:
        assert not ((address + offset * buffer.element.bytes) % alignment).any(), "misaligned"
    return storage, places, 1


@handles(opcodes.LOAD)
def _load(strand: Strand, op: ir.Op, mask: Array) -> None:
    offset, is_valid = strand.operands(op)
    active = mask & is_valid
    storage, places, pitch = _locate(strand, op, offset, active)
    for position, result in enumerate(op.results):
        values = np.zeros(len(active), storage.dtype)
        values[active] = storage[places + position * pitch]
        strand.values[result] = values


@handles(opcodes.STORE)
def _store(strand: Strand, op: ir.Op, mask: Array) -> None:
    offset, is_valid, *lanes = strand.operands(op)
    active = mask & is_valid
    storage, places, pitch = _locate(strand, op, offset, active)
    for position, values in enumerate(lanes):
        storage[places + position * pitch] = strand.per_lane(values)[active]


@handles(opcodes.SHARED_ADDRESS)
def _shared_address(strand: Strand, op: ir.Op, mask: Array) -> None:
    (offset,) = strand.operands(op)
    start = SHARED_BASE + strand.launch.layout.offsets[op.buffer]
    strand.values[op.result] = (start + offset * op.buffer.element.bytes).astype(np.uint32)


@handles(opcodes.CHECK_BOUNDS)
def _check_bounds(strand: Strand, op: ir.Op, mask: Array) -> None:
    operands = strand.operands(op)
    rank, is_inside = len(operands) // 2, np.ones(1, bool)
    for index, extent in zip(operands[:rank], operands[rank:], strict=True):
        is_inside = is_inside & (index >= 0) & (index < extent)
    strand.values[op.result] = is_inside
    if not is_inside.all():
        _report(strand, op, mask & ~is_inside)


@handles(opcodes.REPORT)
def _report(strand: Strand, op: ir.Op, mask: Array) -> None:
    site, launch = op.attributes["site"], strand.launch
    operands = [strand.per_lane(values) for values in strand.operands(op)]
    messages = (site.render([values[lane] for values in operands]) for lane in np.flatnonzero(mask))
    if site.kind == "print":
        sys.stdout.write("".join(messages))
    elif launch.first_fault is None and mask.any():
        launch.first_fault = launch.error(next(messages), op)


@handles(opcodes.PLANE_BROADCAST, opcodes.PLANE_SHUFFLE)
def _plane_shuffle(strand: Strand, op: ir.Op, mask: Array) -> None:
    values, source = map(strand.per_lane, strand.operands(op))
    kernel = strand.launch.kernel
    lane = strand.unit % kernel.target.plane_dim
    exists = (source >= 0) & (strand.unit - lane + source < kernel.cube_dim)
    if op.opcode is opcodes.PLANE_BROADCAST:
        if (mask & ~exists).any():
            raise strand.launch.error("the lane to read is past the end of the cube", op)
        if (mask & (source != source[strand.lanes - lane])).any():
            message = "the units of a plane ask plane_broadcast for different lanes"
            raise strand.launch.error(f"{message}; use plane_shuffle", op)
    strand.values[op.result] = values[np.where(exists, strand.lanes - lane + source, 0)]


@handles(opcodes.PLANE_BALLOT)
def _plane_ballot(strand: Strand, op: ir.Op, mask: Array) -> None:
    word = op.result.type.numpy
    lane = strand.unit % strand.launch.kernel.target.plane_dim
    bits = strand.per_lane(strand.operands(op)[0]).astype(word) << lane.astype(word)
    ballots = np.bitwise_or.reduceat(bits, np.flatnonzero(lane == 0))
    strand.values[op.result] = ballots[np.cumsum(lane == 0) - 1]
