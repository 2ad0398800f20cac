"""Gives a loop's states in reverse order, from a few that are kept in local memory.

The kept states are a stack. To reach a step, the loop runs on from the top one, and keeps the state
half-way, then at three quarters, and so on. Once there is room for all that are left, it keeps all.
So any count is exact, and n steps cost about 1 + log2(n / slots) / 2 forward passes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cubelet import ir
from cubelet.errors import UnsupportedError
from cubelet.frontend.interpreter import compile_call
from cubelet.ir import opcodes
from cubelet.lang import maths, memory, tracing
from cubelet.lang.dtypes import index
from cubelet.lang.tiles import recording
from cubelet.lang.values import Value
from cubelet.passes.gradients import building

MOST_SLOTS, LEAST_SLOTS = 64, 8
_USUAL_BYTES = 4096  # of each unit; a GPU's driver reserves this much for all that it can hold
_USUAL_UNITS = 128

Advance = Callable[[ir.Value, list[ir.Value]], Sequence[ir.Value]]


class Checkpoints:
    """`uniform` says, for the count and then each start, whether the compiler must see it to be."""

    def __init__(
        self, count: ir.Value, starts: list[ir.Value], advance: Advance, uniform: Sequence[bool]
    ) -> None:
        self._models, self._advance, self._uniform = [index(0).ir, *starts], advance, uniform
        self._slots = _slot_count(count, self._models)
        self._buffers = [
            ir.Buffer(ir.Space.LOCAL, x.type, "checkpoints", self._slots) for x in self._models
        ]
        self._keep(index(0), self._models)

    def state_at(self, step: Any, top: Any) -> tuple[list[ir.Value], ir.Value]:
        """Steps come one by one from the last. It also gives the stack's new top, at first 0."""
        top = top - (Value.of(self._recall(top, 0)) > step)
        first, *state = (self._recall(top, n) for n in range(len(self._models)))

        def body(taken: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
            at, (top, goal) = Value.of(first) + Value.of(taken), map(Value.of, carried[:2])
            state = self._advance(at.ir, carried[2:])
            is_kept = (at + 1 == goal) & (top + 1 < self._slots)
            with tracing.current().builder.when(is_kept.ir):
                self._keep(top + 1, [goal.ir, *state])
            top = top + is_kept
            return [top.ir, maths.select(is_kept, self._goal(goal, step, top), goal).ir, *state]

        goal = self._goal(Value.of(first), step, top)
        last = building.repeat((step - Value.of(first)).ir, [top.ir, goal.ir, *state], body)
        return last[2:], last[0]

    def _goal(self, at: Any, step: Any, top: Any) -> Any:
        left = step - at
        return at + maths.select(left <= self._slots - top, 1, left - left // 2)

    def _keep(self, slot: Any, values: Sequence[ir.Value]) -> None:
        for buffer, value in zip(self._buffers, values, strict=True):
            if value.shape:
                tracing.emit(opcodes.TILE_KEEP, value, slot.ir, buffers=[buffer], slots=self._slots)
            else:
                tracing.emit(opcodes.STORE, slot.ir, building.ALWAYS, value, buffers=[buffer])

    def _recall(self, slot: Any, n: int) -> ir.Value:
        model = self._models[n]
        options: dict[str, Any] = {"results": [model.type], "buffers": [self._buffers[n]]}
        if model.shape:
            return recording.emit(opcodes.TILE_RECALL, slot.ir, shape=model.shape, **options)[0]
        loaded = Value.of(tracing.emit(opcodes.LOAD, slot.ir, building.ALWAYS, **options).result)
        if self._uniform[n]:
            loaded = compile_call(replace(tracing.current()), memory.uniform, [loaded], {})
        return loaded.ir


def _slot_count(count: ir.Value, state: list[ir.Value]) -> int:
    trace = tracing.current()
    target, units = trace.target, math.prod(trace.cube_dim)
    if trace.runs_cubes:
        units = target.plane_dim if target.vector_bytes else _USUAL_UNITS
    sharing = [units if x.shape else 1 for x in state]
    size = sum(
        -(-math.prod(x.shape) // n) * x.type.bytes for x, n in zip(state, sharing, strict=True)
    )
    limit = target.max_local_bytes // 2
    slots = max(min(min(_USUAL_BYTES, limit // 4) // size, MOST_SLOTS), LEAST_SLOTS)
    if isinstance(count, ir.Constant):
        slots = max(min(slots, count.number), 1)
    if slots * size > limit:
        raise UnsupportedError(
            f"kernel.backward keeps {slots} copies of what this loop carries, which is {size} "
            f"bytes for each unit, but has {limit} bytes on {target.name}; carry less, or smaller "
            "tiles",
            trace.builder.locate(),
        )
    return slots
