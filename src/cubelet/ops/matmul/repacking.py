"""Copies operands into the forms that pipelines read: aligned, K-major, in words, interleaved."""

from __future__ import annotations

import itertools
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import pieces, rounded_up
from cubelet.ops.copies.plans import copy
from cubelet.ops.matmul.lists import is_k_major
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.pitches import spaced_rows
from cubelet.ops.operands import transposed
from cubelet.ops.radix import Radix

_SHORT_ROW = 64  # padding would add more than an eighth
_TF32_BITS = 0xFFFFE000


def has_wide_lines(operand: cl.Array) -> bool:
    return operands.has_whole_lines(operand, -1 if is_k_major(operand) else -2) or not operand.size


def stored_matrices(operand: cl.Array) -> int:
    """How many of its batch are not repeats."""
    count, strides = 1, operand.strides
    for axis, extent in enumerate(operand.shape[:-2]):
        count *= extent if strides[axis] else min(extent, 1)
    return count


def stored_bytes(operand: cl.Array) -> int:
    rows, depth = operand.shape[-2:]
    return stored_matrices(operand) * rows * depth * operand.dtype.itemsize


def copy_transposes(along: int, across: int) -> bool:
    """A copy keeps the operand's order, unless its rows of nearer neighbours are short."""
    return along < _SHORT_ROW and along < across


def repacked(operand: cl.Array, k_major: bool = False) -> cl.Array:
    """Its axis of nearer neighbours is longer, by the zeros that fill the last line."""
    rows, depth = operand.shape[-2:]
    k_major = k_major or (
        not copy_transposes(depth, rows) if is_k_major(operand) else copy_transposes(rows, depth)
    )
    source = operands.distinct(operand if k_major else transposed(operand), operand.ndim - 2)
    padded = _padded(source, source.shape[-1], source.dtype)
    copy_padded(source, padded)
    padded = padded.broadcast_to((*operand.shape[:-2], *padded.shape[-2:]))
    return padded if k_major else transposed(padded)


def copy_padded(source: cl.Array, out: cl.Array, origin: tuple[int, ...] = ()) -> None:
    """Fills `out` from the place `origin` of the source on, with zeros where that has ended."""
    if source.shape == out.shape and not origin:
        copy(source, out)
        return
    width = LINE_BYTES // out.dtype.itemsize
    # A transpose needs tiles, which a copy has.
    needs_tiles = not is_k_major(source) and not origin and source.shape[:-1] == out.shape[:-1]
    transposed_length = source.shape[-1] // width * width * needs_tiles
    if transposed_length:
        copy(source[..., :transposed_length], out[..., :transposed_length])
    _rewrite([source[..., transposed_length:]], out[..., transposed_length:], 1, _same, origin)


def is_in_words(operand: Any) -> bool:
    """Whether it is an array of bytes that `in_words` would not copy."""
    if not isinstance(operand, cl.Array) or not operand.size:
        return False
    return bool(operands.line_width(operands.distinct(operand, operand.ndim - 2)) >= 4)


def in_words(operand: cl.Array) -> cl.Array:
    """K-major u32 words of narrow elements, the first lowest, with zeros after the last."""
    bits = 8 if operand.dtype.lanes > 1 else operand.dtype.bits
    source, count = operands.distinct(operand, operand.ndim - 2), 32 // bits
    if bits == 8 and source.size and operands.line_width(source) >= count:
        words = source.view(cl.u32)
    else:
        length = pieces(source.shape[-1], count)
        words = _padded(source, length, cl.u32)
        _rewrite([source], words, count, _word)
    return words.broadcast_to((*operand.shape[:-1], words.shape[-1]))


def tf32_remainder(operand: cl.Array) -> cl.Array:
    """What a matrix unit drops of a K-major f32 operand."""
    source = operands.distinct(operand, operand.ndim - 2)
    _rewrite([source], rest := _padded(source, source.shape[-1], cl.f32), 1, _remainder)
    return rest.broadcast_to((*operand.shape[:-1], rest.shape[-1]))


def interleaved(real: cl.Array, imag: cl.Array) -> cl.Array:
    """Complex numbers; or for 16-bit parts, K-major words."""
    if real.dtype.itemsize > 2:
        return as_complex(real, imag)
    _rewrite([real, imag], words := _padded(real, real.shape[-1], cl.u32), 1, _word)
    return words


def as_complex(real: cl.Array, imag: cl.Array) -> cl.Array:
    if not is_k_major(real) and is_k_major(transposed(real)):
        return transposed(as_complex(transposed(real), transposed(imag)))
    joined: cl.Array = cl.empty(real.shape, cl.c128 if real.dtype is cl.f64 else cl.c64, like=real)
    _rewrite([real, imag], joined, 1, joined.dtype)
    return joined


def copied(array: cl.Array, is_whole: bool = False) -> cl.Array:
    """The same values in new memory. Unless `is_whole`, axes that only repeat take no room."""
    distinct = array if is_whole else operands.distinct(array)
    result: cl.Array = cl.empty(distinct.shape, array.dtype, like=array)
    copy(distinct, result)
    return result.broadcast_to(array.shape) if not is_whole else result


def _padded(like: cl.Array, length: int, dtype: cl.DType) -> cl.Array:
    """Rows of whole lines, with at least that length."""
    length = rounded_up(length, LINE_BYTES // dtype.itemsize)
    return spaced_rows((*like.shape[:-1], length), dtype, like)


def _rewrite(
    sources: list[cl.Array], out: cl.Array, count: int, function: Any, origin: tuple[int, ...] = ()
) -> None:
    """Each element is `function` of `count` neighbours of each source, which are 0 past the end."""
    if out.size:
        width = 1 if count > 4 else operands.line_width(out)
        lines = Radix.of([*out.shape[:-1], out.shape[-1] // width])
        _rewrite_lines.over(lines.count)(tuple(sources), out, lines, origin, width, count, function)


@cl.kernel(checked=False, dependent_launch=True)
def _rewrite_lines(
    sources: Any,
    out: Any,
    numbering: Radix,
    origin: Any,
    width: cl.Const[int],
    count: cl.Const[int],
    function: cl.Const[Any],
) -> None:
    *outer, line = numbering.digits(cl.ABSOLUTE_POS)
    firsts = [(line * width + lane) * count for lane in range(width)]
    index = [at + start for at, start in itertools.zip_longest(outer, origin, fillvalue=0)]
    out.lines(width)[(*outer, line)] = cl.line(
        function(*[x.get((*index, first + n)) for x in sources for n in range(count)])
        for first in firsts
    )


def _same(element: Any) -> Any:
    return element


def _word(*elements: Any) -> Any:
    bits, raw = 32 // len(elements), cl.u16 if elements[0].dtype.itemsize == 2 else cl.u8
    fields = [cl.u32(cl.bitcast(element, raw)) & (1 << bits) - 1 for element in elements]
    return sum(field << n * bits for n, field in enumerate(fields))


def _remainder(x: Any) -> Any:
    return cl.f32(cl.tf32(x - cl.bitcast(cl.bitcast(x, cl.u32) & _TF32_BITS, cl.f32)))
