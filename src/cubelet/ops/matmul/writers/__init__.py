"""Writers pass a tile's sums through the epilogue, store them, and drop those past the edges."""

from __future__ import annotations

from abc import ABC, abstractmethod

from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.tiles.sums import Tile, TileInRegisters


class Writer(ABC):
    @abstractmethod
    def write(self, tile: Tile, place: TilePlace) -> None: ...

    def start(self, groups: int) -> Writer:
        """What writes for so many consumer groups. The whole cube calls this, before a barrier."""
        return self

    def prefetch(self, tile: TileInRegisters, place: TilePlace) -> None:
        """Hints that the tile's results will be stored soon."""
        return

    def with_first_terms(self, tile: Tile, place: TilePlace) -> Writer:
        """A writer that has begun to read the epilogue's terms, while the last MMAs still run."""
        return self

    def resume(self) -> None:
        return

    def finish(self) -> None:
        return
