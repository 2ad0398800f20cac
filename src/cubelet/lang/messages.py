"""Text with run-time values in it, for `print` and `assert`. The host does the formatting."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import tracing
from cubelet.lang.promotion import computed
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import DType, Line, Value, resolved


@dataclass(frozen=True, eq=False)
class Message:
    parts: tuple[str | tuple[Value, str], ...]  # text, or a value and its format specification

    def __add__(self, other: str | Message) -> str | Message:
        return concatenate([self, other])

    def __radd__(self, other: str) -> str | Message:
        return concatenate([other, self])

    def __eq__(self, other: object) -> bool:
        raise CompileError("text with run-time values in it can only be printed")

    def __hash__(self) -> int:
        return hash(self == self)


def concatenate(pieces: Iterable[str | Message], separator: str = "") -> str | Message:
    parts: list[str | tuple[Value, str]] = []
    for number, piece in enumerate(pieces):
        parts += [separator] * (number > 0)
        parts += [piece] if isinstance(piece, str) else piece.parts
    text = [part for part in parts if isinstance(part, str)]
    return "".join(text) if len(text) == len(parts) else Message(tuple(parts))


def formatted(value: Any, spec: str = "", as_repr: bool = False) -> str | Message:
    """`format(value, spec)`, with run-time values left to be filled in."""
    value = resolved(value)
    if isinstance(value, Message):
        return value
    if isinstance(value, Tensor):
        raise CompileError("a kernel cannot print a whole tensor; loop over its elements")
    if isinstance(value, Value) and value.dtype.lanes > 1:
        return formatted(value[:], spec)
    if isinstance(value, Value) and value.dtype.is_complex:
        real, imaginary = formatted(value.real, spec), formatted(value.imag, f"+{spec.lstrip('+')}")
        return concatenate(["(", real, imaginary, "j)"])
    if isinstance(value, Value):
        format(0.0 if value.dtype.is_float else 0, spec)  # refuse a bad specification now
        return Message(((DType.of(computed(value.ir.type))(value), spec),))
    if isinstance(value, Line) or type(value) in (list, tuple):
        brackets = ("(", ",)" if len(value) == 1 else ")") if type(value) is tuple else "[]"
        items = concatenate((formatted(item, spec, True) for item in value), ", ")
        return concatenate([brackets[0], items, brackets[1]])
    if is_dataclass(value) and not isinstance(value, type):
        named = (
            f"{f.name}=" + formatted(getattr(value, f.name), spec, True) for f in fields(value)
        )
        text = concatenate([f"{type(value).__qualname__}(", concatenate(named, ", "), ")"])
        if isinstance(text, Message):
            return text
    return format(repr(value) if as_repr else value, spec)


def report(kind: Literal["fault", "print"], message: str | Message) -> None:
    parts = message.parts if isinstance(message, Message) else (message,)
    values = [part[0].ir for part in parts if not isinstance(part, str)]
    template = tuple(part if isinstance(part, str) else ir.Field(part[1]) for part in parts)
    tracing.emit(op.REPORT, *values, site=ir.Site(kind, template))


def device_print(*values: Any, sep: str = " ", end: str = "\n", flush: bool = False) -> None:
    report("print", concatenate(map(formatted, values), sep) + end)
