"""Algorithms choose the parts for a problem, or say why they cannot take it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cubelet as cl
from cubelet.ops.matmul import pipelines
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.loaders import BoxLoader, LineLoader, PanelLoader
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.schedule import BlockSchedule, Schedule
from cubelet.ops.matmul.tiles import FragmentTiling, RegisterTiling, Tiling
from cubelet.ops.matmul.writers import BoxWriter, ElementWriter

hw = cl.hardware

_MOST_BATCH_AXES = 3  # a tensor map has five axes
_MOST_STAGES = 8
_BARRIER_BYTES = 1024
_LONG_RUN_WAVES = 8
_STAGE_DEPTH = 32
# A block's packed share of B is 384 KiB, which a core's second cache holds.
_BLOCK_ROWS, _BLOCK_ROW_BYTES, _BLOCK_DEPTH = 1032, 2048, 192
_LEAST_BLOCK_SIDE = 64


class Plan(NamedTuple):
    cube_count: int
    cube_dim: int
    cluster_dim: int
    parts: tuple[Schedule, Any, Any]

    def run(self) -> None:
        pipelines.matmul[self.cube_count, self.cube_dim, self.cluster_dim](*self.parts)


def _is_large(problem: Problem) -> bool:
    """Whether tiles of 128x128 would fill the device."""
    return Schedule.of(problem, (128, 128)).count >= problem.out.device.multiprocessors


def staged(problem: Problem, tiling: Tiling, stages: int = 2) -> Plan:
    target, (rows, columns) = problem.out.device.target, tiling.shape
    cube_dim = tiling.cube_dim(target.plane_dim)
    a, b = (
        LineLoader.of(x, n, tiling.keeps_order, n * tiling.depth // cube_dim)
        for x, n in ((problem.a, rows), (problem.b, columns))
    )
    stage_bytes = (rows + columns) * tiling.depth * tiling.stage_dtype.itemsize
    fitting = target.max_shared_bytes // (stage_bytes * 4 // 3)  # with padding and scratch
    pipeline = pipelines.StagedPipeline(
        a, b, problem.sizes[2], tiling, max(min(stages, fitting), 1)
    )
    schedule, writer = (
        Schedule.of(problem, tiling.shape),
        ElementWriter(problem.out, Epilogue.of(problem)),
    )
    return Plan(min(schedule.count, 2**20), cube_dim, 1, (schedule, pipeline, writer))


def register_tiles(problem: Problem) -> Plan:
    if _is_large(problem) and problem.accumulator.bits == 32:
        return staged(problem, RegisterTiling((128, 128), 8, (16, 16), problem.accumulator))
    return staged(problem, RegisterTiling((64, 64), 16, (16, 16), problem.accumulator))


def fragments(problem: Problem) -> Plan | str:
    target, dtype = problem.out.device.target, problem.a.dtype
    shapes = target.fragment_shapes(dtype, problem.accumulator)
    if not shapes or dtype is not problem.b.dtype or dtype.itemsize > 2:
        operands = f"{dtype.name} and {problem.b.dtype.name} into {problem.accumulator.name}"
        return f"{target.name} has no fragments for {operands}"
    side = (8 if _is_large(problem) else 4) * min(shapes[0][0], 16)
    depth, planes = max(shapes[0][2], _STAGE_DEPTH), (2, 2) if target.plane_dim >= 32 else (4, 4)
    tiling = FragmentTiling((side, side), depth, planes, problem.accumulator, dtype, shapes[0])
    return staged(problem, tiling, stages=1)  # a second costs more registers than it saves time


def group_mma(problem: Problem, tiling: tuple[int, int] | None = None) -> Plan | str:
    """`tiling` is the columns of a tile, and the cubes of a cluster."""
    device = problem.out.device
    if not device.target.supports(hw.Feature.GROUP_MMA, hw.Feature.TENSOR_MAPS):
        return f"{device.target.name} has no group MMA"
    if problem.a.dtype not in (cl.f16, cl.bf16) or problem.accumulator is not cl.f32:
        return "it takes f16 or bf16, and accumulates in f32"
    if len(problem.batch_shape) > _MOST_BATCH_AXES:
        return f"it takes at most {_MOST_BATCH_AXES} batch axes"
    columns, cluster_dim = tiling or _tiling(problem, device)
    a, b = BoxLoader.of(problem.a, 128), BoxLoader.of(problem.b, columns, cluster_dim)
    for loader in (a, b):
        if obstacle := loader.boxes.obstacle(loader.boxes.tensor):
            return obstacle
    epilogue = Epilogue.of(problem)
    writer: Any = BoxWriter.of(problem.out, epilogue)
    if writer.boxes.obstacle(writer.boxes.tensor):
        writer = ElementWriter(problem.out, epilogue)
    free_bytes = device.target.max_shared_bytes - _BARRIER_BYTES - writer.shared_bytes(2)
    stages = min(free_bytes // (a.stage_bytes + b.stage_bytes), _MOST_STAGES)
    pipeline = pipelines.SpecialisedPipeline(a, b, problem.sizes[2], stages)
    schedule = Schedule.of(problem, (128, columns), cluster_dim)
    cube_count = cluster_dim * min(schedule.count, device.multiprocessors // cluster_dim)
    cube_dim = (1 + pipeline.consumers) * hw.GROUP_DIM
    return Plan(cube_count, cube_dim, cluster_dim, (schedule, pipeline, writer))


def _tiling(problem: Problem, device: cl.Device) -> tuple[int, int]:
    def waves(columns: int, cluster_dim: int = 1) -> int:
        tiles = Schedule.of(problem, (128, columns), cluster_dim).count
        return math.ceil(tiles / (device.multiprocessors // cluster_dim))

    # A tile takes time for its columns, and a narrow one also waits for its rows of A.
    columns = min((256, 128, 64), key=lambda columns: waves(columns) * (columns + 48))
    # Sharing B saves power, which repays the start of a cluster only in a long run.
    shares_b = columns == 256 and _LONG_RUN_WAVES <= waves(columns, 2) == waves(columns)
    return columns, 2 if shares_b else 1


def packed_panels(problem: Problem) -> Plan | str:
    device, size = problem.out.device, problem.accumulator.itemsize
    target, (m, n, _) = device.target, problem.sizes
    if not target.vector_registers:
        return f"the planes of {target.name} are not vector registers"
    # Each row of a tile is two registers. A quarter of all are left for the operands.
    rows, columns = target.vector_registers * 3 // 8, 2 * target.vector_bytes // size
    largest = (_BLOCK_ROWS // rows, _BLOCK_ROW_BYTES // (size * columns), _BLOCK_DEPTH)
    panels = [math.ceil(m / rows), math.ceil(n / columns)]
    blocks = [math.ceil(count / most) for count, most in zip(panels, largest, strict=False)]

    def block_shape() -> tuple[int, int]:
        return math.ceil(panels[0] / blocks[0]) * rows, math.ceil(panels[1] / blocks[1]) * columns

    # Smaller blocks pack more often, so cut them only until every thread has an equal share.
    while max(block_shape()) > _LEAST_BLOCK_SIDE:
        count = math.prod(problem.batch_shape) * math.prod(blocks)
        if -count % device.multiprocessors <= count // 16:
            break
        blocks[block_shape()[1] > block_shape()[0]] += 1
    a, b = PanelLoader.of(problem.a, rows), PanelLoader.of(problem.b, columns)
    pipeline = pipelines.PackedPipeline(a, b, problem.sizes, largest, problem.accumulator)
    schedule = BlockSchedule.of(problem, block_shape())
    writer = ElementWriter(problem.out, Epilogue.of(problem))
    return Plan(min(schedule.count, 2**20), columns, 1, (schedule, pipeline, writer))


ALGORITHMS: dict[str, Callable[[Problem], Plan | str]] = {  # the fastest first
    "group_mma": group_mma,
    "packed_panels": packed_panels,
    "fragments": fragments,
    "register_tiles": register_tiles,
}


def choose(problem: Problem, name: str | None) -> Plan:
    if name is None:
        plans = (algorithm(problem) for algorithm in ALGORITHMS.values())
        return next(plan for plan in plans if isinstance(plan, Plan))
    plan = ALGORITHMS[name](problem)
    if isinstance(plan, str):
        raise cl.ArgumentError(f"argument `algorithm`: {name!r} cannot take this problem: {plan}")
    return plan
