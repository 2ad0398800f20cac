"""Atomic access to an element of global or shared memory. Each update gives the old value.

They are device-wide, and relaxed unless `order` says "acquire", "release" or "acq_rel".
"""

from collections.abc import Callable
from typing import Any

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import tracing
from cubelet.lang.tensors import Tensor
from cubelet.lang.tiles.grids import Grid
from cubelet.lang.values import DType, Line, Value, describe, has_tiles

_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
_ORDERS_BY_KIND = {"load": ("relaxed", "acquire"), "store": ("relaxed", "release")}


def access(buffer: ir.Buffer, offset: Any, mask: Any, kind: str, order: str, *values: Any) -> Any:
    operands = [offset.ir, mask.ir, *(DType.of(buffer.element)(value).ir for value in values)]
    opcode, attributes = (op.ATOMIC_LOAD, {}) if kind == "load" else (op.ATOMIC, {"kind": kind})
    emitted = tracing.emit(
        opcode, *operands, results=[buffer.element], buffers=[buffer], **attributes, order=order
    )
    return Value.of(emitted.result)


def _atomic(kind: str, tensor: Tensor | Grid, index: Any, order: str, *values: Any) -> Any:
    if isinstance(tensor, Grid):
        is_sum = (kind, order) == ("add", "relaxed")
        return tensor._at_cell(
            lambda x, at, *v: _atomic(kind, x, at, order, *v), index, *values, is_sum=is_sum
        )
    if not isinstance(tensor, Tensor) or tensor.buffer.space not in (
        ir.Space.GLOBAL,
        ir.Space.SHARED,
    ):
        raise CompileError(f"atomic_{kind} takes global or shared memory, not {describe(tensor)}")
    if order not in (orders := _ORDERS_BY_KIND.get(kind, _ORDERS)):
        raise CompileError(f"the order of atomic_{kind} is one of {orders}, not {order!r}")
    element = tensor.buffer.element
    takes_floats = kind not in ("and", "or", "xor")
    is_taken = element.is_integer or (element.is_float and takes_floats)
    if element.is_storage or not (is_taken or (element.is_complex and kind == "add")):
        kinds = "integers and floats" if takes_floats else "integers"
        raise CompileError(f"atomic_{kind} takes {kinds} of 8 to 64 bits, not {element}")
    if tensor.line_width or any(isinstance(value, Line) for value in values):
        raise CompileError(f"atomic_{kind} works on one scalar, not on a line")
    if has_tiles(index, *values):
        return tensor._at_tiles(lambda at, *x: _atomic(kind, tensor, at, order, *x), index, *values)
    ((offset, mask, _),) = tensor._element(index, is_checked=True)._runs()
    kind = "exchange" if kind == "store" else kind
    return access(tensor.buffer, Value.of(offset), Value.of(mask), kind, order, *values)


def _update(kind: str) -> Callable[..., Any]:
    def update(tensor: Tensor, index: Any, value: Any, *, order: str = "relaxed") -> Any:
        return _atomic(kind, tensor, index, order, value)

    update.__name__ = update.__qualname__ = f"atomic_{kind}"
    return update


atomic_add, atomic_min, atomic_max, atomic_exchange = map(
    _update, ("add", "min", "max", "exchange")
)
atomic_and, atomic_or, atomic_xor = map(_update, ("and", "or", "xor"))


def atomic_sub(tensor: Tensor, index: Any, value: Any, *, order: str = "relaxed") -> Any:
    return atomic_add(tensor, index, -tensor.dtype(value), order=order)


def atomic_cas(
    tensor: Tensor, index: Any, expected: Any, value: Any, *, order: str = "relaxed"
) -> Any:
    """Stores `value` if the element has the bits of `expected`."""
    return _atomic("cas", tensor, index, order, expected, value)


def atomic_load(tensor: Tensor, index: Any, *, order: str = "relaxed") -> Any:
    return _atomic("load", tensor, index, order)


def atomic_store(tensor: Tensor, index: Any, value: Any, *, order: str = "relaxed") -> None:
    _atomic("store", tensor, index, order, value)
