"""The compilation in progress on this thread."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from cubelet import ir
from cubelet.errors import CompileError, Location, UnsupportedError
from cubelet.ir import types


class Divisibility(NamedTuple):
    """A condition on an argument's length that each launch must check."""

    param: ir.Param
    divisor: int
    location: Location | None


def _outside_a_kernel(*args: object) -> NoReturn:
    raise CompileError("this has a meaning only inside a @cl.kernel function")


@dataclass
class Trace:
    target: ir.Target
    builder: ir.Builder
    index_type: ir.ScalarType = types.INDEX[32]
    float_type: ir.ScalarType = types.F32
    cube_dim: tuple[int, int, int] = (1, 1, 1)
    cluster_dim: int = 1
    # Under `kernel.over`, how many units run along each axis.
    extents: tuple[ir.Value, ...] | None = None
    is_checked: bool = True
    # Under `kernel.over_indices`, the axes of its shape that share the last of `extents`.
    merged: tuple[ir.Value, ...] | None = None
    trusts_indices: bool = False  # in code of the compiler's own
    # Under `kernel.cubes`, the body is what a whole cube does, and says nothing of units.
    runs_cubes: bool = False
    names_units: bool = False  # whether it has done what `kernel.cubes` forbids
    # Under `kernel.compile` with no sizes, a tile kernel that names no units is made for `cubes`.
    may_run_cubes: bool = False
    needs_cubes: bool = False  # whether it has done what only `kernel.cubes` allows
    in_element: bool = False  # in a function that runs for each element of a tile
    locals: list[ir.Buffer] = field(default_factory=list)
    derivative_order: int = 0  # how many times the code being recorded will be differentiated
    # The extents and then the strides of each argument that is known to be dense and row-major.
    row_major_layouts: Container[tuple[Any, ...]] = ()
    tables: dict[Any, Any] = field(default_factory=dict)  # by their contents
    divisibilities: list[Divisibility] = field(default_factory=list)
    positions: dict[ir.Value, int] = field(default_factory=dict)  # each absolute one, and its axis
    # The front end supplies these. They compile a marked function's body in place, say whether
    # every unit is sure to reach the current statement, and compile what each element runs.
    inline: Callable[..., Any] = _outside_a_kernel
    is_unconditional: Callable[[], bool] = _outside_a_kernel
    repeatedly: Callable[..., Any] = _outside_a_kernel

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


# Constants fold without emitting anything, so `cl.f32(1) / 3` also works on the host.
_HOST = Trace(ir.targets.SIM, ir.Builder([], locate=_outside_a_kernel))
_current: ContextVar[Trace] = ContextVar("trace", default=_HOST)
current = _current.get


def is_compiling() -> bool:
    return current() is not _HOST


def in_kernel() -> Trace:
    return current() if is_compiling() else _outside_a_kernel()


def emit(opcode: ir.Opcode, *operands: ir.Value, **options: Any) -> ir.Op:
    """Appends an operation, if the target has it and this kind of launch allows it."""
    trace = in_kernel()
    if opcode.feature and not trace.target.supports(opcode.feature):
        raise UnsupportedError(f"{trace.target.name} has no {opcode.feature.value}")
    if opcode.convergence is not ir.Scope.UNIT:
        require_cubes(f"`{opcode.name}`")
    if opcode.feature or opcode.convergence in (ir.Scope.PLANE, ir.Scope.GROUP):
        require_units(f"`{opcode.name}`")
    return trace.builder.emit(opcode, *operands, **options)


def require_cubes(what: str, launch: str = "kernel[cube_count, cube_dim]") -> None:
    if in_kernel().extents is not None:
        raise CompileError(
            f"{what} needs units that work together, but kernel.over() launches independent ones; "
            f"launch with {launch}"
        )


def require_units(what: str) -> None:
    trace = in_kernel()
    trace.names_units = True
    if trace.runs_cubes:
        raise CompileError(
            f"{what} is for code that addresses single units, but kernel.cubes() leaves those to "
            "Cubelet; launch with kernel[cube_count, cube_dim]"
        )


@contextmanager
def may_wrap() -> Iterator[None]:
    """Index arithmetic of the language's own, whose overflow is no bug of the user's."""
    region = current().builder.region
    start = len(region)
    yield
    for op in ir.walk(region[start:]):
        if op.opcode.evaluate:
            op.attributes["may_wrap"] = True
