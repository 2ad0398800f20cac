"""`assert_close`, and its default tolerances."""

import math
from numbers import Real
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.testing.reading import on_host

# Shares of an element's own size, and of a typical element's. Integers and bool have none.
_TOLERANCES: dict[cl.DType, tuple[float, float]] = {
    cl.f64: (1e-12, 1e-12),
    cl.f32: (1e-5, 5e-5),
    **{x: (x.eps, x.eps) for x in (cl.tf32, cl.f16, cl.bf16)},
    **{x: (x.eps, cl.bf16.eps) for x in (cl.e4m3, cl.e5m2, cl.e2m3, cl.e3m2, cl.e2m1)},
    cl.ue8m0: (0.5, 0),
}
_BITS_PAST_FLOAT64 = 2 ** (64 - 53) - 1


def assert_close(
    actual: Any, expected: Any, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Raises AssertionError unless each `|actual - expected| <= atol + rtol * |expected|`.

    The defaults follow the type of `actual`, and `atol` the size of a typical expected element.
    Shapes must be equal, and NaN and infinities must match in place.
    """
    __tracebackhide__ = True  # so that pytest shows the caller's line
    _require_tolerance("rtol", rtol)
    _require_tolerance("atol", atol)
    (ours, dtype), (theirs, _) = on_host("actual", actual), on_host("expected", expected)
    if ours.shape != theirs.shape:
        raise AssertionError(f"the shape is {ours.shape}; expected {theirs.shape}")
    shape, ours, theirs = ours.shape, ours.ravel(), theirs.ravel()

    with np.errstate(all="ignore"):
        errors, sizes = _errors(ours, theirs), _modulus(_finite(theirs))
        rtol, share = _TOLERANCES.get(dtype.part, (0, 0)) if rtol is None else (rtol, rtol)
        if atol is None:
            # Below the normal range, a float's steps stop shrinking.
            floor = rtol * dtype.smallest_normal if dtype.part.is_float else 0
            atol = floor + (share and share * _typical(sizes))
        allowed = atol + rtol * sizes
        wrong = np.flatnonzero(~(errors <= allowed))
        if not wrong.size:
            return
        excess = errors[wrong] / allowed[wrong] if atol else errors[wrong]
    worst = wrong[np.argmax(excess)]  # NaN counts as the greatest
    index = tuple(map(int, np.unravel_index(worst, shape)))
    raise AssertionError(
        f"{wrong.size:,} of {ours.size:,} elements are wrong; the worst, at {index}, is "
        f"{ours[worst]}, expected {theirs[worst]} (rtol={rtol:.3g}, atol={atol:.3g})"
    )


def _require_tolerance(name: str, value: Any) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if value is not None and not (is_number and 0 <= value < math.inf):
        raise cl.ArgumentError(f"argument `{name}` is {value!r}; expected a finite number >= 0")


def _errors(actual: Any, expected: Any) -> Any:
    """The size of each difference, or NaN where NaN or infinity does not match."""
    (ours, our_rest), (theirs, their_rest) = _as_floats(actual), _as_floats(expected)
    errors = np.abs(_finite(ours) - _finite(theirs) + (our_rest - their_rest))
    for a, b in [(ours.real, theirs.real), (ours.imag, theirs.imag)]:
        matches = (a == b) | np.isfinite(a) & np.isfinite(b) | np.isnan(a) & np.isnan(b)
        errors[~matches] = np.nan
    return errors


def _as_floats(values: Any) -> tuple[Any, Any]:
    """Two terms whose sum is exact, even for integers that float64 cannot hold."""
    if values.dtype.kind in "fc":
        return values, 0
    rest = np.where(np.abs(values.astype(float)) < 2**53, 0, values & _BITS_PAST_FLOAT64)
    return (values - rest).astype(float), rest.astype(float)


def _finite(values: Any) -> Any:
    return np.nan_to_num(values, posinf=0, neginf=0)


def _modulus(values: Any) -> Any:
    return np.minimum(np.abs(values * 1.0), cl.f64.max)  # a complex number's may overflow


def _typical(sizes: Any) -> float:
    """The median, without zeros or the greatest size, which may be an outlier or a mask's."""
    sizes = sizes[sizes > 0]
    lesser = sizes[sizes < sizes.max(initial=0)]
    sample = lesser if lesser.size else sizes[1:]
    return float(np.quantile(sample, 0.5, method="lower")) if sample.size else 0.0
