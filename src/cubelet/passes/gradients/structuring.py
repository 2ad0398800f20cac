"""Rewrites recorded code so that it can be run again in part, and backwards.

Afterwards no jump leaves more than its own branch, each loop has a count, and local arrays are
plain values. So nothing but arguments is ever written. A jump becomes a variable that says where
the unit is going, and one for each value that it carries. Equal expressions become one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from cubelet import ir
from cubelet.errors import CompileError
from cubelet.ir import opcodes
from cubelet.ir.folding import fold
from cubelet.ir.types import I32
from cubelet.lang import tracing
from cubelet.lang.dtypes import index
from cubelet.lang.values import Value
from cubelet.passes.gradients import building
from cubelet.passes.gradients.loop_shapes import LoopShape

MOST_LOCAL_ELEMENTS = 128
_GOING, _ON = "going", ir.Constant(I32, 0)
_REPEATABLE = opcodes.LOAD, opcodes.TILE_LOAD, opcodes.CHECK_BOUNDS  # for nothing read is written


def structured(body: ir.Region) -> Callable[[ir.Value], ir.Value]:
    """Appends the new code. The result gives what has become of an outermost value."""
    structurer = _Structurer({})
    structurer.sequence(body)
    return structurer.value


class _Structurer:
    def __init__(self, held: dict[Hashable, ir.Value]) -> None:
        self._builder = tracing.current().builder
        self._values: dict[ir.Value, ir.Value] = {}
        # By `_GOING`, by a cell of a local array, or by the value that a jump's operand becomes.
        self._held = held | {_GOING: _ON}
        self._known: dict[Hashable, list[ir.Value]] = {}
        self._codes: dict[tuple[ir.Op, ir.Opcode], ir.Value] = {}
        self._shared_with: dict[ir.Value, ir.Value] = {}

    def value(self, value: ir.Value) -> ir.Value:
        return self._values.get(value, value)

    def sequence(self, ops: Sequence[ir.Op]) -> None:
        for n, op in enumerate(ops):
            building.locate(op)
            if op.target:
                self._jump(op)
            elif not op.regions:
                self._plain(op)
            elif not ir.leaves([op]):
                self._construct(op)
                self._arrive(op, is_sure=True)
            else:
                self._leaving(op, ops[n + 1 :])
                return

    def _construct(self, op: ir.Op) -> None:
        if op.opcode is opcodes.IF:
            sides = [partial(self.sequence, region) for region in op.regions]
            self._branch(self.value(op.operands[0]), *sides)
        elif op.opcode is opcodes.LOOP:
            self._loop(op)
        else:
            self.sequence(op.regions[0])

    def _leaving(self, op: ir.Op, rest: Sequence[ir.Op]) -> None:
        """What follows `if done: break` goes on the other side of that branch."""
        returning = [x for x in op.regions if any(y.target is op for y in ir.walk(x))]

        def go_on() -> None:
            self._arrive(op, is_sure=False)
            is_on = self._compute(opcodes.EQ, self._held[_GOING], _ON)
            self._branch(is_on, resume, lambda: None)

        def resume() -> None:
            self._held[_GOING] = _ON
            self.sequence(rest)

        def side(region: ir.Region) -> None:
            self.sequence(region)
            if region is returning[0]:
                go_on()

        if op.opcode is opcodes.IF and len(returning) == 1:
            self._branch(self.value(op.operands[0]), *(partial(side, x) for x in op.regions))
            return
        self._construct(op)
        if rest:
            go_on()
        elif any(x.target is op and x.opcode is opcodes.EXIT for x in ir.walk([op])):
            self._arrive(op, is_sure=False)

    def _code(self, target: ir.Op, kind: ir.Opcode) -> ir.Value:
        return self._codes.setdefault((target, kind), ir.Constant(I32, len(self._codes) + 1))

    def _jump(self, op: ir.Op) -> None:
        assert op.target is not None
        for receiver, operand in zip(op.receivers, op.operands, strict=True):
            self._held[self._shared_with.get(receiver, receiver)] = self.value(operand)
        self._held[_GOING] = self._code(op.target, op.opcode)

    def _arrive(self, op: ir.Op, is_sure: bool) -> None:
        for result in op.results:
            held = self._held.get(self._shared_with.get(result, result))
            self._values[result] = held or building.zeros(result.type, result.shape)
        for value in op.results + op.params:
            self._held.pop(value, None)
        if is_sure:
            self._held[_GOING] = _ON
        else:
            going = self._held[_GOING]
            is_here = self._compute(opcodes.EQ, going, self._code(op, opcodes.EXIT))
            self._held[_GOING] = self._compute(opcodes.SELECT, is_here, _ON, going)

    def _branch(self, condition: ir.Value, *sides: Callable[[], None]) -> None:
        if isinstance(condition, ir.Constant):
            sides[not condition.number]()
            return
        held, known = self._held, self._known

        def run(side: Callable[[], None]) -> dict[Hashable, ir.Value]:
            self._held, self._known = dict(held), dict(known)
            side()
            return self._held

        self._held = building.branch(condition, [partial(run, side) for side in sides])
        self._known = known

    def _loop(self, loop: ir.Op) -> None:
        shape, held, known = LoopShape(loop), self._held, self._known
        self._shared_with |= shape.shared_with
        self.sequence(shape.hoisted)
        held |= zip(loop.params, map(self.value, loop.operands), strict=True)
        carried = dict.fromkeys(loop.params) | self._changed_by(loop)
        for key, model in carried.items():
            if key not in held and model:
                held[key] = building.zeros(model.type, model.shape)
        starts, goes_on = [held[key] for key in carried], []

        def body(step: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
            self._held, self._known = held | dict(zip(carried, state, strict=True)), dict(known)
            self._held[_GOING] = _ON
            for param, stride in shape.strides.items():
                steps = self._builder.cast(step, param.type)
                distance = self._compute(opcodes.MUL, steps, self.value(stride))
                self._held[param] = self._compute(opcodes.ADD, distance, held[param])
            self._values |= {param: self._held[param] for param in loop.params}
            self.sequence(shape.body)
            again = self._code(loop, opcodes.REPEAT)
            goes_on.append(self._compute(opcodes.EQ, self._held[_GOING], again))
            return [self._held[key] for key in carried]

        if (count := shape.count(self.value)) is None:
            count = self._counted(starts, body, goes_on)
        results = building.repeat(count, starts, body)
        self._held, self._known = held | dict(zip(carried, results, strict=True)), known

    def _changed_by(self, loop: ir.Op) -> dict[Any, ir.Value | None]:
        """The variables, each with a value of its type."""
        ops, found = list(ir.walk([loop])), dict[Any, ir.Value | None]()
        inner = set(ops[1:])
        for op in ops:
            if op.opcode is opcodes.EXIT and op.target not in inner:
                found |= {self._shared_with.get(x, x): x for x in op.receivers}
            elif op.opcode is opcodes.REPEAT and op.target not in inner:
                found |= {x: x for x in op.receivers}
            elif op.opcode is opcodes.STORE and op.buffer.space is ir.Space.LOCAL:
                found |= dict.fromkeys(_cells(op), ir.Value(op.buffer.element))
        return found | ({_GOING: _ON} if ir.leaves([loop]) else {})

    def _counted(
        self, starts: list[ir.Value], body: Callable[..., list[ir.Value]], goes_on: list[ir.Value]
    ) -> ir.Value:
        """Runs the loop once, to learn how many steps it begins."""
        builder = self._builder
        loop = builder.construct(opcodes.LOOP, index(0).ir, *starts)
        loop.attributes["only_counts"] = True
        step, *state = loop.params = [ir.Value(x.type, loop, shape=x.shape) for x in loop.operands]
        with builder.inside(loop.regions[0]):
            following, begun = body(step, state), (Value.of(step) + 1).ir
            test = builder.construct(opcodes.IF, goes_on[-1])
            with builder.inside(test.regions[0]):
                builder.jump(opcodes.EXIT, test)
            with builder.inside(test.regions[1]):
                builder.jump(opcodes.EXIT, loop, [begun])
            builder.jump(opcodes.REPEAT, loop, [begun, *following])
        return loop.add_result(step.type)

    def _plain(self, op: ir.Op) -> None:
        operands = list(map(self.value, op.operands))
        if "function" in op.attributes:
            results = self._with_function(op, operands)
        elif op.buffers and op.buffer.space is ir.Space.LOCAL:
            results = self._on_cells(op, operands)
        else:
            results = self._copy(op, operands)
        self._values.update(zip(op.results, results, strict=True))

    def _copy(self, op: ir.Op, operands: list[ir.Value]) -> list[ir.Value]:
        if op.opcode.evaluate and (folded := fold(op.opcode, operands, op.result.type)):
            return [folded]
        facts = [item for item in op.attributes.items() if item[0] not in ("site", "may_wrap")]
        types = [(result.type, result.shape) for result in op.results]
        key = op.opcode, *operands, *types, *op.buffers, *facts
        if (known := self._known.get(key)) is not None:
            return known
        copy = self._builder.emit(op.opcode, *operands, buffers=op.buffers, **op.attributes)
        copy.results = [x.anew(copy) for x in op.results]
        if op.results and (op.opcode.is_pure or op.opcode in _REPEATABLE):
            self._known[key] = copy.results
        return copy.results

    def _compute(self, opcode: ir.Opcode, *operands: ir.Value) -> ir.Value:
        return self._builder.compute(opcode, *operands)

    def _with_function(self, op: ir.Op, operands: list[ir.Value]) -> list[ir.Value]:
        old, tiles = op.attributes["function"], [x for x in operands if x.shape]
        own = old.params[: len(old.params) - len(operands) + len(tiles)]
        function, inner = ir.Function([ir.Value(x.type) for x in own]), _Structurer(self._held)
        inner._values |= zip(old.params, [*function.params, *operands[len(tiles) :]], strict=True)
        with self._builder.inside(function.body):
            inner.sequence(old.body)
        function.results = list(map(inner.value, old.results))
        building.locate(op)
        attributes: dict[str, Any] = op.attributes | {"function": function}
        copy = self._builder.emit(op.opcode, *tiles, *function.close(), **attributes)
        copy.results = [x.anew(copy) for x in op.results]
        return copy.results

    def _on_cells(self, op: ir.Op, operands: list[ir.Value]) -> list[ir.Value]:
        if op.opcode is opcodes.PREFETCH:
            return []
        (offset, mask, *stored), zero = operands, ir.Constant(op.buffer.element, 0)
        loaded: list[ir.Value] = [zero] * len(op.results)
        for lane in range(len(stored or loaded)):
            for n, cell in enumerate(_cells(op)):
                is_here = self._compute(opcodes.EQ, offset, ir.Constant(offset.type, n - lane))
                is_here, held = (
                    self._compute(opcodes.AND, mask, is_here),
                    self._held.get(cell, zero),
                )
                if stored:
                    self._held[cell] = self._compute(opcodes.SELECT, is_here, stored[lane], held)
                else:
                    loaded[lane] = self._compute(opcodes.SELECT, is_here, held, loaded[lane])
        return loaded


def _cells(op: ir.Op) -> list[tuple[ir.Buffer, int]]:
    if op.buffer.count > MOST_LOCAL_ELEMENTS:
        raise CompileError(
            f"kernel.backward takes a cl.local of up to {MOST_LOCAL_ELEMENTS} elements, and this "
            f"one has {op.buffer.count}; use a tile, or compute the elements where they are needed",
            op.location,
        )
    return [(op.buffer, n) for n in range(op.buffer.count)]
