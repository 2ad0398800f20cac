"""What can be told of a recorded loop beforehand: its counters, and perhaps its count."""

from collections.abc import Callable

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import maths
from cubelet.lang.dtypes import index
from cubelet.lang.values import Value


class LoopShape:
    def __init__(self, loop: ir.Op) -> None:
        ops = list(ir.walk([loop]))
        self._loop, self._own = loop, {x for op in ops for x in (*op.results, *op.params)}
        self._again = next(
            (x for x in ops if x.target is loop and x.opcode is opcodes.REPEAT), None
        )
        exits = [x for x in ops if x.target is loop and x.opcode is opcodes.EXIT]
        following = self._again.operands if self._again else loop.params
        self.body = loop.regions[0]  # less its test, if it has a count
        self.hoisted: list[ir.Op] = []  # what the count needs
        self.strides = {
            param: stride
            for param, value in zip(loop.params, following, strict=True)
            if (stride := self._stride(param, value))
        }
        # A result and a parameter that are one variable of the source need only one here.
        self.shared_with: dict[ir.Value, ir.Value] = {}
        for n, result in enumerate(loop.results):
            given = [op.operands[n] for op in exits]
            for param, value in zip(loop.params, following, strict=True):
                is_free = param not in self.shared_with.values() and result not in self.shared_with
                if is_free and (param in given or value in given):
                    self.shared_with[result] = param
        self._range: tuple[ir.Value, ir.Value, int, int] | None = None
        if len(exits) == 1 and self._again is self.body[-1] and not ir.leaves([loop]):
            self._find_range(exits[0])

    def count(self, counterpart: Callable[[ir.Value], ir.Value]) -> ir.Value | None:
        if self._range is None:
            return None
        start, stop = (Value.of(counterpart(x)) for x in self._range[:2])
        stride, least = self._range[2:]
        distance = stop - start if stride > 0 else start - stop
        count: Value = index(maths.maximum(maths.ceil_div(distance, abs(stride)), least))
        return count.ir

    def _stride(self, param: ir.Value, following: ir.Value) -> ir.Value | None:
        op = following.op
        if not op or op.opcode is not opcodes.ADD or op.operands[0] is not param:
            return None
        is_counter = param.type.is_signed and param.type.bits >= 32
        return op.operands[1] if is_counter and op.operands[1] not in self._own else None

    def _find_range(self, exit: ir.Op) -> None:
        """A `for` tests at its start, or at its end if it is known to run."""
        loop, again = self._loop, self._again
        test = next((x for x in self.body if x.regions and x.regions[0] == [exit]), None)
        if not (test and again) or test.opcode is not opcodes.IF or len(test.regions[1]) > 1:
            return
        negation = test.operands[0].op
        comparison = negation and negation.opcode is opcodes.NOT and negation.operands[0].op
        if not comparison or comparison.opcode is not opcodes.LT:
            return
        is_first = all(x.opcode.is_pure for x in self.body[: self.body.index(test)])
        is_last = test is self.body[-2]
        for n, param in enumerate(loop.params):
            stride = self.strides.get(param)
            if not isinstance(stride, ir.Constant) or not stride.number:
                continue
            counter, stop = comparison.operands[:: 1 if stride.number > 0 else -1]
            is_at_start = is_first and counter is param
            if not (is_at_start or (is_last and counter is again.operands[n])):
                continue
            state = dict(
                zip(loop.params, loop.params if is_at_start else again.operands, strict=True)
            )
            left = [state.get(self.shared_with.get(result, result)) for result in loop.results]
            given = zip(left, exit.operands, strict=True)
            if not all(x is y or (x is None and not is_at_start) for x, y in given):
                return
            if self._hoist(stop):
                self._range = loop.operands[n], stop, stride.number, int(not is_at_start)
                # At the end, the exit only notes the results, and the jump back follows it.
                self.body = [exit if x is test else x for x in self.body]
                self.body = [x for x in self.body if x is not exit or not is_at_start]
            return

    def _hoist(self, value: ir.Value) -> bool:
        if value not in self._own:
            return True
        op = value.op
        if not op or not op.opcode.is_pure or not all(map(self._hoist, op.operands)):
            return False
        self.hoisted.append(op)
        return True
