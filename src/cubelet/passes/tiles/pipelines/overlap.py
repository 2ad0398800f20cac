"""Keeps the matrix unit busy while consumers do other things."""

from __future__ import annotations

from functools import partial

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import hardware as hw
from cubelet.lang.dtypes import i32
from cubelet.passes.tiles.control import Variable, when
from cubelet.passes.tiles.graph import tiles_of
from cubelet.passes.tiles.lowering import Lowering
from cubelet.passes.tiles.pipelines.rings import ProducerLoad, RingOperand
from cubelet.passes.tiles.slots import Staged

_MOST_RUNNING = 7  # products that a wait can leave running


def wait_for_all_but(count: int) -> None:
    hw.mma_wait(min(count, _MOST_RUNNING))


def group_products(lowering: Lowering, loop: ir.Op) -> list[ir.Op]:
    return list(filter(lowering.plan.is_of_groups, loop.regions[0]))


def is_straight(loop: ir.Op, first: ir.Op, last: ir.Op) -> bool:
    """Whether a step that reaches the first also reaches the last."""
    (body,) = loop.regions
    return not ir.leaves([loop]) and not ir.leaves(body[body.index(first) : body.index(last)])


def summed_products(lowering: Lowering, loop: ir.Op, loads: list[ir.Op]) -> list[ir.Op]:
    """If the loop only sums group products of those loads, they may run into the next step."""
    products, plan = group_products(lowering, loop), lowering.plan
    others = {op for op in ir.walk([loop]) if op.opcode in opcodes.ON_TILES} - {*products, *loads}
    if others or not products or any(load.result not in plan.never_held for load in loads):
        return []
    if not all(tile.op in loads for op in products for tile in op.operands[:2]):
        return []
    for op in products:
        # Instructions of one shape may add to the same sums without a wait between them.
        alike = [x for x in products if x.attributes["types"] == op.attributes["types"]]
        if not lowering.accumulates_alone(op, loop, but=alike):
            return []
    first = min(loads, key=loop.regions[0].index)
    return products if is_straight(loop, first, products[-1]) else []


def overlap_steps(lowering: Lowering, loop: ir.Op, feeds: list[ProducerLoad]) -> bool:
    """Says whether it could. Each stage is then released a step late."""
    products = summed_products(lowering, loop, [feed.load for feed in feeds])
    if not products or min(feed.stages for feed in feeds) < 2:
        return False
    unreleased = [Variable(i32, -1) for _ in feeds]

    def release(pending: int, is_last: bool) -> None:
        wait_for_all_but(pending)
        for feed, stage in zip(feeds, unreleased, strict=True):
            with when((previous := stage.value) >= 0):
                feed.ring.release(previous)
            stage.value = -1 if is_last else feed.current

    lowering.unfinished.update(products)
    lowering.after[products[-1]].append(partial(release, len(products), False))
    lowering.after[loop].append(partial(release, 0, True))
    return True


def finish_late(lowering: Lowering, region: ir.Region, passages: list[RingOperand]) -> None:
    """Each product runs until something needs it. Its stages are released only then."""
    running: list[ir.Op] = []

    def finish(count: int, after: ir.Op) -> None:
        finished, running[:] = running[:count], running[count:]
        if finished:
            done, steps = [x for x in passages if x.last_use in finished], lowering.after[after]
            if done and after not in lowering.plan.multipliers:
                # This ends at once. But it is a loop, and ptxas moves no wait for MMAs past one.
                steps.append(done[0].wait_until_full)
            steps.append(partial(wait_for_all_but, len(running)))
            steps += [partial(lowering.has_read_stages, op) for op in finished]
            steps += [passage.release for passage in done]

    for op, following in zip(region, [*region[1:], None], strict=True):
        if _can_run_late(lowering, op):
            lowering.unfinished.add(op)
            running.append(op)
        else:
            lowering.after[op] += [x.release for x in passages if x.last_use is op]
        needed = [n for n, x in enumerate(running, 1) if _must_precede(lowering, x, following)]
        finish(max(needed, default=0), op)


def _can_run_late(lowering: Lowering, op: ir.Op) -> bool:
    """Not if it borrows scratch memory, or if its result goes to a stage at once."""
    plan = lowering.plan
    if not plan.is_of_groups(op):
        return False
    operands = range(plan.takes_registers(op), 2)
    is_staged = all(Staged(op.operands[n], plan.forms(op, n)[0]) in plan.staged for n in operands)
    return is_staged and not plan.stages_of(op)


def _must_precede(lowering: Lowering, product: ir.Op, op: ir.Op | None) -> bool:
    if op is None or ir.leaves([op]):
        return True
    inside, homes = list(ir.walk([op])), lowering.homes
    if any(x in lowering.plan.multipliers and not _can_run_late(lowering, x) for x in inside):
        return True
    if op.regions and any(x in lowering.plan.multipliers for x in inside):
        return True
    slots = lowering.plan.slots.items()
    read = {slot for staged, slot in slots if staged.tile in product.operands[:2]}
    if any(slot in read and staged.tile.op in inside for staged, slot in slots):
        return True  # another tile takes the place of its operand
    made = {homes.get(tile) for x in inside for tile in tiles_of(x.results + x.params)}
    used = {homes.get(tile) for x in inside for tile in tiles_of(x.operands)}
    overwrites_a = lowering.plan.takes_registers(product) and homes[product.operands[0]] in made
    return overwrites_a or homes[product.result] in made | used
