"""Barriers for part of a cube, for bytes in flight, and for a cluster of cubes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cubelet.errors import CompileError
from cubelet.ir import Space
from cubelet.ir import opcodes as op
from cubelet.lang import tracing
from cubelet.lang.dtypes import i32, u32, u64
from cubelet.lang.functions import Const, compile_time_int
from cubelet.lang.maths import bitcast
from cubelet.lang.memory import shared
from cubelet.lang.tensors import Tensor
from cubelet.lang.topology import CUBE_DIM, PLANE_DIM
from cubelet.lang.values import is_run_time


@dataclass(frozen=True, eq=False)
class NamedBarrier:
    """Barrier `number`, from 1 to 15, which opens when `units` have arrived, in whole planes."""

    number: Any
    units: Const[int]

    def __post_init__(self) -> None:
        if not is_run_time(self.number):
            compile_time_int(self.number, "a named barrier's number (0 is sync_cube's)", 1, 15)
        if compile_time_int(self.units, "a named barrier's units", 1, int(CUBE_DIM)) % PLANE_DIM:
            raise CompileError(f"a named barrier counts whole planes, not {self.units} units")

    def sync(self) -> None:
        tracing.emit(op.NAMED_SYNC, i32(self.number).ir, units=int(self.units))

    def arrive(self) -> None:
        """Counts this plane in, without waiting for the others."""
        tracing.emit(op.NAMED_ARRIVE, i32(self.number).ir, units=int(self.units))


@dataclass(frozen=True, eq=False)
class TransactionBarrier:
    """A barrier in shared memory, or an array of them to index.

    A phase ends when all its arrivals and all its expected bytes are in. The next begins at once.
    """

    storage: Tensor

    def __getitem__(self, position: Any) -> "TransactionBarrier":
        return TransactionBarrier(self.storage[position, ...])

    def __len__(self) -> int:
        return len(self.storage)

    @property
    def address(self) -> Any:
        if self.storage.ndim:
            raise CompileError("this is an array of barriers; index it to get one")
        return self.storage.address

    def init(self, arrivals: Any) -> None:
        """Sets the arrivals of each phase. One unit does this, before any other use."""
        tracing.emit(op.BARRIER_INIT, self.address.ir, u32(arrivals).ir)

    def arrive(self, *, expect_bytes: Any = None) -> None:
        """One arrival, which may announce bytes that copies will bring in this phase."""
        if expect_bytes is None:
            tracing.emit(op.BARRIER_ARRIVE, self.address.ir)
        else:
            tracing.emit(op.BARRIER_EXPECT, self.address.ir, u32(expect_bytes).ir)

    def arrive_at(self, cube: Any) -> None:
        """One arrival at this barrier's twin in the cube with that `CUBE_POS_CLUSTER`."""
        tracing.emit(op.BARRIER_ARRIVE_AT, self.address.ir, u32(cube).ir)

    def store_at(self, cube: Any, place: Tensor, values: Sequence[Any]) -> None:
        """Starts to store four 32-bit values from `place` on, in that cube's shared memory.

        This barrier's twin there gets their 16 bytes (`st.async`).
        """
        if place.buffer.space is not Space.SHARED or place.dtype.bits != 32 or len(values) != 4:
            raise CompileError("store_at takes a shared tensor of a 32-bit type, and four values")
        place.buffer.alignment = max(place.buffer.alignment, 16)
        words = [bitcast(place.dtype(value), u32).ir for value in values]
        tracing.emit(op.STORE_AT, place.address.ir, self.address.ir, u32(cube).ir, *words)

    def wait(self, parity: Any) -> None:
        """Waits for the end of the latest phase of that parity. On a new barrier, 1 has ended."""
        tracing.emit(op.BARRIER_WAIT, self.address.ir, u32(parity).ir)


def transaction_barriers(shape: Any = ()) -> TransactionBarrier:
    """Allocates one barrier, or an array of them."""
    return TransactionBarrier(shared(shape, u64))


def fence_barrier_init() -> None:
    """Publishes this unit's `init` calls to the copy engine and the cluster, before a sync."""
    tracing.emit(op.FENCE_BARRIER_INIT)


def sync_cluster(*, relaxed: bool = False) -> None:
    """Waits for every unit of every cube of the cluster.

    If `relaxed`, it orders no access to memory but what `fence_barrier_init` has fenced.
    """
    if tracing.in_kernel().cluster_dim == 1:
        tracing.emit(op.SYNC_CUBE)
    else:
        tracing.emit(op.MEET_CLUSTER if relaxed else op.SYNC_CLUSTER)
