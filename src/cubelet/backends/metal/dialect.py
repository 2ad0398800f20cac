"""Metal's C++, for a kernel that the shader passes have left with words and local jumps.

Arguments are one buffer of words, and global memory is reached by address, so arrays may overlap.
"""

from cubelet import ir
from cubelet.backends import cpp
from cubelet.backends.cpp import prints, type_name
from cubelet.ir import opcodes
from cubelet.ir.types import BF16, F16, F32, I32, U32
from cubelet.passes.shaders.words import QUAD_BYTES, block_bytes

_PRELUDE = """\
#include <metal_stdlib>
#pragma STDC FP_CONTRACT OFF
using namespace metal;
#define DEVICE static inline
#define bitcast as_type
typedef int i32; typedef long i64; typedef uint u32; typedef ulong u64; typedef float f32;
"""
_INPUTS = [
    "constant u32* arguments [[buffer(0)]]",
    "uint unit_pos [[thread_index_in_threadgroup]]",
    "uint lane [[thread_index_in_simdgroup]]",
    "uint3 cube_pos [[threadgroup_position_in_grid]]",
    "uint3 cube_count [[threadgroups_per_grid]]",
]
_SWAP = """\
DEVICE u32 swap_in_{space}({space} atomic_uint* place, u32 expected, u32 value) {{
  u32 seen = expected;
  while (!atomic_compare_exchange_weak_explicit(
      place, &seen, value, memory_order_relaxed, memory_order_relaxed) && seen == expected) {{}}
  return seen;
}}"""
# A compiler takes vectors and bytes to alias anything, so a word is the only plain scalar.
_UNITS = {1: "uchar", 2: "uchar2", 4: "uint", 8: "uint2", 16: "uint4"}
_ATOMIC_TYPES = {U32: "atomic_uint", I32: "atomic_int", F32: "atomic_float"}
_MATRIX_ELEMENTS = {F16: "half", BF16: "bfloat", F32: "float"}
_BIT_FUNCTIONS = {
    opcodes.POPCOUNT: "popcount",
    opcodes.LEADING_ZEROS: "clz",
    opcodes.REVERSE_BITS: "reverse_bits",
}
_LEAST_LIMIT = 64  # Apple's compiler is reported to break barriers under a limit of one plane
_ALL_MEMORY = "mem_flags::mem_threadgroup | mem_flags::mem_device"
_BARRIERS = {
    opcodes.SYNC_CUBE: "threadgroup_barrier(mem_flags::mem_threadgroup);",
    opcodes.SYNC_STORAGE: f"threadgroup_barrier({_ALL_MEMORY});",
    opcodes.SYNC_PLANE: f"simdgroup_barrier({_ALL_MEMORY});",
}
_EXPRESSIONS = {
    opcodes.UNIT_POS: "unit_pos",
    opcodes.LANE: "lane",
    opcodes.HALF_BITS: "as_type<ushort>(half({}))",
    opcodes.HALF_VALUE: "as_type<half>(ushort({}))",
    opcodes.PLANE_SHUFFLE: "simd_shuffle({}, ushort({}))",
    opcodes.PLANE_BALLOT: "u32(simd_vote::vote_t(simd_ballot({})))",
}


class Dialect(cpp.Printer):
    f32_suffix = ""

    def source(self) -> str:
        if self.kernel.shared_offsets:
            self.line(
                f"threadgroup uint4 shared[{max(block_bytes(self.kernel) // QUAD_BYTES, 1)}];"
            )
        self.body()
        limit = f"[[max_total_threads_per_threadgroup({max(self.kernel.cube_dim, _LEAST_LIMIT)})]]"
        head = f"{limit} kernel void {self.entry}(\n    " + ",\n    ".join(_INPUTS)
        return "\n".join([_PRELUDE, *self.helpers, head + ") {", *self.lines, "}\n"])

    def declare(self, local: ir.Buffer) -> None:
        if local.matrix:
            self.line(
                f"simdgroup_matrix<{_MATRIX_ELEMENTS[local.element]}, 8, 8> {self.name(local)};"
            )
        else:
            self.line(f"{type_name(local.element)} {self.name(local)}[{local.count}];")

    @prints(*_EXPRESSIONS)
    def _expression(self, op: ir.Op) -> None:
        self.define(op.result, _EXPRESSIONS[op.opcode].format(*self.operands(op)))

    @prints(*_BIT_FUNCTIONS)
    def _bit_function(self, op: ir.Op) -> None:
        self.define(op.result, f"{_BIT_FUNCTIONS[op.opcode]}({self.operands(op)[0]})")

    @prints(opcodes.CUBE_POS, opcodes.CUBE_COUNT)
    def _position(self, op: ir.Op) -> None:
        self.define(op.result, f"{op.opcode.name}.{'xyz'[op.attributes['axis']]}")

    @prints(opcodes.ARGUMENT)
    def _argument(self, op: ir.Op) -> None:
        self.define(op.result, f"arguments[{op.attributes['word']}]")

    @prints(*_BARRIERS)
    def _sync(self, op: ir.Op) -> None:
        self.line(_BARRIERS[op.opcode])

    @prints(opcodes.STORE)
    def store(self, op: ir.Op) -> None:
        offset, _, value = self.operands(op)
        self.line(f"{self.name(op.buffer)}[{offset}] = {value};")

    def _pointer(self, op: ir.Op, type: str) -> str:
        place = self.name(op.operands[0])
        if op.buffer.space is ir.Space.SHARED:
            return f"(reinterpret_cast<threadgroup {type}*>(shared) + {place})"
        return f"reinterpret_cast<device {type}*>({place})"

    @prints(opcodes.LOAD_WORDS)
    def _load_words(self, op: ir.Op) -> None:
        size = op.attributes["bytes"]
        loaded = f"*{self._pointer(op, _UNITS[size])}"
        if size <= 4:
            self.define(op.result, f"as_type<ushort>({loaded})" if size == 2 else loaded)
            return
        self.line(f"const {_UNITS[size]} {(name := self.fresh_name('words'))} = {loaded};")
        for result, lane in zip(op.results, "xyzw", strict=False):
            self.define(result, f"{name}.{lane}")

    @prints(opcodes.STORE_WORDS)
    def _store_words(self, op: ir.Op) -> None:
        unit, words = _UNITS[op.attributes["bytes"]], ", ".join(self.operands(op)[1:])
        value = f"as_type<uchar2>(ushort({words}))" if unit == "uchar2" else f"{unit}({words})"
        self.line(f"*{self._pointer(op, unit)} = {value};")

    @prints(opcodes.ATOMIC_WORD)
    def _atomic(self, op: ir.Op) -> None:
        kind, values = op.attributes["kind"], self.operands(op)[1:]
        arguments = [self._pointer(op, _ATOMIC_TYPES[op.result.type]), *values]
        if kind == "cas":  # Metal's own may fail for no reason
            space = "threadgroup" if op.buffer.space is ir.Space.SHARED else "device"
            self.helpers[_SWAP.format(space=space)] = None
            self.define(op.result, f"swap_in_{space}({', '.join(arguments)})")
            return
        name = kind if kind in ("load", "exchange") else f"fetch_{kind}"
        self.define(
            op.result, f"atomic_{name}_explicit({', '.join(arguments)}, memory_order_relaxed)"
        )

    @prints(opcodes.FRAGMENT_FILL)
    def _fill(self, op: ir.Op) -> None:
        element, (value,) = _MATRIX_ELEMENTS[op.buffer.element], self.operands(op)
        value = value if op.buffer.element is F32 else f"as_type<{element}>(ushort({value}))"
        self.line(
            f"{self.name(op.buffer)} = make_filled_simdgroup_matrix<{element}, 8, 8>({value});"
        )

    @prints(opcodes.FRAGMENT_LOAD, opcodes.FRAGMENT_STORE)
    def _move(self, op: ir.Op) -> None:
        is_load = op.opcode is opcodes.FRAGMENT_LOAD
        matrix = op.buffers[not is_load]
        element, place = _MATRIX_ELEMENTS[matrix.element], self.operands(op)[0]
        arguments = [
            self.name(matrix),
            f"reinterpret_cast<threadgroup {element}*>(shared + {place})",
            str(op.attributes["pitch"] * QUAD_BYTES // matrix.element.bytes),
            "ulong2(0, 0)",
            str(op.attributes["is_column_major"]).lower(),
        ]
        self.line(f"simdgroup_{'load' if is_load else 'store'}({', '.join(arguments)});")

    @prints(opcodes.FRAGMENT_MULTIPLY)
    def _multiply(self, op: ir.Op) -> None:
        sums, a, b = map(self.name, op.buffers)
        self.line(f"simdgroup_multiply_accumulate({sums}, {a}, {b}, {sums});")
