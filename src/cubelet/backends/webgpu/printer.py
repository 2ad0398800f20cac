"""Prints a lowered kernel's body as WGSL. It reaches memory through the functions of `linking`."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from cubelet import ir
from cubelet.backends.webgpu import pairs
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL, F16, U32
from cubelet.passes.shaders.words import QUAD_BYTES

_INFIX = {
    opcodes.ADD: "+", opcodes.SUB: "-", opcodes.MUL: "*", opcodes.DIV: "/", opcodes.QUOTIENT: "/",
    opcodes.REMAINDER: "%", opcodes.AND: "&", opcodes.OR: "|", opcodes.XOR: "^", opcodes.EQ: "==",
    opcodes.LT: "<", opcodes.LE: "<=",
}  # fmt: skip
# `{type}` is the result's, and other names are attributes.
_EXPRESSIONS = {
    **{opcode: f"{{0}} {symbol} {{1}}" for opcode, symbol in _INFIX.items()},
    **{
        opcode: f"{opcode.name}({{all}})"
        for opcode in (
            *(opcodes.ABS, opcodes.MIN, opcodes.MAX, opcodes.FMA, opcodes.SQRT),
            *(opcodes.FLOOR, opcodes.CEIL, opcodes.TRUNC),
        )
    },
    opcodes.NE: "!({0} == {1})",  # true of NaN, as `!=` need not be
    opcodes.NOT: "~{0}",
    opcodes.NEG: "{type}() - {0}",
    opcodes.RINT: "round({0})",
    opcodes.SELECT: "select({2}, {1}, {0})",
    opcodes.CAST: "{type}({0})",
    opcodes.TRUNCATE: "{type}({0})",
    opcodes.BITCAST: "bitcast<{type}>({0})",
    opcodes.MACHINE_SHL: "{0} << u32({1})",
    opcodes.MACHINE_SHR: "{0} >> u32({1})",
    opcodes.POPCOUNT: "countOneBits({0})",
    opcodes.LEADING_ZEROS: "countLeadingZeros({0})",
    opcodes.REVERSE_BITS: "reverseBits({0})",
    opcodes.HALF_BITS: "pack2x16float(vec2({0}, 0.0))",
    opcodes.HALF_VALUE: "unpack2x16float({0}).x",
    opcodes.UNIT_POS: "unit_pos",
    opcodes.CUBE_POS: "cube_pos[{axis}]",
    opcodes.CUBE_COUNT: "cube_count[{axis}]",
    opcodes.LANE: "lane",
    opcodes.PLANE_SHUFFLE: "subgroupShuffle({0}, u32({1}))",
    opcodes.PLANE_BALLOT: "subgroupBallot({0}).x",
}
_BY_TYPE = {
    (opcodes.NOT, BOOL): "!{0}",
    (opcodes.XOR, BOOL): "{0} != {1}",
    (opcodes.NEG, ir.types.F32): "-{0}",
    (opcodes.NEG, ir.types.F64): "-{0}",
    (opcodes.PLANE_BALLOT, ir.types.U64): (
        "u64(subgroupBallot({0}).x) | (u64(subgroupBallot({0}).y) << 32u)"
    ),
}
# naga has no `bitcast` between a u32 and two f16, so their bits pass through f32.
_ON_HALVES = {
    opcodes.HALF_BITS: "pack2x16float(vec2(f32({0}), 0.0))",
    opcodes.HALF_VALUE: "f16(unpack2x16float({0}).x)",
}
_WIDTH_SUFFIXES = {2: "_half", 4: "", QUAD_BYTES: "_quad"}
_SHIFTS = opcodes.MACHINE_SHL, opcodes.MACHINE_SHR
_BARRIERS = {
    opcodes.FENCE_PLANE: "",  # WGSL has no fence that does not also wait
    opcodes.SYNC_PLANE: "subgroupBarrier();",
    opcodes.SYNC_CUBE: "workgroupBarrier();",
    opcodes.SYNC_STORAGE: "storageBarrier(); workgroupBarrier();",
}
_SUFFIXES = {"u32": "u", "i32": "i", "u64": "lu", "i64": "li", "f16": "h", "f32": "f", "f64": "lf"}


def literal(constant: ir.Constant) -> str:
    type, number = constant.type, constant.number
    if type is BOOL:
        return "true" if number else "false"
    if type.is_signed and number == type.lowest:  # whose size no literal can hold
        return f"{type}({number + 1} - 1)"
    text = f"{number!r}{_SUFFIXES[type.name]}"
    return f"({text})" if text.startswith("-") else text


class Printer:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.lines: list[str] = []
        self.accessors: defaultdict[str, dict[str, None]] = defaultdict(dict)  # by their memory
        self.hold_bits: dict[str, None] = {}  # the memories that hold any other type than f16
        self._names: dict[object, str] = {}
        self._variables: dict[ir.Value, str] = {}  # through which jumps pass values
        self._pairs = pairs.held_as_pairs(kernel)
        self._numbers = itertools.count()
        self._indent, self._line_number = "  ", 0
        self.memories = [
            self.name(param) for param in kernel.params if isinstance(param, ir.Buffer)
        ]
        self.shared_words: dict[str, int] = {}  # the size of each array
        self._array_starts: dict[ir.Buffer, int] = {}  # in bytes, from the start of shared memory
        self._divide_shared_memory(kernel.shared_offsets)
        for buffer in kernel.buffers(ir.Space.LOCAL):
            element = "vec2h" if buffer in self._pairs else buffer.element
            self._line(f"var {self.name(buffer)}: array<{element}, {buffer.count}>;")
        self._region(kernel.body)

    def _divide_shared_memory(self, offsets: dict[ir.Buffer, int]) -> None:
        """Buffers that do not overlap get arrays of their own, whose elements can suit them."""
        start = end = 0
        for buffer in sorted(offsets, key=offsets.__getitem__):
            if offsets[buffer] >= end:
                name, start = self.name(buffer), end
            end = max(end, offsets[buffer] + max(buffer.bytes, 1))
            end += -end % QUAD_BYTES
            self._names[buffer], self._array_starts[buffer] = name, start
            self.shared_words[name] = (end - start) // 4

    def name(self, item: ir.Value | ir.Buffer) -> str:
        """A user's name is only a hint: the number keeps it apart from every keyword."""
        if isinstance(item, ir.Constant):
            return literal(item)
        if item not in self._names:
            hint = "_".join(re.findall("[a-z][a-z0-9]*", item.name.lower()))
            self._names[item] = f"{hint or 'v'}_{next(self._numbers)}"
        return self._names[item]

    def _plain(self, value: ir.Value) -> str:
        name = self.name(value)
        return f"pack2x16float(vec2f({name}))" if value in self._pairs else name

    def _as_pair(self, word: ir.Value, converted: dict[ir.Value, ir.Value]) -> str:
        """Each word is converted just once in a region."""
        if word not in self._pairs and word not in converted:
            converted[word] = ir.Value(U32, name="pair")
            self._define(converted[word], f"vec2h(unpack2x16float({self.name(word)}))")
        return self.name(converted.get(word, word))

    def _line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def _define(self, value: ir.Value, text: str) -> None:
        self._line(f"let {self.name(value)} = {text};")

    @contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self._line(f"{head} {{")
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self._line("}")

    def _region(self, region: ir.Region) -> None:
        converted: dict[ir.Value, ir.Value] = {}
        for op in region:
            if op.location and not op.target and op.location.line != self._line_number:
                self._line_number = op.location.line
                self._line(f"// line {self._line_number}")
            operands = list(map(self._plain, op.operands))
            if op.opcode is pairs.FMA:
                terms = [self._as_pair(word, converted) for word in op.operands]
                self._define(op.result, f"fma({', '.join(terms)})")
            elif op.opcode is opcodes.STORE and op.buffer in self._pairs:
                self._access(op, *operands[:2], self._as_pair(op.operands[2], converted))
            elif op.regions:
                self._construct(op, operands)
            elif op.target:
                self._assign(op.receivers, operands)
                if op.target.opcode is opcodes.LOOP:
                    self._line("break;" if op.opcode is opcodes.EXIT else "continue;")
            elif op.buffers:
                self._access(op, *operands)
            elif op.opcode in _BARRIERS:
                self._line(_BARRIERS[op.opcode])
            elif op.opcode is opcodes.ARGUMENT:
                self._define(
                    op.result, "arguments[{}][{}]".format(*divmod(op.attributes["word"], 4))
                )
            else:
                type = op.result.type
                form = _BY_TYPE.get((op.opcode, type)) or _EXPRESSIONS[op.opcode]
                if F16 in (x.type for x in op.operands + op.results):
                    form = _ON_HALVES.get(op.opcode, form)
                if op.opcode in _SHIFTS and isinstance(count := op.operands[1], ir.Constant):
                    operands[1] = str(count.bits % type.bits)  # naga cannot narrow a wide literal
                fields = {"type": type, "all": ", ".join(operands), **op.attributes}
                self._define(op.result, form.format(*operands, **fields))

    def _assign(self, receivers: list[ir.Value], texts: list[str]) -> None:
        for receiver, text in zip(receivers, texts, strict=True):
            self._line(f"{self._variables[receiver]} = {text};")

    def _construct(self, op: ir.Op, operands: list[str]) -> None:
        for value in op.results:
            self._variables[value] = self.name(value)
            self._line(f"var {self.name(value)}: {value.type};")
        if op.opcode is opcodes.IF:
            for head, region in zip((f"if {operands[0]}", "else"), op.regions, strict=True):
                if head != "else" or region[0].target is not op or op.results:
                    with self._braces(head):
                        self._region(region)
            return
        for param, start in zip(op.params, operands, strict=True):
            self._variables[param] = f"next_{self.name(param)}"
            self._line(f"var {self._variables[param]} = {start};")
        with self._braces("loop"):
            for param in op.params:
                self._define(param, self._variables[param])
            self._region(op.regions[0])

    def _access(self, op: ir.Op, place: str, *values: str) -> None:
        memory = self.name(op.buffer)
        if op.opcode is opcodes.LOAD:
            return self._define(op.result, f"{memory}[{place}]")
        if op.opcode is opcodes.STORE:
            return self._line(f"{memory}[{place}] = {values[1]};")
        if op.opcode is opcodes.ATOMIC_WORD:
            accessor = f"atomic_{op.attributes['kind']}" + "_signed" * op.result.type.is_signed
        else:
            accessor = "load" if op.opcode is opcodes.LOAD_WORDS else "store"
            accessor += _WIDTH_SUFFIXES[op.attributes["bytes"]]
            accessor += "_uniform" * ("is_uniform" in op.attributes)
        self.accessors[memory][accessor] = None
        if op.buffer.element is not F16:
            self.hold_bits[memory] = None
        if start := self._array_starts.get(op.buffer):
            place = f"{place} - {start // op.attributes.get('bytes', 4)}u"
        if accessor == "store_quad":
            values = (f"vec4({', '.join(values)})",)
        call = f"{accessor}_{memory}({', '.join([place, *values])})"
        if len(op.results) > 1:
            quad = ir.Value(U32, name="quad")
            self._define(quad, call)
            for word, component in zip(op.results, "xyzw", strict=True):
                self._define(word, f"{self.name(quad)}.{component}")
        elif op.results:
            self._define(op.result, call)
        else:
            self._line(f"{call};")
        return None
