"""Gives lanes in lockstep a copy of the hottest code, for when all of them are in bounds.

Comparisons that nearly always come out one way are made first, once for all lanes. The copy takes
their outcome as known, so it has no masks, no checks and no divergence. A loop runs its copy for as
long as it can, then finishes as it was written.
"""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.ir.types import BOOL
from cubelet.passes.dead_code import remove_dead_code
from cubelet.passes.hoisting import can_speculate
from cubelet.passes.lane_strides import LaneStrides
from cubelet.passes.simplify import simplify

_LARGEST_COPY = 2000  # operations
_FEWEST_STORES = 4


def add_unmasked_paths(kernel: ir.Kernel, lockstep_dim: int) -> None:
    strides = LaneStrides(kernel, lockstep_dim)

    def visit(region: ir.Region) -> None:
        for position, op in enumerate(region):
            if op.opcode is opcodes.LOOP and (guess := _Guess.of(op.regions[0], strides)):
                region[position] = _split_loop(op, guess)
            else:
                for inner in op.regions:
                    if op.opcode is opcodes.IF and (guess := _Guess.of_stores(inner, strides)):
                        inner[:] = _branch(inner, guess)
                    else:
                        visit(inner)

    if guess := _Guess.of(kernel.body, strides):
        kernel.body = _branch(kernel.body, guess)
    else:
        visit(kernel.body)
    simplify(kernel)
    remove_dead_code(kernel)


class _Guess:
    """The likely outcomes of those comparisons in a region that can be made before it."""

    def __init__(self, ops: list[ir.Op], strides: LaneStrides) -> None:
        self._ops, self._strides = ops, strides
        self._late: set[ir.Value] = set()
        self.outcomes: dict[ir.Op, bool] = {}
        for op in ops:
            if not can_speculate(op) or not self._late.isdisjoint(op.operands):
                self._late.update(op.results)
            elif (outcome := self._likely(op)) is not None:
                self.outcomes[op] = outcome

    @classmethod
    def of(cls, region: ir.Region, strides: LaneStrides) -> "_Guess | None":
        ops = list(ir.walk(region))
        if len(ops) > _LARGEST_COPY or any(
            op.opcode is opcodes.LOOP or op.opcode.convergence is ir.Scope.CUBE for op in ops
        ):
            return None
        guess = cls(ops, strides)
        return guess if any(strides.of(op.result) != 0 for op in guess.outcomes) else None

    @classmethod
    def of_stores(cls, region: ir.Region, strides: LaneStrides) -> "_Guess | None":
        """For a branch that writes a block of results, each of which would test its mask."""
        stores = sum(op.opcode is opcodes.STORE for op in ir.walk(region))
        is_apt = stores >= _FEWEST_STORES and not region[-1].operands
        return cls.of(region, strides) if is_apt else None

    def _likely(self, op: ir.Op) -> bool | None:
        if op.opcode not in (opcodes.LT, opcodes.LE) or not op.operands[0].type.is_integer:
            return None
        (a, b), strides = op.operands, list(map(self._strides.of, op.operands))
        if 0 not in strides or None in strides:
            return None
        if not a.type.is_signed and op.opcode is opcodes.LT and strides[1] == 0:
            return True  # a bounds check
        position, bound = (a, b) if strides[0] else (b, a)
        if not any(strides) or (isinstance(bound, ir.Constant) and position is a):
            return None
        # A position is mostly past a constant, and short of a length.
        return isinstance(bound, ir.Constant) or position is a

    def test(self, builder: ir.Builder, known: dict[ir.Value, ir.Value]) -> ir.Value:
        """Whether every lane will find those outcomes."""
        holds: ir.Value = ir.Constant(BOOL, True)
        cloner = Cloner()
        cloner.values |= known
        for op in self._ops:
            if op in self.outcomes:
                a, b = (cloner.values.get(operand, operand) for operand in op.operands)
                operands = (a, b) if self.outcomes[op] else (b, a)
                or_equal = (op.opcode is opcodes.LE) == self.outcomes[op]
                test = builder.emit(opcodes.ALL_BELOW, *operands, results=[BOOL], or_equal=or_equal)
                holds = builder.compute(opcodes.AND, holds, test.result)
            if op.opcode.is_pure and op.result not in self._late:
                builder.region.append(cloner.op(op))
        return holds

    def cloner(self) -> Cloner:
        cloner = Cloner()
        cloner.values |= {op.result: ir.Constant(BOOL, x) for op, x in self.outcomes.items()}
        return cloner


def _branch(body: ir.Region, guess: _Guess) -> ir.Region:
    builder, leaves = ir.Builder([]), bool(body and body[-1].target)
    branch = builder.construct(opcodes.IF, guess.test(builder, {}))
    for region, ops in zip(branch.regions, (guess.cloner().region(body), body), strict=True):
        region += ops
        if not leaves:
            ir.Builder(region).jump(opcodes.EXIT, branch)
    return builder.region


def _split_loop(loop: ir.Op, guess: _Guess) -> ir.Op:
    """A block that holds the copy, then the loop. What left the loop now leaves the block."""
    block = ir.Op(opcodes.BLOCK, [], loop.location, loop.results, regions=([],))
    for result in block.results:
        result.op = block
    for op in ir.walk(loop.regions[0]):
        if op.opcode is opcodes.EXIT and op.target is loop:
            op.target = block
    builder = ir.Builder(block.regions[0], lambda: loop.location)
    copy = builder.construct(opcodes.LOOP, *loop.operands)
    copy.params = [ir.Value(param.type, copy, param.name) for param in loop.params]
    carried = dict(zip(loop.params, copy.params, strict=True))
    with builder.inside(copy.regions[0]):
        branch = builder.construct(opcodes.IF, guess.test(builder, carried))
        ir.Builder(branch.regions[0]).jump(opcodes.EXIT, branch)
        ir.Builder(branch.regions[1]).jump(opcodes.EXIT, copy, copy.params)
        cloner = guess.cloner()
        cloner.values, cloner.targets = cloner.values | carried, {loop: copy}
        builder.region += cloner.region(loop.regions[0])
    loop.operands, loop.results = [copy.add_result(param.type) for param in loop.params], []
    builder.region.append(loop)
    return block
