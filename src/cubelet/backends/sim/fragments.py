"""Fragments whose layout only a driver knows. Here a plane's lanes take the elements in turn."""

from collections.abc import Iterator

import numpy as np

from cubelet import ir
from cubelet.backends.sim.memory import ElementPositions
from cubelet.backends.sim.state import Strand, handles
from cubelet.ir import opcodes, semantics
from cubelet.ir.semantics import Array
from cubelet.ir.types import F64, I64


@handles(opcodes.FRAGMENT_FILL)
def _fill(strand: Strand, op: ir.Op, mask: Array) -> None:
    strand.local(op.buffer)[:, mask] = strand.per_lane(*strand.operands(op))[mask]


@handles(opcodes.FRAGMENT_LOAD)
def _load(strand: Strand, op: ir.Op, mask: Array) -> None:
    for register, at in _places(strand, op, mask, *op.buffers):
        assert at.access is not None
        strand.launch.checker.read(strand, op, at.access)
        register[mask] = at.storage[at.places[0]]


@handles(opcodes.FRAGMENT_STORE)
def _store(strand: Strand, op: ir.Op, mask: Array) -> None:
    for register, at in _places(strand, op, mask, *reversed(op.buffers)):
        assert at.access is not None
        at.storage[at.places[0]] = register[mask]
        strand.launch.checker.write(strand, op, at.access)


def _places(
    strand: Strand, op: ir.Op, mask: Array, fragment: ir.Buffer, shared: ir.Buffer
) -> Iterator[tuple[Array, ElementPositions]]:
    """Each register, and where it lies in shared memory."""
    assert fragment.matrix is not None
    width, starts = strand.launch.kernel.target.plane_dim, strand.per_lane(*strand.operands(op))
    lane, steps = strand.unit % width, (op.attributes["pitch"], 1)
    if (mask & (starts != starts[strand.lanes - lane])).any():
        raise strand.launch.error("the units of a plane give this fragment different matrices", op)
    row_step, column_step = steps[:: -1 if op.attributes["is_column_major"] else 1]
    for number, register in enumerate(strand.local(fragment)):
        row, column = np.divmod(number * width + lane, fragment.matrix[2])
        yield (
            register,
            ElementPositions(
                strand, op, shared, starts + row * row_step + column * column_step, mask
            ),
        )


@handles(opcodes.FRAGMENT_MULTIPLY)
def _multiply(strand: Strand, op: ir.Op, mask: Array) -> None:
    width, element = strand.launch.kernel.target.plane_dim, op.buffers[0].element

    def by_plane(buffer: ir.Buffer) -> Array:
        assert buffer.matrix is not None
        registers = semantics.cast(strand.local(buffer), F64 if element.is_float else I64)
        return (
            registers.reshape(buffer.count, -1, width)
            .swapaxes(0, 1)
            .reshape(-1, *buffer.matrix[1:])
        )

    sums, a, b = map(by_plane, op.buffers)
    registers = (sums + a @ b).reshape(len(sums), -1, width).swapaxes(0, 1).reshape(-1, len(mask))
    strand.local(op.buffers[0])[:, mask] = semantics.cast(registers, element)[:, mask]
