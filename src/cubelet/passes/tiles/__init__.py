"""Turns tile operations into unit code.

`fusion` joins operations. `planning` chooses the units, the matrix unit and the layouts. `lowering`
builds each operation's code, and `pipelines` bring loads forward. `barriers` orders their accesses.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cubelet import ir
from cubelet.errors import CompileError, UnsupportedError
from cubelet.frontend.interpreter import compile_call
from cubelet.ir import opcodes
from cubelet.lang.hardware import GROUP_DIM
from cubelet.lang.tensors import Tensor
from cubelet.lang.tracing import Trace
from cubelet.passes.memory_layout import lay_out_memory
from cubelet.passes.tiles import adding_stores, barriers, breakpoints, fusion
from cubelet.passes.tiles.graph import DefUseGraph, scalars_of
from cubelet.passes.tiles.lowering import Lowering
from cubelet.passes.tiles.narrow_operands import cast_narrow_operands
from cubelet.passes.tiles.notes import Notes
from cubelet.passes.tiles.operands import prepare_operands
from cubelet.passes.tiles.pipelines import delaying, lookahead, persistent
from cubelet.passes.tiles.pipelines.boxes import MadeAtLaunch
from cubelet.passes.tiles.pipelines.warp_specialisation import Specialised
from cubelet.passes.tiles.planning import make_plan
from cubelet.passes.tiles.team import Team
from cubelet.passes.uniformity import Uniformity, check_barriers

_MOST_RESIDENT_CUBES = 2  # on a multiprocessor


@dataclass
class Tiling:
    """If cubes are persistent, the kernel's last parameters are each map's two, then the counts."""

    notes: list[str] = field(default_factory=list)
    maps: list[MadeAtLaunch] = field(default_factory=list)
    resident_cubes: int = 0  # to launch on each multiprocessor, if they are persistent


def lower_tiles(kernel: ir.Kernel, arguments: Mapping[ir.Buffer, Tensor]) -> Tiling:
    """It does the work of `passes.check` too."""
    ir.verify(kernel)
    if kernel.hints is None:
        check_barriers(kernel)
        _require_uniform_operands(kernel)
    notes, builder, tiling = Notes(), ir.Builder([]), Tiling()
    cast_narrow_operands(kernel, notes)
    adding_stores.find_sums(kernel)
    fusion.fuse(kernel)
    prepare_operands(kernel)
    delaying.delay_last_products(kernel)
    with (trace := _trace(kernel, builder)).active():
        plan = make_plan(kernel, trace.target, notes)
        specialised = Specialised.find(kernel, plan, arguments, notes)
        kernel.cube_dim = plan.units + GROUP_DIM * bool(specialised)
        trace.cube_dim = kernel.cube_dim, 1, 1
        if specialised:
            tiling.maps = specialised.maps
            kernel.params += [param for made in tiling.maps for param in made[:2]]
            kernel.params += persistent.repeat_for_each_cube(kernel, specialised.loads)
        team = Team(plan.units, plan.scratch_bytes, plan.has_groups, notes)
        lowering = Lowering(kernel, plan, team)
        breakpoints.attach(kernel, lowering)
        if specialised:
            specialised.build(kernel, lowering)
        else:
            _look_ahead(kernel, lowering)
            lowering.run(kernel.body)
            barriers.place_barriers(builder.region)
    kernel.body, tiling.notes = builder.region, notes.lines()
    ir.verify(kernel)
    _lay_out_memory(kernel, plan.graph)
    if specialised:
        fitting = kernel.target.multiprocessor_shared_bytes // kernel.shared_bytes
        tiling.resident_cubes = 1 if specialised.is_alone else min(fitting, _MOST_RESIDENT_CUBES)
    return tiling


def _lay_out_memory(kernel: ir.Kernel, graph: DefUseGraph) -> None:
    """If that is short, the error points at the largest tile."""
    tiles = [(tile, op.location) for op in graph.ops for tile in op.results if tile.shape]
    try:
        lay_out_memory(kernel)
    except UnsupportedError as error:
        if not tiles:
            raise
        tile, location = max(tiles, key=lambda x: math.prod(x[0].shape) * x[0].type.bytes)
        advice = f"Use smaller or fewer tiles; the largest has the shape {tile.shape}"
        raise UnsupportedError(f"{error.message}. {advice}", location) from None


def _look_ahead(kernel: ir.Kernel, lowering: Lowering) -> None:
    """A CPU's caches do this by themselves."""
    plan, by_loop = lowering.plan, defaultdict(list)
    held = [] if plan.is_tight else plan.loads_for_products()
    for load in () if kernel.target.vector_bytes else [*plan.direct_loads, *held]:
        if not plan.graph.loops_around(load):
            continue
        if obstacle := lookahead.obstacle(plan, load):
            lowering.team.notes.add(load.location, f"this load is not pipelined: {obstacle}")
        else:
            by_loop[plan.graph.parent[load]].append(load)
    for loop, loads in by_loop.items():
        lookahead.look_ahead(lowering, loop, loads, kernel.hints.stages if kernel.hints else 0)
    lowering.team.scratch_bytes = plan.scratch_bytes


def _trace(kernel: ir.Kernel, builder: ir.Builder) -> Trace:
    target = kernel.target
    if target is ir.targets.SIM:  # which is far quicker if all planes can take each step together
        target = replace(target, features=frozenset())
    trace = Trace(target, builder, kernel.index_type, is_checked=target.is_simulated)
    trace.trusts_indices = not target.is_simulated

    def inline(function: Any, args: Any, kwargs: Any) -> Any:
        return compile_call(replace(trace), function, args, kwargs)

    trace.inline = inline
    return trace


def _require_uniform_operands(kernel: ir.Kernel) -> None:
    uniformity = Uniformity(kernel)
    for op in (op for op in ir.walk(kernel.body) if op.opcode in opcodes.ON_TILES):
        if any(uniformity.of(scalar) < ir.Scope.CUBE for scalar in scalars_of(op.operands)):
            raise CompileError(
                "a tile belongs to the whole cube, but a number that it meets here may differ "
                "between units. Pass the number through cl.uniform() if it is the same for all",
                op.location,
            )
