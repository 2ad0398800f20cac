"""Copies operations."""

from cubelet.ir.nodes import Op, Region, Value


class Cloner:
    """Copies use the counterparts of values and of jumps' targets, where those have any."""

    def __init__(self) -> None:
        self.values: dict[Value, Value] = {}
        self.targets: dict[Op, Op] = {}

    def region(self, region: Region) -> Region:
        return [self.op(op) for op in region]

    def op(self, op: Op) -> Op:
        """A result that already has a counterpart keeps it."""
        operands = [self.values.get(operand, operand) for operand in op.operands]
        copy = Op(op.opcode, operands, op.location, [], op.buffers, dict(op.attributes))
        copy.target = op.target and self.targets.get(op.target, op.target)
        for originals, copies in ((op.results, copy.results), (op.params, copy.params)):
            for value in originals:
                copies.append(value.anew(copy))
                self.values.setdefault(value, copies[-1])
        self.targets[op] = copy
        copy.regions = tuple(map(self.region, op.regions))
        return copy
