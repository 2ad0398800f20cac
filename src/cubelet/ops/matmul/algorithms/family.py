"""What every algorithm answers. It sees only a problem, so it can launch and allocate nothing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

from cubelet.ops.matmul.algorithms.costs import LayoutPenalty, Speeds
from cubelet.ops.matmul.algorithms.plan import Variant
from cubelet.ops.matmul.designs import Design
from cubelet.ops.matmul.problem import Problem


class Family(ABC):
    """One named algorithm, in all its variants."""

    settings: tuple[str, ...]  # that it takes
    takes_boxes = False  # which the copy engine moves
    can_stream = False  # its cubes take any stretch of K, and hand their sums on

    @abstractmethod
    def obstacle(self, problem: Problem) -> str | None:
        """Why no variant can take the problem."""

    @abstractmethod
    def variants(self, problem: Problem) -> Iterable[Variant]:
        """Those worth trying. They may have flaws."""

    @abstractmethod
    def flaw(self, problem: Problem, variant: Variant) -> str | None:
        """Why this variant cannot take a problem that has no obstacle, whatever its lengths."""

    @abstractmethod
    def speeds(self, problem: Problem, variant: Variant) -> Speeds:
        """Whatever the problem's lengths, and with operands that lie as the variant likes."""

    def layout_penalty(self, problem: Problem) -> LayoutPenalty:
        """What it pays for operands that lie otherwise."""
        return LayoutPenalty()

    @abstractmethod
    def design(self, problem: Problem, variant: Variant) -> Design:
        """It imports the design's module, so a program loads only the parts that it runs."""

    def transposes(self, problem: Problem) -> bool:
        """Whether the transposed problem suits it better."""
        return False

    def is_contender(self, problem: Problem) -> bool:
        """Whether the heuristic should weigh it."""
        return True

    def most_cubes(self, problem: Problem) -> int:
        return 2**20


def shared_memory_flaw(problem: Problem, shared_bytes: int) -> str | None:
    if shared_bytes <= (most := problem.target.max_shared_bytes):
        return None
    return f"it needs {shared_bytes} bytes of shared memory, and {problem.target.name} has {most}"
