"""Finds the tensors that *steer* barriers: their contents decide whether one is reached.

A browser refuses a barrier unless it can prove that every unit reaches it, and it trusts no load
from a writable binding. So such a tensor must not share a binding with one that is written.
"""

from collections.abc import Collection

from cubelet import ir
from cubelet.ir import Scope
from cubelet.passes.uniformity import Uniformity


class _Distrustful(Uniformity):
    """For a lowered shader, in which loads from some buffers may differ between units."""

    def __init__(self, kernel: ir.Kernel, distrusted: Collection[ir.Buffer]) -> None:
        self._distrusted = distrusted
        super().__init__(kernel)

    def _result_scope(self, op: ir.Op) -> Scope:
        if op.attributes.get("is_uniform"):
            return Scope.CUBE
        if any(buffer in self._distrusted for buffer in op.buffers):
            return Scope.UNIT
        return super()._result_scope(op)


def steering_positions(kernel: ir.Kernel) -> list[int]:
    """Among the parameters of a lowered shader."""
    barriers = [
        op
        for op in ir.walk(kernel.body)
        if op.opcode.convergence is Scope.CUBE or op.attributes.get("is_uniform")
    ]

    def any_steers(*buffers: ir.Buffer) -> bool:
        uniformity = _Distrustful(kernel, buffers)
        return any(uniformity.control(barrier)[0] < Scope.CUBE for barrier in barriers)

    written = kernel.written()
    read_only = [x for x in kernel.params if isinstance(x, ir.Buffer) and x not in written]
    if not barriers or not any_steers(*read_only):
        return []
    return [kernel.params.index(buffer) for buffer in read_only if any_steers(buffer)]
