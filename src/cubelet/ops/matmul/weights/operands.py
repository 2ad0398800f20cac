"""Copies operands into the forms that the matrix unit's algorithms read fastest."""

from __future__ import annotations

from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul import pitches, repacking
from cubelet.ops.matmul.arithmetic import Arithmetic
from cubelet.ops.matmul.codings import Coding
from cubelet.ops.matmul.loaders.boxes import INSTRUCTION_BYTES
from cubelet.ops.matmul.task import Task
from cubelet.ops.operands import transposed
from cubelet.ops.quantisation import planning
from cubelet.ops.quantisation.quantised import Quantised

hw = cl.hardware

_MOST_FEW_ROWS = 1024  # up to which the other operand is better widened in the loop


@cl.graph_break
def prepack(weights: Any) -> Any:
    """The same (..., N, K) weights, laid out once for this device. Multiply by their `.T`.

    The result is a new array or `Quantised` like any other, but for its strides.
    """
    stored = weights.values if isinstance(weights, Quantised) else weights
    if (viewed := operands.array("weights", stored)).ndim < 2:
        raise cl.ArgumentError(f"argument `weights` has shape {viewed.shape}; expected matrices")
    if not isinstance(weights, Quantised):
        return _spaced(viewed, stored)
    values = _spaced(viewed, viewed)
    scales, zeros = (
        x if x is None else repacking.copied(x, is_whole=True)
        for x in (weights.scales, weights.zeros)
    )
    return Quantised._of(
        values, scales, weights.block, weights.shape, weights._like, zeros, weights.order
    )


def _spaced(matrices: cl.Array, like: Any) -> Any:
    """K-major, in rows that start on the cache's lines."""
    *batch, depth = matrices.shape
    whole = cl.empty((*batch, pitches.good_pitch(depth, matrices.dtype)), matrices.dtype, like=like)
    repacking.copy_padded(matrices, cl.view(whole))
    return whole[..., :depth]


def widened(task: Task) -> Task:
    """For two narrow operands that no matrix unit takes. Each such value is exact as a bf16."""
    target, codings = task.target, task.codings
    has_ring = target.supports(hw.Feature.ASYNC_COPIES)
    if (
        not hw.find_instruction(target, cl.bf16, cl.bf16, cl.f32)
        or 0 in task.a.shape + task.b.shape
    ):
        return task
    for coding in filter(None, codings):
        # Scales that would round the values stay in the loop, where they scale each block's sum.
        is_fit = has_ring and coding.block[1] % INSTRUCTION_BYTES == 0
        if coding.zeros is not None or not (_leaves_the_loop(coding) or is_fit):
            return task
    sources, kept = (task.a, task.b), None
    if has_ring and min(task.sizes[:2]) <= _MOST_FEW_ROWS and all(map(_leaves_the_loop, codings)):
        larger = int(repacking.stored_bytes(task.b) >= repacking.stored_bytes(task.a))
        kept = larger if (own := codings[larger]) and own.packs_k else None
    (a, a_coding), (b, b_coding) = (
        pair if n == kept else _as_bf16(*pair)
        for n, pair in enumerate(zip(sources, codings, strict=True))
    )
    arithmetic = Arithmetic((cl.bf16, cl.bf16), cl.f32)
    return task._replace(a=a, b=b, arithmetic=arithmetic, codings=(a_coding, b_coding))


def _leaves_the_loop(coding: Coding | None) -> bool:
    """Whether its scales are for the epilogue, or else powers of two, which round nothing."""
    return coding is None or not coding.varies_along_k or coding.scales.dtype is cl.ue8m0


def _as_bf16(values: cl.Array, coding: Coding | None) -> tuple[cl.Array, Coding | None]:
    """And the scales that are still to be applied."""
    rows, depth = values.shape[-2:]
    sizes = coding.sizes if coding else (rows, depth * values.dtype.lanes)
    folds = coding is not None and coding.varies_along_k and _leaves_the_loop(coding)
    batch = values.shape[:-2]
    steps = zip(values.strides[:-2], (coding.scales if coding else values).strides, strict=False)
    key = tuple([slice(None if any(pair) else 1) for pair in steps])  # repeats take no room
    values, scales = values[key], coding.scales[key] if coding and folds else None
    block = coding.block if coding and folds else sizes
    step = 1 if coding is None or coding.packs_k else -1
    if step < 0:
        values, scales = transposed(values), None if scales is None else transposed(scales)
    out = pitches.spaced_rows((*values.shape[:-2], *sizes[::step]), cl.bf16, values)
    planning.dequantise(out, values, scales, None, (*[1] * len(batch), *block[::step]))
    wide = (out if step > 0 else transposed(out)).broadcast_to((*batch, *sizes))
    return wide, None if folds else coding
