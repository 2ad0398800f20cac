"""Builds the backward kernel's body from the forward program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import tracing
from cubelet.lang.dtypes import index
from cubelet.lang.tensors import Tensor
from cubelet.lang.values import Value
from cubelet.passes.dead_code import needed_by
from cubelet.passes.gradients import activity, memory_rules, products, pruning, sharing, tile_rules
from cubelet.passes.gradients.building import ALWAYS, append_copies
from cubelet.passes.gradients.program import ForwardProgram
from cubelet.passes.gradients.reverse import CONTROL, Context, Reversal
from cubelet.passes.uniformity import Uniformity


class Method(NamedTuple):
    """What a launch's sizes allow. The default is right for any."""

    unshared: tuple[str, ...] = ()  # as `memory_rules.MemoryRules` has these two
    unset: tuple[str, ...] = ()
    # The numbers of the products that the host multiplies, each with the cubes' axis of its batch.
    products: tuple[tuple[int, int | None], ...] = ()
    is_in_bounds: bool = False  # no bounds check can fail
    stores_whole_tiles: bool = False
    tied: tuple[str, ...] = ()  # these are known to have their gradients' strides


def derive(
    program: ForwardProgram,
    method: Method,
    sums: Mapping[int, Tensor],
    cubes: Sequence[Any] | None,
    shares: Mapping[str, Tensor],
) -> None:
    """Appends the code. It stores the gradients of those products' `sums` that have a tensor.

    With `cubes`, which are the counts that were meant, the launched ones share those out. Each
    puts its part of some gradients in its own row of their `shares`.
    """
    trace, built = tracing.current(), ir.Region()
    for check in program.bounds_checks if method.is_in_bounds else ():
        check.opcode, check.operands, check.attributes = opcodes.AND, [ALWAYS, ALWAYS], {}
    body = sharing.looped_over_cubes(program, cubes, shares) if cubes else program.body
    found = products.find(program) if method.products else []
    whole = [found[number] for number, _ in method.products]
    varying = activity.varying_values(
        body, program.gradients, [x.sums for x in whole], [x.op for x in whole]
    )
    accesses = memory_rules.MemoryRules(
        program, method.unshared, method.unset, method.stores_whole_tiles
    )
    rules = CONTROL | tile_rules.rules() | accesses.rules()
    arguments = {x for x in program.tensors if not _is_ours(x, program, sums)}
    masked = activity.masked_values(body)
    context = Context(varying, masked, rules, arguments, program.gradients, _uniform_test(program))
    reversal = Reversal(context, {}, {})
    for number, axis in method.products:
        if number in sums:
            batch = index(0).ir if axis is None else program.positions[axis]
            context.taps[found[number].sums] = partial(
                _store, reversal, found[number], batch, sums[number]
            )
    with trace.builder.inside(built):
        reversal.run(body)
    pruning.prune(built, [], arguments)
    _load_early(built)
    if cubes and sharing.is_streaming(program):
        sharing.load_a_step_ahead(built)
    trace.builder.region += built


def _is_ours(buffer: ir.Buffer, program: ForwardProgram, sums: Mapping[int, Tensor]) -> bool:
    return any(x.buffer is buffer for x in (*program.gradients.values(), *sums.values()))


def _store(
    reversal: Reversal,
    product: products.ProductLoop,
    batch: ir.Value,
    sums: Tensor,
    gradient: ir.Value,
) -> None:
    """The corner is worked out inside the loop, though it does not change there."""
    corner, values = [product.left.part(0)[0], product.right.part(0)[1]], dict(reversal.values)
    needed = needed_by(inside := product.loop.regions[0], corner)
    values[product.loop.params[0]] = index(0).ir
    append_copies([op for op in inside if op in needed], values)
    offset = Value.of(reversal.value(batch)) * sums.strides[0]
    sides = (index(x).ir for x in (*sums.shape[1:], *sums.strides[1:]))
    window = [
        ALWAYS,
        offset.ir,
        *(values.get(x, x) for x in corner),
        *sides,
    ]
    memory_rules.store_tile(sums.buffer, window, gradient)


def _uniform_test(program: ForwardProgram) -> Any:
    """Where units and tiles mix, the compiler must see that a tile's numbers are uniform."""
    trace = tracing.current()
    if trace.runs_cubes or not program.has_tiles:
        return lambda _: False
    for op in ir.walk(program.body):
        if (
            op.opcode in (opcodes.LOAD, opcodes.STORE, opcodes.ATOMIC)
            and op.buffer in program.gradients
        ):
            raise activity.refusal(
                f"a single unit's access to `{op.buffer.name}` in a kernel that has tiles; launch "
                "with kernel.cubes(count), or use a tile",
                op,
            )
    uniformity = Uniformity(ir.Kernel("", trace.target, trace.index_type, 1, body=program.body))
    return lambda value: uniformity.of(value) >= ir.Scope.CUBE


def _load_early(body: ir.Region) -> None:
    """A tile is loaded beside the last one before it, and not after a reduction's wait."""
    for region in ir.regions(body):
        for load in [op for op in region if op.opcode is opcodes.TILE_LOAD]:
            end = region.index(load)
            start = end
            while start and _may_pass(region[start - 1]):
                start -= 1
            passed = region[start:end]
            needed = pruning.needed([*passed, load], load.results, {load.buffer})
            early = [op for op in passed if op in needed]
            if start and not any(op.opcode in opcodes.ON_TILES for op in early):
                region[start : end + 1] = [*early, load, *(op for op in passed if op not in needed)]


def _may_pass(op: ir.Op) -> bool:
    is_light = op.opcode in (opcodes.TILE_MAP, opcodes.TILE_REDUCE, opcodes.TILE_ITEMS)
    return is_light or op.opcode.is_pure or op.opcode is opcodes.CHECK_BOUNDS
