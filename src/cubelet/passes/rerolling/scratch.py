"""Finds the shared and local buffers that each step of an unrolled loop declares for itself."""

from collections import Counter
from collections.abc import Hashable

from cubelet import ir


def equivalence_key(buffer: ir.Buffer, kernel: ir.Kernel) -> Hashable:
    """Equal for buffers that could take each other's place, were neither used elsewhere."""
    if buffer.space not in (ir.Space.SHARED, ir.Space.LOCAL):
        return buffer
    return buffer.element, buffer.count, buffer.matrix, kernel.shared_offsets.get(buffer)


def count_uses(ops: ir.Region) -> Counter[ir.Buffer]:
    return Counter(buffer for op in ir.walk(ops) for buffer in op.buffers)


def are_interchangeable(first: ir.Region, other: ir.Region, uses: Counter[ir.Buffer]) -> bool:
    """Whether two alike rows use the same buffers, but for those that only they use."""
    ours, theirs = ([x for op in ir.walk(row) for x in op.buffers] for row in (first, other))
    pairs = Counter(pair for pair in zip(ours, theirs, strict=True) if pair[0] is not pair[1])
    return all(uses[a] == uses[b] == count for (a, b), count in pairs.items())
