"""Allocates what the kernels need between them, and launches them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cubelet as cl
from cubelet.ops import axes
from cubelet.ops.attention import backward, forward, plans, surveys
from cubelet.ops.attention.filling import fill
from cubelet.ops.attention.statement import Statement
from cubelet.ops.interning import interned

_TILE_ELEMENTS = 4096  # of the merging kernel


@functools.cache
def _kernel(function: Callable[..., None], is_narrow: bool, **options: bool) -> Any:
    """What an approximate `exp2` loses is far less than a 16-bit weight's rounding."""
    return cl.kernel(fast_math=is_narrow, dependent_launch=True, restrict=True, **options)(function)


def _launcher(function: Any, stated: Statement, tiling: plans.AttentionTiling, rows: Any) -> Any:
    """Each of so many rows of cubes takes one head, or one stack of them."""
    options = {"checked": stated.has_users_indices, "delays_products": tiling.delays_products}
    kernel = _kernel(function, stated.q.dtype.bits == 16, **options)
    return kernel.cubes((stated.batch.slots(tiling), rows), **tiling.hints)


def attend(stated: Statement, out: cl.Array, lse: cl.Array | None) -> None:
    q, batch, band = stated.q, stated.batch, stated.scoring.band
    tiling, (entries, heads, length, depth) = plans.forward(stated.problem), out.shape
    rows, keys = entries * (heads // tiling.stacked), batch.key_count
    if band.before is not None:
        keys = min(keys, band.before + length)
    splits = plans.splits(q.device, tiling, rows * batch.slots(tiling), keys)
    survey = surveys.survey(q, batch, stated.scoring, tiling)
    lse = None if lse is None else lse[..., None]

    def launch(out: cl.Array, lse: cl.Array | None, splits: Any) -> None:
        _launcher(forward.attend, stated, tiling, rows if splits is None else rows * splits)(
            q, stated.k, stated.v, out, lse, stated.sinks, stated.group, splits,
            batch, stated.scoring, stated.dropout, survey, tiling,
        )  # fmt: skip

    if splits == 1:
        launch(out, lse, None)
        return
    wide = forward.sums_of(q.dtype)
    parts = [cl.empty((splits * entries, heads, length, n), wide, like=q) for n in (depth, 1)]
    launch(parts[0], parts[1], splits)
    height = max(axes.next_power_of_two(splits, plans.MOST_SPLITS), 8)
    width = min(axes.next_power_of_two(depth, _TILE_ELEMENTS), _TILE_ELEMENTS // height)
    by_split = (x.reshape((splits, entries, *x.shape[1:])) for x in parts)
    cubes = entries * heads * length * axes.pieces(depth, width)
    forward.merge.cubes(cubes)(*by_split, out, lse, (height, width))


def differentiate(
    stated: Statement,
    grad: cl.Array,
    out: cl.Array,
    lse: cl.Array,
    grad_lse: cl.Array | None,
    results: dict[str, cl.Array],
    deterministic: bool,
) -> None:
    """`results` has `grad_q`, `grad_k` and `grad_v`, and perhaps `grad_sinks` and `grad_mask`."""
    q, k, batch, scoring = stated.q, stated.k, stated.batch, stated.scoring
    (entries, heads, _, _), wide, problem = q.shape, forward.sums_of(q.dtype), stated.problem
    if wide is cl.f64:  # for which an f32 is too coarse
        lse = cl.empty(lse.shape, wide, like=q)
        attend(stated, cl.empty(out.shape, wide, like=q), lse)
    is_ordered = deterministic or "grad_mask" in results
    at_once = None if is_ordered else plans.all_gradients(problem)
    by_queries = (
        interned(replace(at_once, keeps_keys=False)) if at_once else plans.query_gradient(problem)
    )
    slots, query_sums = batch.slots(by_queries), None
    both = cl.empty((2, entries, heads, slots * by_queries.queries), wide, like=q)
    rows = backward.QueryStatistics(both[0], both[1], by_queries.queries)
    if at_once:
        height, width = backward.QuerySums.shape_for(at_once)
        array = cl.empty((entries, heads, slots * height, width), wide, like=q)
        query_sums = backward.QuerySums(array, by_queries)
    backward.prepare.cubes(entries * heads * slots)(
        grad, out, lse, grad_lse, rows, query_sums, batch, scoring.unit, by_queries
    )
    if scoring.may_offset_rows:
        given, grad = grad, cl.empty(grad.shape, grad.dtype, like=q)
        _launcher(backward.renormalise, stated, by_queries, entries * heads)(
            given, q, k, stated.sinks, rows, grad, batch, scoring, by_queries
        )
    if "grad_sinks" in results:
        backward.of_sinks.cubes(heads)(stated.sinks, rows, results["grad_sinks"], scoring.unit)
    if "grad_mask" in results:  # of which hidden tiles are never visited
        fill(results["grad_mask"], 0.0)

    def launch(
        function: Any, tiling: plans.AttentionTiling, heads: Any, *passes: tuple[Any, ...]
    ) -> None:
        survey = surveys.survey(q, batch, scoring, tiling)
        for written in passes:
            _launcher(function, stated, tiling, entries * heads)(
                grad, q, k, stated.v, rows, *written, batch, scoring, stated.dropout, survey, tiling
            )

    of_q, of_k, of_v = (results[name] for name in ("grad_q", "grad_k", "grad_v"))
    if at_once:
        launch(backward.of_keys, at_once, k.shape[1], (of_k, of_v, query_sums))
        backward.finish.cubes(entries * heads * slots)(query_sums, of_q, batch, scoring.scale)
        return
    launch(backward.of_queries, by_queries, heads, (of_q, results.get("grad_mask")))
    by_keys, is_one_pass = plans.key_gradients(problem)
    passes = [(of_k, of_v)] if is_one_pass else [(of_k, None), (None, of_v)]
    launch(backward.of_keys, by_keys, k.shape[1], *((*written, None) for written in passes))
