"""Plans a product as if its groups were equal, and runs that plan on the true ones."""

from __future__ import annotations

from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import pieces
from cubelet.ops.matmul import repacking, running
from cubelet.ops.matmul.algorithms.choice import choose
from cubelet.ops.matmul.algorithms.plan import Plan
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.describing import described
from cubelet.ops.matmul.instruction_types import in_instruction_types
from cubelet.ops.matmul.loaders.boxes import array_obstacle
from cubelet.ops.matmul.ragged import schedules
from cubelet.ops.matmul.ragged.matrices import Gathered, Picked, Ragged, Truncated
from cubelet.ops.matmul.ragged.statement import Groups
from cubelet.ops.matmul.schedule import BlockSchedule, Schedule
from cubelet.ops.matmul.statement import disjoint, row_major
from cubelet.ops.matmul.task import Task

# A group's last tile is seldom full. Planning for a few more tokens than the mean allows for that.
_SPARE_TOKENS = 16


@cl.replayed(inputs=["alpha", "beta"], any_length=True)
def product(
    a: Any,
    b: Any,
    offsets: Any,
    gather: Any,
    *,
    alpha: Any,
    beta: Any,
    out_dtype: Any,
    out: Any = None,
    wanted: Algorithm | None = None,
    picks: tuple[cl.Array, cl.Array] | None = None,
    like: Any = None,
    **terms: Any,
) -> Any:
    """`picks` are matrices and an index for each group, and take the place of `b`'s elements."""
    if wanted and any((x or 1) > 1 for x in (wanted.split_k, wanted.stream_k, wanted.cluster_k)):
        raise cl.ArgumentError("argument `algorithm`: K is not split in a product with `offsets`")
    stated = Groups(a, b, offsets, gather, alpha=alpha, beta=beta, **terms)
    stated.like = stated.like if like is None else like
    return stated.solved(partial(_solve, stated, wanted, picks), out, out_dtype)


def _solve(stated: Groups, wanted: Algorithm | None, picks: Any, task: Task) -> None:
    def apart(array: Any) -> Any:
        """A tile reads past its group's end, so not even a term may be the result itself."""
        is_overwritten = array is not None and task.overwrites(array)
        return repacking.copied(array) if is_overwritten else array

    ends, gather = apart(stated.ends), apart(stated.gather)
    task = disjoint(task.with_terms(apart), task.overwrites)
    if picks:
        task = task._replace(b=Picked.of(operands.transposed(picks[0]), picks[1]))
    if stated.divides_k:
        _sum_over_groups(task, ends, wanted)
    else:
        _multiply_groups(
            task if gather is not None else in_instruction_types(task, wanted), ends, gather, wanted
        )


def _multiply_groups(task: Task, ends: cl.Array, gather: Any, wanted: Algorithm | None) -> None:
    outs, tokens, x = task.outs, task.outs[0].shape[0], _by_token(task.a)
    usual = min(pieces(tokens, ends.shape[0]) + _SPARE_TOKENS, tokens)
    task = task._replace(a=x, outs=tuple([Truncated(out, ends, usual) for out in outs]))
    if gather is None:
        plan = _plan(task._replace(a=x[:, :usual]), wanted, isinstance(task.b, cl.Array))
        if plan.algorithm.name == "packed_panels" and not task.codings[0]:
            task = task._replace(a=Truncated(x[0], ends, usual))  # a block ends where `a` does
    else:
        task = task._replace(a=Gathered.of(x, gather))
        plan = _plan(task, wanted, may_repack=False)

    def by_table(tiles: Schedule) -> schedules.TokenSchedule:
        step = -1 if plan.is_transposed else 1
        (rows, columns), (down, abreast) = tiles.tile_shape[::step], tiles.cluster[::step]
        indices = None if gather is None else (gather, x.shape[1])
        table = schedules.tabulate(ends, tokens, rows * down, outs, indices)
        across, is_block = (
            pieces(outs[0].shape[1], columns * abreast),
            isinstance(tiles, BlockSchedule),
        )
        kind = schedules.TokenBlockSchedule if is_block else schedules.TokenSchedule
        most, grid = (table.shape[0] - 1) * across, (across, tiles.k, tiles.order, tiles.tile_shape)
        return kind(0, most, table, *grid, tiles.cluster, plan.is_transposed)

    running.run(plan, task, False, by_table)


def _sum_over_groups(task: Task, ends: cl.Array, wanted: Algorithm | None) -> None:
    tokens = task.a.shape[-1]
    usual = pieces(tokens, ends.shape[0]) + _SPARE_TOKENS
    a, b = (Ragged(_by_token(x[0].T), ends, usual).T for x in (task.a, task.b))
    task = row_major(task._replace(a=a, b=b))

    def by_ends(tiles: Schedule) -> schedules.SumSchedule:
        return schedules.SumSchedule(0, tiles.count, tiles, ends, tokens)

    schedules.check(ends, tokens)
    running.run(_plan(task, wanted, may_repack=False), task, False, by_ends)


def _plan(task: Task, wanted: Algorithm | None, may_repack: bool) -> Plan:
    plan = choose(described(task, may_repack), wanted, 1)
    assert plan is not None
    return plan


def _by_token(matrices: cl.Array) -> cl.Array:
    """With a row of whole lines for each token, so that a tile can start at any token."""
    if matrices.device.target.vector_bytes:
        is_fit = matrices.strides[-1] == 1
    else:
        is_fit = operands.has_whole_lines(matrices, -1) and not array_obstacle(matrices)
    return matrices if is_fit or not matrices.size else repacking.repacked(matrices, k_major=True)
