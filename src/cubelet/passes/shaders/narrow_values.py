"""Holds each narrow value in 32 bits: a signed integer extended by its sign, all else by zeros."""

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.types import BOOL, F16, F32, I32, SIGNED, U32, UNSIGNED
from cubelet.passes.shaders.bits import apply, bitcast

_MAY_OVERFLOW = frozenset(
    {
        *(opcodes.ADD, opcodes.SUB, opcodes.MUL, opcodes.NEG, opcodes.ABS, opcodes.NOT),
        *(opcodes.MACHINE_SHL, opcodes.QUOTIENT),
    }
)


def held_as(type: ir.ScalarType) -> ir.ScalarType:
    if type.is_index:
        return SIGNED[type.bits]
    if type is BOOL or (type.bits >= 32 and not type.is_storage):
        return type
    return I32 if type.is_signed and not type.is_storage else U32


def widen_narrow_values(kernel: ir.Kernel) -> None:
    kernel.body = _Widener().region(kernel.body)
    for buffer in kernel.buffers(ir.Space.LOCAL):
        if buffer.matrix is None:
            buffer.element = held_as(buffer.element)


class _Widener:
    def __init__(self) -> None:
        self.values: dict[ir.Value, ir.Value] = {}

    def of(self, value: ir.Value) -> ir.Value:
        if isinstance(value, ir.Constant) and (type := held_as(value.type)) is not value.type:
            return ir.Constant(type, value.bits if type is U32 else value.number)
        return self.values.get(value, value)

    def region(self, region: ir.Region) -> ir.Region:
        builder = ir.Builder([])
        for op in region:
            builder.locate = lambda op=op: op.location  # type: ignore[misc]
            operands = list(map(self.of, op.operands))
            if op.opcode.evaluate and (result := self.computed(op, operands, builder)):
                self.values[op.result], result.name = result, result.name or op.result.name
                continue
            for value in op.results + op.params:
                if held_as(value.type) is not value.type:
                    self.values[value] = ir.Value(held_as(value.type), op, value.name)
            op.operands, op.results = operands, list(map(self.of, op.results))
            op.params = list(map(self.of, op.params))
            op.regions = tuple(map(self.region, op.regions))
            builder.region.append(op)
        return builder.region

    def computed(self, op: ir.Op, operands: list[ir.Value], builder: ir.Builder) -> ir.Value | None:
        """Or None, if the operation stays as it is."""
        opcode, source, type = op.opcode, op.operands[-1].type, op.result.type
        first, held = operands[0], held_as(type)
        if opcode is opcodes.CAST and F16 in (source, type):
            conversion = opcodes.HALF_VALUE if type is F32 else opcodes.HALF_BITS
            return builder.compute(conversion, first, type=held)
        if opcode is opcodes.BITCAST:
            same = bitcast(builder, first, held)
            return same if first.type is held else _wrapped(builder, same, type)
        if opcode is opcodes.CAST:
            return _wrapped(builder, _cast(builder, first, held), type)
        if opcode is opcodes.REMAINDER and type.is_signed:  # Vulkan's is for natural numbers
            whole = builder.compute(opcodes.QUOTIENT, *operands)
            return apply(
                builder, opcodes.SUB, first, apply(builder, opcodes.MUL, whole, operands[1])
            )
        if opcode in _MAY_OVERFLOW and held.bits != type.bits:
            return _wrapped(builder, builder.compute(opcode, *operands), type)
        return None


def _cast(builder: ir.Builder, value: ir.Value, type: ir.ScalarType) -> ir.Value:
    """Between integers, one step changes the width and another the sign."""
    if type is BOOL:
        return apply(builder, opcodes.NE, value, 0)
    if value.type is BOOL:
        return builder.compute(opcodes.SELECT, value, ir.Constant(type, 1), ir.Constant(type, 0))
    if not (value.type.is_integer and type.is_integer):
        return builder.cast(value, type)
    resized = builder.cast(value, (SIGNED if value.type.is_signed else UNSIGNED)[type.bits])
    return bitcast(builder, resized, type)


def _wrapped(builder: ir.Builder, value: ir.Value, type: ir.ScalarType) -> ir.Value:
    if type is BOOL or type.bits >= 32:
        return value
    if value.type is U32:
        return apply(builder, opcodes.AND, value, (1 << type.bits) - 1)
    spare = 32 - type.bits
    return apply(
        builder, opcodes.MACHINE_SHR, apply(builder, opcodes.MACHINE_SHL, value, spare), spare
    )
