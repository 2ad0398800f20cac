"""Finds the words that WGSL should hold as `vec2<f16>`.

naga can turn one into the other only by way of f32, so sums must stay vectors from step to step.
"""

from cubelet import ir
from cubelet.ir import opcodes

FMA = opcodes.PAIR_FMAS[ir.types.F16]


def held_as_pairs(kernel: ir.Kernel) -> set[ir.Value | ir.Buffer]:
    """The results of multiply-adds, the local arrays that get only those or 0, and their loads."""
    ops = list(ir.walk(kernel.body))
    sums = {op.result for op in ops if op.opcode is FMA}
    stored = [(op.buffer, op.operands[-1]) for op in ops if op.opcode is opcodes.STORE]
    arrays = {buffer for buffer, value in stored if value in sums}
    arrays -= {buffer for buffer, value in stored if not (value in sums or _is_zero(value))}
    loads = {op.result for op in ops if op.opcode is opcodes.LOAD and op.buffer in arrays}
    return {*sums, *arrays, *loads}


def _is_zero(value: ir.Value) -> bool:
    return isinstance(value, ir.Constant) and not value.bits
