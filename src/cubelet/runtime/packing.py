"""Lays a launch's arguments out as C would lay out a struct of them."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from cubelet import ir
from cubelet.ir.types import BOOL, F32, F64
from cubelet.lang.promotion import rounded

Converter = Callable[[Any], Any]


def encoding(param: ir.Param | ir.Buffer) -> tuple[str, Converter | None]:
    """A parameter's `struct` code, and what prepares its argument for that code."""
    if isinstance(param, ir.Buffer):
        return "Q", attrgetter("address")
    type = param.type
    if type is F32:  # `struct` refuses what overflows, where a cast gives infinity
        return "f", lambda number: ctypes.c_float(number).value
    if type in (F64, BOOL):
        return "d" if type is F64 else "?", None
    if type.is_float:
        return "H", lambda number: rounded(number, type).bits
    code = {8: "b", 16: "h", 32: "i", 64: "q"}[type.bits]
    return code if type.is_signed else code.upper(), None


class Packer:
    def __init__(self, encodings: Sequence[tuple[str, Converter | None]]) -> None:
        self.offsets: list[int] = []
        layout = "<"
        for code, _ in encodings:
            end, size = struct.calcsize(layout), struct.calcsize(code)
            self.offsets.append(end + -end % size)
            layout += f"{-end % size}x{code}"
        self._struct = struct.Struct(layout)
        self._converters = [(n, convert) for n, (_, convert) in enumerate(encodings) if convert]
        self.size = self._struct.size

    def pack_into(self, buffer: Any, arguments: Sequence[Any]) -> None:
        values = list(arguments)
        for position, convert in self._converters:
            values[position] = convert(values[position])
        self._struct.pack_into(buffer, 0, *values)
