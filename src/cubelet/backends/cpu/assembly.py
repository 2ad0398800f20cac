"""Writes one LLVM function as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from cubelet.backends.cpu.line_tables import LineTable
from cubelet.errors import Location

UNLIKELY = ', !prof !{!"branch_weights", i32 1, i32 4000}'
LIKELY = ', !prof !{!"branch_weights", i32 4000, i32 1}'
_MANGLED = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}


@dataclass(frozen=True, slots=True)
class Type:
    element: str
    count: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.count} x {self.element}>" if self.count else self.element

    def of(self, element: str) -> Type:
        return Type(element, self.count)

    @property
    def mangled(self) -> str:
        return f"v{self.count}" * bool(self.count) + _MANGLED.get(self.element, self.element)


I1, I8, I32, I64, POINTER, VOID = map(Type, ("i1", "i8", "i32", "i64", "ptr", "void"))


class Operand(NamedTuple):
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(type: Type, numbers: object | Sequence[object]) -> Operand:
    """One number for all lanes, or a list with one for each."""
    if not type.count:
        return Operand(type, str(numbers))
    if not isinstance(numbers, (list, range)):
        return Operand(type, f"splat ({type.element} {numbers})")
    return Operand(type, f"<{', '.join(f'{type.element} {number}' for number in numbers)}>")


def zero(type: Type) -> Operand:
    return Operand(type, "zeroinitializer")


class Assembler:
    def __init__(self) -> None:
        self.globals: dict[str, None] = {}
        self.slots: list[str] = []
        self.lines: list[str] = []
        self.line_table: LineTable | None = None
        self._attachment = ""
        self._number = itertools.count().__next__

    def locate(self, location: Location | None) -> None:
        """Says which line of Python the next instructions come from."""
        if self.line_table:
            self._attachment = self.line_table.attachment(location)

    def label(self, hint: str) -> str:
        return f"{hint}{self._number()}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}{self._attachment}")

    def compute(self, type: Type, instruction: str) -> Operand:
        result = Operand(type, f"%v{self._number()}")
        self.do(f"{result.name} = {instruction}")
        return result

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def enter(self, label: str) -> None:
        self.jump(label)
        self.begin(label)

    def branch(self, condition: Operand, if_true: str, if_false: str, weights: str = "") -> None:
        self.do(f"br {condition}, label %{if_true}, label %{if_false}{weights}")

    def proceed_if(self, condition: Operand, otherwise: str, weights: str = "") -> None:
        following = self.label("then")
        self.branch(condition, following, otherwise, weights)
        self.begin(following)

    @contextmanager
    def when(self, condition: Operand, weights: str = "") -> Iterator[None]:
        end = self.label("end")
        self.proceed_if(condition, end, weights)
        yield
        self.enter(end)

    def slot(self, type: Type | str) -> Operand:
        """A variable on the stack, which LLVM turns into registers."""
        pointer = Operand(POINTER, f"%slot{self._number()}")
        self.slots.append(f"  {pointer.name} = alloca {type}, align 64")
        return pointer

    def load(self, type: Type, pointer: Operand) -> Operand:
        return self.compute(type, f"load {type}, {pointer}, align 1")

    def store(self, value: Operand, pointer: Operand) -> None:
        self.do(f"store {value}, {pointer}, align 1")

    def advance(self, pointer: Operand, element: Type | str, count: Operand | int) -> Operand:
        if isinstance(count, int):
            if not count:
                return pointer
            count = constant(I64, count)
        type = Type("ptr", pointer.type.count or count.type.count)
        return self.compute(type, f"getelementptr {element}, {pointer}, {count}")

    def binary(self, instruction: str, a: Operand, b: Operand | int) -> Operand:
        b = constant(a.type, b) if isinstance(b, int) else b
        type = a.type.of("i1") if "cmp" in instruction else a.type
        return self.compute(type, f"{instruction} {a}, {b.name}")

    def convert(self, instruction: str, value: Operand, type: Type) -> Operand:
        if value.type == type:
            return value
        return self.compute(type, f"{instruction} {value} to {type}")

    def select(self, condition: Operand, if_true: Operand, if_false: Operand) -> Operand:
        return self.compute(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def freeze(self, value: Operand) -> Operand:
        """Any value will do, so long as every use sees the same: a bounds check and its access."""
        return self.compute(value.type, f"freeze {value}")

    def call(self, result: Type, function: str, *arguments: Operand) -> Operand:
        types = ", ".join(str(argument.type) for argument in arguments)
        self.globals[f"declare {result} @{function}({types})"] = None
        text = f"call {result} @{function}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.compute(result, text)
        self.do(text)
        return zero(VOID)

    def intrinsic(self, name: str, *arguments: Operand) -> Operand:
        type = arguments[0].type
        return self.call(type, f"llvm.{name}.{type.mangled}", *arguments)

    def extract(self, vector: Operand, lane: Operand | int) -> Operand:
        lane = constant(I32, lane) if isinstance(lane, int) else lane
        return self.compute(Type(vector.type.element), f"extractelement {vector}, {lane}")

    def vector(self, scalars: Sequence[Operand]) -> Operand:
        result = Operand(Type(scalars[0].type.element, len(scalars)), "poison")
        for lane, scalar in enumerate(scalars):
            result = self.compute(result.type, f"insertelement {result}, {scalar}, i32 {lane}")
        return result

    def shuffle(self, lanes: Iterable[int], a: Operand, b: Operand | None = None) -> Operand:
        """Lanes are numbered through `a`, then `b`."""
        chosen = list(lanes)
        pattern, b = constant(Type("i32", len(chosen)), chosen), b or Operand(a.type, "poison")
        return self.compute(pattern.type.of(a.type.element), f"shufflevector {a}, {b}, {pattern}")

    def splat(self, scalar: Operand, count: int) -> Operand:
        type = Type(scalar.type.element, count)
        if not scalar.name.startswith("%"):
            return constant(type, scalar.name)
        one = self.vector([scalar])
        return self.compute(type, f"shufflevector {one}, {one}, {zero(type.of('i32'))}")

    def bits(self, mask: Operand) -> Operand:
        return self.convert("bitcast", mask, Type(f"i{mask.type.count}"))

    def any(self, mask: Operand) -> Operand:
        return self.binary("icmp ne", self.bits(mask), 0)

    def all(self, mask: Operand) -> Operand:
        return self.binary("icmp eq", self.bits(mask), -1)
