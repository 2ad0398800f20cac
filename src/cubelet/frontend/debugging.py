"""`breakpoint()`, which hands the variables in scope to the simulator."""

from collections.abc import Callable
from typing import Any

from cubelet import ir
from cubelet.errors import UnsupportedError
from cubelet.frontend import objects
from cubelet.frontend.state import LexicalScope, Unreadable
from cubelet.frontend.variants import Variant, cases_of, tag_of
from cubelet.lang import tracing
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import Line, TileOperand, Value


def emit_breakpoint(scope: LexicalScope) -> None:
    """The operation's `variables` rebuilds them by name, given each operand's value."""
    target = (trace := tracing.in_kernel()).target
    if not target.is_simulated:
        raise UnsupportedError(f"{target.name} cannot stop; run with CUBELET_DEVICE=sim to debug")
    operands: list[ir.Value] = []
    buffers: dict[ir.Buffer, None] = {}

    def template(value: Any, enclosing: tuple[int, ...]) -> Callable[[list[Any]], Any]:
        if isinstance(value, Value) and value.dtype.is_complex:  # which a pass would make two
            real, imaginary = (template(part, enclosing) for part in (value.real, value.imag))
            kind = value.dtype.type
            return lambda values: kind(complex(real(values), imaginary(values)))
        # What runs for one element of a tile cannot see a whole one.
        if isinstance(value, Value) or (isinstance(value, TileOperand) and not trace.in_element):
            operands.append(value.ir)
            position = len(operands) - 1
            return lambda values: values[position]
        if type(value) is Variant:
            tag = template(tag_of(value), enclosing)
            cases = {number: template(x, enclosing) for number, x in cases_of(value).items()}
            return lambda values: cases[int(tag(values))](values)
        if isinstance(value, Tensor):
            buffers[value.buffer] = None
        contents = objects.parts(value := list(value) if isinstance(value, Line) else value)
        if contents is None or callable(value) or id(value) in enclosing:
            return lambda values: value
        parts = {key: template(part, (*enclosing, id(value))) for key, part in contents.items()}
        return lambda values: objects.rebuilt(value, {k: part(values) for k, part in parts.items()})

    named: dict[str, Any] = {}
    outer: LexicalScope | None = scope
    while outer is not None:
        named, outer = outer.variables | named, outer.parent
    variables = template({k: v for k, v in named.items() if not isinstance(v, Unreadable)}, ())
    tracing.emit(ir.opcodes.BREAKPOINT, *operands, buffers=buffers, variables=variables)
