"""Applies a map's function to each element of a unit's share.

Where it divides a line of elements by one number, as a softmax does, they are computed in step.
`shared_divisors` then finds their divisions side by side.
"""

import itertools
from functools import partial
from typing import Any

from cubelet import ir
from cubelet.ir.layouts import Layout
from cubelet.lang import tracing
from cubelet.lang.values import DType, Value
from cubelet.passes.shared_divisors import LEAST_DIVISIONS, is_slow_division
from cubelet.passes.tiles import shares
from cubelet.passes.tiles.control import all_of, computed_if
from cubelet.passes.tiles.graph import scalars_of
from cubelet.passes.tiles.shares import Cell, Share
from cubelet.passes.tiles.team import Team

_MOST_IN_STEP = 8  # more would keep too many values in registers


def runs_once(op: ir.Op) -> bool:
    """Whether, of the units that hold copies of an element, only the first may compute it."""
    function = op.attributes["function"]
    return bool(function.written() or function.prints)


def apply(
    kernel: ir.Kernel,
    team: Team,
    op: ir.Op,
    layout: Layout,
    sources: list[Share],
    results: list[Share],
) -> None:
    index, scalars = DType.of(tracing.current().index_type), scalars_of(op.operands)
    along, width = _line_in_step(kernel, op, layout)
    is_wanted = not runs_once(op) or team.is_first_holder(layout)
    for cell in team.cells(layout, along, width):
        lanes = [cell, *(cell.moved(along, lane) for lane in range(1, width))]
        lines = map(partial(_read_line, lanes, along), sources, op.attributes["axes"])
        calls = [
            [*map(index, lane.coordinates), *elements, *map(Value.of, scalars)]
            for lane, *elements in zip(lanes, *lines, strict=True)
        ]
        values = computed_if(
            all_of(is_wanted, shares.is_within(layout, op.attributes["extents"], cell.coordinates)),
            partial(team.call_in_step, op.attributes["function"], calls),
            [result.dtype(0) for result in results] * width,
        )
        for (lane, result), value in zip(itertools.product(lanes, results), values, strict=True):
            result[lane.registers] = value


def _read_line(lanes: list[Cell], along: int, source: Share, axes: Any) -> list[Value]:
    """What does not vary along it is read once, so that every lane has the same value."""

    def read(lane: Cell) -> Value:
        return source[[0 if axis is None else lane.registers[axis] for axis in axes]]

    return list(map(read, lanes)) if along in axes else [read(lanes[0])] * len(lanes)


def _line_in_step(kernel: ir.Kernel, op: ir.Op, layout: Layout) -> tuple[int, int]:
    """Its axis and its width, which is 1 if the elements are better taken one by one."""
    function = op.attributes["function"]
    divisors = {x.operands[1] for x in function.body if is_slow_division(x, kernel)}
    for number, axis in enumerate(layout) if divisors and function.is_pure else ():
        width = min(axis.neighbours, _MOST_IN_STEP)
        is_whole = not (axis.neighbours % width or op.attributes["extents"][number] % width)
        if is_whole and width >= LEAST_DIVISIONS and divisors - _varying_along(op, number):
            return number, width
    return 0, 1


def _varying_along(op: ir.Op, number: int) -> set[ir.Value]:
    function, rank = op.attributes["function"], len(op.attributes["extents"])
    elements = zip(function.params[rank:], op.attributes["axes"], strict=False)
    varying = {function.params[number], *(param for param, axes in elements if number in axes)}
    for inner in function.body:
        if inner.regions or varying.intersection(inner.operands):
            varying.update(inner.results)
    return varying
