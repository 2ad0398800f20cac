"""Structured control flow for a gang: branches where its lanes agree, and masks where they may not.

Lanes that jump out of a divergent construct are noted at their target, and the gang moves on to
whatever lanes are still waiting: the other side of an `if`, the next iteration, or the end.
"""

from __future__ import annotations

from dataclasses import dataclass

from cubelet import ir
from cubelet.backends.cpu import arithmetic, atomics, memory, planes  # noqa: F401
from cubelet.backends.cpu.assembly import UNLIKELY, Operand, Type, zero
from cubelet.backends.cpu.gang import EMITTERS, Gang
from cubelet.backends.cpu.phases import Phases
from cubelet.backends.cpu.private_sums import PrivateSums
from cubelet.backends.cpu.reports import Reports
from cubelet.backends.cpu.safepoints import Safepoints
from cubelet.ir import opcodes
from cubelet.passes.simplify import is_cheap


@dataclass
class _Open:
    """A construct whose code is being written."""

    op: ir.Op
    is_divergent: bool
    end: str
    onward: str  # where the gang goes once its active lanes have all jumped
    slots: dict[ir.Value, Operand]
    arrived: Operand  # the lanes that have exited
    repeating: Operand
    is_exited: bool = False
    loses_lanes: bool = False  # to a construct further out


class Control:
    def __init__(
        self,
        gang: Gang,
        phases: Phases,
        reports: Reports,
        sums: PrivateSums,
        safepoints: Safepoints,
    ) -> None:
        self._gang, self._phases, self._reports, self._sums = gang, phases, reports, sums
        self._safepoints = safepoints
        self._mask_type = Type("i1", gang.width)
        self._open: list[_Open] = []

    def region(self, region: ir.Region) -> None:
        for op in region:
            self._gang.locate(op.location)
            if op.target:
                self._jump(op)
            elif op.regions:
                self._construct(op)
            elif op.opcode.evaluate:
                arithmetic.emit(self._gang, op)
            elif op.opcode is opcodes.REPORT:
                self._reports.emit(op)
            elif op in self._sums.ops:
                self._sums.emit(op)
            elif op.opcode.convergence is ir.Scope.CUBE:
                self._phases.barrier()
                for construct in self._open:  # the previous gang may have gone on to use these
                    self._clear(construct)
            else:
                EMITTERS[op.opcode](self._gang, op)

    def side(self, branch: ir.Op, number: int) -> None:
        """Only one region of an `if`, for where the outcome is known."""
        self._construct(branch, number)

    def _clear(self, construct: _Open) -> None:
        if construct.is_divergent:
            self._gang.store(zero(self._mask_type), construct.arrived)
            for result in construct.op.results:
                self._gang.store(zero(self._gang.type_of(result)), construct.slots[result])

    def _construct(self, op: ir.Op, side: int | None = None) -> None:
        gang = self._gang
        if op in self._phases.holders:
            gang.mask = self._phases.whole_gang
        end, entering = gang.label("end"), gang.mask
        slots = {value: gang.slot(gang.type_of(value)) for value in op.params + op.results}
        masks = gang.slot(self._mask_type), gang.slot(self._mask_type)
        construct = _Open(op, op in gang.strides.divergent, end, end, slots, *masks)
        self._clear(construct)
        self._open.append(construct)
        if op.opcode is opcodes.LOOP:
            self._loop(construct)
        elif op.opcode is opcodes.BLOCK or side is not None:
            self.region(op.regions[side or 0])
        elif gang.is_vector(op.operands[0]):
            self._masked_if(construct)
        else:
            labels = gang.label("then"), gang.label("else")
            gang.branch(gang.held(op.operands[0]), *labels, _weights(op.regions[0]))
            for label, region in zip(labels, op.regions, strict=True):
                gang.begin(label)
                gang.mask = entering
                self.region(region)
        self._open.pop()

        gang.begin(end)
        gang.mask = entering
        if not construct.is_exited:
            gang.jump(self._onward())
            return
        if construct.loses_lanes:
            gang.mask = gang.load(self._mask_type, construct.arrived)
            gang.proceed_if(gang.any(gang.mask), self._onward())
        for result in op.results:
            gang.define(result, gang.load(gang.type_of(result), slots[result]))

    def _onward(self) -> str:
        divergent = (outer.onward for outer in reversed(self._open) if outer.is_divergent)
        return next(divergent, self._phases.finished)

    def _masked_if(self, construct: _Open) -> None:
        gang, op = self._gang, construct.op
        condition = gang.held(op.operands[0])
        masks = gang.active_and(condition), gang.active_and(gang.binary("xor", condition, -1))
        for region, mask, is_first in zip(op.regions, masks, (True, False), strict=True):
            construct.onward, gang.mask = gang.label("else") if is_first else construct.end, mask
            if not self._may_run_with_no_lanes(region):
                gang.proceed_if(gang.any(mask), construct.onward, _weights(region))
            self.region(region)
            if is_first:
                gang.begin(construct.onward)

    def _may_run_with_no_lanes(self, region: ir.Region) -> bool:
        """A few blends cost less than a branch that is hard to predict."""
        is_blended = all(map(self._gang.is_vector, region[-1].receivers))
        return region[-1].opcode is opcodes.EXIT and is_blended and is_cheap(region[:-1])

    def _loop(self, construct: _Open) -> None:
        gang, op = self._gang, construct.op
        head, construct.onward = gang.label("loop"), gang.label("again")
        self._hand_over(op, construct)
        gang.store(gang.active(), construct.repeating)
        self._safepoints.before_loop(op)
        gang.enter(head)
        self._safepoints.before_iteration(op)
        if construct.is_divergent:
            gang.mask = gang.load(self._mask_type, construct.repeating)
            gang.store(zero(self._mask_type), construct.repeating)
        for param in op.params:
            gang.define(param, gang.load(gang.type_of(param), construct.slots[param]))
        self.region(op.regions[0])
        gang.begin(construct.onward)
        if construct.is_divergent:
            gang.branch(
                gang.any(gang.load(self._mask_type, construct.repeating)), head, construct.end
            )
        else:
            gang.jump(head)

    def _jump(self, op: ir.Op) -> None:
        gang = self._gang
        depth = [construct.op for construct in self._open].index(op.target)  # type: ignore[arg-type]
        target, is_exit = self._open[depth], op.opcode is opcodes.EXIT
        target.is_exited |= is_exit
        self._hand_over(op, target)
        if not target.is_divergent:
            gang.jump(target.end if is_exit else target.onward)
            return
        for crossed in self._open[depth + 1 :]:
            crossed.loses_lanes |= crossed.is_divergent
        lanes = target.arrived if is_exit else target.repeating
        gang.store(gang.binary("or", gang.load(self._mask_type, lanes), gang.active()), lanes)
        gang.jump(self._onward())

    def _hand_over(self, op: ir.Op, target: _Open) -> None:
        gang, is_blended = self._gang, target.is_divergent and op.opcode is opcodes.EXIT
        for receiver, operand in zip(op.receivers, op.operands, strict=True):
            value, slot = gang.held_like(operand, receiver), target.slots[receiver]
            if is_blended and gang.mask and value.type.count:
                value = gang.select(gang.mask, value, gang.load(value.type, slot))
            gang.store(value, slot)


def _weights(region: ir.Region) -> str:
    is_fault = any(op.opcode is opcodes.REPORT for op in region)
    return UNLIKELY if is_fault else ""
