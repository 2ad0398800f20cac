"""What only CUDA has: narrow floats, planes and single instructions."""

from collections.abc import Sequence

from cubelet import ir
from cubelet.backends import cpp
from cubelet.backends.cpp import prints, type_name
from cubelet.ir import opcodes
from cubelet.ir.types import BF16, F16, F32, TF32, UNSIGNED, Specials

_CONSTRAINTS = {"f32": "f", "f64": "d"}
_CONSTRAINTS_BY_BITS = {16: "h", 32: "r", 64: "l"}
_CONVERSIONS = {
    (F16, F32): "cvt.f32.f16",
    (F32, F16): "cvt.rn.f16.f32",
    (F32, BF16): "cvt.rn.bf16.f32",
}
_APPROXIMATIONS = {opcodes.MACHINE_EXP2: "ex2", opcodes.MACHINE_RECIPROCAL: "rcp"}
# Minifloats convert in pairs, of which the low one is used. A pair of e2m1 is one byte.
_NARROWING = """\
DEVICE u8 to_{type}(f32 x) {{
  u32 y;
  asm("{{ .reg .b{bits} p; cvt.rn.satfinite.{type}x2.f32 p, 0f00000000, %1; "
      "cvt.u32.u{bits} %0, p; }}" : "=r"(y) : "f"(x));
  return {result};
}}"""
_WIDENING = """\
DEVICE f32 from_{type}(u32 x) {{
  f32 y;
  asm("{{ .reg .b{bits} p; .reg .b32 q; .reg .b16 a, b; cvt.u{bits}.u32 p, %1; "
      "cvt.rn.f16x2.{type}x2 q, p; mov.b32 {{a, b}}, q; cvt.f32.f16 %0, a; }}" : "=f"(y) : "r"(x));
  return y;
}}"""
_TO_TF32 = """\
DEVICE u32 to_tf32(f32 x) {
  u32 y;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));
  return y & 0xffffe000;
}"""
_TENSOR_MAP = "struct alignas(64) TensorMap { u64 opaque[16]; };"
_OPAQUE = 'DEVICE u32 opaque(u32 x) { asm("" : "+r"(x)); return x; }'


def constraint(type: ir.ScalarType) -> str:
    """The letter that gives inline PTX a register of that type."""
    return _CONSTRAINTS.get(type.name) or _CONSTRAINTS_BY_BITS[type.bits]


class Dialect(cpp.GridPrinter):
    def shared_declaration(self) -> str:
        return "extern __shared__ __align__(1024) u8 shared[];"

    def parameter(self, param: ir.Param | ir.Buffer | ir.TensorMap) -> str:
        if isinstance(param, ir.TensorMap):
            self.helpers[_TENSOR_MAP] = None
            return f"const __grid_constant__ TensorMap {self.name(param)}"
        return super().parameter(param)

    def attributes(self) -> str:
        kernel = self.kernel
        # Groups can trade registers only if the cube is known to get all that there are.
        is_alone = opcodes.SET_REGISTERS in ir.opcodes_in(kernel.body)
        cluster = f" __cluster_dims__({kernel.cluster_dim}, 1, 1)" * (kernel.cluster_dim > 1)
        cubes = 1 if is_alone else kernel.resident_units // kernel.cube_dim
        return f"__launch_bounds__({kernel.cube_dim}{f', {cubes}' * bool(cubes)}){cluster}"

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
        if is_pair and self.kernel.target.has_native(BF16):
            low, high = (cast.operands[0] for cast in casts)
            return self.instruction(f"cvt.rn.{lanes[0].type}x2.f32", UNSIGNED[32], high, low)
        return super().word(lanes)

    @prints(opcodes.CAST)
    def _cast(self, op: ir.Op) -> None:
        (value,), to = op.operands, op.result.type
        narrow = to if to.is_storage else value.type
        fields = {"type": narrow, "bits": 8 if narrow.width == 4 else 16}
        if mnemonic := _CONVERSIONS.get((value.type, to)):
            self.define(op.result, self.instruction(mnemonic, to, value))
        elif to.is_storage:
            result = "x != x ? 0 : y" if to.specials is Specials.NONE else "y"
            helper = _TO_TF32 if to is TF32 else _NARROWING.format(**fields, result=result)
            self.helpers[helper] = None
            self.define(op.result, f"to_{to}({self.name(value)})")
        elif narrow.is_storage:
            self.helpers[_WIDENING.format(**fields)] = None
            self.define(op.result, f"from_{narrow}({self.name(value)} % {1 << narrow.width})")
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

    @prints(*_APPROXIMATIONS)
    def _approximation(self, op: ir.Op) -> None:
        mnemonic = f"{_APPROXIMATIONS[op.opcode]}.approx.ftz.f32"
        self.define(op.result, self.instruction(mnemonic, F32, *op.operands))

    @prints(*opcodes.BYTE_DOTS.values())
    def _dot_bytes(self, op: ir.Op) -> None:
        mnemonic = "dp4a.{}32.{}32".format(*op.opcode.name[-2:])
        self.define(op.result, self.instruction(mnemonic, op.result.type, *op.operands))

    @prints(opcodes.PERMUTE_BYTES)
    def _permute_bytes(self, op: ir.Op) -> None:
        self.define(op.result, "__byte_perm({}, {}, {})".format(*self.operands(op)))

    @prints(*opcodes.PAIR_FMAS.values())
    def _fma_pairs(self, op: ir.Op) -> None:
        element = F16 if op.opcode is opcodes.PAIR_FMAS[F16] else BF16
        self.define(op.result, self.instruction(f"fma.rn.{element}x2", UNSIGNED[32], *op.operands))

    @prints(opcodes.SYNC_PLANE)
    def _sync_plane(self, op: ir.Op) -> None:
        self.line("__syncwarp();")

    @prints(opcodes.PLANE_BROADCAST, opcodes.PLANE_SHUFFLE)
    def _shuffle(self, op: ir.Op) -> None:
        value, lane = self.operands(op)
        self.define(op.result, f"__shfl_sync(~0u, +{value}, {lane})")  # + widens a narrow type

    @prints(opcodes.PLANE_BALLOT)
    def _ballot(self, op: ir.Op) -> None:
        self.define(op.result, f"__ballot_sync(~0u, {self.operands(op)[0]})")

    @prints(opcodes.SHARED_ADDRESS)
    def _shared_address(self, op: ir.Op) -> None:
        start = f"u32(__cvta_generic_to_shared(shared)) + {self.kernel.shared_offsets[op.buffer]}"
        self.define(op.result, f"{start} + u32({self.operands(op)[0]}) * {op.buffer.element.bytes}")
