"""`ops.conv` and its two gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import cubelet as cl
from cubelet.ops.conv.products import Solver
from cubelet.ops.conv.shapes import Geometry
from cubelet.ops.conv.statement import convolve

Steps: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]


@cl.replayed
def conv(
    x: Any,
    w: Any,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
    **options: Any,
) -> Any:
    """Cross-correlates images with filters, along any number of axes. With `flip`, it convolves.

    `padding` is "same", "valid", or for each axis a number or a (before, after) pair. A `bias`
    may be a vector with an entry for each channel of the result. Other options are `matmul`'s.
    """
    geometry = Geometry(stride, padding, dilation, groups, layout, flip)
    return convolve(Solver.forward, {"x": x, "w": w}, None, geometry, **options)


@cl.replayed
def conv_dgrad(
    dy: Any,
    w: Any,
    input_shape: Sequence[int],
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
    **options: Any,
) -> Any:
    """The gradient of `conv` for an `x` of that shape, which is also the transposed convolution."""
    geometry = Geometry(stride, padding, dilation, groups, layout, flip)
    return convolve(Solver.data_gradient, {"dy": dy, "w": w}, input_shape, geometry, **options)


@cl.replayed
def conv_wgrad(
    dy: Any,
    x: Any,
    weight_shape: Sequence[int],
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    layout: str = "channels_first",
    flip: bool = False,
    **options: Any,
) -> Any:
    """The gradient of `conv` for a `w` of that shape."""
    geometry = Geometry(stride, padding, dilation, groups, layout, flip)
    return convolve(Solver.weight_gradient, {"dy": dy, "x": x}, weight_shape, geometry, **options)
