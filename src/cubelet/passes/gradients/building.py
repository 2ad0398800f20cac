"""Builds the only control flow that reverse mode deals in: plain branches, and counted loops."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.lang import tracing
from cubelet.lang.dtypes import index
from cubelet.lang.tiles import recording
from cubelet.lang.tiles.tile import Tile
from cubelet.lang.values import Value

Counterparts: TypeAlias = MutableMapping[ir.Value, ir.Value]
ALWAYS = ir.Constant(ir.types.BOOL, True)


def as_tile_or_value(value: ir.Value) -> Any:
    return (Tile if value.shape else Value).of(value)


def zeros(type: ir.ScalarType, shape: tuple[int, ...]) -> ir.Value:
    zero = ir.Constant(type, 0)
    return recording.tabulated(shape, lambda *_: Value.of(zero))[0] if shape else zero


def locate(op: ir.Op) -> None:
    """What is built next gets that operation's line."""
    tracing.current().builder.locate = lambda: op.location


def append_copies(ops: Sequence[ir.Op], values: Counterparts) -> None:
    """Appends copies. `values` gains their results, but nothing from inside their regions."""
    for op in ops:
        cloner = Cloner()
        cloner.values = ChainMap({}, values)  # type: ignore[assignment]
        tracing.current().builder.region.append(copy := cloner.op(op))
        values.update(zip(op.results, copy.results, strict=True))


def every_op(region: ir.Region) -> Iterator[ir.Op]:
    """Also those in the functions of tile operations."""
    for op in ir.walk(region):
        yield op
        if "function" in op.attributes:
            yield from ir.walk(op.attributes["function"].body)


def branch(condition: ir.Value, sides: Sequence[Callable[[], dict[Any, ir.Value]]]) -> Any:
    """Merges what the two sides give. Where only one has a key, the other gives zeros."""
    builder = tracing.current().builder
    op, given = builder.construct(opcodes.IF, condition), []
    for region, side in zip(op.regions, sides, strict=True):
        with builder.inside(region):
            given.append(side())
    merged = given[0] | given[1]
    differing = [key for key in merged if given[0].get(key) != given[1].get(key)]
    for region, held in zip(op.regions, given, strict=True):
        with builder.inside(region):
            models = (merged[key] for key in differing)
            pairs = zip(differing, models, strict=True)
            builder.jump(
                opcodes.EXIT, op, [held.get(k) or zeros(x.type, x.shape) for k, x in pairs]
            )
    op.results = [merged[key].anew(op) for key in differing]
    return merged | dict(zip(differing, op.results, strict=True))


def repeat(
    count: ir.Value,
    starts: Sequence[ir.Value],
    body: Callable[[ir.Value, list[ir.Value]], Sequence[ir.Value]],
) -> list[ir.Value]:
    """`body(step, state)` gives the next state. What it leaves unchanged is not carried."""
    builder = tracing.current().builder
    loop = builder.construct(opcodes.LOOP, index(0).ir, *starts)
    step, *state = [x.anew(loop) for x in loop.operands]
    with builder.inside(loop.regions[0]):
        is_left = builder.emit(opcodes.LT, step, count, results=[ir.types.BOOL]).result
        test = builder.construct(opcodes.IF, is_left)
        following = body(step, state)
        changing = [n for n, value in enumerate(state) if following[n] is not value]
        with builder.inside(test.regions[0]):
            builder.jump(opcodes.EXIT, test)
        with builder.inside(test.regions[1]):
            builder.jump(opcodes.EXIT, loop, [state[n] for n in changing])
        next_step = (Value.of(step) + 1).ir
        builder.jump(opcodes.REPEAT, loop, [next_step, *(following[n] for n in changing)])
    loop.operands[1:], loop.params = [starts[n] for n in changing], [state[n] for n in changing]
    loop.results = [x.anew(loop) for x in loop.params]
    loop.params.insert(0, step)
    substitute(loop.regions[0], {x: starts[n] for n, x in enumerate(state) if n not in changing})
    results = dict(zip(changing, loop.results, strict=True))
    return [results.get(n, start) for n, start in enumerate(starts)]


def substitute(region: ir.Region, values: Counterparts) -> None:
    for op in ir.walk(region) if values else ():
        op.operands = [values.get(operand, operand) for operand in op.operands]


class Steps(NamedTuple):
    """The parts of a loop that `repeat` built. Its results are its last state."""

    end: ir.Value  # the count
    step: ir.Value
    starts: list[ir.Value]
    state: list[ir.Value]
    body: ir.Region
    following: list[ir.Value]

    @classmethod
    def of(cls, loop: ir.Op) -> Steps:
        comparison, _, *body, again = loop.regions[0]
        step, count = comparison.operands
        return cls(count, step, loop.operands[1:], loop.params[1:], body, again.operands[1:])


def only_counts(op: ir.Op) -> bool:
    """Whether it is the loop that finds another's count. Its accesses are not the kernel's."""
    return bool(op.attributes.get("only_counts"))
