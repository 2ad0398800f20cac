"""Puts a product's operand in shared memory, from a tensor or from the units' registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.layouts import Axis, Digit, Layout
from cubelet.lang import maths, tracing
from cubelet.lang.dtypes import index
from cubelet.passes.tiles import shares
from cubelet.passes.tiles.control import all_of, computed_if, truth, when
from cubelet.passes.tiles.multipliers import groups
from cubelet.passes.tiles.multipliers.matrices import MatrixForm, MatrixStage
from cubelet.passes.tiles.multipliers.parts import Stage, StageForm
from cubelet.passes.tiles.shares import LINE_BYTES, Cell, Share
from cubelet.passes.tiles.team import Team
from cubelet.passes.tiles.windows import Window, as_element, lanes

_TRANSPOSED_LINE = 8


def _line_width(stage: Stage, axis: int, most: int) -> int:
    is_along = axis == stage.form.contiguous_axis
    widest = max(LINE_BYTES // stage.buffer.element.bytes, 1)
    return math.gcd(most, widest, stage.form.shape[axis]) if is_along else 1


def _put(stage: Stage, at: Sequence[Any], axis: int, values: Sequence[Any]) -> None:
    width = _line_width(stage, axis, len(values))
    for first in range(0, len(values), width):
        moved = [x + first * (n == axis) for n, x in enumerate(at)]
        stage.element(moved, width)[()] = as_element(values[first : first + width])


def can_copy(window: Window, form: StageForm, width: int) -> bool:
    """Whether the bytes can go from global memory to the stage as they are, in lines."""
    is_alike = form.element is window.buffer.element and form.contiguous_axis == window.fastest
    is_global = window.buffer.space is ir.Space.GLOBAL
    return is_alike and is_global and window.pads_with_zeros and width * form.element.bytes >= 4


def line_layout(
    team: Team, form: StageForm, axis: int, width: int, across: int | None = None
) -> Layout:
    """Which unit brings each line to a stage.

    Shared memory serves eight units at once. Where they fill two padded rows, those are four rows
    apart, so that their banks differ.
    """
    layout = shares.blocked_layout(form.shape, team.units, axis, width, across)
    has_four_lines = form.shape[axis] == 4 * width and width * form.element.bytes == LINE_BYTES
    if not (team.target.is_shader and has_four_lines and len(layout) == 2):
        return layout
    rows = layout[1 - axis]
    if (eights := rows.size // rows.registers // 8) == 0:
        return layout
    dealt = Axis.of(Digit(4, 8), Digit(2, 4), Digit(eights, 32)).covering(rows.size)
    return shares.with_axis(layout, 1 - axis, dealt)


def from_window(
    team: Team,
    window: Window,
    stage: Stage,
    width: int,
    copies: bool = False,
    read_whole: Callable[[Cell, Any], list[Any]] | None = None,
) -> None:
    """With `copies`, which `can_copy` must allow, most of it arrives later.

    `read_whole` stands in for the loads of lines that no edge cuts.
    """
    form, axis = stage.form, window.fastest
    is_vector, across = bool(team.target.vector_bytes), axis
    if is_vector and axis != form.contiguous_axis and window.is_contiguous(axis):
        # Each lane reads a line, which a few shuffles transpose. Otherwise the lanes would scatter.
        width, across = math.gcd(_TRANSPOSED_LINE, window.shape[axis]), form.contiguous_axis
        _prefetch(team, window)
    width = math.gcd(width, form.shape[axis])
    layout = line_layout(team, form, axis, width, across)

    def rolled(layout: Layout, along: int, width: int) -> Iterator[Cell]:
        """Few launches have cut lines, whose code would be most of the kernel, if unrolled."""
        return shares.cells(layout, team.unit, False, along, width)

    with when(team.is_first_holder(layout)):
        has_fast_path = is_vector or copies or read_whole is not None
        lines = window.lines(layout, width, team.cells, has_fast_path, rolled)
        for cell, accesses, is_cut in lines:
            at = cell.coordinates
            with when(shares.is_within(layout, form.shape, at)):
                if copies and len(accesses) == 1:
                    _copy(stage.element(at, width), accesses[0], is_cut)
                    continue
                if read_whole and len(accesses) == 1:
                    values = read_whole(cell, *accesses)
                else:
                    values = window.read(accesses)
                if not window.pads_with_zeros:
                    in_tile = shares.is_within(layout, window.shape, at)
                    values = [maths.select(in_tile, x, x.dtype(0)) for x in values]
                _put(stage, at, axis, values)


def _prefetch(team: Team, window: Window) -> None:
    """In memory's order, which is faster for it than many rows side by side."""
    if window.buffer.space is ir.Space.GLOBAL:
        layout = shares.blocked_layout(window.shape, team.units, window.fastest)
        for cell in shares.cells(layout, team.unit, unrolls=False):
            window.element(cell.coordinates, True).prefetch(())


def _copy(to: Any, source: Any, is_cut: Any) -> None:
    places = (
        index(to.offset).ir,
        truth(is_cut == 0),
        index(source.offset).ir,
        truth(source.is_valid),
    )
    tracing.emit(
        opcodes.COPY, *places, buffers=[to.buffer, source.buffer], count=to.line_width or 1
    )


def from_share(team: Team, share: Share, stage: Stage, k_axis: int = 0, first_k: Any = 0) -> None:
    """The stage gets the part of the tile that starts at `first_k`."""
    form, axis, depth = stage.form, stage.form.contiguous_axis, share.shape[k_axis]
    if isinstance(stage, MatrixStage) and _stores_matrices(team, share, stage.form):
        for values, (top, left) in groups.planes_boxes(team, share, share.shape[1]):
            stage.tile.store_sums(values, top, left)
        return
    corner = [first_k if n == k_axis else 0 for n in range(len(share.shape))]
    overhangs = [n > extent for n, extent in zip(form.shape, share.shape, strict=True)]
    overhangs[k_axis] = bool(depth % form.shape[k_axis])
    if any(overhangs):
        _clear_overhang(team, stage, [n - x for n, x in zip(share.shape, corner, strict=True)])
    width = _line_width(stage, axis, math.gcd(share.layout[axis].neighbours, share.shape[axis]))
    with when(team.is_first_holder(share.layout)):
        for cell in team.cells(share.layout, axis, width):
            at = [x - start for x, start in zip(cell.coordinates, corner, strict=True)]
            k, is_whole = at[k_axis], form.shape[k_axis] >= depth
            in_tile = shares.is_within(share.layout, share.shape, cell.coordinates)
            with when(all_of(in_tile, is_whole or (k >= 0) & (k < form.shape[k_axis]))):
                _put(stage, at, axis, share.line(cell, axis, width))


def _stores_matrices(team: Team, share: Share, form: MatrixForm) -> bool:
    """Whether `stmatrix` can, which needs a quarter of the addresses."""
    is_alike = form.shape == share.shape and form.element is share.dtype.element
    is_along_rows = bool(form.layout.swizzle_bytes) and form.contiguous_axis == 1
    if not (is_alike and is_along_rows and form.element.width == 16 and team.unrolls(share.layout)):
        return False
    rows, columns = share.shape
    return (
        share.layout == groups.sums_layout(rows, columns, team.units)
        and share.layout[0].size == rows
    )


def to_share(team: Team, stage: Stage, share: Share) -> None:
    """The stage has the tile's own shape."""
    axis = stage.form.contiguous_axis
    width = _line_width(stage, axis, share.layout[axis].neighbours)
    zeros = [share.dtype(0)] * width
    for cell in team.cells(share.layout, axis, width):
        in_tile = shares.is_within(share.layout, share.shape, cell.coordinates)
        values = computed_if(
            in_tile,
            lambda: lanes(stage.element(cell.coordinates, width)[()]),  # noqa: B023
            zeros,
        )
        share.set_line(cell, axis, values)


def _clear_overhang(team: Team, stage: Stage, extents: Sequence[Any]) -> None:
    shape = stage.form.shape
    layout = shares.blocked_layout(shape, team.units, stage.form.contiguous_axis)
    with when(team.is_first_holder(layout)):
        for _, at in shares.cells(layout, team.unit, unrolls=False):
            is_in_tile = all_of(*(x < extent for x, extent in zip(at, extents, strict=True)))
            with when(all_of(shares.is_within(layout, shape, at), is_in_tile == 0)):
                stage.element(at)[()] = 0
