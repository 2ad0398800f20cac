"""Replaces each tile operation by the code with which a unit does its part."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable
from functools import partial
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.layouts import Axis, Digit, Layout, holders
from cubelet.lang import tracing
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import Value
from cubelet.passes.tiles import (
    coalescing,
    exchanges,
    maps,
    shares,
    single_effects,
    staging,
    windows,
)
from cubelet.passes.tiles.adding_stores import adds
from cubelet.passes.tiles.barriers import memory_of
from cubelet.passes.tiles.control import counted_loop
from cubelet.passes.tiles.graph import jump_arguments, rebuilt, scalars_of, tiles_of
from cubelet.passes.tiles.inference import operand_layout, result_layout
from cubelet.passes.tiles.multipliers.parts import Stage
from cubelet.passes.tiles.operands import k_axis
from cubelet.passes.tiles.planning import TilePlan
from cubelet.passes.tiles.reductions import Combination
from cubelet.passes.tiles.shares import PackedShare, Share
from cubelet.passes.tiles.slots import Staged
from cubelet.passes.tiles.team import SCRATCH, Team
from cubelet.passes.tiles.windows import Window

_Step = Callable[[], object]
_ATOMICS = opcodes.ATOMIC, opcodes.ATOMIC_LOAD


class Lowering:
    """A pipeline takes over some operations through `instead`, and adds steps around others."""

    def __init__(self, kernel: ir.Kernel, plan: TilePlan, team: Team) -> None:
        self._kernel, self.plan, self.team = kernel, plan, team
        self.before: defaultdict[ir.Op, list[_Step]] = defaultdict(list)
        self.at_entry: dict[ir.Op, _Step] = {}  # of a loop, once its first tiles are in place
        self.instead: dict[ir.Op, _Step] = {}
        self.instead_of_staging: dict[Staged, Callable[[Share], None]] = {}
        self.after: defaultdict[ir.Op, list[_Step]] = defaultdict(list)
        self.unfinished: set[ir.Op] = set()  # products that other steps begin and finish
        self.stages: dict[Staged, Stage] = {}
        self._unmarked: set[Staged] = set()  # whose pipeline has barriers of its own
        self.homes = coalescing.coalesce_registers(kernel.body, plan.graph, plan.layouts)
        self._shares: dict[ir.Value, Share] = {}
        self._pairs: dict[ir.Value, PackedShare] = {}  # by their homes
        self._kept_layouts: dict[ir.Buffer, Layout] = {}
        self.scalars: dict[ir.Value, ir.Value] = {}  # what has replaced each
        self._steering, self._written = plan.graph.steering(), kernel.written()
        unit_ops = (op for op in plan.graph.ops if op.opcode not in opcodes.ON_TILES)
        self._of_unit_code = set() if kernel.hints else {x for op in unit_ops for x in op.buffers}
        self._handlers: dict[ir.Opcode, Callable[[ir.Op], None]] = {
            opcodes.TILE_MAP: self._map,
            opcodes.TILE_VISIT: self._map,
            opcodes.TILE_LOAD: self._load,
            opcodes.TILE_STORE: self._store,
            opcodes.TILE_TAKE: self._take,
            opcodes.TILE_PRODUCT: self._product,
            opcodes.TILE_REDUCE: self._combine,
            opcodes.TILE_SCAN: self._combine,
            opcodes.TILE_ITEMS: self._items,
            opcodes.TILE_SHARE: self._hand_out,
            opcodes.TILE_KEEP: self._keep,
            opcodes.TILE_RECALL: self._recall,
        }

    def run(self, body: ir.Region) -> None:
        """Appends to the builder's region."""
        for op, multiplier in self.plan.multipliers.items():
            a = op.operands[0]
            is_carried = a.op is not None and a in a.op.params and a.type.bytes == 2
            if is_carried and self.plan.takes_registers(op) and self.plan.is_of_groups(op):
                self._pairs[self.homes[a]] = PackedShare.beside(self.share(a))
            loops = self.plan.graph.loops_around(op)
            if multiplier.can_postpone and loops and self.accumulates_alone(op, loops[0]):
                self.unfinished.add(op)
                self.before[loops[0]].append(multiplier.begin)
                finish = partial(multiplier.finish, self.team, self.share(op.result))
                self.after[loops[0]].append(finish)
        for op in body:
            self._lower(op)
        for op in ir.walk(tracing.current().builder.region):
            if op.regions or op.target:
                op.operands, op.params, op.results = map(
                    scalars_of, (op.operands, op.params, op.results)
                )

    def _lower(self, op: ir.Op) -> None:
        builder = tracing.current().builder
        builder.locate = lambda: op.location
        op.operands = [self.scalar(operand) for operand in op.operands]
        for step in self.before[op]:
            step()
        if op in self.instead:
            self.instead[op]()
        elif op.regions or op.target:
            self._control(op)
        else:
            self._handlers.get(op.opcode, self._unit_code)(op)
        for step in self.after[op]:
            step()
        for tile in tiles_of(op.results):
            if tile not in self.plan.never_held:
                self.stage(tile, self.share(tile))
                self._refresh_pairs([] if op.regions else [self.share(tile)])

    def _refresh_pairs(self, changed: list[Share]) -> None:
        for home, pairs in self._pairs.items():
            if self.share(home) in changed:
                pairs.refresh()

    def accumulates_alone(self, product: ir.Op, loop: ir.Op, but: Container[ir.Op] = ()) -> bool:
        """Whether it adds to its sums in place, and nothing else in the loop touches them."""
        home = self.homes[product.result]

        def is_there(tile: ir.Value) -> bool:
            return self.homes.get(tile) is home

        for op in ir.walk([loop]):
            pairs = jump_arguments(op)
            if any(is_there(receiver) != is_there(tile) for receiver, tile in pairs):
                return False
            is_other = op is not product and op not in but and not (pairs or op.regions)
            if is_other and any(map(is_there, op.operands + op.results)):
                return False
        is_staged = any(is_there(staged.tile) for staged in self.plan.staged)
        in_place = [*map(is_there, product.operands)] == [False, False, True]
        return in_place and not is_staged and not ir.leaves([loop])

    def scalar(self, value: ir.Value) -> ir.Value:
        return self.scalars.get(value, value)

    def share(self, tile: ir.Value) -> Share:
        home = self.homes[tile]
        if home not in self._shares:
            layout = self.plan.layouts[home]
            self._shares[home] = self.team.share(home.shape, layout, home.type, tile.name)
            words = shares.register_count(layout) * max(home.type.bytes / 4, 0.5)
            if words > shares.MOST_UNROLLED_REGISTERS and not self.team.target.vector_bytes:
                self.team.note(
                    f"a tile of shape {home.shape} is too large for the registers of "
                    f"{self.team.units} units, so it spills to local memory; use a smaller one"
                )
        return self._shares[home]

    def held(self, tile: ir.Value, layout: Layout) -> Share:
        return exchanges.converted(self.team, self.share(tile), layout)

    def _making(self, tile: ir.Value, layout: Layout) -> Share:
        """Where to put a result that comes in that layout. `_made` follows."""
        is_own = self.plan.layouts[tile] == layout
        return self.share(tile) if is_own else self.team.share(tile.shape, layout, tile.type)

    def _made(self, tile: ir.Value, share: Share) -> None:
        converted = exchanges.converted(self.team, share, self.plan.layouts[tile])
        exchanges.copy(self.team, converted, self.share(tile))

    def _control(self, op: ir.Op) -> None:
        team = self.team
        moves = [
            (self.held(tile, self.plan.layouts[receiver]), self.share(receiver))
            for receiver, tile in jump_arguments(op)
            if tile.shape and self.homes[receiver] is not self.homes[tile]
        ]
        for n, (source, result) in enumerate(moves):
            if any(source is other for _, other in moves):  # it is about to be overwritten
                moves[n] = team.share(source.shape, source.layout, source.dtype.element), result
                exchanges.copy(team, source, moves[n][0])
        for source, result in moves:
            exchanges.copy(team, source, result)
        self._refresh_pairs([result for _, result in moves])
        if op in self.at_entry:
            self.at_entry[op]()
        rebuilt(op, self._lower)

    def _unit_code(self, op: ir.Op) -> None:
        if self._kernel.hints is None:
            tracing.current().builder.region.append(op)
            return
        may_change = op.opcode is opcodes.LOAD and op.buffer in self._written
        may_differ = may_change and not self._steering.isdisjoint(op.results)
        may_differ |= op.opcode in _ATOMICS and bool(self.plan.graph.uses[op.result])
        self.scalars |= zip(
            op.results, single_effects.emit_once(self.team, op, may_differ), strict=True
        )

    def _access(self, reads: set[Any], writes: set[Any], step: _Step) -> None:
        self.keep_from_unit_code(reads | writes)
        self.team.touch(memory_of(reads), memory_of(writes))
        step()
        self.keep_from_unit_code(reads | writes)

    def keep_from_unit_code(self, buffers: set[Any]) -> None:
        """On each side of an access, it gives a barrier if unit code may race with that."""
        self.team.touch(writes=memory_of(buffers & self._of_unit_code & self._written))

    def _map(self, op: ir.Op) -> None:
        team, function = self.team, op.attributes["function"]
        layout = self.plan.map_layouts[op]
        pairs = zip(op.operands, op.attributes["axes"], strict=False)
        sources = [self.held(tile, shares.projected(layout, axes)) for tile, axes in pairs]
        results = [self._making(tile, layout) for tile in op.results]
        build = partial(maps.apply, self._kernel, team, op, layout, sources, results)
        self._access(function.read(), function.written(), build)
        is_partial = maps.runs_once(op) and holders(layout) < team.units
        for tile, result in zip(op.results, results, strict=True):
            has_copies = is_partial and self.plan.graph.uses[tile]
            self._made(tile, exchanges.exchanged(team, result, layout) if has_copies else result)

    def _load(self, op: ir.Op) -> None:
        team, window = self.team, Window.of(op)
        if op.result not in self.plan.never_held:
            layout = self.plan.layout_for_memory(window, self.plan.layouts[op.result])
            share = self._making(op.result, layout)
            self._access({op.buffer}, set(), lambda: windows.load(team, window, share))
            self._made(op.result, share)
            return
        for staged in self.plan.stages_of(op):
            width = window.widest(self.plan.factors, team.target)
            self.fill_own_stage(staged, partial(staging.from_window, team, window, width=width))

    def fill_own_stage(self, staged: Staged, load: Callable[[Stage], None]) -> None:
        stage = self._own_stage(staged)
        assert staged.tile.op is not None
        self._access({staged.tile.op.buffer}, {stage.buffer}, partial(load, stage))
        stage.publish()

    def _own_stage(self, staged: Staged) -> Stage:
        self.stages[staged] = self.plan.slots[staged].memory[0]
        self.stages[staged].buffer.name = staged.tile.name or "operand"
        return self.stages[staged]

    def use_stage(self, staged: Staged, stage: Stage) -> None:
        """A pipeline has filled it."""
        self.stages[staged] = stage
        self._unmarked.add(staged)

    def stage(self, tile: ir.Value, share: Share) -> None:
        """Fills the stages that the tile has of its own."""
        for staged in (x for x in self.plan.staged if x.tile is tile):
            if fill := self.instead_of_staging.get(staged):
                fill(share)
                continue
            stage = self._own_stage(staged)
            self.team.touch(writes=[stage.buffer])
            staging.from_share(self.team, share, stage)
            stage.publish()

    def _store(self, op: ir.Op) -> None:
        tile, window = op.operands[0], Window.of(op)
        source = self.held(tile, self.plan.layout_for_memory(window, self.plan.layouts[tile]))
        self._access(set(), {op.buffer}, lambda: windows.store(self.team, window, source, adds(op)))

    def _take(self, op: ir.Op) -> None:
        source, result = self.share(op.operands[0]), self.share(op.result)
        positions = self.held(op.operands[1], result.layout)
        self.team.note(f"a tile of shape {source.shape} is rearranged through shared memory")
        exchanges.take(self.team, source, result, lambda cell: positions[cell.registers])

    def _combine(self, op: ir.Op) -> None:
        tiles = tiles_of(op.operands)
        layout = operand_layout(op, self.plan.layouts[tiles[0]])
        sources = [self.held(tile, layout) for tile in tiles]
        results = [self._making(tile, result_layout(op, layout)) for tile in op.results]
        combination = Combination(self.team, op, sources, results)
        self._access(op.attributes["function"].read(), set(), combination.run)
        for tile, result in zip(op.results, results, strict=True):
            self._made(tile, result)

    def _items(self, op: ir.Op) -> None:
        (tile,) = op.operands
        share = self.held(tile, shares.replicated(tile.shape))
        for registers, result in zip(np.ndindex(*tile.shape), op.results, strict=True):
            value = share[registers]
            self.scalars[result] = (
                self.team.uniform(value) if result in self._steering else value
            ).ir

    def _hand_out(self, op: ir.Op) -> None:
        source, count = self.share(op.operands[0]), op.buffer.count
        layout = (Axis.of(Digit(self.team.units, 1), Digit(count)),)
        result = Share((math.prod(source.shape),), layout, Tensor(op.buffer, (count,), (1,)), False)
        self.team.note(f"a tile of shape {source.shape} is handed out through shared memory")
        exchanges.take(self.team, source, result, lambda cell: cell.coordinates[0])

    def _keep(self, op: ir.Op) -> None:
        tile, slot = op.operands
        layout = self._kept_layouts.setdefault(op.buffer, self.plan.layouts[tile])
        op.buffer.count = op.attributes["slots"] * shares.register_count(layout)
        exchanges.copy(self.team, self.held(tile, layout), self._slot(op.buffer, tile, slot))

    def _recall(self, op: ir.Op) -> None:
        self._made(op.result, self._slot(op.buffer, op.result, *op.operands))

    def _slot(self, buffer: ir.Buffer, tile: ir.Value, slot: ir.Value) -> Share:
        layout = self._kept_layouts[buffer]
        count = shares.register_count(layout)
        return Share(
            tile.shape, layout, Tensor(buffer, (count,), (1,), Value.of(slot) * count), False
        )

    def _product(self, op: ir.Op) -> None:
        team, multiplier, result = self.team, self.plan.multipliers[op], self.share(op.result)
        sums = self.held(op.operands[2], result.layout) if op.operands[2:] else None
        depth = multiplier.product.depth
        part = self._depth_that_fits(op) if self.plan.is_tight else depth
        operands: list[Any] = []
        if self.plan.takes_registers(op):
            operands += [self._pairs.get(self.homes[op.operands[0]]) or self.share(op.operands[0])]
        reads, borrowed = set[Hashable](), {}
        for n in range(len(operands), 2):
            stored, form = self.plan.forms(op, n, part)
            if (stage := self.stages.get(staged := Staged(op.operands[n], stored))) is not None:
                reads |= set() if staged in self._unmarked else {stage.buffer}
            else:
                stage = borrowed[n] = stored.allocate(1)[0]
                reads.add(SCRATCH)
            operands.append(stage.viewed(form))
        if borrowed and (self.plan.is_tight or not team.target.vector_bytes):
            advice = "; it is short of that, so use smaller tiles" * self.plan.is_tight
            team.note(f"an operand of this product goes from registers to shared memory{advice}")
        team.borrow([stage.buffer for stage in borrowed.values()])
        if part < depth:
            for cell in team.cells(result.layout):
                result[cell.registers] = 0 if sums is None else sums[cell.registers]
            sums = result
        for number in counted_loop(-(-depth // part), unrolls=False):
            team.touch(writes=reads & {SCRATCH})
            for n, stage in borrowed.items():
                share = self.share(op.operands[n])
                staging.from_share(team, share, stage, k_axis(op, n), number * part)
                stage.publish()
            team.touch(reads)
            if op not in self.unfinished:
                multiplier.begin()
            multiplier.multiply(team, operands[0], operands[1], sums, result)
            if op not in self.unfinished:
                multiplier.finish(team, result)

    def has_read_stages(self, product: ir.Op) -> None:
        """A barrier that came while the product was running has not freed them."""
        own = (x for x in self.stages if x.tile in product.operands[:2] and x not in self._unmarked)
        self.team.touch(reads=[self.stages[staged].buffer for staged in own])

    def _depth_that_fits(self, op: ir.Op) -> int:
        multiplier = self.plan.multipliers[op]
        depth = multiplier.product.depth
        while depth > multiplier.depth_step:
            if sum(multiplier.form(n, depth).bytes for n in (0, 1)) <= self.team.scratch_bytes:
                break
            depth = max(1 << (depth - 1).bit_length() - 1, multiplier.depth_step)
        return depth
