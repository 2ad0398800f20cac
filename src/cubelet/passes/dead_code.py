"""Removes what no effect depends on: operations, constructs, results and carried values."""

from collections import defaultdict

from cubelet import ir
from cubelet.ir import Effect, opcodes

_OBSERVABLE = Effect.WRITES | Effect.SYNCHRONISES | Effect.REPORTS | Effect.HINTS


def remove_dead_code(kernel: ir.Kernel) -> None:
    live = _live(kernel)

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

    sweep(kernel.body)


def _live(kernel: ir.Kernel) -> set[ir.Op | ir.Value]:
    needs: defaultdict[ir.Op | ir.Value, list[ir.Op | ir.Value]] = defaultdict(list)
    pending: list[ir.Op | ir.Value] = []
    exited = set()
    for op in ir.walk(kernel.body):
        for value in op.results + op.params:
            needs[value].append(op)
        for region in op.regions:
            for inner in region:
                needs[inner].append(op)
        if op.target:
            needs[op.target].append(op)
            if op.opcode is opcodes.EXIT:
                exited.add(op.target)
        if op.target or op.opcode is opcodes.LOOP:
            for receiver, operand in zip(op.receivers, op.operands, strict=True):
                needs[receiver].append(operand)
        else:
            needs[op] += op.operands
        if op.opcode.effects & _OBSERVABLE:
            pending.append(op)
    pending += [op for op in ir.walk(kernel.body) if op.regions and op not in exited]
    live: set[ir.Op | ir.Value] = set()
    while pending:
        item = pending.pop()
        if item not in live:
            live.add(item)
            pending += needs.get(item, ())
    return live
