"""The forms that an operand of a product can take, each restated as matrices of (row, K)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul import repacking
from cubelet.ops.matmul.codings import Coding
from cubelet.ops.operands import transposed
from cubelet.ops.quantisation.orders import in_stored_order
from cubelet.ops.quantisation.quantised import Quantised, Transposed

_MXINT8_UNIT = 2.0**-6
_MOST_BYTE_PRODUCTS = 2**17  # that an i32 can add up


@dataclass(frozen=True, eq=False)
class Planar:
    """Complex numbers, as two arrays of one shape and float type."""

    real: Any
    imag: Any


class FactorKind(NamedTuple):
    """All that decides how an operand is multiplied."""

    dtype: cl.DType
    is_conjugated: bool
    is_planar: bool
    is_coded: bool
    needs_float_sums: bool  # were its values bytes: scales vary along K, or an i32 could overflow

    def __str__(self) -> str:
        return f"{'Planar ' * self.is_planar}{'Quantised ' * self.is_coded}{self.dtype.name}"


class Factor(NamedTuple):
    matrices: cl.Array  # a vector is one row
    shape: tuple[int, ...]  # as the caller sees it
    dtype: cl.DType
    like: Any  # an array of the kind that the caller works with
    is_conjugated: bool = False
    is_planar: bool = False
    coding: Coding | None = None
    order: cl.Array | None = None  # of K, if that was changed

    @property
    def kind(self) -> FactorKind:
        coding, floats = self.coding, False
        if coding:
            floats = coding.varies_along_k or coding.sizes[1] >= _MOST_BYTE_PRODUCTS
        return FactorKind(self.dtype, self.is_conjugated, self.is_planar, bool(coding), floats)


def factor(name: str, value: Any, is_transposed: bool, is_conjugated: bool) -> Factor:
    """`is_transposed` says that K is the last axis but one."""
    if isinstance(value, (Quantised, Transposed)):
        return _quantised(name, value, is_transposed)
    if isinstance(value, Planar):
        real, imag = (_as_rows(name, x, is_transposed) for x in planar_parts(name, value))
        joined = repacking.interleaved(real, imag)
        dtype = joined.dtype if joined.dtype.is_complex else real.dtype
        return Factor(joined, cl.view(value.real).shape, dtype, value.real, is_conjugated, True)
    value, is_conjugated = unconjugated(value, is_conjugated)
    array = operands.array(name, value)
    return Factor(
        _as_rows(name, array, is_transposed), array.shape, array.dtype, value, is_conjugated
    )


def unconjugated(value: Any, is_conjugated: bool) -> tuple[Any, bool]:
    """PyTorch conjugates lazily. This gives the array as it is stored, and what is left to do."""
    if hasattr(value, "is_conj") and value.is_conj():
        return value.conj(), not is_conjugated
    return value, is_conjugated


def planar_parts(name: str, value: Planar) -> tuple[cl.Array, cl.Array]:
    parts = {
        f"{name}.{part}": operands.array(f"{name}.{part}", x) for part, x in vars(value).items()
    }
    operands.require_one_device(parts)
    real, imag = parts.values()
    operands.dtype(f"{name}.real", real.dtype, operands.FLOATS)
    if (real.shape, real.dtype) != (imag.shape, imag.dtype):
        raise cl.ArgumentError(f"argument `{name}` has parts that differ: {real!r} and {imag!r}")
    return real, imag


def term(name: str, value: Any) -> cl.Array:
    """An array that the epilogue reads."""
    if not isinstance(value, Planar):
        return operands.array(name, value)
    real, imag = planar_parts(name, value)
    return repacking.as_complex(real[None, None], imag[None, None])[0, 0]


def _as_rows(name: str, array: cl.Array, is_transposed: bool) -> cl.Array:
    if not (rank := array.ndim):
        raise cl.ArgumentError(f"argument `{name}` has no axes; expected a vector or matrices")
    return array[None] if rank == 1 else transposed(array) if is_transposed else array


def _quantised(name: str, value: Quantised | Transposed, is_transposed: bool) -> Factor:
    stored = value if isinstance(value, Quantised) else value.T
    shape, is_matrix = stored.shape, len(stored.shape) > 1
    if stored is not value and is_matrix:
        shape, is_transposed = (*shape[:-2], shape[-1], shape[-2]), not is_transposed
    values, scales = (_as_rows(name, x, is_transposed) for x in (stored.values, stored.scales))
    if any(count not in (1, n) for count, n in zip(scales.shape[:-2], shape, strict=False)):
        raise cl.ArgumentError(f"argument `{name}` has blocks that span only part of its batch")
    zeros = None if stored.zeros is None else _as_rows(name, stored.zeros, is_transposed)
    if not scales.shape[-1]:  # with no K, the sums are 0 under any scale
        scales, zeros = cl.view(cl.zeros((*scales.shape[:-1], 1), cl.f32, like=values)), None
    order = -1 if is_transposed and is_matrix else 1
    block, sizes = ((1, *x)[-2:][::order] for x in (stored.block, stored.shape))
    if stored.order is not None and order < 0:
        raise cl.ArgumentError(
            f"argument `{name}` has reordered groups, which only a sum along its last axis can "
            "take; use ops.dequantise"
        )
    unit = _MXINT8_UNIT if (values.dtype, scales.dtype) == (cl.i8, cl.ue8m0) else 1
    coding = Coding(scales, (block[0], block[1]), (sizes[0], sizes[1]), order == 1, unit, zeros)
    return Factor(values, shape, values.dtype, stored._like, coding=coding, order=stored.order)


def in_one_order(a: Factor, b: Factor) -> tuple[cl.Array, cl.Array]:
    """Their matrices. If one's K was reordered, the other is copied to match."""
    if a.order is b.order:
        return a.matrices, b.matrices
    if a.coding and b.coding:
        raise cl.ArgumentError(
            "argument `a` or `b` has reordered groups, so the other cannot be quantised"
        )
    if b.order is not None:
        return in_stored_order(a.matrices, b.order), b.matrices
    return in_one_order(b, a)[::-1]


def deinterleaved(a: Any, b: Any) -> tuple[cl.Array, cl.Array]:
    """Restates operands of (..., K/x, rows, x) as a batch, whose result is (..., N/x, M, x)."""
    left, right = operands.array("a", a), operands.array("b", b)
    if min(left.ndim, right.ndim) < 3 or left.shape[-3::2] != right.shape[-3::2]:
        shapes = f"argument `b` has shape {right.shape}, and `a` has {left.shape}"
        raise cl.ArgumentError(f"{shapes}: expected (..., K/x, N, x) and (..., K/x, M, x)")
    *batch, groups, n, stored = right.shape
    if not (x := stored * right.dtype.lanes) or n % x:
        raise cl.ArgumentError(f"argument `b` has {n} columns, which groups of {x} do not divide")
    left, right = (
        repacking.copied(y.transpose(*range(y.ndim - 3), -2, -3, -1), True) for y in (left, right)
    )
    left = left.reshape(*left.shape[:-3], 1, left.shape[-3], groups * stored)
    return left, transposed(right.reshape(*batch, n // x, x, groups * stored))


def by_groups(term: Any, b: cl.Array) -> Any:
    """A vector with an entry for each column, shaped for the result of a `deinterleaved` b."""
    groups, _, columns = b.shape[-3:]
    is_vector = tuple(getattr(term, "shape", ())) == (groups * columns,)
    return term.reshape(groups, 1, columns) if is_vector else term
