"""The functions of scalars that tile operations apply to their elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from cubelet.ir import opcodes
from cubelet.ir.cloning import Cloner
from cubelet.ir.nodes import Buffer, Constant, Region, Space, TensorMap, Value, walk, written


@dataclass(eq=False)
class Function:
    """Its body uses no values but its own, and runs to its end."""

    params: list[Value]
    body: Region = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def close(self) -> list[Value]:
        """Adds a parameter for each value that it takes from outside, and returns those values."""
        ops = list(walk(self.body))
        own = {*self.params, *(value for op in ops for value in (*op.results, *op.params))}
        outer: dict[Value, Value] = {}
        for values in (*(op.operands for op in ops), self.results):
            for n, value in enumerate(values):
                if value not in own and not isinstance(value, Constant):
                    values[n] = outer.setdefault(value, Value(value.type, name=value.name))
        self.params += outer.values()
        return list(outer)

    def inline(self, region: Region, arguments: Sequence[Value]) -> list[Value]:
        """Appends a call's code to `region`, and returns its results."""
        cloner = Cloner()
        cloner.values |= zip(self.params, arguments, strict=True)
        region += cloner.region(self.body)
        return [cloner.values.get(result, result) for result in self.results]

    def written(self) -> set[Buffer | TensorMap]:
        """Beside its own local memory."""
        return {x for x in written(self.body) if getattr(x, "space", None) is not Space.LOCAL}

    def read(self) -> set[Buffer]:
        reads = (op for op in walk(self.body) if opcodes.Effect.READS in op.opcode.effects)
        return {buffer for op in reads for buffer in op.buffers}

    @property
    def prints(self) -> bool:
        sites = (op.attributes.get("site") for op in walk(self.body))
        return any(site and site.kind == "print" for site in sites)

    @property
    def is_pure(self) -> bool:
        """Whether it may run at any time, and any number of times."""
        return all(op.opcode.is_pure or op.regions or op.target for op in walk(self.body))

    def __repr__(self) -> str:
        return f"({', '.join(op.opcode.name for op in walk(self.body))})"
