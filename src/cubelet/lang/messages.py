"""Text with run-time values in it, for `print` and `assert`. The host does the formatting."""

from __future__ import annotations

import re
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import tracing
from cubelet.lang.functions import DeviceFunction, is_generated
from cubelet.lang.matrices import Matrix
from cubelet.lang.promotion import computed
from cubelet.lang.tensors import Tensor
from cubelet.lang.tiles.text import tile_pieces
from cubelet.lang.values import DType, Line, NoTextError, TileOperand, Value, resolved

_PERCENT_FIELD = re.compile(r"%(?:\((\w+)\))?([-+ #0]*)(\d*)(\.\d+)?(.)")


@dataclass(frozen=True, eq=False)
class Message:
    parts: tuple[str | tuple[Value, str], ...]  # text, or a value and its format specification
    has_tile: bool = False  # then a cube prints it once

    def __add__(self, other: str | Message) -> str | Message:
        return concatenate([self, other])

    def __radd__(self, other: str) -> str | Message:
        return concatenate([other, self])

    def __eq__(self, other: object) -> bool:
        raise CompileError("text with run-time values in it can only be printed")

    def __hash__(self) -> int:
        return hash(self == self)

    __len__ = __hash__

    def __bool__(self) -> bool:
        return True


def concatenate(pieces: Iterable[str | Message], separator: str = "") -> str | Message:
    parts: list[str | tuple[Value, str]] = []
    pieces = list(pieces)
    has_tile = any(isinstance(piece, Message) and piece.has_tile for piece in pieces)
    for number, piece in enumerate(pieces):
        parts += [separator] * (number > 0)
        parts += [piece] if isinstance(piece, str) else piece.parts
    text = [part for part in parts if isinstance(part, str)]
    return "".join(text) if len(text) == len(parts) else Message(tuple(parts), has_tile)


def formatted(value: Any, spec: str = "", conversion: str | None = None) -> str | Message:
    """`f"{value!conversion:spec}"`, with run-time values left to be filled in."""
    value = resolved(value)
    if isinstance(value, Tensor):
        raise CompileError("a kernel cannot print a whole tensor; loop over its elements")
    if isinstance(value, TileOperand):
        return concatenate(
            [*tile_pieces(value, lambda x: _number(x, spec, None)), Message((), True)]
        )
    if isinstance(value, Value):
        return _number(value, spec, conversion)
    if isinstance(value, (Line, Matrix)) or (
        spec and type(value) in (list, tuple) and not conversion
    ):
        return _composite(value, spec, conversion)  # the specification is each item's
    text: str | Message = value
    if not isinstance(value, Message):
        try:
            if not _has_marked_text(value, conversion):
                return format(string.Formatter().convert_field(value, conversion), spec)
            text = _own_text(value, conversion)(value)
        except NoTextError:
            text = _composite(value, "", conversion)
    if isinstance(text, Message) and (spec or (text is value and conversion in ("r", "a"))):
        raise CompileError("text with run-time values in it cannot be padded or quoted")
    return text if isinstance(text, Message) else format(text, spec)


def _number(value: Value, spec: str, conversion: str | None) -> str | Message:
    if value.dtype.lanes > 1:
        return formatted(value[:], spec)
    if value.dtype.is_complex:
        real, imaginary = formatted(value.real, spec), formatted(value.imag, f"+{spec.lstrip('+')}")
        return concatenate(["(", real, imaginary, "j)"])
    format("" if conversion else 0.0 if value.dtype.is_float else 0, spec)  # refuse a bad one now
    spec = ir.Field.AS_TEXT + spec if conversion and spec else spec
    return Message(((DType.of(computed(value.ir.type))(value), spec),))


def _own_text(value: Any, conversion: str | None) -> Any:
    cls: Any = type(value)
    return (
        cls.__repr__ if conversion in ("r", "a") or cls.__str__ is object.__str__ else cls.__str__
    )


def _has_marked_text(value: Any, conversion: str | None) -> bool:
    return isinstance(_own_text(value, conversion), DeviceFunction)


def _composite(value: Any, spec: str, conversion: str | None) -> str | Message:
    """What Python would write for a container, if it is one whose text we know."""

    def item(part: Any) -> str | Message:
        return formatted(part, spec, None if spec else "r")

    def named(names: Iterable[str]) -> list[str | Message]:
        return [f"{name}=" + item(getattr(value, name)) for name in names]

    cls, method = type(value), _own_text(value, conversion)
    if cls in (Line, Matrix) or method is list.__repr__:
        opening, items, closing = "[", list(map(item, value)), "]"
    elif method is tuple.__repr__:
        opening, items, closing = "(", list(map(item, value)), ",)" if len(value) == 1 else ")"
    elif method is dict.__repr__:
        opening, items, closing = "{", [f"{k!r}: " + item(x) for k, x in value.items()], "}"
    elif getattr(method, "__globals__", {}).get("__name__") == "collections" and hasattr(
        cls, "_fields"
    ):
        opening, items, closing = f"{cls.__name__}(", named(cls._fields), ")"
    elif is_dataclass(cls) and is_generated(getattr(method, "__wrapped__", method)):
        owner: Any = next(base for base in cls.__mro__ if "__repr__" in vars(base))
        shown = named(field.name for field in fields(owner) if field.repr)
        opening, items, closing = f"{cls.__qualname__}(", shown, ")"
    else:
        raise NoTextError
    return concatenate([opening, concatenate(items, ", "), closing])


def format_template(template: str, /, *args: Any, **kwargs: Any) -> str | Message:
    """`template.format(...)`."""
    try:
        return template.format(*args, **kwargs)
    except (NoTextError, TypeError):  # a number refuses a specification before it has text
        pass
    formatter, positions = string.Formatter(), iter(range(len(args) + 1))
    pieces: list[str | Message] = []
    for text, name, spec, conversion in formatter.parse(template):
        pieces.append(text)
        if name is not None:
            name = f"{next(positions)}{name}" if name[:1] in ("", ".", "[") else name
            spec = (spec or "").format(*args, **kwargs) if "{}" not in (spec or "") else spec
            pieces.append(
                formatted(formatter.get_field(name, args, kwargs)[0], spec or "", conversion)
            )
    return concatenate(pieces)


def percent_template(template: str, values: Any) -> str | Message:
    """`template % values`."""
    try:
        return template % values  # type: ignore[no-any-return]
    except (CompileError, TypeError):
        pass
    remaining = list(values) if isinstance(values, tuple) else [values]
    pieces, end = [], 0
    for field in _PERCENT_FIELD.finditer(template):
        pieces.append(template[end : field.start()])
        end, (name, flags, width, precision, kind) = field.end(), field.groups("")
        if kind == "%":
            pieces.append("%")
        elif name or remaining:
            value = values[name] if name else remaining.pop(0)
            pieces.append(_percent_field(value, flags, width, precision, kind))  # type: ignore[arg-type]
        else:
            raise TypeError("not enough arguments for format string")
    if remaining and not isinstance(values, Mapping):
        raise TypeError("not all arguments converted during string formatting")
    return concatenate([*pieces, template[end:]])


def _percent_field(value: Any, flags: str, width: str, precision: str, kind: str) -> str | Message:
    try:
        return f"%{flags}{width}{precision}{kind}" % (value,)
    except (CompileError, TypeError):
        value = resolved(value)
    align = ("<" if "-" in flags else "" if "0" in flags and kind not in "sra" else ">") * bool(
        width
    )
    if kind in "sra":
        return formatted(value, f"{align}{width}{precision}", kind)
    if (
        not isinstance(value, Value)
        or kind not in "diueEfFgGxXo"
        or (precision and kind in "diuxXo")
    ):
        raise CompileError(f"%{precision}{kind} cannot format a run-time value; use an f-string")
    if kind in "diu":
        value, kind = value.__trunc__(), "d"
    sign = "+" if "+" in flags else " " * (" " in flags)
    zeros = "0" * ("0" in flags and not align)
    return formatted(value, f"{align}{sign}{'#' * ('#' in flags)}{zeros}{width}{precision}{kind}")


def report(kind: Literal["fault", "print"], message: str | Message) -> None:
    parts = message.parts if isinstance(message, Message) else (message,)
    values = [part[0].ir for part in parts if not isinstance(part, str)]
    template = tuple(part if isinstance(part, str) else ir.Field(part[1]) for part in parts)
    trace, is_wanted = tracing.in_kernel(), ir.Constant(ir.types.BOOL, True)
    if (
        kind == "print"
        and isinstance(message, Message)
        and message.has_tile
        and not trace.runs_cubes
    ):
        is_wanted = (Value.of(tracing.emit(op.UNIT_POS, results=[trace.index_type]).result) == 0).ir
    with trace.builder.when(is_wanted):
        tracing.emit(op.REPORT, *values, site=ir.Site(kind, template))


def device_print(
    *values: Any, sep: str = " ", end: str = "\n", flush: bool = False, file: Any = None
) -> None:
    if file is not None:
        raise CompileError(
            "a kernel prints only to the standard output, so `print` takes no `file`"
        )
    report("print", concatenate(map(formatted, values), sep) + end)
