"""The state of a simulated launch, and of the cubes that are running in it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cubelet import ir
from cubelet.errors import KernelError
from cubelet.ir import semantics
from cubelet.ir.semantics import Array
from cubelet.passes.memory_layout import lay_out_memory
from cubelet.runtime import records
from cubelet.runtime.device import Dim3
from cubelet.runtime.memory import View, host_bytes

SHARED_BASE = 1024  # as on hardware, where the first KiB is the system's
POISON = 0xFF  # NaN in every float type, so that reading unset memory shows in the result


class Wait(NamedTuple):
    op: ir.Op
    is_over: Callable[[], bool]


Steps: TypeAlias = Iterator[Wait]


class Launch:
    def __init__(self, kernel: ir.Kernel, cube_count: Dim3, arguments: Sequence[Any]) -> None:
        self.kernel = kernel
        self.cube_count = cube_count
        self.layout = lay_out_memory(kernel)
        self.shared_bytes = SHARED_BASE + self.layout.total_bytes + -self.layout.total_bytes % 16
        self.first_fault: KernelError | None = None
        self.scalars: dict[ir.Value, Array] = {}
        self.views: dict[ir.Buffer | ir.TensorMap, View] = {}
        self.spans: dict[ir.Buffer, tuple[Array, int]] = {}  # elements, and where offset 0 is
        for param, argument in zip(kernel.params, arguments, strict=True):
            if isinstance(param, ir.Param):
                self.scalars[param] = semantics.cast(np.array([argument]), param.type)
                continue
            self.views[param] = argument
            if isinstance(param, ir.Buffer):
                start, end = argument.span()
                elements = host_bytes(start, end - start).view(param.element.numpy)
                self.spans[param] = elements, (argument.address - start) // param.element.bytes

    def error(self, message: str, op: ir.Op) -> KernelError:
        return records.fault(self.kernel.name, message, op.location)


@dataclass
class Rendezvous:
    """A barrier that counts units."""

    arrived: int = 0
    generation: int = 0

    def arrive(self, units: int, needed: int) -> Callable[[], bool]:
        generation = self.generation
        self.arrived += units
        if self.arrived >= needed:
            self.arrived, self.generation = 0, generation + 1
        return lambda: self.generation > generation


@dataclass
class Cubes:
    """The cubes that run at one time: a cluster, or a batch in lockstep."""

    launch: Launch
    positions: range
    shared: Array = field(init=False)  # bytes, a row for each cube
    rendezvous: dict[object, Rendezvous] = field(default_factory=dict)
    barriers: dict[tuple[int, int], Any] = field(default_factory=dict)  # by cube and address
    copies_in_flight: deque[Callable[[], None]] = field(default_factory=deque)
    finished: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.shared = np.full((len(self.positions), self.launch.shared_bytes), POISON, np.uint8)


class Strand:
    """Units that run in lockstep, a NumPy lane each. A value that all share has length 1."""

    def __init__(self, cubes: Cubes, cube: Array, unit: Array) -> None:
        self.cubes = cubes
        self.launch = cubes.launch
        self.cube = cube  # each lane's row of `cubes.shared`
        self.unit = unit
        self.lanes = np.arange(len(unit))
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
