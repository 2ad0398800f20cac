"""A ring of stages in shared memory, which a producer fills while consumers empty it."""

from __future__ import annotations

from typing import Any

from cubelet.lang import tracing
from cubelet.lang.dtypes import i32
from cubelet.lang.functions import compile_time_int, func
from cubelet.lang.hardware.barriers import TransactionBarrier, transaction_barriers
from cubelet.lang.hardware.shared_tiles import SharedLayout, SharedTile
from cubelet.lang.topology import CLUSTER_DIM, UNIT_POS_PLANE
from cubelet.lang.values import DType


class Ring:
    """Each stage has a tile for each of the `layouts`, and two barriers (`mbarrier`).

    `full` counts what has been loaded, and `empty` the planes that are done. Every unit keeps its
    own position, `stage` and `parity`. Unless `is_private`, a cluster's cubes fill each other's.
    """

    def __init__(self, stages: int, *layouts: SharedLayout, is_private: bool = False) -> None:
        stages = compile_time_int(stages, "a ring's stages", 1)
        self.operands = tuple(layout.allocate(stages) for layout in layouts)
        self.full, self.empty = transaction_barriers(stages), transaction_barriers(stages)
        self._cubes = 1 if is_private else int(CLUSTER_DIM)
        self.stage: Any = 0
        self.parity: Any = 0

    @property
    def tiles(self) -> tuple[SharedTile, ...]:
        """Those of the current stage."""
        return tuple(operand[self.stage] for operand in self.operands)

    def init(self, planes: int, *, arrivals: int = 1, stage: Any = None) -> None:
        """One unit sets up all stages, or just `stage`, before `fence_barrier_init` and a sync.

        A stage is full after `arrivals`, and empty once `planes` of each cube have released it.
        """
        for number in range(len(self.full)) if stage is None else [stage]:
            self.full[number].init(arrivals)
            self.empty[number].init(planes * self._cubes)

    def acquire(self, expect_bytes: Any = None) -> TransactionBarrier:
        """The producer waits until the stage is empty, and gets its `full` barrier.

        Announcing bytes counts as an arrival. Otherwise it arrives itself, once it has written.
        """
        full = self.full[self.stage]
        self.empty[self.stage].wait(self.parity ^ 1)
        if expect_bytes is not None:
            full.arrive(expect_bytes=expect_bytes)
        return full

    def wait(self) -> None:
        """A consumer waits until the stage is full."""
        self.full[self.stage].wait(self.parity)

    @func
    def release(self, stage: Any = None) -> None:
        """Tells the cluster's producers that this plane has finished with this stage, or that."""
        stage = self.stage if stage is None else stage
        if self._cubes == 1:
            if UNIT_POS_PLANE == 0:
                self.empty[stage].arrive()
        elif self._cubes > UNIT_POS_PLANE:
            self.empty[stage].arrive_at(UNIT_POS_PLANE)

    @func
    def advance(self) -> None:
        self.stage += 1
        if self.stage == len(self.full):
            self.stage, self.parity = 0, self.parity ^ 1

    def skip(self, count: Any) -> None:
        """Advances past stages that other consumers take."""
        index = DType.of(tracing.current().index_type)
        laps, stage = divmod(index(self.stage) + count, len(self.full))
        self.stage, self.parity = i32(stage), self.parity ^ i32(laps % 2)
