"""Runs a strand through structured control flow, with a mask of its active lanes."""

from functools import partial
from typing import Any

import numpy as np

from cubelet import ir
from cubelet.backends.sim.state import HANDLERS, LaunchState, Steps, Strand, Wait
from cubelet.ir import opcodes
from cubelet.ir.folding import evaluate
from cubelet.ir.semantics import Array

# The lanes that have jumped to each place, and what they brought.
_Arrivals = dict[tuple[ir.Opcode, ir.Op], tuple[Array, list[Array]]]
_EXACTLY: dict[ir.Opcode, Any] = {
    opcodes.ADD: np.add,
    opcodes.SUB: np.subtract,
    opcodes.MUL: np.multiply,
    opcodes.NEG: np.negative,
    opcodes.SHL: lambda value, count: value * 2**count,
}


def run(strand: Strand) -> Steps:
    return _region(strand, strand.launch.kernel.body, np.ones(len(strand.lanes), bool), {})


def _region(strand: Strand, region: ir.Region, mask: Array, arrivals: _Arrivals) -> Steps:
    for op in region:
        if op.opcode.evaluate:
            result = op.results[0]
            strand.values[result] = evaluate(op.opcode, strand.operands(op), result.type)
            if result.type.is_index and op.opcode in _EXACTLY:
                _require_no_overflow(strand, op, mask)
        elif op.target:
            _jump(op.opcode, op.target, strand.operands(op), mask, arrivals)
        elif op.regions:
            yield from _construct(strand, op, mask, arrivals)
            if (opcodes.EXIT, op) not in arrivals:
                return
            mask, results = arrivals.pop((opcodes.EXIT, op))
            strand.values.update(zip(op.results, results, strict=True))
        else:
            if op.opcode.convergence > ir.Scope.UNIT:
                _require_whole_planes(strand, op, mask)
            yield from HANDLERS[op.opcode](strand, op, mask) or ()


def _construct(strand: Strand, op: ir.Op, mask: Array, arrivals: _Arrivals) -> Steps:
    operands = strand.operands(op)
    if op.opcode is opcodes.IF:
        for region, side in zip(op.regions, (mask & operands[0], mask & ~operands[0]), strict=True):
            if side.any():
                yield from _region(strand, region, side, arrivals)
        return
    _jump(opcodes.REPEAT, op, operands, mask, arrivals)  # a block is a loop that nothing repeats
    while (opcodes.REPEAT, op) in arrivals:
        mask, carried = arrivals.pop((opcodes.REPEAT, op))
        strand.values.update(zip(op.params, carried, strict=True))
        changes = strand.launch.changes
        yield from _region(strand, op.regions[0], mask, arrivals)
        if op in strand.launch.spins and (again := arrivals.get((opcodes.REPEAT, op))):
            pairs = zip([mask, *carried], [again[0], *again[1]], strict=True)
            is_stuck = all((old == new).all() for old, new in pairs)
            yield Wait(op, partial(_has_changed, strand.launch, changes if is_stuck else -1))


def _has_changed(launch: LaunchState, changes: int) -> bool:
    return launch.changes != changes


def _require_no_overflow(strand: Strand, op: ir.Op, mask: Array) -> None:
    """Only in the front end's IR, since passes compute values that may go unused."""
    if "may_wrap" in op.attributes or strand.launch.kernel.target is not ir.targets.SIM:
        return
    type, operands = op.result.type, [strand.per_lane(values) for values in strand.operands(op)]
    exact = _EXACTLY[op.opcode](*(values.astype(np.float64) for values in operands))
    if (overflows := mask & ((exact < type.lowest) | (exact > type.highest))).any():
        numbers = ", ".join(str(values[overflows.argmax()]) for values in operands)
        strand.launch.faults.note(
            f"index overflow: {op.opcode.name}({numbers}) does not fit {type.bits} bits. "
            "Cast to cl.u32 to wrap, or to cl.i64 to widen",
            op,
        )


def _jump(
    kind: ir.Opcode, target: ir.Op, values: list[Array], mask: Array, arrivals: _Arrivals
) -> None:
    if (kind, target) in arrivals:
        earlier_mask, earlier = arrivals[kind, target]
        pairs = zip(values, earlier, strict=True)
        values = [new if new is old else np.where(mask, new, old) for new, old in pairs]
        mask = mask | earlier_mask
    arrivals[kind, target] = mask, values


def _require_whole_planes(strand: Strand, op: ir.Op, mask: Array) -> None:
    continues_a_plane = strand.unit[1:] % strand.launch.kernel.target.plane_dim != 0
    if ((mask[1:] != mask[:-1]) & continues_a_plane).any():
        message = f"`{op.opcode.name}` needs the whole plane, but some of its lanes are missing"
        raise strand.launch.error(message, op)
