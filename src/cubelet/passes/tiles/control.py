"""Builds branches and loops from plain Python, which is quicker than the front end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import arithmetic, tracing
from cubelet.lang.dtypes import index
from cubelet.lang.memory import local
from cubelet.lang.values import Value, is_run_time, unwrap


def truth(condition: Any) -> ir.Value:
    return arithmetic.truth(unwrap(condition))


def when(condition: Any) -> AbstractContextManager[None]:
    return tracing.current().builder.when(truth(condition))


def all_of(*conditions: Any) -> Any:
    """True itself, if all are known to hold."""
    result: Any = True
    for condition in conditions:
        if is_run_time(condition) or not condition:
            result = condition if result is True else result & condition
    return result


def both_branches(condition: Any) -> Iterator[bool]:
    """`for holds in sides(condition)` builds both sides of a branch."""
    if not is_run_time(condition):
        yield bool(condition)
        return
    builder = tracing.current().builder
    branch = builder.construct(opcodes.IF, truth(condition))
    for holds, region in zip((True, False), branch.regions, strict=True):
        with builder.inside(region):
            yield holds
            builder.jump(opcodes.EXIT, branch)


def computed_if(
    condition: Any, build: Callable[[], Sequence[Value]], otherwise: Sequence[Value]
) -> list[Value]:
    """What `build` gives, which runs only where the condition holds."""
    if not is_run_time(condition):
        return list(build() if condition else otherwise)
    builder = tracing.current().builder
    branch = builder.construct(opcodes.IF, truth(condition))
    for holds, region in zip((True, False), branch.regions, strict=True):
        with builder.inside(region):
            builder.jump(opcodes.EXIT, branch, [x.ir for x in (build() if holds else otherwise)])
    return [Value.of(branch.add_result(value.ir.type)) for value in otherwise]


@contextmanager
def _loop(first: int, end: int, carried: list[Value], unrolls: bool) -> Iterator[Value]:
    """`carried` has the values of the current step, then those of the next, then the last."""
    builder = tracing.current().builder
    loop = builder.construct(opcodes.LOOP, index(first).ir, *(value.ir for value in carried))
    loop.attributes["unrolls"] = unrolls
    loop.params = [ir.Value(operand.type, loop) for operand in loop.operands]
    counter, *carried[:] = map(Value.of, loop.params)
    with builder.inside(loop.regions[0]):
        yield counter
        following, values = counter + 1, [value.ir for value in carried]
        test = builder.construct(opcodes.IF, truth(following < end))
        with builder.inside(test.regions[0]):
            builder.jump(opcodes.EXIT, test)
        with builder.inside(test.regions[1]):
            builder.jump(opcodes.EXIT, loop, values)
        builder.jump(opcodes.REPEAT, loop, [following.ir, *values])
    carried[:] = [Value.of(loop.add_result(value.type)) for value in values]


def counted_loop(
    end: int, unrolls: bool, carried: list[Value] | None = None, first: int = 0
) -> Iterator[Any]:
    """`for n in counted(...)` builds a loop, which hands on what its body leaves in `carried`.

    With `unrolls`, the target's own compiler is asked to, so that local memory becomes registers.
    """
    if end - first <= 1:
        yield from range(first, end)
        return
    with _loop(first, end, [] if carried is None else carried, unrolls) as counter:
        yield counter


class Variable:
    """An integer of each unit's own, which lasts from one operation to the next."""

    def __init__(self, dtype: Any, start: Any = 0) -> None:
        self._memory = local((), dtype)
        self.value = start

    @property
    def value(self) -> Any:
        return self._memory[()]

    @value.setter
    def value(self, value: Any) -> None:
        self._memory[()] = value
