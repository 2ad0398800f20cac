"""Compiles a kernel without launching it."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from cubelet import ir
from cubelet.errors import ArgumentError
from cubelet.ir import opcodes
from cubelet.jit import devices
from cubelet.jit.binding import WIDEST_ACCESS_BYTES, Binding
from cubelet.jit.exported import arguments, description, files
from cubelet.jit.exported.files import Json
from cubelet.jit.geometry import Geometry
from cubelet.jit.specialisation import Options, Specialisation, specialise
from cubelet.lang.functions import DeviceFunction
from cubelet.passes.alignment import is_wide_access
from cubelet.runtime.device import Compiled
from cubelet.runtime.lowering import collector_paused, compiling

_USUAL_CUBE_DIM = 256
_BROWSER_BINDINGS = 8  # WebGPU's default `maxStorageBuffersPerShaderStage`


@dataclass(frozen=True)
class Exportable(Compiled):
    _find_notes: Callable[[], list[str]] = field(repr=False, compare=False)
    _describe: Callable[[], Json] = field(repr=False, compare=False)

    @cached_property
    def notes(self) -> list[str]:
        """What makes the kernel slower than it could be. A note on a tile names its line."""
        return self._find_notes()

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes a JSON description for `cl.load`, and the code beside it. Returns the former."""
        body = self._describe()
        bindings = sum("binding" in parameter for parameter in body["parameters"])
        if bindings > _BROWSER_BINDINGS and self.executable.target == ir.targets.WEBGPU:
            warnings.warn(
                f"kernel `{body['name']}` has {bindings} storage bindings, and browsers' default "
                f"limit is {_BROWSER_BINDINGS}; a page must request a higher "
                "maxStorageBuffersPerShaderStage, which some adapters lack",
                stacklevel=2,
            )
        return files.write(path, body, self.source, self.binary)


def geometry_of(
    cube_dim: object, cluster_dim: int, over: int | None, hints: Mapping[str, object]
) -> Geometry | None:
    """None if nothing is said, so that the kernel's body decides."""
    if (cube_dim, cluster_dim, over) == (None, 1, None):
        return Geometry.of_whole_cubes(1, **hints) if hints else None
    if hints:
        raise ArgumentError(
            "planes and stages are hints for cubes(), which takes no cube dim, cluster dim or over"
        )
    if over is None:
        cube_dim = _USUAL_CUBE_DIM if cube_dim is None else cube_dim
        return Geometry.of_cubes(cluster_dim, cube_dim, cluster_dim)
    if type(over) is not int or not 1 <= over <= 3:
        raise ArgumentError(f"over is the number of axes of the launch, 1 to 3, not {over!r}")
    if cube_dim is not None or cluster_dim != 1:
        raise ArgumentError("over picks its own cubes, so it takes no cube dim or cluster dim")
    return Geometry.of_units((1,) * over)


class Request(NamedTuple):
    """What to compile, and for which target. None stands for that of the current device."""

    function: DeviceFunction
    options: Options
    binding: Binding
    geometry: Geometry | None
    target_name: str | None


class _Traced(NamedTuple):
    backend: ModuleType
    kernel: ir.Kernel
    made: Specialisation
    geometry: Geometry
    alignments: dict[int, int]


def _trace(request: Request) -> _Traced:
    function, options, binding, geometry, target_name = request
    backend, architecture = devices.backend(target_name or devices.device().target.name)
    target = backend.describe_target(architecture)
    if target_name is None and not devices.device().target.is_simulated:
        target = devices.device().target  # which may have more than its name says
    is_open, geometry = geometry is None, geometry or Geometry.of_cubes(1, _USUAL_CUBE_DIM)
    geometry.require_fit(target)
    kernel, made = specialise(function, binding, geometry, target, options, is_open)
    if kernel.hints:
        geometry = geometry._replace(cube_dim=(kernel.cube_dim, 1, 1), hints=kernel.hints)
    return _Traced(backend, kernel, made, geometry, _relax_alignments(kernel, made))


def generate_source(request: Request) -> str:
    with compiling, collector_paused():
        backend, kernel, *_ = _trace(request)
        return str(backend.generate_source(kernel))


def compile_ahead(request: Request) -> Exportable:
    function, _, binding, *_ = request
    with compiling, collector_paused():
        backend, kernel, made, geometry, alignments = _trace(request)
        compiled = backend.compile_kernel(kernel)
    facts = arguments.ArgumentFacts(binding.float_type, made.written, alignments)
    describe = partial(
        description.describe,
        compiled.executable,
        partial(arguments.describe, function.signature, binding.specs, facts),
        geometry,
        kernel.index_type,
        made,
    )
    notes = partial(made.notes_with, compiled.executable)
    return Exportable(**vars(compiled), _find_notes=notes, _describe=describe)


def _relax_alignments(kernel: ir.Kernel, made: Specialisation) -> dict[int, int]:
    """Assumes no more than the accesses can use, so that later calls are asked for no more."""
    maps = made.persistence.maps if made.persistence else ()
    useful = {kernel.params[source.address]: WIDEST_ACCESS_BYTES for source in maps}
    for op in filter(is_wide_access, ir.walk(kernel.body)):
        is_line = op.opcode in (opcodes.LOAD, opcodes.STORE)
        lanes = len(op.operands) + len(op.results) - 2 if is_line else WIDEST_ACCESS_BYTES
        for buffer in op.buffers:
            access = math.gcd(lanes * buffer.element.bytes, WIDEST_ACCESS_BYTES)
            useful[buffer] = max(useful.get(buffer, 1), access)
    alignments, multiples = {}, {}
    for position, param in zip(made.passed, kernel.params, strict=False):
        if isinstance(param, ir.Buffer):
            param.alignment = min(param.alignment, useful.get(param, param.element.part.bytes))
            alignments[position] = param.alignment
            multiples[param.name] = max(param.alignment // param.element.bytes, 1)
        elif isinstance(param, ir.Param):
            tensor = param.name.rpartition(".")[0]
            param.multiple_of = min(param.multiple_of, multiples.get(tensor, 1))
    return alignments
