"""`cubelet.jax.conv`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cubelet as cl
from cubelet import ops
from cubelet.jax.batching import LongerBatch
from cubelet.jax.calls import foreign_call
from cubelet.jax.gradients import differentiable
from cubelet.jax.operands import promoted
from cubelet.ops.conv.entry import Padding, Steps
from cubelet.ops.conv.shapes import Geometry, Shapes
from cubelet.ops.operands import require_choice

_CHANNEL_AXES = {"channels_first": 1, "channels_last": -1}


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    layout: str = "channels_first",
    precision: str = "exact",
) -> Any:
    """`ops.conv`, whose `bias` has an entry for each filter. "channels_last" is the fast layout."""
    require_choice("layout", layout, list(_CHANNEL_AXES))
    x, w, bias = promoted(jnp.floating, x=x, w=w, bias=bias)
    geometry = Geometry(stride, padding, dilation, groups, layout)
    shapes = Shapes({"x": _without_memory(x), "w": _without_memory(w)}, None, geometry)
    if bias is not None and bias.shape != w.shape[:1]:
        raise cl.ArgumentError(f"argument `bias` has shape {bias.shape}; expected {w.shape[:1]}")
    result = jax.ShapeDtypeStruct(shapes.layouts["dy"].shape(shapes.extents["dy"]), x.dtype)
    options = geometry._asdict() | {"precision": precision}

    def forward(operands: Any, _: bool) -> tuple[Any, None]:
        batching = LongerBatch(weight_count=1 + (bias is not None))
        return foreign_call(_convolve, (*operands, options), result, batching), None

    def backward(operands: Any, _: None, grad: Any, wanted: Any) -> Any:
        (w, _, x), (of_w, of_bias, of_x) = operands, wanted
        by_channel = jnp.moveaxis(grad, _CHANNEL_AXES[layout], -1)
        return (
            None if of_w is None else foreign_call(_weight_gradient, (grad, x, options), of_w),
            None if of_bias is None else by_channel.sum(range(grad.ndim - 1)),
            None
            if of_x is None
            else foreign_call(_data_gradient, (w, grad, options), of_x, LongerBatch(1)),
        )

    return differentiable(forward, backward, (w, bias, x))


def _without_memory(array: Any) -> cl.Array:
    return cl.view(np.broadcast_to(np.float32(0), array.shape))


def _convolve(arguments: Any, out: cl.Array) -> None:
    w, bias, x, options = arguments
    ops.conv(x, w, bias=bias, out=out, **options)


def _data_gradient(arguments: Any, out: cl.Array) -> None:
    w, grad, options = arguments
    ops.conv_dgrad(grad, w, out.shape, out=out, **options)


def _weight_gradient(arguments: Any, out: cl.Array) -> None:
    grad, x, options = arguments
    ops.conv_wgrad(grad, x, out.shape, out=out, **options)
