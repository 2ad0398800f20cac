"""`ops.cumsum` and `ops.scan`: they check a call, and pass it to `plans`."""

import operator
from collections.abc import Callable
from typing import Any

import cubelet as cl
from cubelet.ops import operands
from cubelet.ops.bands import as_rows
from cubelet.ops.copies.views import flattened, unaliased
from cubelet.ops.interning import interned
from cubelet.ops.reductions import rules
from cubelet.ops.reductions.entry import result_type, rule_of_function
from cubelet.ops.scans import plans


@cl.replayed(any_length=True)
def cumsum(x: Any, axis: int | None = None, *, dtype: Any = None, out: Any = None) -> Any:
    """The inclusive sums, in the types of `sum`. With no axis, `x` is flattened first."""
    source = operands.numbers("x", x)
    asked = result_type("sum", source, dtype)
    rule, dtype = rules.rule_and_result("sum", source.dtype, asked)
    adder = interned(rules.Ordered(operator.add, rule.accumulator))
    return _scan(adder, x, axis, out, dtype, asked or rule.accumulator)


@cl.replayed(any_length=True)
def scan(
    f: Callable[[Any, Any], Any],
    x: Any,
    axis: int | None = None,
    *,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """`x[0]`, `f(x[0], x[1])` and so on. `f` must be associative, and need not commute."""
    rule = rule_of_function(f, x, dtype)
    return _scan(rule, x, axis, out, rule.accumulator)


def _scan(rule: rules.Ordered, x: Any, axis: int | None, out: Any, *dtypes: cl.DType) -> Any:
    source = cl.view(x) if axis is not None else flattened(cl.view(x))
    along = 0 if axis is None else operands.axis(axis, source.ndim)
    out, result = operands.result(out, x, source.shape, *dtypes)
    if result.size:
        source, result = as_rows([unaliased(source, result), result], along)
        plans.scan(source, result, rule)
    return out
