"""`ops.sparsify`, and the object that it gives."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import pieces, unravelled
from cubelet.ops.matmul.arithmetic import FP8

hw = cl.hardware

BLOCK_ROWS, BLOCK_DEPTH, BLOCK_WORDS = 16, 64, 32  # that one word in each lane describes
# Words are stored as their difference from this one, so that zeros past the edges are valid too.
FIRST_TWO = 0x44444444
_DEEPEST_STAGE = 128
_TYPES = *operands.FLOATS, *FP8, cl.i8, cl.u8


@dataclass(frozen=True, eq=False)
class Sparse:
    """What `ops.sparsify` gives. `ops.matmul` takes it as `a`, and its `.T` as `b`."""

    shape: tuple[int, ...]
    _values: cl.Array = field(repr=False)  # those that are kept; or with no `_metadata`, all
    _metadata: cl.Array | None = field(repr=False)  # (..., blocks of rows, words along K)
    _like: Any = field(repr=False)  # an array of the kind that the caller works with

    @property
    def dtype(self) -> cl.DType:
        return self._values.dtype

    @property
    def T(self) -> SparseTransposed:  # noqa: N802
        """For `ops.matmul`: the same array, with its last two axes swapped."""
        return SparseTransposed(self)

    def dense(self) -> Any:
        """A new array, with zeros for the elements that were dropped."""
        out = cl.empty(self.shape, self.dtype, like=self._like)
        if self._metadata is None:
            _launch(_prune, self.shape, self._values, cl.view(out), None)
        else:
            _launch(_expand, self.shape, self._values, self._metadata, cl.view(out))
        return out


@dataclass(frozen=True, eq=False)
class SparseTransposed:
    T: Sparse


@cl.graph_break
def sparsify(w: Any) -> Sparse:
    """Keeps the two largest in magnitude of each four along the last axis, for `ops.matmul`.

    Of equals the first is kept, and a NaN counts as infinite.
    """
    source = operands.array("w", w)
    dtype = operands.dtype("w", source.dtype, _TYPES)
    if source.ndim < 2:
        raise cl.ArgumentError(f"argument `w` has shape {source.shape}; expected matrices")
    *batch, rows, k = source.shape
    sums = cl.i32 if dtype.is_integer else cl.f32
    if source.size and hw.find_instruction(source.device.target, dtype, dtype, sums, sparse=True):
        depth = pieces(k, _DEEPEST_STAGE) * _DEEPEST_STAGE
        words = *batch, pieces(rows, BLOCK_ROWS), depth // BLOCK_DEPTH * BLOCK_WORDS
        parts = ((*batch, rows, depth // 2), dtype), (words, cl.u32)
        values, metadata = cl.empty_together(*parts, like=w)
        _launch(_prune, (*batch, rows, depth), source, values, metadata)
    else:
        values, metadata = cl.view(cl.empty(source.shape, dtype, like=w)), None
        _launch(_prune, source.shape, source, values, None)
    # Keeping `w` itself would keep the memory that this is meant to save.
    like = values if isinstance(w, cl.Array) else cl.empty(0, cl.u8, like=w)
    return Sparse(source.shape, values, metadata, like)


def _launch(kernel: Any, shape: tuple[int, ...], *arrays: Any) -> None:
    """With a unit for each word of metadata, whether or not those are stored."""
    *batch, rows, k = shape
    words = *batch, pieces(rows, BLOCK_ROWS), pieces(k, BLOCK_DEPTH) * BLOCK_WORDS
    if 0 not in words:
        kernel.over(math.prod(words))(words, *arrays)


def _fours(dtype: cl.DType, word: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """The row and the number of each four that the word's nibbles describe."""
    layout, (block, lane) = hw.sparse_metadata_layout(dtype), divmod(word[-1], BLOCK_WORDS)
    cells = (layout.coordinates(lane, n) for n in range(len(layout)))
    return [(word[-2] * BLOCK_ROWS + i, block * (BLOCK_DEPTH // 4) + j) for i, j in cells]


@cl.func
def _store(matrix: Any, row: Any, first: Any, values: list[Any]) -> None:
    for n, value in enumerate(values):
        if (row < matrix.shape[0]) & (first + n < matrix.shape[1]):
            matrix[row, first + n] = value


def _kept_places(four: list[Any]) -> tuple[Any, Any]:
    wide = cl.f64 if four[0].dtype is cl.f64 else cl.f32
    sizes = [cl.select(x == x, abs(x), math.inf) for x in map(wide, four)]
    beaten = [
        sum(cl.u32(other >= own) for other in sizes[:n])
        + sum(cl.u32(other > own) for other in sizes[n + 1 :])
        for n, own in enumerate(sizes)
    ]
    first = cl.select(beaten[0] < 2, 0, cl.select(beaten[1] < 2, 1, 2))
    second = cl.select(beaten[3] < 2, 3, cl.select(beaten[2] < 2, 2, 1))
    return cl.u32(first), cl.u32(second)


def _picked(four: list[Any], place: Any) -> Any:
    low, high = (cl.select(place % 2 == 0, *pair) for pair in (four[:2], four[2:]))
    return cl.select(place < 2, low, high)


def _spread(values: list[Any], places: tuple[Any, Any]) -> list[Any]:
    zero = values[0].dtype(0)
    return [
        cl.select(places[0] == n, values[0], cl.select(places[1] == n, values[1], zero))
        for n in range(4)
    ]


@cl.kernel(checked=False)
def _prune(words: Any, source: cl.Tensor, out: cl.Tensor, metadata: Any) -> None:
    at = unravelled(cl.ABSOLUTE_POS, words)
    given, matrix, word = source[(*at[:-2], ...)], out[(*at[:-2], ...)], cl.u32(0)
    for n, (row, number) in enumerate(_fours(source.dtype, at)):
        four = [given.get((row, 4 * number + place)) for place in range(4)]
        places = _kept_places(four)
        kept = [_picked(four, place) for place in places]
        word |= (places[0] | places[1] << 2) << 4 * n
        if metadata is None:
            _store(matrix, row, 4 * number, _spread(kept, places))
        else:
            _store(matrix, row, 2 * number, kept)
    if metadata is not None:
        metadata[at] = word ^ FIRST_TWO


@cl.kernel(checked=False)
def _expand(words: Any, values: cl.Tensor, metadata: cl.Tensor, out: cl.Tensor) -> None:
    at = unravelled(cl.ABSOLUTE_POS, words)
    given, word = values[(*at[:-2], ...)], metadata[at] ^ FIRST_TWO
    for n, (row, number) in enumerate(_fours(values.dtype, at)):
        kept = [given.get((row, 2 * number + place)) for place in range(2)]
        places = word >> 4 * n & 3, word >> 4 * n + 2 & 3
        _store(out[(*at[:-2], ...)], row, 4 * number, _spread(kept, places))
