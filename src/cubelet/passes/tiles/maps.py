"""Applies a map's function to each element of a unit's share."""

import itertools
from functools import partial

from cubelet import ir
from cubelet.ir.layouts import Layout
from cubelet.lang.values import DType, Value
from cubelet.passes.tiles import shared_divisors, shares
from cubelet.passes.tiles.control import all_of, computed_if
from cubelet.passes.tiles.graph import scalars_of
from cubelet.passes.tiles.shares import Cell, Share
from cubelet.passes.tiles.team import Team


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
    index, lanes = DType.of(kernel.index_type), shared_divisors.lanes_for(kernel, op, layout)
    is_wanted = not runs_once(op) or team.is_first_holder(layout)

    def arguments(cell: Cell) -> list[Value]:
        elements = [
            source[[0 if axis is None else cell.registers[axis] for axis in axes]]
            for source, axes in zip(sources, op.attributes["axes"], strict=True)
        ]
        return [*map(index, cell.coordinates), *elements, *map(Value.of, scalars_of(op.operands))]

    for first in team.cells(layout, lanes.along, lanes.width):
        cells = [first, *(first.moved(lanes.along, lane) for lane in range(1, lanes.width))]
        is_within = shares.is_within(layout, op.attributes["extents"], first.coordinates)
        values = computed_if(
            all_of(is_wanted, is_within),
            partial(lanes.call, kernel, op.attributes["function"], list(map(arguments, cells))),
            [result.dtype(0) for result in results] * lanes.width,
        )
        for (cell, result), value in zip(itertools.product(cells, results), values, strict=True):
            result[cell.registers] = value
