"""What only HIP has: half floats, planes of 32 or 64, and the WMMA and MFMA instructions."""

from collections.abc import Sequence

from cubelet import ir
from cubelet.backends import cpp
from cubelet.backends.cpp import prints, type_name
from cubelet.ir import opcodes
from cubelet.ir.matrix_units import OperandLayout
from cubelet.ir.types import BF16, F16, F32, F64

_VECTOR = "template <class T, int N> using Vector __attribute__((vector_size(sizeof(T) * N))) = T;"
_PLANE_BARRIER = """\
DEVICE void sync_plane() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}"""
_LANE_TYPES = {F16: "_Float16", BF16: "i16", F32: "f32", F64: "f64"}  # as the builtins take them


class Dialect(cpp.GridPrinter):
    bitcast_body = "return __builtin_bit_cast(To, from);"

    def shared_declaration(self) -> str:
        return f"__shared__ __align__(16) u8 shared[{max(self.kernel.shared_bytes, 1)}];"

    def attributes(self) -> str:
        return f"__launch_bounds__({self.kernel.cube_dim})"

    @prints(opcodes.CAST)
    def _cast(self, op: ir.Op) -> None:
        (value,) = self.operands(op)
        if op.result.type is F16:
            # Or a product before it would fuse into an instruction that loses the sign of zero.
            apart = f"__builtin_canonicalizef({value})" if op.operands[0].type is F32 else value
            self.define(op.result, f"bitcast<f16>(_Float16({apart}))")
        elif op.operands[0].type is F16:
            self.define(op.result, f"f32(bitcast<_Float16>({value}))")
        else:
            self.compute(op)

    @prints(opcodes.SYNC_PLANE)
    def _sync_plane(self, op: ir.Op) -> None:
        self.helpers[_PLANE_BARRIER] = None
        self.line("sync_plane();")

    @prints(opcodes.PLANE_BROADCAST, opcodes.PLANE_SHUFFLE)
    def _shuffle(self, op: ir.Op) -> None:
        value, lane = self.operands(op)
        self.define(op.result, f"__shfl(+{value}, {lane})")  # + widens a narrow type

    @prints(opcodes.PLANE_BALLOT)
    def _ballot(self, op: ir.Op) -> None:
        self.define(op.result, f"__ballot({self.operands(op)[0]})")

    @prints(opcodes.PREFETCH)
    def _prefetch(self, op: ir.Op) -> None:
        pass

    @prints(opcodes.MMA)
    def _mma(self, op: ir.Op) -> None:
        instruction, count = op.attributes["instruction"], len(op.results)
        self.helpers[_VECTOR] = None
        registers, sums = op.operands[:-count], op.operands[-count:]
        halves = registers[: len(registers) // 2], registers[len(registers) // 2 :]
        is_wmma, arguments = instruction.name.startswith("wmma"), []
        takes_signs = is_wmma and instruction.a.element.is_integer
        for layout, words in zip((instruction.a, instruction.b), halves, strict=True):
            arguments += [str(layout.element.is_signed).lower()] * takes_signs
            arguments.append(f"bitcast<{_operand_type(layout, is_wmma)}>({self._vector(words)})")
        # Sums wrap, and no lanes are broadcast or exchanged.
        arguments += [self._vector(sums), *(["false"] * takes_signs if is_wmma else ["0"] * 3)]
        name = self.fresh_name("sums")
        self.line(
            f"const auto {name} = __builtin_amdgcn_{instruction.name}({', '.join(arguments)});"
        )
        for number, result in enumerate(op.results):
            self.define(result, f"{name}[{number}]")

    def _vector(self, values: Sequence[ir.Value]) -> str:
        lanes = ", ".join(map(self.name, values))
        return f"Vector<{type_name(values[0].type)}, {len(values)}>{{{lanes}}}"


def _operand_type(layout: OperandLayout, is_wmma: bool) -> str:
    words = len(layout) // layout.per_register
    if not is_wmma and layout.element.is_integer:
        return f"i{32 * words}"
    lane, count = (
        (_LANE_TYPES[layout.element], len(layout)) if layout.element.is_float else ("i32", words)
    )
    return lane if count == 1 else f"Vector<{lane}, {count}>"
