"""Launches the norms' kernels, on arrays that have been checked."""

from collections.abc import Sequence
from typing import Any

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.bands import BandTiling, as_rows
from cubelet.ops.elementwise.plans import fill
from cubelet.ops.norms import kernels
from cubelet.ops.reductions import entry as reductions

# Of rows that stay in a cube's registers. Going backwards, a bias's gradient takes some too.
_LONGEST_FORWARDS, _LONGEST_BACKWARDS, _LONGEST_WITH_A_BIAS = 32768, 16384, 12288
_SHARE, _OTHER_REGISTERS = 32, 32
_SIZE_FORWARDS, _SIZE_BACKWARDS = 2048, 1024  # of a tile of short rows, which few planes then sum
_REGISTERS, _LEAST_REGISTERS = 65536, 128  # of a multiprocessor, and of a unit that goes backwards
_LEAST_STREAMED_VECTORS = 2  # of a CPU's backward pass
_PART_SIZE = 4096
_LEAST_BANDS_OF_A_CPU = 32  # in a group, to repay the zeroing and the summing of its share
_CUBES_OF_A_CPU = 64  # not from its threads, whose number must not change a result


def forward(
    x: cl.Array,
    weight: cl.Array | None,
    bias: cl.Array | None,
    out: cl.Array,
    eps: float,
    centres: bool,
    *,
    residual: cl.Array | None = None,
    summed: cl.Array | None = None,
    statistics: cl.Array | None = None,
) -> None:
    if not x.size:
        return
    x, residual, out, summed, statistics = as_rows([x, residual, out, summed, statistics])
    source, moments = kernels.NormInput(x, residual, summed), None
    tiling = BandTiling.streaming(x) or _tiling(x, _SIZE_FORWARDS, _LONGEST_FORWARDS, source.wide)
    part_steps, parts = tiling.cut(x)
    cubes = tiling.bands(x) * parts
    if parts > 1:
        shape = *x.shape[:-1], parts
        means = cl.empty(shape, source.wide, like=x) if centres else None
        moments = means, cl.empty(shape, source.wide, like=x)
        measure = kernels.measure_parts.cubes(cubes, planes=tiling.planes)
        measure(source, moments, part_steps, tiling)
    launch = kernels.normalise.cubes(cubes, planes=tiling.planes)
    part = part_steps if moments else None
    launch(source, weight, bias, out, statistics, moments, part, eps, centres, tiling)


def backward(
    grad: cl.Array,
    x: cl.Array,
    weight: cl.Array | None,
    statistics: cl.Array,
    of_x: cl.Array,
    of_parameters: Sequence[Any],
    centres: bool,
) -> None:
    """`of_parameters` get the gradients of the weight and the bias. Either may be None."""
    wanted = [result for result in of_parameters if result is not None]
    if not x.size:
        for result in wanted:
            fill(result, 0)
        return
    x, grad, statistics, of_x = as_rows([x, grad, statistics, of_x])
    saved, wide = kernels.Saved(grad, x, weight, statistics, centres), statistics.dtype
    device, longest = x.device, _LONGEST_WITH_A_BIAS if wanted[1:] else _LONGEST_BACKWARDS
    streaming = BandTiling.streaming(x, _LEAST_STREAMED_VECTORS)
    tiling = streaming or _tiling(x, _SIZE_BACKWARDS, longest, wide)
    groups, part_steps, parts, sums = tiling.bands(x), None, 1, None
    if not tiling.holds_rows and (not device.target.vector_bytes or tiling.cut(x)[1] > 1):
        part_steps = max(_PART_SIZE // (tiling.rows * tiling.width), 1)
        parts, sums = axes.pieces(tiling.steps(x), part_steps), _row_sums(saved, tiling)
    if wanted:
        cubes = _cubes_with_shares(device, tiling, len(wanted), groups * parts)
        groups = min(groups, max(cubes // parts, 1))
    make = cl.empty if tiling.holds_rows or part_steps == 1 else cl.zeros
    shares = tuple(
        None if result is None else make((groups, x.shape[-1]), wide, like=x)
        for result in of_parameters
    )
    launch = kernels.differentiate.cubes(groups * parts, planes=tiling.planes)
    launch(saved, sums, of_x, shares, groups, part_steps, tiling)
    for share, result in zip(shares, of_parameters, strict=True):
        if result is not None:
            reductions.sum(share, 0, dtype=result.dtype if wide is cl.f32 else None, out=result)


def _tiling(x: cl.Array, size: int, longest: int, wide: cl.DType) -> BandTiling:
    """`longest` is for rows that are summed in f32."""
    longest = longest * 4 // wide.itemsize
    size = size if x.shape[-1] <= longest and x.strides[-1] == 1 else _PART_SIZE
    return BandTiling.of(x, longest=longest, size=size, share=_SHARE, least_units=1)


def _cubes_with_shares(device: cl.Device, tiling: BandTiling, count: int, most: int) -> int:
    """A GPU gets one wave of cubes, since each adds `count` shares to be summed."""
    if tiling.planes is None:
        return min(_CUBES_OF_A_CPU, int(axes.pieces(most, _LEAST_BANDS_OF_A_CPU)))
    units = tiling.planes * device.target.plane_dim
    held = (
        2 + count
    ) * tiling.rows * tiling.width // units + _OTHER_REGISTERS  # by a unit, roughly
    return max(_REGISTERS // (units * max(held, _LEAST_REGISTERS)), 1) * device.multiprocessors


def _row_sums(saved: kernels.Saved, tiling: BandTiling) -> Any:
    x, statistics = saved.x, saved.statistics
    part_steps, parts = tiling.cut(x)
    sums = cl.empty((parts, *statistics.shape), statistics.dtype, like=x)
    launch = kernels.sum_parts.cubes(tiling.bands(x) * parts, planes=tiling.planes)
    launch(saved, sums, part_steps, tiling)
    return reductions.sum(sums, 0) if parts > 1 else sums[0]
