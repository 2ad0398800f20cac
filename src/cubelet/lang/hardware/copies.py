"""Moving tiles: between global and shared memory, and out of registers as 8x8 matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from cubelet import ir
from cubelet.errors import ArgumentError, CompileError
from cubelet.ir import opcodes as op
from cubelet.lang import arithmetic, tracing
from cubelet.lang.dtypes import bool_, f32, i32
from cubelet.lang.functions import compile_time_int
from cubelet.lang.hardware.barriers import TransactionBarrier
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import DType

_MOST_WALK_STRIDE = 8


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A kernel argument through which the copy engine moves boxes of `tensor`.

    The tensor's last axis has unit stride; its address and other strides are multiples of 16
    bytes. A box lies in shared memory row-major, swizzled if `swizzle_bytes` is 32, 64 or 128.
    Loads round f32 values that are viewed as tf32.

    With a `walk`, the tensor is (images, *spatial axes, channels), and a box is (pixels, channels):
    the pixels that the walk meets next, row by row and image by image. Such a map only loads.
    """

    tensor: Any
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    walk: ir.PixelWalk | None = None

    ADDED_TYPES: ClassVar = f32, i32

    def __post_init__(self) -> None:
        if self.swizzle_bytes not in (0, 32, 64, 128):
            raise ArgumentError(f"swizzle_bytes must be 0, 32, 64 or 128, not {self.swizzle_bytes}")
        if not 1 <= len(self.box) <= 5 or min(self.box) < 1 or max(self.box) > 256:
            raise ArgumentError(f"a box has 1 to 5 sides, each from 1 to 256, not {self.box}")
        if self.walk is not None and (len(self.box) != 2 or len(set(map(len, self.walk))) > 1):
            raise ArgumentError(
                "a walk takes a box of (pixels, channels), and has entries for each spatial axis"
            )

    @property
    def ndim(self) -> int:
        return len(self.box) if self.walk is None else len(self.walk.strides) + 2

    def obstacle(self, array: Any) -> str | None:
        """Why the copy engine cannot move such boxes of a `cl.Array`, if it cannot."""
        shape, strides, size = array.shape, array.strides, array.dtype.itemsize
        row_bytes = self.box[-1] * size
        if len(shape) != self.ndim:
            return f"a box of {self.ndim} sides does not fit a tensor of {len(shape)} axes"
        if 0 in shape or max(shape) >= 2**31:
            return f"a tensor map's axes are from 1 to 2**31 - 1 long, not {shape}"
        if row_bytes % 16 or row_bytes != (self.swizzle_bytes or row_bytes):
            return f"a box's rows are swizzle_bytes or else a multiple of 16 bytes, not {row_bytes}"
        if strides[-1] != 1 and shape[-1] > 1:
            return f"a tensor map's last axis must have stride 1, not {strides[-1]}"
        is_misplaced = array.address % 16
        for axis, stride in enumerate(strides[:-1]):
            if shape[axis] > 1 and (stride * size % 16 or not 0 < stride * size < 2**40):
                is_misplaced = True
        if is_misplaced:
            return "a tensor map's address and other strides must be positive multiples of 16 bytes"
        return self.walk and self._walk_obstacle(self.walk, shape[1:-1])

    def _walk_obstacle(self, walk: ir.PixelWalk, extents: tuple[int, ...]) -> str | None:
        if not 1 <= len(extents) <= 3:
            return f"a walk takes 1 to 3 spatial axes, not {len(extents)}"
        if not all(1 <= stride <= _MOST_WALK_STRIDE for stride in walk.strides):
            return f"a walk's strides are from 1 to {_MOST_WALK_STRIDE}, not {walk.strides}"
        reach = walk.most_offset // 2
        if not all(-reach - 1 <= corner <= reach for corner in walk.lower + walk.upper):
            return f"the corners of this walk are from {-reach - 1} to {reach}, not {walk[:2]}"
        if any(low >= n + high for low, high, n in zip(*walk[:2], extents, strict=True)):
            return f"a walk with the corners {walk[:2]} meets no pixel of {extents}"
        return None

    @property
    def dtype(self) -> DType:
        return DType.of(self._param.element)

    def load(
        self,
        destination: Tensor,
        corner: Sequence[Any],
        barrier: TransactionBarrier,
        *,
        offsets: Sequence[Any] = (),
        multicast: Any = False,
        evict_first: Any = False,
    ) -> None:
        """Starts to copy the box at `corner`, with zeros past the edges; `barrier` gets its bytes.

        A walk starts at `corner`, and reads each pixel at its position plus `offsets`.
        With `multicast`, every cube of the cluster gets the box and the bytes; or if it is an
        integer, those whose bits it has. With `evict_first`, what is read soon leaves the cache.
        """
        if len(offsets) != (count := self.ndim - 2 if self.walk else 0):
            raise CompileError(f"this map takes {count} offsets, not {len(offsets)}")
        cluster_dim = tracing.in_kernel().cluster_dim
        extras = {}
        if multicast is not False and cluster_dim > 1:
            extras["cubes"] = i32((1 << cluster_dim) - 1 if multicast is True else multicast).ir
        if evict_first is not False:
            extras["evict_first"] = i32(bool_(evict_first)).ir
        addresses = self._address(destination), barrier.address.ir
        place = *self._corner(corner), *(i32(offset).ir for offset in offsets)
        operands = *addresses, *place, *extras.values()
        tracing.emit(op.BOX_LOAD, *operands, source=self._param, extras=tuple(extras))

    def store(self, source: Tensor, corner: Sequence[Any], *, adds: bool = False) -> None:
        """Starts to copy a box to `corner`, dropping what is past the edges.

        Rows are cut only at multiples of 16 bytes, so the tensor's must have such a length.
        With `adds`, each element is added to the tensor's, as by a relaxed atomic.
        """
        if self.walk:
            raise CompileError("a map with a walk only loads")
        if adds and self.dtype not in self.ADDED_TYPES:
            names = ", ".join(dtype.name for dtype in self.ADDED_TYPES)
            raise CompileError(f"a tensor map adds {names}, and not {self.dtype.name}")
        place = self._address(source), *self._corner(corner)
        tracing.emit(op.BOX_STORE, *place, destination=self._param, adds=bool(adds))

    def prefetch(self) -> None:
        """Warms the copy engine's cache with this map."""
        tracing.emit(op.PREFETCH_MAP, source=self._param)

    @property
    def _param(self) -> ir.TensorMap:
        if not isinstance(self.tensor, ir.TensorMap):
            raise CompileError("make a TensorMap on the host, and pass it to the kernel")
        return self.tensor

    def _corner(self, corner: Sequence[Any]) -> list[ir.Value]:
        if len(corner) != self.ndim:
            raise CompileError(f"this map takes {self.ndim} coordinates, not {len(corner)}")
        return [i32(coordinate).ir for coordinate in corner]

    def _address(self, tile: Tensor) -> ir.Value:
        if tile.dtype is not self.dtype:
            raise CompileError(f"{tile!r} cannot hold a box of {self.dtype.name}")
        alignment = max(8 * self.swizzle_bytes, 128)  # the swizzle repeats every eight rows
        tile.buffer.alignment = max(tile.buffer.alignment, alignment)
        return tile.address.ir


def commit_stores() -> None:
    """Closes this unit's batch of box stores."""
    tracing.emit(op.BOX_COMMIT)


def wait_stores(pending: int = 0) -> None:
    """Waits until all but this unit's newest `pending` batches have read their shared memory."""
    tracing.emit(op.BOX_WAIT, pending=compile_time_int(pending, "pending"))


def fence_async() -> None:
    """Orders this unit's accesses to shared memory before the copy engine's and group MMA's."""
    tracing.emit(op.FENCE_ASYNC)


def copy_async(
    destination: Tensor, to: Any, source: Tensor, index: Any, *, where: Any = None
) -> None:
    """Starts `destination[to] = source.get(index)`, from global memory to shared.

    With `where`, it copies `source[index] if where else 0`, so an unchecked kernel tests no bounds.
    It is asynchronous for an aligned element or line of 4, 8 or 16 bytes, on a target with
    `ASYNC_COPIES`. Any other copy is made at once.
    """
    spaces = destination.buffer.space, source.buffer.space
    if spaces != (ir.Space.SHARED, ir.Space.GLOBAL):
        raise CompileError("copy_async copies from global memory to shared memory")
    if (destination.dtype, destination.line_width) != (source.dtype, source.line_width):
        raise CompileError(f"{destination!r} cannot take a copy from {source!r}")
    targets = destination._element(to, is_checked=True)._runs()
    element = source._element(index, is_checked=False)
    if where is not None and tracing.current().is_checked:
        is_stray = bool_(where) & (element.is_valid == 0)
        arithmetic.fault_if(is_stray.ir, f"copy_async's index is out of bounds for {source!r}")
        where = bool_(where) & element.is_valid
    if where is not None:
        element = replace(element, is_valid=bool_(where))
    origins = element._runs()
    if len(targets) > 1 or len(origins) > 1:
        destination[to] = element[()]
        return
    buffers = [destination.buffer, source.buffer]
    tracing.emit(
        op.COPY, *targets[0][:2], *origins[0][:2], buffers=buffers, count=targets[0].length
    )


def commit_copies() -> None:
    """Closes this unit's batch of `copy_async` calls."""
    tracing.emit(op.COPY_COMMIT)


def wait_copies(pending: int = 0) -> None:
    """Waits for all but this unit's newest `pending` batches. Others then need a barrier."""
    tracing.emit(op.COPY_WAIT, pending=compile_time_int(pending, "pending"))


def swizzle(row: Any, column: Any, dtype: DType, swizzle_bytes: int = 128) -> Any:
    """The column at which a swizzled tile with rows of `swizzle_bytes` keeps (row, column)."""
    if not swizzle_bytes:
        return column
    chunks_per_row, rows_per_step = swizzle_bytes // 16, 128 // swizzle_bytes
    return column ^ (row // rows_per_step % chunks_per_row * (16 // dtype.itemsize))


def store_matrices(row: Tensor, values: Sequence[Any]) -> None:
    """A plane stores one, two or four 8x8 matrices of 16-bit elements to shared memory.

    Lane `8 i + r` names where row `r` of matrix `i` starts. Lane `l` gives two values for each
    matrix: those of row `l // 4`, columns `2 (l % 4)` and the next.
    """
    if row.dtype.bits != 16 or len(values) not in (2, 4, 8):
        raise CompileError("store_matrices takes a 16-bit tensor and 2, 4 or 8 values")
    tracing.emit(op.STORE_MATRICES, row.address.ir, *(row.dtype(value).ir for value in values))
