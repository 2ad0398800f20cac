"""Where each operation is, and what uses each value."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from cubelet import ir
from cubelet.ir import opcodes
from cubelet.lang import tracing

MAPS = opcodes.TILE_MAP, opcodes.TILE_VISIT


def tiles_of(values: list[ir.Value]) -> list[ir.Value]:
    return [value for value in values if value.shape]


def scalars_of(values: list[ir.Value]) -> list[ir.Value]:
    return [value for value in values if not value.shape]


def jump_arguments(op: ir.Op) -> list[tuple[ir.Value, ir.Value]]:
    """Each (receiver, operand) of a jump or of a loop's start."""
    is_jump = op.target or op.opcode is opcodes.LOOP
    return list(zip(op.receivers, op.operands, strict=True)) if is_jump else []


def rebuilt(op: ir.Op, visit: Callable[[ir.Op], None]) -> None:
    """Appends an operation. `visit` appends what becomes of each one directly inside it."""
    builder = tracing.current().builder
    builder.region.append(op)
    regions, op.regions = op.regions, tuple([] for _ in op.regions)
    for ops, region in zip(regions, op.regions, strict=True):
        with builder.inside(region):
            for inner in ops:
                visit(inner)


class DefUseGraph:
    def __init__(self, body: ir.Region) -> None:
        self.body, self.ops = body, list(ir.walk(body))
        self.time = {op: time for time, op in enumerate(self.ops)}
        self.uses: defaultdict[ir.Value, list[ir.Op]] = defaultdict(list)
        self.region: dict[ir.Op, ir.Region] = dict.fromkeys(body, body)
        self.parent: dict[ir.Op, ir.Op] = {}
        for op in self.ops:
            for operand in op.operands:
                self.uses[operand].append(op)
            for region in op.regions:
                self.region |= dict.fromkeys(region, region)
                self.parent |= dict.fromkeys(region, op)

    def of_kind(self, *kinds: ir.Opcode) -> list[ir.Op]:
        return [op for op in self.ops if op.opcode in kinds]

    def enclosing(self, op: ir.Op) -> Iterator[ir.Op]:
        """The constructs around it, the innermost first."""
        while op in self.parent:
            op = self.parent[op]
            yield op

    def loops_around(self, op: ir.Op) -> list[ir.Op]:
        return [outer for outer in self.enclosing(op) if outer.opcode is opcodes.LOOP]

    def beside(self, op: ir.Op, other: ir.Op) -> ir.Op:
        """`op`, or the construct around it that is in the same region as `other`."""
        return next(x for x in (op, *self.enclosing(op)) if self.region[x] is self.region[other])

    def may_precede(self, first: ir.Op, second: ir.Op) -> bool:
        shares_a_loop = set(self.loops_around(first)) & set(self.loops_around(second))
        return self.time[first] < self.time[second] or bool(shares_a_loop)

    def steering(self) -> set[ir.Value]:
        """The scalars that some branch depends on."""
        sources: defaultdict[ir.Value, list[ir.Value]] = defaultdict(list)
        for op in self.ops:
            for receiver, operand in jump_arguments(op):
                sources[receiver].append(operand)
            for result in () if op.regions else op.results:
                sources[result] += scalars_of(op.operands)
        pending = [op.operands[0] for op in self.of_kind(opcodes.IF)]
        found: set[ir.Value] = set()
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += sources[value]
        return found
