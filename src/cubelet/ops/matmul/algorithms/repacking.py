"""Copies an operand whose pitch or address bars wide loads to memory where they do not."""

from __future__ import annotations

import math
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import pieces, unravelled
from cubelet.ops.copies.plans import copy
from cubelet.ops.matmul.loaders.stages import LINE_BYTES
from cubelet.ops.matmul.problem import is_k_major
from cubelet.ops.operands import transposed

_SHORT_ROW = 64  # padding would add more than an eighth
_SECTOR_BYTES = 128


def has_wide_lines(operand: cl.Array) -> bool:
    stored = operand if is_k_major(operand) else transposed(operand)
    return operands.line_width(stored) * operand.dtype.itemsize >= LINE_BYTES or not operand.size


def stored_bytes(operand: cl.Array) -> int:
    return operands.distinct(operand, operand.ndim - 2).size * operand.dtype.itemsize


def becomes_k_major(operand: cl.Array) -> bool:
    """A copy keeps the operand's order, unless its rows are short."""
    along, across = operand.shape[-2:][:: -1 if is_k_major(operand) else 1]
    return is_k_major(operand) != (along < min(_SHORT_ROW, across))


def repacked(operand: cl.Array) -> cl.Array:
    """Its axis of nearer neighbours is longer, by the zeros that fill the last line."""
    k_major, size = becomes_k_major(operand), operand.dtype.itemsize
    source = operands.distinct(operand if k_major else transposed(operand), operand.ndim - 2)
    *outer, length = source.shape
    width = LINE_BYTES // size
    # Rows that start on whole sectors cross fewer of them.
    grain = _SECTOR_BYTES // size if length * size >= 16 * _SECTOR_BYTES else width
    padded = cl.empty((*outer, pieces(length, grain) * grain), source.dtype, like=source)
    padded = padded[..., : pieces(length, width) * width]
    _fill_lines.over(math.prod(padded.shape) // width)(source, padded, width)
    padded = padded.broadcast_to((*operand.shape[:-2], *padded.shape[-2:]))
    return padded if k_major else transposed(padded)


def copied(array: cl.Array) -> cl.Array:
    """The same values in new memory, where axes that only repeat take no room."""
    distinct = operands.distinct(array)
    result: cl.Array = cl.empty(distinct.shape, array.dtype, like=array)
    copy(distinct, result)
    return result.broadcast_to(array.shape)


@cl.kernel(checked=False)
def _fill_lines(source: Any, padded: Any, width: cl.Const[int]) -> None:
    lines = padded.lines(width)
    *outer, line = unravelled(cl.ABSOLUTE_POS, lines.shape)
    lanes = [source.get((*outer, line * width + lane)) for lane in range(width)]
    lines[(*outer, line)] = cl.line(lanes)
