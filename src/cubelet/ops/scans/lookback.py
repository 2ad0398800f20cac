"""A scan that reads its rows once: each cube posts its tile's total, and looks back at the others'.

The usual decoupled look-back adds whichever totals happen to be ready, so its floats differ from
run to run. Here the totals form a fixed tree, in which a node has a child for each lane of a plane.
The last tile under a node posts that node. No chain of waits is longer than the tree is deep.
"""

from typing import Any

import cubelet as cl
from cubelet.ops.axes import pieces
from cubelet.ops.bands import BandTiling
from cubelet.ops.reductions.rules import Ordered
from cubelet.ops.scans.kernels import prepended

_POSTED = 1 << 32  # a slot holds this flag and 32 bits of a total, so that no fence is needed
_MOST_LEVELS = 32


def can_look_back(target: cl.Target, dtype: cl.DType) -> bool:
    """A CPU's thread could wait long for one that the system has put aside."""
    fits_slots = dtype.itemsize in (4, 8) and not dtype.is_complex
    return fits_slots and target.forward_progress and not target.vector_bytes


def scan(x: cl.Array, out: cl.Array, rule: Ordered, tiling: BandTiling) -> None:
    """For a tiling of one row."""
    bands, steps, plane_dim = tiling.bands(x), tiling.steps(x), x.device.target.plane_dim
    nodes = steps + steps // (plane_dim - 1) + _MOST_LEVELS
    slots = cl.zeros((bands * nodes + 1, rule.accumulator.itemsize // 4), cl.u64, like=x)
    trees = slots[1:].reshape((bands, nodes, slots.shape[1]))
    cube_dim = min((tiling.planes or 1) * plane_dim, x.device.target.max_cube_dim)
    scan_in_one_pass[bands * steps, cube_dim](x, out, slots[0], trees, rule, tiling)


@cl.kernel(checked=False, dependent_launch=True)
def scan_in_one_pass(
    x: cl.Tensor,
    out: cl.Tensor,
    tickets: cl.Tensor,
    trees: cl.Tensor,
    rule: cl.Const[Ordered],
    tiling: cl.Const[BandTiling],
) -> None:
    tiling.promise_lengths(x, out)
    # Tiles go to cubes in the order in which those start, so none waits for one that has not.
    ticket = cl.index(cl.atomic_add(tickets, 0, 1)) if cl.UNIT_POS == 0 else 0
    number, step = divmod(cl.uniform(ticket), tiling.steps(x))
    band = tiling.band(x, number)
    tile = rule.accumulator(tiling.repeating_tile(x, band, step))
    # Later cubes wait for the total. Only a sum's is quick to find without the scan.
    scanned = None if rule.is_sum else tile.scan(rule.join, 1)
    total = tile.sum() if scanned is None else scanned.reduce(lambda earlier, later: later, None)
    if cl.PLANE_POS == 0:
        total = _all_before(trees[number], step, tiling.steps(x), total, rule)
    scanned = tile.scan(rule.join, 1) if scanned is None else scanned
    before = cl.uniform(total)
    if step > 0:
        scanned = prepended(before, scanned, rule)
    tiling.tiles(out, band)[step] = scanned


@cl.func
def _all_before(tree: cl.Tensor, node: Any, count: Any, total: Any, rule: Ordered) -> Any:
    """Climbs from a leaf, among `count`. The levels lie one after another in `tree`."""
    lane, level_start = cl.UNIT_POS_PLANE, 0
    before, has_before, is_last = total, False, True
    while True:
        if is_last and lane == 0:
            _post(tree[level_start + node], total)
        if node == 0:
            return before
        siblings = node % cl.PLANE_DIM  # to its left
        is_last &= siblings == cl.PLANE_DIM - 1
        if siblings > 0:
            value = total
            if lane < siblings:
                value = _awaited(tree[level_start + node - siblings + lane], total.dtype)
            earlier = _joined_lanes(value, siblings, rule)
            before = rule.join(earlier, before) if has_before else earlier
            total, has_before = rule.join(earlier, total), True
        level_start += count
        node, count = node // cl.PLANE_DIM, pieces(count, cl.PLANE_DIM)


@cl.func
def _joined_lanes(value: Any, count: Any, rule: Ordered) -> Any:
    """Of the first `count` lanes, in order."""
    for bit in cl.unroll(range(int(cl.PLANE_DIM).bit_length() - 1)):
        later = cl.plane_shuffle_down(value, 1 << bit)
        if cl.UNIT_POS_PLANE + (1 << bit) < count:
            value = rule.join(value, later)
    return cl.plane_broadcast(value, 0)


def _post(slots: cl.Tensor, value: Any) -> None:
    for n, word in enumerate(cl.bitcast(cl.line(value), cl.u32)):
        cl.atomic_store(slots, n, cl.u64(word) | _POSTED)


@cl.func
def _awaited(slots: cl.Tensor, dtype: cl.DType) -> Any:
    while True:
        words = [cl.atomic_load(slots, n) for n in range(dtype.itemsize // 4)]
        if all(word >= _POSTED for word in words):
            halves = [cl.u32(word) for word in words]
            return cl.bitcast(cl.line(halves) if halves[1:] else halves[0], dtype)
