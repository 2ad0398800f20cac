"""Lets each launched cube do the work of many, if they all load the same, as a norm's weights.

The load then comes before a loop over the cubes, so its gradient is summed in registers, and only a
few cubes add theirs to memory.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.nodes import written
from cubelet.lang import maths, topology, tracing
from cubelet.lang.dtypes import index
from cubelet.lang.tensors import Tensor, unravelled
from cubelet.lang.values import Value, resolved
from cubelet.passes.dead_code import needed_by
from cubelet.passes.gradients import building
from cubelet.passes.gradients.activity import LOADS
from cubelet.passes.gradients.program import ForwardProgram

_MOST_ELEMENTS = 1 << 15  # of the sums that wait in registers
# A multiprocessor holds so many units, which have so much of the largest tile between them.
RESIDENT_UNITS, _HELD_ELEMENTS = 512, 8192
_MOST_CUBES, _CUBES_OF_A_THREAD = 16, 4  # on a GPU's multiprocessor, and on a CPU's


def common_ops(program: ForwardProgram) -> list[ir.Op]:
    """The loads with gradients that every cube makes alike, and what they need. It may be none."""
    own: set[ir.Value] = set()
    common = []
    for op in program.body:
        if op.opcode is opcodes.CUBE_POS or op.regions or written([op]) or own & {*op.operands}:
            own.update(op.results)
        else:
            common.append(op)
    loads = [op for op in common if op.opcode in LOADS and op.buffer in program.gradients]
    if sum(math.prod(op.results[0].shape) for op in loads) > _MOST_ELEMENTS:
        return []
    needed = needed_by(common, loads)
    return [op for op in common if op in needed]


def cubes_per_multiprocessor(program: ForwardProgram, target: ir.Target) -> int:
    """Enough to fill it. Each more costs a share of the common gradients."""
    if target.vector_bytes or target.is_simulated:
        return _CUBES_OF_A_THREAD
    held = 1 << (_largest_tile(program) - 1).bit_length()
    return min(max(_HELD_ELEMENTS // held, 1), _MOST_CUBES)


def _largest_tile(program: ForwardProgram) -> int:
    return max(math.prod(x.shape) for op in program.ops for x in op.results)


def is_streaming(program: ForwardProgram) -> bool:
    """Whether memory sets its pace, and it has registers to spare."""
    multiplies = any(op.opcode is opcodes.TILE_PRODUCT for op in program.ops)
    return not multiplies and _largest_tile(program) <= _HELD_ELEMENTS


def load_a_step_ahead(body: ir.Region) -> None:
    changed = written(body)
    for loop in (op for op in body if op.opcode is opcodes.LOOP):
        for op in loop.regions[0]:
            if op.opcode is opcodes.TILE_LOAD and op.buffer not in changed:
                op.attributes = op.attributes | {"runs_ahead": True}


def looped_over_cubes(
    program: ForwardProgram, counts: Sequence[Any], shares: Mapping[str, Tensor]
) -> ir.Region:
    """A count of None is 1, which saves a division at each step."""
    common, body, builder = common_ops(program), ir.Region(), tracing.current().builder
    reads = [op for op in program.body if op.opcode in (opcodes.CUBE_POS, opcodes.CUBE_COUNT)]
    long_axes = [axis for axis in (2, 1, 0) if counts[axis] is not None]
    counts = [index(1 if count is None else count) for count in counts]
    answers = {
        op.result: counts[op.attributes["axis"]].ir
        for op in ir.walk(program.body)
        if op.opcode is opcodes.CUBE_COUNT
    }
    building.substitute(program.body, answers)

    def cube(step: ir.Value, _: list[ir.Value]) -> list[ir.Value]:
        digits = unravelled(first + Value.of(step) * launched, tuple(counts[n] for n in long_axes))
        position = (dict(zip(long_axes, digits, strict=True)).get(n, index(0)) for n in range(3))
        rest = [op for op in program.body if op not in common and op not in reads]
        building.substitute(
            rest, {x: y.ir for x, y in zip(program.positions, position, strict=True)}
        )
        builder.region += rest
        return []

    for buffer in (x for x in program.gradients if x.name in shares):
        with tracing.may_wrap():
            share = shares[buffer.name]
            offset = resolved(topology.CUBE_POS_X) * share.strides[0]
        program.gradients[buffer] = Tensor(share.buffer, share.shape[1:], share.strides[1:], offset)
    with builder.inside(body):
        body += (op for op in common if op not in reads)
        first, launched = resolved(topology.CUBE_POS_X), resolved(topology.CUBE_COUNT_X)
        building.repeat(maths.ceil_div(math.prod(counts) - first, launched).ir, [], cube)
    return body
