"""The copy engine, swizzles, and matrix stores."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from cubelet import ir
from cubelet.backends.sim.barriers import barrier_at
from cubelet.backends.sim.races import Access, AccessKind
from cubelet.backends.sim.state import SHARED_BASE, LaunchState, Strand, handles
from cubelet.ir import opcodes, semantics
from cubelet.ir.semantics import Array
from cubelet.ir.types import TF32, U16, U32


def swizzled(addresses: Array, swizzle_bytes: int) -> Array:
    """Bits 7 and up of a shared address flip bits 4 and up."""
    return np.asarray(addresses ^ (addresses >> 7 & max(swizzle_bytes // 16 - 1, 0)) << 4)


def elements_at(launch: LaunchState, addresses: Array, element: ir.ScalarType, op: ir.Op) -> Array:
    """Shared addresses as positions among a cube's elements."""
    if addresses.min() < SHARED_BASE or addresses.max() + element.bytes > launch.shared_bytes:
        raise launch.error("this reaches outside the cube's shared memory", op)
    return addresses // element.bytes


def start_reading(strand: Strand, op: ir.Op, access: Access) -> Callable[[], None]:
    """Notes an asynchronous read, and returns what notes its end."""
    if not len(access.cells):
        return lambda: None
    started = strand.launch.checker.read(strand, op, access, AccessKind.IN_FLIGHT)
    return partial(strand.launch.checker.settle, op, access, started)


class _Box:
    """One box of a tensor map, and its place in shared memory."""

    def __init__(self, launch: LaunchState, op: ir.Op, address: int, corner: list[int]) -> None:
        tensor_map = op.attributes.get("source") or op.attributes["destination"]
        self.element, self.shape = tensor_map.element, tensor_map.box
        self.byte_count = math.prod(self.shape) * self.element.bytes
        if address % 128:
            raise launch.error("a box in shared memory must start at a multiple of 128 bytes", op)
        tensor = launch.views[tensor_map].on_host()
        corner, offsets = corner[: tensor.ndim], corner[tensor.ndim :]
        if corner[-1] * self.element.bytes % 16:
            message = f"a box must start at a multiple of 16 bytes along the last axis: {corner}"
            raise launch.error(message, op)
        addresses = np.arange(address, address + self.byte_count, self.element.bytes)
        addresses = swizzled(addresses, tensor_map.swizzle_bytes).reshape(self.shape)
        self.addresses, self.places = addresses, elements_at(launch, addresses, self.element, op)
        if tensor_map.walk:
            try:
                tensor = _walked(tensor, tensor_map.walk, corner, offsets, self.shape[0])
            except ValueError as error:
                raise launch.error(str(error), op) from None
            corner = [0, corner[-1]]
        sides = zip(corner, self.shape, strict=True)
        self.inside = tensor[tuple(slice(max(at, 0), max(at + side, 0)) for at, side in sides)]
        overlap = zip(corner, self.inside.shape, strict=True)
        self.places_inside = self.places[
            tuple(slice(max(-at, 0), max(-at, 0) + n) for at, n in overlap)
        ]


def _walked(
    images: Array, walk: ir.PixelWalk, corner: list[int], offsets: list[int], count: int
) -> Array:
    """A row for each of the next `count` pixels, which is zero for one outside the images."""
    axes = zip(*walk, images.shape[1:], strict=False)
    stops = [range(lower, extent + upper, stride) for lower, upper, stride, extent in axes]
    if not all(at in stop for at, stop in zip(corner[1:], stops, strict=False)):
        raise ValueError(f"{corner} is not a position of {walk}")
    if not all(0 <= offset <= walk.most_offset for offset in offsets):
        raise ValueError(f"this walk's offsets are from 0 to {walk.most_offset}, not {offsets}")
    grid = tuple(map(len, stops))
    first = np.ravel_multi_index(tuple(map(range.index, stops, corner[1:])), grid)
    image, within = np.divmod(first + np.arange(count), math.prod(grid))
    steps = zip(np.unravel_index(within, grid), stops, offsets, strict=True)
    index = np.array(
        [corner[0] + image, *(stop.start + n * stop.step + at for n, stop, at in steps)]
    )
    is_inside = ((index.T >= 0) & (images.shape[:-1] > index.T)).all(axis=1)
    rows = np.zeros((count, images.shape[-1]), images.dtype)
    rows[is_inside] = images[tuple(index[:, is_inside])]
    return rows


@handles(opcodes.BOX_LOAD)
def _box_load(strand: Strand, op: ir.Op, mask: Array) -> None:
    cubes, names = strand.cubes, op.attributes["extras"]

    checker = strand.launch.checker

    def complete(
        box: _Box, cube: int, barrier_address: int, access: Access, started: Array
    ) -> None:
        checker.settle(op, access, started, AccessKind.SETTLED)
        memory = cubes.shared[cube].view(box.element.numpy)
        memory[box.places] = 0
        memory[box.places_inside] = (
            semantics.cast(box.inside, TF32) if box.element is TF32 else box.inside
        )
        barrier_at(cubes, cube, barrier_address, op).update(0, -box.byte_count)

    for lane, (address, barrier_address, *corner) in strand.active_operands(op, mask):
        multicast = {name: corner.pop() for name in reversed(names)}.get("cubes", 0)
        if "cubes" in names and not 0 < multicast < 1 << len(cubes.positions):
            raise strand.launch.error(f"{multicast} is no mask of this cluster's cubes", op)
        box = _Box(strand.launch, op, address, corner)
        receivers = [cube for cube in range(len(cubes.positions)) if multicast >> cube & 1]
        for cube in receivers or [int(strand.cube[lane])]:
            access = cubes.access(cube, box.addresses, lane)
            started = checker.write(strand, op, access, AccessKind.IN_FLIGHT)
            cubes.copies_in_flight.append(
                partial(complete, box, cube, barrier_address, access, started)
            )


@handles(opcodes.STORE_AT)
def _store_at(strand: Strand, op: ir.Op, mask: Array) -> None:
    cubes, launch, lanes = strand.cubes, strand.launch, np.flatnonzero(mask)
    starts, barriers, receivers, *words = (strand.per_lane(x)[mask] for x in strand.operands(op))
    if (starts % 16).any():
        raise launch.error("a store to another cube must start at a multiple of 16 bytes", op)
    addresses, values = starts.astype(np.int64)[:, None] + np.arange(0, 16, 4), np.stack(words, 1)
    places = elements_at(launch, addresses, U32, op)

    def complete(cube: int, barrier: int, own: Array, access: Access, started: Array) -> None:
        launch.checker.settle(op, access, started, AccessKind.SETTLED)
        cubes.shared[cube].view(np.uint32)[places[own]] = values[own]
        barrier_at(cubes, cube, barrier, op).update(0, -values[own].nbytes)

    for cube, barrier in set(zip(receivers.tolist(), barriers.tolist(), strict=True)):
        barrier_at(cubes, cube, barrier, op)  # which must be there by now
        own = (receivers == cube) & (barriers == barrier)
        access = cubes.access(cube, addresses[own], int(lanes[own][0]))
        started = launch.checker.write(strand, op, access, AccessKind.IN_FLIGHT)
        cubes.copies_in_flight.append(partial(complete, cube, barrier, own, access, started))


@handles(opcodes.BOX_STORE)
def _box_store(strand: Strand, op: ir.Op, mask: Array) -> None:
    for lane, (address, *corner) in strand.active_operands(op, mask):
        if min(corner) < 0:
            raise strand.launch.error(f"a box cannot be stored at a negative corner: {corner}", op)
        box = _Box(strand.launch, op, address, corner)
        is_cut = box.inside.size and box.inside.shape[-1] < box.shape[-1]
        if is_cut and box.inside.shape[-1] * box.element.bytes % 16:
            message = (
                "this box would overwrite what follows the tensor's rows, since the copy engine "
                "cuts a store only at multiples of 16 bytes"
            )
            raise strand.launch.error(message, op)
        strand.start(lane, _Store(strand, op, box, lane))


class _Store:
    def __init__(self, strand: Strand, op: ir.Op, box: _Box, lane: int) -> None:
        self.op, self.box, self.shared = op, box, strand.cubes.shared[strand.cube[lane]]
        addresses = box.places_inside * box.element.bytes
        self.settle = start_reading(
            strand, op, strand.cubes.access(strand.cube[lane], addresses, lane)
        )

    def __call__(self) -> None:
        self.settle()
        values = self.shared.view(self.box.element.numpy)[self.box.places_inside]
        self.box.inside[...] = self.box.inside + values if self.op.attributes["adds"] else values


@handles(opcodes.BOX_COMMIT)
def _box_commit(strand: Strand, op: ir.Op, mask: Array) -> None:
    for lane in np.flatnonzero(mask).tolist():
        strand.commit(lane)


@handles(opcodes.BOX_WAIT)
def _box_wait(strand: Strand, op: ir.Op, mask: Array) -> None:
    for lane in np.flatnonzero(mask).tolist():
        strand.finish(lane, op.attributes["pending"])


def require_stores_finished(strand: Strand) -> None:
    for work in (work for queue in strand.batches.values() for batch in queue for work in batch):
        if isinstance(work, _Store):
            message = "the unit ends while this store may still read shared memory; wait_stores()"
            raise strand.launch.error(message, work.op)


@handles(opcodes.STORE_MATRICES)
def _store_matrices(strand: Strand, op: ir.Op, mask: Array) -> None:
    rows, *values = map(strand.per_lane, strand.operands(op))
    element, lane = op.operands[1].type, strand.lanes
    if (rows[: 4 * len(values)] % 16).any():
        raise strand.launch.error("a matrix's rows must start at multiples of 16 bytes", op)
    memory = strand.cubes.shared[strand.cube[0]].view(element.numpy)
    for position, column in enumerate(values):
        addresses = (
            rows[position // 2 * 8 + lane // 4] + (lane % 4 * 2 + position % 2) * element.bytes
        )
        memory[elements_at(strand.launch, addresses, element, op)] = column
        strand.launch.checker.write(
            strand, op, strand.cubes.access(strand.cube[0], addresses, lane)
        )


@handles(opcodes.LOAD_MATRICES)
def _load_matrices(strand: Strand, op: ir.Op, mask: Array) -> None:
    rows, lane = strand.per_lane(*strand.operands(op)).astype(np.int64), strand.lanes
    if (rows[: 8 * len(op.results)] % 16).any():
        raise strand.launch.error("a matrix's rows must start at multiples of 16 bytes", op)
    memory, half = strand.cubes.shared[strand.cube[0]].view(np.uint16), np.arange(2)
    quad, in_quad = lane[:, None] // 4, lane[:, None] % 4 * 2 + half
    row, column = (in_quad, quad) if op.attributes["transposed"] else (quad, in_quad)
    for number, result in enumerate(op.results):
        addresses = rows[8 * number + row] + 2 * column
        strand.values[result] = memory[elements_at(strand.launch, addresses, U16, op)].view(
            np.uint32
        )[:, 0]
        starts = rows[8 * number + lane // 4]  # of rows, since elements may be of any size
        strand.launch.checker.read(strand, op, strand.cubes.access(strand.cube[0], starts, lane))
