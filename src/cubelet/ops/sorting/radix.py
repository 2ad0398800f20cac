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
from cubelet.ops.operands import position_type
from cubelet.ops.records import record
from cubelet.ops.reductions.rules import Ordered
from cubelet.ops.scans import plans as scans
from cubelet.ops.sorting.orders import SortOrder

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_PLANES, _MOST_UNITS, _MOST_SHARE = 8, 256, 16
_MOST_SHARED_BYTES = 44 * 1024  # so that five cubes fit a multiprocessor
_PART_OF_A_CPU, _BATCH_OF_A_CPU = 1 << 17, 512


@record
class SortedRows:
    """Elements, and the position that each came from. Either may be None."""

    bits: Any
    origins: Any

    def row(self, number: Any) -> "SortedRows":
        arrays = self.bits, self.origins
        return SortedRows(
            *[x if x is None else x[axes.unravelled(number, x.shape[:-1])] for x in arrays]
        )

    def origin(self, position: Any) -> Any:
        return position if self.origins is None else self.origins.get(position)

    def prefetch_after(self, position: Any) -> None:
        for x in self.bits, self.origins:
            if x is not None:
                x.prefetch(position + cl.target().cache_line_bytes // x.dtype.itemsize)

    def write(self, position: Any, bits: Any, origin: Any) -> None:
        if self.bits is not None:
            self.bits[position] = bits
        if self.origins is not None:
            self.origins[position] = origin


@record
class DigitPass:
    order: cl.Const[SortOrder]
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

    def destination(self, row: Any, part: Any, digit: Any) -> Any:
        """Of this part's first element with that digit."""
        table = self.table[row]
        is_first = part == 0
        earlier = digit - cl.index(is_first), cl.select(is_first, table.shape[1], part) - 1
        return cl.index(table.get(earlier, 0))

    @cl.func
    def one_by_one(self, bits: cl.Tensor, first: Any, end: Any, visit: Any) -> None:
        """On a CPU, all lanes find digits, and then one calls `visit(position, digit)`."""
        digits = cl.shared(_BATCH_OF_A_CPU, cl.u8)
        for start in range(first, end, _BATCH_OF_A_CPU):
            count = cl.minimum(_BATCH_OF_A_CPU, end - start)
            for n in range(cl.UNIT_POS, count, cl.CUBE_DIM):
                digits[n] = self.digit(bits[start + n])
            cl.sync_cube()
            if cl.UNIT_POS == 0:
                for n in range(count):
                    visit(start + n, cl.index(digits[n]))
            cl.sync_cube()


def sort(source: SortedRows, result: SortedRows, order: SortOrder) -> None:
    x = source.bits
    device, length, rows = x.device, x.shape[-1], math.prod(x.shape[:-1])
    index_type = cl.i32 if length < 2**31 and source.origins is None else position_type(x)
    block = CubeElements.of(
        device.target, x.dtype.itemsize + index_type.itemsize * (result.origins is not None)
    )
    if device.target.vector_bytes:
        part_length, cube_dim = _PART_OF_A_CPU, device.target.plane_dim
    else:  # cubes that run together then store side by side, and the cache joins their pieces
        part_length, cube_dim = block.size, block.units
    parts = axes.pieces(length, part_length)
    table = cl.empty((rows, _DIGITS, parts), index_type, like=x)
    counts = table.reshape((rows, _DIGITS * parts))
    adder = interned(Ordered(operator.add, index_type))
    passes = x.dtype.itemsize
    outs = [result, *[_spare(x, result, index_type) for _ in range(min(passes - 1, 1))]]
    if passes > 2:  # sorted elements alone can wait where they will end up
        is_reused = result.origins is None and result.bits.strides[-1] == 1
        outs.append(result if is_reused else _spare(x, result, index_type))
    for byte in range(passes):
        out = outs[0 if byte == passes - 1 else 1 + byte % 2]
        this = DigitPass(order, byte * _DIGIT_BITS, part_length, table)
        count_digits[rows * parts, cube_dim](source.bits, this, block)
        scans.scan(counts, counts, adder)
        if device.target.vector_bytes:
            move_one_by_one[rows * parts, cube_dim](source, out, this)
        else:
            move_blocks[rows * parts, cube_dim](source, out, this, block, index_type)
        source = out


def _spare(x: cl.Array, result: SortedRows, index_type: cl.DType) -> SortedRows:
    """On a CPU it comes from Cubelet's pool, since new pages would cost more than a pass does."""
    place: Any = {"device": x.device} if x.device.target.vector_bytes else {"like": x}
    origins = None if result.origins is None else cl.empty(x.shape, index_type, **place)
    return SortedRows(cl.empty(x.shape, x.dtype, **place), origins)


@cl.kernel(checked=False, dependent_launch=True)
def count_digits(x: cl.Tensor, this: DigitPass, block: cl.Const["CubeElements"]) -> None:
    row, part, first, end = this.place(x.shape[-1])
    bits, counts = SortedRows(x, None).row(row).bits, cl.shared(_DIGITS, cl.i32, fill=0)

    def count(position: Any, digit: Any) -> None:
        counts[digit] += 1

    if cl.target().vector_bytes:
        this.one_by_one(bits, first, end, count)
    elif end - first == block.size:  # whose loads need no checks, and can all come first
        for element in [bits[first + n * cl.CUBE_DIM + cl.UNIT_POS] for n in range(block.share)]:
            cl.atomic_add(counts, this.digit(element), 1)
    else:
        for position in range(first + cl.UNIT_POS, end, cl.CUBE_DIM):
            cl.atomic_add(counts, this.digit(bits[position]), 1)
    cl.sync_cube()
    for digit in range(cl.UNIT_POS, _DIGITS, cl.CUBE_DIM):
        this.table[row, digit, part] = counts[digit]


@cl.kernel(checked=False, dependent_launch=True)
def move_one_by_one(source: SortedRows, out: SortedRows, this: DigitPass) -> None:
    """A CPU's cache gathers the stores into whole lines, but cannot foresee so many streams."""
    row, part, first, end = this.place(source.bits.shape[-1])
    source, out, starts = source.row(row), out.row(row), cl.shared(_DIGITS, cl.index)
    for digit in range(cl.UNIT_POS, _DIGITS, cl.CUBE_DIM):
        starts[digit] = this.destination(row, part, digit)

    def move(position: Any, digit: Any) -> None:
        destination = starts[digit]
        starts[digit] = destination + 1
        out.write(destination, source.bits[position], source.origin(position))
        out.prefetch_after(destination)

    this.one_by_one(source.bits, first, end, move)


@dataclass(frozen=True)
class CubeElements:
    """The elements that a cube of a GPU takes."""

    units: int
    share: int

    @classmethod
    def of(cls, target: cl.Target, bytes_each: int) -> "CubeElements":
        units = min(_PLANES * target.plane_dim, _MOST_UNITS)
        tables = _DIGITS * (4 * _PLANES + 16) + 1024
        room = min(target.max_shared_bytes, _MOST_SHARED_BYTES + 2048) - tables
        return interned(cls(units, min(room // (units * (bytes_each + 3 & -4)), _MOST_SHARE)))

    @property
    def size(self) -> int:
        return self.units * self.share


@cl.kernel(checked=False, dependent_launch=True)
def move_blocks(
    source: SortedRows,
    out: SortedRows,
    this: DigitPass,
    block: cl.Const[CubeElements],
    index_type: cl.DType,
) -> None:
    """Each block is sorted by its digit in shared memory, so that neighbours store neighbours."""
    row, part, first, end = this.place(source.bits.shape[-1])
    source, out = source.row(row), out.row(row)
    counts = cl.shared((block.units // cl.PLANE_DIM, _DIGITS), cl.i32)
    shifts, own = cl.shared(_DIGITS, cl.index), counts[cl.PLANE_POS]
    staged = SortedRows(
        cl.shared(block.size, source.bits.dtype),
        None if out.origins is None else cl.shared(block.size, index_type),
    )
    lowest = first + cl.PLANE_POS * cl.PLANE_DIM * block.share + cl.UNIT_POS_PLANE
    positions = [lowest + n * cl.PLANE_DIM for n in range(block.share)]
    # All loads come first, so that none waits for another.
    elements = [(source.bits.get(position), source.origin(position)) for position in positions]
    each = _DIGITS // cl.CUBE_DIM
    starts = [this.destination(row, part, cl.UNIT_POS * each + n) for n in range(each)]
    for digit in range(cl.UNIT_POS_PLANE, _DIGITS, cl.PLANE_DIM):
        own[digit] = 0
    cl.sync_plane()
    # Padding comes after every element, and so stays last.
    digits = [
        cl.select(position < end, this.digit(bits), _DIGITS - 1)
        for position, (bits, _) in zip(positions, elements, strict=True)
    ]
    ranks = [_counted(own, digit) for digit in digits]
    cl.sync_cube()
    _allot(counts, starts, shifts)
    cl.sync_cube()
    for element, digit, rank in zip(elements, digits, ranks, strict=True):
        staged.write(own[digit] + rank, *element)
    cl.sync_cube()
    for n in cl.unroll(range(block.share)):
        place = n * block.units + cl.UNIT_POS
        if place < end - first:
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
def _allot(counts: cl.Tensor, starts: list[Any], shifts: cl.Tensor) -> None:
    """Each plane's count of a digit becomes the place in the block where those elements start.

    A digit's shift leads from places in the block to positions in the row. `starts` has those
    positions for this unit's digits.
    """
    planes = range(counts.shape[0])
    digits = [cl.UNIT_POS * len(starts) + n for n in range(len(starts))]
    place = cl.cube_exclusive_sum(sum([counts[n, digit] for digit in digits for n in planes]))
    for digit, start in zip(digits, starts, strict=True):
        shifts[digit] = start - place
        for plane in cl.unroll(planes):
            counts[plane, digit], place = place, place + counts[plane, digit]
