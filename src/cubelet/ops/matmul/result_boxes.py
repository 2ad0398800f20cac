"""The boxes in which a tile's results pass through shared memory to the copy engine (TMA)."""

import math
from typing import Any, Literal

import cubelet as cl
from cubelet.ops.matmul.implicit import Indexed
from cubelet.ops.matmul.loaders.boxes import SWIZZLE_BYTES
from cubelet.ops.matmul.loaders.stages import LINE_BYTES


def result_order(outs: tuple[Any, ...]) -> Literal["rows", "columns"] | None:
    """Which of their elements are neighbours, if the results can be written a box at a time."""
    dtype = outs[0].dtype
    if dtype.itemsize not in (2, 4) or any(out.dtype is not dtype for out in outs):
        return None
    if all(map(_has_rows, outs)):
        return "rows"
    return "columns" if all(map(_has_columns, outs)) else None


def result_row_bytes(columns: int, dtype: cl.DType) -> int:
    """Of the widest boxes in which a tile is written; or 0 if it is too narrow for them to pay."""
    row_bytes = math.gcd(columns * dtype.itemsize, SWIZZLE_BYTES)
    is_wide = columns * dtype.itemsize >= SWIZZLE_BYTES <= 4 * row_bytes
    return max(row_bytes, SWIZZLE_BYTES // 2) if is_wide else 0


def result_box_starts(columns: int, side: int) -> list[int]:
    """Where a tile's boxes start. The last overlaps its neighbour, unless they divide the tile."""
    return [min(left, columns - side) for left in range(0, columns, side)]


def _has_rows(out: Any) -> bool:
    if isinstance(out, cl.Array):
        return bool(out.strides[-1] == 1)
    return bool(out.line_width(LINE_BYTES) * out.dtype.itemsize == LINE_BYTES)


def _has_columns(out: Any) -> bool:
    if isinstance(out, Indexed):
        return out.is_k_major and not out.inner.divisors and out.tensor.strides[-2] == 1
    return isinstance(out, cl.Array) and out.strides[-2] == 1
