"""Writers store a tile's results, and drop those past the edges."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.loaders import BOX_SIDE, SWIZZLE_BYTES
from cubelet.ops.matmul.schedule import Place
from cubelet.ops.matmul.tiles import GroupTile

hw = cl.hardware


@dataclass(frozen=True)
class ElementWriter:
    """Each unit stores its own results, so it takes any tile, type and strides."""

    out: Any
    epilogue: Epilogue

    def shared_bytes(self, groups: int) -> int:
        return 0

    def start(self, groups: int) -> ElementWriter:
        return self

    def prefetch(self, tile: Any, place: Place) -> None:
        for row, column, _ in tile.sums():
            self.out.prefetch((*place.batch, place.row + row, place.column + column))

    @cl.func
    def write(self, tile: Any, place: Place) -> None:
        out = self.out[(*place.batch, slice(place.row, None), slice(place.column, None))]
        tile.for_each_sum(partial(self._write_one, out, place))

    @cl.func
    def _write_one(self, out: cl.Tensor, place: Place, row: Any, column: Any, total: Any) -> None:
        if (row < out.shape[0]) & (column < out.shape[1]):
            out[row, column] = self.epilogue(place, row, column, total)

    def finish(self) -> None:
        pass


@dataclass(frozen=True)
class BoxWriter:
    """Groups pass 16-bit results through shared memory to the copy engine, a box at a time."""

    boxes: hw.TensorMap
    batch_axes: cl.Const[tuple[int, ...]]
    epilogue: Epilogue

    @classmethod
    def of(cls, out: cl.Array, epilogue: Epilogue) -> BoxWriter:
        stored, axes = operands.without_repeats(out, out.ndim - 2)
        box = (*[1] * len(axes), BOX_SIDE, BOX_SIDE)
        return cls(hw.TensorMap(stored, box, SWIZZLE_BYTES), axes, epilogue)

    def shared_bytes(self, groups: int) -> int:
        return groups * 2 * BOX_SIDE * SWIZZLE_BYTES

    def start(self, groups: int) -> _BoxWriting:
        return _BoxWriting(self, cl.shared((groups, 2, BOX_SIDE, BOX_SIDE), self.boxes.dtype))


@dataclass
class _BoxWriting:
    writer: BoxWriter
    buffers: cl.Tensor  # two for each group: it fills one while the other is being stored
    turn: Any = 0

    @cl.func
    def write(self, tile: GroupTile, place: Place) -> None:
        writer, per_box = self.writer, BOX_SIDE // 2
        group_barrier = hw.NamedBarrier(1 + tile.group, hw.GROUP_DIM)
        plane, lane = divmod(cl.UNIT_POS % hw.GROUP_DIM, cl.PLANE_DIM)
        row = 16 * plane + lane % 16
        for box in cl.unroll(range(tile.accumulator.columns // BOX_SIDE)):
            sums = tile.sums(range(box * per_box, (box + 1) * per_box))
            values = [writer.epilogue(place, *entry) for entry in sums]
            buffer = self.buffers[tile.group, self.turn]
            self.turn ^= 1
            if _is_leader():
                hw.wait_stores(1)
            group_barrier.sync()
            for block in cl.unroll(range(BOX_SIDE // 16)):  # 16x16 for each plane
                column = hw.swizzle(row, 16 * block + 8 * (lane // 16), buffer.dtype)
                hw.store_matrices(buffer[row, column, ...], values[8 * block : 8 * block + 8])
            hw.fence_async()
            group_barrier.sync()
            if _is_leader():
                corner = place.row + tile.group * tile.ROWS, place.column + box * BOX_SIDE
                writer.boxes.store(
                    buffer, (*[place.batch[axis] for axis in writer.batch_axes], *corner)
                )
                hw.commit_stores()

    @cl.func
    def finish(self) -> None:
        if _is_leader():
            hw.wait_stores()


def _is_leader() -> Any:
    return cl.UNIT_POS % hw.GROUP_DIM == 0
