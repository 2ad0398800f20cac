"""Constant folding and algebraic identities, for one operation at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cubelet.ir import opcodes as op
from cubelet.ir.nodes import Constant, Value
from cubelet.ir.opcodes import Opcode
from cubelet.ir.semantics import Array
from cubelet.ir.types import BOOL, ScalarType

_SHIFTS = (op.SHL, op.SHR, op.MACHINE_SHL, op.MACHINE_SHR)
_RIGHT_IDENTITY = {
    **dict.fromkeys((op.ADD, op.SUB, op.OR, op.XOR, *_SHIFTS), 0),
    **dict.fromkeys((op.MUL, op.FLOOR_DIV, op.QUOTIENT), 1),
}


def evaluate(opcode: Opcode, operands: Sequence[Array], result_type: ScalarType) -> Array:
    """Applies a pure operation to arrays. The caller silences NumPy's warnings."""
    assert opcode.evaluate is not None
    extra: tuple[Any, ...] = (result_type,) if opcode.converts else ()
    result: Array = opcode.evaluate(*operands, *extra)
    return result


def fold(opcode: Opcode, operands: Sequence[Value], result_type: ScalarType) -> Value | None:
    """A value that the operation is known to equal, if there is one."""
    if opcode.evaluate is None:
        return None
    arrays = [operand.array for operand in operands if isinstance(operand, Constant)]
    if len(arrays) == len(operands):
        with np.errstate(all="ignore"):
            return Constant(result_type, evaluate(opcode, arrays, result_type))
    first = operands[0]
    if opcode is op.BITCAST and first.op and first.op.opcode is op.BITCAST:
        first = first.op.operands[0]
    if opcode in (op.CAST, op.BITCAST):
        return first if first.type is result_type else None
    if opcode is op.SELECT:
        return _fold_select(*operands)
    if opcode is op.NOT and first.op and first.op.opcode is op.NOT:
        return first.op.operands[0]
    if opcode in (op.REAL, op.IMAG) and first.op and first.op.opcode is op.COMPLEX:
        return first.op.operands[opcode is op.IMAG]
    if len(operands) == 2 and first.type.is_whole:
        left, right = operands
        if opcode.commutes and isinstance(left, Constant):
            left, right = right, left
        return _fold_integer(opcode, left, right)
    return None


def _fold_select(condition: Value, if_true: Value, if_false: Value) -> Value | None:
    if isinstance(condition, Constant):
        return if_true if condition.number else if_false
    if if_true == if_false:
        return if_true
    if (if_true, if_false) == (Constant(BOOL, True), Constant(BOOL, False)):
        return condition
    load, is_zero = if_true.op, isinstance(if_false, Constant) and not if_false.bits
    if is_zero and load and load.opcode is op.LOAD and load.operands[1] is condition:
        return if_true
    return None


def _fold_integer(opcode: Opcode, left: Value, right: Value) -> Value | None:
    if left is right:
        return left if opcode in (op.AND, op.OR, op.MIN, op.MAX) else None
    if not isinstance(right, Constant):
        return None
    is_all_ones = right.number == (-1 if right.type.is_signed else right.type.highest)
    if _RIGHT_IDENTITY.get(opcode) == right.number or (opcode is op.AND and is_all_ones):
        return left
    if (opcode in (op.MUL, op.AND) and right.number == 0) or (opcode is op.OR and is_all_ones):
        return right
    if opcode in (op.MOD, op.REMAINDER) and right.number == 1:
        return Constant(left.type, 0)
    return None
