"""The state of a simulated launch, and of the cubes that are running in it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakSet

import numpy as np

from cubelet import ir
from cubelet.backends.sim.faults import Faults
from cubelet.backends.sim.happens_before import LockstepOrdering, PlaneOrdering
from cubelet.backends.sim.races import Access, Checker, Shadow
from cubelet.errors import KernelError
from cubelet.ir import semantics
from cubelet.ir.semantics import Array
from cubelet.runtime import records
from cubelet.runtime.device import Dim3
from cubelet.runtime.memory import View, host_bytes

SHARED_BASE = 1024  # as on hardware, where the first KiB is the system's
POISON = 0xFF  # NaN in every float type, so that reading unset memory shows in the result


class Wait(NamedTuple):
    op: ir.Op
    is_over: Callable[[], bool]


Steps: TypeAlias = Iterator[Wait]


class LaunchState:
    def __init__(self, kernel: ir.Kernel, cube_count: Dim3, arguments: Sequence[Any]) -> None:
        self.kernel = kernel
        self.cube_count = cube_count
        self.shared_bytes = SHARED_BASE + kernel.shared_bytes + -kernel.shared_bytes % 16
        self.spins = set(_loops_that_may_wait(kernel))
        self.faults = Faults(kernel.name)
        self.checker = Checker(kernel, self.faults)
        self.changes = 0  # to memory that units share, so that one that spins can wait for the next
        self.scalars: dict[ir.Value, Array] = {}
        self.views: dict[ir.Buffer | ir.TensorMap, View] = {}
        self.spans: dict[ir.Buffer, tuple[Array, int]] = {}  # elements, and where offset 0 is
        for param, argument in zip(kernel.params, arguments, strict=True):
            if isinstance(param, ir.Param):
                number = np.array([argument], np.uint8 if param.type.is_packed else None)
                self.scalars[param] = semantics.cast(number, param.type)
                continue
            self.views[param] = argument
            if isinstance(param, ir.Buffer):
                start, end = argument.span()
                elements = host_bytes(start, end - start).view(param.element.numpy)
                self.spans[param] = elements, (argument.address - start) // param.element.bytes
        self.shadows = dict(self._shadows())

    def _shadows(self) -> Iterator[tuple[ir.Buffer, tuple[Shadow, int, int]]]:
        """For each buffer that could race: its memory's records, first address and cell size."""
        written, end = self.kernel.written(), -1
        groups: list[list[ir.Buffer]] = []
        for buffer in sorted(self.spans, key=lambda buffer: self.views[buffer].span()):
            start, stop = self.views[buffer].span()
            groups += [[]] * (start >= end)
            groups[-1].append(buffer)
            end = max(end, stop)
        for group in groups:
            if not written.isdisjoint(group):
                starts, stops = zip(*(self.views[buffer].span() for buffer in group), strict=True)
                size = min(buffer.element.bytes for buffer in group)
                shadow = Shadow((max(stops) - starts[0]) // size, ir.Space.GLOBAL)
                yield from ((buffer, (shadow, starts[0], size)) for buffer in group)

    def error(self, message: str, op: ir.Op) -> KernelError:
        """A fault that ends the launch."""
        return records.fault(self.kernel.name, message, op.location)


def _loops_that_may_wait(kernel: ir.Kernel) -> Iterator[ir.Op]:
    """Those that look at what an atomic operation gives, and can so depend on another unit."""
    used = {operand for op in ir.walk(kernel.body) for operand in op.operands}
    for loop in (op for op in ir.walk(kernel.body) if op.opcode is ir.opcodes.LOOP):
        atomics = (op for op in ir.walk(loop.regions[0]) if "order" in op.attributes)
        if any(op.result in used and not op.attributes.get("is_retried") for op in atomics):
            yield loop


@dataclass
class Rendezvous:
    """A barrier that counts units."""

    arrived: int = 0
    is_open: bool = False
    clock: Any = 0  # what those who have arrived pass on


@dataclass
class Cubes:
    """The cubes that run at one time: a cluster, or a batch in lockstep."""

    launch: LaunchState
    positions: range
    shared: Array = field(init=False)  # bytes, a row for each cube
    rendezvous: dict[object, Rendezvous] = field(default_factory=dict)
    barriers: dict[tuple[int, int], Any] = field(default_factory=dict)  # by cube and address
    copies_in_flight: deque[Callable[[], None]] = field(default_factory=deque)
    finished: set[int] = field(default_factory=set)
    strands: WeakSet[Strand] = field(default_factory=WeakSet)

    def __post_init__(self) -> None:
        self.shared = np.full((len(self.positions), self.launch.shared_bytes), POISON, np.uint8)
        sizes = (buffer.element.bytes for buffer in self.launch.kernel.shared_offsets)
        self._cell_bytes = min(sizes, default=8)
        self._shadow = Shadow(self.shared.size // self._cell_bytes, ir.Space.SHARED)

    def access(self, cube: Any, addresses: Array, lanes: Any, buffer: Any = None) -> Access:
        """To shared memory."""
        cells = (cube * self.launch.shared_bytes + addresses.astype(np.int64)) // self._cell_bytes
        return Access(
            self._shadow, cells.ravel(), np.broadcast_to(lanes, cells.shape).ravel(), buffer
        )


class Strand:
    """Units that run in lockstep, a NumPy lane each. A value that all share has length 1."""

    def __init__(self, cubes: Cubes, cube: Array, unit: Array, is_plane: bool) -> None:
        self.cubes = cubes
        cubes.strands.add(self)
        self.launch = cubes.launch
        # The checker's records need 64 bits, and NumPy's default integer has 32 in a browser.
        self.cube = cube.astype(np.int64)  # each lane's row of `cubes.shared`
        self.unit = unit
        self.lanes = np.arange(len(unit))
        kernel = self.launch.kernel
        self.numbers = (cubes.positions.start + self.cube) * kernel.cube_dim + unit  # in the launch
        self.ordering: Any = (
            PlaneOrdering(kernel, cubes.positions, int(self.numbers[0]))
            if is_plane
            else LockstepOrdering(kernel, self.numbers)
        )
        self.busy: dict[ir.Buffer, list[ir.Op]] = {}  # the MMAs that are writing each accumulator
        self.copies: list[Any] = []  # each unit's own, that are yet to be waited for
        self.copy_batches = np.zeros(len(unit), np.int64)  # how many each has committed
        self.values: dict[ir.Value, Array] = dict(self.launch.scalars)
        self.locals: dict[ir.Buffer, Array] = {}
        # Asynchronous work that has been started, in batches. The last is still open.
        self.batches: dict[object, list[list[Callable[[], None]]]] = {}

    def operands(self, op: ir.Op) -> list[Array]:
        values = self.values
        return [v.array if type(v) is ir.Constant else values[v] for v in op.operands]

    def per_lane(self, values: Array) -> Array:
        return values if len(values) > 1 else values.repeat(len(self.lanes))

    def active_operands(self, op: ir.Op, mask: Array) -> Iterator[tuple[int, list[int]]]:
        """Each active lane, with its operands."""
        operands = [self.per_lane(values) for values in self.operands(op)]
        for lane in np.flatnonzero(mask):
            yield int(lane), [int(values[lane]) for values in operands]

    def local(self, buffer: ir.Buffer) -> Array:
        """A local buffer, as (element, lane)."""
        if buffer not in self.locals:
            poison = np.full(
                (buffer.count, len(self.lanes) * buffer.element.bytes), POISON, np.uint8
            )
            self.locals[buffer] = poison.view(buffer.element.numpy)
        return self.locals[buffer]

    def start(self, queue: object, work: Callable[[], None]) -> None:
        self.batches.setdefault(queue, [[]])[-1].append(work)

    def commit(self, queue: object) -> None:
        self.batches.setdefault(queue, [[]]).append([])

    def finish(self, queue: object, pending: int) -> None:
        """Does the work only now, at the latest that hardware may, so a missing wait shows."""
        batches = self.batches.setdefault(queue, [[]])
        while len(batches) - 1 > pending:
            for work in batches.pop(0):
                work()


# An operation's meaning. It gets the active lanes, and yields if it has to wait.
Handler: TypeAlias = Callable[[Strand, ir.Op, Array], Steps | None]
HANDLERS: dict[ir.Opcode, Handler] = {}


def handles(*opcodes: ir.Opcode) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(opcodes, handler))
        return handler

    return register
