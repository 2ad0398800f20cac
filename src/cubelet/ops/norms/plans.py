"""Launches the norms' kernels, on arrays that have been checked."""

from collections.abc import Sequence
from typing import Any

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.bands import Tiling, as_rows
from cubelet.ops.elementwise.plans import fill
from cubelet.ops.norms import kernels
from cubelet.ops.reductions import entry as reductions

# Of rows that stay in a cube's registers. The backward pass holds five tiles.
_LONGEST_FORWARDS, _LONGEST_BACKWARDS = 32768, 8192
_CUBES_PER_MULTIPROCESSOR = 6  # whole waves, whether one, two or three cubes fit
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
    source, moments = kernels.Source(x, residual, summed), None
    longest = _LONGEST_FORWARDS * 4 // source.wide.itemsize
    tiling = Tiling.streaming(x) or Tiling.of(x, longest=longest, share=32)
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
    device, longest = x.device, _LONGEST_BACKWARDS * 4 // wide.itemsize
    tiling = Tiling.streaming(x, _LEAST_STREAMED_VECTORS) or Tiling.of(x, longest=longest)
    groups, part_steps, parts, sums = tiling.bands(x), None, 1, None
    if not tiling.holds_rows and (not device.target.vector_bytes or tiling.cut(x)[1] > 1):
        part_steps = max(_PART_SIZE // (tiling.rows * tiling.width), 1)
        parts, sums = axes.pieces(tiling.steps(x), part_steps), _row_sums(saved, tiling)
    if wanted:
        on_gpu = _CUBES_PER_MULTIPROCESSOR * device.multiprocessors
        on_cpu = min(_CUBES_OF_A_CPU, axes.pieces(groups * parts, _LEAST_BANDS_OF_A_CPU))
        cubes = on_cpu if device.target.vector_bytes else on_gpu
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


def _row_sums(saved: kernels.Saved, tiling: Tiling) -> Any:
    x, statistics = saved.x, saved.statistics
    part_steps, parts = tiling.cut(x)
    sums = cl.empty((parts, *statistics.shape), statistics.dtype, like=x)
    launch = kernels.sum_parts.cubes(tiling.bands(x) * parts, planes=tiling.planes)
    launch(saved, sums, part_steps, tiling)
    return reductions.sum(sums, 0) if parts > 1 else sums[0]
