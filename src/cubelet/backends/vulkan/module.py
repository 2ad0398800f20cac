"""A SPIR-V module as it is being listed. Types and constants are declared when first named."""

import itertools
import math

from cubelet import ir
from cubelet.backends.vulkan.assembler import quoted
from cubelet.ir.types import BF16, BOOL, F16, F64, U32, UNSIGNED

_INTEGER_CAPABILITIES = {8: "Int8", 16: "Int16", 64: "Int64"}
_FLOAT_CAPABILITIES = {F16: "Float16", BF16: "BFloat16TypeKHR", F64: "Float64"}
_EXTENSIONS = {
    "CooperativeMatrixKHR": "SPV_KHR_cooperative_matrix",
    "BFloat16TypeKHR": "SPV_KHR_bfloat16",
    "AtomicFloat32AddEXT": "SPV_EXT_shader_atomic_float_add",
    "AtomicFloat64AddEXT": "SPV_EXT_shader_atomic_float_add",
}


class Module:
    def __init__(self) -> None:
        self.capabilities = {"Shader", "VulkanMemoryModel", "PhysicalStorageBufferAddresses"}
        self.modes: set[str] = set()
        self.decorations: list[str] = []
        self.code: list[str] = []
        self._declarations: dict[str, str] = {}
        self._interface: list[str] = []
        self._variables: list[str] = []
        self._types: dict[ir.ScalarType, str] = {}
        self._numbers = itertools.count()
        self._files: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def fresh(self, hint: str = "v") -> str:
        return f"%{hint}_{next(self._numbers)}"

    def name(self, identifier: str, name: str) -> str:
        """Tells debuggers what Python calls it."""
        if name:
            self._names.setdefault(identifier, name)
        return identifier

    def locate(self, filename: str, line: int) -> None:
        """Tells profilers where the code that follows comes from, up to the end of its block."""
        if filename not in self._files:
            self._files[filename] = self.fresh("file")
        self.code.append(f"OpLine {self._files[filename]} {line} 0")

    def emit(self, instruction: str, type: str, *operands: str, hint: str = "v") -> str:
        result = self.fresh(hint)
        self.code.append(f"{result} = Op{instruction} {type} {' '.join(operands)}")
        return result

    def declare(self, name: str, definition: str, *decorations: str) -> str:
        if name not in self._declarations:
            self._declarations[name] = definition
            self.decorations += (text.format(name) for text in decorations)
        return name

    def type(self, type: ir.ScalarType) -> str:
        """Integers have no sign: each instruction says how it reads them."""
        if type not in self._types:
            if type is BOOL:
                name, definition, capability = "%bool", "OpTypeBool", None
            elif type.is_float:
                definition = f"OpTypeFloat {type.bits}{' BFloat16KHR' * (type is BF16)}"
                name, capability = f"%{type}", _FLOAT_CAPABILITIES.get(type)
                if type.bits >= 32:
                    self.require_mode("SignedZeroInfNanPreserve", type.bits)
            else:
                name, definition = f"%u{type.bits}", f"OpTypeInt {type.bits} 0"
                capability = _INTEGER_CAPABILITIES.get(type.bits)
            self.capabilities.update([capability] if capability else [])
            self._types[type] = self.declare(name, definition)
        return self._types[type]

    def require_mode(self, name: str, bits: int) -> None:
        self.capabilities.add(name)
        self.modes.add(f"{name} {bits}")

    def words(self, count: int) -> str:
        word = self.type(U32)
        return self.declare(f"%u32x{count}", f"OpTypeVector {word} {count}") if count > 1 else word

    def array(self, element: str, length: int) -> str:
        return self.declare(f"{element}_by_{length}", f"OpTypeArray {element} {self.u32(length)}")

    def pointer(self, storage: str, type: str) -> str:
        return self.declare(f"{type}_in_{storage}", f"OpTypePointer {storage} {type}")

    def u32(self, number: int) -> str:
        return self.declare(f"%u32_is_{number}", f"OpConstant {self.type(U32)} {number}")

    def constant(self, constant: ir.Constant) -> str:
        kind, type = constant.type, self.type(constant.type)
        if kind is BOOL:
            return self.declare(f"%{constant.number}", f"OpConstant{constant.number} {type}")
        if kind.is_float and not math.isfinite(constant.number):
            bits = self.constant(ir.Constant(UNSIGNED[kind.bits], constant.bits))
            return self.emit("Bitcast", type, bits)
        number = repr(constant.number if kind.is_float else constant.bits)
        spelling = number.replace("-", "minus").replace("+", "").replace(".", "_")
        return self.declare(f"{type}_is_{spelling}", f"OpConstant {type} {number}")

    def variable(self, type: str, hint: str) -> str:
        name = self.fresh(hint)
        self._variables.append(f"{name} = OpVariable {self.pointer('Function', type)} Function")
        return name

    def global_variable(self, name: str, storage: str, type: str, *decorations: str) -> str:
        if name not in self._declarations:
            self._interface.append(name)
        return self.declare(
            name, f"OpVariable {self.pointer(storage, type)} {storage}", *decorations
        )

    def listing(self, cube_dim: int) -> str:
        extensions = {_EXTENSIONS[name] for name in self.capabilities if name in _EXTENSIONS}
        modes = [f"LocalSize {cube_dim} 1 1", *sorted(self.modes)]
        return "\n".join(
            [
                *(f"OpCapability {name}" for name in sorted(self.capabilities)),
                *(f'OpExtension "{name}"' for name in sorted(extensions)),
                '%maths = OpExtInstImport "GLSL.std.450"',
                "OpMemoryModel PhysicalStorageBuffer64 Vulkan",
                f'OpEntryPoint GLCompute %main "main" {" ".join(self._interface)}',
                *(f"OpExecutionMode %main {mode}" for mode in modes),
                *(f"{file} = OpString {quoted(name)}" for name, file in self._files.items()),
                *(f"OpSource Unknown 0 {file}" for file in self._files.values()),
                *(f"OpName {named} {quoted(name)}" for named, name in self._names.items()),
                *self.decorations,
                *(f"{name} = {definition}" for name, definition in self._declarations.items()),
                "%void = OpTypeVoid",
                "%procedure = OpTypeFunction %void",
                "",
                "%main = OpFunction %void None %procedure",
                "%start = OpLabel",
                *self._variables,
                *self.code,
                "OpFunctionEnd\n",
            ]
        )
