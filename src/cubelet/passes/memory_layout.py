"""Places the shared buffers in one block, and holds a kernel to its target's memory limits."""

from typing import NamedTuple

from cubelet import ir
from cubelet.errors import UnsupportedError


class SharedLayout(NamedTuple):
    offsets: dict[ir.Buffer, int]  # bytes
    total_bytes: int


def lay_out_memory(kernel: ir.Kernel) -> SharedLayout:
    target, offsets, end = kernel.target, {}, 0
    for buffer in sorted(kernel.buffers(ir.Space.SHARED), key=lambda buffer: -buffer.alignment):
        offsets[buffer] = end + -end % buffer.alignment
        end = offsets[buffer] + buffer.bytes
    local_bytes = sum(buffer.bytes for buffer in kernel.buffers(ir.Space.LOCAL))
    for what, needed, limit in (
        ("shared memory for each cube", end, target.max_shared_bytes),
        ("local memory for each unit", local_bytes, target.max_local_bytes),
    ):
        if needed > limit:
            raise UnsupportedError(
                f"kernel `{kernel.name}` needs {needed} bytes of {what}; {target.name} has {limit}"
            )
    return SharedLayout(offsets, end)
