"""Moves elements between units, through shared memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cubelet.ir.layouts import Layout
from cubelet.lang.tiles.shaping import row_major_position
from cubelet.passes.tiles.control import all_of, counted_loop, when
from cubelet.passes.tiles.shares import LINE_BYTES, Cell, Share, is_within
from cubelet.passes.tiles.team import SCRATCH, Team

_BANK_BYTES, _WORD_BYTES = 128, 4


def take(team: Team, source: Share, result: Share, position_of: Callable[[Cell], Any]) -> None:
    """Each element of `result` becomes the source's at a row-major position.

    A tile that is larger than the scratch memory goes through it a part at a time.
    """
    size, element_bytes, row = math.prod(source.shape), source.dtype.itemsize, source.shape[-1]
    has_banks = not team.target.vector_bytes and len(source.shape) > 1
    skew = -(-_WORD_BYTES // element_bytes) * (has_banks and row * element_bytes % _BANK_BYTES == 0)
    longest_run = max(share.layout[-1].neighbours for share in (source, result))
    if longest_run * element_bytes > LINE_BYTES and not team.target.vector_bytes:
        # Each unit takes several lines in a row, which would put its neighbours' in the same banks.
        row, skew = _BANK_BYTES // element_bytes, max(LINE_BYTES // element_bytes, 1)
    part = min(size, team.scratch_bytes // element_bytes * row // (row + skew))
    (memory,) = team.scratch((part + (part - 1) // row * skew, source.dtype.element))

    def slot(share: Share, cell: Cell, position: Any) -> tuple[Any, Any]:
        is_in_part = part == size or (position >= 0) & (position < part)
        is_there = all_of(is_within(share.layout, share.shape, cell.coordinates), is_in_part)
        return is_there, position + position // row * skew if skew else position

    if part < size or any(x.size > n for x, n in zip(result.layout, result.shape, strict=True)):
        for cell in team.cells(result.layout):
            result[cell.registers] = 0
    for number in counted_loop(-(-size // part), unrolls=False):
        team.touch(writes=[SCRATCH])
        with when(team.is_first_holder(source.layout)):
            for cell in team.cells(source.layout):
                position = row_major_position(cell.coordinates, source.shape)
                is_there, place = slot(source, cell, position - number * part)
                with when(is_there):
                    memory[place] = source[cell.registers]
        team.touch(reads=[SCRATCH])
        for cell in team.cells(result.layout):
            is_there, place = slot(result, cell, position_of(cell) - number * part)
            with when(is_there):
                result[cell.registers] = memory[place]


def exchanged(team: Team, source: Share, layout: Layout, shape: tuple[int, ...] = ()) -> Share:
    """The first holders' elements in another layout, and perhaps in another shape."""
    result = team.share(shape or source.shape, layout, source.dtype.element)
    take(team, source, result, lambda cell: row_major_position(cell.coordinates, result.shape))
    return result


def converted(team: Team, source: Share, layout: Layout) -> Share:
    if source.layout == layout:
        return source
    team.note(
        f"a {source.dtype.name} tile of shape {source.shape} is converted to another layout, "
        "through shared memory"
    )
    return exchanged(team, source, layout)


def copy(team: Team, source: Share, result: Share) -> None:
    """In one layout."""
    if source.memory.buffer is not result.memory.buffer:
        for cell in team.cells(result.layout):
            result[cell.registers] = source[cell.registers]
