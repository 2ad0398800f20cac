"""The limits of every algorithm whose ring of stages the copy engine (TMA) fills for group MMA."""

from __future__ import annotations

from abc import abstractmethod

import cubelet as cl
from cubelet.ops.matmul.algorithms.family import Family, shared_memory_flaw
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.loaders.boxes import MOST_AXES
from cubelet.ops.matmul.problem import Problem

hw = cl.hardware

_MOST_BATCH_AXES = MOST_AXES - 2
_MOST_STAGES = 16
_BARRIER_BYTES = 1024


class BoxedFamily(Family):
    """Its cubes are persistent. `other_bytes` are the shared memory that is not the ring's."""

    takes_boxes = can_stream = True

    @abstractmethod
    def stage_bytes(self, problem: Problem, variant: Variant) -> int: ...

    def most_cubes(self, problem: Problem) -> int:
        return problem.machine.multiprocessors

    def obstacle(self, problem: Problem) -> str | None:
        if not problem.target.supports(hw.Feature.GROUP_MMA, hw.Feature.TENSOR_MAPS):
            return f"{problem.target.name} has no group MMA"
        if len(problem.batch_shape) > _MOST_BATCH_AXES:
            return f"it takes at most {_MOST_BATCH_AXES} batch axes"
        if not all(0 < size < 2**31 - 2**10 for size in problem.sizes + problem.batch_shape):
            return "a tensor map's axes are from 1 to 2**31 - 1025 long"
        return None

    def ring_flaw(self, problem: Problem, variant: Variant, other_bytes: int = 0) -> str | None:
        if not 2 <= (stages := variant.stages or 2) <= _MOST_STAGES:
            return f"it takes 2 to {_MOST_STAGES} stages"
        ring_bytes = _BARRIER_BYTES + stages * self.stage_bytes(problem, variant)
        return shared_memory_flaw(problem, ring_bytes + other_bytes)

    def fitting_stages(self, problem: Problem, variant: Variant, other_bytes: int = 0) -> int:
        free_bytes = problem.target.max_shared_bytes - _BARRIER_BYTES - other_bytes
        return min(free_bytes // self.stage_bytes(problem, variant), _MOST_STAGES)
