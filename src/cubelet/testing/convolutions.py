"""Convolutions on the host, one tap at a time. Only their checks of shapes are those of `ops`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.conv.shapes import Geometry, Shapes
from cubelet.testing.reading import on_host, resolved, widest

_LETTERS = {"x": "gn...c", "w": "gkc", "dy": "gn...k"}


def reference_conv(x: Any, w: Any, **geometry: Any) -> Any:
    """`ops.conv`, as a NumPy array of float64, complex128 or 64-bit integers.

    It takes `stride`, `padding`, `dilation`, `groups`, `layout` and `flip`.
    """
    return _convolve({"x": x, "w": w}, None, geometry)


def reference_conv_dgrad(dy: Any, w: Any, input_shape: Sequence[int], **geometry: Any) -> Any:
    """`ops.conv_dgrad`, in the way of `reference_conv`."""
    return _convolve({"dy": dy, "w": w}, input_shape, geometry)


def reference_conv_wgrad(dy: Any, x: Any, weight_shape: Sequence[int], **geometry: Any) -> Any:
    """`ops.conv_wgrad`, in the way of `reference_conv`."""
    return _convolve({"dy": dy, "x": x}, weight_shape, geometry)


def _convolve(given: dict[str, Any], shape: Any, geometry: dict[str, Any]) -> Any:
    if unknown := geometry.keys() - set(Geometry._fields):
        known = ", ".join(Geometry._fields)
        raise cl.ArgumentError(f"argument `{min(unknown)}`: a reference takes only {known}")
    views = {role: operands.array(role, resolved(value)) for role, value in given.items()}
    shapes = Shapes(views, shape, Geometry(**geometry))
    read = {
        role: on_host(role, x.transpose(shapes.layouts[role].axes)) for role, x in views.items()
    }
    wide = widest(*(dtype for _, dtype in read.values())).numpy
    layout = shapes.layouts[shapes.result]
    result_shape = layout.shape(shapes.extents[shapes.result])
    result = np.zeros(result_shape, wide).transpose(layout.axes).copy()
    arrays = {role: values.astype(wide) for role, (values, _) in read.items()}
    first, second = given
    if first == "dy":
        arrays[second] = arrays[second].conj()
    for role, values in (arrays | {shapes.result: result}).items():
        number, sizes, channels = shapes.extents[role]
        arrays[role] = shapes.grouped(role, values.reshape(number, *sizes, channels))

    sizes, formula = shapes.extents["x"].sizes, f"{_LETTERS[first]},{_LETTERS[second]}"
    for taps in np.ndindex(shapes.extents["w"].sizes):
        places, positions = zip(*map(_inside, shapes.windows, taps, sizes), strict=True)
        indices = {"x": np.ix_(*positions), "w": taps, "dy": np.ix_(*places)}
        a, b = (arrays[role][:, :, *indices[role]] for role in given)
        with np.errstate(all="ignore"):
            product = np.einsum(f"{formula}->{_LETTERS[shapes.result]}", a, b, optimize=True)
            arrays[shapes.result][:, :, *indices[shapes.result]] += product
    return result.transpose(np.argsort(layout.axes))


def _inside(window: Any, tap: int, size: int) -> tuple[Any, Any]:
    """The places at which a tap meets the input and not its padding, and where it does."""
    places = np.arange(window.places)
    positions = window.origin + places * window.stride + tap * window.step
    is_inside = (positions >= 0) & (positions < size)
    return places[is_inside], positions[is_inside]
