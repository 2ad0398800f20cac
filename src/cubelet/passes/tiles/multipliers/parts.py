"""What a way of multiplying supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from cubelet import ir
from cubelet.ir.layouts import Layout
from cubelet.lang.tensors import Tensor
from cubelet.passes.tiles.shares import Share
from cubelet.passes.tiles.team import Team


class Product(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    columns: int
    depth: int
    operands: tuple[ir.ScalarType, ir.ScalarType]
    sums: ir.ScalarType
    are_k_major: tuple[bool, bool]  # where the operands come from

    @property
    def types(self) -> tuple[ir.ScalarType, ...]:
        return *self.operands, self.sums


class StageForm(Protocol):
    """How an operand lies in shared memory. It is plain data, and its axes are the tile's own."""

    @property
    def shape(self) -> tuple[int, ...]:
        """What it has beyond the tile's own shape holds zeros."""

    @property
    def contiguous_axis(self) -> int: ...

    @property
    def element(self) -> ir.ScalarType: ...

    @property
    def bytes(self) -> int: ...

    def stored(self, is_transposed: bool) -> StageForm:
        """The form of the tile whose transpose this may be. It is equal for all that lie alike."""

    def allocate(self, stages: int) -> Stage:
        """An array of stages."""


class Stage(Protocol):
    @property
    def form(self) -> StageForm: ...

    @property
    def buffer(self) -> ir.Buffer: ...

    def __getitem__(self, number: Any) -> Stage: ...

    def viewed(self, form: Any) -> Stage:
        """As a form that is `stored` in this one."""

    def element(self, coordinates: Sequence[Any], width: int = 1) -> Tensor:
        """A view of one element, or of an aligned line along the contiguous axis."""

    def publish(self) -> None:
        """What a unit that has written to it does before the barrier."""


class Multiplier(ABC):
    """A product is `begin`, `multiply` and `finish`."""

    product: Product
    layout: Layout  # of the sums
    depth_step = 1  # the least K that it multiplies
    left_layout: Layout | None = None  # in which it takes A from registers
    own_bytes = 0  # of shared memory
    can_postpone = False  # whether `begin` and `finish` may stand outside a loop that only adds

    @abstractmethod
    def form(self, operand: int, depth: int) -> StageForm: ...

    def begin(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def multiply(self, team: Team, a: Any, b: Any, sums: Share | None, result: Share) -> None:
        """Starts `result = sums + a @ b`, on stages of its own forms. A may be a share."""

    def finish(self, team: Team, result: Share) -> None:  # noqa: B027
        pass
