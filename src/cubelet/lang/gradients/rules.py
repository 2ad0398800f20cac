"""The derivative of each operation on real numbers, with respect to each of its operands.

A rule multiplies a small change by the operation's slope, so it serves both directions. Forward
mode gives it an operand's change, and adds up what the operands give the result. Reverse mode gives
it the result's gradient, and adds what comes back to the operand's. Either casts that to the type
of its receiver. Rules use only `cl` operations, so they take lines and tiles too.

At a kink, a rule gives what PyTorch does.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.ir import opcodes as op
from cubelet.ir.types import F32
from cubelet.lang import promotion
from cubelet.lang.maths import (
    cos,
    cosh,
    exp,
    hypot,
    isnan,
    log,
    rint,
    rsqrt,
    select,
    sigmoid,
    sin,
    sinh,
    tan,
)


class Slope(NamedTuple):
    """Both functions end with the parameters (result, *operands)."""

    scale: Callable[..., Any]  # its first parameter is the change
    # Where this is false, the operand has no effect. Nothing may then pass, for 0 times a slope
    # further on could be NaN.
    applies: Callable[..., Any] | None = None


def _unchanged(change: Any, *_: Any) -> Any:
    return change


def _negated(change: Any, *_: Any) -> Any:
    return -change


def _shared_at_a_tie(change: Any, y: Any, a: Any, b: Any) -> Any:
    return select(a == b, change * 0.5, change)


def _off_the_origin(y: Any, a: Any, b: Any) -> Any:
    return (a != 0) | (b != 0)


def _digamma(x: Any) -> Any:
    """Reflects what is not positive, and steps up to where the asymptotic series serves."""
    is_reflected = x <= 0
    size = select(is_reflected, 1 - x, x)
    far = size + _DIGAMMA_STEPS
    series = 0.0
    for coefficient in reversed(_DIGAMMA_SERIES):
        series = (series + coefficient) / far / far
    total = log(far) - 0.5 / far - series - sum(1 / (size + n) for n in range(_DIGAMMA_STEPS))
    return select(is_reflected, total - math.pi / tan(math.pi * (x - rint(x))), total)


def _of_one(scale: Callable[[Any, Any, Any], Any]) -> tuple[Slope]:
    return (Slope(scale),)


PASSES_ON = Slope(_unchanged)
_NEGATES = Slope(_negated)
_DIGAMMA_STEPS = 10
_DIGAMMA_SERIES = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12  # B(2n) / 2n
_ERF_AT_0 = 2 / math.sqrt(math.pi)

# `d` is the change, and `y` the result. None stands for a slope that is 0 wherever there is one.
RULES: dict[ir.Opcode, tuple[Slope | None, ...]] = {
    op.ADD: (PASSES_ON, PASSES_ON),
    op.SUB: (PASSES_ON, _NEGATES),
    op.NEG: (_NEGATES,),
    op.CAST: (PASSES_ON,),
    op.MUL: (Slope(lambda d, y, a, b: d * b), Slope(lambda d, y, a, b: d * a)),
    op.DIV: (Slope(lambda d, y, a, b: d / b), Slope(lambda d, y, a, b: -d * (y / b))),
    op.FMA: (Slope(lambda d, y, a, b, c: d * b), Slope(lambda d, y, a, b, c: d * a), PASSES_ON),
    op.FMOD: (PASSES_ON, Slope(lambda d, y, a, b: -d * rint((a - y) / b))),
    op.SELECT: (
        None,
        Slope(_unchanged, lambda y, condition, a, b: condition),
        Slope(_unchanged, lambda y, condition, a, b: ~condition),
    ),
    op.MIN: (
        Slope(_shared_at_a_tie, lambda y, a, b: ~(a > b)),
        Slope(_shared_at_a_tie, lambda y, a, b: ~(b > a)),
    ),
    op.MAX: (
        Slope(_shared_at_a_tie, lambda y, a, b: ~(a < b)),
        Slope(_shared_at_a_tie, lambda y, a, b: ~(b < a)),
    ),
    op.FMIN: (
        Slope(_unchanged, lambda y, a, b: (a <= b) | isnan(b)),
        Slope(_unchanged, lambda y, a, b: ~((a <= b) | isnan(b))),
    ),
    op.FMAX: (
        Slope(_unchanged, lambda y, a, b: (a >= b) | isnan(b)),
        Slope(_unchanged, lambda y, a, b: ~((a >= b) | isnan(b))),
    ),
    op.ABS: (Slope(lambda d, y, x: select(x < 0, -d, d), lambda y, x: y > 0),),
    op.COPYSIGN: (
        Slope(lambda d, y, a, b: select(a == y, d, -d), lambda y, a, b: a != 0),
        None,
    ),
    op.POW: (
        Slope(lambda d, y, a, b: d * (b * a ** (b - 1)), lambda y, a, b: b != 0),
        Slope(lambda d, y, a, b: d * (y * log(a)), lambda y, a, b: ~((a == 0) & (b >= 0))),
    ),
    op.HYPOT: (Slope(lambda d, y, a, b: d * (a / y)), Slope(lambda d, y, a, b: d * (b / y))),
    op.ARCTAN2: (
        Slope(lambda d, y, a, b: d * (b / hypot(a, b) / hypot(a, b)), _off_the_origin),
        Slope(lambda d, y, a, b: -d * (a / hypot(a, b) / hypot(a, b)), _off_the_origin),
    ),
    op.SQRT: _of_one(lambda d, y, x: d / (2 * y)),
    op.RSQRT: _of_one(lambda d, y, x: d * (-0.5 * y / x)),
    op.CBRT: _of_one(lambda d, y, x: d / (3 * y * y)),
    op.EXP: _of_one(lambda d, y, x: d * y),
    op.EXP2: _of_one(lambda d, y, x: d * (y * math.log(2))),
    op.EXPM1: _of_one(lambda d, y, x: d * exp(x)),
    op.LOG: _of_one(lambda d, y, x: d / x),
    op.LOG2: _of_one(lambda d, y, x: d / x * math.log2(math.e)),
    op.LOG10: _of_one(lambda d, y, x: d / x * math.log10(math.e)),
    op.LOG1P: _of_one(lambda d, y, x: d / (1 + x)),
    op.SIN: _of_one(lambda d, y, x: d * cos(x)),
    op.COS: _of_one(lambda d, y, x: -d * sin(x)),
    op.TAN: _of_one(lambda d, y, x: d * (1 + y * y)),
    op.ARCSIN: _of_one(lambda d, y, x: d * rsqrt((1 - x) * (1 + x))),
    op.ARCCOS: _of_one(lambda d, y, x: -d * rsqrt((1 - x) * (1 + x))),
    op.ARCTAN: _of_one(lambda d, y, x: d / (1 + x * x)),
    op.SINH: _of_one(lambda d, y, x: d * cosh(x)),
    op.COSH: _of_one(lambda d, y, x: d * sinh(x)),
    op.TANH: _of_one(lambda d, y, x: d * (1 - y * y)),
    op.SIGMOID: _of_one(lambda d, y, x: d * (y * sigmoid(-x))),  # 1 - y would cancel
    op.ARCSINH: _of_one(lambda d, y, x: d / hypot(x, 1)),
    op.ARCCOSH: _of_one(lambda d, y, x: d * rsqrt(x - 1) * rsqrt(x + 1)),
    op.ARCTANH: _of_one(lambda d, y, x: d / ((1 - x) * (1 + x))),
    op.LGAMMA: _of_one(lambda d, y, x: d * _digamma(x)),
    op.ERF: _of_one(lambda d, y, x: d * (_ERF_AT_0 * exp(-x * x))),
    op.ERFC: _of_one(lambda d, y, x: d * (-_ERF_AT_0 * exp(-x * x))),
    **dict.fromkeys((op.FLOOR, op.CEIL, op.TRUNC, op.RINT), (None,)),
    **dict.fromkeys((op.EQ, op.NE, op.LT, op.LE), (None, None)),
}


def slopes_of(operation: ir.Op) -> tuple[Slope | None, ...] | None:
    """One for each operand, or None if there is no rule."""
    if operation.opcode is op.CAST and operation.result.type.is_whole:
        return (None,)
    return RULES.get(operation.opcode)


def keeps_zero(slope: Slope) -> bool:
    """Whether it turns a change of 0 into 0, whatever the operands are."""
    return slope.scale in (_unchanged, _negated, _shared_at_a_tie)


def working_type(type: ir.ScalarType) -> ir.ScalarType:
    """That of a value's change, in which the rules are applied. No change is rounded to 16 bits."""
    return promotion.promote(promotion.computed(type), F32)
