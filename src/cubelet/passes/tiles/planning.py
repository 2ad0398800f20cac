"""Decides, before any code is built, how many units there are and where each tile is kept."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.layouts import Layout
from cubelet.passes.alignment import Factors
from cubelet.passes.tiles import shares
from cubelet.passes.tiles.graph import MAPS, DefUseGraph, tiles_of
from cubelet.passes.tiles.inference import Inference
from cubelet.passes.tiles.multipliers import choice
from cubelet.passes.tiles.multipliers.groups import GroupMultiplier
from cubelet.passes.tiles.multipliers.parts import Multiplier, StageForm
from cubelet.passes.tiles.notes import Notes
from cubelet.passes.tiles.slots import SharedSlot, Staged, assign, total_bytes
from cubelet.passes.tiles.windows import Window

_LEAST_SCRATCH_BYTES = 1024
_MOST_SCRATCH_BYTES = 36 * 1024  # more would keep other cubes off the multiprocessor
_ALIGNMENT_SLACK = 1024


@dataclass
class TilePlan:
    target: ir.Target
    graph: DefUseGraph
    factors: Factors
    units: int  # that hold tiles
    multipliers: dict[ir.Op, Multiplier]
    room: int  # bytes of shared memory, for slots and scratch
    restrict: bool
    staged: list[Staged] = field(default_factory=list)
    slots: dict[Staged, SharedSlot] = field(default_factory=dict)
    never_held: set[ir.Value] = field(default_factory=set)  # loads that go straight to a stage
    layouts: dict[ir.Value, Layout] = field(default_factory=dict)
    map_layouts: dict[ir.Op, Layout] = field(default_factory=dict)
    least_scratch_bytes: int = _LEAST_SCRATCH_BYTES
    is_tight: bool = False  # operands go through shared memory a part of K at a time

    def takes_registers(self, op: ir.Op) -> bool:
        """Whether that product takes A as it is held."""
        wanted = self.left_layout(op)
        return wanted is not None and self.layouts.get(op.operands[0]) == wanted

    def left_layout(self, op: ir.Op) -> Layout | None:
        is_barred = self.is_tight or op.attributes["transposed"][0]
        is_barred |= op.operands[0].type is not op.attributes["types"][0]
        return None if is_barred else self.multipliers[op].left_layout

    def reads(self, product: ir.Op, staged: Staged) -> bool:
        operands = range(self.takes_registers(product), 2)
        return any(staged == (product.operands[n], self.forms(product, n)[0]) for n in operands)

    def is_of_groups(self, op: ir.Op) -> bool:
        return isinstance(self.multipliers.get(op), GroupMultiplier)

    @property
    def has_groups(self) -> bool:
        return any(map(self.is_of_groups, self.multipliers))

    def is_made_between_products(self, tile: ir.Value) -> bool:
        """In a loop of several. With a stage of its own, they can run while the units go on."""
        maker, graph = tile.op, self.graph
        if maker is None or maker.regions or not graph.loops_around(maker):
            return False
        return sum(map(self.is_of_groups, graph.region[maker])) > 2

    @property
    def direct_loads(self) -> list[ir.Op]:
        return [x for x in self.graph.of_kind(opcodes.TILE_LOAD) if x.result in self.never_held]

    def stages_of(self, load: ir.Op) -> list[Staged]:
        return [staged for staged in self.staged if staged.tile is load.result]

    def forms(self, op: ir.Op, operand: int, depth: int = 0) -> tuple[StageForm, StageForm]:
        """Of a product's operand: as its tile is stored, and as the matrix unit reads that."""
        form = self.multipliers[op].form(operand, depth or self.multipliers[op].product.depth)
        return form.stored(op.attributes["transposed"][operand]), form

    def layout_for_memory(self, window: Window, held: Layout) -> Layout:
        """The one that it is held in, unless each access of a plane would then be in pieces."""
        width = window.widest(self.factors, self.target)
        natural = shares.blocked_layout(window.shape, self.units, window.fastest, width)
        have, could = (
            shares.contiguous_per_plane(layout[window.fastest], self.target.plane_dim)
            * window.buffer.element.bytes
            for layout in (held, natural)
        )
        is_scattered = have <= shares.LINE_BYTES // 2 and could >= 4 * shares.LINE_BYTES
        run_bytes = held[window.fastest].neighbours * window.buffer.element.bytes
        is_scattered |= run_bytes > 2 * shares.LINE_BYTES  # as after a scan
        is_global = window.buffer.space is ir.Space.GLOBAL and window.is_contiguous(window.fastest)
        is_large = math.prod(window.shape) >= self.units * width and not self.target.vector_bytes
        is_sums = any(held == multiplier.layout for multiplier in self.multipliers.values())
        return natural if is_scattered and is_global and is_large and not is_sums else held

    def loads_for_products(self) -> list[ir.Op]:
        """Those that go to registers, at each step of a loop that also multiplies, or that asks."""
        graph = self.graph
        loops = {loop for op in self.multipliers for loop in graph.loops_around(op)[:1]}
        loads = (
            op
            for op in graph.of_kind(opcodes.TILE_LOAD)
            if graph.parent.get(op) in loops or op.attributes.get("runs_ahead")
        )
        return [op for op in loads if op.result not in self.never_held]

    @property
    def free_bytes(self) -> int:
        return self.room - total_bytes(self.slots.values())

    @property
    def spare_bytes(self) -> int:
        """For more stages."""
        return self.free_bytes - self.least_scratch_bytes

    @property
    def scratch_bytes(self) -> int:
        is_greedy = self.is_tight or self.target.vector_bytes
        most = self.free_bytes if is_greedy else min(self.free_bytes, _MOST_SCRATCH_BYTES)
        return max(most, self.least_scratch_bytes)


def make_plan(kernel: ir.Kernel, target: ir.Target, notes: Notes) -> TilePlan:
    graph, hints = DefUseGraph(kernel.body), kernel.hints
    units = kernel.cube_dim if hints is None else choice.unit_count(graph, target, hints.planes)
    multipliers = choice.multipliers(graph, target, units, notes)
    free_bytes = target.max_shared_bytes - _users_shared_bytes(graph) - _ALIGNMENT_SLACK
    free_bytes -= sum(
        x.own_bytes for x in {x.product.sums: x for x in multipliers.values()}.values()
    )
    for is_tight in False, True:
        plan = TilePlan(
            target,
            graph,
            Factors(kernel),
            units,
            multipliers,
            free_bytes,
            kernel.restrict,
            is_tight=is_tight,
        )
        _place_tiles(kernel, plan)
        if plan.spare_bytes >= 0:
            break
    _note_gathers(plan, notes)
    return plan


def _note_gathers(plan: TilePlan, notes: Notes) -> None:
    operands = {tile for product in plan.multipliers for tile in product.operands[:2]}
    for op in plan.graph.of_kind(*MAPS) if not plan.target.vector_bytes else ():
        is_gather = any(x.space is ir.Space.GLOBAL for x in op.attributes["function"].read())
        if is_gather and operands.intersection(op.results) and plan.graph.loops_around(op):
            notes.add(op.location, "this load is not pipelined: it gathers element by element")


def _users_shared_bytes(graph: DefUseGraph) -> int:
    bodies = (op.attributes["function"].body for op in graph.ops if "function" in op.attributes)
    ops = [*graph.ops, *(op for body in bodies for op in ir.walk(body))]
    buffers = {x for op in ops for x in op.buffers if x.space is ir.Space.SHARED}
    return sum(buffer.bytes + -buffer.bytes % buffer.alignment for buffer in buffers)


def _place_tiles(kernel: ir.Kernel, plan: TilePlan) -> None:
    graph = plan.graph
    for load in () if plan.is_tight else graph.of_kind(opcodes.TILE_LOAD):
        uses = graph.uses[load.result]
        if all(op in plan.multipliers and load.result not in op.operands[2:] for op in uses):
            plan.never_held.add(load.result)
    anchors = {op.result: multiplier.layout for op, multiplier in plan.multipliers.items()}
    for op, multiplier in plan.multipliers.items():  # A is better made where it is needed
        a, layout = op.operands[0], plan.left_layout(op)
        is_made_here = (
            a.op is not None
            and a.op.opcode is opcodes.TILE_MAP
            and not _outlasts_a_loop(graph, a, op)
        )
        if (
            layout
            and is_made_here
            and multiplier.product.are_k_major[0]
            and not choice.follows_a_product(a)
        ):
            anchors.setdefault(a, layout)
    inference = Inference(kernel, graph, plan.units, anchors, plan.never_held)
    plan.layouts, plan.map_layouts = inference.layouts, inference.of_maps

    needs = [_LEAST_SCRATCH_BYTES]
    for op in graph.of_kind(opcodes.TILE_REDUCE, opcodes.TILE_SCAN):
        needs.append(plan.units * sum(tile.type.bytes for tile in tiles_of(op.operands)))
    for op in () if plan.is_tight else plan.multipliers:
        needs.append(0)
        for operand in range(plan.takes_registers(op), 2):
            tile, form = op.operands[operand], plan.forms(op, operand)[0]
            is_kept = plan.is_made_between_products(tile) or _outlasts_a_loop(graph, tile, op)
            if tile in plan.never_held or is_kept:
                plan.staged += {Staged(tile, form)} - {*plan.staged}
            else:
                needs[-1] += form.bytes
    plan.slots = assign(graph, plan.staged)
    plan.least_scratch_bytes = max(needs)


def _outlasts_a_loop(graph: DefUseGraph, tile: ir.Value, use: ir.Op) -> bool:
    maker = tile.op
    assert maker is not None
    return not maker.regions and len(graph.loops_around(use)) > len(graph.loops_around(maker))
