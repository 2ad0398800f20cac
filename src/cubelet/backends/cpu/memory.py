"""Loads and stores. The offsets' lane stride decides between one element, a block and a gather."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from cubelet import ir
from cubelet.backends.cpu.assembly import (
    I32,
    I64,
    LIKELY,
    POINTER,
    VOID,
    Operand,
    Type,
    constant,
    zero,
)
from cubelet.backends.cpu.gang import Gang, emits, stored
from cubelet.backends.cpu.shuffles import concatenate, deinterleave, interleave, transpose_squares
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL

_TRUE = ir.Constant(BOOL, True)
_AHEAD_BYTES, _DEEPEST_SUM = 4096, 5
_SHUFFLED_BYTES = 16  # shuffles are quickest within each such part of a register
_WIDEST_SKIP = 4  # up to this stride, loading the gaps too is faster than a gather
_MASKED_REGISTER_BYTES = 64  # vectors this wide come with mask registers, gathers and scatters
# A lane that is switched off loads from the first and stores to the second, and so needs no branch.
_ZEROS = "@zeros = internal constant [64 x i8] zeroinitializer, align 64"
SINK = Operand(POINTER, "%sink")


@emits(opcodes.LOAD)
def _load(gang: Gang, op: ir.Op) -> None:
    for access, results in _pieces(gang, op, op.results):
        for result, loaded in zip(results, access.load(), strict=True):
            is_bool = result.type is BOOL
            gang.define(result, gang.binary("icmp ne", loaded, 0) if is_bool else loaded)


@emits(opcodes.STORE)
def _store(gang: Gang, op: ir.Op) -> None:
    for access, values in _pieces(gang, op, op.operands[2:]):
        access.store(values)


@emits(opcodes.PREFETCH)
def _prefetch(gang: Gang, op: ir.Op) -> None:
    (offset,), element = op.operands, op.buffer.element
    stride = gang.strides.of(offset)
    lanes_per_line = gang.width if stride == 0 else gang.cache_line_bytes // element.bytes
    step = 1 if stride is None else max(lanes_per_line // abs(stride or 1), 1)
    for lane in range(0, gang.width, step):
        # Lanes in a progression share the first one's address, plus a constant.
        source, past = (lane, 0) if stride is None else (0, lane * stride)
        wide = gang.convert("sext", gang.in_lane(offset, constant(I32, source)), I64)
        start = gang.advance(gang.buffers[op.buffer], stored(element), wide)
        _prefetch_line(gang, gang.advance(start, stored(element), past))


def _prefetch_line(gang: Gang, pointer: Operand) -> None:
    to_read_soon = (constant(I32, n) for n in (0, 3, 1))
    gang.call(VOID, "llvm.prefetch.p0", pointer, *to_read_soon)


def _pieces(
    gang: Gang, op: ir.Op, values: Sequence[ir.Value]
) -> Iterator[tuple[Access, Sequence[ir.Value]]]:
    """Cuts a line into pieces that a register holds."""
    is_local = op.buffer.space is ir.Space.LOCAL
    most = 1 if is_local else gang.kernel.target.vector_bytes // op.buffer.element.bytes
    for first in range(0, len(values), most):
        piece = values[first : first + most]
        yield (_LocalAccess if is_local else Access)(gang, op, first, len(piece)), piece


class Access:
    """Each lane's `count` neighbouring elements."""

    def __init__(self, gang: Gang, op: ir.Op, first: int = 0, count: int = 1) -> None:
        self.gang, self.buffer, self.count = gang, op.buffer, count
        self.offset, self.is_valid = op.operands[:2]
        self.displacement = op.attributes.get("displacement", 0) + first
        self.stride = gang.strides.of(self.offset)
        self.element = Type(stored(op.buffer.element))
        self.column = Type(self.element.element, gang.width)
        self.has_masks = gang.kernel.target.vector_bytes >= _MASKED_REGISTER_BYTES
        self.mask = gang.mask
        if self.is_valid != _TRUE:
            self.mask = gang.active_and(gang.lanes(self.is_valid))

    def address(self, offset: Operand) -> Operand:
        gang = self.gang
        wide = gang.convert("sext", offset, offset.type.of("i64"))
        start = gang.advance(gang.buffers[self.buffer], self.element, wide)
        return gang.advance(start, self.element, self.displacement)

    def load(self) -> list[Operand]:
        if self.stride == 0:
            return self._load_one()
        if self.count == 1 and self.stride in (1, -1):
            return [self._load_row()]
        if self.stride and self.count <= self.stride <= max(self.count, _WIDEST_SKIP):
            return self._if_all_active(self._load_block, self._gather)
        return self._gather()

    def store(self, values: Sequence[ir.Value]) -> None:
        if self.stride == 0:
            self._store_one(values)
            return
        columns = [self.gang.convert("zext", self.gang.lanes(x), self.column) for x in values]
        if self.count == 1 and self.stride in (1, -1):
            self._store_row(columns[0])
        elif self.stride == self.count:
            self._if_all_active(lambda: self._store_block(columns), lambda: self._scatter(columns))
        else:
            self._scatter(columns)

    def _if_all_active(
        self, whole: Callable[[], list[Operand] | None], partial: Callable[[], list[Operand] | None]
    ) -> list[Operand]:
        gang = self.gang
        if self.mask is None:
            return whole() or []
        labels, end = (gang.label("whole"), gang.label("partial")), gang.label("end")
        gang.branch(gang.all(self.mask), *labels, LIKELY)
        sides = []
        for label, access in zip(labels, (whole, partial), strict=True):
            gang.begin(label)
            sides.append([f"[{column.name}, %{label}]" for column in access() or ()])
            gang.jump(end)
        gang.begin(end)
        pairs = zip(*sides, strict=True)
        return [gang.compute(self.column, f"phi {self.column} {a}, {b}") for a, b in pairs]

    def _or_else(self, pointer: Operand, is_used: Operand, harmless: Operand) -> Operand:
        gang, lanes = self.gang, pointer.type.count
        return gang.select(is_used, pointer, gang.splat(harmless, lanes) if lanes else harmless)

    def _zeros(self) -> Operand:
        self.gang.globals[_ZEROS] = None
        return Operand(POINTER, "@zeros")

    def _one_address(self, harmless: Operand) -> Operand:
        gang = self.gang
        pointer = self.address(gang.held(self.offset))
        if self.is_valid == _TRUE or self.mask is None:
            return pointer
        is_used = gang.any(self.mask) if gang.is_vector(self.is_valid) else gang.held(self.is_valid)
        return self._or_else(pointer, is_used, harmless)

    def _load_one(self) -> list[Operand]:
        if self.gang.width == 1 and self.count == 1 and self.is_valid != _TRUE:
            return [self._load_if_valid()]
        gang, pointer = self.gang, self._one_address(self._zeros())
        places = (gang.advance(pointer, self.element, n) for n in range(self.count))
        values = [gang.load(self.element, place) for place in places]
        if not gang.is_vector(self.is_valid):
            return values
        is_valid = gang.held(self.is_valid)
        return [gang.select(is_valid, gang.splat(x, gang.width), zero(self.column)) for x in values]

    def _load_if_valid(self) -> Operand:
        """LLVM joins this branch to that of the bounds check, and then the load costs no more."""
        gang, slot = self.gang, self.gang.slot(self.element)
        gang.store(zero(self.element), slot)
        with gang.when(gang.held(self.is_valid), LIKELY):
            gang.store(gang.load(self.element, self.address(gang.held(self.offset))), slot)
        return gang.load(self.element, slot)

    def _store_one(self, values: Sequence[ir.Value]) -> None:
        gang, pointer = self.gang, self._one_address(SINK)
        lane = constant(I32, 0)
        if self.mask:
            lane = gang.binary("and", gang.first_lane(gang.bits(self.mask)), gang.width - 1)
        for position, value in enumerate(values):
            scalar = gang.convert("zext", gang.in_lane(value, lane), self.element)
            gang.store(scalar, gang.advance(pointer, self.element, position))

    def _row(self) -> tuple[Operand, Callable[[Operand], Operand]]:
        """The lowest address of a stride of 1 or -1, and what puts lanes in memory's order."""
        gang, pointer = self.gang, self.address(self.gang.held(self.offset))
        if self.stride == 1:
            self._read_ahead(pointer)
            return pointer, lambda vector: vector
        lowest = gang.advance(pointer, self.element, 1 - gang.width)
        return lowest, lambda vector: gang.shuffle(reversed(range(gang.width)), vector)

    def _read_ahead(self, row: Operand) -> None:
        """Long arithmetic leaves too few loads in flight for the hardware to cover the latency."""
        gang = self.gang
        if (
            self.buffer.space is not ir.Space.GLOBAL
            or self.buffer in gang.prefetched
            or gang.is_large
        ):
            return
        terms, number = _summed(self.offset)
        place = self.buffer, terms, round((number + self.displacement) / gang.width)
        if place not in gang.read_ahead:
            gang.read_ahead.add(place)
            for offset in range(0, gang.width * self.buffer.element.bytes, gang.cache_line_bytes):
                _prefetch_line(gang, gang.advance(row, "i8", _AHEAD_BYTES + offset))

    def _load_row(self) -> Operand:
        gang, (pointer, ordered) = self.gang, self._row()

        def masked() -> list[Operand]:
            assert self.mask is not None
            return [self._masked_load("load", pointer, ordered(self.mask))]

        def whole() -> list[Operand]:
            return [gang.load(self.column, pointer)]

        if gang.mask is None and not gang.is_vector(self.is_valid):
            # All lanes or none. A masked load of none may still wait for memory.
            return ordered(*self._if_all_active(whole, lambda: [zero(self.column)]))
        if self.has_masks:
            return ordered(*masked())
        return ordered(*self._if_all_active(whole, masked))

    def _store_row(self, column: Operand) -> None:
        gang, (pointer, ordered) = self.gang, self._row()

        def masked() -> None:
            assert self.mask is not None
            self._masked_store("store", ordered(column), pointer, ordered(self.mask))

        if self.mask and self.has_masks:
            masked()
        else:
            self._if_all_active(lambda: gang.store(ordered(column), pointer), masked)

    def _masked_load(self, kind: str, pointer: Operand, mask: Operand) -> Operand:
        name = f"llvm.masked.{kind}.{self.column.mangled}.{pointer.type.mangled}"
        alignment = constant(I32, self.buffer.element.bytes)
        return self.gang.call(self.column, name, pointer, alignment, mask, zero(self.column))

    def _masked_store(self, kind: str, column: Operand, pointer: Operand, mask: Operand) -> None:
        name = f"llvm.masked.{kind}.{self.column.mangled}.{pointer.type.mangled}"
        self.gang.call(VOID, name, column, pointer, constant(I32, self.buffer.element.bytes), mask)

    def _load_block(self) -> list[Operand]:
        gang, stride = self.gang, self.stride or 0
        length = (gang.width - 1) * stride + self.count
        block = gang.load(Type(self.element.element, length), self.address(gang.held(self.offset)))
        if stride == self.count:
            return deinterleave(gang, block)
        return [gang.shuffle(range(n, length, stride), block) for n in range(self.count)]

    def _store_block(self, columns: list[Operand]) -> None:
        self.gang.store(interleave(self.gang, columns), self.address(self.gang.held(self.offset)))

    def _lane_addresses(self, harmless: Operand) -> list[Operand]:
        gang = self.gang
        if self.mask is None and self.buffer.space is not ir.Space.LOCAL:
            return [self.address(_of_lane(gang, self.offset, lane)) for lane in range(gang.width)]
        pointers = self.address(gang.lanes(self.offset))
        if self.mask:
            pointers = self._or_else(pointers, self.mask, harmless)
        return [gang.extract(pointers, lane) for lane in range(gang.width)]

    def _has_gathers(self) -> bool:
        return self.has_masks and self.count == 1 and self.buffer.element.bytes >= 4

    def _gather(self) -> list[Operand]:
        gang = self.gang
        if self._has_gathers():
            pointers = self.address(gang.lanes(self.offset))
            return [self._masked_load("gather", pointers, self.mask or gang.active())]
        pointers_by_lane = self._lane_addresses(self._zeros())
        if self.count == 1:
            return [gang.vector([gang.load(self.element, at) for at in pointers_by_lane])]
        side = _SHUFFLED_BYTES // self.buffer.element.bytes
        if side > 1 and self.count % side == 0 and gang.width % side == 0:
            piece, columns = Type(self.element.element, side), []
            for first in range(0, self.count, side):
                places = (gang.advance(at, self.element, first) for at in pointers_by_lane)
                columns += transpose_squares(gang, [gang.load(piece, at) for at in places])
            return columns
        line = Type(self.element.element, self.count)
        return deinterleave(gang, concatenate(gang, [gang.load(line, p) for p in pointers_by_lane]))

    def _scatter(self, columns: list[Operand]) -> None:
        gang, count = self.gang, self.count
        if self._has_gathers():
            pointers = self.address(gang.lanes(self.offset))
            self._masked_store("scatter", columns[0], pointers, self.mask or gang.active())
            return
        block = interleave(gang, columns)
        for lane, pointer in enumerate(self._lane_addresses(SINK)):
            gang.store(gang.shuffle(range(lane * count, (lane + 1) * count), block), pointer)


class _LocalAccess(Access):
    """A local buffer is a row of lanes for each element, so a uniform index is one register."""

    def address(self, offset: Operand) -> Operand:
        gang = self.gang
        rows = gang.convert("sext", offset, offset.type.of("i64"))
        places = gang.binary("mul", gang.binary("add", rows, self.displacement), gang.width)
        if offset.type.count:
            places = gang.binary("add", places, constant(places.type, range(gang.width)))
        return gang.advance(gang.buffers[self.buffer], self.element, places)

    def _row_address(self) -> Operand:
        gang = self.gang
        row = gang.convert("sext", gang.held(self.offset), I64)
        if self.is_valid != _TRUE and self.mask:
            row = gang.select(gang.any(self.mask), row, constant(I64, -self.displacement))
        return self.address(row)

    def load(self) -> list[Operand]:
        gang = self.gang
        if self.stride != 0:
            return [gang.freeze(*self._gather())]
        row = gang.freeze(gang.load(self.column, self._row_address()))
        if self.is_valid != _TRUE:
            row = gang.select(gang.lanes(self.is_valid), row, zero(self.column))
        return [row]

    def store(self, values: Sequence[ir.Value]) -> None:
        gang = self.gang
        row = gang.convert("zext", gang.lanes(values[0]), self.column)
        if self.stride != 0:
            self._scatter([row])
            return
        pointer = self._row_address()
        if self.mask:
            row = gang.select(self.mask, row, gang.freeze(gang.load(self.column, pointer)))
        gang.store(row, pointer)


def _summed(offset: ir.Value, depth: int = _DEEPEST_SUM) -> tuple[frozenset[ir.Value], int]:
    """Its terms that vary, and the sum of the rest. Neighbours in a stencil differ only in that."""
    if isinstance(offset, ir.Constant):
        return frozenset(), int(offset.number)
    if depth and (op := offset.op) and op.opcode in (opcodes.ADD, opcodes.SUB):
        (terms, number), (others, more) = (_summed(x, depth - 1) for x in op.operands)
        if op.opcode is opcodes.ADD:
            return terms | others, number + more
        if not others:
            return terms, number - more
    return frozenset({offset}), 0


def _of_lane(gang: Gang, offset: ir.Value, lane: int) -> Operand:
    """A uniform term is added last, so that a loop which moves only that extracts no lanes."""
    op = offset.op
    if op and op.opcode is opcodes.ADD and offset not in gang.outlasting:
        for rest, term in op.operands, op.operands[::-1]:
            if gang.strides.of(term) == 0:
                return gang.binary("add", _of_lane(gang, rest, lane), gang.held(term))
    return gang.in_lane(offset, constant(I32, lane))
