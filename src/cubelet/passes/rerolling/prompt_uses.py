"""Moves arithmetic up to the values that it consumes, so that those need not all be kept.

`sum(x[i] for i in ...)` makes all its loads, then all its additions. This makes them take turns.
"""

from collections import defaultdict

from cubelet import ir
from cubelet.passes.hoisting import can_speculate

_FAR = 256  # operations
_FEW_USERS = 4
_LONGEST_FOLLOWING = 16  # or a counter that starts from a distant value would run ahead of its uses


def with_prompt_uses(ops: ir.Region) -> ir.Region:
    makers = {value: position for position, op in enumerate(ops) for value in op.results}
    sources = [
        {makers[x] for inner in ir.walk([op]) for x in inner.operands if x in makers} for op in ops
    ]
    users = defaultdict(list)
    for position, made in enumerate(sources):
        for source in made:
            users[source].append(position)

    moved: dict[int, int] = {}  # how many operations lie between each and a distant value
    for position, made in enumerate(sources):
        shared = max((x for x in made if len(users[x]) > _FEW_USERS), default=-1)
        steps = [
            0 if position - x > _FAR else moved.get(x, _LONGEST_FOLLOWING) + 1
            for x in made
            if x > shared
        ]
        if steps and min(steps) <= _LONGEST_FOLLOWING and can_speculate(ops[position]):
            moved[position] = min(steps)

    output = []
    for position in range(len(ops)):
        ready = [] if position in moved else [position]
        while ready:
            output.append(ops[placed := ready.pop()])
            for user in reversed(users[placed]):
                sources[user].remove(placed)
                if user in moved and not sources[user]:
                    ready.append(user)
    return output
