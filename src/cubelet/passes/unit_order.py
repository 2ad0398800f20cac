"""Deals out the units of `over((x, y, z))` so that neighbouring lanes touch neighbouring elements.

Those units are independent, so any order will do, unless the kernel asks which cube it is in.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.lang import maths, topology
from cubelet.lang.tracing import Trace
from cubelet.lang.values import Value
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.lane_strides import LaneStrides
from cubelet.passes.rewriting import rewrite

ROW_UNITS = 32  # of a cube that is part of a row
_NEAR = 4  # elements between the accesses of two lanes
_STEPS = 8  # that a loop is taken to make
_PLACES = opcodes.UNIT_POS, opcodes.CUBE_POS, opcodes.CUBE_COUNT
_ACCESSES = opcodes.LOAD, opcodes.STORE, opcodes.ATOMIC, opcodes.ATOMIC_LOAD


def order_units(kernel: ir.Kernel, trace: Trace) -> None:
    extents, target = trace.extents or (), kernel.target
    if len(extents) < 2 or not kernel.is_independent or target.is_simulated:
        return
    if not _may_reorder(kernel, trace.positions):
        return
    axes = range(len(extents))
    costs = [_cost_along(0, kernel, trace)]
    costs += [_cost_along(axis, kernel, trace) if costs[0] else 0 for axis in axes[1:]]
    order = sorted(axes, key=costs.__getitem__)
    sides = [extents[axis] for axis in order]
    if costs[0] and not order[0]:  # as in a transpose, which gains from cubes that are blocks
        return
    if target.vector_bytes:  # whose prefetchers want whole rows, one after another
        kernel.row_extents = tuple(sides)
        _place(kernel, trace, trace.positions, order, _in_rows)
    elif order[0]:
        _place(kernel, trace, trace.positions, order, lambda: _unravelled(sides))


def _in_rows() -> list[Any]:
    """The back end counts the cubes anew, from `row_extents`."""
    x, y, z = (topology.read(opcodes.CUBE_POS, axis=axis) for axis in range(3))
    return [x * ROW_UNITS + topology.read(opcodes.UNIT_POS), y, z]


def _unravelled(sides: Sequence[ir.Value]) -> list[Any]:
    """The units that are left over go past the end of the last axis."""
    rest, places = topology.CUBE_POS * topology.CUBE_DIM + topology.UNIT_POS, []
    for side in sides[:-1]:
        rest, place = divmod(rest, maths.maximum(Value.of(side), 1))
        places.append(place)
    return [*places, rest]


def _place(
    kernel: ir.Kernel,
    trace: Trace,
    positions: Mapping[ir.Value, int],
    order: Sequence[int],
    build: Callable[[], list[Any]],
) -> None:
    """Replaces the `positions` by what `build` gives for the axes in that order."""
    opening = ir.Builder([])
    with replace(trace, builder=opening).active():
        places = dict(zip(order, build(), strict=False))

    def rule(op: ir.Op, _: ir.Builder) -> list[ir.Value] | None:
        is_position = len(op.results) == 1 and op.result in positions
        return [places[positions[op.result]].ir] if is_position else None

    rewrite(kernel, rule)
    kernel.body[:0] = opening.region


def _copy(kernel: ir.Kernel, positions: Mapping[ir.Value, int]) -> tuple[ir.Kernel, Any]:
    cloner = Cloner()
    copy = replace(kernel, body=cloner.region(kernel.body))
    return copy, {cloner.values[x]: axis for x, axis in positions.items() if x in cloner.values}


def _may_reorder(kernel: ir.Kernel, positions: Mapping[ir.Value, int]) -> bool:
    """Printed lines keep their order too."""
    copy, copied = _copy(kernel, positions)
    for value in copied:
        value.op.opcode, value.op.operands = opcodes.LANE, []
    remove_dead_code(copy)
    return not any(
        op.opcode in _PLACES
        or (op.opcode is opcodes.REPORT and op.attributes["site"].kind == "print")
        for op in ir.walk(copy.body)
    )


def _cost_along(axis: int, kernel: ir.Kernel, trace: Trace) -> int:
    """How many accesses would gather or scatter, if lanes ran along that axis."""
    copy, positions = _copy(kernel, trace.positions)
    order = sorted(range(3), key=lambda other: other != axis)
    _place(copy, trace, positions, order, _in_rows)
    strides = LaneStrides(copy, ROW_UNITS)

    def cost(op: ir.Op) -> int:
        if op.opcode in _ACCESSES and op.buffer.space is ir.Space.GLOBAL:
            stride = strides.of(op.operands[0])
            return stride is None or abs(stride) > _NEAR * max(
                len(op.results), len(op.operands) - 2
            )
        inside = sum(cost(each) for region in op.regions for each in region)
        return inside * (_STEPS if op.opcode is opcodes.LOOP else 1)

    return sum(map(cost, copy.body))
