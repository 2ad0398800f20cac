"""Which types multiply, and in which type their products are summed."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.arithmetic import FP8, Arithmetic, Complex, ComplexWords, Gaussian
from cubelet.ops.matmul.factors import Factor, FactorKind

_TF32 = "exact", "tf32", "tf32x3"
_ACTIVATIONS = cl.f16, cl.bf16, cl.f32
_COMPLEX_FORMS = {"4m": Complex, "3m": Gaussian}


class _Row(NamedTuple):
    operands: tuple[cl.DType, ...]  # which may mix
    result: cl.DType | None  # None stands for the accumulator's
    accumulators: tuple[cl.DType, ...]  # the default first
    precisions: tuple[str, ...] = ("exact",)


_SIGNED, _UNSIGNED, _FLOATS = (cl.i32, cl.i64), (cl.u32, cl.u64), (cl.f32, cl.f64)
_ROWS = [
    _Row((cl.f16,), cl.f16, (*_FLOATS, cl.f16)),
    _Row((cl.bf16,), cl.bf16, _FLOATS),
    _Row((cl.f32,), cl.f32, _FLOATS, _TF32),
    _Row((cl.tf32,), cl.f32, (cl.f32,)),
    _Row((cl.f64,), cl.f64, (cl.f64,)),
    _Row((cl.c64,), cl.c64, (cl.c64, cl.c128), _TF32),
    _Row((cl.c128,), cl.c128, (cl.c128,)),
    _Row(FP8, cl.f32, (cl.f32,), ("exact", "fast")),
    *(_Row(types, cl.f32, (cl.f32,)) for types in [(cl.e2m3, cl.e3m2), (cl.e2m1,), (cl.e2m1x2,)]),
    _Row((cl.bool_,), cl.bool_, _SIGNED),
    *(_Row(types, None, _SIGNED) for types in [(cl.i8, cl.u8), (cl.i16,), (cl.i32,)]),
    *(_Row((dtype,), None, _UNSIGNED) for dtype in (cl.u16, cl.u32)),
    *(_Row((dtype,), None, (dtype,)) for dtype in (cl.i64, cl.u64)),
    *(_Row(types, None, (cl.i32,)) for types in [(cl.i4, cl.u4), (cl.i4x2, cl.u4x2)]),
    *(_Row((dtype,), None, (cl.i32,)) for dtype in (cl.b1, cl.b1x8)),
]
_MEANINGFUL = (
    f"{'; '.join(' or '.join(dtype.name for dtype in row.operands) for row in _ROWS)}; "
    "Planar of one float type, as both operands; "
    "Quantised with f16, bf16, f32, fp8 or another Quantised"
)


def arithmetic(
    a: Factor, b: Factor, acc_dtype: Any, precision: str, combine: str | None, complex_form: str
) -> tuple[cl.DType, Arithmetic]:
    """The result's default type, and how it is computed."""
    operands.require_choice("combine", combine, (None, "and", "xor"))
    operands.require_choice("complex_form", complex_form, tuple(_COMPLEX_FORMS))
    acc_dtype = None if acc_dtype is None else operands.dtype("acc_dtype", acc_dtype)
    find = _arithmetic if isinstance(precision, str) else _arithmetic.__wrapped__  # to refuse it
    return find(a.kind, b.kind, acc_dtype, precision, combine, complex_form)


@lru_cache(maxsize=256)
def _arithmetic(
    a: FactorKind,
    b: FactorKind,
    acc_dtype: Any,
    precision: str,
    combine: str | None,
    complex_form: str,
) -> tuple[cl.DType, Arithmetic]:
    row, factors = _quantised_row(a, b) if a.is_coded or b.is_coded else _plain_row(a, b)
    accumulator = row.accumulators[0]
    if acc_dtype is not None:
        accumulator = operands.dtype("acc_dtype", acc_dtype, row.accumulators)
    is_widened = accumulator is not row.accumulators[0]
    operands.require_choice("precision", precision, row.precisions[: 1 if is_widened else None])
    if combine and factors[0] is not cl.b1:
        raise cl.ArgumentError(f"argument `combine` is for b1 and b1x8, not {a.dtype.name}")
    result = row.result or accumulator
    if accumulator.is_complex:
        kind = ComplexWords if factors[0].itemsize == 2 else _COMPLEX_FORMS[complex_form]
        conjugates = a.is_conjugated, b.is_conjugated
        return result, kind(factors, accumulator, precision, conjugates=conjugates)
    if complex_form != "4m":
        raise cl.ArgumentError(f"argument `complex_form` is for complex numbers, not {a}")
    precision = "tf32" if factors[0] is cl.tf32 else precision
    return result, Arithmetic(
        factors, accumulator, precision, combine or "and" * (factors[0] is cl.b1)
    )


def _plain_row(a: FactorKind, b: FactorKind) -> tuple[_Row, tuple[cl.DType, cl.DType]]:
    factors = a.dtype.part, b.dtype.part
    if a.is_planar and b.is_planar and a.dtype is b.dtype and a.dtype.itemsize == 2:
        return _Row((), a.dtype, (cl.c64,)), factors
    for row in _ROWS if a.is_planar == b.is_planar else ():
        if a.dtype in row.operands and b.dtype in row.operands:
            return row, factors
    raise _no_product_error(a, b)


def _quantised_row(a: FactorKind, b: FactorKind) -> tuple[_Row, tuple[cl.DType, cl.DType]]:
    """Where no matrix unit takes the two, they are multiplied as f32."""
    plain = next((x for x in (a, b) if not x.is_coded), None)
    if plain and (plain.is_planar or plain.dtype not in _ACTIVATIONS + FP8):
        raise _no_product_error(a, b)
    if plain and plain.dtype in _ACTIVATIONS:
        return _Row((), plain.dtype, (cl.f32,)), (plain.dtype, plain.dtype)
    if a.dtype in FP8 and b.dtype in FP8:
        return _Row((), cl.f32, (cl.f32,), ("exact", "fast")), (a.dtype, b.dtype)
    if a.dtype is b.dtype is cl.i8:
        sums = cl.f32 if a.needs_float_sums or b.needs_float_sums else cl.i32
        return _Row((), cl.f32, (sums,)), (cl.i8, cl.i8)
    return _Row((), cl.f32, (cl.f32,)), (cl.f32, cl.f32)


def _no_product_error(a: FactorKind, b: FactorKind) -> cl.ArgumentError:
    mix = f"argument `b` is {b}, and `a` is {a}, which have no product"
    return cl.ArgumentError(f"{mix}. Both must be of one of these kinds: {_MEANINGFUL}")


def require_addable(name: str, term: cl.DType, accumulator: cl.DType) -> None:
    if term.lanes > 1 or term.is_complex > accumulator.is_complex:
        sums = f"which cannot be added to sums of {accumulator.name}"
        raise cl.ArgumentError(f"argument `{name}` is {term.name}, {sums}")


def scale(name: str, value: Any, neutral: int, accumulator: cl.DType, a: cl.Array) -> Any:
    """`alpha` or `beta` as a typed scalar, or None if it is `neutral`."""
    if type(value) is int and value == neutral:
        return None
    typed = _typed(name, value, accumulator, a.device.target)
    return None if value == neutral else typed


def _typed(name: str, value: Any, accumulator: cl.DType, target: cl.Target) -> Any:
    """A whole number keeps integer sums exact."""
    number = value.item() if isinstance(value, np.generic) else value
    if isinstance(number, int) and abs(number) > cl.f64.max:
        raise cl.ArgumentError(f"argument `{name}` is too large for a float")
    if accumulator.is_complex and isinstance(number, (int, float, complex)):
        return accumulator(complex(number))
    if not isinstance(number, (int, float)):
        raise cl.ArgumentError(
            f"argument `{name}` must be a number of the operands' kind, not {type(value).__name__}"
        )
    if accumulator.is_float:
        return (cl.f32 if accumulator is cl.f16 else accumulator)(number * 1.0)
    if abs(number) < 2**64 and number == int(number):
        dtypes = [accumulator, cl.i64][: 2 if accumulator.bits == 32 else 1]
        # A float that happens to be whole must not wrap where its neighbours would not.
        for dtype in (
            dtypes[-1:] if isinstance(number, float) and target.has_native(cl.i64) else dtypes
        ):
            if dtype.min <= number <= dtype.max:
                return dtype(int(number))
    return (cl.f32 if accumulator.bits == 32 else cl.f64)(float(number))
