"""How many outputs an epilogue has, which only tracing it can tell."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import cubelet as cl
from cubelet.ops.matmul.epilogue import Epilogue
from cubelet.ops.matmul.schedule import TilePlace
from cubelet.ops.matmul.task import Task
from cubelet.ops.matmul.tiles.sums import SumRun


def traced_count(task: Task) -> int | None:
    """The length of the tuple that the epilogue returns, or None if it returns one number."""
    returned: list[Any] = []
    if task.terms.function is not None:
        origin = TilePlace((0,) * len(task.batch_shape), 0, 0)
        _trace.compile(
            Epilogue.of(task), origin, task.accumulator(0), returned.append, target="sim"
        )
        _counts_of(task).add(returned[0] if returned else None)
    return returned[0] if returned else None


def likely_count(task: Task) -> int | None:
    """What the same code has always given, which spares a trace at each new size.

    It is wrong if the epilogue reads something that has changed. The kernel then refuses it.
    """
    counts = _counts_of(task)
    return next(iter(counts)) if len(counts) == 1 else traced_count(task)


def _counts_of(task: Task) -> set[int | None]:
    function: Any = task.terms.function
    function = getattr(function, "__wrapped__", function)
    code: Any = getattr(function, "__code__", type(function))
    return _counts(code, len(task.terms.arguments))


@functools.lru_cache(maxsize=256)
def _counts(code: object, arguments: int) -> set[int | None]:
    return set()


@cl.kernel
def _trace(epilogue: Epilogue, place: TilePlace, total: Any, note: Callable[[int], None]) -> None:
    value = epilogue.value(total, *epilogue.terms(place, SumRun(0, 0, [total])))
    if isinstance(value, (tuple, list)) and value:
        note(len(value))
