"""Matrix products that are plain enough to trust. They share nothing with `ops.matmul`."""

from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import unravelled
from cubelet.testing.reading import on_host, resolved, widest

_COMPLEX = cl.c64, cl.c128
_FLOATS = *operands.FLOATS, *_COMPLEX
_NUMBERS = cl.i32, cl.i64, cl.u32, cl.u64, *_FLOATS
# For each widest type: what stands in on a device without it, and all that can hold such sums.
_ACCUMULATORS: dict[cl.DType, tuple[cl.DType, tuple[cl.DType, ...]]] = {
    cl.c128: (cl.c64, _COMPLEX),
    cl.f64: (cl.f32, _FLOATS),
    cl.i64: (cl.i32, _NUMBERS),
    cl.u64: (cl.u32, _NUMBERS),
}


def reference_matmul(a: Any, b: Any) -> Any:
    """`a @ b` on the host, as a NumPy array of float64, complex128 or 64-bit integers."""
    (left, left_dtype), (right, right_dtype) = on_host("a", a), on_host("b", b)
    _batch_shape(left.shape, right.shape)
    wide = widest(left_dtype, right_dtype).numpy
    with np.errstate(all="ignore"):
        return np.asarray(left.astype(wide, copy=False) @ right.astype(wide, copy=False))


def device_matmul(a: Any, b: Any, *, acc_dtype: Any = None) -> Any:
    """`a @ b` by a plain kernel, where the arrays live, as an array of the same kind as `a`.

    The sums and the result are of `acc_dtype`: by default, the widest type that the device has.
    """
    left, right = operands.array("a", resolved(a)), operands.array("b", resolved(b))
    operands.require_one_device({"a": left, "b": right})
    batch, accumulator = _batch_shape(left.shape, right.shape), _accumulator(left, right, acc_dtype)
    is_vector = left.ndim == 1, right.ndim == 1
    shape = *batch, *left.shape[-2:-1], *right.shape[1:][-1:]
    out = cl.empty(shape, accumulator, like=resolved(a))
    # A vector is a matrix whose other axis the result leaves out.
    rows, columns = (None if flag else slice(None) for flag in is_vector)
    left, right = left[..., rows, :], right[..., :, columns]
    left, right = (x.broadcast_to((*batch, *x.shape[-2:])) for x in (left, right))
    if (result := cl.view(out)[..., rows, columns]).size:
        _multiply.over(result.size)(left, right, result)
    return out


@cl.kernel
def _multiply(a: cl.Tensor, b: cl.Tensor, out: cl.Tensor) -> None:
    *batch, row, column = unravelled(cl.ABSOLUTE_POS, out.shape)
    total = out.dtype(0)
    for k in range(a.shape[-1]):
        total += out.dtype(a[*batch, row, k]) * out.dtype(b[*batch, k, column])
    out[*batch, row, column] = total


def _accumulator(a: cl.Array, b: cl.Array, wanted: Any) -> cl.DType:
    for name, x in (("a", a), ("b", b)):
        if x.dtype.lanes > 1:
            raise cl.ArgumentError(f"argument `{name}` is packed; cast it to {x.dtype.part.name}")
    wide = widest(a.dtype, b.dtype)
    narrow, choices = _ACCUMULATORS[wide]
    if wanted is not None:
        return operands.dtype("acc_dtype", wanted, choices)
    return wide if a.device.target.has_native(wide.part) else narrow


def _batch_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    shapes = f"argument `a` has shape {a}, and `b` has {b}"
    if not a or not b:
        raise cl.ArgumentError(f"{shapes}: expected vectors or matrices")
    if a[-1] != b[-2:][0]:
        raise cl.ArgumentError(f"{shapes}: expected `b` to have {a[-1]} rows")
    try:
        return np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise cl.ArgumentError(f"{shapes}: their batch axes do not broadcast") from None
