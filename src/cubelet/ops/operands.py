"""What every op does with its arguments: checks them, and broadcasts them without copies."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from numbers import Integral
from types import NoneType
from typing import Any

import numpy as np

import cubelet as cl
from cubelet.ops.records import record

FLOATS = cl.f16, cl.bf16, cl.f32, cl.f64
_CHOICE_TYPES = str, NoneType, int, Integral, np.bool_  # the quickest to test first


def array(name: str, value: Any) -> cl.Array:
    try:
        viewed = cl.view(value)
    except cl.ArgumentError as error:
        raise cl.ArgumentError(f"argument `{name}`: {error}") from None
    if viewed.requires_grad:
        raise cl.ArgumentError(
            f"argument `{name}` requires grad or has a tangent, but `ops` records nothing for "
            "autograd. Use cubelet.torch, or detach it"
        )
    return viewed


def numbers(name: str, value: Any) -> cl.Array:
    """An array with one number in each element."""
    viewed = array(name, value)
    if viewed.dtype.lanes > 1:
        raise cl.ArgumentError(
            f"argument `{name}` is {viewed.dtype.name}; cast it to unpack it first"
        )
    return viewed


def floats(name: str, value: Any) -> cl.Array:
    viewed = numbers(name, value)
    if not viewed.dtype.is_float:
        raise cl.ArgumentError(f"argument `{name}` is {viewed.dtype.name}; expected real floats")
    return viewed


def function(name: str, value: Any) -> Any:
    if not callable(value):
        shown = "an array" if hasattr(value, "shape") else repr(value)
        raise cl.ArgumentError(f"argument `{name}` is {shown}; expected a function")
    return value


def scalar(name: str, value: Any, dtype: cl.DType) -> Any:
    """A number as that type, for a kernel."""
    number = value.item() if isinstance(value, np.generic) else value
    if not isinstance(number, (int, float, complex) if dtype.is_complex else (int, float)):
        shown = "an array" if hasattr(value, "shape") and value.shape else repr(value)
        raise cl.ArgumentError(f"argument `{name}` is {shown}; expected a number of {dtype.name}")
    if dtype.is_integer and not dtype.min <= number <= dtype.max:
        raise cl.ArgumentError(f"argument `{name}` is {number}, which does not fit {dtype.name}")
    return dtype(number)


def axis(given: Any, rank: int) -> int:
    if not is_integer(given, -rank) or given >= rank:
        expected = f"an integer from {-rank} to {rank - 1}" if rank else "none, as `x` has no axes"
        raise cl.ArgumentError(f"argument `axis` is {given!r}; expected {expected}")
    return int(given) % rank


def require_one_device(arrays: dict[str, cl.Array]) -> None:
    (first, model), *others = arrays.items()
    device = model.device
    for name, other in others:
        if other.device is not device:
            raise cl.ArgumentError(
                f"argument `{name}` is {other!r}; expected it where `{first}` is: {model!r}"
            )


def dtype(name: str, value: Any, choices: Collection[cl.DType] | None = None) -> cl.DType:
    try:
        chosen = cl.dtype(value)
    except cl.ArgumentError as error:
        raise cl.ArgumentError(f"argument `{name}`: {error}") from None
    if choices is not None and chosen not in choices:
        expected = ", ".join(choice.name for choice in choices)
        raise cl.ArgumentError(f"argument `{name}` is {chosen.name}; expected one of {expected}")
    return chosen


def is_integer(value: Any, least: int) -> bool:
    if type(value) is int:
        return value >= least
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def count(name: str, value: Any) -> int:
    if not is_integer(value, 1):
        raise cl.ArgumentError(f"argument `{name}` is {value!r}; expected a positive integer")
    return int(value)


def shape(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)) or not all(is_integer(extent, 0) for extent in value):
        shown = "an array" if hasattr(value, "shape") else repr(value)
        raise cl.ArgumentError(f"argument `{name}` is {shown}; expected a shape")
    return tuple(map(int, value))


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not isinstance(value, _CHOICE_TYPES) or value not in choices:
        expected = " or ".join(map(repr, choices))
        raise cl.ArgumentError(f"argument `{name}` is {value!r}; expected {expected}")


def require_broadcasts(name: str, operand: cl.Array, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(operand.shape), reversed(shape), strict=False)
    if operand.ndim > len(shape) or any(given not in (1, wanted) for given, wanted in pairs):
        raise cl.ArgumentError(
            f"argument `{name}` has shape {operand.shape}, which does not broadcast to {shape}"
        )


def require_result(out: cl.Array, shape: tuple[int, ...], name: str = "out") -> None:
    if out.shape != shape:
        raise cl.ArgumentError(f"argument `{name}` has shape {out.shape}; expected {shape}")
    if not out.is_writable:
        raise cl.ArgumentError(f"argument `{name}` is read-only")
    reach = 1
    for stride, extent in sorted(zip(map(abs, out.strides), shape, strict=True)):
        if extent > 1 and stride < reach and out.size:
            raise cl.ArgumentError(f"argument `{name}` overlaps itself, with strides {out.strides}")
        reach += (extent - 1) * stride


def position_type(x: cl.Array) -> cl.DType:
    """For positions and counts. A device with no i64 has no array that i32 cannot count."""
    return cl.i64 if x.device.target.has_native(cl.i64) else cl.i32


def result(out: Any, x: Any, shape: tuple[int, ...], *dtypes: cl.DType) -> tuple[Any, cl.Array]:
    """What an op on `x` returns, and a view of it. A new one has the first of `dtypes`."""
    if out is None:
        return (out := cl.empty(shape, dtypes[0], like=x)), cl.view(out)
    viewed = array("out", out)
    require_one_device({"x": cl.view(x), "out": viewed})
    require_result(viewed, shape)
    if viewed.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys(dtype.name for dtype in dtypes))
        raise cl.ArgumentError(f"argument `out` is {viewed.dtype.name}; expected {expected}")
    return out, viewed


def pair(out: Any, meaning: str) -> Sequence[Any]:
    """The `out` of an op with two results."""
    if out is not None and not (isinstance(out, (tuple, list)) and len(out) == 2):
        raise cl.ArgumentError(f"argument `out` must be a pair, for {meaning}")
    return out or (None, None)


def require_apart(*results: cl.Array) -> None:
    if any(a.overlaps(b) for a, b in itertools.combinations(results, 2)):
        raise cl.ArgumentError("argument `out` has two arrays that overlap")


def coincide(a: cl.Array, b: cl.Array) -> bool:
    """Whether each element of one takes the same bytes as that element of the other."""
    first, second = ((x.address, x.shape, x.strides, x.dtype.itemsize) for x in (a, b))
    return first == second


def transposed(matrices: cl.Array) -> cl.Array:
    rank = matrices.ndim
    return matrices.T if rank == 2 else matrices.transpose(*range(rank - 2), -1, -2)


def line_width(operand: cl.Array, most: int = 16) -> int:
    """The most neighbours on the last axis, up to 16 bytes of them, that one access can take."""
    bits = _misalignment(operand, -1) | most | 16 // operand.dtype.itemsize
    return int(bits & -bits)  # only the lowest bit, so a replay holds for other lengths


def has_whole_lines(operand: cl.Array, axis: int) -> bool:
    """Whether an access can take 16 bytes along that axis."""
    return not _misalignment(operand, axis) % (16 // operand.dtype.itemsize)


def _misalignment(operand: cl.Array, axis: int) -> int:
    """Its lowest bit is the most neighbours along that axis that always start aligned."""
    shape, strides = operand.shape, operand.strides
    if strides[axis] != 1:
        return 1
    bits = operand.address // operand.dtype.itemsize | shape[axis]
    for other, extent in enumerate(shape):
        if extent > 1 and other != axis % len(shape):
            bits |= strides[other]
    return bits


def distinct(array: cl.Array, rank: int | None = None) -> cl.Array:
    """Shortens to one element those axes that only repeat: among all, or the first `rank`."""
    if all(strides := array.strides[:rank]):
        return array
    return array[tuple([slice(None if stride else 1) for stride in strides])]


def without_repeats(operand: cl.Array, rank: int) -> tuple[cl.Array, tuple[int, ...]]:
    """Drops those of the first `rank` axes that only repeat, and lists the ones that are left."""
    if not rank:
        return operand, ()
    shape, strides = operand.shape, operand.strides
    # An empty axis has no element to stand for the others.
    axes = tuple([n for n in range(rank) if shape[n] == 0 or (shape[n] > 1 and strides[n])])
    if len(axes) == rank:
        return operand, axes
    return operand[tuple([slice(None) if n in axes else 0 for n in range(rank)])], axes


@record
class Broadcast:
    """A tensor that takes the result's coordinates, and follows only some of them."""

    tensor: Any
    axes: cl.Const[tuple[int, ...]]

    @classmethod
    def of(cls, operand: cl.Array) -> Broadcast:
        return cls(*without_repeats(operand, operand.ndim))

    def get(self, coordinates: tuple[Any, ...]) -> Any:
        return self.tensor.get(tuple(coordinates[axis] for axis in self.axes))

    def nearest(self, coordinates: tuple[Any, ...]) -> Any:
        """For coordinates that are not negative. It takes fewer instructions than `get`."""
        places = zip(self.axes, self.tensor.shape, strict=True)
        return self.tensor[tuple(cl.minimum(coordinates[axis], n - 1) for axis, n in places)]

    def prefetch(self, coordinates: tuple[Any, ...]) -> None:
        self.tensor.prefetch(tuple(coordinates[axis] for axis in self.axes))
