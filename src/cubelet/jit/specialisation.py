"""Builds the IR of one specialisation of a kernel."""

from __future__ import annotations

import inspect
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from cubelet import frontend, ir
from cubelet.errors import ArgumentError, CompileError, Location
from cubelet.interop import narrow_sums
from cubelet.ir.nodes import INDEX32_LIMIT
from cubelet.ir.types import BOOL, INDEX
from cubelet.jit import devices
from cubelet.jit.binding import CUBE_COUNT, Binding
from cubelet.jit.geometry import Geometry
from cubelet.jit.persistent import MapSource, Persistence, PersistentProgram
from cubelet.jit.specs import Parameters, constants
from cubelet.lang import topology
from cubelet.lang.functions import DeviceFunction
from cubelet.lang.tensors import Tensor
from cubelet.lang.tracing import Divisibility, Trace
from cubelet.lang.values import Value, describe, unwrap
from cubelet.runtime.device import Device, Program
from cubelet.runtime.executable import Executable

if TYPE_CHECKING:
    from cubelet.passes.tiles import Tiling


class Options(NamedTuple):
    checked: bool
    fast_math: bool
    dependent_launch: bool = False  # which older pickles lack
    restrict: bool = False
    delays_products: bool = True


@dataclass
class Specialisation:
    """Positions count among a call's values: the binding's, then the launch's own sizes."""

    guards: frontend.Guards
    passed: list[int]  # the values that the kernel uses
    written: frozenset[int]
    divisibilities: list[tuple[int, Divisibility]]
    depends_on_alignment: bool
    sums: narrow_sums.NarrowSums = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    persistence: Persistence | None = None

    def launchable(self, device: Device, program: Program, name: str) -> Program:
        """What takes the values that are `passed`, and the cube count that was asked for."""
        if self.persistence:
            program = PersistentProgram(device, program, len(self.passed), self.persistence)
        program.name = name
        return program

    def notes_with(self, executable: Executable | None) -> list[str]:
        """Ours, and then those of the target's own compiler, if it has any."""
        backend = executable and devices.backend(executable.target.backend)[0]
        find = getattr(backend, "compiler_notes", None)
        return [*self.notes, *(find(executable) if find else ())]

    def checked_values(self, binding: Binding, geometry: Geometry) -> list[Any]:
        values = [*binding.values, *geometry.own_sizes, *geometry.cube_count]
        for position, (param, divisor, location) in self.divisibilities:
            if values[position] % divisor:
                name = param.name.rpartition(".")[0] or param.name
                message = f"lines of {divisor} do not divide the last axis of `{name}`"
                raise ArgumentError(f"{message}, of length {values[position]}", location)
        return values


def index_type(binding: Binding, geometry: Geometry) -> ir.ScalarType:
    return INDEX[64 if binding.has_large_indices or geometry.unit_count >= INDEX32_LIMIT else 32]


class DerivedFunction(DeviceFunction):
    """Stands for a kernel whose body is made from another function's."""

    def compile_body(self, start: EmptyKernel) -> Any:
        raise NotImplementedError


class EmptyKernel(NamedTuple):
    """A kernel that has its parameters, and no body yet."""

    kernel: ir.Kernel
    trace: Trace
    tensors: dict[ir.Buffer, Tensor]
    arguments: dict[str, Any]
    constants: list[Any]
    dependencies: frontend.Dependencies

    @classmethod
    def of(
        cls, binding: Binding, geometry: Geometry, target: ir.Target, options: Options
    ) -> EmptyKernel:
        index, units = index_type(binding, geometry), math.prod(geometry.cube_dim)
        kernel = ir.Kernel(
            binding.kernel_name, target, index, units, geometry.cluster_dim, *options
        )
        kernel.hints = geometry.hints
        kernel.checked |= target.is_simulated
        kernel.is_independent = bool(geometry.extents) and not geometry.needs_folding(target)
        parameters = Parameters(kernel, binding.float_type, iter(binding.alignments))
        arguments = {name: spec.declare(name, parameters) for name, spec in binding.specs.items()}
        extents = [parameters.scalar("units", is_extent=True) for _ in geometry.extents or ()]
        trace = Trace(
            target,
            ir.Builder(kernel.body),
            index,
            binding.float_type,
            geometry.cube_dim,
            geometry.cluster_dim,
            tuple(extent.ir for extent in extents) or None,
            kernel.checked,
            runs_cubes=geometry.hints is not None,
        )
        if geometry.merged is not None:
            trace.merged = tuple(
                parameters.scalar("axis", is_extent=True).ir for _ in geometry.merged
            )
        given = constants(binding.specs.values())
        return cls(kernel, trace, parameters.tensors, arguments, given, frontend.Dependencies())

    def compile_call(self, function: DeviceFunction) -> Any:
        """With those of the arguments that it takes."""
        from cubelet.frontend.interpreter import compile_call

        call = inspect.BoundArguments(function.signature, self.arguments)
        return compile_call(
            self.trace, function, call.args, call.kwargs, self.dependencies, self.constants
        )


def specialise(
    function: DeviceFunction,
    binding: Binding,
    geometry: Geometry,
    target: ir.Target,
    options: Options,
    may_run_cubes: bool = False,
) -> tuple[ir.Kernel, Specialisation]:
    """With `may_run_cubes`, a tile kernel that names no units is made as for `kernel.cubes`."""
    # A process that finds all its kernels on disk never loads the compiler.
    from cubelet import passes
    from cubelet.passes import fold_grid, unit_order

    start = EmptyKernel.of(binding, geometry, target, options)
    kernel, trace, counts = start.kernel, start.trace, start.arguments.get(CUBE_COUNT)
    trace.may_run_cubes = may_run_cubes
    with trace.active():
        is_wanted: ir.Value = ir.Constant(BOOL, True)
        for axis, extent in enumerate(trace.extents or ()):
            is_inside = unwrap(topology.absolute_pos(axis) < Value.of(extent))
            assert isinstance(is_inside, ir.Value)
            is_wanted = trace.builder.compute(ir.opcodes.AND, is_wanted, is_inside)
    with trace.builder.when(is_wanted):
        if isinstance(function, DerivedFunction):
            result = function.compile_body(start)
        else:
            result = start.compile_call(function)
    if result is not None:
        code = function.function.__code__
        message = f"a kernel cannot return {describe(result)}; store results in a tensor argument"
        raise CompileError(message, Location(code.co_filename, code.co_firstlineno, code.co_name))
    has_tiles = any(op.opcode in ir.opcodes.ON_TILES for op in ir.walk(kernel.body))
    if has_tiles and may_run_cubes and not trace.names_units:
        return specialise(function, binding, Geometry.of_whole_cubes(1), target, options)
    if trace.needs_cubes and not trace.runs_cubes:
        return specialise(function, binding, geometry, target, options)  # which names the line
    if counts is None and geometry.needs_folding(target):
        fold_grid.fold_grid(kernel)
    positions: dict[object, int] = {param: n for n, param in enumerate(kernel.params)}
    tiling = None
    if has_tiles or kernel.hints:
        from cubelet.passes.tiles import lower_tiles

        tiling = lower_tiles(kernel, start.tensors)
    else:
        passes.check(kernel)
        unit_order.order_units(kernel, trace)
    if counts is not None and tiling and tiling.resident_cubes:
        fold_grid.count_persistent_cubes_on_device(kernel, counts)
    elif counts is not None:
        fold_grid.count_cubes_on_device(kernel, counts)
    return kernel, _summarise(kernel, positions, trace, start.dependencies.guards(), tiling)


def _summarise(
    kernel: ir.Kernel,
    positions: dict[object, int],
    trace: Trace,
    guards: frontend.Guards,
    tiling: Tiling | None,
) -> Specialisation:
    """Also drops the parameters that nothing uses, of those that a call's values have."""
    from cubelet.passes.alignment import is_wide_access

    ops, maps = list(ir.walk(kernel.body)), tiling.maps if tiling else []
    used = {item for op in ops for item in (*op.operands, *op.buffers, *op.attributes.values())}
    sources = [
        (made.map, made.tensor.buffer, [view.shape, view.strides[:-1]])
        for made in maps
        for view in [made.tensor.transpose(*made.axes)]
    ]
    used.update(x.ir for _, _, sizes in sources for part in sizes for x in part)
    kernel.params = [param for param in kernel.params if param in used or param not in positions]
    made = Specialisation(
        guards,
        [positions[param] for param in kernel.params if param in positions],
        frozenset(positions[param] for param in kernel.written() if param in positions),
        [(positions[condition.param], condition) for condition in trace.divisibilities],
        bool(tiling)
        or any(is_wide_access(x) and x.buffers[-1].space is ir.Space.GLOBAL for x in ops),
        narrow_sums.find(kernel),
        tiling.notes if tiling else [],
    )
    if tiling and tiling.resident_cubes:
        place, written = kernel.params.index, kernel.written()
        described = tuple(
            MapSource(param, place(buffer), extents, strides, param in written)
            for param, buffer, sizes in sources
            for extents, strides in [[tuple(place(x.ir) for x in part) for part in sizes]]
        )
        made.persistence = Persistence(tiling.resident_cubes, described)
    return made
