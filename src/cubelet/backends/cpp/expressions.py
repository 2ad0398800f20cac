"""Pure operations as C++ expressions. A narrow float or a storage type is held as its bits."""

from cubelet import ir
from cubelet.ir import opcodes as op
from cubelet.ir.types import BOOL, F32, F64, ORDINARY_TYPES, SIGNED, UNSIGNED

_WRAPPING = {op.ADD: "+", op.SUB: "-", op.MUL: "*", op.MACHINE_SHL: "<<"}
_INFIX = {
    op.DIV: "/", op.QUOTIENT: "/", op.REMAINDER: "%", op.MACHINE_SHR: ">>", op.AND: "&",
    op.OR: "|", op.XOR: "^", op.EQ: "==", op.NE: "!=", op.LT: "<", op.LE: "<=", **_WRAPPING,
}  # fmt: skip
_MATHS_NAMES = {op.POW: "pow", op.ABS: "fabs"}


def type_name(type: ir.ScalarType) -> str:
    if type.is_storage:
        return UNSIGNED[type.bits].name
    return SIGNED[type.bits].name if type.is_index else type.name


def literal(constant: ir.Constant) -> str:
    type, number = constant.type, constant.number
    if type is BOOL:
        return "true" if number else "false"
    if type in (F32, F64):
        if number - number != 0:
            return f"bitcast<{type}>({UNSIGNED[type.bits]}({constant.bits:#x}))"
        text = f"{number!r}{'f' * (type is F32)}"
        return f"({text})" if text.startswith("-") else text
    if type.is_signed and type.bits == 32 and number >= 0:
        return str(number)
    is_spelled = type.is_integer and not type.is_storage and abs(number) < 2**31
    return f"{type_name(type)}({number if is_spelled else hex(constant.bits)})"


def expression(operation: ir.Op, operands: list[str], f32_suffix: str = "f") -> str:
    """Its value is right once it is converted to the result's type."""
    opcode, type, result = operation.opcode, operation.operands[-1].type, operation.result.type
    first = operands[0]
    # C++ gives signed overflow no meaning, and widens narrow integers to signed ones.
    wide = UNSIGNED[max(type.bits, 32)]
    if opcode in _INFIX:
        if opcode in _WRAPPING and type.is_integer and type is not wide:
            operands = [f"{wide}({operand})" for operand in operands]
        return f" {_INFIX[opcode]} ".join(operands)
    match opcode:
        case op.SELECT:
            return "{} ? {} : {}".format(*operands)
        case op.CAST | op.TRUNCATE:
            assert all(x in ORDINARY_TYPES or x.is_index for x in (type, result)), "held as bits"
            return f"{type_name(result)}({first})"
        case op.BITCAST:
            return f"bitcast<{type_name(result)}>({first})"
        case op.NOT:
            return f"!{first}" if type is BOOL else f"~{first}"
        case op.NEG:
            return f"-{first}" if type.is_float else f"0 - {wide}({first})"
        case op.ABS if type.is_integer:
            return f"{first} < 0 ? 0 - {wide}({first}) : {first}" if type.is_signed else first
        case op.MIN | op.MAX:
            order = "<" if opcode is op.MIN else ">"
            return f"{first} {order} {operands[1]} ? {first} : {operands[1]}"
    name = _MATHS_NAMES.get(opcode, opcode.name.replace("arc", "a"))
    return f"{name}{f32_suffix * (type is F32)}({', '.join(operands)})"
