"""The format: its types, its shapes, and the object that holds an array in it."""

import math
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import cubelet as cl
from cubelet.ops import axes, operands

Shape: TypeAlias = tuple[int, ...]
Block: TypeAlias = str | int | tuple[int | None, ...]

UNSIGNED_TYPES = (cl.u8, cl.u4x2)
VALUE_TYPES = (cl.i8, cl.i4x2, cl.e4m3, cl.e5m2, cl.e2m3, cl.e3m2, cl.e2m1x2, *UNSIGNED_TYPES)
_ZERO_TYPES = (cl.u8, cl.u4, cl.i8, cl.i32, cl.i64, cl.f16, cl.bf16, cl.f32)
SCALE_TYPES = (cl.f32, cl.f16, cl.bf16, cl.ue8m0)


@dataclass(frozen=True, eq=False, init=False)
class Quantised:
    """An array whose element `i` is `(values[i] - zeros[i // block]) * scales[i // block]`.

    That holds axis by axis, and `zeros` (zero points) may be None.
    Values of four bits lie two to a byte along the last axis, the first lowest, so `shape` has to
    be given if that axis is odd. Under ue8m0 scales, i8 values count 64ths, as in MXINT8.
    """

    values: cl.Array
    scales: cl.Array
    block: Shape  # an extent for every axis
    shape: Shape
    _like: Any = field(repr=False)  # an array of the kind that `dequantise` returns
    zeros: cl.Array | None = None
    order: cl.Array | None = None  # if columns were reordered: for each stored one, its own number

    @cl.graph_break
    def __init__(
        self,
        values: Any,
        scales: Any,
        block: Block = "tensor",
        shape: Shape | None = None,
        *,
        zeros: Any = None,
    ) -> None:
        stored, factors = operands.array("values", values), operands.array("scales", scales)
        operands.require_one_device({"values": stored, "scales": factors})
        operands.dtype("values", stored.dtype, VALUE_TYPES)
        operands.dtype("scales", factors.dtype, SCALE_TYPES)
        shape = _logical_shape(shape, stored)
        block = block_extents(block, shape)
        if zeros is not None:
            zeros = operands.array("zeros", zeros)
            operands.require_one_device({"values": stored, "zeros": zeros})
            operands.dtype("zeros", zeros.dtype, _ZERO_TYPES)
            operands.dtype("values", stored.dtype, UNSIGNED_TYPES)
            zeros = _by_blocks("zeros", zeros, shape, block)
        factors = _by_blocks("scales", factors, shape, block)
        self._fill(stored, factors, block, shape, values, zeros, None)

    @staticmethod
    @cl.graph_break
    def from_gptq(
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        *,
        version: int = 1,
        group_size: int | None = None,
    ) -> "Quantised":
        """The (N, K) weights of a GPTQ layer. Its first `version` stores each zero less one."""
        from cubelet.ops.quantisation import checkpoints  # which imports this module

        return checkpoints.from_gptq(qweight, qzeros, scales, g_idx, version, group_size)

    @staticmethod
    @cl.graph_break
    def from_awq(
        qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None
    ) -> "Quantised":
        """The (N, K) weights of an AWQ layer, in its GEMM format."""
        from cubelet.ops.quantisation import checkpoints

        return checkpoints.from_awq(qweight, qzeros, scales, group_size)

    @property
    def T(self) -> "Transposed":  # noqa: N802
        """For `ops.matmul`: the same array, with its last two axes swapped."""
        return Transposed(self)

    @classmethod
    def _empty(
        cls,
        shape: Shape,
        block: Shape,
        dtype: cl.DType,
        scale_dtype: cl.DType,
        like: Any,
        has_zeros: bool = False,
        order: cl.Array | None = None,
    ) -> "Quantised":
        grid = scales_shape(shape, block)
        parts = (values_shape(shape, dtype), dtype), (grid, scale_dtype), (grid, cl.u8)
        values, scales, *zeros = cl.empty_together(*parts[: 2 + has_zeros], like=like)
        # Keeping `like` itself would keep the memory that quantising is meant to save.
        model = values if isinstance(like, cl.Array) else cl.empty(0, cl.u8, like=like)
        return cls._of(values, scales, block, shape, model, zeros[0] if zeros else None, order)

    @classmethod
    def _of(cls, *fields: Any) -> "Quantised":
        made = cls.__new__(cls)
        made._fill(*fields)
        return made

    @property
    def _parts(self) -> list[cl.Array]:
        return [x for x in (self.values, self.scales, self.zeros) if x is not None]

    def _fill(self, *fields: Any) -> None:
        vars(self).update(zip(self.__dataclass_fields__, fields, strict=True))


@dataclass(frozen=True, eq=False)
class Transposed:
    T: Quantised


def _by_blocks(name: str, given: cl.Array, shape: Shape, block: Shape) -> cl.Array:
    grid = scales_shape(shape, block)
    is_squeezed = given.shape == tuple(n for n in grid if n != 1)
    if given.shape != grid and not is_squeezed and not given.size == math.prod(grid) == 1:
        raise cl.ArgumentError(
            f"argument `{name}` has shape {given.shape}; "
            f"expected {grid}, for blocks of {block} in {shape}"
        )
    return given.reshape(grid)


def block_extents(block: Any, shape: Shape) -> Shape:
    given = block
    if isinstance(block, str) and block in ("tensor", "row"):
        block = (None,) * (len(shape) if block == "tensor" else 1)
    elif operands.is_integer(block, 1):
        block = (block,)
    if not isinstance(block, (tuple, list)) or not all(
        n is None or operands.is_integer(n, 1) for n in block
    ):
        raise cl.ArgumentError(
            f"argument `block` is {given!r}; expected 'tensor', 'row', a positive integer, "
            "or a tuple of positive integers and None"
        )
    if len(block) > len(shape):
        raise cl.ArgumentError(f"argument `block` is {given!r}, but shape {shape} has fewer axes")
    extents = zip((1,) * (len(shape) - len(block)) + tuple(block), shape, strict=True)
    return tuple(max(whole, 1) if n is None else int(n) for n, whole in extents)


def values_shape(shape: Shape, dtype: cl.DType) -> Shape:
    return *shape[:-1], *(axes.pieces(n, dtype.lanes) for n in shape[-1:])


def scales_shape(shape: Shape, block: Shape) -> Shape:
    return tuple(axes.pieces(n, extent) for n, extent in zip(shape, block, strict=True))


def _logical_shape(shape: Any, values: cl.Array) -> Shape:
    if shape is None:
        return *values.shape[:-1], *(n * values.dtype.lanes for n in values.shape[-1:])
    is_shape = isinstance(shape, (tuple, list)) and all(operands.is_integer(n, 0) for n in shape)
    if not is_shape or values_shape(shape, values.dtype) != values.shape:
        raise cl.ArgumentError(f"argument `shape` is {shape!r}, but `values` is {values!r}")
    return tuple(map(int, shape))
