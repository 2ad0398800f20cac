"""Appends operations to a region, folding them as it goes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cubelet.errors import Location
from cubelet.ir import opcodes
from cubelet.ir.folding import fold
from cubelet.ir.nodes import Buffer, Constant, Op, Region, Value
from cubelet.ir.opcodes import Opcode
from cubelet.ir.types import BOOL, ScalarType


class Builder:
    def __init__(
        self, region: Region, locate: Callable[[], Location | None] = lambda: None
    ) -> None:
        self.region = region
        self.locate = locate

    def emit(
        self,
        opcode: Opcode,
        *operands: Value,
        results: Sequence[ScalarType] = (),
        buffers: Sequence[Buffer] = (),
        **attributes: Any,
    ) -> Op:
        op = Op(opcode, list(operands), self.locate(), [], tuple(buffers), attributes)
        for result_type in results:
            op.add_result(result_type)
        self.region.append(op)
        return op

    def compute(self, opcode: Opcode, *operands: Value, type: ScalarType | None = None) -> Value:
        """The result of a pure operation, whose type is the last operand's unless given."""
        if type is None:
            type = BOOL if opcode.signature.endswith("-> bool") else operands[-1].type
        known = fold(opcode, operands, type)
        return known or self.emit(opcode, *operands, results=[type]).result

    def cast(self, value: Value, type: ScalarType) -> Value:
        return value if value.type is type else self.compute(opcodes.CAST, value, type=type)

    def construct(self, opcode: Opcode, *operands: Value) -> Op:
        """An `if`, block or loop with empty regions."""
        op = self.emit(opcode, *operands)
        op.regions = ([], []) if opcode is opcodes.IF else ([],)
        return op

    def jump(self, opcode: Opcode, target: Op, values: Sequence[Value] = ()) -> None:
        self.emit(opcode, *values).target = target

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer, self.region = self.region, region
        try:
            yield
        finally:
            self.region = outer

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """What is built inside runs only where `condition` holds."""
        if isinstance(condition, Constant):
            with self.inside(self.region if condition.number else []):
                yield
            return
        branch = self.construct(opcodes.IF, condition)
        with self.inside(branch.regions[0]):
            yield
        for region in branch.regions:
            with self.inside(region):
                self.jump(opcodes.EXIT, branch)
