"""All units load for a later step of a loop, and then multiply this step's operands.

Asynchronous copies (`cp.async`) go to a ring of stages. Other loads wait in registers for a step.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.lang import hardware as hw
from cubelet.lang import maths, tracing
from cubelet.lang.dtypes import bool_, index
from cubelet.lang.memory import sync_cube
from cubelet.lang.values import Value
from cubelet.passes.tiles import exchanges, shares, slots, staging, windows
from cubelet.passes.tiles.barriers import GLOBAL
from cubelet.passes.tiles.control import Variable, counted_loop, when
from cubelet.passes.tiles.graph import rebuilt
from cubelet.passes.tiles.lowering import Lowering
from cubelet.passes.tiles.multipliers.planes import PlaneMultiplier
from cubelet.passes.tiles.pipelines import overlap, slices
from cubelet.passes.tiles.pipelines.straight_loads import StraightLoad
from cubelet.passes.tiles.planning import TilePlan
from cubelet.passes.tiles.windows import Window

_USUAL_STAGES = 4
_SMALL_CUBE_UNITS = 128
_MOST_WAITING_BYTES = 128  # of one load, in a unit's registers


def obstacle(plan: TilePlan, load: ir.Op) -> str | None:
    """For a load in a loop."""
    loop = plan.graph.parent[load]
    if loop.opcode is not opcodes.LOOP or ir.leaves([loop]):
        return "a branch, `continue` or `return` in its loop may pass it by"
    tile_bytes = math.prod(load.result.shape) * load.result.type.bytes
    if load.result not in plan.never_held and tile_bytes > _MOST_WAITING_BYTES * plan.units:
        return "it is too large to wait in registers"
    return slices.obstacle(plan, [loop], load)


class _Scout:
    """Takes a loop's steps on its own, for the sake of their loads."""

    def __init__(self, lowering: Lowering, loop: ir.Op, loads: list[ir.Op]) -> None:
        self._lowering, self._loads, self._slice = lowering, loads, slices.Slice([loop], loads)
        lowering.instead |= dict.fromkeys(self._slice.taken_over(lowering.plan.graph), lambda: None)

    def start(self) -> None:
        starts = (Value.of(self._lowering.scalar(x)) for x in self._slice.body[0].operands)
        self._carried = [Variable(start.dtype, start) for start in starts]
        self._goes_on = Variable(bool_, True)

    def step(self, load: Callable[[ir.Op, ir.Op], None]) -> None:
        """`load` gets each of the loads, and its copy in this step."""
        builder, cloner = tracing.current().builder, Cloner()
        with when(self._goes_on.value):
            cloner.values |= self._lowering.scalars
            values = (variable.value.ir for variable in self._carried)
            cloner.values |= zip(self._slice.body[0].params, values, strict=True)
            (block,), originals = self._slice.instance(cloner)
            block.opcode, block.operands, block.params = opcodes.BLOCK, [], []

            def rule(op: ir.Op) -> None:
                if op.target is block:
                    self._goes_on.value = op.opcode is opcodes.REPEAT
                    for variable, value in zip(self._carried, op.operands, strict=False):
                        variable.value = Value.of(value)
                    builder.jump(opcodes.EXIT, block)
                elif originals[op] in self._loads:
                    load(originals[op], op)
                else:
                    rebuilt(op, rule)

            rebuilt(block, rule)


def look_ahead(lowering: Lowering, loop: ir.Op, loads: list[ir.Op], stages: int) -> None:
    plan, target = lowering.plan, lowering.team.target
    for steps in lowering.before[loop], lowering.after[loop]:
        steps.append(partial(lowering.keep_from_unit_code, {op.buffer for op in loads}))
    if held := [op for op in loads if op.result not in plan.never_held]:
        _ThroughRegisters(lowering, loop, held)
    if not (loads := [op for op in loads if op not in held]):
        return
    can_copy = target.supports(ir.Feature.ASYNC_COPIES) and all(
        staging.can_copy(window, staged.form, window.widest(plan.factors, target))
        for load in loads
        for window in [Window.of(load)]
        for staged in plan.stages_of(load)
    )
    own = [plan.slots[staged] for load in loads for staged in plan.stages_of(load)]
    running = overlap.summed_products(lowering, loop, loads)
    wanted = stages or _usual_stages(plan, own) + bool(running)
    if can_copy and (count := slots.add_stages(own, wanted, plan.spare_bytes)) > 1:
        _ThroughStages(lowering, loop, loads, count, running if count > 2 else [])
        return
    if can_copy and stages != 1:
        lowering.team.notes.add(loop.location, slots.ONE_STAGE_NOTE)
    if target.supports(ir.Feature.ASYNC_COPIES) and not can_copy:
        lowering.team.notes.add(
            loop.location,
            "this loop's loads pass through registers, since asynchronous copies need aligned "
            "rows, `pad=0` and operands that lie as the matrix unit reads them",
        )
    _ThroughRegisters(lowering, loop, loads)


def _usual_stages(plan: TilePlan, own: list[slots.SharedSlot]) -> int:
    """One fewer, if a multiprocessor then holds two small cubes, which hide each other's waits."""
    step_bytes = sum(slot.form.bytes for slot in set(own))
    fitting = (
        plan.target.multiprocessor_shared_bytes // 2 - plan.least_scratch_bytes
    ) // step_bytes
    is_small = plan.units <= _SMALL_CUBE_UNITS and not plan.has_groups
    return _USUAL_STAGES - (is_small and fitting == _USUAL_STAGES - 1)


class _ThroughStages:
    def __init__(
        self, lowering: Lowering, loop: ir.Op, loads: list[ir.Op], count: int, running: list[ir.Op]
    ) -> None:
        """The `running` products go on into the next step, which keeps one more stage in use."""
        self._lead = count - 1 - bool(running)  # the steps by which copies are ahead
        self._lowering, self._count, self._scout = lowering, count, _Scout(lowering, loop, loads)
        plan = lowering.plan
        self._slots = {x: plan.slots[x] for op in loads for x in plan.stages_of(op)}
        self._widths = {
            op: Window.of(op).widest(plan.factors, lowering.team.target) for op in loads
        }
        lowering.before[loop].append(self._start)
        lowering.instead[loads[0]] = self._step
        if running:
            lowering.unfinished.update(running)
            lowering.after[running[-1]].append(partial(overlap.wait_for_all_but, len(running)))
            lowering.after[loop].append(hw.mma_wait)
        lowering.after[loop].append(self._end)
        # A cube that is alone has nothing else to run, so it meets and refills between its MMAs.
        # Its planes have drifted apart by the refill, so that some multiply while others copy.
        (body,) = loop.regions
        first = next((op for op in body[body.index(loads[0]) :] if op in plan.multipliers), None)
        self._refills_midway = (
            plan.units > _SMALL_CUBE_UNITS
            and count > 2
            and first is not None
            and isinstance(multiplier := plan.multipliers[first], PlaneMultiplier)
            and overlap.is_straight(loop, loads[0], first)
            and multiplier.interrupt(self._meet, self._refill)
        )

    @property
    def _buffers(self) -> list[ir.Buffer]:
        return [slot.memory.buffer for slot in self._slots.values()]

    def _end(self) -> None:
        hw.wait_copies()
        self._lowering.team.touch(reads=self._buffers)

    def _start(self) -> None:
        self._lowering.team.touch(reads=[GLOBAL], writes=self._buffers)
        self._scout.start()
        for stage in counted_loop(self._lead, unrolls=False):
            self._copy(stage)
        self._free = Variable(index, self._lead)
        if self._refills_midway:
            hw.wait_copies(self._lead - 1)
            sync_cube()

    def _copy(self, stage: Value | int) -> None:
        def load(op: ir.Op, copy: ir.Op) -> None:
            window = Window.of(copy)
            for staged in self._lowering.plan.stages_of(op):
                destination, width = self._slots[staged].memory[stage], self._widths[op]
                staging.from_window(self._lowering.team, window, destination, width, copies=True)

        self._scout.step(load)
        hw.commit_copies()

    def _following(self, stage: Value) -> Any:
        return maths.select(stage == self._count - 1, 0, stage + 1)

    def _meet(self) -> None:
        hw.wait_copies(self._lead - 1 - self._refills_midway)
        if self._lowering.plan.has_groups:
            hw.fence_async()
        sync_cube()

    def _refill(self) -> None:
        self._copy(self._refilled)

    def _step(self) -> None:
        """The barrier says both that the oldest stage is full, and that another is free."""
        free = self._refilled = self._free.value
        if not self._refills_midway:
            self._meet()
            self._refill()
        self._free.value = oldest = self._following(free)
        if self._lead < self._count - 1:
            oldest = self._following(oldest)
        for staged, slot in self._slots.items():
            self._lowering.use_stage(staged, slot.memory[oldest])


class _ThroughRegisters:
    def __init__(self, lowering: Lowering, loop: ir.Op, loads: list[ir.Op]) -> None:
        self._lowering, self._scout, team = lowering, _Scout(lowering, loop, loads), lowering.team
        self._arrivals: dict[ir.Op, windows.PendingLoad] = {}
        self._straight: dict[ir.Op, StraightLoad] = {}
        for op in loads:
            self._plan(op)
        lowering.before[loop] += [load.begin for load in self._straight.values()]
        lowering.before[loop] += [partial(team.touch, [GLOBAL]), self._scout.start]
        lowering.before[loop] += [self._aim, self._start]
        staged = [x for op in loads for x in lowering.plan.stages_of(op)]
        lowering.after[loads[-1]].append(partial(self._pass_barrier, staged))
        if self._arrivals:
            lowering.after[loads[-1]].append(self._aim)
        else:  # the next step's bounds are checked while this step's loads are on their way
            lowering.before[loads[0]].append(self._aim)
        lowering.after[loads[-1]].append(self._start)

    def _plan(self, op: ir.Op) -> None:
        lowering, window = self._lowering, Window.of(op)
        plan, team = lowering.plan, lowering.team
        width, staged = window.widest(plan.factors, team.target), plan.stages_of(op)
        is_direct = op.result in plan.never_held and len(staged) == 1
        if is_direct and team.target.waits_where_branches_join and not team.target.is_simulated:
            load = StraightLoad(team, op, staged[0].form, width)
            if load.is_possible:
                self._straight[op] = load
                lowering.instead[op] = partial(lowering.fill_own_stage, staged[0], load.finish)
                return
        layout = shares.blocked_layout(window.shape, team.units, window.fastest, width)
        share = team.share(window.shape, plan.layouts.get(op.result, layout), op.result.type)
        self._arrivals[op] = windows.PendingLoad(team, window, share)
        lowering.instead[op] = partial(self._arrive, op)

    def _pass_barrier(self, staged: list[slots.Staged]) -> None:
        """If the product's barrier came after the next loads, it might wait for them."""
        stages = self._lowering.stages
        self._lowering.team.touch(reads=[stages[x].buffer for x in staged if x in stages])

    def _arrive(self, op: ir.Op) -> None:
        lowering, share = self._lowering, self._arrivals[op].finish()
        if op.result in lowering.plan.never_held:
            lowering.stage(op.result, share)
        else:
            exchanges.copy(lowering.team, share, lowering.share(op.result))

    def _aim(self) -> None:
        def aim(op: ir.Op, copy: ir.Op) -> None:
            if op in self._straight:
                self._straight[op].aim(copy)
            else:
                self._arrivals[op].start(Window.of(copy))

        self._scout.step(aim)
        for load in self._straight.values():
            load.locate()

    def _start(self) -> None:
        for load in self._straight.values():
            load.start()
