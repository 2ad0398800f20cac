"""Runs a plan on a task, with K whole or in slices."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import pieces
from cubelet.ops.matmul import lists, pipelines, pitches
from cubelet.ops.matmul.algorithms.choice import choose
from cubelet.ops.matmul.algorithms.plan import Plan
from cubelet.ops.matmul.algorithms.settings import Algorithm, algorithm_of
from cubelet.ops.matmul.describing import described
from cubelet.ops.matmul.parts import Parts
from cubelet.ops.matmul.result_boxes import result_order
from cubelet.ops.matmul.schedule import ClusterSchedule, Schedule
from cubelet.ops.matmul.streaming import StreamSchedule
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.writers.lines import LineWriter
from cubelet.ops.matmul.writers.slices import ParallelWriter, SerialWriter, join_slices

plan_log = logging.getLogger("cubelet.plan")

_RESPACINGS = {
    (False, False): "", (True, False): ", A copied", (False, True): ", B copied",
    (True, True): ", both copied",
}  # fmt: skip
_FEW_RESULTS = 512  # for a multiprocessor: wide lines would leave too few units to join them


class Tactics(NamedTuple):
    """What a caller has fixed of how a problem is solved."""

    wanted: Algorithm | None = None
    split_k: int | None = None
    is_serial: bool = False

    @classmethod
    def of(cls, algorithm: Any, split_k: Any, split_k_mode: str) -> Tactics:
        operands.require_choice("split_k_mode", split_k_mode, ("parallel", "serial"))
        if split_k is not None:
            split_k = operands.count("split_k", 1 if split_k is True else split_k)
        return cls(algorithm_of(algorithm), split_k, split_k_mode == "serial")

    def solve(
        self,
        task: Task,
        may_repack: bool = True,
        in_boxes: Task | None = None,
        spare_bytes: int = 0,
    ) -> None:
        """`in_boxes` is the same task, with the padding that the copy engine needs."""
        padded = in_boxes and described(in_boxes, may_repack, spare_bytes)
        plan = choose(described(task, may_repack), self.wanted, self.split_k, padded)
        assert plan is not None
        run(plan, in_boxes if in_boxes and plan.takes_boxes else task, self.is_serial)


def run(plan: Plan, task: Task, is_serial: bool = False, rescheduled: Any = None) -> None:
    """`task` is any of those that the plan's problem describes."""
    plan_log.info("%s%s", plan.algorithm, _RESPACINGS[plan.respaces])
    if plan.is_transposed:
        task = task.transposed()
    if any(plan.respaces):
        a, b = (pitches.respaced(x) if y else x for x, y in zip(task, plan.respaces, strict=False))
        task = task._replace(a=a, b=b)
    parts = plan.design.parts(task)
    if rescheduled:  # for groups, whose true lengths the plan does not know
        parts = parts._replace(schedule=rescheduled(parts.schedule))
    if plan.most_slices > 1 and (slices := plan.slices(task.sizes[2])) > 1:
        _run_in_slices(plan, task, parts, slices, is_serial)
    elif plan.variant.cluster_k > 1:
        _run_in_clusters(plan, task, parts)
    elif plan.streaming:
        _run_streamed(plan, task, parts)
    else:
        _launch(plan, parts)


def join(sums: cl.Array, writer: LineWriter) -> None:
    """Adds up the slices along the first axis, and writes the result."""
    count = sums.size // sums.shape[0]
    if is_few := count < _FEW_RESULTS * sums.device.multiprocessors:
        writer = LineWriter(writer.outs, writer.epilogue, 1)
    is_wide = not (is_few or sums.device.target.vector_bytes)
    runs_down = is_wide and result_order(writer.outs) == "columns"
    width = operands.line_width(sums) if runs_down else writer.width
    join_slices.over(count // width)(sums, width, runs_down, writer)


def _launch(plan: Plan, parts: Parts) -> None:
    schedule, cluster_dim = parts.schedule, plan.variant.cluster
    clusters = min(schedule.count - schedule.first, max(plan.most_cubes // cluster_dim, 1))
    pipelines.matmul[clusters * cluster_dim, plan.design.cube_dim, cluster_dim](*parts)


def _run_in_clusters(plan: Plan, task: Task, parts: Parts) -> None:
    from cubelet.ops.matmul.writers.clusters import ClusterWriter  # which few programs need

    whole, slices, depth = parts.schedule, plan.variant.cluster_k, plan.variant.tile[2]
    assert isinstance(whole, Schedule)
    while slices > 1 and whole.k <= (slices - 1) * depth:
        slices //= 2
    if slices > 1:
        writer = ClusterWriter(LineWriter.of(task), whole.tile_shape, task.accumulator)
        parts = Parts(ClusterSchedule(**vars(whole), depth=depth), parts.pipeline, writer)
    pipelines.matmul[whole.count * slices, plan.design.cube_dim, slices](*parts)


def _run_streamed(plan: Plan, task: Task, parts: Parts) -> None:
    from cubelet.ops.matmul.writers.streams import streaming  # which few programs need

    whole, depth = parts.schedule, plan.variant.tile[2]
    assert plan.streaming and isinstance(whole, Schedule)
    if cut := plan.streaming.cut(whole.count, pieces(whole.k, depth)):
        is_persistent = plan.most_cubes // plan.variant.cluster == cut.workers
        before = replace(whole, count=whole.count - cut.tiles)
        schedule = StreamSchedule(before, cut, depth, is_persistent)
        parts = Parts(schedule, parts.pipeline, streaming(parts, plan, task, cut))
        plan = plan._replace(most_cubes=2**31)  # the schedule counts its cubes
    _launch(plan, parts)


def _run_in_slices(plan: Plan, task: Task, parts: Parts, slices: int, is_serial: bool) -> None:
    (whole, pipeline, writer), depth, target = parts, plan.variant.tile[2], task.target
    assert isinstance(whole, Schedule)  # lists are never split
    schedule = whole.split(slices, pieces(pieces(whole.k, depth), slices) * depth)
    writer = writer if isinstance(writer, LineWriter) else LineWriter.of(task)
    shape, out = task.outs[0].shape, lists.members(task.outs[0])[0]
    sums = cl.empty((1 if is_serial else slices, *shape), task.accumulator, like=out)
    if not is_serial:
        width = 1 if target.vector_bytes else operands.line_width(sums)
        _launch(plan, Parts(schedule, pipeline, ParallelWriter(sums, width)))
        join(sums, writer)
    elif target.forward_progress:
        planes = pieces(plan.design.cube_dim, target.plane_dim)
        turns = cl.zeros((whole.count * plan.variant.cluster, planes), cl.i32, like=out)
        # With a cube for each slice of a tile, one waits only for those that started before it.
        parts = Parts(schedule, pipeline, SerialWriter(sums[0], turns, slices, writer))
        _launch(plan._replace(most_cubes=2**31), parts)
    else:
        serial = SerialWriter(sums[0], None, slices, writer)
        for first in range(0, schedule.count, whole.count):
            one_slice = replace(schedule, first=first, count=first + whole.count)
            _launch(plan, Parts(one_slice, pipeline, serial))
