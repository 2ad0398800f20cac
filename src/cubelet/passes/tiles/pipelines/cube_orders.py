"""The order in which persistent cubes are dealt out, which no hardware scheduler evens out."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import maths
from cubelet.lang.values import Value
from cubelet.passes import dead_code

_BAND = 16  # rows of cubes
_WAVES_IN_A_SWEEP = 3  # More even out better, but their operands crowd the L2 cache.


def position(
    body: ir.Region, loads: Collection[ir.Op], number: Any, counts: list[Value], resident: Value
) -> list[Any]:
    """Of the cube with that number."""
    width, height, depth = (maths.maximum(x, 1) for x in counts)  # so they divide untested
    shares_both_ways = {(0,), (1,)} <= {_axes_followed(body, load) for load in loads}
    if not shares_both_ways and (slopes := _slopes_of_work(body)):
        x, row = _in_sweeps(number, width, height * depth, resident)
        return [width - 1 - x if slopes == {1} else x, row % height, row // height]
    z, number = divmod(number, maths.maximum(width * height, 1))
    if not shares_both_ways:
        return [number % width, number // width, z]
    # The cubes that run together then make a block, whose operands fit the L2 cache.
    _, x, y = _in_bands(number, width, height, _BAND)
    return [x, y, z]


def _in_bands(number: Any, width: Any, height: Any, rows: Any) -> tuple[Any, Any, Any]:
    """The band of so many rows, the column and the row. A band goes column by column."""
    band, number = divmod(number, rows * width)
    x, y = divmod(number, maths.minimum(height - band * rows, rows))
    return band, x, band * rows + y


def _in_sweeps(number: Any, width: Any, height: Any, resident: Any) -> tuple[Any, Any]:
    """Bands go right and left in turn, so that the cubes of a wave have about the same work.

    The last goes right, and leaves the shortest cubes for the end.
    """
    wanted = maths.clip(width * height // (_WAVES_IN_A_SWEEP * resident), 1, height)
    rows = maths.maximum(maths.ceil_div(height, wanted), 1)
    band, x, y = _in_bands(number, width, height, rows)
    return maths.select((maths.ceil_div(height, rows) - band) % 2 == 1, x, width - 1 - x), y


def _axes_followed(body: ir.Region, load: ir.Op) -> tuple[int, ...]:
    needed = dead_code.needed_by(body, [load])
    reads = (op for op in ir.walk(body) if op.opcode is opcodes.CUBE_POS and op in needed)
    return tuple(sorted({op.attributes["axis"] for op in reads} - {2}))


def _slopes_of_work(body: ir.Region) -> set[int]:
    """A guess: 1 if a loop of products grows longer with `CUBE_POS_X`, and -1 if shorter."""

    @functools.cache
    def slopes(value: ir.Value) -> frozenset[int]:
        if (op := value.op) is None or value.shape:
            return frozenset()
        if op.opcode is opcodes.CUBE_POS:
            return frozenset([1] if op.attributes["axis"] == 0 else [])
        if value in op.params:
            return slopes(op.operands[op.params.index(value)])
        exits = (x for x in ir.walk([op]) if x.target is op and x.opcode is opcodes.EXIT)
        operands = [x.operands[op.results.index(value)] for x in exits] or op.operands
        operands = operands[1:] if op.opcode is opcodes.SELECT else operands
        falling = {opcodes.SUB: 1, opcodes.LT: 0, opcodes.LE: 0}.get(op.opcode)
        return frozenset(
            -s if n == falling else s for n, x in enumerate(operands) for s in slopes(x)
        )

    found: set[int] = set()
    for loop in (op for op in ir.walk(body) if op.opcode is opcodes.LOOP):
        if any(op.opcode is opcodes.TILE_PRODUCT for op in ir.walk([loop])):
            tests = (x for x in loop.regions[0] if x.opcode is opcodes.IF and ir.leaves([x]))
            found.update(*(slopes(test.operands[0]) for test in tests))
    return found
