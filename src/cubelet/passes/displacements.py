"""Moves the constant part of each offset into its access, where machines add it for free.

Back ends cannot do this themselves, since offsets wrap. But an offset that is really used is below
2**30, so taking a smaller constant out of it wraps nothing.
"""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.nodes import INDEX32_LIMIT
from cubelet.passes.rewriting import rewrite

_DEEPEST = 6


def split_displacements(kernel: ir.Kernel) -> None:
    def rule(op: ir.Op, builder: ir.Builder) -> list[ir.Value] | None:
        is_access = op.opcode in (opcodes.LOAD, opcodes.STORE)
        if not is_access or "displacement" in op.attributes or not op.operands[0].op:
            return None
        rest, displacement = _split(op.operands[0], builder, _DEEPEST)
        if not 0 < abs(displacement) < INDEX32_LIMIT:
            return None
        op.operands[0], op.attributes["displacement"] = rest, displacement
        builder.region.append(op)
        return op.results

    rewrite(kernel, rule)


def _split(value: ir.Value, builder: ir.Builder, depth: int) -> tuple[ir.Value, int]:
    if isinstance(value, ir.Constant):
        return ir.Constant(value.type, 0), value.number
    op = value.op
    if op is None or not depth or op.opcode not in (opcodes.ADD, opcodes.MUL):
        return value, 0
    a, b = sorted(op.operands, key=lambda operand: isinstance(operand, ir.Constant))
    a, constant = _split(a, builder, depth - 1)
    if op.opcode is opcodes.MUL:
        constant *= b.number if isinstance(b, ir.Constant) else 0
    else:
        b, more = _split(b, builder, depth - 1)
        constant += more
    return (builder.compute(op.opcode, a, b), constant) if constant else (value, 0)
