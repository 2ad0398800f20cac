"""Places the shared buffers in one block, and holds a kernel to its target's memory limits.

Two buffers share a place if a barrier outside every loop comes after all uses of one, and must be
passed before any use of the other.
"""

import itertools

from cubelet import ir
from cubelet.errors import UnsupportedError
from cubelet.ir import opcodes


def lay_out_memory(kernel: ir.Kernel) -> None:
    lifetimes, offsets = _Lifetimes(kernel), kernel.shared_offsets
    for buffer in sorted(kernel.buffers(ir.Space.SHARED), key=lambda b: (-b.alignment, -b.bytes)):
        rivals = (other for other in offsets if lifetimes.overlap(buffer, other))
        start = 0
        for other in sorted(rivals, key=offsets.__getitem__):
            if start + buffer.bytes > offsets[other]:
                start = max(start, offsets[other] + other.bytes)
                start += -start % buffer.alignment
        offsets[buffer] = start
    target, local_bytes = kernel.target, sum(b.bytes for b in kernel.buffers(ir.Space.LOCAL))
    for what, needed, limit in (
        ("shared memory for each cube", kernel.shared_bytes, target.max_shared_bytes),
        ("local memory for each unit", local_bytes, target.max_local_bytes),
    ):
        if needed > limit:
            raise UnsupportedError(
                f"kernel `{kernel.name}` needs {needed} bytes of {what}; {target.name} has {limit}"
            )


class _Lifetimes:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._clock = itertools.count()
        self._uses: dict[ir.Buffer, tuple[int, int]] = {}  # the first and the last
        self._guarded: list[tuple[int, int]] = []  # from a barrier to the end of its region
        self._escaped: set[ir.Buffer] = set()  # used by address or asynchronously, so at any time
        self._visit(kernel.body, False)

    def _visit(self, region: ir.Region, is_in_loop: bool) -> None:
        barriers = []
        for op in region:
            now = next(self._clock)
            for buffer in op.buffers:
                self._uses[buffer] = self._uses.get(buffer, (now,))[0], now
            if op.opcode in (opcodes.SHARED_ADDRESS, opcodes.COPY):
                self._escaped.update(op.buffers)
            if op.opcode.convergence is ir.Scope.CUBE and not is_in_loop:
                barriers.append(now)
            for inner in op.regions:
                self._visit(inner, is_in_loop or op.opcode is opcodes.LOOP)
        end = next(self._clock)
        self._guarded += [(barrier, end) for barrier in barriers]

    def overlap(self, a: ir.Buffer, b: ir.Buffer) -> bool:
        (_, done), (first, last) = sorted((self._uses[a], self._uses[b]))
        is_parted = any(done < barrier < first and last < end for barrier, end in self._guarded)
        return not is_parted or a in self._escaped or b in self._escaped
