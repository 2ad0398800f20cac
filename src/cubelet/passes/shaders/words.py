"""Turns typed, masked accesses into accesses to words.

Shared memory is one array of words, and so is each binding on a target without pointers. There a
store that is narrower than the language allows is two atomic updates, so that it never races with a
store to its neighbour.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL, F16, I32, I64, U32, U64, UNSIGNED
from cubelet.lang.values import Value
from cubelet.passes.rewriting import inline, rewrite
from cubelet.passes.shaders.bits import apply, bitcast, from_words, to_words, zero
from cubelet.passes.shaders.parameters import argument_offsets, read_argument
from cubelet.polyfills import atomics

_TRUE = ir.Constant(BOOL, True)
_ATOMICS = opcodes.ATOMIC, opcodes.ATOMIC_LOAD
QUAD_BYTES = 16


def atomic_u64_buffers(kernel: ir.Kernel) -> list[ir.Buffer]:
    """The shared buffers with atomics of 64 bits, each of which is an array of u64."""
    updated = (op for op in ir.walk(kernel.body) if op.opcode in (*_ATOMICS, opcodes.ATOMIC_WORD))
    buffers = dict.fromkeys(op.buffer for op in updated if op.buffer.space is ir.Space.SHARED)
    return [buffer for buffer in buffers if buffer.element.bits == 64]


def block_bytes(kernel: ir.Kernel) -> int:
    """Of the array that all other shared buffers lie in."""
    apart, offsets = atomic_u64_buffers(kernel), kernel.shared_offsets
    end = max((offsets[x] + x.bytes for x in offsets if x not in apart), default=0)
    return end + -end % QUAD_BYTES


def access_words(kernel: ir.Kernel, has_pointers: bool, has_halves: bool) -> None:
    memory = _Memory(kernel, has_pointers, has_halves)
    rewrite(kernel, memory.rule)
    kernel.body[:0] = memory.prologue.region
    end = block_bytes(kernel)
    for buffer in memory.apart:
        buffer.element, kernel.shared_offsets[buffer] = U64, end
        end += buffer.bytes


class _Memory:
    def __init__(self, kernel: ir.Kernel, has_pointers: bool, has_halves: bool) -> None:
        self.kernel, self.apart = kernel, atomic_u64_buffers(kernel)
        self.has_pointers, self.has_halves = has_pointers, has_halves
        self.prologue = ir.Builder([])
        self.starts = {
            param: read_argument(self.prologue, offset, U64 if has_pointers else U32)
            for param, offset in argument_offsets(kernel)[0].items()
            if isinstance(param, ir.Buffer)
        }
        for param, start in self.starts.items():
            start.name = param.name
        self.sources: dict[ir.Value, tuple[ir.Value, int]] = {}  # a narrow lane's word, and byte
        self.finished: set[ir.Op] = set()

    def rule(self, op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        if op.opcode is opcodes.PREFETCH:
            return []
        if op.opcode in (opcodes.FRAGMENT_LOAD, opcodes.FRAGMENT_STORE):
            if op in self.finished:
                return None
            shared = op.buffers[op.opcode is opcodes.FRAGMENT_LOAD]
            op.operands[0] = _Access(self, op, builder, shared).place(0, QUAD_BYTES)
            op.attributes["pitch"] = op.attributes["pitch"] * shared.element.bytes // QUAD_BYTES
            self.finished.add(op)
            builder.region.append(op)
            return []
        if op.opcode not in (opcodes.LOAD, opcodes.STORE, *_ATOMICS) or op in self.finished:
            return None
        access = _Access(self, op, builder, op.buffer)
        if op.opcode in _ATOMICS:
            return access.masked([op.result.type], access.atomic)
        if op.buffer.space is ir.Space.LOCAL or op.buffer in self.apart:
            return access.masked([value.type for value in op.results], access.in_typed_array)
        return access.load() if op.opcode is opcodes.LOAD else access.masked([], access.store)


class _Access:
    def __init__(self, memory: _Memory, op: ir.Op, builder: ir.Builder, buffer: ir.Buffer) -> None:
        self.memory, self.op, self.builder, self.buffer = memory, op, builder, buffer
        self.size = buffer.element.bytes
        self.by_pointer = memory.has_pointers and buffer.space is ir.Space.GLOBAL
        self.apply = partial(apply, builder)
        self.emit = partial(builder.emit, buffers=[buffer])

    def masked(
        self, types: Sequence[ir.ScalarType], build: Callable[[], list[ir.Value]]
    ) -> list[ir.Value]:
        mask, builder, zeros = self.op.operands[1], self.builder, list[ir.Value](map(zero, types))
        if isinstance(mask, ir.Constant):
            return build() if mask.number else zeros
        branch = builder.construct(opcodes.IF, mask)
        with builder.inside(branch.regions[0]):
            builder.jump(opcodes.EXIT, branch, build())
        with builder.inside(branch.regions[1]):
            builder.jump(opcodes.EXIT, branch, zeros)
        return [branch.add_result(type) for type in types]

    def address(self, byte: int) -> tuple[ir.Value, int]:
        """In bytes: a value, and a constant to add to it."""
        offset, cast = self.op.operands[0], self.builder.cast
        byte += self.op.attributes.get("displacement", 0) * self.size
        if self.buffer.space is ir.Space.SHARED:
            start = self.memory.kernel.shared_offsets[self.buffer]
            return self.apply(opcodes.MUL, cast(offset, I32), self.size), start + byte
        offset = cast(cast(offset, I64), U64) if self.by_pointer else cast(offset, U32)
        scaled = self.apply(opcodes.MUL, offset, self.size)
        return self.apply(opcodes.ADD, self.memory.starts[self.buffer], scaled), byte

    def place(self, byte: int, width: int) -> ir.Value:
        """Of the unit of that width which holds the byte."""
        varying, constant = self.address(byte)
        if self.by_pointer:
            return self.apply(opcodes.ADD, varying, constant)
        # A constant that is added last becomes part of the instruction.
        last = constant - constant % width if varying.type is I32 else 0
        address = self.apply(opcodes.ADD, varying, constant - last)
        units = self.apply(opcodes.MACHINE_SHR, address, width.bit_length() - 1)
        return self.builder.cast(self.apply(opcodes.ADD, units, last // width), U32)

    def shift_in_word(self, byte: int) -> ir.Value:
        address = self.builder.cast(self.apply(opcodes.ADD, *self.address(byte)), U32)
        return self.apply(opcodes.MUL, self.apply(opcodes.AND, address, 3), 8)

    def pieces(self, count: int) -> Iterator[tuple[int, int]]:
        """The first byte and the width of each access, as wide as the alignment allows."""
        alignment, total, byte = (
            self.op.attributes.get("alignment", self.size),
            count * self.size,
            0,
        )
        for width in (16, 8, 4, 2, 1) if self.by_pointer else (16, 4, 2, 1):
            while width <= min(alignment, total - byte):
                yield byte, width
                byte += width

    def can_reach(self, width: int) -> bool:
        """Whether one access can be of just so many bytes."""
        is_half = self.memory.has_halves and self.buffer.element is F16
        return width >= 4 or self.by_pointer or (is_half and "is_uniform" not in self.op.attributes)

    def load(self) -> list[ir.Value]:
        pieces = list(self.pieces(len(self.op.results)))
        starts = [start for byte, width in pieces for start in range(byte, byte + width, 4)]
        loaded = self.masked(
            [U32] * len(starts), lambda: [word for x in pieces for word in self.load_piece(*x)]
        )
        words, lanes = dict(zip(starts, loaded, strict=True)), []
        for byte in range(0, len(self.op.results) * self.size, self.size):
            start = next(start for start in range(byte, -1, -1) if start in words)
            low = self.apply(opcodes.MACHINE_SHR, words[start], 8 * (byte - start))
            lanes.append(
                from_words(self.builder, [low, words.get(byte + 4, low)], self.buffer.element)
            )
            if not isinstance(lanes[-1], ir.Constant) and self.buffer.element is not BOOL:
                self.memory.sources[lanes[-1]] = words[start], byte - start
        return lanes

    def load_piece(self, byte: int, width: int) -> list[ir.Value]:
        unit = width if self.can_reach(width) else 4
        is_uniform: Any = {"is_uniform": True} if self.op.attributes.get("is_uniform") else {}
        place, results = self.place(byte, unit), [U32] * max(width // 4, 1)
        load = self.emit(opcodes.LOAD_WORDS, place, results=results, bytes=unit, **is_uniform)
        if unit == width:
            return load.results
        return [self.apply(opcodes.MACHINE_SHR, load.result, self.shift_in_word(byte))]

    def store(self) -> list[ir.Value]:
        lanes, size = self.op.operands[2:], self.size
        for byte, width in self.pieces(len(lanes)):
            if size == 8:
                halves = [
                    x for lane in lanes[byte // 8 :][:2] for x in to_words(self.builder, lane)
                ]
                words = halves[byte % 8 // 4 :][: width // 4]
            else:
                count = min(width, 4) // size
                starts = range(byte // size, (byte + width) // size, count)
                words = [self.word(lanes[first : first + count]) for first in starts]
            if self.can_reach(width):
                self.emit(opcodes.STORE_WORDS, self.place(byte, width), *words, bytes=width)
                continue
            place, shift = self.place(byte, 4), self.shift_in_word(byte)
            field = self.apply(opcodes.MACHINE_SHL, ir.Constant(U32, 256**width - 1), shift)
            bits = self.apply(opcodes.MACHINE_SHL, words[0], shift)
            for kind, operand in (
                ("and", self.apply(opcodes.OR, self.builder.compute(opcodes.NOT, field), bits)),
                ("or", bits),
            ):
                self.emit(
                    opcodes.ATOMIC_WORD, place, operand, results=[U32], kind=kind, order="relaxed"
                )
        return []

    def word(self, lanes: Sequence[ir.Value]) -> ir.Value:
        """Lanes that were loaded as a word are never taken apart."""
        sources = [self.memory.sources.get(lane) for lane in lanes]
        if sources[0] and sources == [(sources[0][0], byte) for byte in range(0, 4, self.size)]:
            return sources[0][0]
        fields = (
            self.apply(opcodes.MACHINE_SHL, to_words(self.builder, lane)[0], 8 * self.size * number)
            for number, lane in enumerate(lanes)
        )
        return reduce(partial(self.apply, opcodes.OR), fields)

    def in_typed_array(self) -> list[ir.Value]:
        op, element, loaded = self.op, self.buffer.element, []
        stored = U64 if self.buffer in self.memory.apart else element
        first = op.attributes.get("displacement", 0)
        for number, lane in enumerate(op.results or op.operands[2:], first):
            offset = self.apply(opcodes.ADD, self.builder.cast(op.operands[0], I32), number)
            values = [] if op.results else [bitcast(self.builder, lane, stored)]
            access = self.emit(
                op.opcode, offset, _TRUE, *values, results=[stored] * bool(op.results)
            )
            self.memory.finished.add(access)
            loaded += [bitcast(self.builder, value, element) for value in access.results]
        return loaded

    def atomic(self) -> list[ir.Value]:
        op, element, builder = self.op, self.buffer.element, self.builder
        kind, order = op.attributes.get("kind", "load"), op.attributes["order"]
        needs_value = kind in ("min", "max") or (kind == "add" and element.is_float)
        type = element if needs_value else UNSIGNED[max(element.bits, 32)]
        if self.buffer in self.memory.apart:
            place = builder.cast(op.operands[0], U32)
        else:
            place = self.place(0, 4)

        def update(kind: str, *values: ir.Value) -> ir.Value:
            options: dict[str, Any] = {"results": [type], "kind": kind, "order": order}
            if kind == "load":
                options["order"] = "acquire" if "acq" in order else "relaxed"
            return self.emit(opcodes.ATOMIC_WORD, place, *values, **options).result

        if self.size >= 4:
            values = [bitcast(builder, value, type) for value in op.operands[2:]]
            return [bitcast(builder, update(kind, *values), element)]
        if self.by_pointer:
            place = self.apply(opcodes.AND, place, ~3)
        shift = self.shift_in_word(0)
        if kind == "load":
            word = update(kind)
        else:
            fields: list[ir.Value] = [ir.Constant(U32, 256**self.size - 1)]
            fields += [to_words(builder, value)[0] for value in op.operands[2:]]
            shifted = (Value.of(self.apply(opcodes.MACHINE_SHL, x, shift)) for x in fields)

            def on_values(kind: str, *values: Value) -> Value:
                return Value.of(update(kind, *(value.ir for value in values)))

            word = inline(self.memory.kernel, builder, atomics.swap_in_word, on_values, *shifted).ir
        return [from_words(builder, [self.apply(opcodes.MACHINE_SHR, word, shift)], element)]
