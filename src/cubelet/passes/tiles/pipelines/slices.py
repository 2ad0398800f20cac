"""The part of a kernel that says where its loads are, which can run ahead of the rest."""

from __future__ import annotations

from collections.abc import Collection

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.ir.nodes import written
from cubelet.passes import dead_code
from cubelet.passes.tiles.adding_stores import adds
from cubelet.passes.tiles.barriers import GLOBAL, memory_of
from cubelet.passes.tiles.graph import DefUseGraph
from cubelet.passes.tiles.planning import TilePlan

_MASKS = opcodes.CHECK_BOUNDS, opcodes.AND


def writes_global_memory(op: ir.Op) -> bool:
    return not op.regions and GLOBAL in memory_of(written([op]))


def obstacle(plan: TilePlan, scope: ir.Region, load: ir.Op) -> str | None:
    """Why the load cannot be made early, anywhere in `scope`."""
    graph, inside = plan.graph, list(ir.walk(scope))
    if load.buffer.space is not ir.Space.GLOBAL:
        return "it is not from global memory"
    stores = [op for op in inside if writes_global_memory(op) and graph.may_precede(op, load)]
    if load.buffer in written(stores):
        return "a store to its tensor may come before it"
    if not (plan.restrict or all(map(adds, stores))):
        return "a store may come before it, and arguments may overlap"
    if any(_may_hear_from_other_cubes(op) and graph.may_precede(op, load) for op in inside):
        return "an atomic or a barrier before it may be waiting for another cube's stores"
    needed = dead_code.needed_by(scope, [load])
    if not all(op is load or _can_run_early(op) for op in inside if op in needed):
        return "its place, or whether it is reached, depends on a tile or on the cube's own memory"
    stored = written(scope)
    if any(op.opcode is opcodes.LOAD and op.buffer in stored for op in inside if op in needed):
        # Nothing would hold a later store back until the copy that runs ahead had read it.
        return "its place, or whether it is reached, depends on a tensor that the kernel changes"
    return None


def _may_hear_from_other_cubes(op: ir.Op) -> bool:
    if function := op.attributes.get("function"):
        return any(map(_may_hear_from_other_cubes, ir.walk(function.body)))
    is_within_the_cube = op.opcode in (opcodes.SYNC_CUBE, opcodes.SYNC_PLANE) or (
        "order" in op.attributes and op.buffer.space is ir.Space.SHARED
    )
    return ir.Effect.SYNCHRONISES in op.opcode.effects and not is_within_the_cube


def _can_run_early(op: ir.Op) -> bool:
    if op.opcode is opcodes.LOAD:
        return op.buffer.space in (ir.Space.GLOBAL, ir.Space.CONSTANT)
    return op.opcode.is_pure or bool(op.regions or op.target) or op.opcode is opcodes.CHECK_BOUNDS


class Slice:
    """A copy of `scope`, with only what those loads need."""

    def __init__(self, scope: ir.Region, loads: Collection[ir.Op]) -> None:
        self._loads, cloner = loads, Cloner()
        self.body = cloner.region(scope)
        needed = dead_code.needed_by(self.body, [cloner.targets[load] for load in loads])
        dead_code.keep_only(self.body, needed)
        self.originals = {copy: op for op, copy in cloner.targets.items() if copy in needed}

    def instance(self, cloner: Cloner) -> tuple[ir.Region, dict[ir.Op, ir.Op]]:
        """Another copy, and the original of each of its operations."""
        body = cloner.region(self.body)
        return body, {cloner.targets[copy]: op for copy, op in self.originals.items()}

    def taken_over(self, graph: DefUseGraph) -> set[ir.Op]:
        """The loads, with the checks and masks that only they need. The copy reports faults."""
        found = set(self._loads)
        for op in reversed(self.originals.values()):
            users = graph.uses[op.result] if op.opcode in _MASKS else []
            if users and found.issuperset(users):
                found.add(op)
        return found
