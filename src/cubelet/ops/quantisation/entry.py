"""`ops.quantise` and `ops.dequantise`: they check a call, and allocate its result."""

from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.quantisation import orders, planning
from cubelet.ops.quantisation.quantised import (
    SCALE_TYPES,
    UNSIGNED_TYPES,
    VALUE_TYPES,
    Block,
    Quantised,
    block_extents,
)

_PACKED: dict[cl.DType, cl.DType] = {cl.i4: cl.i4x2, cl.u4: cl.u4x2, cl.e2m1: cl.e2m1x2}


@cl.graph_break
def quantise(
    x: Any,
    dtype: Any,
    *,
    block: Block = "tensor",
    scale_dtype: Any = cl.f32,
    symmetric: bool = True,
    out: Quantised | None = None,
) -> Quantised:
    """`x` as values of `dtype`, with a scale for each block, and unless `symmetric` a zero point.

    `block` is "tensor", "row", a length along the last axis, or a tuple of extents over the last
    axes, where None is a whole axis. `block=32, scale_dtype=cl.ue8m0` gives the OCP MX formats.
    A block that holds a NaN or an infinity, or whose scale overflows, gets a NaN scale.
    """
    source = operands.array("x", x)
    operands.dtype("x", source.dtype, operands.FLOATS)
    dtype = operands.dtype("dtype", dtype, (*VALUE_TYPES, *_PACKED))
    scale_dtype = operands.dtype("scale_dtype", scale_dtype, SCALE_TYPES)
    extents = block_extents(block, source.shape)
    dtype = _PACKED.get(dtype, dtype)
    _require_symmetry(symmetric, dtype, scale_dtype)
    if out is None:
        out = Quantised._empty(source.shape, extents, dtype, scale_dtype, x, not symmetric)
    else:
        _require_format(out, source, (source.shape, extents, dtype, scale_dtype))
    if source.size:
        planning.quantise(x, out.values, out.scales, out.zeros, extents)
    return out


def _require_symmetry(symmetric: Any, dtype: cl.DType, scale_dtype: cl.DType) -> None:
    operands.require_choice("symmetric", symmetric, (True, False))
    if bool(symmetric) == (dtype in UNSIGNED_TYPES):
        raise cl.ArgumentError(
            f"argument `dtype` is {dtype.part.name}, and `symmetric` is {symmetric}; "
            "u4 and u8 take `symmetric=False`, and no other type does"
        )
    if not symmetric and scale_dtype is cl.ue8m0:
        raise cl.ArgumentError("argument `scale_dtype` is ue8m0, which takes no zero points")


def _require_format(out: Any, source: cl.Array, expected: tuple[Any, ...]) -> None:
    _require_quantised("out", out)
    if (given := (out.shape, out.block, out.values.dtype, out.scales.dtype)) != expected:
        raise cl.ArgumentError(
            f"argument `out` has the shape, block and types {given}; expected {expected}"
        )
    has_bytes = out.zeros is not None and out.zeros.dtype is cl.u8
    if out.order is not None or has_bytes != (out.values.dtype in UNSIGNED_TYPES):
        raise cl.ArgumentError("argument `out` is reordered, or lacks zero points of u8")
    operands.require_one_device({"x": source, "out": out.values})
    for part in out._parts:
        operands.require_result(part, part.shape)
        if part.overlaps(source):
            raise cl.ArgumentError("argument `out` overlaps `x`")


def _require_quantised(name: str, q: Any) -> None:
    if not isinstance(q, Quantised):
        raise cl.ArgumentError(f"argument `{name}` must be a Quantised, not a {type(q).__name__}")


@cl.graph_break
def dequantise(q: Quantised, dtype: Any = None, *, out: Any = None) -> Any:
    """Each value, less its zero point, times its scale: in `out`, or else in a new array.

    That is of the kind that was quantised. `dtype` is by default that of `out`, or f32.
    """
    _require_quantised("q", q)
    if dtype is not None:
        dtype = operands.dtype("dtype", dtype, operands.FLOATS)
    if out is None:
        out = cl.empty(q.shape, cl.f32 if dtype is None else dtype, like=q._like)
    else:
        _require_out(operands.array("out", out), q, dtype)
    if q.values.size and q.order is None:
        planning.dequantise(out, q.values, q.scales, q.zeros, q.block)
    elif q.values.size and q.order is not None:
        stored = cl.empty(q.shape, cl.view(out).dtype, like=q.values)
        planning.dequantise(stored, q.values, q.scales, q.zeros, q.block)
        orders.restore_order(stored, cl.view(out), q.order)
    return out


def _require_out(out: cl.Array, q: Quantised, dtype: cl.DType | None) -> None:
    operands.dtype("out", out.dtype, operands.FLOATS)
    if dtype is not None and out.dtype is not dtype:
        raise cl.ArgumentError(f"argument `out` is {out.dtype.name}, but `dtype` is {dtype.name}")
    operands.require_one_device({"q": q.values, "out": out})
    operands.require_result(out, q.shape)
    if any(map(out.overlaps, q._parts)):
        raise cl.ArgumentError("argument `out` overlaps `q`")
