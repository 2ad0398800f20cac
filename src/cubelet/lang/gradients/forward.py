"""Forward mode: beside each value that depends on the variable, code that works out its change.

Changes travel through branches and loops as the values do, so they are exact for any path and need
no memory. A value may depend on the variable on some paths only. Its change then comes with a flag,
which keeps 0 from meeting an infinite slope, as in `sqrt(maximum(x, 0))` below 0.
"""

import operator
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import reduce
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.ir.types import BOOL
from cubelet.lang import arithmetic, tracing
from cubelet.lang.gradients import applying, marks, rules
from cubelet.lang.maths import select
from cubelet.lang.values import Value

_ALWAYS, _NEVER = ir.Constant(BOOL, True), ir.Constant(BOOL, False)


class _Change(NamedTuple):
    amount: ir.Value
    is_live: ir.Value  # where this is false, the amount is 0


def derivatives(region: ir.Region, result: ir.Value, variables: list[ir.Value]) -> list[ir.Value]:
    """Adds code to `region`. It gives the derivative of `result` by each of `variables`."""
    recorded = dict.fromkeys(ir.walk(region))  # what one variable adds is nothing to the next
    found = []
    for variable in variables:
        writer = _Writer(recorded, _Dependence(recorded, variable), variable)
        writer.extend(region)
        found.append(writer.change_of(result).amount)
    return found


def _handed_over(op: ir.Op) -> list[tuple[ir.Value, ir.Value]]:
    """The operands of a jump, or of a loop, each with what it becomes."""
    return list(zip(op.operands, op.receivers, strict=False))


class _Dependence:
    """Which values depend on the variable, and which of those may do so on some paths only."""

    def __init__(self, ops: Collection[ir.Op], variable: ir.Value) -> None:
        self._users: dict[ir.Value, list[ir.Op]] = defaultdict(list)
        for op in ops:
            for operand in op.operands:
                self._users[operand].append(op)
        self.varying, self.intermittent = {variable}, set[ir.Value]()
        pending = [variable]
        for value in pending:
            for op in self._users[value]:
                reached = [x for x in self._reached(op, value) if x not in self.varying]
                self.varying.update(reached)
                pending += reached
        unchecked = list(ops)
        while unchecked:
            for value in self._made_intermittent(unchecked.pop()):
                if value in self.varying and value not in self.intermittent:
                    self.intermittent.add(value)
                    unchecked += self._users[value]

    def _reached(self, op: ir.Op, value: ir.Value) -> list[ir.Value]:
        if op.target or op.regions:
            return [receiver for operand, receiver in _handed_over(op) if operand is value]
        return op.results if applying.carries_derivative(op, value, "cl.grad") else []

    def _is_steady(self, value: ir.Value) -> bool:
        return value in self.varying and value not in self.intermittent

    def _made_intermittent(self, op: ir.Op) -> list[ir.Value]:
        if op.target or op.regions:
            return [x for operand, x in _handed_over(op) if not self._is_steady(operand)]
        pairs = zip(applying.slope_pattern(op) or (), op.operands, strict=False)
        if any(slope and not slope.applies and self._is_steady(x) for slope, x in pairs):
            return []
        return op.results if self.varying.intersection(op.operands) else []


class _Writer:
    def __init__(self, ops: Collection[ir.Op], dependence: _Dependence, variable: ir.Value) -> None:
        self._ops, self._builder = ops, tracing.current().builder
        self._varying, self._intermittent = dependence.varying, dependence.intermittent
        self._changes = {variable: _Change(_constant(variable, 1), _ALWAYS)}

    def change_of(self, value: ir.Value) -> _Change:
        return self._changes.get(value) or _Change(_constant(value, 0), _NEVER)

    def extend(self, region: ir.Region) -> None:
        ops, region[:] = region[:], []
        for op in ops:
            region.append(op)
            if op not in self._ops:
                continue
            if op.target or op.regions:
                self._carry(op)
            elif any(x in self._varying and x not in self._changes for x in op.results):
                with self._builder.inside(added := list[ir.Op]()):
                    self._changes[op.result] = self._differentiated(op)
                for new in added if op.opcode is not marks.BY_HAND else ():
                    new.location = op.location
                region += added

    def _carry(self, op: ir.Op) -> None:
        """Changes go after what a construct or a jump already has, in the same order."""
        for operand, receiver in _handed_over(op):
            if receiver in self._varying:
                op.operands += self.change_of(operand)[: 1 + (receiver in self._intermittent)]
        for receivers in op.params, op.results:
            for receiver in [x for x in receivers if x in self._varying]:
                name = receiver.name and f"d_{receiver.name}"
                receivers.append(amount := ir.Value(rules.working_type(receiver.type), op, name))
                if is_intermittent := receiver in self._intermittent:
                    receivers.append(ir.Value(BOOL, op))
                is_live = receivers[-1] if is_intermittent else _ALWAYS
                self._changes[receiver] = _Change(amount, is_live)
        for region in op.regions:
            self.extend(region)

    def _differentiated(self, op: ir.Op) -> _Change:
        terms, flags = zip(*self._terms(op), strict=True)
        amount = arithmetic.cast(reduce(operator.add, terms).ir, rules.working_type(op.result.type))
        is_intermittent = op.result in self._intermittent
        return _Change(amount, reduce(operator.or_, flags).ir if is_intermittent else _ALWAYS)

    def _terms(self, op: ir.Op) -> Iterator[tuple[Any, Any]]:
        """What each operand adds to the result's change, and where it does."""
        slopes = applying.slopes(op, op.operands)
        values = [applying.in_working_type(value) for value in (op.result, *op.operands)]
        for slope, operand in zip(slopes, op.operands, strict=False):
            if slope and operand in self._varying:
                amount, is_live = map(Value.of, self._changes[operand])
                term = slope.scale(amount, *values)
                if slope.applies:
                    is_live &= slope.applies(*values)
                if slope.applies or not rules.keeps_zero(slope):
                    term = select(is_live, term, 0)
                yield term, is_live


def _constant(model: ir.Value, number: int) -> ir.Constant:
    return ir.Constant(rules.working_type(model.type), number)
