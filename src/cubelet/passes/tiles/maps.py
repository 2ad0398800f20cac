"""Applies a map's function to each element of a unit's share."""

import itertools
from functools import partial

from cubelet import ir
from cubelet.ir.cloning import Cloner
from cubelet.ir.layouts import Layout
from cubelet.lang import tracing
from cubelet.lang.dtypes import f32
from cubelet.lang.values import DType, Value
from cubelet.passes.rewriting import inline
from cubelet.passes.tiles import shared_divisors, shares
from cubelet.passes.tiles.control import all_of, computed_if
from cubelet.passes.tiles.graph import scalars_of
from cubelet.passes.tiles.shares import Cell, Share
from cubelet.passes.tiles.team import Team
from cubelet.polyfills import floats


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
    function, index = op.attributes["function"], DType.of(kernel.index_type)
    divisions, along, width = shared_divisors.find(op, layout, team.target, kernel.fast_math)
    is_wanted = not runs_once(op) or team.is_first_holder(layout)

    def arguments(cell: Cell) -> list[Value]:
        elements = [
            source[[0 if axis is None else cell.registers[axis] for axis in axes]]
            for source, axes in zip(sources, op.attributes["axes"], strict=True)
        ]
        return [*map(index, cell.coordinates), *elements, *map(Value.of, scalars_of(op.operands))]

    for first in team.cells(layout, along, width):
        cells = [first, *(first.moved(along, lane) for lane in range(1, width))]
        is_within = shares.is_within(layout, op.attributes["extents"], first.coordinates)
        values = computed_if(
            all_of(is_wanted, is_within),
            partial(_call_in_step, kernel, function, list(map(arguments, cells)), divisions),
            [result.dtype(0) for result in results] * width,
        )
        for (cell, result), value in zip(itertools.product(cells, results), values, strict=True):
            result[cell.registers] = value


def _call_in_step(
    kernel: ir.Kernel, function: ir.Function, calls: list[list[Value]], divisions: frozenset[ir.Op]
) -> list[Value]:
    """The calls take each operation in turn. Gives the first one's results, then the next one's."""
    builder, cloners = tracing.current().builder, [Cloner() for _ in calls]
    for cloner, arguments in zip(cloners, calls, strict=True):
        cloner.values |= zip(function.params, (x.ir for x in arguments), strict=True)
    for op in function.body:
        if op not in divisions:
            builder.region += [cloner.op(op) for cloner in cloners]
            continue
        dividends = [f32(Value.of(cloner.values[op.operands[0]])) for cloner in cloners]
        divisor = f32(Value.of(cloners[0].values[op.operands[1]]))
        quotients = inline(kernel, builder, floats.quotients, dividends, divisor)
        for cloner, quotient in zip(cloners, quotients, strict=True):
            cloner.values[op.result] = builder.cast(quotient.ir, op.result.type)
    return [Value.of(cloner.values.get(x, x)) for cloner in cloners for x in function.results]
