"""Matrix products. A group finds its operands by decoding descriptors, as the hardware does."""

from functools import lru_cache

import numpy as np

from cubelet import ir
from cubelet.backends.sim.copies import elements_at, start_reading, swizzled
from cubelet.backends.sim.state import Strand, handles
from cubelet.ir import matrix_units, opcodes, semantics
from cubelet.ir.matrix_units import OperandLayout
from cubelet.ir.semantics import Array
from cubelet.ir.types import F64, I64, TF32, UNSIGNED

_QUEUE = "group MMA"
_TF32_BITS = 0xFFFFE000


@lru_cache(maxsize=1024)
def _addresses(
    descriptor: int, rows: int, element_bytes: int, is_k_major: bool, depth_bytes: int = 32
) -> Array:
    """The shared address of each element of an operand, as (M or N, K)."""
    start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
    swizzle_bytes = (0, 128, 64, 32)[descriptor >> 62]
    row, k = np.ogrid[:rows, : depth_bytes // element_bytes]
    # Memory holds lines of `width` bytes along the major axis, in groups of eight.
    line, along = (row, k * element_bytes) if is_k_major else (k, row * element_bytes)
    width = swizzle_bytes or 16
    if not swizzle_bytes and not is_k_major:
        leading, stride = stride, leading
    offsets = line // 8 * stride + line % 8 * width + along // width * leading + along % width
    return swizzled(start + offsets, swizzle_bytes)


@handles(opcodes.GROUP_MMA)
def _group_mma(strand: Strand, op: ir.Op, mask: Array) -> None:
    operands, is_sparse = strand.operands(op), "selector" in op.attributes
    if is_sparse:
        *operands, metadata = operands
        places_kept = _kept(
            strand, op, strand.per_lane(metadata)[None], op.attributes["elements"][0]
        )
    is_a_shared, share = len(operands) == 3, operands[2:]
    uniform = operands if is_a_shared else operands[:2]
    if any((values != values[0]).any() for values in uniform):
        raise strand.launch.error("the units of a plane give this MMA different operands", op)
    elements, (is_a_k_major, is_b_k_major) = op.attributes["elements"], op.attributes["k_major"]
    element, accumulates = elements[0], bool(operands[1][0])
    bits = UNSIGNED[8 * element.bytes].numpy
    registers = strand.local(op.buffer)[slice(*op.attributes["registers"])]
    first_row, columns = int(strand.unit[0]) % 128 // 32 * 16, 2 * len(registers)
    depth_bytes = 64 if is_sparse else 32
    addresses = [_addresses(int(operands[0][0]), columns, element.bytes, is_b_k_major, depth_bytes)]
    held = []
    if is_a_shared:
        whole = _addresses(int(share[0][0]), 64, element.bytes, is_a_k_major)
        addresses.insert(0, whole[first_row : first_row + 16])
    else:
        held.append(np.empty((16, 32 // element.bytes), bits))
        cells = _coordinates(matrix_units.group_a(element), 32)
        held[0][tuple(cells)] = np.stack(list(map(strand.per_lane, share))).view(bits)
    places = [elements_at(strand.launch, at, element, op) for at in addresses]
    sums = tuple(_coordinates(matrix_units.group_sums(op.buffer.element, columns), 32))

    # The start of every 16 bytes stands for them all, which keeps the check quick.
    starts = np.concatenate([at[at % 16 == 0] for at in addresses])
    settle = start_reading(strand, op, strand.cubes.access(strand.cube[0], starts, 0))
    strand.busy.setdefault(op.buffer, []).append(op)

    def multiply() -> None:
        settle()
        strand.busy[op.buffer].pop(0)
        memory = strand.cubes.shared[strand.cube[0]].view(bits)
        kept = _TF32_BITS if element is TF32 else np.iinfo(memory.dtype).max
        left, right = (
            (matrix & kept).view(type.numpy).astype(registers.dtype)
            for matrix, type in zip(held + [memory[at] for at in places], elements, strict=True)
        )
        if is_sparse:
            product = np.einsum("mk,nmk->mn", left, right[:, places_kept[0]])[sums]
        else:
            product = np.einsum("mk,nk->mn", left, right)[sums]
        registers[...] = registers + product if accumulates else product

    strand.start(_QUEUE, multiply)


@handles(opcodes.MMA_COMMIT)
def _commit(strand: Strand, op: ir.Op, mask: Array) -> None:
    strand.commit(_QUEUE)


@handles(opcodes.MMA_WAIT)
def _wait(strand: Strand, op: ir.Op, mask: Array) -> None:
    strand.finish(_QUEUE, op.attributes["pending"])


@handles(opcodes.MMA)
def _mma(strand: Strand, op: ir.Op, mask: Array) -> None:
    instruction, width = op.attributes["instruction"], strand.launch.kernel.target.plane_dim
    registers = iter(map(strand.per_lane, strand.operands(op)))
    plane, lane = np.divmod(strand.lanes, width)
    wide = F64 if instruction.c.element.is_float else I64

    def cells(layout: OperandLayout) -> tuple[Array, ...]:
        """As (number, lane)."""
        rows, columns = _coordinates(layout, width)
        return plane, rows[:, lane], columns[:, lane]

    def matrix(layout: OperandLayout, is_packed: bool) -> Array:
        element, count = layout.element, layout.per_register if is_packed else 1
        values = np.stack([next(registers) for _ in range(len(layout) // count)])
        if is_packed and element.bits <= 32:
            shifts = np.arange(count, dtype=np.uint32)[:, None] * element.width
            bits = (values[:, None] >> shifts & (1 << element.width) - 1).reshape(len(layout), -1)
            values = bits.astype(UNSIGNED[element.bits].numpy).view(element.numpy)
        whole = np.zeros((plane[-1] + 1, layout.rows.size, layout.columns.size), wide.numpy)
        whole[cells(layout)] = semantics.cast(values, wide)
        return whole

    a, b = matrix(instruction.a, True), matrix(instruction.b, True)
    if instruction.is_sparse:
        kept = _kept(strand, op, next(registers).reshape(-1, width), instruction.a.element)
        product = np.einsum("pmk,pmkn->pmn", a, b[np.arange(len(b))[:, None, None], kept])
    else:
        product = a @ (1 - b) + (1 - a) @ b if instruction.combine == "xor" else a @ b
    sums = matrix(instruction.c, False) + product
    shares = semantics.cast(sums[cells(instruction.c)], instruction.c.element)
    strand.values.update(zip(op.results, shares, strict=True))


def _kept(strand: Strand, op: ir.Op, words: Array, element: ir.ScalarType) -> Array:
    """Where along K each element of a sparse A lies, as (plane, row, element)."""
    rows, fours = _coordinates(matrix_units.sparse_metadata(element), 32)
    nibbles = np.empty((len(words), 16, 16), np.int64)
    nibbles[:, rows, fours] = words[:, None] >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & 15
    nibbles = np.split(nibbles, element.bytes, axis=2)[op.attributes["selector"]]
    first, second = nibbles & 3, nibbles >> 2
    if (first >= second).any():
        raise strand.launch.error("this metadata has a nibble whose places do not rise", op)
    starts = 4 * np.arange(nibbles.shape[2])
    return np.stack([starts + first, starts + second], axis=-1).reshape(len(words), 16, -1)


@lru_cache(maxsize=64)
def _coordinates(layout: OperandLayout, plane_dim: int) -> Array:
    """The row, then the column, of each element of each lane."""
    lanes = np.arange(plane_dim)
    pairs = (np.broadcast_arrays(*layout.coordinates(lanes, n)) for n in range(len(layout)))
    return np.stack(list(pairs), axis=1)
