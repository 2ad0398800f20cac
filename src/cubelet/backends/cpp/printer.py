"""Statements: names, structured control flow, and memory."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from cubelet import ir
from cubelet.backends.cpp.expressions import expression, literal, type_name
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL, U8, U32, UNSIGNED

_Method = TypeVar("_Method", bound=Callable[[Any, ir.Op], None])
_TRUE = ir.Constant(BOOL, True)
_WIDEST_ACCESS_BYTES = 16
_PACK = "template <class T, int N> struct alignas(sizeof(T) * N) Pack { T lane[N]; };"


def prints(*handled: ir.Opcode) -> Callable[[_Method], _Method]:
    """Marks a printer's method as the one for these operations."""

    def mark(method: _Method) -> _Method:
        vars(method)["opcodes"] = handled
        return method

    return mark


class Printer:
    f32_suffix = "f"  # of a maths function's name
    _handlers: ClassVar[dict[ir.Opcode, Callable[[Any, ir.Op], None]]]

    def __init_subclass__(cls) -> None:
        methods = (method for base in reversed(cls.__mro__) for method in vars(base).values())
        cls._handlers = {
            code: method for method in methods for code in getattr(method, "opcodes", ())
        }

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.entry = f"{self.plain(kernel.name) or 'cubelet'}_kernel"
        self.lines: list[str] = []
        self.helpers: dict[str, None] = {}  # definitions that the body has used
        self._names: dict[object, str] = {}
        self._numbers = itertools.count()
        self._indent = "  "
        self._place: tuple[str, int] | None = None
        self._filename = ""
        self._enclosing: list[tuple[ir.Op, ir.Region]] = []
        self._labelled: set[ir.Op] = set()

    def name(self, item: ir.Value | ir.Buffer | ir.TensorMap) -> str:
        """A user's name is only a hint: the number keeps it apart from every keyword and macro."""
        if isinstance(item, ir.Constant):
            return literal(item)
        if item not in self._names:
            self._names[item] = self.fresh_name(item.name)
        return self._names[item]

    def fresh_name(self, hint: str) -> str:
        return f"{self.plain(hint) or 'v'}_{next(self._numbers)}"

    @staticmethod
    def plain(text: str) -> str:
        return "_".join(re.findall("[a-z][a-z0-9]*", text.lower()))

    def operands(self, op: ir.Op) -> list[str]:
        return [self.name(operand) for operand in op.operands]

    def line(self, text: str) -> None:
        """A directive before each line tells profilers which line of Python it comes from."""
        if self._place:
            filename, number = self._place
            named = f' "{_quotable(filename)}"' if filename != self._filename else ""
            self.lines.append(f"#line {number}{named}")
            self._filename = filename
        self.lines.append(self._indent + text)

    def define(self, value: ir.Value, text: str) -> None:
        self.line(f"const {type_name(value.type)} {self.name(value)} = {text};")

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self.line("}")

    @staticmethod
    def stored_type(buffer: ir.Buffer) -> str:
        return type_name(_stored(buffer.element))

    def body(self) -> None:
        for buffer in self.kernel.buffers(ir.Space.LOCAL):
            self.declare(buffer)
        self._region(self.kernel.body)

    def declare(self, local: ir.Buffer) -> None:
        self.line(f"{self.stored_type(local)} {self.name(local)}[{local.count}];")

    def _region(self, region: ir.Region) -> None:
        for op in region:
            if op.location and not op.target:
                self._place = op.location[:2]
            self._handlers.get(op.opcode, Printer.compute)(self, op)

    def compute(self, op: ir.Op) -> None:
        self.define(op.result, expression(op, self.operands(op), self.f32_suffix))

    @prints(opcodes.INTRINSIC)
    def _intrinsic(self, op: ir.Op) -> None:
        pairs = zip(op.operands, op.attributes["names"], strict=True)
        params = ", ".join(f"{type_name(value.type)} {name}" for value, name in pairs)
        rest = f"({params}) {{\n{op.attributes['source']}\n}}"
        name = self._names.setdefault((op.result.type, rest), self.fresh_name("intrinsic"))
        self.helpers[f"DEVICE {type_name(op.result.type)} {name}{rest}"] = None
        self.define(op.result, f"{name}({', '.join(self.operands(op))})")

    @prints(opcodes.IF, opcodes.BLOCK, opcodes.LOOP)
    def _construct(self, op: ir.Op) -> None:
        for result in op.results:
            self.line(f"{type_name(result.type)} {self.name(result)};")
        for param, start in zip(op.params, op.operands, strict=False):
            self.line(f"{type_name(param.type)} {self.name(param)} = {self.name(start)};")
        heads = ["for (;;)" if op.opcode is opcodes.LOOP else ""]
        if op.opcode is opcodes.IF:
            condition = self.condition(op)
            heads = [f"if (!{condition})" if _is_empty(op, 0) else f"if ({condition})", "else"]
        for region in (region for n, region in enumerate(op.regions) if not _is_empty(op, n)):
            self._enclosing.append((op, region))
            self.lines += self.pragmas(op)
            with self.braces(heads.pop(0)):
                self._region(region)
            self._enclosing.pop()
        if op in self._labelled:
            self.line(f"{self._names[op]}:;")

    def condition(self, branch: ir.Op) -> str:
        return self.name(branch.operands[0])

    def pragmas(self, construct: ir.Op) -> list[str]:
        return ["#pragma unroll"] if construct.attributes.get("unrolls") else []

    @prints(opcodes.EXIT, opcodes.REPEAT)
    def _jump(self, op: ir.Op) -> None:
        assert op.target is not None
        is_exit = op.opcode is opcodes.EXIT
        self._assign(op.receivers, op.operands)
        is_last = self._enclosing[-1][0] is op.target
        loops = [outer for outer, _ in self._enclosing if outer.opcode is opcodes.LOOP]
        if not is_exit:
            assert op.target is loops[-1]
            if not is_last:
                self.line("continue;")
        elif op.target in loops[-1:]:
            self.line("break;")
        elif not is_last:
            if op.target not in self._labelled:
                self._labelled.add(op.target)
                self._names[op.target] = self.fresh_name("end")
            self.line(f"goto {self._names[op.target]};")

    def _assign(self, receivers: Sequence[ir.Value], values: Sequence[ir.Value]) -> None:
        """All at once: a value that is itself about to change is copied first."""
        texts, changing = {}, set(receivers)
        for receiver, value in zip(receivers, values, strict=True):
            if value is not receiver:
                if value in changing:
                    old, value = value, ir.Value(value.type, name=value.name)
                    self.define(value, self.name(old))
                texts[receiver] = self.name(value)
        for receiver, text in texts.items():
            self.line(f"{self.name(receiver)} = {text};")

    @prints(opcodes.LOAD)
    def load(self, op: ir.Op) -> None:
        mask = None if op.operands[1] == _TRUE else self.name(op.operands[1])
        for place, lanes in self._accesses(op, op.results):
            if len(lanes) == 1:
                self.define(lanes[0], f"{mask} ? {place} : 0" if mask else place)
                continue
            pack, per_word = self._pack(lanes)
            name, load = self.fresh_name("pack"), f"*(const {pack}*)&{place}"
            self.line(
                f"{pack} {name} = {{}}; if ({mask}) {name} = {load};"
                if mask
                else f"const {pack} {name} = {load};"
            )
            for number, lane in enumerate(lanes):
                word, position = divmod(number, per_word)
                text = f"{name}.lane[{word}]"
                if per_word > 1:
                    text = f"{UNSIGNED[lane.type.bits]}({text} >> {position * lane.type.bits})"
                self.define(lane, text)

    @prints(opcodes.STORE)
    def store(self, op: ir.Op) -> None:
        guard = "" if op.operands[1] == _TRUE else f"if ({self.name(op.operands[1])}) "
        for place, lanes in self._accesses(op, op.operands[2:]):
            if len(lanes) == 1:
                self.line(f"{guard}{place} = {self.name(lanes[0])};")
                continue
            pack, per_word = self._pack(lanes)
            words = (self.word(lanes[n : n + per_word]) for n in range(0, len(lanes), per_word))
            self.line(f"{guard}*({pack}*)&{place} = {{{{{', '.join(words)}}}}};")

    def word(self, lanes: Sequence[ir.Value]) -> str:
        """Narrow values side by side in 32 bits, the first lowest."""
        if len(lanes) == 1:
            return f"{type_name(_stored(lanes[0].type))}({self.name(lanes[0])})"
        bits = lanes[0].type.bits
        return " | ".join(
            f"u32({UNSIGNED[bits]}({self.name(lane)})) << {n * bits}"
            for n, lane in enumerate(lanes)
        )

    def _pack(self, lanes: Sequence[ir.Value]) -> tuple[str, int]:
        """The type of one wide access, and how many lanes each of its members holds."""
        self.helpers[_PACK] = None
        element = lanes[0].type
        per_word = 4 // element.bytes if element.bytes < 4 <= element.bytes * len(lanes) else 1
        member = U32 if per_word > 1 else _stored(element)
        return f"Pack<{type_name(member)}, {len(lanes) // per_word}>", per_word

    def _accesses(
        self, op: ir.Op, lanes: Sequence[ir.Value]
    ) -> Iterator[tuple[str, Sequence[ir.Value]]]:
        """Cuts an access into the widest pieces that its alignment allows."""
        alignment = 1 if op.buffer.space is ir.Space.LOCAL else op.attributes.get("alignment", 1)
        width = max(min(alignment, _WIDEST_ACCESS_BYTES) // op.buffer.element.bytes, 1)
        buffer, offset, first = self.name(op.buffer), self.name(op.operands[0]), 0
        while first < len(lanes):
            while first + width > len(lanes):
                width //= 2
            displacement = op.attributes.get("displacement", 0) + first
            place = (
                f"({buffer} + {offset})[{displacement}]" if displacement else f"{buffer}[{offset}]"
            )
            yield place, lanes[first : first + width]
            first += width


def _quotable(filename: str) -> str:
    """NVRTC copies it into PTX with no escapes, so a character that would need one is replaced."""
    return "".join(x if x.isprintable() and x != '"' else "_" for x in filename.replace("\\", "/"))


def _stored(element: ir.ScalarType) -> ir.ScalarType:
    return U8 if element is BOOL else element


def _is_empty(op: ir.Op, region: int) -> bool:
    first = op.regions[region][0]
    return op.opcode is opcodes.IF and first.target is op and not first.operands
