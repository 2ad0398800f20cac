"""What both modes need to apply the rules to a recorded operation, which may be one of `marks`."""

from collections.abc import Sequence

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes
from cubelet.lang import arithmetic, tracing
from cubelet.lang.gradients import marks, rules
from cubelet.lang.gradients.rules import Slope
from cubelet.lang.values import Value


def slope_pattern(op: ir.Op) -> tuple[Slope | None, ...] | None:
    """Which operands have a slope, or None if there is no rule. It makes no code."""
    if op.opcode is marks.BY_HAND:
        count = op.attributes["count"]
        return None, *[rules.PASSES_ON] * count, *[None] * (len(op.operands) - 1 - count)
    if op.opcode in (marks.VARIABLE, marks.DETACH):
        return (rules.PASSES_ON if op.opcode is marks.VARIABLE else None,)
    if op.opcode.effects is ir.Effect.REPORTS:  # as `print` and `assert` do
        return (None,) * len(op.operands)
    return rules.slopes_of(op)


def slopes(op: ir.Op, operands: Sequence[ir.Value]) -> Sequence[Slope | None]:
    """For a gradient by hand, this appends its code, which takes those `operands`."""
    if op.opcode is not marks.BY_HAND:
        return slope_pattern(op) or ()
    captured = operands[1 + op.attributes["count"] :]
    given = op.attributes["slopes"].inline(tracing.current().builder.region, captured)
    return [None, *(Slope(lambda d, *_, x=x: d * in_working_type(x)) for x in given)]


def carries_derivative(op: ir.Op, operand: ir.Value, caller: str) -> bool:
    """Whether the result varies if that operand does. It refuses what has no rule."""
    found = slope_pattern(op)
    if found is None or any(result.type.is_complex for result in op.results):
        raise CompileError(f"{caller} cannot differentiate {_obstacle(op)}", op.location)
    return any(slope and x is operand for slope, x in zip(found, op.operands, strict=True))


def in_working_type(value: ir.Value) -> Value:
    is_float = value.type.is_float
    return Value.of(arithmetic.cast(value, rules.working_type(value.type)) if is_float else value)


def _obstacle(op: ir.Op) -> str:
    by_hand = "; do it in a function that has a gradient by hand, from @function.gradient"
    if op.opcode is marks.NO_SLOPE:
        return str(op.attributes["reason"])
    if op.buffers:
        return "a value that passes through memory; keep it in a variable, a tuple or a line"
    if op.opcode is opcodes.BITCAST:
        return f"through the bits of a number{by_hand}"
    if any(result.type.is_complex for result in op.results):
        return f"complex numbers; use their parts, or {by_hand[2:]}"
    return f"`{op.opcode.name}`{by_hand}"
