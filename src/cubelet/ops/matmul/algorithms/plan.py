"""How a problem is solved: plain data, which can be printed, compared and kept."""

from __future__ import annotations

from typing import NamedTuple

from cubelet.ops.axes import pieces
from cubelet.ops.matmul.algorithms.settings import Algorithm
from cubelet.ops.matmul.designs import Design
from cubelet.ops.matmul.streaming import Streaming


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
    cluster_columns: int = 1
    cluster_k: int = 1

    @property
    def cluster_shape(self) -> tuple[int, int]:
        """Its cubes along M and N."""
        return self.cluster // self.cluster_columns, self.cluster_columns

    def slices(self, most: int, k: int) -> int:
        """Slices are equal numbers of whole stages, but for the last, and none is empty."""
        stages = max(pieces(k, self.tile[2]), 1)
        return int(pieces(stages, pieces(stages, most)))


class Plan(NamedTuple):
    algorithm: Algorithm  # as a caller would ask for it
    variant: Variant
    most_slices: int
    most_cubes: int
    is_transposed: bool  # it computes the transpose of the result
    takes_boxes: bool  # so it takes the task that is padded for the copy engine, if there is one
    design: Design
    streaming: Streaming | None = None
    respaces: tuple[bool, bool] = (False, False)  # A and B are first copied to a better pitch

    def slices(self, k: int) -> int:
        return self.variant.slices(self.most_slices, k)
