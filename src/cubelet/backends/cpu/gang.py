"""The state of code generation for a gang: the units that run on one vector's lanes.

A value with a lane stride is held as lane 0's scalar, and any other as a vector. Code runs only
while some lane is active. Inactive lanes hold junk, but never LLVM's poison.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from cubelet import ir
from cubelet.backends.cpu.assembly import I8, I64, POINTER, Assembler, Operand, Type, constant
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL, F32, F64
from cubelet.passes.alignment import is_wide_access
from cubelet.passes.lane_strides import LaneStrides
from cubelet.passes.uniformity import unit_division

LARGE_KERNEL = 2000  # operations; past this, a smaller output matters more to compile time
_NARROWEST_ROW = 8
_FEWEST_POINTS, _MOST_WIDE_VALUES = 4, 16  # of a light stencil; wide values have 64 bits
_COMPARISONS = opcodes.LT, opcodes.LE, opcodes.EQ, opcodes.NE
_WORK_FOR_A_GATHER, _WORK_OF_A_FLOAT = 12, 3  # in operations on integers


def element(type: ir.ScalarType) -> str:
    """A narrow float is held as its bits."""
    return {BOOL: "i1", F32: "float", F64: "double"}.get(type, f"i{type.bits}")


def stored(type: ir.ScalarType) -> str:
    return "i8" if type is BOOL else element(type)


def gang_width(kernel: ir.Kernel) -> int:
    """A plane; or, if nothing can tell, a row of the cube, so that neighbours stay neighbours."""
    ops, most = list(ir.walk(kernel.body)), 1 << (kernel.cube_dim - 1).bit_length()
    width = min(kernel.target.plane_dim, most)
    if any(op.opcode.convergence is ir.Scope.PLANE for op in ops):
        return width
    if kernel.is_independent and _would_only_diverge_and_gather(kernel, width):
        return 1
    if _is_light(ops):  # four registers hide more latency than two, and share one bounds check
        width = min(2 * width, most)
    rows = (math.gcd(unit_division(op)[0], width) for op in ops)
    return min((row for row in rows if row >= _NARROWEST_ROW), default=width)


def _would_only_diverge_and_gather(kernel: ir.Kernel, width: int) -> bool:
    """Then plain scalar code is faster, since a gather costs as much as its lanes' loads."""
    loops = [op for op in ir.walk(kernel.body) if op.opcode is opcodes.LOOP]
    if not loops:
        return False
    strides = LaneStrides(kernel, width)
    ops = list(dict.fromkeys(ir.walk(loops)))
    accesses = (op for op in ops if op.buffers and op.buffer.space is ir.Space.GLOBAL)
    gathers = sum(strides.of(op.operands[0]) is None for op in accesses)
    types = [op.result.type for op in ops if op.opcode.is_pure]
    work = sum(_WORK_OF_A_FLOAT if type.is_float else type is not BOOL for type in types)
    return not strides.divergent.isdisjoint(loops) and work < _WORK_FOR_A_GATHER * gathers


def _is_light(ops: list[ir.Op]) -> bool:
    """Whether a kernel keeps few registers busy."""
    if any(is_wide_access(op) or op.opcode is opcodes.LOOP or op.opcode.convergence for op in ops):
        return False
    wide = sum(result.type.bits > 32 for op in ops for result in op.results)
    return len(ops) < LARGE_KERNEL and wide <= _MOST_WIDE_VALUES * _is_stencil(ops)


def _is_stencil(ops: list[ir.Op]) -> bool:
    """It has many bounds checks to share, and no masks from wide lanes, which would be slow."""
    compares = any(op.opcode in _COMPARISONS and op.operands[0].type is F64 for op in ops)
    return sum(op.opcode is opcodes.LOAD for op in ops) >= _FEWEST_POINTS and not compares


class Gang(Assembler):
    def __init__(self, kernel: ir.Kernel, width: int) -> None:
        super().__init__()
        self.kernel = kernel
        self.width, self.cache_line_bytes = width, kernel.target.cache_line_bytes
        self.is_large = sum(1 for _ in ir.walk(kernel.body)) > LARGE_KERNEL
        self.prefetched = {x.buffer for x in ir.walk(kernel.body) if x.opcode is opcodes.PREFETCH}
        self.read_ahead: set[Hashable] = set()  # the rows that a prefetch already leads
        self.count = -(-kernel.cube_dim // self.width)  # of gangs in a cube
        self.strides = LaneStrides(kernel, self.width)
        self.mask: Operand | None = None  # the active lanes, or None if all are
        self.positions: dict[tuple[ir.Opcode, int], Operand] = {}
        self.buffers: dict[ir.Buffer, Operand] = {}
        # A gang's own memory, for what outlasts a barrier and what is too large for the stack.
        self.context, self.context_bytes = Operand(POINTER, "%context"), 0
        self.outlasting: set[ir.Value] = set()
        self._held: dict[ir.Value, Operand] = {}
        self._spilled: dict[ir.Value, int] = {}

    def reserve(self, byte_count: int) -> int:
        """An offset in the context."""
        alignment = min(1 << (byte_count - 1).bit_length(), self.cache_line_bytes)
        offset = self.context_bytes + -self.context_bytes % alignment
        self.context_bytes = offset + byte_count
        return offset

    def is_vector(self, value: ir.Value) -> bool:
        return self.strides.of(value) is None

    def type_of(self, value: ir.Value) -> Type:
        return Type(element(value.type), self.width if self.is_vector(value) else 0)

    def define(self, value: ir.Value, operand: Operand) -> None:
        if self.is_vector(value) and not operand.type.count:
            operand = self.splat(operand, self.width)
        elif operand.type.count and not self.is_vector(value):
            operand = self.extract(operand, 0)
        self._held[value] = operand
        if value in self.outlasting:
            self._spilled[value] = self.reserve(value.type.bytes * (operand.type.count or 1))
            self.store(operand, self.advance(self.context, I8, self._spilled[value]))

    def held(self, value: ir.Value) -> Operand:
        if isinstance(value, ir.Constant):
            return Operand(Type(element(value.type)), _literal(value))
        if value in self._spilled:
            place = self.advance(self.context, I8, self._spilled[value])
            return self.load(self.type_of(value), place)
        return self._held[value]

    def lanes(self, value: ir.Value) -> Operand:
        operand, stride = self.held(value), self.strides.of(value)
        if stride is None:
            return operand
        operand = self.splat(operand, self.width)
        if not stride:
            return operand
        steps = [lane * stride % (1 << value.type.bits) for lane in range(self.width)]
        return self.binary("add", operand, constant(operand.type, steps))

    def held_like(self, value: ir.Value, model: ir.Value) -> Operand:
        return self.lanes(value) if self.is_vector(model) else self.held(value)

    def in_lane(self, value: ir.Value, lane: Operand) -> Operand:
        if self.strides.of(value) == 0:
            return self.held(value)
        return self.extract(self.lanes(value), lane)

    def active(self) -> Operand:
        return self.mask or constant(Type("i1", self.width), "true")

    def active_and(self, condition: Operand) -> Operand:
        return self.binary("and", self.mask, condition) if self.mask else condition

    def first_lane(self, bits: Operand) -> Operand:
        return self.intrinsic("cttz", bits, constant(Type("i1"), "false"))

    @contextmanager
    def each_lane(self, mask: Operand) -> Iterator[Operand]:
        """A loop over the lanes of a mask, in order."""
        remaining, head, end = self.slot(I64), self.label("lanes"), self.label("end")
        self.store(self.convert("zext", self.bits(mask), I64), remaining)
        self.enter(head)
        bits = self.load(I64, remaining)
        self.proceed_if(self.binary("icmp ne", bits, 0), end)
        yield self.first_lane(bits)
        self.store(self.binary("and", bits, self.binary("sub", bits, 1)), remaining)
        self.jump(head)
        self.begin(end)


def _literal(value: ir.Constant) -> str:
    if value.type is F32 and value.number != value.number:  # a conversion could change its bits
        return f"0x{value.bits >> 31 << 63 | 0x7FF << 52 | (value.bits & 0x7FFFFF) << 29:016X}"
    if value.type in (F32, F64):
        return f"0x{struct.pack('>d', value.number).hex().upper()}"
    return str(value.bits)


Emitter: TypeAlias = Callable[[Gang, ir.Op], None]
EMITTERS: dict[ir.Opcode, Emitter] = {}


def emits(*handled: ir.Opcode) -> Callable[[Emitter], Emitter]:
    def register(emitter: Emitter) -> Emitter:
        EMITTERS.update(dict.fromkeys(handled, emitter))
        return emitter

    return register


@emits(opcodes.UNIT_POS, opcodes.CUBE_POS, opcodes.CUBE_COUNT)
def _position(gang: Gang, op: ir.Op) -> None:
    position = gang.positions[op.opcode, op.attributes.get("axis", 0)]
    gang.define(op.result, gang.convert("trunc", position, gang.type_of(op.result)))
