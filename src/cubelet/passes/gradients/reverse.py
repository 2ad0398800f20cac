"""Walks structured code backwards, and builds the code that carries gradients through it.

Each region is first run forwards again for its values, and `pruning` later drops what no rule used.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.nodes import taken_from_outside
from cubelet.lang import tracing
from cubelet.lang.dtypes import index
from cubelet.lang.gradients import applying, rules
from cubelet.lang.maths import select
from cubelet.lang.values import DType, Value
from cubelet.passes.dead_code import needed_by
from cubelet.passes.gradients import building, pruning
from cubelet.passes.gradients.building import Counterparts, Steps, as_tile_or_value
from cubelet.passes.gradients.checkpoints import Checkpoints
from cubelet.passes.tiles.graph import MAPS

Rule = Callable[["Reversal", ir.Op], None]


@dataclass
class Context:
    varying: Container[ir.Value]
    masked: Container[ir.Value]  # these may be infinite on purpose
    rules: dict[ir.Opcode, Rule]  # for what is not scalar arithmetic
    arguments: Container[object]  # the forward kernel's buffers
    differentiated: Container[ir.Buffer]
    must_be_uniform: Callable[[ir.Value], bool]
    # Each is given the gradient of that result of a loop.
    taps: dict[ir.Value, Callable[[ir.Value], None]] = field(default_factory=dict)
    # Gradients that are not 0 for want of a path. Any other keeps its 0, whatever slope it meets.
    steady: set[ir.Value] = field(default_factory=set)


class Reversal:
    """That of one run of a region. Its tables are by the values of the forward code.

    A gradient that is 0 for want of a path must stay 0, though a later slope may be infinite. To
    test at each slope would be slow, so a gradient may have a *source*: it counts as 0 wherever
    that is. `settle` tests, where gradients of different sources meet, or leave the arithmetic.
    """

    def __init__(
        self, context: Context, values: Counterparts, gradients: dict[ir.Value, ir.Value]
    ) -> None:
        self.context, self.values, self.gradients = context, values, gradients
        self.sources: dict[ir.Value, ir.Value] = {}

    def value(self, value: ir.Value) -> ir.Value:
        return self.values.get(value, value)

    def varies(self, value: ir.Value) -> bool:
        return value in self.context.varying

    def is_steady(self, gradient: ir.Value | None) -> bool:
        return gradient in self.context.steady

    def settle(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            if source := self.sources.pop(value, None):
                self.gradients[value] = _zeroed(self.gradients[value], source)

    def add(
        self,
        value: ir.Value,
        gradient: ir.Value | None,
        is_steady: bool = False,
        source: ir.Value | None = None,
    ) -> None:
        """A gradient keeps its own float type until it is added to, or meets a slope."""
        if gradient is None or not self.varies(value):
            return
        is_steady |= self.is_steady(gradient)
        if value in self.gradients and self.sources.get(value) is not source:
            self.settle([value])
            gradient, source = _zeroed(gradient, source) if source else gradient, None
        if source:
            self.sources[value] = source
        if earlier := self.gradients.get(value):
            is_steady |= self.is_steady(earlier)
            gradient = (in_working_type(earlier, value) + in_working_type(gradient, value)).ir
        self.gradients[value] = gradient
        if is_steady:
            self.context.steady.add(gradient)

    def run(
        self,
        ops: Sequence[ir.Op],
        results: Sequence[ir.Value] = (),
        seeds: Sequence[ir.Value | None] = (),
        unsettled: Container[ir.Value] = (),
    ) -> None:
        """Afterwards, only the gradients of the `unsettled` may have sources."""
        building.append_copies(ops, self.values)
        for result, seed in zip(results, seeds, strict=True):
            self.add(result, seed)
        for op in reversed(ops):
            if self._matters(op):
                building.locate(op)
                if op.opcode in self.context.rules and op.opcode not in MAPS:
                    self.settle([*self.sources] if op.regions else op.results)
                self.context.rules.get(op.opcode, _arithmetic)(self, op)
            for result in op.results:
                self.gradients.pop(result, None)
                self.sources.pop(result, None)
        self.settle([x for x in self.sources if x not in unsettled])

    def of_call(self, function: ir.Function, arguments: Sequence[ir.Value]) -> Reversal:
        return Reversal(self.context, dict(zip(function.params, arguments, strict=True)), {})

    def pulled_back(
        self, function: ir.Function, arguments: Sequence[ir.Value], seeds: Sequence[ir.Value | None]
    ) -> list[ir.Value | None]:
        """The gradient of each parameter, for those of the results."""
        inner = self.of_call(function, arguments)
        inner.run(function.body, function.results, seeds)
        return list(map(inner.gradients.get, function.params))

    def _matters(self, op: ir.Op) -> bool:
        if any(x in self.gradients or x in self.context.taps for x in op.results):
            return True
        buffers = (buffer for inner in building.every_op([op]) for buffer in inner.buffers)
        is_access = any(buffer in self.context.differentiated for buffer in buffers)
        return is_access and not building.only_counts(op) and op.opcode is not opcodes.PREFETCH


def in_working_type(gradient: ir.Value, value: ir.Value) -> Any:
    """In the type that the rules use for that value."""
    return DType.of(rules.working_type(value.type))(as_tile_or_value(gradient))


def gradient_or_zeros(gradient: ir.Value | None, value: ir.Value) -> ir.Value:
    if gradient is None:
        return building.zeros(rules.working_type(value.type), value.shape)
    widened: ir.Value = in_working_type(gradient, value).ir
    return widened


def _zeroed(gradient: ir.Value, source: ir.Value) -> ir.Value:
    chosen: ir.Value = select(as_tile_or_value(source) == 0, 0, as_tile_or_value(gradient)).ir
    return chosen


def _arithmetic(reversal: Reversal, op: ir.Op) -> None:
    given, operands = reversal.gradients[op.result], list(map(reversal.value, op.operands))
    gradient, is_steady = in_working_type(given, op.result), reversal.is_steady(given)
    values = [applying.in_working_type(x) for x in (reversal.value(op.result), *operands)]
    is_tame = op.opcode is opcodes.MUL and any(map(is_finite_constant, operands))
    factors = op.operands[:2] if op.opcode in (opcodes.MUL, opcodes.DIV, opcodes.FMA) else []
    for slope, operand in zip(applying.slopes(op, operands), op.operands, strict=False):
        if slope and reversal.varies(operand):
            if any(x in reversal.context.masked and x is not operand for x in factors):
                # A softmax gives a masked score a gradient of 0, and its scale must get no NaN.
                slope = slope._replace(applies=lambda *_: gradient != 0)
            term, source = slope.scale(gradient, *values), reversal.sources.get(op.result)
            if not (source or is_steady or is_tame or rules.keeps_zero(slope)):
                source = given
            if slope.applies:
                applies = slope.applies(*values) & (Value.of(source) != 0 if source else True)
                reversal.add(operand, select(applies, term, 0).ir)
            else:
                reversal.add(operand, term.ir, is_steady, source)


def is_finite_constant(value: ir.Value | None) -> bool:
    return isinstance(value, ir.Constant) and abs(value.number) < float("inf")


def _branch(reversal: Reversal, op: ir.Op) -> None:
    seeds = [reversal.gradients.pop(result, None) for result in op.results]
    outer = [x for x in taken_from_outside([op]) if reversal.varies(x)]
    before = {x: reversal.gradients[x] for x in outer if x in reversal.gradients}

    def side(region: ir.Region) -> dict[ir.Value, ir.Value]:
        inner = Reversal(reversal.context, ChainMap({}, reversal.values), dict(before))
        inner.run(region[:-1], region[-1].operands, seeds)
        return {x: in_working_type(gradient, x).ir for x, gradient in inner.gradients.items()}

    sides = [partial(side, region) for region in op.regions]
    reversal.gradients |= building.branch(reversal.value(op.operands[0]), sides)


def _loop(reversal: Reversal, op: ir.Op) -> None:
    context, steps, builder = reversal.context, Steps.of(op), tracing.current().builder
    for result in op.results:
        if tap := context.taps.get(result):
            tap(gradient_or_zeros(reversal.gradients.get(result), result))
    changing = [n for n, result in enumerate(op.results) if reversal.varies(result)]
    used = taken_from_outside([op])
    inside = {x for inner in ir.walk(op.regions[0]) for x in inner.operands}
    outer = [x for x in used if reversal.varies(x) and x in inside]
    holders = [*(op.results[n] for n in changing), *outer]
    starts = [gradient_or_zeros(reversal.gradients.get(x), x) for x in holders]

    # The body comes first, on stand-ins, since it decides how much of the state is kept.
    step, body = ir.Value(steps.step.type), ir.Region()
    state = [ir.Value(x.type, shape=x.shape) for x in steps.state]
    carried = [ir.Value(x.type, shape=x.shape) for x in starts]
    values = ChainMap(dict(zip(op.params, [step, *state], strict=True)), reversal.values)
    inner = Reversal(context, values, dict(zip(outer, carried[len(changing) :], strict=True)))
    with builder.inside(body):
        inner.run(steps.body, [steps.following[n] for n in changing], carried[: len(changing)])
        holders = [*(steps.state[n] for n in changing), *outer]
        following = [gradient_or_zeros(inner.gradients.get(x), x) for x in holders]
    live = pruning.needed(body, following, context.arguments)
    wanted = needed_by([op], [x for x, y in zip(steps.state, state, strict=True) if y in live])
    kept = [n for n, x in enumerate(steps.state) if x in wanted]

    building.locate(op)
    count, checkpoints = reversal.value(steps.end), _checkpoints(reversal, op, kept)

    def backwards(taken: ir.Value, given: list[ir.Value]) -> list[ir.Value]:
        top, *gradients = given
        at = Value.of(count) - 1 - Value.of(taken)
        found = {step: at.ir, **dict(zip(carried, gradients, strict=True))}
        if checkpoints:
            recalled, top = checkpoints.state_at(at, Value.of(top))
            found |= zip((state[n] for n in kept), recalled, strict=True)
        building.substitute(body, found)
        builder.region += body
        return [top, *(found.get(x, x) for x in following)]

    _, *results = building.repeat(count, [index(0).ir, *starts], backwards)
    reversal.gradients |= zip(outer, results[len(changing) :], strict=True)
    for n, gradient in zip(changing, results, strict=False):
        reversal.add(steps.starts[n], gradient)


def _checkpoints(reversal: Reversal, loop: ir.Op, kept: list[int]) -> Checkpoints | None:
    steps = Steps.of(loop)
    params = [steps.step, *(steps.state[n] for n in kept)]

    def advance(step: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        values = ChainMap(dict(zip(params, [step, *state], strict=True)), reversal.values)
        building.append_copies(steps.body, values)
        return [values.get(steps.following[n], steps.following[n]) for n in kept]

    if not kept:
        return None
    has_tiles = any(op.opcode in opcodes.ON_TILES for op in ir.walk([loop]))
    uniform = [has_tiles and reversal.context.must_be_uniform(x) for x in params]
    starts = [reversal.value(steps.starts[n]) for n in kept]
    return Checkpoints(reversal.value(steps.end), starts, advance, uniform)


CONTROL: dict[ir.Opcode, Rule] = {opcodes.IF: _branch, opcodes.LOOP: _loop}
