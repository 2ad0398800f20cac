"""Turns a very long unrolled loop back into a loop.

Every vendor's compiler takes quadratic time over a long function, and a shader's driver inlines
any pieces that it is cut into. Nothing is gained by so much unrolling either, since the code no
longer fits an instruction cache. The loop keeps several steps in its body, and their order.
"""

from cubelet import ir
from cubelet.passes.rerolling.loops import build_loop
from cubelet.passes.rerolling.matching import RepeatMatcher
from cubelet.passes.rerolling.prompt_uses import with_prompt_uses
from cubelet.passes.rerolling.scratch import count_uses
from cubelet.passes.rerolling.storage import Storage
from cubelet.passes.rerolling.weights import HEAVY, weigh

# A region that is this heavy with no long loop may have many short ones, as a triangle has.
# Unchecked code compiles faster, and was probably unrolled with care.
_CROWDED, _CROWDED_UNCHECKED, _SHORT = 3 * HEAVY, 12 * HEAVY, HEAVY // 16


def reroll_loops(kernel: ir.Kernel) -> None:
    weights: dict[ir.Op, int] = {}
    if weigh(kernel.body, kernel, weights) <= HEAVY:
        return
    storage = Storage(kernel)
    while _reroll(kernel.body, weights, storage):  # the new loops may repeat in their turn
        weigh(kernel.body, kernel, weights)
        storage.buffer_uses = count_uses(kernel.body)
    storage.finish()


def _reroll(region: ir.Region, weights: dict[ir.Op, int], storage: Storage) -> bool:
    """The innermost loops first, while their constants are still constants."""
    inner = [part for op in region if weights[op] > HEAVY for part in op.regions]
    if sum(_reroll(part, weights, storage) for part in inner):
        return True
    each = [weights[op] for op in region]
    if (repeatable := sum(each) - max(each)) <= HEAVY:
        return False
    ops = with_prompt_uses(region)
    matcher = RepeatMatcher(ops, weights, storage)
    is_crowded = repeatable > (_CROWDED if storage.kernel.checked else _CROWDED_UNCHECKED)
    for least_weight in (HEAVY, _SHORT) if is_crowded else (HEAVY,):
        output: ir.Region = []
        done = 0
        for match in matcher.matches(least_weight):
            output += [*ops[done : match.start], build_loop(match, storage)]
            done = match.end
        if done:
            region[:] = output + ops[done:]
            return True
    return False
