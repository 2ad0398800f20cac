"""What every algorithm answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from cubelet.ops.matmul.algorithms.costs import Speeds
from cubelet.ops.matmul.problem import Problem
from cubelet.ops.matmul.schedule import ListSchedule, Schedule


class Variant(NamedTuple):
    """An `Algorithm`'s settings, with all that its family takes filled in."""

    tile: tuple[int, ...]
    planes: tuple[int, ...] = ()
    units: tuple[int, ...] = ()
    stages: int = 0  # 0 stands for as many as are useful and fit
    cluster: int = 1
    loader: str = "cyclic"
    reuse: str = "b"
    order: str = "bands"


class Plan(NamedTuple):
    schedule: Any
    pipeline: Any
    writer: Any
    cube_dim: int
    most_cubes: int = 2**20


class Family(ABC):
    """One named algorithm, in all its variants."""

    settings: tuple[str, ...]  # that it takes

    @abstractmethod
    def obstacle(self, problem: Problem) -> str | None:
        """Why no variant can take the problem."""

    @abstractmethod
    def variants(self, problem: Problem) -> Iterable[Variant]:
        """Those worth trying. They may have flaws."""

    @abstractmethod
    def flaw(self, problem: Problem, variant: Variant) -> str | None:
        """Why this variant cannot take a problem that has no obstacle."""

    @abstractmethod
    def speeds(self, problem: Problem, variant: Variant) -> Speeds: ...

    @abstractmethod
    def plan(self, problem: Problem, variant: Variant) -> Plan:
        """It may launch kernels that repack the operands."""

    def oriented(self, problem: Problem) -> Problem:
        """The problem or its transpose, whichever suits."""
        return problem

    def is_contender(self, problem: Problem) -> bool:
        """Whether the heuristic should weigh it."""
        return True


def schedule_of(problem: Problem, variant: Variant) -> Schedule | ListSchedule:
    shape = variant.tile[0], variant.tile[1]
    if problem.is_listed:
        return ListSchedule.of(problem, shape, variant.order)
    return Schedule.of(problem, shape, variant.order, variant.cluster)


def shortfall(problem: Problem, shared_bytes: int) -> str | None:
    if shared_bytes <= (most := problem.target.max_shared_bytes):
        return None
    return f"it needs {shared_bytes} bytes of shared memory, and {problem.target.name} has {most}"
