"""Positions, records and plane operations."""

import math
import sys

import numpy as np

from cubelet import ir
from cubelet.backends.sim.state import Strand, handles
from cubelet.ir import opcodes
from cubelet.ir.semantics import Array
from cubelet.runtime import records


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


@handles(opcodes.WAIT_FOR_EARLIER_KERNEL, opcodes.START_NEXT_KERNEL)
def _order_kernels(strand: Strand, op: ir.Op, mask: Array) -> None:
    """Simulated launches never overlap."""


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
    lines = (site.render([x[lane] for x in operands], op.location) for lane in np.flatnonzero(mask))
    if site.kind == "print":
        sys.stdout.write("".join(text for text, _ in lines))
    elif mask.any() and not launch.faults.first:
        launch.faults.first = records.fault(launch.kernel.name, *next(lines))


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
