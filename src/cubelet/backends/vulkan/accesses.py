"""Instructions on memory: arguments, words, atomics, barriers and fragments."""

from collections.abc import Callable

from cubelet import ir
from cubelet.backends.vulkan.module import Module
from cubelet.ir import opcodes
from cubelet.ir.types import U32, U64, UNSIGNED
from cubelet.passes.shaders.parameters import argument_offsets
from cubelet.passes.shaders.words import QUAD_BYTES, atomic_u64_buffers, block_bytes

CUBE_SCOPE, PLANE_SCOPE, _QUEUE_SCOPE = 2, 3, 5
_BUFFERS, _SHARED, _MAKE_AVAILABLE, _MAKE_VISIBLE = 0x40, 0x100, 0x2000, 0x4000
_ORDERS = {
    "acquire": 0x2 | _MAKE_VISIBLE,
    "release": 0x4 | _MAKE_AVAILABLE,
    "acq_rel": 0x8 | _MAKE_AVAILABLE | _MAKE_VISIBLE,
}
_BARRIERS = {
    opcodes.FENCE_PLANE: (PLANE_SCOPE, _SHARED),
    opcodes.SYNC_PLANE: (PLANE_SCOPE, _SHARED),
    opcodes.SYNC_CUBE: (CUBE_SCOPE, _SHARED),
    opcodes.SYNC_STORAGE: (CUBE_SCOPE, _SHARED | _BUFFERS),
}
_ATOMICS = {"add": "IAdd", "cas": "CompareExchange"}
_USES = {"a": 0, "b": 1, "accumulator": 2}
_ADDRESSED = "PhysicalStorageBuffer"
_FRAGMENT_MOVES = opcodes.FRAGMENT_LOAD, opcodes.FRAGMENT_STORE


class Accesses:
    """Each handler takes an operation and its operands' names, and gives its results' names."""

    def __init__(self, kernel: ir.Kernel, module: Module) -> None:
        self.kernel, self.module, self.emit = kernel, module, module.emit
        self._apart, self._block_bytes = atomic_u64_buffers(kernel), block_bytes(kernel)
        self._argument_words = -(-argument_offsets(kernel)[1] // 4)
        self._variables: dict[ir.Buffer, str] = {}
        self._has_quads = self._orders_buffers = self._has_ordered_atomics = False
        for op in ir.walk(kernel.body):
            is_quad = op.attributes.get("bytes") == QUAD_BYTES
            self._has_quads |= op.opcode in _FRAGMENT_MOVES or (
                is_quad and op.buffer.space is ir.Space.SHARED
            )
            self._has_ordered_atomics |= op.attributes.get("order") in _ORDERS
            self._orders_buffers |= self._has_ordered_atomics or op.opcode is opcodes.SYNC_STORAGE
        self.handlers: dict[ir.Opcode, Callable[..., list[str]]] = {
            opcodes.ARGUMENT: self._argument,
            opcodes.LOAD: self._element,
            opcodes.STORE: self._element,
            opcodes.LOAD_WORDS: self._load_words,
            opcodes.STORE_WORDS: self._store_words,
            opcodes.ATOMIC_WORD: self._atomic,
            opcodes.FRAGMENT_FILL: self._fill_fragment,
            opcodes.FRAGMENT_MULTIPLY: self._multiply_fragments,
            **dict.fromkeys(_FRAGMENT_MOVES, self._move_fragment),
            **dict.fromkeys(_BARRIERS, lambda op: self.barrier(op.opcode)),
        }

    def _argument(self, op: ir.Op) -> list[str]:
        """Arguments that do not fit the push constants lie at the address that is pushed."""
        module, word, u32 = self.module, op.attributes["word"], self.module.type(U32)
        if 4 * self._argument_words <= self.kernel.target.max_argument_bytes:
            array = f"OpTypeArray {u32} {module.u32(self._argument_words)}"
            words = module.declare("%argument_words", array, "OpDecorate {} ArrayStride 4")
            return [self.emit("Load", u32, self._pushed(words, u32, module.u32(word)))]
        u64 = module.type(U64)
        start = self.emit("Load", u64, self._pushed(u64, u64))
        address = self.emit("IAdd", u64, start, module.constant(ir.Constant(U64, 4 * word)))
        return [self.emit("Load", u32, self._at_address(address, u32), "Aligned 4")]

    def _pushed(self, member: str, type: str, *indices: str) -> str:
        module, layout = self.module, ("OpDecorate {} Block", "OpMemberDecorate {} 0 Offset 0")
        block = module.declare("%argument_block", f"OpTypeStruct {member}", *layout)
        variable = module.global_variable("%arguments", "PushConstant", block)
        pointer = module.pointer("PushConstant", type)
        return self.emit("AccessChain", pointer, variable, module.u32(0), *indices)

    def _at_address(self, address: str, type: str) -> str:
        return self.emit("ConvertUToPtr", self.module.pointer(_ADDRESSED, type), address)

    def _in_array(self, buffer: ir.Buffer, index: str) -> str:
        module, element = self.module, self.module.type(buffer.element)
        array, is_local = module.array(element, buffer.count), buffer.space is ir.Space.LOCAL
        if buffer not in self._variables:
            self._variables[buffer] = (
                module.variable(array, "local")
                if is_local
                else module.global_variable(module.fresh("shared"), "Workgroup", array)
            )
            module.name(self._variables[buffer], buffer.name)
        pointer = module.pointer("Function" if is_local else "Workgroup", element)
        return self.emit("AccessChain", pointer, self._variables[buffer], index)

    def _in_block(self, place: str, count: int) -> str:
        module, unit = self.module, 4 if self._has_quads else 1
        array = module.array(module.words(unit), self._block_bytes // (4 * unit))
        block, indices = module.global_variable("%shared", "Workgroup", array), [place]
        if count < unit:
            indices = [
                self.emit(x, module.words(1), place, module.u32(4)) for x in ("UDiv", "UMod")
            ]
        return self.emit(
            "AccessChain", module.pointer("Workgroup", module.words(count)), block, *indices
        )

    def _element(self, op: ir.Op, index: str, mask: str, *value: str) -> list[str]:
        pointer = self._in_array(op.buffer, index)
        options = ["NonPrivatePointer"] * (op.buffer.space is ir.Space.SHARED)
        if op.opcode is opcodes.LOAD:
            return [self.emit("Load", self.module.type(op.buffer.element), pointer, *options)]
        self.module.code.append(" ".join(["OpStore", pointer, *value, *options]))
        return []

    def _place(self, op: ir.Op, place: str) -> tuple[str, str, str]:
        """The type of what is accessed, a pointer to it, and the access's options."""
        module, size = self.module, op.attributes["bytes"]
        type = module.words(size // 4) if size >= 4 else module.type(UNSIGNED[8 * size])
        if op.buffer.space is ir.Space.SHARED:
            return type, self._in_block(place, size // 4), "NonPrivatePointer"
        if size < 4:
            module.capabilities.add(f"StorageBuffer{8 * size}BitAccess")
        options = f"Aligned{'|NonPrivatePointer' * self._orders_buffers} {size}"
        return type, self._at_address(place, type), options

    def _load_words(self, op: ir.Op, place: str) -> list[str]:
        loaded, u32 = self.emit("Load", *self._place(op, place)), self.module.type(U32)
        if len(op.results) > 1:
            return [
                self.emit("CompositeExtract", u32, loaded, str(n)) for n in range(len(op.results))
            ]
        return [self.emit("UConvert", u32, loaded) if op.attributes["bytes"] < 4 else loaded]

    def _store_words(self, op: ir.Op, place: str, *words: str) -> list[str]:
        (type, pointer, options), value = self._place(op, place), words[0]
        if op.attributes["bytes"] != 4:
            value = self.emit("CompositeConstruct" if words[1:] else "UConvert", type, *words)
        self.module.code.append(f"OpStore {pointer} {value} {options}")
        return []

    def _atomic(self, op: ir.Op, place: str, *values: str) -> list[str]:
        module, element, kind = self.module, op.result.type, op.attributes["kind"]
        type, name = module.type(element), _ATOMICS.get(kind, kind.title())
        if element.is_float:
            name = "FAddEXT"
            module.capabilities.add(f"AtomicFloat{element.bits}AddEXT")
        elif element.bits == 64:
            module.capabilities.add("Int64Atomics")
        if kind in ("min", "max"):
            name = "US"[element.is_signed] + name
        if op.buffer.space is ir.Space.GLOBAL:
            pointer, scope = self._at_address(place, type), _QUEUE_SCOPE
        else:
            is_apart, scope = op.buffer in self._apart, CUBE_SCOPE
            pointer = self._in_array(op.buffer, place) if is_apart else self._in_block(place, 1)
        order = op.attributes["order"]
        # A compare-and-swap that fails has written nothing, so it can only acquire.
        orders = [order, *["acquire" * ("acq" in order)] * (kind == "cas")]
        semantics = [_ORDERS[x] | _BUFFERS | _SHARED if x in _ORDERS else 0 for x in orders]
        constants = map(module.u32, (scope, *semantics))
        return [self.emit(f"Atomic{name}", type, pointer, *constants, *reversed(values))]

    def barrier(self, opcode: ir.Opcode) -> list[str]:
        scope, storage = _BARRIERS[opcode]
        # A release must cover what other units wrote before any barrier.
        storage |= _BUFFERS * self._has_ordered_atomics
        operands = " ".join(map(self.module.u32, (scope, _ORDERS["acq_rel"] | storage)))
        if opcode is opcodes.FENCE_PLANE:
            self.module.code.append(f"OpMemoryBarrier {operands}")
        else:
            self.module.code.append(f"OpControlBarrier {self.module.u32(scope)} {operands}")
        return []

    def _component(self, element: ir.ScalarType) -> str:
        unsigned = self.module.type(element)
        if not element.is_signed:
            return unsigned
        return self.module.declare(f"%{element}", f"OpTypeInt {element.bits} 1")

    def _fragment(self, buffer: ir.Buffer) -> tuple[str, str]:
        """Its type and its variable."""
        assert buffer.matrix is not None
        module, (role, rows, columns) = self.module, buffer.matrix
        module.capabilities.add("CooperativeMatrixKHR")
        if buffer.element is ir.types.BF16:
            module.capabilities.add("BFloat16CooperativeMatrixKHR")
        operands = (
            self._component(buffer.element),
            *map(module.u32, (PLANE_SCOPE, rows, columns, _USES[role])),
        )
        definition = f"OpTypeCooperativeMatrixKHR {' '.join(operands)}"
        type = module.declare(f"%{buffer.element}_{role}_{rows}x{columns}", definition)
        if buffer not in self._variables:
            self._variables[buffer] = module.name(module.variable(type, role), buffer.name)
        return type, self._variables[buffer]

    def _set_fragment(self, buffer: ir.Buffer, instruction: str, *operands: str) -> list[str]:
        type, variable = self._fragment(buffer)
        self.module.code.append(f"OpStore {variable} {self.emit(instruction, type, *operands)}")
        return []

    def _fill_fragment(self, op: ir.Op, value: str) -> list[str]:
        element = op.buffer.element
        if element.bits < 32:
            value = self.emit("UConvert", self.module.type(UNSIGNED[element.bits]), value)
        if element.is_signed or (element.is_float and element.bits < 32):
            value = self.emit("Bitcast", self._component(element), value)
        return self._set_fragment(op.buffer, "CompositeConstruct", value)

    def _move_fragment(self, op: ir.Op, place: str) -> list[str]:
        pointer = self._in_block(place, 4)
        numbers = int(op.attributes["is_column_major"]), op.attributes["pitch"]
        layout = f"{' '.join(map(self.module.u32, numbers))} NonPrivatePointer"
        if op.opcode is opcodes.FRAGMENT_LOAD:
            return self._set_fragment(op.buffers[0], "CooperativeMatrixLoadKHR", pointer, layout)
        value = self.emit("Load", *self._fragment(op.buffers[1]))
        self.module.code.append(f"OpCooperativeMatrixStoreKHR {pointer} {value} {layout}")
        return []

    def _multiply_fragments(self, op: ir.Op) -> list[str]:
        sums, a, b = op.buffers
        operands = [self.emit("Load", *self._fragment(buffer)) for buffer in (a, b, sums)]
        named = {"A": a, "B": b, "C": sums, "Result": sums}
        signs = [
            f"Matrix{name}SignedComponentsKHR" for name, x in named.items() if x.element.is_signed
        ]
        return self._set_fragment(sums, "CooperativeMatrixMulAddKHR", *operands, "|".join(signs))
