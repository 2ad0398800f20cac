"""Rows that start on lines of 16 bytes, but not on sectors of the cache, load several times slower.

An operand that is loaded often enough is first copied, to rows that are spaced further apart.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import rounded_up
from cubelet.ops.copies.plans import copy
from cubelet.ops.matmul.implicit import Indexed
from cubelet.ops.matmul.lists import is_k_major
from cubelet.ops.matmul.loaders.stages import LINE_BYTES

_SECTOR_BYTES, _CACHE_LINE_BYTES = 32, 128


def skew(pitch_bytes: int) -> int:
    """16 or 32 if rows start on multiples of only that. It is 0 if they start on no line at all.

    By comparisons alone, so that one replay holds for all pitches with this answer.
    """
    if pitch_bytes % LINE_BYTES or not pitch_bytes % _CACHE_LINE_BYTES:
        return 0
    return LINE_BYTES if pitch_bytes % _SECTOR_BYTES else _SECTOR_BYTES


def good_pitch(length: int, dtype: cl.DType) -> int:
    """In elements. Beyond whole lines, it adds at most a third."""
    size = dtype.itemsize
    row_bytes = length * size
    for grain in _CACHE_LINE_BYTES, _SECTOR_BYTES:
        if row_bytes >= 3 * grain or 3 * rounded_up(row_bytes, grain) <= 4 * row_bytes:
            return int(rounded_up(length, grain // size))
    return int(rounded_up(length, LINE_BYTES // size))


def spaced_rows(shape: tuple[int, ...], dtype: cl.DType, like: Any) -> cl.Array:
    """New memory with a good pitch."""
    rows: cl.Array = cl.empty((*shape[:-1], good_pitch(shape[-1], dtype)), dtype, like=like)
    return rows[..., : shape[-1]]


def respaced_skew(operand: Any) -> int | None:
    """What `respaced` would leave, or None if it cannot take the operand."""
    if isinstance(operand, cl.Array):
        length = operand.shape[-1 if is_k_major(operand) else -2]
    elif isinstance(operand, Indexed) and not operand.batch_rank:  # groups stay side by side
        length = operand.tensor.shape[-1]
        if abs(operand.tensor.strides[-2]) < length:  # a copy of rows that overlap would be vast
            return None
    else:
        return None
    return skew(good_pitch(length, operand.dtype) * operand.dtype.itemsize)


def respaced_bytes(operand: Any) -> int:
    *rows, length = _rows(operand).shape
    return int(math.prod(rows) * good_pitch(length, operand.dtype) * operand.dtype.itemsize)


def respaced(operand: Any) -> Any:
    """The same matrices, with a good pitch."""
    source = _rows(operand)
    copy(source, rows := spaced_rows(source.shape, source.dtype, source))
    if isinstance(operand, Indexed):
        return replace(operand, tensor=rows)
    return (rows if is_k_major(operand) else operands.transposed(rows)).broadcast_to(operand.shape)


def _rows(operand: Any) -> Any:
    if isinstance(operand, Indexed):
        return operand.tensor
    stored = operands.distinct(operand, operand.ndim - 2)
    return stored if is_k_major(operand) else operands.transposed(stored)
