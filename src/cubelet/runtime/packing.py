"""Lays a launch's arguments out as C would lay out a struct of them."""

import ctypes
import struct
from collections.abc import Sequence

from cubelet import ir
from cubelet.ir.types import BOOL, F32, F64, I4
from cubelet.lang.promotion import rounded
from cubelet.runtime.device import Converter

TENSOR_MAP_BYTES = 128
_INTEGER_CODES = {8: "b", 16: "h", 32: "i", 64: "q"}


def code(param: ir.Param | ir.Buffer | ir.TensorMap) -> str:
    """A parameter's code for `struct`."""
    if isinstance(param, ir.TensorMap):
        return f"{TENSOR_MAP_BYTES}s"
    if isinstance(param, ir.Buffer):
        return "Q"
    type = param.type
    is_signed = type.is_signed and not type.is_storage
    integer = _INTEGER_CODES[type.bits] if is_signed else _INTEGER_CODES[type.bits].upper()
    return {F32: "f", F64: "d", BOOL: "?"}.get(type, integer)


def converter(param: ir.Param | ir.Buffer | ir.TensorMap) -> Converter | None:
    if not isinstance(param, ir.Param) or param.type is F64:
        return None
    if param.type is I4:
        return lambda number: number % 16
    if not param.type.is_float:
        return None
    if param.type is F32:  # `struct` refuses what overflows, where a cast gives infinity
        return lambda number: ctypes.c_float(number).value
    return lambda number: rounded(number, param.type).bits


def layout(codes: Sequence[str]) -> tuple[struct.Struct, list[int]]:
    """The struct, and each member's offset."""
    text, offsets = "<", []
    for member in codes:
        end, size = struct.calcsize(text), struct.calcsize(member)
        offsets.append(end + -end % size)
        text += f"{-end % size}x{member}"
    return struct.Struct(text), offsets
