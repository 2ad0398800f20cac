"""`breakpoint()` beside tiles: tells the debugger how to put each together from the registers."""

from functools import partial
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.layouts import first_holder
from cubelet.ir.semantics import Array
from cubelet.lang import tracing
from cubelet.lang.memory import sync_cube
from cubelet.passes.tiles.control import when
from cubelet.passes.tiles.graph import tiles_of
from cubelet.passes.tiles.lowering import Lowering
from cubelet.passes.tiles.shares import Share
from cubelet.passes.uniformity import Uniformity


def attach(kernel: ir.Kernel, lowering: Lowering) -> None:
    for op in lowering.plan.graph.of_kind(opcodes.BREAKPOINT):
        is_together = bool(kernel.hints) or Uniformity(kernel).control(op)[0] >= ir.Scope.CUBE
        lowering.instead[op] = partial(_stop, lowering, op, is_together, bool(kernel.hints))


def _stop(lowering: Lowering, op: ir.Op, is_together: bool, runs_cubes: bool) -> None:
    """Between barriers, the debugger may read the registers of every plane."""
    shares = {n: lowering.share(x) for n, x in enumerate(op.operands) if x.shape}
    waits = is_together and (runs_cubes or bool(tiles_of(op.operands)))
    op.operands = [ir.Constant(ir.types.BOOL, False) if x.shape else x for x in op.operands]
    op.buffers += tuple(share.memory.buffer for share in shares.values())
    tiles = tuple(
        (n, x.memory.buffer, partial(_assembled, x, x.dtype.numpy)) for n, x in shares.items()
    )
    op.attributes |= {"tiles": tiles, "holds_the_cube": waits}
    if waits:
        sync_cube()
    with when(not runs_cubes or lowering.team.unit == 0):
        tracing.current().builder.region.append(op)
    if waits:
        sync_cube()


def _assembled(share: Share, dtype: np.dtype[Any], units: Array, registers: Array) -> Any:
    """From those units' memory, as (element, unit). What none of them holds is masked."""
    if dtype.kind == "c" and registers.dtype.kind == "f":  # a later pass has split each in two
        registers = (registers[::2] + 1j * registers[1::2]).astype(dtype)
    tile: Any = np.ma.MaskedArray(np.zeros([x.size for x in share.layout], registers.dtype), True)
    first = np.flatnonzero(first_holder(share.layout, units) == units)
    for cell in np.ndindex(*(axis.registers for axis in share.layout)):
        pairs = zip(share.layout, cell, strict=True)
        at = (np.broadcast_to(x.start(units[first]) + x.step(n), first.shape) for x, n in pairs)
        tile[tuple(at)] = registers[share.place(cell), first]
    tile = tile[tuple(map(slice, share.shape))]
    return tile if tile.mask.any() else tile.data
