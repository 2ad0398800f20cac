"""Each plane passes its sums through shared memory, so that they are stored in whole rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.lang import tracing
from cubelet.lang.functions import Const, func
from cubelet.lang.hardware.copies import TensorMap, commit_stores, fence_async, wait_stores
from cubelet.lang.hardware.shared_tiles import LINE_BYTES, PLANE_ROWS, SharedLayout, SharedTile
from cubelet.lang.memory import sync_plane
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import PLANE_DIM, UNIT_POS_PLANE
from cubelet.lang.values import DType

Destination: TypeAlias = TensorMap | Tensor | Callable[[tuple[Any, ...], Any], None]


class BoxWriter:
    """Boxes of 16 rows by `swizzle_bytes`, for each of `planes`. `next_box` is 0 or 1."""

    BUFFERS = 2  # a plane fills one box while its other is being stored

    def __init__(self, dtype: DType, planes: int, swizzle_bytes: int = 128) -> None:
        self.boxes = self.box_layout(dtype, swizzle_bytes).allocate(planes, self.BUFFERS)
        self.next_box: Any = 0

    @staticmethod
    def box_layout(dtype: DType, swizzle_bytes: int = 128) -> SharedLayout:
        """Its `box` and `swizzle_bytes` are those that a destination's tensor map needs."""
        columns = swizzle_bytes // dtype.itemsize
        return SharedLayout(PLANE_ROWS, columns, dtype, swizzle_bytes=swizzle_bytes)

    def write(
        self, plane: Any, values: Sequence[Any], destination: Destination, corner: Sequence[Any]
    ) -> None:
        """Fills a box and stores it."""
        self.store(self.fill(plane, values), destination, corner)

    @func
    def fill(self, plane: Any, values: Sequence[Any]) -> SharedTile:
        """Plane number `plane` puts `values`, in an accumulator's order, into its next box."""
        _check_values(self.boxes.layout, values)
        box = self.boxes[plane][self.next_box]
        self.next_box ^= 1
        if _has_maps() and UNIT_POS_PLANE == 0:
            wait_stores(self.BUFFERS - 1)
        sync_plane()
        box.store_sums(values)
        return box

    @func
    def store(
        self,
        box: SharedTile,
        destination: Destination,
        corner: Sequence[Any],
        adds: Const[bool] = False,
    ) -> None:
        """Stores the box that was just filled. A map or a tensor drops what is past its edges.

        A function is called for each line of 16 bytes, with its index, whose last entry counts
        lines, and with the line. Only a map `adds`.
        """
        _check_destination(box.layout, destination, corner, adds)
        if isinstance(destination, TensorMap):
            fence_async()
        sync_plane()
        if isinstance(destination, Tensor):
            *batch, top, left = corner
            _store_elements(box, destination[(*batch, slice(top, None), slice(left, None))])
        elif not isinstance(destination, TensorMap):
            _store_lines(box, destination, corner)
        if _has_maps() and UNIT_POS_PLANE == 0:
            if isinstance(destination, TensorMap):
                destination.store(box.box(), corner, adds=adds)
            commit_stores()  # a batch for each box, so that a wait counts buffers

    @func
    def finish(self) -> None:
        """Each plane that has written calls this, before the kernel ends."""
        if _has_maps() and UNIT_POS_PLANE == 0:
            wait_stores()


def _check_values(layout: SharedLayout, values: Sequence[Any]) -> None:
    if len(values) != layout.depth // 2:
        raise CompileError(f"a box is {layout.depth // 2} values for each unit, not {len(values)}")


def _check_destination(
    layout: SharedLayout, destination: Any, corner: Sequence[Any], adds: bool
) -> None:
    if isinstance(destination, TensorMap):
        sides = tuple(side for side in destination.box if side > 1)
        if (sides, destination.swizzle_bytes) != (layout.box, layout.swizzle_bytes):
            wanted = f"a box of {layout.box} and swizzle_bytes={layout.swizzle_bytes}"
            raise CompileError(f"this writer takes a map with {wanted}")
    elif adds:
        raise CompileError("a writer adds only through a tensor map")
    elif isinstance(destination, Tensor) and not 2 <= len(corner) == destination.ndim:
        raise CompileError(f"{len(corner)} coordinates are no corner of a box in {destination!r}")


def _has_maps() -> bool:
    return tracing.current().target.supports(ir.Feature.TENSOR_MAPS)


@func
def _store_elements(box: SharedTile, matrix: Tensor) -> None:
    across = min(box.layout.depth, int(PLANE_DIM))
    level, along = divmod(UNIT_POS_PLANE, across) if across < PLANE_DIM else (0, UNIT_POS_PLANE)
    firsts = [*range(0, PLANE_ROWS, int(PLANE_DIM) // across)]
    for column in [first + along for first in range(0, box.layout.depth, across)]:
        values = [box.at((level, column), (first, 0))[()] for first in firsts]
        for first, value in zip(firsts, values, strict=True):
            if (first + level < matrix.shape[0]) & (column < matrix.shape[1]):
                matrix[first + level, column] = value


def _store_lines(box: SharedTile, store: Callable[..., None], corner: Sequence[Any]) -> None:
    (*batch, top, left), width = corner, LINE_BYTES // box.layout.dtype.itemsize
    level, along = divmod(UNIT_POS_PLANE, across := box.layout.depth // width)
    rows = [first + level for first in range(0, PLANE_ROWS, PLANE_DIM // across)]
    for row, values in [(row, box.line(width, (row, along))[()]) for row in rows]:
        store((*batch, top + row, left // width + along), values)
