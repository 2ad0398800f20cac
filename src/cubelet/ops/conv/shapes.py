"""Checks the shapes of a convolution against each other."""

from __future__ import annotations

from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.conv import layouts
from cubelet.ops.conv.layouts import Extents, Layout
from cubelet.ops.conv.windows import Window, windows_of

_SHAPE_NAMES = {"x": "input_shape", "w": "weight_shape"}


class Geometry(NamedTuple):
    """As the caller gave it."""

    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    layout: str = "channels_first"
    flip: bool = False


class Shapes:
    """Of `x`, `w` and `dy`, one of which is the result's."""

    def __init__(self, arrays: dict[str, cl.Array], shape: Any, geometry: Geometry) -> None:
        operands.require_choice("layout", geometry.layout, layouts.NAMES)
        operands.require_choice("flip", geometry.flip, [False, True])
        self.groups, self.flip = operands.count("groups", geometry.groups), geometry.flip
        (self.result,) = {"x", "w", "dy"} - arrays.keys()
        self.layouts = _layouts(geometry.layout, *next(iter(arrays.items())))
        self.names = {role: role for role in arrays}
        shapes = {role: array.shape for role, array in arrays.items()}
        if name := _SHAPE_NAMES.get(self.result):
            shapes[self.result], self.names[self.result] = operands.shape(name, shape), name
        lanes = {role: array.dtype.lanes for role, array in arrays.items()}
        self.extents = {
            role: self.layouts[role].extents(self.names[role], given, lanes.get(role, 1))
            for role, given in shapes.items()
        }
        x, w = self.extents["x"], self.extents["w"]
        self._require_channels(x, w, shapes)
        self.windows: tuple[Window, ...] = windows_of(
            x.sizes, w.sizes, geometry.stride, geometry.padding, geometry.dilation
        )
        y = Extents(x.number, tuple(window.places for window in self.windows), w.number)
        if self.extents.setdefault("dy", y) != y:
            gives = f"{y.number} images of size {y.sizes}, with {y.channels} channels"
            raise cl.ArgumentError(
                f"argument `dy` has shape {shapes['dy']}, but this convolution gives {gives}"
            )

    def _require_channels(self, x: Extents, w: Extents, shapes: dict[str, Any]) -> None:
        of_x, of_w = (f"`{self.names[role]}`, of shape {shapes[role]}," for role in "xw")
        if x.channels != w.channels * self.groups:
            each = f" in each of {self.groups} groups" * (self.groups > 1)
            raise cl.ArgumentError(
                f"argument {of_x} has {x.channels} channels in the layout "
                f"{self.layouts['x'].name}, but {of_w} takes {w.channels}{each}"
            )
        if w.number % self.groups:
            raise cl.ArgumentError(
                f"argument {of_w} has {w.number} filters, which {self.groups} groups do not divide"
            )

    def grouped(self, role: str, array: Any) -> Any:
        """From channels-last to the normal form."""
        number, *sizes, channels = array.shape
        if role == "w":
            taps = [slice(None, None, -1 if self.flip else 1)] * len(sizes)
            return array.reshape(self.groups, number // self.groups, *sizes, channels)[:, :, *taps]
        split = array.reshape(number, *sizes, self.groups, channels // self.groups)
        return split.transpose(-2, *range(array.ndim - 1), -1)


def _layouts(layout: str, name: str, images: cl.Array) -> dict[str, Layout]:
    is_interleaved = layout == "interleaved"
    rank = images.ndim - 2 - is_interleaved
    if rank < 1 or (is_interleaved and not images.shape[-1]):
        expected = f"images, channels and at least one spatial axis, in the layout {layout}"
        raise cl.ArgumentError(f"argument `{name}` has shape {images.shape}; expected {expected}")
    grain = images.shape[-1] * images.dtype.lanes * is_interleaved
    return {role: Layout(layout, rank, role == "w", grain) for role in ("x", "w", "dy")}
