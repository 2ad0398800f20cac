"""`cubelet::swiglu`, `cubelet::geglu` and `cubelet::rope`. Each pass is one kernel of `ops.map`."""

import math
from typing import Any

import torch

import cubelet as cl
from cubelet.ops.elementwise.plans import apply
from cubelet.ops.reductions.rules import widened
from cubelet.torch import formulas, operands
from cubelet.torch.eager import Rule
from cubelet.torch.registry import register

_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`, rounded once."""
    operands.require_floats(gate=gate, up=up)
    operands.require_shape("up", up, gate.shape)
    return GATES["swiglu"](gate, up)


def rope(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotary position embedding: `x * cos + rotate_half(x) * sin`, for `q` and for `k`.

    Those are (batch, heads, length, depth). `cos` and `sin` are (length, depth) or (batch, length,
    depth), or have four axes and broadcast.
    """
    operands.require_floats(q=q, k=k, cos=cos, sin=sin)
    operands.require_shape("sin", sin, cos.shape)
    if cos.ndim == 3:
        cos, sin = cos[:, None], sin[:, None]
    for name, x in ("q", q), ("k", k):
        pairs = zip(cos.shape[::-1], x.shape[::-1], strict=False)
        broadcasts = cos.ndim in (2, 4) and all(n == 1 or n == extent for n, extent in pairs)
        if x.ndim != 4 or x.shape[3] % 2 or not broadcasts or cos.shape[-1] != x.shape[3]:
            raise cl.ArgumentError(
                f"argument `{name}` has shape {tuple(x.shape)}, and `cos` {tuple(cos.shape)}; "
                "expected (batch, heads, length, depth) of even depth, and (..., length, depth)"
            )
    return rotate(q, cos, sin, False), rotate(k, cos, sin, False)


def _widened(*elements: Any) -> list[Any]:
    return [widened(x.dtype)(x) for x in elements]


def _sigmoid(x: Any, stored: cl.DType) -> Any:
    """For 16 bits, it leaves out a division that would make the kernel slower than memory."""
    if stored.bits > 16:
        return cl.sigmoid(x)
    return cl.square(cl.rsqrt(1 + cl.exp2(cl.f32(x) * -math.log2(math.e))))


def _gated(gate: Any, up: Any) -> Any:
    opening, (gate, up) = _sigmoid(gate, gate.dtype), _widened(gate, up)
    return gate * opening * up


def _slopes_of_gated(grad: Any, gate: Any, up: Any) -> tuple[Any, Any]:
    opening, (grad, gate, up) = _sigmoid(gate, gate.dtype), _widened(grad, gate, up)
    return grad * up * opening * (1 + gate * (1 - opening)), grad * gate * opening


def _opening_of_gelu(gate: Any) -> Any:
    """`(1 + tanh(x)) / 2` is `sigmoid(2 * x)`."""
    (x,) = _widened(gate)
    return _sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x), gate.dtype)


def _gelu_gated(gate: Any, up: Any) -> Any:
    opening, (gate, up) = _opening_of_gelu(gate), _widened(gate, up)
    return gate * opening * up


def _slopes_of_gelu_gated(grad: Any, gate: Any, up: Any) -> tuple[Any, Any]:
    opening, (grad, gate, up) = _opening_of_gelu(gate), _widened(grad, gate, up)
    inner = gate * (1 - opening) * (_GELU_LINEAR + 3 * _GELU_CUBIC * gate * gate)
    return grad * up * opening * (1 + inner), grad * gate * opening


@cl.replayed(any_length=True)
def _mapped(f: Any, dtypes: tuple[Any, ...], *tensors: Any) -> tuple[Any, ...]:
    results = tuple(cl.empty(tensors[0].shape, dtype, like=tensors[0]) for dtype in dtypes)
    apply(f, operands.views(*tensors), operands.views(*results))
    return results


def _register_gate(name: str, gated: Any, slopes: Any, formula: Any) -> Any:
    def fake(gate: Any, up: Any) -> Any:
        return gate.new_empty(gate.shape, dtype=torch.promote_types(gate.dtype, up.dtype))

    def run(gate: Any, up: Any) -> Any:
        return _mapped(gated, (torch.promote_types(gate.dtype, up.dtype),), gate, up)[0]

    def differentiate(ctx: Any, grad: Any) -> Any:
        if formulas.is_needed(grad):
            return formulas.gradients(formula, ctx.saved_tensors, ctx.needs_input_grad, grad)
        return backward(grad, *ctx.saved_tensors)

    backward = register(
        f"{name}_backward(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor)",
        lambda grad, gate, up: _mapped(slopes, (gate.dtype, up.dtype), grad, gate, up),
        lambda grad, *inputs: tuple(x.new_empty(x.shape) for x in inputs), None, autocast=False,
    )  # fmt: skip
    rule = Rule(lambda ctx, inputs, output: ctx.save_for_backward(*inputs), differentiate)
    return register(f"{name}(Tensor gate, Tensor up) -> Tensor", run, fake, rule, autocast=False)


def _rotated(*elements: Any) -> tuple[Any, Any]:
    """Of an element in the first half of the depth, and its partner in the second."""
    x, y, cos_x, cos_y, sin_x, sin_y = _widened(*elements)
    return x * cos_x - y * sin_x, y * cos_y + x * sin_y


def _rotated_back(x: Any, y: Any, cos_x: Any, cos_y: Any, sin_x: Any, sin_y: Any) -> Any:
    return _rotated(x, y, cos_x, cos_y, -sin_y, -sin_x)


def _run_rope(x: Any, cos: Any, sin: Any, is_transposed: bool) -> Any:
    _rotate_into(x, cos, sin, out := torch.empty_like(x), is_transposed)
    return out


@cl.replayed(any_length=True)
def _rotate_into(x: Any, cos: Any, sin: Any, out: Any, is_transposed: bool) -> None:
    half = x.shape[-1] // 2
    whole = (y.broadcast_to(x.shape) for y in operands.views(x, cos, sin, out))
    halves = [part for y in whole for part in (y[..., :half], y[..., half:])]
    apply(_rotated_back if is_transposed else _rotated, halves[:6], halves[6:])


def _save_rope(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, cos, sin, ctx.is_transposed = inputs
    ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, cos, sin)


def _rope_backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
    (x, cos, sin), needs = ctx.saved_tensors, ctx.needs_input_grad
    of_x = rotate(grad, cos, sin, not ctx.is_transposed) if needs[0] else None
    if x is None:
        return of_x, None, None, None
    # Angles are seldom learnt, so PyTorch finds their gradients.
    x, grad = (y.to(operands.wide_type(y)) for y in ((grad, x) if ctx.is_transposed else (x, grad)))
    terms = grad * x, grad * formulas.half_rotated(x)
    return of_x, *(y.sum_to_size(cos.shape) for y in terms), None


GATES = {
    "swiglu": _register_gate("swiglu", _gated, _slopes_of_gated, formulas.swiglu),
    "geglu": _register_gate("geglu", _gelu_gated, _slopes_of_gelu_gated, formulas.geglu),
}
rotate = register(
    "rope(Tensor x, Tensor cos, Tensor sin, bool is_transposed) -> Tensor",
    _run_rope, lambda x, *_: torch.empty_like(x), Rule(_save_rope, _rope_backward), autocast=False,
)  # fmt: skip
