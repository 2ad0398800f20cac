"""`breakpoint()`: opens the debugger at the kernel's line, with one unit's variables by name."""

import dataclasses
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.backends.sim.memory import ElementPositions
from cubelet.backends.sim.state import Strand, handles
from cubelet.ir import opcodes
from cubelet.ir.semantics import Array
from cubelet.lang.tensors import Tensor

_MOST_ELEMENTS = 1 << 24


@handles(opcodes.BREAKPOINT)
def _breakpoint(strand: Strand, op: ir.Op, mask: Array) -> None:
    """It stops once, for the first unit that is here. `others` lists every unit's variables."""
    operands = [strand.per_lane(values) for values in strand.operands(op)]

    class Others:
        def __len__(self) -> int:
            return int(mask.sum())

        def __getitem__(self, number: int) -> dict[str, Any]:
            lane = int(np.flatnonzero(mask)[number])
            held = [values[lane] for values in operands]
            for position, buffer, assemble in op.attributes.get("tiles", ()):
                held[position] = assemble(*_registers(strand, op, lane, buffer))
            named = op.attributes["variables"](held)
            cube, unit = divmod(int(strand.numbers[lane]), strand.launch.kernel.cube_dim)
            shown = {name: _shown(strand, op, lane, value) for name, value in named.items()}
            return {"CUBE_POS": cube, "UNIT_POS": unit} | shown

    assert op.location is not None
    filename, line, function = op.location[:3]
    # The debugger stops at the statement after the call, so that is given the same line.
    code = compile("\n" * (line - 2) + "breakpoint()\npass", filename, "exec")
    exec(code.replace(co_name=function), {"np": np}, {"others": Others()} | Others()[0])


def _registers(strand: Strand, op: ir.Op, lane: int, buffer: ir.Buffer) -> tuple[Array, Array]:
    """The units of that lane's cube that are known to have come this far, and their memory."""
    strands = list(strand.cubes.strands) if op.attributes["holds_the_cube"] else [strand]
    is_own = np.concatenate([x.cube for x in strands]) == strand.cube[lane]
    units = np.concatenate([x.unit for x in strands])
    return units[is_own], np.concatenate([x.local(buffer) for x in strands], axis=1)[:, is_own]


def _shown(strand: Strand, op: ir.Op, lane: int, value: Any) -> Any:
    """A strided tensor is shown as a copy in NumPy."""
    if not isinstance(value, Tensor) or value.base is not None or not value.is_valid:
        return value
    scalars = value._scalars()
    if scalars.size > _MOST_ELEMENTS:
        return value
    steps = (
        at * int(step) for at, step in zip(np.indices(scalars.shape), scalars.strides, strict=True)
    )
    offsets = np.asarray(sum(steps, int(scalars.offset)))
    at = ElementPositions(
        strand,
        dataclasses.replace(op, attributes={}),
        value.buffer,
        np.zeros(1),
        strand.lanes == lane,
    )
    pitch = len(strand.lanes) if value.buffer.space is ir.Space.LOCAL else 1
    return at.storage[at.places.item() + offsets * pitch]
