"""Removes what no effect depends on: operations, constructs, results and carried values."""

from collections import defaultdict
from collections.abc import Iterable

from cubelet import ir
from cubelet.ir import Effect, opcodes

_OBSERVABLE = Effect.WRITES | Effect.SYNCHRONISES | Effect.REPORTS | Effect.HINTS


def remove_dead_code(kernel: ir.Kernel) -> None:
    ops = list(ir.walk(kernel.body))
    exited = {op.target for op in ops if op.opcode is opcodes.EXIT}
    roots = (x for x in ops if x.opcode.effects & _OBSERVABLE or (x.regions and x not in exited))
    keep_only(kernel.body, needed_by(kernel.body, roots))


def keep_only(body: ir.Region, live: set[ir.Op | ir.Value]) -> None:
    def kept(values: list[ir.Value], receivers: list[ir.Value]) -> list[ir.Value]:
        return [
            value for value, receiver in zip(values, receivers, strict=True) if receiver in live
        ]

    def sweep(region: ir.Region) -> None:
        region[:] = [op for op in region if op in live]
        for op in region:
            if op.target:
                op.operands = kept(op.operands, op.receivers)
            for inner in op.regions:
                sweep(inner)
            if op.opcode is opcodes.LOOP:
                op.operands, op.params = kept(op.operands, op.params), kept(op.params, op.params)
            if op.regions:
                op.results = kept(op.results, op.results)

    sweep(body)


def needed_by(body: ir.Region, roots: Iterable[ir.Op | ir.Value]) -> set[ir.Op | ir.Value]:
    """Those operations, with all in `body` that decides their operands or whether they run."""
    needs: defaultdict[ir.Op | ir.Value, list[ir.Op | ir.Value]] = defaultdict(list)
    pending: list[ir.Op | ir.Value] = list(roots)
    for op in ir.walk(body):
        for value in op.results + op.params:
            needs[value].append(op)
        for region in op.regions:
            for inner in region:
                needs[inner].append(op)
        if op.target:
            needs[op.target].append(op)
        if op.target or op.opcode is opcodes.LOOP:
            for receiver, operand in zip(op.receivers, op.operands, strict=True):
                needs[receiver].append(operand)
        else:
            needs[op] += op.operands
    live: set[ir.Op | ir.Value] = set()
    while pending:
        item = pending.pop()
        if item not in live:
            live.add(item)
            pending += needs.get(item, ())
    return live
