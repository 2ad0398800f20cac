"""Which values vary with the tensors that have gradients, and what cannot be differentiated."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes
from cubelet.lang.gradients import applying
from cubelet.passes.dead_code import needed_by
from cubelet.passes.gradients.building import every_op
from cubelet.passes.tiles.graph import MAPS, jump_arguments, scalars_of

LOADS = opcodes.LOAD, opcodes.TILE_LOAD
STORES = opcodes.STORE, opcodes.TILE_STORE
WRITES = *STORES, opcodes.ATOMIC
_PASS_ON = opcodes.TILE_TAKE, opcodes.TILE_PRODUCT, opcodes.TILE_ITEMS, opcodes.TILE_LOAD
_KEEP_INFINITY = (
    *(opcodes.ADD, opcodes.SUB, opcodes.NEG, opcodes.MUL, opcodes.DIV, opcodes.FMA),
    *(opcodes.CAST, opcodes.SELECT, opcodes.TILE_LOAD, opcodes.TILE_TAKE),
)


def refusal(what: str, op: ir.Op) -> CompileError:
    return CompileError(f"kernel.backward cannot differentiate {what}", op.location)


def require_repeatable(body: ir.Region, differentiated: Container[ir.Buffer]) -> None:
    """The backward kernel works out the forward one's values again, so they must come out alike."""
    ops = list(every_op(body))
    used = {operand for op in ir.walk(body) for operand in op.operands}
    for op in ops:
        if "function" in op.attributes:
            used |= _used_inside(op, used)
    first_uses: dict[tuple[ir.Buffer, bool], ir.Op] = {}
    for op in ops:
        is_ours = op.opcode in opcodes.ON_TILES and op.opcode is not opcodes.TILE_SHARE
        is_shared = any(buffer.space is ir.Space.SHARED for buffer in op.buffers)
        if (
            is_shared
            or op.opcode.feature
            or not (is_ours or op.opcode.convergence is ir.Scope.UNIT)
        ):
            what = "shared memory" if is_shared else f"`{op.opcode.name}`"
            raise refusal(f"{what}, by which units work together; use tiles", op)
        if not op.buffers or op.buffer.space is not ir.Space.GLOBAL:
            continue
        name, kind = op.buffer.name, op.attributes.get("kind", "add")
        if op.opcode is opcodes.ATOMIC_LOAD or (op.opcode is opcodes.ATOMIC and op.result in used):
            raise refusal("a kernel that uses what an atomic gives, which differs by the run", op)
        if op.opcode is opcodes.ATOMIC and kind != "add" and op.buffer in differentiated:
            raise refusal(f"atomic_{kind} on `{name}`; of the atomics, only sums have a rule", op)
        if op.opcode in (*LOADS, *WRITES):
            first_uses.setdefault((op.buffer, op.opcode in WRITES), op)
    for (buffer, is_write), op in first_uses.items():
        if is_write and (read := first_uses.get((buffer, False))):
            where = f", at line {read.location.line}," if read.location else ""
            raise refusal(
                f"a kernel that reads `{buffer.name}`{where} and also writes it, since the old "
                "values are lost; write to another tensor, or sum with cl.atomic_add",
                op,
            )


def _used_inside(op: ir.Op, used: Container[ir.Value]) -> set[ir.Value]:
    """The values of its function that reach a write, or a result that is `used`."""
    function = op.attributes["function"]
    roots = [inner for inner in ir.walk(function.body) if inner.opcode in WRITES]
    roots += [x for x, outer in zip(function.results, op.results, strict=True) if outer in used]
    return {x for x in needed_by(function.body, roots) if isinstance(x, ir.Value)}


def varying_values(
    body: ir.Region,
    buffers: Container[ir.Buffer],
    sources: Iterable[ir.Value] = (),
    cut: Collection[ir.Op] = (),
) -> set[ir.Value]:
    """Those that depend on loads of the buffers, or on `sources`, but not through `cut`."""

    def passes_on(op: ir.Op, value: ir.Value) -> bool:
        if op in cut or op.opcode in WRITES:
            return False
        return op.opcode in _PASS_ON or applying.carries_derivative(op, value, "kernel.backward")

    loads = (op for op in every_op(body) if op.opcode in LOADS and op.buffer in buffers)
    return _reached(body, buffers, [*sources, *(x for op in loads for x in op.results)], passes_on)


def masked_values(body: ir.Region) -> set[ir.Value]:
    """Those that an infinite constant reaches, as a softmax's scores past a mask or an edge."""
    ops = list(every_op(body))
    given = [x for op in ops for x in op.operands]
    given += [
        x for op in ops if "function" in op.attributes for x in op.attributes["function"].results
    ]
    constants = (x for x in given if isinstance(x, ir.Constant) and x.type.is_float)
    infinite = [x for x in constants if math.isinf(x.number)]
    return _reached(body, (), infinite, lambda op, _: op.opcode in _KEEP_INFINITY)


def _reached(
    body: ir.Region,
    buffers: Container[ir.Buffer],
    sources: Iterable[ir.Value],
    passes_on: Callable[[ir.Op, ir.Value], bool],
) -> set[ir.Value]:
    users: defaultdict[ir.Value, list[ir.Op]] = defaultdict(list)
    becomes: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
    for op in every_op(body):
        pairs = (
            _through_function(op, buffers) if "function" in op.attributes else jump_arguments(op)
        )
        for receiver, value in pairs:
            becomes[value].append(receiver)
        if not (op.target or op.regions or "function" in op.attributes):
            for operand in op.operands:
                users[operand].append(op)
    reached: set[ir.Value] = set()
    pending = list(sources)
    for value in pending:
        if value not in reached:
            reached.add(value)
            pending += becomes[value]
            pending += (x for op in users[value] if passes_on(op, value) for x in op.results)
    return reached


def _through_function(op: ir.Op, buffers: Container[ir.Buffer]) -> list[tuple[ir.Value, ir.Value]]:
    """Each (receiver, value)."""
    function = op.attributes["function"]
    pairs = list(zip(op.results, function.results, strict=True))
    pairs += zip(function.params[::-1], op.operands[::-1], strict=False)
    if op.opcode not in MAPS:  # a result is one of the elements, or comes round again
        if any(buffer in buffers for buffer in function.read()):
            raise refusal("a reduction whose function reads a tensor; load that beforehand", op)
        count = len(op.operands) - len(scalars_of(op.operands))
        earlier, later = function.params[:count], function.params[count : 2 * count]
        pairs += zip(op.results, op.operands, strict=False)
        pairs += zip(earlier + later, op.results * 2, strict=True)
    return pairs
