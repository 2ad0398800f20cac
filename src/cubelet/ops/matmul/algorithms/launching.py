"""Runs a chosen variant, with K whole or in slices."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.axes import pieces
from cubelet.ops.matmul import lists, pipelines
from cubelet.ops.matmul.algorithms.choice import FAMILIES, Choice, choose
from cubelet.ops.matmul.algorithms.family import Plan
from cubelet.ops.matmul.algorithms.settings import Algorithm, algorithm_of
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.writers.lines import LineWriter
from cubelet.ops.matmul.writers.slices import ParallelWriter, SerialWriter, join_slices

_FEW_RESULTS = 512  # for a multiprocessor: wide lines would leave too few units to join them


class Tactics(NamedTuple):
    """What a caller has fixed of how a problem is solved."""

    wanted: Algorithm | None = None
    split_k: int | None = None
    is_serial: bool = False

    @classmethod
    def of(cls, algorithm: Any, split_k: Any, split_k_mode: str) -> Tactics:
        operands.require_choice("split_k_mode", split_k_mode, ["parallel", "serial"])
        if split_k is not None:
            split_k = operands.count("split_k", 1 if split_k is True else split_k)
        return cls(algorithm_of(algorithm), split_k, split_k_mode == "serial")

    def solve(self, problem: Problem) -> None:
        chosen = choose(problem, self.wanted, self.split_k)
        assert chosen is not None
        run(chosen, self.is_serial)


def join(sums: cl.Array, writer: LineWriter) -> None:
    """Adds up the slices along the first axis, and writes the result."""
    count = sums.size // len(sums)
    if count < _FEW_RESULTS * sums.device.multiprocessors:
        writer = replace(writer, width=1)
    join_slices.over(count // writer.width)(sums, writer)


def run(choice: Choice, is_serial: bool = False) -> None:
    _, name, variant, slices, problem = choice
    plan, depth = FAMILIES[name].plan(problem, variant), variant.tile[2]

    def launch(plan: Plan) -> None:
        schedule, cluster_dim = plan.schedule, variant.cluster
        clusters = min(schedule.count - schedule.first, max(plan.most_cubes // cluster_dim, 1))
        pipelines.matmul[clusters * cluster_dim, plan.cube_dim, cluster_dim](*plan[:3])

    if slices == 1:
        launch(plan)
        return
    shape, out = problem.outs[0].shape, lists.members(problem.outs[0])[0]
    tiles, writer = plan.schedule.count, LineWriter.of(problem)
    slice_depth = pieces(pieces(problem.sizes[2], depth), slices) * depth
    plan = plan._replace(schedule=plan.schedule.split(slices, slice_depth))
    sums = cl.empty((1 if is_serial else slices, *shape), problem.accumulator, like=out)
    if not is_serial:
        width = 1 if problem.target.vector_bytes else operands.line_width(sums)
        launch(plan._replace(writer=ParallelWriter(sums, width)))
        join(sums, writer)
    elif problem.target.forward_progress:
        planes = pieces(plan.cube_dim, problem.target.plane_dim)
        turns: Any = cl.zeros((tiles * variant.cluster, planes), cl.i32, like=out)
        # With a cube for each slice of a tile, one waits only for those that started before it.
        launch(plan._replace(writer=SerialWriter(sums[0], turns, slices, writer), most_cubes=2**31))
    else:
        plan = plan._replace(writer=SerialWriter(sums[0], None, slices, writer))
        for first in range(0, tiles * slices, tiles):
            launch(plan._replace(schedule=replace(plan.schedule, first=first, count=first + tiles)))
