"""Hands a tile's elements out to the units, for unit code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cubelet.ir import opcodes as op
from cubelet.lang import tracing
from cubelet.lang.functions import Const
from cubelet.lang.memory import local
from cubelet.lang.sequences import DeviceSequence
from cubelet.lang.tensors import Tensor, unravelled
from cubelet.lang.tiles import recording
from cubelet.lang.topology import CUBE_DIM, UNIT_POS

if TYPE_CHECKING:
    from cubelet.lang.tiles.tile import Tile


@dataclass(frozen=True, eq=False)
class Elements(DeviceSequence):
    """Units take the elements in turn, in row-major order."""

    share: Tensor
    shape: Const[tuple[int, ...]]
    count: Any

    def length(self) -> Any:
        return self.count

    def item(self, position: Any) -> Any:
        return *unravelled(position * CUBE_DIM + UNIT_POS, self.shape), self.share[position]


def elements(tile: Tile) -> Elements:
    tracing.require_units("a tile's elements()")
    rounds, rest = divmod(tile.size, int(CUBE_DIM))
    share = local(rounds + bool(rest), tile.dtype)
    recording.emit(op.TILE_SHARE, tile.ir, buffers=[share.buffer])
    return Elements(share, tile.shape, rounds + (rest > UNIT_POS) if rest else rounds)
