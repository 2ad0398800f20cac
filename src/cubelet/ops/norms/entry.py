"""`ops.rms_norm` and `ops.layer_norm`: they check a call, and pass it to `plans`."""

import math
from numbers import Real
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.copies.views import unaliased
from cubelet.ops.norms import plans
from cubelet.ops.reductions.rules import widened


@cl.replayed(any_length=True)
def rms_norm(
    x: Any, weight: Any = None, *, eps: float = 1e-6, residual: Any = None, out: Any = None
) -> Any:
    """`x / sqrt(mean(x**2) + eps) * weight`, along the last axis.

    With `residual`, it normalises `x + residual`, and gives the result and that sum.
    """
    return _norm(x, weight, None, eps, residual, out, centres=False)


@cl.replayed(any_length=True)
def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    residual: Any = None,
    out: Any = None,
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, along the last axis.

    With `residual`, it normalises `x + residual`, and gives the result and that sum.
    """
    return _norm(x, weight, bias, eps, residual, out, centres=True)


def _norm(
    x: Any, weight: Any, bias: Any, eps: float, residual: Any, out: Any, centres: bool
) -> Any:
    source = _floats("x", x)
    if not source.ndim:
        raise cl.ArgumentError("argument `x` has no axes; expected at least one")
    require_eps(eps)
    shape, dtypes = source.shape, (source.dtype, widened(source.dtype))
    vectors = (
        _shaped("weight", weight, source, shape[-1:]),
        _shaped("bias", bias, source, shape[-1:]),
    )
    added, total, summed = _shaped("residual", residual, source, shape), None, None
    if added is not None:
        out, total = operands.pair(out, "the result and the sum")
        total, summed = operands.result(total, x, shape, _type_of_sum(source.dtype, added.dtype))
    out, result = operands.result(out, x, shape, *dtypes)
    if summed is not None:
        operands.require_apart(result, summed)
    weight, bias = (unaliased(y, result, summed, may_coincide=False) for y in vectors)
    source, added = unaliased(source, result, summed), unaliased(added, result, summed)
    plans.forward(source, weight, bias, result, float(eps), centres, residual=added, summed=summed)
    return out if added is None else (out, total)


def require_eps(eps: Any) -> None:
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise cl.ArgumentError(f"argument `eps` is {eps!r}; expected a number that is not negative")


def _floats(name: str, value: Any) -> cl.Array:
    viewed = operands.array(name, value)
    operands.dtype(name, viewed.dtype, operands.FLOATS)
    return viewed


def _shaped(name: str, value: Any, x: cl.Array, shape: tuple[int, ...]) -> cl.Array | None:
    if value is None:
        return None
    viewed = _floats(name, value)
    operands.require_one_device({"x": x, name: viewed})
    if viewed.shape != shape:
        raise cl.ArgumentError(f"argument `{name}` has shape {viewed.shape}; expected {shape}")
    return viewed


def _type_of_sum(a: cl.DType, b: cl.DType) -> cl.DType:
    return a if a is b else cl.f64 if cl.f64 in (a, b) else cl.f32
