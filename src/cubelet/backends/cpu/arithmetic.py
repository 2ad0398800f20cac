"""Pure operations, on scalars or on vectors."""

from cubelet import ir
from cubelet.backends.cpu.assembly import Operand, Type, constant, zero
from cubelet.backends.cpu.gang import Gang, element
from cubelet.backends.cpu.shuffles import concatenate
from cubelet.ir import opcodes as op
from cubelet.ir.types import BOOL, F16

# For floats, signed integers and unsigned ones.
_INSTRUCTIONS = {
    op.ADD: ("fadd contract", "add", "add"),
    op.SUB: ("fsub contract", "sub", "sub"),
    op.MUL: ("fmul contract", "mul", "mul"),
    op.DIV: ("fdiv", "", ""),
    op.QUOTIENT: ("", "sdiv", "udiv"),
    op.REMAINDER: ("", "srem", "urem"),
    op.AND: ("", "and", "and"),
    op.OR: ("", "or", "or"),
    op.XOR: ("", "xor", "xor"),
    op.MACHINE_SHL: ("", "shl", "shl"),
    op.MACHINE_SHR: ("", "ashr", "lshr"),
    op.EQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    op.NE: ("fcmp une", "icmp ne", "icmp ne"),
    op.LT: ("fcmp olt", "icmp slt", "icmp ult"),
    op.LE: ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {
    op.MIN: ("", "smin", "umin"),
    op.MAX: ("", "smax", "umax"),
    op.POPCOUNT: ("", "ctpop", "ctpop"),
    op.REVERSE_BITS: ("", "bitreverse", "bitreverse"),
    op.ABS: ("fabs",),
    op.FMIN: ("minnum",),
    op.FMAX: ("maxnum",),
    **{x: (x.name,) for x in (op.SQRT, op.FMA, op.COPYSIGN, op.FLOOR, op.CEIL, op.TRUNC, op.RINT)},
}
_PAIR_PRODUCTS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_SIGNS_OF_DOTS = {opcode: signs for signs, opcode in op.BYTE_DOTS.items()}


def emit(gang: Gang, operation: ir.Op) -> None:
    """An operation that keeps a lane stride does so by being applied to lane 0."""
    operands = [gang.held_like(operand, operation.result) for operand in operation.operands]
    gang.define(operation.result, _result(gang, operation, operands))


def _result(gang: Gang, operation: ir.Op, operands: list[Operand]) -> Operand:
    opcode, last, first = operation.opcode, operation.operands[-1], operands[0]
    type, to = last.type, first.type.of(element(operation.result.type))
    column = 0 if type.is_float else 1 if type.is_signed else 2
    if opcode in _SIGNS_OF_DOTS:
        return _dot_bytes(gang, _SIGNS_OF_DOTS[opcode], *operands)
    match opcode:
        case op.SELECT:
            return gang.select(*operands)
        case op.CAST | op.TRUNCATE:
            return _cast(gang, first, type, operation.result.type)
        case op.BITCAST:
            return gang.convert("bitcast", first, to)
        case op.NOT:
            return gang.binary("xor", first, -1)
        case op.NEG if type.is_float:
            return gang.compute(to, f"fneg {first}")
        case op.NEG:
            return gang.binary("sub", zero(to), first)
        case op.ABS if type.is_integer:
            return gang.intrinsic("abs", first, zero(Type("i1"))) if type.is_signed else first
        case op.LEADING_ZEROS:
            return gang.intrinsic("ctlz", first, zero(Type("i1")))
        case op.DIV if gang.kernel.fast_math:
            return gang.binary("fdiv arcp afn", *operands)
        case op.MACHINE_SHL | op.MACHINE_SHR:
            operands[1] = gang.binary("and", operands[1], type.bits - 1)
        case op.QUOTIENT | op.REMAINDER if to.count and not isinstance(last, ir.Constant):
            operands[1] = gang.select(gang.active(), operands[1], constant(to, 1))
            if type.bits <= 32:
                return _divide(gang, opcode, type, *operands)
    if opcode in _INSTRUCTIONS:
        return gang.binary(_INSTRUCTIONS[opcode][column], *operands)
    return gang.intrinsic(_INTRINSICS[opcode][column], *operands)


def _dot_bytes(gang: Gang, signs: tuple[bool, bool], *operands: Operand) -> Operand:
    """By x86's products of pairs of 16 bits. With VNNI, LLVM joins each to its addition."""
    count, lanes = operands[0].type.count, gang.kernel.target.vector_bytes // 4
    halves, sums, parts = Type("i16", 2 * lanes), Type("i32", lanes), []

    def bytes_of(word: Operand, is_signed: bool, shift: int) -> Operand:
        raised = gang.binary("shl", gang.convert("bitcast", word, halves), shift)
        return gang.binary("ashr" if is_signed else "lshr", raised, 8)

    for first in range(0, count or 1, lanes):
        chosen = [(first + n) % (count or 1) for n in range(lanes)]
        a, b, total = (gang.shuffle(chosen, x if count else gang.vector([x])) for x in operands)
        for shift in 8, 0:
            factors = map(bytes_of, (a, b), signs, (shift, shift))
            total = gang.binary("add", total, gang.call(sums, _PAIR_PRODUCTS[lanes], *factors))
        parts.append(total)
    whole = concatenate(gang, parts)
    return gang.shuffle(range(count), whole) if count else gang.extract(whole, 0)


def _divide(gang: Gang, opcode: ir.Opcode, type: ir.ScalarType, a: Operand, b: Operand) -> Operand:
    """Vectors have no integer division, but that of f64 is exact for 32 bits."""
    sign = "s" if type.is_signed else "u"
    ratio = gang.binary(
        "fdiv", *(gang.convert(f"{sign}itofp", x, x.type.of("double")) for x in (a, b))
    )
    quotient = gang.freeze(gang.convert(f"fpto{sign}i", ratio, a.type))
    if opcode is op.QUOTIENT:
        return quotient
    return gang.binary("sub", a, gang.binary("mul", quotient, b))


def _cast(gang: Gang, value: Operand, source: ir.ScalarType, to: ir.ScalarType) -> Operand:
    type, half = value.type.of(element(to)), value.type.of("half")
    if to is BOOL:
        return gang.binary("fcmp une" if source.is_float else "icmp ne", value, zero(value.type))
    if source is F16:
        return gang.convert("fpext", gang.convert("bitcast", value, half), type)
    if to is F16:
        return gang.convert("bitcast", gang.convert("fptrunc", value, half), type)
    if source.is_float and to.is_float:
        return gang.convert("fpext" if to.bits > source.bits else "fptrunc", value, type)
    if source.is_float:
        return gang.freeze(gang.convert("fptosi" if to.is_signed else "fptoui", value, type))
    if to.is_float:
        return gang.convert("sitofp" if source.is_signed else "uitofp", value, type)
    widening = "sext" if source.is_signed else "zext"
    return gang.convert("trunc" if to.bits < source.bits else widening, value, type)
