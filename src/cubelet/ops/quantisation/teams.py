"""The heuristics: how wide a line is, how many units take a block, and when it is cut."""

import math
from dataclasses import replace

import cubelet as cl
from cubelet.ops.axes import in_memory_order, next_power_of_two, pieces
from cubelet.ops.quantisation.quantised import Shape, scales_shape
from cubelet.ops.quantisation.walks import BlockCut, BlockWalk, Team

_SECTOR_BYTES = 32  # the least that a GPU moves
_WIDEST_LINE = 16  # values that fill the widest store
_CUBE_DIM, _LARGEST_TEAM = 256, 512
_USUAL_STEPS = 4  # loads in flight, and lines to share the cost of a scale
_MOST_STEPS, _MOST_HELD = 8, 64  # lines and elements; more would crowd other cubes out
_CACHED_ELEMENTS = 1 << 16  # what a CPU core reads twice for the price of once
_LONE_ELEMENTS = 1 << 8  # a piece for one unit; its size, in scratch, is under 1% of it


def plan(
    x: cl.Array, block: Shape, lanes: int = 1, *, is_written: bool = False, may_cut: bool = True
) -> BlockWalk:
    """A walk over `x`, in lines that hold whole groups of `lanes`."""
    target = x.device.target
    # On a CPU, the plane is the vector. On a GPU, wider stores would each write half a sector.
    line_bytes = 16 if is_written else _SECTOR_BYTES
    widest = lanes if target.vector_bytes else min(line_bytes // x.dtype.itemsize, _WIDEST_LINE)
    width = math.gcd(widest, x.shape[-1], block[-1])
    shape, block = ((*extents[:-1], extents[-1] // width) for extents in (x.shape, block))
    rows, lines = math.prod(block[:-1]), block[-1]
    order = in_memory_order(x, range(x.ndim))

    if block[order[-1]] == 1 < shape[order[-1]]:
        # Neighbours in memory lie in different blocks, so neighbouring units do too.
        team, limit = Team(1, 1, width, None, _CUBE_DIM), _LONE_ELEMENTS // width
    elif target.vector_bytes:
        across = next_power_of_two(lines, target.plane_dim)
        team, limit = Team(1, across, width, None, across), _CACHED_ELEMENTS // width
    else:
        stored_bytes = width * x.dtype.itemsize if is_written else width // lanes
        team = _holding_team(target, rows, lines, width, _SECTOR_BYTES // stored_bytes)
        if not may_cut:
            team = replace(team, steps=None)
        limit = 0

    if team.steps:
        piece = team.down * team.steps[0], team.across * team.steps[1]
    else:
        piece = (max(limit // lines, 1), min(limit, lines)) if may_cut else (rows, lines)
    down, across = scales_shape((rows, lines), piece)
    cut = BlockCut(*piece, across) if down * across > 1 else None
    grid = scales_shape(shape, block)
    row_axes = tuple(axis for axis, extent in enumerate(block[:-1]) if extent > 1)
    count = math.prod(grid) * down * across
    return BlockWalk(shape, block, grid, cut, count, team, tuple(order), row_axes)


def _holding_team(target: cl.Target, rows: int, lines: int, width: int, in_a_sector: int) -> Team:
    """One that holds a block in its registers, or else a piece of the usual size."""
    largest = min(_LARGEST_TEAM, target.max_cube_dim, 32 * target.plane_dim)
    usual, most_steps = min(_CUBE_DIM, largest), min(_MOST_STEPS, _MOST_HELD // width)
    padded = next_power_of_two(rows) * next_power_of_two(lines)
    wanted = max(padded // _USUAL_STEPS, next_power_of_two(lines, in_a_sector), 1)
    for size in (min(wanted, usual), min(wanted, largest)):
        across = next_power_of_two(lines, size)
        steps = pieces(rows, size // across), pieces(lines, across)
        if math.prod(steps) <= most_steps:
            return Team(size // across, across, width, (steps[0], steps[1]), max(size, usual))
    across = next_power_of_two(lines, usual)
    along = min(next_power_of_two(lines) // across, _USUAL_STEPS)
    return Team(usual // across, across, width, (_USUAL_STEPS // along, along), usual)
