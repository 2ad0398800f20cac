"""Lists a lowered kernel as SPIR-V: its control flow and its arithmetic."""

import re
from collections.abc import Callable
from typing import NamedTuple

from cubelet import ir
from cubelet.backends.vulkan.accesses import PLANE_SCOPE, Accesses
from cubelet.backends.vulkan.module import Module
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL, F16, U16, U32, U64

# On floats, signed integers, unsigned ones and bools. A star marks the extended instructions.
_INSTRUCTIONS = {
    opcode: dict(zip("fsub", names.split(), strict=False))
    for opcode, names in {
        opcodes.ADD: "FAdd IAdd IAdd",
        opcodes.SUB: "FSub ISub ISub",
        opcodes.MUL: "FMul IMul IMul",
        opcodes.DIV: "FDiv",
        opcodes.NEG: "FNegate SNegate SNegate",
        opcodes.ABS: "*FAbs *SAbs",
        opcodes.MIN: "- *SMin *UMin",
        opcodes.MAX: "- *SMax *UMax",
        opcodes.QUOTIENT: "- SDiv UDiv",
        opcodes.REMAINDER: "- - UMod",
        opcodes.AND: "- BitwiseAnd BitwiseAnd LogicalAnd",
        opcodes.OR: "- BitwiseOr BitwiseOr LogicalOr",
        opcodes.XOR: "- BitwiseXor BitwiseXor LogicalNotEqual",
        opcodes.NOT: "- Not Not LogicalNot",
        opcodes.MACHINE_SHL: "- ShiftLeftLogical ShiftLeftLogical",
        opcodes.MACHINE_SHR: "- ShiftRightArithmetic ShiftRightLogical",
        opcodes.POPCOUNT: "- BitCount BitCount",
        opcodes.REVERSE_BITS: "- BitReverse BitReverse",
        opcodes.EQ: "FOrdEqual IEqual IEqual LogicalEqual",
        opcodes.NE: "FUnordNotEqual INotEqual INotEqual LogicalNotEqual",
        opcodes.LT: "FOrdLessThan SLessThan ULessThan",
        opcodes.LE: "FOrdLessThanEqual SLessThanEqual ULessThanEqual",
        opcodes.SELECT: "Select Select Select Select",
        opcodes.FMA: "*Fma",
        opcodes.SQRT: "*Sqrt",
        opcodes.FLOOR: "*Floor",
        opcodes.CEIL: "*Ceil",
        opcodes.TRUNC: "*Trunc",
        opcodes.RINT: "*RoundEven",
    }.items()
}
_CONVERSIONS = {"ff": "FConvert", "ss": "SConvert", "uu": "UConvert"}
_ROUNDED = frozenset({"FAdd", "FSub", "FMul", "FDiv", "*Fma"})
_BUILT_INS = {
    opcodes.UNIT_POS: ("LocalInvocationIndex", 1),
    opcodes.CUBE_POS: ("WorkgroupId", 3),
    opcodes.CUBE_COUNT: ("NumWorkgroups", 3),
    opcodes.LANE: ("SubgroupLocalInvocationId", 1),
}


def _kind(type: ir.ScalarType) -> str:
    return "b" if type is BOOL else "f" if type.is_float else "s" if type.is_signed else "u"


class _Labels(NamedTuple):
    end: str
    again: str


class Generator:
    """Jumps pass their values through variables, which every driver turns into registers."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel, self.module = kernel, Module()
        self.emit, self.code = self.module.emit, self.module.code
        self._names: dict[ir.Value, str] = {}
        self._variables: dict[ir.Value, str] = {}
        self._labels: dict[ir.Op, _Labels] = {}
        self._accesses = Accesses(kernel, self.module)
        self._handlers: dict[ir.Opcode, Callable[..., list[str]]] = {
            **self._accesses.handlers,
            **dict.fromkeys(_INSTRUCTIONS, self._compute),
            **dict.fromkeys(_BUILT_INS, self._built_in),
            **dict.fromkeys((opcodes.CAST, opcodes.TRUNCATE), self._convert),
            **dict.fromkeys((opcodes.HALF_BITS, opcodes.HALF_VALUE), self._half),
            **dict.fromkeys((opcodes.EXIT, opcodes.REPEAT), self._jump),
            opcodes.BITCAST: self._bitcast,
            opcodes.LEADING_ZEROS: self._leading_zeros,
            opcodes.PLANE_SHUFFLE: self._shuffle,
            opcodes.PLANE_BALLOT: self._ballot,
            opcodes.IF: self._branch,
            opcodes.LOOP: self._loop,
        }

    def listing(self) -> str:
        self.module.name("%main", self.kernel.name)
        self._region(self.kernel.body)
        self.code.append("OpReturn")
        return self.module.listing(self.kernel.cube_dim)

    def _region(self, region: ir.Region) -> None:
        names, constant, place = self._names, self.module.constant, None
        for op in region:
            if op.location and op.location[:2] != place:
                self.module.locate(*(place := op.location[:2]))
            operands = [
                constant(x) if isinstance(x, ir.Constant) else names[x] for x in op.operands
            ]
            names.update(zip(op.results, self._handlers[op.opcode](op, *operands), strict=True))
            for result in op.results:
                self.module.name(names[result], result.name)
            if op.regions:  # a new block has begun
                place = None

    def _result(self, op: ir.Op, instruction: str, *operands: str) -> str:
        if instruction[0] == "*":
            instruction, operands = "ExtInst", ("%maths", instruction[1:], *operands)
        result = op.results[0]
        return self.emit(instruction, self.module.type(result.type), *operands, hint=_hint(result))

    def _compute(self, op: ir.Op, *operands: str) -> list[str]:
        kind = _kind(op.operands[-1].type)
        if op.opcode is opcodes.ABS and kind == "u":
            return [*operands]
        result = self._result(op, instruction := _INSTRUCTIONS[op.opcode][kind], *operands)
        if instruction in _ROUNDED and not self.kernel.fast_math:
            self.module.decorations.append(f"OpDecorate {result} NoContraction")
        return [result]

    def _convert(self, op: ir.Op, value: str) -> list[str]:
        source, to = _kind(op.operands[0].type), _kind(op.result.type)
        name = _CONVERSIONS.get(source + to, f"Convert{source.upper()}To{to.upper()}")
        return [self._result(op, name, value)]

    def _bitcast(self, op: ir.Op, value: str) -> list[str]:
        is_same = op.operands[0].type.is_float == op.result.type.is_float
        return [value if is_same else self._result(op, "Bitcast", value)]

    def _half(self, op: ir.Op, value: str) -> list[str]:
        for mode in "DenormPreserve", "RoundingModeRTE", "SignedZeroInfNanPreserve":
            self.module.require_mode(mode, 16)
        steps = [("FConvert", F16), ("Bitcast", U16), ("UConvert", U32)]
        if op.opcode is opcodes.HALF_VALUE:
            steps = [("UConvert", U16), ("Bitcast", F16), ("FConvert", op.result.type)]
        for instruction, type in steps:
            value = self.emit(instruction, self.module.type(type), value)
        return [value]

    def _leading_zeros(self, op: ir.Op, value: str) -> list[str]:
        return [self._result(op, "ISub", self.module.u32(31), self._result(op, "*FindUMsb", value))]

    def _built_in(self, op: ir.Op) -> list[str]:
        (name, count), module = _BUILT_INS[op.opcode], self.module
        if op.opcode is opcodes.LANE:
            module.capabilities.add("GroupNonUniform")
        type, decoration = module.words(count), f"OpDecorate {{}} BuiltIn {name}"
        value = self.emit(
            "Load", type, module.global_variable(f"%{name}", "Input", type, decoration)
        )
        return [
            self._result(op, "CompositeExtract", value, str(op.attributes["axis"]))
            if count > 1
            else value
        ]

    def _shuffle(self, op: ir.Op, *operands: str) -> list[str]:
        self.module.capabilities.add(name := "GroupNonUniformShuffle")
        return [self._result(op, name, self.module.u32(PLANE_SCOPE), *operands)]

    def _ballot(self, op: ir.Op, condition: str) -> list[str]:
        module, count = self.module, op.result.type.bits // 32
        module.capabilities.add(name := "GroupNonUniformBallot")
        ballot = self.emit(name, module.words(4), module.u32(PLANE_SCOPE), condition)
        words = [
            self.emit("CompositeExtract", module.words(1), ballot, str(n)) for n in range(count)
        ]
        if op.result.type is not U64:
            return words
        return [
            self._result(op, "Bitcast", self.emit("CompositeConstruct", module.words(2), *words))
        ]

    def _open(self, op: ir.Op) -> _Labels:
        for value in op.params + op.results:
            variable = self.module.variable(self.module.type(value.type), _hint(value))
            self._variables[value] = self.module.name(variable, value.name)
        self._labels[op] = _Labels(*map(self.module.fresh, _Labels._fields))
        return self._labels[op]

    def _assign(self, receivers: list[ir.Value], values: tuple[str, ...]) -> None:
        pairs = zip(receivers, values, strict=True)
        self.code += (f"OpStore {self._variables[receiver]} {value}" for receiver, value in pairs)

    def _read(self, values: list[ir.Value]) -> list[str]:
        type = self.module.type
        return [self.emit("Load", type(x.type), self._variables[x], hint=_hint(x)) for x in values]

    def _block(self, region: ir.Region, label: str) -> None:
        self.code += "", f"{label} = OpLabel"
        self._region(region)
        if not region[-1].target:  # it ends in a construct that nothing exits
            self.code.append("OpUnreachable")

    def _branch(self, op: ir.Op, condition: str) -> list[str]:
        end, sides = self._open(op).end, [self.module.fresh("then"), self.module.fresh("else")]
        self.code += (
            f"OpSelectionMerge {end} None",
            f"OpBranchConditional {condition} {' '.join(sides)}",
        )
        for region, label in zip(op.regions, sides, strict=True):
            self._block(region, label)
        self.code += "", f"{end} = OpLabel"
        return self._read(op.results)

    def _loop(self, op: ir.Op, *starts: str) -> list[str]:
        (end, again), head, body = (
            self._open(op),
            self.module.fresh("loop"),
            self.module.fresh("body"),
        )
        self._assign(op.params, starts)
        self.code += f"OpBranch {head}", "", f"{head} = OpLabel"
        self._names.update(zip(op.params, self._read(op.params), strict=True))
        inside = [inner.opcode for inner in ir.walk([op])]
        self.code += f"OpLoopMerge {end} {again} {_loop_control(op, inside)}", f"OpBranch {body}"
        self._block(op.regions[0], body)
        self.code += "", f"{again} = OpLabel"
        if _ends_with_an_atomic(inside):
            self._accesses.barrier(opcodes.SYNC_PLANE)
        self.code += f"OpBranch {head}", "", f"{end} = OpLabel"
        return self._read(op.results)

    def _jump(self, op: ir.Op, *values: str) -> list[str]:
        assert op.target is not None
        self._assign(op.receivers, values)
        self.code.append(f"OpBranch {self._labels[op.target][op.opcode is opcodes.REPEAT]}")
        return []


def _loop_control(loop: ir.Op, inside: list[ir.Opcode]) -> str:
    """NVIDIA's driver would copy a matmul's main loop eight times, past its instruction cache."""
    if loop.attributes.get("unrolls"):
        return "Unroll"
    return "DontUnroll" if {opcodes.FRAGMENT_MULTIPLY, opcodes.SYNC_CUBE} <= {*inside} else "None"


def _ends_with_an_atomic(inside: list[ir.Opcode]) -> bool:
    """After its last barrier. NVIDIA's driver may then split a plane for good, and so hang."""
    telling = opcodes.ATOMIC_WORD, opcodes.SYNC_CUBE, opcodes.SYNC_STORAGE
    found = [opcode for opcode in inside if opcode in telling]
    return len(set(found)) > 1 and found[-1] is opcodes.ATOMIC_WORD


def _hint(value: ir.Value) -> str:
    """Letters alone, so that it is never the name of a type or a constant."""
    return "".join(re.findall("[a-z]+", value.name.lower())) or "v" if value.name else "v"
