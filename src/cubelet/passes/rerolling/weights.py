"""Estimates what operations cost a vendor's compiler, where an addition costs 1."""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.passes.simplify import CHEAP

HEAVY = 1 << 14  # about 200 checked accesses, which compile in a second or two

_CHECK, _CHECK_OF_KNOWN_SHAPE = 48, 12  # range analysis removes most of the latter
_ACCESS, _OTHER = 16, 48
_LIGHT = CHEAP | {
    *(opcodes.UNIT_POS, opcodes.CUBE_POS, opcodes.CUBE_COUNT, opcodes.EXIT, opcodes.REPEAT),
    *(opcodes.FMA, opcodes.MIN, opcodes.MAX, opcodes.SHL, opcodes.SHR, opcodes.MMA),
    *(opcodes.COMPLEX, opcodes.REAL, opcodes.IMAG, opcodes.LOAD_MATRICES, opcodes.SHARED_ADDRESS),
    *(*opcodes.BYTE_DOTS.values(), *opcodes.PAIR_FMAS.values(), opcodes.PERMUTE_BYTES),
}


def weigh(region: ir.Region, kernel: ir.Kernel, weights: dict[ir.Op, int]) -> int:
    """Their total. Each operation's weight, with that of all inside it, goes into `weights`."""
    total = 0
    for op in region:
        weight = 1 if op.opcode in _LIGHT else _own_weight(op, kernel.checked)
        for inner in op.regions:
            weight += weigh(inner, kernel, weights)
        weights[op] = weight
        total += weight
    return total


def _own_weight(op: ir.Op, is_checked: bool) -> int:
    if op.opcode is opcodes.CHECK_BOUNDS:
        is_known = isinstance(op.operands[-1], ir.Constant)
        return 1 if not is_checked else _CHECK_OF_KNOWN_SHAPE if is_known else _CHECK
    if op.opcode in (opcodes.LOAD, opcodes.STORE):
        return _ACCESS if op.buffer.space is ir.Space.GLOBAL else 1
    return _OTHER
