"""What each level asks of the parts that it can be given.

`Any` stands here for a kernel's run-time value, which may also be a plain number.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import cubelet as cl
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.sums import Tile

if TYPE_CHECKING:
    from cubelet.ops.matmul.tiles.groups import GroupTile

hw = cl.hardware

_Writer_contra = TypeVar("_Writer_contra", contravariant=True)


class Scheduler(Protocol):
    """Numbers the tiles from `first` up to `count`, and deals them out to cubes."""

    @property
    def first(self) -> int: ...

    @property
    def count(self) -> int: ...

    @property
    def tile_shape(self) -> tuple[int, int]: ...

    def numbers(self) -> Iterable[Any]: ...

    def place(self, number: Any) -> TilePlace: ...


class Pipeline(Protocol[_Writer_contra]):
    def run(self, schedule: Scheduler, writer: _Writer_contra) -> None: ...


class StagedTile(Tile, Protocol):
    """A unit's sums, to which it adds a stage at a time."""

    def multiply(self, a_stage: hw.SharedTile, b_stage: hw.SharedTile) -> None: ...


class Tiling(Protocol):
    """How a cube's units share a tile, and the stages that they read. It is compile-time data."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def widest_line(self) -> int: ...

    @property
    def scratch_bytes(self) -> int: ...

    def layout(self, operand: int, is_k_major: bool, target: cl.Target) -> hw.SharedLayout: ...

    def cube_dim(self, plane_dim: int) -> int: ...

    def tile(self) -> StagedTile: ...

    def __hash__(self) -> int: ...


class GroupWriting(Protocol):
    """The part of a `Writer` that consumer groups use, for their own kind of tile."""

    def with_first_terms(self, tile: GroupTile, place: TilePlace) -> GroupWriting: ...

    def write(self, tile: GroupTile, place: TilePlace) -> None: ...

    def resume(self) -> None:
        """Goes on with the last tile's results, while a stage of the next is being multiplied."""

    def finish(self) -> None: ...


class GroupWriter(Protocol):
    """What a pipeline with consumer groups takes. Every `Writer` is one."""

    def start(self, groups: int) -> GroupWriting: ...


class Parts(NamedTuple):
    """The arguments of the kernel."""

    schedule: Scheduler
    pipeline: Pipeline[Any]  # for the kind of writer that it comes with
    writer: GroupWriter
