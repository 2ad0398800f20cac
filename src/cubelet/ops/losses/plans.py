"""Launches the losses' kernels, on arrays that have been checked.

Classes are the last axis of the logits. An array with a number for each row lacks that axis.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.bands import BandTiling, as_rows
from cubelet.ops.elementwise.plans import fill
from cubelet.ops.losses import kernels
from cubelet.ops.losses.kernels import Targets
from cubelet.ops.matmul.entry import matmul
from cubelet.ops.reductions import entry as reductions
from cubelet.ops.reductions.rules import widened

_FORWARD_TILE_SIZE = 8192
_LEAST_STEPS_TO_CUT = 5  # fewer take less time than another launch
_MOST_LOGITS_BYTES = 512 << 20
_LEAST_SLICES = 4  # so that it never holds all the logits, unless they are small
_MOST_ROUNDINGS = 8
_SLICE_MULTIPLE = 128  # keeps a slice's rows aligned, and the product's tiles whole


def forward(
    logits: cl.Array, targets: Targets, losses: Any, label_weights: Any, statistics: cl.Array
) -> None:
    if not losses.size:
        return
    columns = [x[..., None] for x in (targets.labels, losses, label_weights)]
    logits, statistics, labels, losses, label_weights = as_rows([logits, statistics, *columns])
    tiling = BandTiling.of(logits, size=_FORWARD_TILE_SIZE, share=32)
    targets, bands, summaries = replace(targets, labels=labels), tiling.bands(logits), None
    part_steps, parts = tiling.cut(logits)
    if parts > 1 and tiling.steps(logits) >= _LEAST_STEPS_TO_CUT:
        shape, count = (*logits.shape[:-1], parts), 1 + targets.sum_count
        summaries = tuple([cl.empty(shape, statistics.dtype, like=logits) for _ in range(count)])
        summarise = kernels.summarise_parts.cubes(bands * parts, planes=tiling.planes)
        summarise(logits, targets, summaries, part_steps, tiling)
    launch = kernels.cross_entropy.cubes(bands, planes=tiling.planes)
    launch(logits, targets, summaries, losses, label_weights, statistics, tiling)


def backward(
    grad: cl.Array,
    logits: cl.Array,
    targets: Targets,
    statistics: cl.Array,
    out: cl.Array,
    first: int = 0,
) -> None:
    """For the classes from `first` on."""
    if not out.size:
        return
    columns = [x[..., None] for x in (targets.labels, grad)]
    logits, statistics, out, labels, grad = as_rows([logits, statistics, out, *columns])
    tiling = BandTiling.of(logits, share=32)
    cubes = tiling.bands(logits) * tiling.steps(logits)
    launch = kernels.differentiate.cubes(cubes, planes=tiling.planes)
    launch(grad, logits, replace(targets, labels=labels), statistics, out, first, tiling)


def linear_forward(
    x: cl.Array,
    weight: cl.Array,
    bias: Any,
    targets: Targets,
    results: Sequence[cl.Array],
    precision: str,
) -> None:
    """`forward` of `x @ weight.T + bias`."""
    for rows, logits, own in _slices_of_rows(x, weight, bias, targets, precision):
        losses, label_weights, statistics = (y[rows] for y in results)
        forward(logits, own, losses, label_weights, statistics)


def linear_both_ways(
    grad: cl.Array,
    x: cl.Array,
    weight: cl.Array,
    bias: Any,
    targets: Targets,
    results: Sequence[cl.Array],
    gradients: Sequence[Any],
    precision: str,
) -> None:
    """If the losses' `grad` is known beforehand, the logits are made only once.

    `gradients` are those of `x`, of the weight and of the bias, and any may be None. The weight's
    has `type_of_weight_sums`, and is rounded to that after each slice.
    """
    of_x, of_weight, of_bias = gradients
    height = _slice_height(x, weight)
    shape = axes.pieces(x.shape[0], height), weight.shape[0]
    shares: Any = None if of_bias is None else cl.empty(shape, grad.dtype, like=x)
    if of_weight is not None and not x.shape[0]:
        fill(of_weight, 0)
    for rows, slopes, own in _slices_of_rows(x, weight, bias, targets, precision):
        losses, label_weights, statistics = (y[rows] for y in results)
        forward(slopes, own, losses, label_weights, statistics)
        backward(grad[rows], slopes, own, statistics, slopes)
        if of_x is not None:
            matmul(slopes, weight, precision=precision, out=of_x[rows])
        if of_weight is not None:
            earlier: Any = {"c": of_weight, "beta": 1} if rows.start else {}
            matmul(slopes.T, x[rows], **earlier, precision=precision, out=of_weight)
        if of_bias is not None:
            reductions.sum(slopes, 0, out=shares[rows.start // height])
    if of_bias is not None:
        reductions.sum(shares, 0, dtype=of_bias.dtype, out=of_bias)


def scale(gradient: cl.Array, factor: cl.Array) -> None:
    """In place, for a contiguous array."""
    flat = gradient.reshape(-1)
    if flat.size:
        cubes = axes.pieces(flat.size, kernels.SCALED_BY_A_CUBE)
        kernels.scale.cubes(cubes)(flat, factor)


def type_of_weight_sums(x: cl.Array, weight: cl.Array) -> cl.DType:
    """Wide sums would take more memory than a slice, so a few roundings are allowed."""
    is_few = x.shape[0] <= _MOST_ROUNDINGS * _slice_height(x, weight)
    return x.dtype if is_few else widened(x.dtype)


def _slices_of_rows(
    x: cl.Array, weight: cl.Array, bias: Any, targets: Targets, precision: str
) -> Iterator[tuple[slice, cl.Array, Targets]]:
    """Each comes with its logits, which take the place of the last one's, and with its targets."""
    count, classes, height = x.shape[0], weight.shape[0], _slice_height(x, weight)
    scratch = cl.empty((min(height, count), axes.rounded_up(classes, 8)), x.dtype, like=x)
    for top in range(0, count, height):
        rows, logits = slice(top, top + height), scratch[: min(height, count - top), :classes]
        matmul(x[rows], weight.T, bias=bias, precision=precision, out=logits)
        yield rows, logits, replace(targets, labels=targets.labels[rows])


def _slice_height(x: cl.Array, weight: cl.Array) -> int:
    return _slice_length(x.shape[0], weight.shape[0] * x.dtype.itemsize, x.shape[1])


def linear_backward(
    grad: cl.Array,
    x: cl.Array,
    weight: cl.Array,
    bias: Any,
    targets: Targets,
    statistics: cl.Array,
    results: Sequence[Any],
    precision: str,
) -> None:
    """It makes the logits again, a slice of the classes at a time.

    Each of the weight's gradients is then one product, rounded once. The results are those of `x`,
    in the statistics' type, of the weight and of the bias. Any may be None.
    """
    (count, classes), (of_x, of_weight, of_bias) = (x.shape[0], weight.shape[0]), results
    width = _slice_length(classes, count * x.dtype.itemsize, x.shape[1])
    scratch = cl.empty((count, axes.rounded_up(min(width, classes), 8)), x.dtype, like=x)
    for first in range(0, classes, width):
        own = slice(first, first + width)
        slopes = scratch[:, : min(width, classes - first)]
        matmul(
            x,
            weight[own].T,
            bias=None if bias is None else bias[own],
            precision=precision,
            out=slopes,
        )
        backward(grad, slopes, targets, statistics, slopes, first)
        if of_x is not None:
            earlier: Any = {"c": of_x, "beta": 1} if first else {}
            matmul(slopes, weight[own], **earlier, precision=precision, out=of_x)
        if of_weight is not None:
            matmul(slopes.T, x, precision=precision, out=of_weight[own])
        if of_bias is not None:
            reductions.sum(slopes, 0, out=of_bias[own])


def _slice_length(extent: int, bytes_each: int, depth: int) -> int:
    """Each slice reads all of one operand, so it should not be far smaller than that."""
    slices = max(axes.pieces(extent * bytes_each, _MOST_LOGITS_BYTES), _LEAST_SLICES)
    length = max(axes.pieces(extent, slices), depth // _LEAST_SLICES, 1)
    return axes.rounded_up(length, _SLICE_MULTIPLE) if length > _SLICE_MULTIPLE else int(length)
