"""What CUDA adds to C++: the kernel's head, positions, records, and narrow floats."""

from collections.abc import Sequence

from cubelet import ir
from cubelet.backends import cpp
from cubelet.backends.cpp import prints, type_name
from cubelet.ir import opcodes
from cubelet.ir.types import BF16, BOOL, F16, F32, UNSIGNED
from cubelet.runtime import records

_CONSTRAINTS = {"f32": "f", "f64": "d"}
_CONSTRAINTS_BY_BITS = {16: "h", 32: "r", 64: "l"}
_CONVERSIONS = {
    (F16, F32): "cvt.f32.f16",
    (F32, F16): "cvt.rn.f16.f32",
    (F32, BF16): "cvt.rn.bf16.f32",
}
_TENSOR_MAP = "struct alignas(64) TensorMap { u64 opaque[16]; };"
_OPAQUE = 'DEVICE u32 opaque(u32 x) { asm("" : "+r"(x)); return x; }'
_RESERVE = """\
// Once a log is full, its cursor is only read: a million stray units must not queue for it.
DEVICE u64* reserve(u64* cursor, u64* log, u64 capacity, u64 words) {
  if (*(volatile u64*)cursor > capacity) return nullptr;
  const u64 first = atomicAdd(cursor, words);
  return first + words <= capacity ? log + first : nullptr;
}"""


def constraint(type: ir.ScalarType) -> str:
    """The letter that gives inline PTX a register of that type."""
    return _CONSTRAINTS.get(type.name) or _CONSTRAINTS_BY_BITS[type.bits]


class Dialect(cpp.Printer):
    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        self.entry = f"{self.plain(kernel.name) or 'cubelet'}_kernel"
        self._sites = {op: number for number, op in enumerate(records.reports(kernel))}

    def source(self) -> str:
        params = [self._parameter(param) for param in self.kernel.params]
        params += ["u64* cursors", "u64* logs", "u32 first_site"] * bool(self._sites)
        if self.layout.total_bytes:
            self.line("extern __shared__ __align__(1024) u8 shared[];")
        self.body("shared")
        return "\n".join(
            [
                "#define DEVICE static __device__ __forceinline__",
                "#define TABLE static __device__ __align__(16) const",
                cpp.TYPEDEFS,
                *self.helpers,
                f'extern "C" __global__ void {self._attributes()}',
                f"{self.entry}({', '.join(params)}) {{",
                *self.lines,
                "}\n",
            ]
        )

    def _parameter(self, param: ir.Param | ir.Buffer | ir.TensorMap) -> str:
        if isinstance(param, ir.TensorMap):
            self.helpers[_TENSOR_MAP] = None
            return f"const __grid_constant__ TensorMap {self.name(param)}"
        if isinstance(param, ir.Buffer):
            return f"{self.stored_type(param)}* {self.name(param)}"
        return f"{type_name(param.type)} {self.name(param)}"

    def _attributes(self) -> str:
        kernel = self.kernel
        # Groups can trade registers only if the cube is known to get all that there are.
        is_alone = any(op.opcode is opcodes.SET_REGISTERS for op in ir.walk(kernel.body))
        cluster = f" __cluster_dims__({kernel.cluster_dim}, 1, 1)" * (kernel.cluster_dim > 1)
        return f"__launch_bounds__({kernel.cube_dim}{', 1' * is_alone}){cluster}"

    def instruction(self, mnemonic: str, result: ir.ScalarType, *operands: ir.Value) -> str:
        """A call of one pure PTX instruction."""
        name = mnemonic.lower().replace(".", "_")
        params = ", ".join(f"{type_name(x.type)} x{n}" for n, x in enumerate(operands))
        inputs = ", ".join(f'"{constraint(x.type)}"(x{n})' for n, x in enumerate(operands))
        text = f"{mnemonic} {', '.join(f'%{n}' for n in range(len(operands) + 1))};"
        statement = f'asm("{text}" : "={constraint(result)}"(y) : {inputs});'
        body = f"{type_name(result)} y; {statement} return y;"
        self.helpers[f"DEVICE {type_name(result)} {name}({params}) {{ {body} }}"] = None
        return f"{name}({', '.join(map(self.name, operands))})"

    def word(self, lanes: Sequence[ir.Value]) -> str:
        """One instruction rounds two f32 values and packs them."""
        casts = [lane.op for lane in lanes if lane.op and lane.op.opcode is opcodes.CAST]
        is_pair = len(casts) == len(lanes) == 2 and lanes[0].type in (F16, BF16)
        if is_pair and self.kernel.target.supports(ir.Feature.BF16_CASTS):
            low, high = (cast.operands[0] for cast in casts)
            return self.instruction(f"cvt.rn.{lanes[0].type}x2.f32", UNSIGNED[32], high, low)
        return super().word(lanes)

    @prints(opcodes.CAST)
    def _cast(self, op: ir.Op) -> None:
        if mnemonic := _CONVERSIONS.get((op.operands[0].type, op.result.type)):
            self.define(op.result, self.instruction(mnemonic, op.result.type, *op.operands))
        else:
            self.compute(op)

    @prints(opcodes.ADD, opcodes.SUB, opcodes.MUL, opcodes.NEG, opcodes.ABS)
    def _wrapping(self, op: ir.Op) -> None:
        """ptxas may widen `neg.s16` without wrapping, so nothing may be narrowed into one."""
        if op.result.type.is_integer and op.result.type.bits == 16:
            self.helpers[_OPAQUE] = None
            self.define(op.result, f"opaque({cpp.expression(op, self.operands(op))})")
        else:
            self.compute(op)

    @prints(opcodes.MIN, opcodes.MAX)
    def _extreme(self, op: ir.Op) -> None:
        if op.result.type is F32:
            self.define(op.result, self.instruction(f"{op.opcode.name}.NaN.f32", F32, *op.operands))
        else:
            self.compute(op)

    @prints(opcodes.POPCOUNT)
    def _popcount(self, op: ir.Op) -> None:
        self.define(
            op.result, f"__popc{'ll' * (op.result.type.bits == 64)}({self.operands(op)[0]})"
        )

    @prints(opcodes.UNIT_POS, opcodes.CUBE_POS, opcodes.CUBE_COUNT)
    def _position(self, op: ir.Op) -> None:
        registers = {opcodes.UNIT_POS: "threadIdx", opcodes.CUBE_POS: "blockIdx"}
        axis = "xyz"[op.attributes.get("axis", 0)]
        self.define(op.result, f"{registers.get(op.opcode, 'gridDim')}.{axis}")

    @prints(opcodes.SYNC_CUBE, opcodes.SYNC_STORAGE, opcodes.SYNC_PLANE)
    def _sync(self, op: ir.Op) -> None:
        self.line("__syncwarp();" if op.opcode is opcodes.SYNC_PLANE else "__syncthreads();")

    @prints(opcodes.PLANE_BROADCAST, opcodes.PLANE_SHUFFLE)
    def _shuffle(self, op: ir.Op) -> None:
        value, lane = self.operands(op)
        self.define(op.result, f"__shfl_sync(~0u, +{value}, {lane})")  # + widens a narrow type

    @prints(opcodes.PLANE_BALLOT)
    def _ballot(self, op: ir.Op) -> None:
        self.define(op.result, f"__ballot_sync(~0u, {self.operands(op)[0]})")

    @prints(opcodes.SHARED_ADDRESS)
    def _shared_address(self, op: ir.Op) -> None:
        start = f"u32(__cvta_generic_to_shared(shared)) + {self.layout.offsets[op.buffer]}"
        self.define(op.result, f"{start} + u32({self.operands(op)[0]}) * {op.buffer.element.bytes}")

    @prints(opcodes.REPORT)
    def _report(self, op: ir.Op) -> None:
        self.helpers[_RESERVE] = None
        log = records.LOGS[op.attributes["site"].kind]
        words = [f"first_site + {self._sites[op]}"]
        for value in op.operands:
            text = self.name(value)
            words.append(
                text if value.type is BOOL else f"bitcast<{UNSIGNED[value.type.bits]}>({text})"
            )
        place = f"cursors + {log.number}, logs + {log.start}, {log.capacity}, {len(words)}"
        with self.braces(f"if (u64* record = reserve({place}))"):
            self.line(" ".join(f"record[{n}] = {word};" for n, word in enumerate(words)))
