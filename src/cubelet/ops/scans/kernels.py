"""A cube takes one part of a band of rows, a tile at a time. No function needs an identity."""

from typing import Any

import cubelet as cl
from cubelet.ops.bands import BandTiling
from cubelet.ops.reductions.rules import Ordered


def prepended(earlier: Any, tile: Any, rule: Ordered) -> Any:
    return tile.map(lambda own, before: rule.join(before, own), earlier)


def last(scanned: Any) -> Any:
    """A tile's last column. A slice would take the whole tile through shared memory."""
    return scanned.reduce(lambda earlier, later: later, 1, keepdims=True)


@cl.kernel(checked=False, dependent_launch=True)
def scan_parts(
    x: cl.Tensor,
    out: cl.Tensor,
    so_far: cl.Tensor | None,
    part_steps: int,
    rule: cl.Const[Ordered],
    tiling: cl.Const[BandTiling],
) -> None:
    """If rows have several parts, `so_far` is the scan of their totals, but for the last."""
    tiling.promise_lengths(x, out)
    number, part = tiling.place(x, part_steps)
    band = tiling.band(x, number)
    carry = cl.tile((tiling.rows, 1), rule.accumulator)
    if so_far is not None and part.number > 0:
        carry = tiling.repeating_column(so_far, band, part.number - 1)
    for step in range(part.first, part.end):
        scanned = rule.accumulator(tiling.repeating_tile(x, band, step)).scan(rule.join, 1)
        if not tiling.holds_rows:
            if step > 0:
                scanned = prepended(carry, scanned, rule)
            carry = last(scanned)
        tiling.tiles(out, band)[step] = scanned
