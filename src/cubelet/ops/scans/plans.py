"""Cuts rows into parts, and launches the kernels. Arrays have the axes of `bands.as_rows`."""

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.bands import BandTiling
from cubelet.ops.reductions import plans as reductions
from cubelet.ops.reductions.rules import Ordered
from cubelet.ops.scans import kernels, lookback

_TILE_BYTES, _SHARE_BYTES = 16384, 128
_LEAST_PART_SIZE = 32768
_MOST_STEPS_IN_A_PART = 1024  # rounding errors grow with each


def scan(x: cl.Array, out: cl.Array, rule: Ordered) -> None:
    tiling, part_steps, parts = _cut(x, rule)
    so_far = None
    if parts > 1 and tiling.rows == 1 and lookback.can_look_back(x.device.target, rule.accumulator):
        lookback.scan(x, out, rule, tiling)
        return
    if parts > 1:
        shape, length = (*x.shape[:-1], parts - 1), part_steps * tiling.width
        so_far = cl.empty(shape, rule.accumulator, like=x)
        earlier = x[..., : (parts - 1) * length].reshape((*shape, length))
        reductions.reduce(earlier, so_far[..., None], [x.ndim], rule.quickest)
        scan(so_far, so_far, rule)
    launch = kernels.scan_parts.cubes(tiling.bands(x) * parts, planes=tiling.planes)
    launch(x, out, so_far, part_steps, rule, tiling)


def _cut(x: cl.Array, rule: Ordered) -> tuple[BandTiling, int, int]:
    """The tiling, the steps in a part, and the parts in a row."""
    itemsize = max(rule.accumulator.itemsize, 4)
    tiling = BandTiling.streaming(x) or BandTiling.of(
        x, size=_TILE_BYTES // itemsize, share=_SHARE_BYTES // itemsize
    )
    least_steps = axes.pieces(_LEAST_PART_SIZE, tiling.rows * tiling.width)
    return tiling, *tiling.cut(x, least_steps, _MOST_STEPS_IN_A_PART)
