"""A radix sort: one stable pass for each byte of the keys, from the lowest.

A pass counts each *digit* in each part of a row, sums those counts to find where each part's digits
go, and then moves the elements. No cube waits for another.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.interning import interned
from cubelet.ops.records import record
from cubelet.ops.reductions.rules import Ordered
from cubelet.ops.scans import plans as scans
from cubelet.ops.sorting.orders import Order

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_PLANES, _MOST_UNITS, _MOST_SHARE = 8, 256, 16
_MOST_SHARED_BYTES = 44 * 1024  # so that five cubes fit a multiprocessor
_CUBES_PER_MULTIPROCESSOR = 64
_PART_OF_A_CPU = 1 << 17


@record
class Rows:
    """Elements, and the position that each came from. Either may be None."""

    bits: Any
    origins: Any

    def row(self, number: Any) -> "Rows":
        arrays = self.bits, self.origins
        return Rows(*[x if x is None else x[axes.unravelled(number, x.shape[:-1])] for x in arrays])

    def origin(self, position: Any) -> Any:
        return position if self.origins is None else self.origins.get(position)

    def write(self, position: Any, bits: Any, origin: Any) -> None:
        if self.bits is not None:
            self.bits[position] = bits
        if self.origins is not None:
            self.origins[position] = origin


@record
class Pass:
    order: cl.Const[Order]
    shift: int
    part_length: int
    table: Any  # (row, digit, part): counts, and then their inclusive sums

    def digit(self, bits: Any) -> Any:
        return cl.index(self.order.key(bits) >> bits.dtype(self.shift) & _DIGITS - 1)

    def place(self, length: Any) -> tuple[Any, Any, Any, Any]:
        """This cube's row and part, and where that starts and ends."""
        row, part = divmod(cl.CUBE_POS, self.table.shape[2])
        first = part * self.part_length
        return row, part, first, first + cl.minimum(self.part_length, length - first)

    @cl.func
    def destinations(self, row: Any, part: Any) -> cl.Tensor:
        """In shared memory: where this part's first element with each digit goes."""
        starts, parts = cl.shared(_DIGITS, cl.index), self.table.shape[2]
        for digit in range(cl.UNIT_POS, _DIGITS, cl.CUBE_DIM):
            starts[digit] = self.table[row].reshape(-1).get(digit * parts + part - 1, 0)
        return starts


def sort(x: cl.Array, result: Rows, order: Order) -> None:
    device, length, rows = x.device, x.shape[-1], math.prod(x.shape[:-1])
    index_type = cl.i32 if length < 2**31 else cl.i64
    block = Block.of(
        device.target, x.dtype.itemsize + index_type.itemsize * (result.origins is not None)
    )
    if device.target.vector_bytes:
        part_length, cube_dim = _PART_OF_A_CPU, 1
    else:
        wanted = max(_CUBES_PER_MULTIPROCESSOR * device.multiprocessors // rows, 1)
        part_length = axes.rounded_up(axes.pieces(length, wanted), block.size)
        cube_dim = block.units
    parts = axes.pieces(length, part_length)
    table = cl.empty((rows, _DIGITS, parts), index_type, like=x)
    counts = table.reshape((rows, _DIGITS * parts))
    adder = interned(Ordered(operator.add, index_type))

    def scratch() -> Rows:
        origins = None if result.origins is None else cl.empty(x.shape, index_type, like=x)
        return Rows(cl.empty(x.shape, x.dtype, like=x), origins)

    spares = [scratch() for _ in range(min(x.dtype.itemsize - 1, 2))]
    source = Rows(x, None)
    for byte in range(x.dtype.itemsize):
        out = result if byte == x.dtype.itemsize - 1 else spares[byte % 2]
        this = Pass(order, byte * _DIGIT_BITS, part_length, table)
        count_digits[rows * parts, cube_dim](source.bits, this)
        scans.scan(counts, counts, adder)
        if device.target.vector_bytes:
            move_one_by_one[rows * parts, 1](source, out, this)
        else:
            move_blocks[rows * parts, cube_dim](source, out, this, block, index_type)
        source = out


@cl.kernel(checked=False, dependent_launch=True)
def count_digits(x: cl.Tensor, this: Pass) -> None:
    row, part, first, end = this.place(x.shape[-1])
    bits, counts = Rows(x, None).row(row).bits, cl.shared(_DIGITS, cl.i32, fill=0)
    cl.sync_cube()
    if cl.CUBE_DIM == 1:
        for position in range(first, end):
            counts[this.digit(bits[position])] += 1
    else:
        for start in range(first, end, _MOST_SHARE * cl.CUBE_DIM):
            positions = [start + n * cl.CUBE_DIM + cl.UNIT_POS for n in range(_MOST_SHARE)]
            for position, element in [(n, bits.get(n)) for n in positions]:  # all loads come first
                if position < end:
                    cl.atomic_add(counts, this.digit(element), 1)
    cl.sync_cube()
    for digit in range(cl.UNIT_POS, _DIGITS, cl.CUBE_DIM):
        this.table[row, digit, part] = counts[digit]


@cl.kernel(checked=False, dependent_launch=True)
def move_one_by_one(source: Rows, out: Rows, this: Pass) -> None:
    """For a cube of one unit. A CPU's cache gathers the stores into whole lines."""
    row, part, first, end = this.place(source.bits.shape[-1])
    source, out, starts = source.row(row), out.row(row), this.destinations(row, part)
    for position in range(first, end):
        digit = this.digit(bits := source.bits[position])
        destination = starts[digit]
        starts[digit] = destination + 1
        out.write(destination, bits, source.origin(position))


@dataclass(frozen=True)
class Block:
    """The elements that a cube moves at a time."""

    units: int
    share: int

    @classmethod
    def of(cls, target: cl.Target, bytes_each: int) -> "Block":
        units = min(_PLANES * target.plane_dim, _MOST_UNITS)
        tables = _DIGITS * (4 * _PLANES + 16) + 1024
        room = min(target.max_shared_bytes, _MOST_SHARED_BYTES + 2048) - tables
        return interned(cls(units, min(room // (units * (bytes_each + 3 & -4)), _MOST_SHARE)))

    @property
    def size(self) -> int:
        return self.units * self.share


@cl.kernel(checked=False, dependent_launch=True)
def move_blocks(
    source: Rows, out: Rows, this: Pass, block: cl.Const[Block], index_type: cl.DType
) -> None:
    """Each block is sorted by its digit in shared memory, so that neighbours store neighbours."""
    row, part, first, end = this.place(source.bits.shape[-1])
    source, out, starts = source.row(row), out.row(row), this.destinations(row, part)
    counts = cl.shared((block.units // cl.PLANE_DIM, _DIGITS), cl.i32)
    shifts, own = cl.shared(_DIGITS, cl.index), counts[cl.PLANE_POS]
    staged = Rows(
        cl.shared(block.size, source.bits.dtype),
        None if out.origins is None else cl.shared(block.size, index_type),
    )
    for start in range(first, end, block.size):
        for digit in range(cl.UNIT_POS_PLANE, _DIGITS, cl.PLANE_DIM):
            own[digit] = 0
        cl.sync_plane()
        lowest = start + cl.PLANE_POS * cl.PLANE_DIM * block.share + cl.UNIT_POS_PLANE
        positions = [lowest + n * cl.PLANE_DIM for n in range(block.share)]
        elements = [source.bits.get(position) for position in positions]
        # Padding comes after every element, and so stays last.
        digits = [
            cl.select(position < end, this.digit(bits), _DIGITS - 1)
            for position, bits in zip(positions, elements, strict=True)
        ]
        ranks = [_counted(own, digit) for digit in digits]
        cl.sync_cube()
        _allot(counts, starts, shifts)
        cl.sync_cube()
        for position, bits, digit, rank in zip(positions, elements, digits, ranks, strict=True):
            staged.write(own[digit] + rank, bits, source.origin(position))
        cl.sync_cube()
        for n in cl.unroll(range(block.share)):
            place = n * block.units + cl.UNIT_POS
            if place < end - start:
                bits = staged.bits[place]
                out.write(shifts[this.digit(bits)] + place, bits, staged.origin(place))


@cl.func
def _counted(counts: cl.Tensor, digit: Any) -> Any:
    """Adds a plane's digits to its counts. Each lane learns how many of its own came before it."""
    peers = cl.plane_ballot(True)
    for bit in cl.unroll(range(_DIGIT_BITS)):
        is_set = digit & 1 << bit != 0
        votes = cl.plane_ballot(is_set)
        peers &= cl.select(is_set, votes, ~votes)
    lower = cl.i32(cl.popcount(peers & (peers.dtype(1) << peers.dtype(cl.UNIT_POS_PLANE)) - 1))
    before = counts[digit]
    cl.sync_plane()
    if lower == 0:
        counts[digit] = before + cl.i32(cl.popcount(peers))
    cl.sync_plane()
    return before + lower


@cl.func
def _allot(counts: cl.Tensor, starts: cl.Tensor, shifts: cl.Tensor) -> None:
    """Each plane's count of a digit becomes the place in the block where those elements start.

    A digit's shift leads from places in the block to positions in the row. `starts` moves on.
    """
    each, planes = _DIGITS // cl.CUBE_DIM, range(counts.shape[0])
    digits = range(cl.UNIT_POS * each, (cl.UNIT_POS + 1) * each)
    total = 0
    for digit in digits:
        total += sum([counts[plane, digit] for plane in planes])
    place = cl.cube_exclusive_sum(total)
    for digit in digits:
        shifts[digit] = starts[digit] - place
        for plane in cl.unroll(planes):
            counts[plane, digit], place = place, place + counts[plane, digit]
        starts[digit] = shifts[digit] + place
