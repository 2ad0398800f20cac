"""The gradients of loads and stores: a store reads its gradient, and a load adds to its own."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import arithmetic, atomics, tracing
from cubelet.lang.dtypes import index
from cubelet.lang.maths import select
from cubelet.lang.tiles import recording
from cubelet.lang.tiles.tile import Tile
from cubelet.lang.values import DType, Value
from cubelet.passes.gradients.activity import STORES
from cubelet.passes.gradients.building import as_tile_or_value
from cubelet.passes.gradients.program import LINEAR, ForwardProgram
from cubelet.passes.gradients.reverse import Reversal, Rule, gradient_or_zeros, in_working_type


class MemoryRules:
    """Each element of an `unshared` tensor has at most one access, so it needs no atomics.

    Elsewhere, a store takes its gradient and leaves 0, for the stores that it overwrote. An `unset`
    gradient holds nothing yet, so it is written and not added to.
    """

    def __init__(
        self,
        program: ForwardProgram,
        unshared: Collection[str],
        unset: Collection[str],
        stores_whole_tiles: bool,
    ) -> None:
        self._stores_whole_tiles = (
            stores_whole_tiles  # then no gradient is 0 for being past an edge
        )
        self._program, self._unshared, self._unset = program, unshared, unset
        self._taken = {x for x in program.accessed(*STORES) if x.name not in unshared}

    def rules(self) -> dict[ir.Opcode, Rule]:
        return {
            opcodes.LOAD: self._load,
            opcodes.STORE: self._store,
            opcodes.ATOMIC: self._store,
            opcodes.TILE_LOAD: self._load_tile,
            opcodes.TILE_STORE: self._store_tile,
        }

    def _load(self, reversal: Reversal, op: ir.Op) -> None:
        given = list(map(reversal.gradients.get, op.results))
        if not any(given) and op.buffer.name not in self._unset:
            return
        buffer, offset, mask = self._place(reversal, op)
        if op.buffer.name not in self._unshared:
            for lane, gradient in enumerate(given):
                if gradient:
                    atomics.access(
                        buffer, offset + lane, mask, "add", "relaxed", Value.of(gradient)
                    )
            return
        terms = [Value.of(gradient_or_zeros(*pair)) for pair in zip(given, op.results, strict=True)]
        if op.buffer.name not in self._unset:
            held = _loaded(buffer, offset, mask, len(terms))
            terms = [term + in_working_type(x, x) for term, x in zip(terms, held, strict=True)]
        stored = (arithmetic.cast(term.ir, buffer.element) for term in terms)
        tracing.emit(opcodes.STORE, offset.ir, mask.ir, *stored, buffers=[buffer])

    def _store(self, reversal: Reversal, op: ir.Op) -> None:
        (buffer, offset, mask), values = self._place(reversal, op), op.operands[2:]
        if op.buffer in self._taken and op.opcode is opcodes.STORE:
            found = [_taken(buffer, offset + lane, mask).ir for lane in range(len(values))]
        else:
            found = _loaded(buffer, offset, mask, len(values))
        for value, gradient in zip(values, found, strict=True):
            reversal.add(value, gradient, is_steady=op.buffer not in self._taken)

    def _load_tile(self, reversal: Reversal, op: ir.Op) -> None:
        given, pad, name = reversal.gradients.get(op.result), op.operands[0], op.buffer.name
        if given and reversal.varies(pad):
            window = list(map(reversal.value, op.operands[1:]))
            (is_inside,) = recording.tabulated(given.shape, lambda at, _: _element(window, at)[1])
            reversal.add(pad, select(Tile.of(is_inside), 0, in_working_type(given, pad)).sum().ir)
        if op.buffer not in self._program.gradients or not (given or name in self._unset):
            return
        (buffer, window), total = self._window(reversal, op), gradient_or_zeros(given, op.result)
        if name in self._unshared and name not in self._unset:
            held = _loaded_tile(buffer, window, total.shape)
            total = (as_tile_or_value(total) + in_working_type(held, held)).ir
        store_tile(buffer, window, total, adds=name not in self._unshared)

    def _store_tile(self, reversal: Reversal, op: ir.Op) -> None:
        (buffer, window), tile = self._window(reversal, op), op.operands[0]
        if op.buffer in self._taken:
            found = recording.tabulated(
                tile.shape, lambda at, _: _taken(buffer, *_element(window, at))
            )
            reversal.add(tile, found[0])
        else:
            reversal.add(tile, _loaded_tile(buffer, window, tile.shape), self._stores_whole_tiles)

    def _place(self, reversal: Reversal, op: ir.Op) -> tuple[ir.Buffer, Any, Value]:
        offset, mask = map(reversal.value, op.operands[:2])
        (offset,) = self._in_gradient(op.buffer, [offset])
        return self._program.gradients[op.buffer].buffer, Value.of(offset), Value.of(mask)

    def _window(self, reversal: Reversal, op: ir.Op) -> tuple[ir.Buffer, list[ir.Value]]:
        mask, offset, *rest = map(reversal.value, op.operands[1:])
        rank = len(rest) // 3
        offset, *strides = self._in_gradient(op.buffer, [offset, *rest[-rank:]])
        return self._program.gradients[op.buffer].buffer, [mask, offset, *rest[:-rank], *strides]

    def _in_gradient(self, buffer: ir.Buffer, values: list[ir.Value]) -> list[ir.Value]:
        """An offset and any strides, worked out again from the gradient's strides."""
        if buffer in self._program.tied:
            return values
        strides = self._program.gradients[buffer].strides
        found = {x: index(strides[n]).ir for x, n in self._program.strides_of(buffer).items()}

        def moved(value: ir.Value) -> ir.Value:
            op = value.op
            if value not in found and op and op.opcode in LINEAR and value.type.is_integer:
                operands = list(map(moved, op.operands))
                is_same = all(map(operator.is_, operands, op.operands))
                with tracing.may_wrap():
                    found[value] = (
                        value
                        if is_same
                        else arithmetic.compute(op.opcode, *operands, type=value.type)
                    )
            return found.get(value, value)

        offset, *rest = map(moved, values)
        with tracing.may_wrap():
            return [(Value.of(offset) + self._program.gradients[buffer].offset).ir, *rest]


def store_tile(
    buffer: ir.Buffer, window: Sequence[ir.Value], tile: ir.Value, adds: bool = False
) -> None:
    stored = DType.of(buffer.element)(Tile.of(tile))
    recording.emit(opcodes.TILE_STORE, stored.ir, *window, buffers=[buffer], adds=adds)


def _loaded(buffer: ir.Buffer, offset: Value, mask: Value, count: int) -> list[ir.Value]:
    types = [buffer.element] * count
    return tracing.emit(opcodes.LOAD, offset.ir, mask.ir, results=types, buffers=[buffer]).results


def _loaded_tile(buffer: ir.Buffer, window: list[ir.Value], shape: tuple[int, ...]) -> ir.Value:
    options: dict[str, Any] = {"shape": shape, "results": [buffer.element], "buffers": [buffer]}
    return recording.emit(opcodes.TILE_LOAD, ir.Constant(buffer.element, 0), *window, **options)[0]


def _taken(buffer: ir.Buffer, offset: Any, mask: Any) -> Any:
    return select(mask, atomics.access(buffer, offset, mask, "exchange", "relaxed", 0), 0)


def _element(window: Sequence[ir.Value], at: Sequence[Value]) -> tuple[Any, Any]:
    """Its offset, and whether it is inside the tensor."""
    (mask, offset, *rest), rank = map(Value.of, window), len(at)
    with tracing.may_wrap():
        places = list(map(operator.add, rest[:rank], at))
        offset = sum(map(operator.mul, places, rest[-rank:]), offset)
    return offset, reduce(operator.and_, map(operator.lt, places, rest[rank:]), mask)
